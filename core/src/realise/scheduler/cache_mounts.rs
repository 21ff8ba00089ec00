//! A `RUN` may take from a cache mount what a `RUN` above it put there. If that one was a hit and
//! what it left is gone, it has to run again first.

use std::collections::BTreeMap;

use mlb_store::Key;

use super::Scheduler;
use crate::caches::kind::Kind;
use crate::dockerfile::action::{Action, RunMount};
use crate::plan::NodeId;
use crate::realise::Status;
use crate::realise::state::Phase;
use crate::sandbox::Access;

/// The last `RUN` above a step that writes to one of the step's cache mounts.
pub(super) struct Writer {
    pub(super) id: NodeId,
    pub(super) key: Key,
    /// It may have left more than downloads, and this run has not built it yet.
    pub(super) can_run_again: bool,
}

impl Scheduler<'_, '_> {
    /// Each one's id and access, whether it is written to, and what it holds.
    fn cache_mounts(&self, id: NodeId) -> impl Iterator<Item = (&String, Access, bool, Kind)> {
        let mounts = match self.states[id].resolved.as_ref().and_then(|it| it.action.as_ref()) {
            Some(Action::Run(run)) => &run.mounts[..],
            _ => &[],
        };
        mounts.iter().filter_map(|mount| match mount {
            RunMount::Cache { target, id, access, is_read_only } => {
                Some((id, *access, !is_read_only, Kind::of(id, target)))
            }
            _ => None,
        })
    }

    /// By the id of the mount.
    pub(super) fn cache_writers(&self, step: NodeId) -> BTreeMap<String, Writer> {
        let writer = |(name, access, _, kind): (&String, _, _, _)| {
            let writes = |id: &NodeId| {
                self.cache_mounts(*id).any(|it| (it.0, it.1, it.2) == (name, access, true))
            };
            let id = self.context.plan.ancestors(step).into_iter().rfind(writes)?;
            let state = &self.states[id];
            let can_run_again =
                kind == Kind::Build && state.status() != Status::Built && !state.must_run;
            Some((name.clone(), Writer { id, key: state.key()?, can_run_again }))
        };
        self.cache_mounts(step).filter_map(writer).collect()
    }

    pub(super) fn run_again(&mut self, writer: NodeId) {
        if std::mem::replace(&mut self.states[writer].must_run, true) {
            return;
        }
        self.states[writer].reason = Some("a later RUN needs what it left in a cache mount".into());
        self.states[writer].phase = Phase::ToBuild;
        self.unresolve_dependents(writer);
    }
}
