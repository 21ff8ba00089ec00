//! The facts of the machines on which steps will run: this one, and each pool of a cluster.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use mlb_store::{FileId, StepLabel};

use super::machines::{Cluster, MachineFacts, Pool, ProbeRequest};
use super::{Node, Step};
use crate::error::{Diagnostic, Result};
use crate::host::probe::{self, ProbeError};
use crate::host::{Host, machine};
use crate::recipe::names::unqualified;
use crate::recipe::value::Text;
use crate::recipe::{Recipe, Spec};

/// A pool of a cluster, as far as a survey has found it out.
pub(crate) struct Site {
    pub(crate) facts: MachineFacts,
    /// The script of each probe that ran there, by name.
    pub(crate) probes: BTreeMap<String, String>,
}

/// All entries of a matrix share this, so that a probe runs once on each site.
pub(super) struct Sites<'a> {
    pub(super) recipe: &'a Recipe,
    /// What the recipe's results are filed under, once that is known.
    pub(super) project_name: RefCell<String>,
    cluster: Option<&'a dyn Cluster>,
    host: &'a Host,
    own_answers: RefCell<BTreeMap<String, Result<String, ProbeError>>>,
    /// The probes that were found not to need the checkout.
    checked: RefCell<BTreeSet<String>>,
    pools: RefCell<BTreeMap<Pool, Site>>,
}

impl<'a> Sites<'a> {
    pub(super) fn new(
        recipe: &'a Recipe,
        host: &'a Host,
        cluster: Option<&'a dyn Cluster>,
    ) -> Self {
        Self {
            recipe,
            project_name: RefCell::default(),
            cluster,
            host,
            own_answers: RefCell::default(),
            checked: RefCell::default(),
            pools: RefCell::default(),
        }
    }

    /// What the results of the recipe's file at this position are filed under.
    pub(super) fn project_of(&self, file: usize) -> String {
        let included = self.recipe.files[file].prefix.strip_suffix('/');
        included.map_or_else(|| self.project_name.borrow().clone(), Into::into)
    }

    /// See [`Cluster::pool_of`].
    pub(super) fn pool_of(&self, step: Option<&str>, gpus: u32) -> Option<Pool> {
        self.cluster?.pool_of(step, gpus)
    }

    fn is_local_probe(&self, name: &str) -> bool {
        self.cluster.is_none_or(|cluster| cluster.is_local_probe(name))
    }

    pub(super) fn probe(&self, name: &str, pool: Option<&Pool>) -> Result<String> {
        let script = &self.recipe.probes[name];
        let own = || {
            let run = || probe::run(name, &script.text, self.recipe.folder(), self.host);
            self.own_answers.borrow_mut().entry(name.into()).or_insert_with(run).clone()
        };
        let answer = match pool.filter(|_| !self.is_local_probe(name)) {
            None => own(),
            Some(pool) => {
                let (answer, sees_project) = self.with_site(pool, |site| {
                    (site.facts.probes[name].clone(), site.facts.sees_project)
                })?;
                if !sees_project
                    && self.checked.borrow_mut().insert(name.into())
                    && own().ok() != self.answer_elsewhere(name, &script.text)
                {
                    let cause =
                        "depends on the checkout, which the nodes do not see, or on the time";
                    return Err(script.diagnostic(
                        format!("the probe `{name}` {cause}"),
                        format!(
                            "run it on the driver, with local_probes = [\"{name}\"] under [slurm]"
                        ),
                    ));
                }
                answer.map_err(ProbeError::on_node)
            }
        };
        answer.map_err(|what| {
            script.diagnostic(format!("the probe `{name}` {what}"), ProbeError::HINT)
        })
    }

    pub(super) fn cpu(&self, pool: Option<&Pool>) -> Result<String> {
        let Some(pool) = pool else { return Ok(machine::cpu()) };
        self.with_site(pool, |site| site.facts.cpu.clone())
    }

    /// What a probe prints on this machine in an empty folder.
    fn answer_elsewhere(&self, name: &str, script: &str) -> Option<String> {
        probe::run(name, script, tempfile::tempdir().ok()?.path(), self.host).ok()
    }

    /// A survey waits in the cluster's queue, so the first one asks for all that may be needed later.
    fn with_site<T>(&self, pool: &Pool, read: impl FnOnce(&Site) -> T) -> Result<T> {
        let mut pools = self.pools.borrow_mut();
        if !pools.contains_key(pool) {
            let probes = self
                .recipe
                .probes
                .iter()
                .filter(|(name, _)| !self.is_local_probe(name))
                .map(|(name, script)| (name.clone(), script.text.clone()));
            let mut request = ProbeRequest {
                project: self.recipe.folder().into(),
                probes: probes.collect(),
                has_gpus: pool.has_gpus,
                ..ProbeRequest::default()
            };
            for definition in &self.recipe.definitions {
                if let Spec::Step(step) = definition.read_unexpanded()?.0 {
                    let tools = step.tools.iter().map(|tool| definition.tool_id(&tool.text));
                    request.tools.extend(tools);
                    let locate =
                        |path: &Text| self.host.locate(&path.text, &definition.names.folder);
                    request.host_paths.extend(step.host_paths.iter().map(locate));
                    let project = self.project_of(definition.file);
                    let step = unqualified(&definition.name.text).into();
                    request.steps.push(StepLabel { project, step, variant: FileId::of(b"") });
                }
            }
            pools.insert(pool.clone(), survey(self.cluster, pool, &request)?);
        }
        Ok(read(&pools[pool]))
    }

    /// Surveys, all at once, the pools of these nodes that have not yet been asked about these tools.
    /// A pool whose steps all have a pinned root is not asked, so that finding their results takes no job.
    pub(super) fn finish(
        self,
        nodes: &[Node],
        tools: &BTreeSet<String>,
    ) -> Result<BTreeMap<Pool, Site>> {
        let (mut sites, cluster) = (self.pools.into_inner(), self.cluster);
        let used: BTreeSet<_> =
            nodes.iter().filter_map(|node| node.step()?.pool.as_ref()).collect();
        let is_known = |pool: &Pool| {
            sites
                .get(pool)
                .is_some_and(|site| tools.iter().all(|tool| site.facts.toolbox.has_examined(tool)))
        };
        let asks_nodes = |pool: &&Pool| {
            let mut steps = nodes.iter().filter_map(Node::step);
            steps.any(|step| step.pool.as_ref() == Some(*pool) && is_keyed_by_machine(step))
        };
        let (unknown, unasked): (Vec<_>, Vec<_>) =
            used.into_iter().filter(|pool| !is_known(pool)).partition(asks_nodes);
        for pool in unasked {
            // Each job checks the architecture.
            let facts = MachineFacts { arch: machine::ARCH.into(), ..MachineFacts::default() };
            sites.entry(pool.clone()).or_insert(Site { facts, probes: BTreeMap::new() });
        }
        let project = self.recipe.folder();
        let surveyed = mlb_store::in_parallel(unknown.len(), &unknown, |(): &mut (), pool| {
            let steps = nodes.iter().filter_map(|node| Some((node, node.step()?)));
            let steps = steps
                .filter(|(_, step)| step.pool.as_ref() == Some(*pool) && step.runs_a_command());
            let request = ProbeRequest {
                project: project.into(),
                tools: tools.clone(),
                steps: steps.clone().map(|(node, _)| node.label.clone()).collect(),
                host_paths: steps.flat_map(|(_, step)| step.host_paths.clone()).collect(),
                has_gpus: pool.has_gpus,
                ..ProbeRequest::default()
            };
            survey(cluster, pool, &request)
        })?;
        for (pool, mut site) in unknown.into_iter().zip(surveyed) {
            if let Some(first) = sites.remove(pool) {
                (site.facts.probes, site.facts.cpu) = (first.facts.probes, first.facts.cpu);
                site.probes = first.probes;
            }
            sites.insert(pool.clone(), site);
        }
        Ok(sites)
    }
}

/// Whether a step's key has facts that only the machine on which it runs can tell.
fn is_keyed_by_machine(step: &Step) -> bool {
    let has_pinned_root = step.view.image().is_some() || step.instruction().is_some();
    !has_pinned_root
        || step.spec.gpus > 0
        || !step.spec.tools.is_empty()
        || !step.host_paths.is_empty()
}

fn survey(cluster: Option<&dyn Cluster>, pool: &Pool, request: &ProbeRequest) -> Result<Site> {
    let cluster = cluster.expect("only a cluster has pools");
    let facts = cluster.survey(pool, request).map_err(|failure| {
        Diagnostic::new(
            format!("the nodes' facts cannot be read: {}", failure.message),
            "no key can be made without them",
        )
    })?;
    // Sources are pinned for this machine's architecture.
    if facts.arch != machine::ARCH {
        let message =
            format!("the nodes are {}, and this machine is {}", facts.arch, machine::ARCH);
        return Err(Diagnostic::new(message, "run the driver on a machine like them"));
    }
    Ok(Site { facts, probes: request.probes.clone() })
}
