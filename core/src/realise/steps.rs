//! Running a step and recording its result.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use mlb_fetchers::ImageConfig;
use mlb_store::{Checkout, FailedBuild, Key, Output, PlacedTree, Presence, Provenance, TreeId};

use super::context::{Attempt, Context, Made, Outcome};
use super::state::{Binding, Resolved};
use super::{Event, Status};
use crate::build::{Job, ResolvedInputs, Share};
use crate::dockerfile::action::Action;
use crate::plan::{NodeId, Step};
use crate::sandbox::Confinement;
use crate::{Failure, derive};

/// A step that has to run.
pub(crate) struct Task<'a> {
    pub(crate) id: NodeId,
    pub(crate) step: &'a Step,
    pub(crate) resolved: &'a Resolved<'a>,
    pub(super) materials: ResolvedInputs<TreeId>,
    /// Of those materials that are here. On this machine, it needs all.
    pub(super) checkouts: HashMap<TreeId, Checkout>,
    pub(super) share: Share,
    pub(super) provenance: Provenance,
    /// A result that has turned up meanwhile will do.
    pub(super) may_reuse: bool,
}

impl Context<'_> {
    /// The result that another process may have built while this one waited for the key.
    pub(super) fn built_meanwhile(&self, key: Key) -> Result<Option<Binding>, Failure> {
        let Some(result) = self.store.result(key)? else {
            return Ok(None);
        };
        let Presence::Whole(checkout) = self.store.checkout(result.record.output.own.tree)? else {
            return Ok(None);
        };
        Ok(Some(Binding { checkout: Some(checkout), ..Binding::of_result(result, Status::Local) }))
    }

    /// Does ahead what the first script of a run would wait for.
    pub(super) fn warm_up(&self, id: NodeId) {
        self.history(id);
        if self.confinement().is_ok() {
            self.preforked_helper.fill(&self.host.executable);
            self.system();
        }
    }

    pub(super) fn with_job<T>(
        &self,
        id: NodeId,
        step: &Step,
        resolved: &Resolved,
        materials: &ResolvedInputs,
        (share, confinement): (Share, Confinement),
        work: impl FnOnce(Job) -> T,
    ) -> T {
        let (node, title) = (&self.plan.nodes[id], self.plan.nodes[id].title());
        let inputs = materials.inputs.iter().map(|input| input.checkout.tree.id());
        work(Job {
            name: &node.name,
            step,
            key: resolved.key,
            derivation: &resolved.derivation,
            cache_settings: &self.plan.caches,
            snapshots: self,
            is_rebuild: false,
            report_caches: &|used| self.notes().entry(id).or_default().caches = used,
            show: &|bytes| (self.on_event)(Event::Printed { title: &title, bytes }),
            on_wait: &|| {
                (self.on_event)(Event::Waiting {
                    title: &title,
                    reason: "another step, `mlb run` or `mlb shell` has one of its places",
                })
            },
            failed_build: self.options.keep_failed_build.then(|| FailedBuild {
                label: self.plan.local_label(id),
                definition: node.definition.clone(),
                params: node
                    .shown_params
                    .iter()
                    .filter(|(name, shown)| node.params[*name] == **shown)
                    .map(|(name, value)| (name.clone(), value.clone()))
                    .collect(),
                isolation: confinement.into(),
                inputs: Default::default(),
                entries: Vec::new(),
            }),
            remotes: self.remotes,
            project_name: &node.label.project,
            action: resolved.action.as_ref(),
            similar: self.earlier_trees(id).into_iter().chain(inputs).collect(),
            materials,
            tools: &resolved.tools,
            share,
            gpus: &self.plan.gpus,
            confinement,
            ids: self.ids(),
            pool: &|| self.pool(),
            project: &self.plan.project,
            system: &|| self.system(),
            host: self.host,
            preforked_helper: &self.preforked_helper,
            store: self.store,
            cancel: self.cancel,
            warn: &|warning| self.warn(warning),
        })
    }

    pub(crate) fn build(&self, task: Task) -> Attempt {
        let Task { id, step, resolved, materials, checkouts, share, provenance, .. } = task;
        let materials = materials.with(&checkouts);
        if step.spec.network && self.options.offline {
            return Err(Failure::new(
                "it has to run, and needs the network; run without --offline",
            ));
        }
        let config = output_config(step, resolved, &materials)?;
        if let Some(config) = &config {
            step.refuse_secrets_in("the image's config", &config.to_json().to_string())?;
        }
        let confinement =
            if step.runs_a_command() { self.confinement()? } else { Confinement::Namespaces };
        let started = Instant::now();
        let checkout =
            self.with_job(id, step, resolved, &materials, (share, confinement), |job| {
                Job { is_rebuild: provenance.is_rebuild(), ..job }.build()
            })?;

        let linked = resolved.tools.iter().filter(|tool| tool.is_linked_from(&checkout.tree));
        let mut image_config = config.map(|config| config.members());
        if let (Some(action), Some(false)) =
            (&resolved.action, step.part.as_ref().map(|part| part.is_last))
        {
            let base = materials.base_output.as_ref();
            image_config = Some(derive::history(&resolved.derivation, action, base));
        }
        let output = Output {
            own: PlacedTree {
                tree: checkout.tree.id(),
                place: step.view.place.clone(),
                image_config,
            },
            runtime: materials.runtime,
            linked_tools: linked.map(|tool| tool.declared.clone()).collect(),
        };
        // An uncached step's result is never a hit. It lets `cache push` and `log` find its dependents.
        let made = Made {
            derivation: resolved.derivation.clone(),
            output: output.clone(),
            isolation: confinement.into(),
            time: started.elapsed(),
            is_first_hand: true,
            provenance,
        };
        let result = Some(Arc::new(self.record(id, made, &checkout)?)).filter(|_| step.spec.cache);
        Ok(Outcome::Bound(Binding {
            output,
            result,
            pin: None,
            checkout: Some(checkout),
            status: Status::Built,
        }))
    }
}

fn output_config(
    step: &Step,
    resolved: &Resolved,
    materials: &ResolvedInputs,
) -> Result<Option<ImageConfig>, Failure> {
    let inherited = materials.base_output.as_ref().and_then(ImageConfig::of);
    match (&resolved.action, &step.spec.config) {
        (Some(Action::Configure(config)), _)
            if step.part.as_ref().is_some_and(|part| part.is_last) =>
        {
            Ok(Some((**config).clone()))
        }
        // Later instructions work it out for themselves.
        (Some(_), _) => Ok(None),
        (None, Some(own)) => {
            own.apply(inherited.unwrap_or(materials.config.clone())).map(Some).map_err(Failure::new)
        }
        (None, None) => Ok(inherited),
    }
}
