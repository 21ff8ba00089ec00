//! From the states of a run's nodes to its report.

use std::time::Duration;

use mlb_fetchers::ImageConfig;
use mlb_store::{Output, Use};

use super::context::Context;
use super::state::State;
use super::{Mode, Report, Status, StepReport};
use crate::plan::{NodeId, Work};

impl Context<'_> {
    pub(super) fn step_report(&self, id: NodeId, state: &State) -> StepReport {
        let (node, store) = (&self.plan.nodes[id], self.store);
        let key = state.key();
        let output = state.bound().map(|binding| &binding.output);
        let status = state.status();
        let notes = self.notes().get(&id).cloned().unwrap_or_default();
        let hit = state
            .bound()
            .and_then(|bound| bound.result.as_ref())
            .filter(|_| status != Status::Built);
        let mut dependencies: Vec<_> = node.dependencies().collect();
        dependencies.sort_unstable();
        dependencies.dedup();
        let differing = state.replaced.zip(output).filter(|_| state.differs == Some(true));
        StepReport {
            dependencies,
            uses_network: node.step().is_some_and(|step| step.spec.network),
            whole_output: output.cloned(),
            spans: state.spans.clone(),
            built_at: hit.map(|result| result.record.built_at),
            explanation: None,
            differing_files: differing
                .map(|(before, now)| self.differing_files(before, now.own.tree, key))
                .unwrap_or_default(),
            name: node.name.clone(),
            definition: node.definition.clone(),
            config: output.and_then(|output| ImageConfig::of(&output.own)),
            variant: node.variant.clone(),
            title: node.title(),
            params: node.shown_params.clone(),
            label: node.label.clone(),
            is_source: node.step().is_none(),
            is_pinned: matches!(node.work, Work::Pinned(_)),
            status,
            key,
            output: output.map(Output::id),
            handover: output.and_then(|output| self.plan.handover(node, &output.linked_tools)),
            time: state.time,
            saved: hit.map(|result| {
                (Duration::from_millis(result.record.build_millis), result.record.size)
            }),
            caches: notes.caches,
            job: notes.job,
            path: output
                .filter(|_| !state.is_elsewhere || state.checkout().is_some())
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

    /// Also records the run in the store's index and, for `mlb lock`, in the lock.
    pub(super) fn conclude(&self, states: &[State]) -> Report {
        let mut steps: Vec<_> =
            states.iter().enumerate().map(|(id, state)| self.step_report(id, state)).collect();
        if self.options.explain {
            self.explain_all(states, &mut steps);
        }
        self.note_denials();
        if self.options.mode.leaves_traces() {
            if !self.cancel.is_cancelled() {
                self.remotes.iter().for_each(|remote| remote.mark_use(self.store));
            }
            let used = steps
                .iter()
                .zip(states)
                .filter(|(step, _)| step.output.is_some() || step.status == Status::Failed);
            let uses = used.map(|(step, state)| {
                let tree =
                    step.path.as_ref().and(state.bound()).map(|binding| binding.output.own.tree);
                let (key, failed) =
                    if step.failure.is_some() { (None, step.key) } else { (step.key, None) };
                Use { label: step.label.clone(), key, failed, tree }
            });
            if let Err(error) = self.store.record_uses(uses.collect()) {
                self.warn(format!("this run is missing from the store's index: {error}"));
            }
        }
        let is_resolved =
            self.options.mode == Mode::Lock && states.iter().all(|state| state.bound().is_some());
        let lock_error = is_resolved
            .then(|| self.write_whole_lock().err())
            .flatten()
            .map(|error| error.to_string());
        let troubles = self.troubles();
        Report {
            steps,
            lock_error,
            stale_pins: self.pins.stale().clone(),
            upstream: self.fetcher.traffic(),
            targets: self.plan.targets.clone(),
            entries: self.plan.entries.clone(),
            pull_errors: troubles.pull.iter().cloned().collect(),
            push_errors: troubles.push.iter().cloned().collect(),
        }
    }
}
