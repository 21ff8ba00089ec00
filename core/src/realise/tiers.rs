//! Taking results and content from the store and the remotes, and pushing them.

use std::sync::Arc;

use mlb_store::{
    BuildResult, Cancel, Checkout, Error, Key, Presence, Pushed, Remote, Sealed, TreeId,
};

use super::context::{Attempt, Context, Outcome};
use super::state::Binding;
use super::{Event, Mode, Status};
use crate::Failure;
use crate::plan::NodeId;

pub(super) enum Upload {
    Result { result: Arc<Sealed<BuildResult>>, similar: Vec<TreeId> },
    LogOfFailure(Key),
}

impl Context<'_> {
    /// Trouble with a remote is a miss and a warning. Any other is the step's failure.
    fn or_miss<T>(&self, answer: Result<Option<T>, Error>) -> Result<Option<T>, Failure> {
        match answer {
            Err(
                error @ (Error::Unreachable { .. }
                | Error::Damaged { .. }
                | Error::NeedsImageSupport(_)),
            ) => {
                self.note_pull_trouble(error.to_string());
                Ok(None)
            }
            other => Ok(other?),
        }
    }

    fn note_pull_trouble(&self, trouble: String) {
        self.troubles().pull.insert(trouble.clone());
        self.warn(trouble);
    }

    /// The first remote's result for a key. A hit fills the store.
    pub(super) fn remote_result(&self, key: Key) -> Result<Option<Sealed<BuildResult>>, Failure> {
        for remote in self.remotes {
            if let Some(result) = self.or_miss(remote.result(key))? {
                if self.options.mode != Mode::DryRun {
                    self.store.put_result(&result)?;
                }
                return Ok(Some(result));
            }
        }
        Ok(None)
    }

    pub(super) fn look_up(&self, key: Key) -> Attempt {
        Ok(self.remote_result(key)?.map_or(Outcome::NotFound, |result| {
            Outcome::Bound(Binding::of_result(result, Status::Remote))
        }))
    }

    /// Brings a bound output's content into the store; without `download`, only finds it.
    pub(super) fn fetch_content(
        &self,
        id: NodeId,
        bound: &Binding,
        base: Option<TreeId>,
        download: bool,
    ) -> Attempt {
        let tree = bound.output.own.tree;
        let found = |checkout, status| {
            Ok(Outcome::Bound(Binding { checkout: Some(checkout), status, ..bound.clone() }))
        };
        match self.store.checkout(tree)? {
            Presence::Whole(checkout) => return found(checkout, bound.status),
            Presence::Edited => self.warn(format!(
                "the stored output of `{}` was edited, and is replaced; use -o for a copy to work in",
                self.plan.nodes[id].title()
            )),
            Presence::Absent => {}
        }
        if download {
            return self
                .pull(id, tree, base)?
                .map_or(Ok(Outcome::NotFound), |checkout| found(checkout, Status::Remote));
        }
        for remote in self.remotes {
            if self.or_miss(remote.holds(self.store, tree).map(Some))? == Some(true) {
                return Ok(Outcome::Elsewhere);
            }
        }
        Ok(Outcome::NotFound)
    }

    /// A step need not be reproducible, so where its content is lost, a remote may have another output.
    pub(super) fn fetch_step(
        &self,
        id: NodeId,
        key: Key,
        bound: &Binding,
        base: Option<TreeId>,
        download: bool,
    ) -> Attempt {
        let outcome = self.fetch_content(id, bound, base, download)?;
        if !download || !matches!(outcome, Outcome::NotFound) {
            return Ok(outcome);
        }
        for remote in self.remotes {
            let Some(other) = self.or_miss(remote.result(key))? else { continue };
            if other.record.output == bound.output {
                let title = self.plan.nodes[id].title();
                self.note_pull_trouble(format!(
                    "remote {} has a result for `{title}`, but not its content",
                    remote.name()
                ));
            } else if let Some(checkout) = self.pull(id, other.record.output.own.tree, base)? {
                self.store.put_result(&other)?;
                return Ok(Outcome::Bound(Binding {
                    checkout: Some(checkout),
                    ..Binding::of_result(other, Status::Remote)
                }));
            }
        }
        Ok(Outcome::NotFound)
    }

    /// Downloads a tree of a node from the first remote that has it whole.
    pub(super) fn pull(
        &self,
        id: NodeId,
        tree: TreeId,
        base: Option<TreeId>,
    ) -> Result<Option<Checkout>, Failure> {
        for remote in self.remotes {
            let similar = [self.earlier_trees(id).as_slice(), base.as_slice()].concat();
            if let Some(checkout) =
                self.or_miss(remote.pull(self.store, tree, &similar, self.cancel))?
            {
                (self.on_event)(Event::Downloaded {
                    title: &self.plan.nodes[id].title(),
                    remote: &remote.name(),
                });
                return Ok(Some(checkout));
            }
        }
        Ok(None)
    }

    pub(super) fn push(&self, id: NodeId, upload: &Upload) {
        for remote in self.remotes.iter().filter(|remote| remote.is_writable()) {
            let pushed = match upload {
                Upload::Result { result, similar } => self.push_result(id, remote, result, similar),
                Upload::LogOfFailure(key) => {
                    self.push_log_of_failure(remote, *key).map_err(Failure::from)
                }
            };
            if let Some(failure) = pushed.err().filter(|failure| !failure.cancelled) {
                self.troubles().push.insert(failure.message.clone());
                self.warn(failure.message);
            }
        }
    }

    fn push_result(
        &self,
        id: NodeId,
        remote: &Remote,
        result: &Sealed<BuildResult>,
        similar: &[TreeId],
    ) -> Result<(), Failure> {
        let node = &self.plan.nodes[id];
        let (title, tree) = (node.title(), result.record.output.own.tree);
        // An interrupted build still pushes what it had finished; an interrupted push stops.
        let cancel =
            if self.options.mode == Mode::Push { self.cancel.clone() } else { Cancel::default() };
        let mut pushed = remote.push(self.store, result, &node.label, similar, &cancel)?;
        if pushed == Pushed::NoContent && self.pull(id, tree, None)?.is_some() {
            pushed = remote.push(self.store, result, &node.label, similar, &cancel)?;
        }
        let name = remote.name();
        match pushed {
            Pushed::Sent => (self.on_event)(Event::Pushed { title: &title, remote: &name }),
            Pushed::AlreadyThere => {}
            Pushed::NoContent => self.warn(format!("`{title}` is not pushed to {name}: its content is neither here nor on a named remote")),
            Pushed::Lost(winner) => {
                // With its content, so that the store stays able to work alone.
                if self.pull(id, winner.record.output.own.tree, Some(tree))?.is_some() {
                    self.store.put_result(&winner)?;
                    self.warn(format!("`{title}` is not reproducible: remote {name} already had another output, which later runs here will use"));
                }
            }
        }
        Ok(())
    }

    /// The log of a result that the remote has must stay that result's.
    fn push_log_of_failure(&self, remote: &Remote, key: Key) -> Result<(), Error> {
        match remote.result(key)? {
            None => remote.push_log(self.store, key),
            Some(_) => Ok(()),
        }
    }
}
