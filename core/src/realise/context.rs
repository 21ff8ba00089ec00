//! What the threads of a run share.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, UNIX_EPOCH};

use mlb_fetchers::Fetcher;
use mlb_store::{
    BuildResult, Cancel, Checkout, Derivation, FileId, History, Isolation, Output, Remote, Sealed,
    Store, TreeId,
};

use super::pins::Pins;
use super::state::{Binding, Resolved};
use super::{Event, Options};
use crate::host::packages;
use crate::host::system::System;
use crate::plan::NodeId;
use crate::{Failure, Host, Plan, derive};

pub(super) enum Outcome {
    Bound(Binding),
    /// The content is on a remote, and was not asked for.
    Elsewhere,
    /// No tier has a result, or the content of the one that was bound.
    NotFound,
}

pub(super) type Attempt = Result<Outcome, Failure>;

#[derive(Default)]
pub(super) struct Troubles {
    warnings: BTreeSet<String>,
    pub(super) pull: BTreeSet<String>,
    pub(super) push: BTreeSet<String>,
}

pub(super) struct Context<'a> {
    pub(super) plan: &'a Plan,
    pub(super) store: &'a Store,
    pub(super) remotes: &'a [Remote],
    pub(super) options: &'a Options,
    pub(super) cancel: &'a Cancel,
    pub(super) on_event: &'a (dyn Fn(Event) + Sync),
    pub(super) host: &'a Host,
    pub(super) fetcher: Fetcher<'a>,
    pub(super) pins: Pins,
    troubles: Mutex<Troubles>,
    // A run with nothing to do needs none of these.
    system: OnceLock<System>,
    packages: OnceLock<FileId>,
    histories: OnceLock<Vec<History>>,
}

impl<'a> Context<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        store: &'a Store,
        remotes: &'a [Remote],
        host: &'a Host,
        options: &'a Options,
        cancel: &'a Cancel,
        on_event: &'a (dyn Fn(Event) + Sync),
    ) -> Self {
        let (pins, troubles, system, packages, histories) = Default::default();
        let fetcher = Fetcher::new(store, &host.env, &plan.project, options.offline, cancel);
        Self {
            plan,
            store,
            remotes,
            options,
            cancel,
            on_event,
            host,
            fetcher,
            pins,
            troubles,
            system,
            packages,
            histories,
        }
    }

    pub(super) fn troubles(&self) -> MutexGuard<'_, Troubles> {
        self.troubles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn warn(&self, warning: String) {
        if self.troubles().warnings.insert(warning.clone()) {
            (self.on_event)(Event::Warning(&warning));
        }
    }

    pub(super) fn system(&self) -> &System {
        self.system.get_or_init(System::examine)
    }

    pub(super) fn host_packages(&self) -> FileId {
        *self.packages.get_or_init(|| packages::of_system(self.host))
    }

    fn history(&self, id: NodeId) -> &History {
        let labels = || self.plan.nodes.iter().map(|node| node.label.clone()).collect::<Vec<_>>();
        &self.histories.get_or_init(|| self.store.histories(&labels()))[id]
    }

    pub(super) fn earlier_trees(&self, id: NodeId) -> Vec<TreeId> {
        self.history(id).similar_trees(&self.plan.nodes[id].label)
    }

    /// How the step differs from when this store last saw it.
    pub(super) fn reason(&self, id: NodeId, resolved: &Resolved) -> Option<String> {
        let before =
            self.store.result(self.history(id).last_key(&self.plan.nodes[id].label)?).ok()??;
        derive::reason(&resolved.derivation, &before.record.derivation)
    }

    /// Records an output whose content is in the store.
    pub(super) fn record(
        &self,
        id: NodeId,
        made: Made,
        checkout: &Checkout,
    ) -> Result<Sealed<BuildResult>, Failure> {
        let Made { derivation, output, isolation, time } = made;
        let result = Sealed::unsigned(BuildResult {
            derivation,
            output,
            size: checkout.tree.size(),
            isolation,
            label: self.plan.nodes[id].label.clone(),
            built_at: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64,
            build_millis: time.as_millis() as u64,
        });
        self.store.put_result(&result)?;
        Ok(result)
    }
}

pub(super) struct Made {
    pub(super) derivation: Derivation,
    pub(super) output: Output,
    pub(super) isolation: Isolation,
    pub(super) time: Duration,
}
