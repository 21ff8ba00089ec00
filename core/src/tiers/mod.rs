//! The tiers of the cache: the local store first, then each remote in order.
//!
//! A remote that cannot be reached or is damaged gives a miss and a warning, and fails no step.

mod binding;
mod content;
mod look_up;
mod push;
mod snapshots;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, OnceLock};

use mlb_store::{
    BuildResult, Cancel, Direction, Error, History, InputRef, Key, Presence, Remote, Sealed,
    StepLabel, Store, Tree, TreeId,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(crate) use self::binding::{Binding, KeyedPin};
pub(crate) use self::content::{Content, Reach};
pub(crate) use self::look_up::Expectation;
use self::look_up::{Hit, Unanswered};
use self::push::FailedPushes;
pub(crate) use self::push::{PACKAGES_AT_ONCE, Upload};
use crate::error::Failure;
use crate::explain::Archive;
use crate::host::usage::HostView;
use crate::key::Query;
use crate::options::Options;
use crate::plan::Node;
use crate::report::{Reporter, Status};

/// The source or step that a result or transfer is for.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Subject {
    /// What messages call it.
    pub(crate) title: String,
    /// What its results are filed under.
    pub(crate) label: StepLabel,
}

impl From<&Node> for Subject {
    fn from(node: &Node) -> Self {
        Self { title: node.title.clone(), label: node.label.clone() }
    }
}

/// An earlier result, with the name of its remote unless the store has it.
pub(crate) type PastResult = (BuildResult, Option<String>);

/// What has gone wrong with the remotes, each by its message.
#[derive(Default)]
pub(crate) struct RemoteErrors {
    pub(crate) pull: BTreeMap<String, Failure>,
    pub(crate) push: BTreeMap<String, Failure>,
    pub(crate) has_damage: bool,
}

pub(crate) struct CacheTiers<'a> {
    pub(crate) store: &'a Store,
    pub(crate) remotes: &'a [Remote],
    pub(crate) cancel: &'a Cancel,
    options: &'a Options,
    reporter: &'a Reporter<'a>,
    /// What the remotes have answered, so that no key is asked for twice.
    answers: Mutex<HashMap<Key, Option<Hit>>>,
    unanswered: Mutex<HashMap<Key, Unanswered>>,
    failed_pushes: Mutex<FailedPushes>,
    pub(crate) errors: Mutex<RemoteErrors>,
    /// The labels of the run's steps. Their histories are read all at once, when the first is needed.
    labels: Vec<StepLabel>,
    histories: OnceLock<HashMap<StepLabel, History>>,
}

impl<'a> CacheTiers<'a> {
    pub(crate) fn new(
        (store, remotes): (&'a Store, &'a [Remote]),
        labels: Vec<StepLabel>,
        options: &'a Options,
        reporter: &'a Reporter,
        cancel: &'a Cancel,
    ) -> Self {
        let (answers, unanswered, failed_pushes, errors, histories) = Default::default();
        Self {
            store,
            remotes,
            cancel,
            options,
            reporter,
            answers,
            unanswered,
            failed_pushes,
            errors,
            labels,
            histories,
        }
    }

    /// Turns a remote's error into a miss and a warning. An error of the store stays one.
    pub(crate) fn or_miss<T>(
        &self,
        answer: Result<Option<T>, Error>,
    ) -> Result<Option<T>, Failure> {
        match answer {
            Err(error @ (Error::Unreachable { .. } | Error::Damaged { .. })) => {
                self.errors.lock().has_damage |= matches!(error, Error::Damaged { .. });
                self.note_pull_error(error.into());
                Ok(None)
            }
            other => Ok(other?),
        }
    }

    fn note_pull_error(&self, failure: Failure) {
        self.errors.lock().pull.insert(failure.message.clone(), failure.clone());
        self.reporter.warn(failure.message);
    }

    /// Warns of each remote that has refused to be read.
    pub(crate) fn note_denials(&self) {
        for denial in self.remotes.iter().filter_map(Remote::read_denial) {
            self.note_pull_error(Failure::new(denial));
        }
    }

    /// The store's result for a query.
    pub(crate) fn stored_result(
        &self,
        query: &Query,
    ) -> Result<Option<Sealed<BuildResult>>, Error> {
        self.stored_result_where(query, &|host, facts| host.holds(facts.used()))
    }

    /// Like `stored_result`, with the caller's own test of whether a result fits the host.
    pub(crate) fn stored_result_where(
        &self,
        query: &Query,
        fits: &dyn Fn(&HostView, &mlb_store::Derivation) -> bool,
    ) -> Result<Option<Sealed<BuildResult>>, Error> {
        let exact = if query.may_be_exact { self.store.result(query.key)? } else { None };
        match (exact, &query.host) {
            (None, Some(host)) => self.store.result_for_host(query.key, &|facts| fits(host, facts)),
            (exact, _) => Ok(exact),
        }
    }

    /// Makes a remote's result the store's own for its key.
    pub(crate) fn adopt(&self, result: &Sealed<BuildResult>) -> Result<(), Error> {
        if self.options.mode.writes() { self.store.put_result(result) } else { Ok(()) }
    }

    /// The store's result for a query, or else a remote's. Its files are not looked for.
    pub(crate) fn result_from_any(&self, query: &Query) -> Result<Option<Binding>, Failure> {
        Ok(match self.stored_result(query)? {
            Some(result) => Some(Binding::of_result(result, Status::Local)),
            None => self.remote_result(query)?.map(|it| Binding::of_result(it, Status::Remote)),
        })
    }

    /// The store's result for a query, if the store has all its files too.
    pub(crate) fn whole_result(&self, query: &Query) -> Result<Option<Binding>, Failure> {
        let Some(result) = self.stored_result(query)? else { return Ok(None) };
        let binding = Binding::of_result(result, Status::Local);
        Ok(match self.store.checkout(binding.tree())? {
            Presence::Whole(checkout) => Some(binding.with_checkout(checkout, Status::Local)),
            _ => None,
        })
    }

    pub(crate) fn is_on_a_remote(&self, tree: TreeId) -> Result<bool, Failure> {
        for remote in self.remotes {
            if self.or_miss(remote.holds(self.store, tree).map(Some))? == Some(true) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Shows the progress of a transfer to the user.
    pub(crate) fn meter(&self, direction: Direction, title: &str) -> Arc<mlb_store::Meter> {
        self.options.meters.add(direction, title)
    }

    /// The earlier results in this store of one of the run's steps. Any other label has none.
    pub(crate) fn history(&self, label: &StepLabel) -> &History {
        let read = || self.labels.iter().cloned().zip(self.store.histories(&self.labels)).collect();
        static NONE: LazyLock<History> = LazyLock::new(History::default);
        self.histories.get_or_init(read).get(label).unwrap_or(&NONE)
    }

    /// Trees that probably share files with a step's next output.
    pub(crate) fn earlier_trees(&self, label: &StepLabel) -> Vec<TreeId> {
        self.history(label).similar_trees(label)
    }

    /// A result to compare with. Errors are dropped, as they only cost an explanation.
    pub(crate) fn past_result(&self, key: Key) -> Option<PastResult> {
        let local = self.store.result(key).ok().flatten().map(|result| (result.record, None));
        local.or_else(|| {
            self.remotes.iter().find_map(|remote| {
                Some((remote.past_result(self.store, key).ok()??.record, Some(remote.name())))
            })
        })
    }
}

impl Archive for CacheTiers<'_> {
    fn result(&self, key: Key) -> Option<BuildResult> {
        self.past_result(key).map(|(result, _)| result)
    }

    fn listing(&self, InputRef { tree, key }: InputRef) -> Option<Arc<Tree>> {
        self.store.tree(tree).ok().flatten().or_else(|| {
            self.remotes.iter().find_map(|remote| match key {
                Some(_) => remote.listing(self.store, tree).ok()?,
                None => remote.source_listing(tree).ok()?,
            })
        })
    }
}
