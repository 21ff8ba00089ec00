//! From the states of a run's nodes to its report.

use std::collections::HashMap;
use std::time::Duration;

use mlb_fetchers::{Exported, ImageConfig};
use mlb_store::{InputRef, Output, Use};

use super::reasons::Explainer;
use crate::error::Failure;
use crate::explain::{Archive, Files};
use crate::options::{Mode, Options};
use crate::plan::{NodeId, Plan};
use crate::report::{BuildNotes, Report, Reporter, Status, StepReport, Unpushed};
use crate::scheduler::NodeState;
use crate::sources::SourceResolver;
use crate::tiers::{CacheTiers, Upload};

pub(super) struct Summary<'a> {
    plan: &'a Plan,
    tiers: &'a CacheTiers<'a>,
    explainer: Explainer<'a>,
    pub(super) notes: HashMap<NodeId, BuildNotes>,
    pub(super) exported: Option<Result<Exported, Failure>>,
    /// The results that the run has used beside those of its nodes.
    pub(super) further_uses: Vec<Use>,
}

impl<'a> Summary<'a> {
    pub(super) fn new(plan: &'a Plan, tiers: &'a CacheTiers, explainer: Explainer<'a>) -> Self {
        Self {
            plan,
            tiers,
            explainer,
            notes: HashMap::new(),
            exported: None,
            further_uses: Vec::new(),
        }
    }

    /// The files in which a rebuilt output differs from the one that it has replaced.
    fn differing_files(&self, state: &NodeState) -> Option<Files> {
        let listing = |tree| self.tiers.listing(InputRef { tree, key: state.key() });
        let before = listing(state.replaced.filter(|_| state.differs == Some(true))?)?;
        Some(Files::of(listing(state.bound()?.tree())?.differences(&before)))
    }

    pub(super) fn step_report(&self, id: NodeId, state: &NodeState) -> StepReport {
        let (node, store) = (&self.plan.nodes[id], self.tiers.store);
        let key = state.key();
        let output = state.bound().map(|binding| &binding.output);
        let status = state.status();
        let notes = self.notes.get(&id).cloned().unwrap_or_default();
        let hit = state
            .bound()
            .and_then(|bound| bound.result.as_ref())
            .filter(|_| status != Status::Built);
        let mut dependencies: Vec<_> = node.dependencies().collect();
        dependencies.sort_unstable();
        dependencies.dedup();
        StepReport {
            dependencies,
            uses_network: node.step().is_some_and(|step| step.spec.network),
            is_passed_over: self.plan.passed_over.contains(&id),
            whole_output: output.cloned(),
            spans: state.spans.clone(),
            built_at: hit.map(|result| result.record.built_at),
            explanation: None,
            differing_files: self.differing_files(state).unwrap_or_default(),
            name: node.name.clone(),
            definition: node.definition.clone(),
            place: node.place.clone(),
            config: output.and_then(|output| ImageConfig::of(&output.own)),
            variant: node.variant.clone(),
            title: node.title.clone(),
            params: node.shown_params.clone(),
            label: node.label.clone(),
            is_source: node
                .step()
                .is_none_or(|step| step.instruction().is_some_and(|it| it.is_excerpt())),
            is_pinned: node.pinned().is_some(),
            status,
            key,
            output: output.map(Output::id),
            handover: output.and_then(|output| self.plan.export_of(node, &output.linked_tools)),
            time: state.time,
            saved: hit.map(|result| {
                (Duration::from_millis(result.record.build_millis), result.record.size)
            }),
            caches: notes.caches,
            packages: notes.packages,
            job: notes.job,
            path: output
                .filter(|_| !state.is_on_remote || state.checkout().is_some())
                .and_then(|output| store.unchecked_path(output.own.tree)),
            checkout: state.checkout().cloned(),
            log: state
                .failure
                .as_ref()
                .and_then(|failure| failure.log.clone())
                .or(key.map(|key| store.log_path(key)))
                .filter(|log| log.exists()),
            reason: (state.reason.clone().or(notes.reason))
                .filter(|_| !matches!(status, Status::Local | Status::Remote)),
            differs: state.differs,
            failure: state.failure.clone(),
        }
    }

    /// Tries again whatever is unpushed. A job on a cluster makes sure only of the first writable remote,
    /// so if any has failed to push, the results of all are checked on the others.
    fn finish_pushes(&self, states: &[NodeState]) -> Vec<Unpushed> {
        let tiers = self.tiers;
        let writable = tiers.remotes.iter().filter(|remote| remote.is_writable()).count();
        if writable > 1 && !tiers.errors.lock().push.is_empty() && !tiers.cancel.is_cancelled() {
            for (node, state) in self.plan.nodes.iter().zip(states) {
                let is_jobs = node.step().is_some_and(|step| step.pool.is_some());
                let built = state.bound().filter(|it| is_jobs && it.status == Status::Built);
                if let Some(result) = built.and_then(|binding| binding.result.clone()) {
                    tiers.push(&node.into(), &Upload::Result { result, similar: Vec::new() });
                }
            }
        }
        tiers.retry_pushes()
    }

    /// Also records the run in the store's index and, for `mlb lock`, in the lock.
    pub(super) fn conclude(
        mut self,
        states: &[NodeState],
        sources: &SourceResolver,
        options: &Options,
        reporter: &Reporter,
    ) -> Report {
        let (tiers, unpushed) = (self.tiers, self.finish_pushes(states));
        let mut steps: Vec<_> =
            states.iter().enumerate().map(|(id, state)| self.step_report(id, state)).collect();
        if options.explain {
            self.explainer.explain_all(states, options.list_host_use, &mut steps);
        }
        tiers.note_denials();
        if options.mode.writes() {
            if !tiers.cancel.is_cancelled() {
                tiers.remotes.iter().for_each(|remote| remote.mark_use(tiers.store));
            }
            let used = steps
                .iter()
                .zip(states)
                .filter(|(step, _)| step.output.is_some() || step.status == Status::Failed);
            let uses = used.map(|(step, state)| {
                let tree = state.bound().map(|binding| binding.tree());
                let tree = tree.filter(|it| step.path.is_some() || tiers.store.has_record_of(*it));
                let (key, failed) =
                    if step.failure.is_some() { (None, step.key) } else { (step.key, None) };
                Use { label: step.label.clone(), key, failed, tree }
            });
            if let Err(error) =
                tiers.store.record_uses(uses.chain(self.further_uses.drain(..)).collect())
            {
                reporter.warn(format!("this run is missing from the store's index: {error}"));
            }
        }
        let is_resolved = options.mode == Mode::Lock
            && self.plan.targets.iter().all(|id| states[*id].bound().is_some());
        let errors = tiers.errors.lock();
        Report {
            steps,
            lock_error: is_resolved
                .then(|| sources.write_whole_lock().err())
                .flatten()
                .map(Failure::from),
            exported: self.exported,
            stale_pins: sources.stale_pins(),
            upstream: sources.traffic(),
            targets: self.plan.targets.clone(),
            entries: self.plan.entries.clone(),
            pull_errors: errors.pull.values().cloned().collect(),
            push_errors: errors.push.values().cloned().collect(),
            unpushed,
        }
    }
}
