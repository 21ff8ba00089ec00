//! Deriving a step's key for the machine that it runs on. It reads
//! the host's facts, and the listings of `path` sources.

use mlb_fetchers::PackageList;
use mlb_store::{Derivation, Key, Output, Store};

use super::{HostFacts, install, of_instruction, of_script, tools_of};
use crate::dockerfile::action::Action;
use crate::error::Failure;
use crate::host::info::HostInfo;
use crate::host::machine;
use crate::host::usage::{HostStates, Machine};
use crate::plan::machines::Cluster;
use crate::plan::{Installation, NodeId, Plan, Step, StepKind};
use crate::sandbox::Confinement;

/// The key of a step's declared facts, with all that went into it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct KeyedStep {
    pub(crate) key: Key,
    pub(crate) derivation: Derivation,
    /// What the step does, if it is an instruction of a Dockerfile.
    pub(crate) action: Option<Action>,
    /// The toolbox's names for the host's tools that the step sees, in the order of its `PATH`.
    pub(crate) tools: Vec<String>,
    /// A machine with one user id can use what others built with many, but cannot build that key.
    pub(crate) can_be_built: bool,
}

impl KeyedStep {
    /// For a step whose facts are not known.
    pub(crate) fn bare(key: Key) -> Self {
        let derivation = Derivation::default();
        Self { key, derivation, action: None, tools: Vec::new(), can_be_built: true }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct KeyResolver<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) host: &'a HostInfo<'a>,
    pub(crate) store: &'a Store,
    /// This machine, as a look-up asks it.
    pub(crate) machine: &'a dyn Machine,
    pub(crate) states: &'a HostStates<'a>,
    pub(crate) cluster: Option<&'a dyn Cluster>,
    /// How steps are confined, if the user has chosen that.
    pub(crate) confinement: Option<Confinement>,
}

impl KeyResolver<'_> {
    /// With `has_one_id`, it gives the key under which a machine with one user id builds the step.
    pub(crate) fn resolve<'o>(
        &self,
        step: &Step,
        output_of: impl Fn(NodeId) -> &'o Output,
        has_one_id: bool,
    ) -> Result<KeyedStep, Failure> {
        if let StepKind::Imported(imported) = &step.kind {
            return Ok(KeyedStep::bare(imported.key));
        }
        if let Some(installation) = step.installation() {
            return self.resolve_install((step, installation), &output_of, has_one_id);
        }
        let Plan { nodes, toolbox, gpus, .. } = self.plan;
        let node = self.plan.site_of(step).map(|site| &site.facts);
        let (has_one_id, can_be_built) = self.ids_for(step, has_one_id)?;
        let tools = tools_of(step, node.map_or(toolbox, |node| &node.toolbox), &output_of)?;
        let derive = |host: &HostFacts| match step.instruction() {
            Some(part) => {
                of_instruction(step, part, nodes, &output_of, host, &|id| self.store.listing(id))
                    .map(|(facts, action)| (facts, Some(action)))
            }
            None => Ok((of_script(step, nodes, &output_of, &tools, host), None)),
        };
        let (derivation, action) = match node {
            Some(node) => node.for_keys(has_one_id, derive),
            None => derive(&HostFacts {
                arch: machine::ARCH,
                os: &machine::OS_RELEASE,
                has_one_id,
                gpu: gpus.model_and_driver(),
            }),
        }?;
        Ok(KeyedStep {
            key: derivation.key(),
            derivation,
            action,
            tools: tools.iter().map(|tool| step.tool_id(&tool.declared).into()).collect(),
            can_be_built,
        })
    }

    /// Whether the key is to be that for one user id, and whether the step's machine can build it.
    ///
    /// Only a job can tell how many ids a cluster's nodes have. Until then the usual key counts as
    /// one that they cannot build, so that a miss leads to a call with `wants_one`.
    fn ids_for(&self, step: &Step, wants_one: bool) -> Result<(bool, bool), Failure> {
        if !step.uses_host_ids() {
            return Ok((wants_one, true));
        }
        let Some((nodes, _)) = self.plan.nodes_of(step, (self.cluster, self.confinement)) else {
            return Ok((wants_one, wants_one || !self.host.has_one_id()));
        };
        Ok(match nodes.known_to_have_one_id() {
            Some(has_one) => (wants_one, wants_one || !has_one),
            None if !wants_one => (false, false),
            // This machine would take such a result for a step of its own, so no job need be asked.
            None if self.host.has_one_id() => (true, true),
            None => (nodes.has_one_id()?, true),
        })
    }

    fn resolve_install<'o>(
        &self,
        (step, installation): (&Step, &Installation),
        output_of: &dyn Fn(NodeId) -> &'o Output,
        has_one_id: bool,
    ) -> Result<KeyedStep, Failure> {
        let mut facts = install::of_environment((step, installation), &self.plan.nodes, output_of);
        let mut has_builds = false;
        for id in installation.sources.iter().filter(|id| self.plan.nodes[**id].is_list()) {
            let listing = self.store.listing(output_of(*id).own.tree)?;
            has_builds |= listing.is_none_or(|tree| PackageList::has_builds(&tree));
        }
        let (mut tools, mut can_be_built) = (Vec::new(), true);
        let own = installation.packages.iter().map(|(project, build)| (Some(&**project), build));
        for (project, build) in own.chain([(None, &installation.default)]).filter(|_| has_builds) {
            let keyed = self.resolve(&build.step, output_of, has_one_id)?;
            install::add_build(&mut facts, project, build, &keyed.derivation);
            tools.extend(keyed.tools);
            can_be_built &= keyed.can_be_built;
        }
        Ok(KeyedStep { key: facts.key(), derivation: facts, action: None, tools, can_be_built })
    }
}
