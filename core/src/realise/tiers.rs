//! Taking results and content from the store and the remotes, and pushing them.

use std::sync::{Arc, PoisonError};

use mlb_store::{
    BuildResult, Cancel, Checkout, Direction, Error, Key, Presence, Pushed, Remote, Sealed, TreeId,
};

use super::context::{Attempt, Context, Outcome};
use super::converge::Ancestor;
use super::state::Binding;
use super::{Event, Mode, Status};
use crate::Failure;
use crate::plan::NodeId;

pub(super) enum Upload {
    Result {
        result: Arc<Sealed<BuildResult>>,
        similar: Vec<TreeId>,
    },
    /// A pinned source that this store has never needed.
    FromAnotherRemote(Key),
    LogOfFailure(Key),
    /// Of a folder cache.
    Snapshot(Arc<Sealed<BuildResult>>),
}

impl Context<'_> {
    /// Trouble with a remote is a miss and a warning. Any other is the step's failure.
    pub(super) fn or_miss<T>(
        &self,
        answer: Result<Option<T>, Error>,
    ) -> Result<Option<T>, Failure> {
        match answer {
            Err(error @ (Error::Unreachable { .. } | Error::Damaged { .. })) => {
                self.troubles().has_damage |= matches!(error, Error::Damaged { .. });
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

    pub(super) fn note_denials(&self) {
        self.remotes
            .iter()
            .filter_map(Remote::read_denial)
            .for_each(|denial| self.note_pull_trouble(denial.to_string()));
    }

    /// The first remote's result for a key.
    pub(super) fn peek_at_remotes(&self, key: Key) -> Result<Option<Sealed<BuildResult>>, Failure> {
        let asked = || self.asked.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(answer) = asked().get(&key) {
            return Ok(answer.clone());
        }
        let mut answers =
            self.remotes.iter().map(|remote| self.or_miss(remote.result(self.store, key)));
        let answer = answers.find_map(Result::transpose).transpose()?;
        self.note_denials();
        asked().insert(key, answer.clone());
        Ok(answer)
    }

    /// The same, but a hit fills the store.
    pub(super) fn remote_result(&self, key: Key) -> Result<Option<Sealed<BuildResult>>, Failure> {
        let result = self.peek_at_remotes(key)?;
        result.iter().try_for_each(|result| self.adopt(result))?;
        Ok(result)
    }

    pub(super) fn adopt(&self, result: &Sealed<BuildResult>) -> Result<(), Error> {
        if self.options.mode.leaves_traces() { self.store.put_result(result) } else { Ok(()) }
    }

    pub(super) fn is_on_a_remote(&self, tree: TreeId) -> Result<bool, Failure> {
        for remote in self.remotes {
            if self.or_miss(remote.holds(self.store, tree).map(Some))? == Some(true) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn look_up(&self, id: NodeId, key: Key, ancestors: &[Ancestor]) -> Attempt {
        if let Some(result) = self.remote_result(key)? {
            return Ok(Outcome::Bound(Binding::of_result(result, Status::Remote)));
        }
        let adoptions =
            if ancestors.is_empty() { Vec::new() } else { self.converge(id, ancestors)? };
        Ok(if adoptions.is_empty() { Outcome::NotFound } else { Outcome::Converges(adoptions) })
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
            let status = if bound.status == Status::Built { Status::Built } else { Status::Remote };
            return self
                .pull(id, tree, base)?
                .map_or(Ok(Outcome::NotFound), |checkout| found(checkout, status));
        }
        Ok(if self.is_on_a_remote(tree)? { Outcome::Elsewhere } else { Outcome::NotFound })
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
            let Some(other) = self.or_miss(remote.result(self.store, key))? else { continue };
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
        if let Some(private) = self.plan.executor.private_trees()
            && let Some(checkout) = self.pull_encrypted(id, tree, &private)?
        {
            return Ok(Some(checkout));
        }
        let meter = self.options.meters.add(Direction::Down, &self.plan.nodes[id].title());
        for remote in self.remotes {
            let similar = [self.earlier_trees(id).as_slice(), base.as_slice()].concat();
            if let Some(checkout) =
                self.or_miss(remote.pull(self.store, tree, &similar, &meter, self.cancel))?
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
                Upload::FromAnotherRemote(key) => self.remote_result(*key).and_then(|found| {
                    found.map_or(Ok(()), |result| self.push_result(id, remote, &result, &[]))
                }),
                Upload::Snapshot(result) => {
                    let pushed = remote.push(
                        self.store,
                        result,
                        &result.record.label,
                        &[],
                        &self.options.meters.add(Direction::Up, &result.record.label.step),
                        &Cancel::default(),
                    );
                    pushed.map(drop).map_err(Failure::from)
                }
                Upload::LogOfFailure(key) => {
                    remote.push_log_of_failure(self.store, *key).map_err(Failure::from)
                }
            };
            if let Some(failure) = pushed.err().filter(|failure| !failure.cancelled) {
                self.troubles().push.insert(failure.message.clone());
                self.warn(failure.message);
            }
        }
    }

    fn is_answered_before(&self, remote: &Remote, key: Key) -> bool {
        let mut earlier = self.remotes.iter().take_while(|earlier| !std::ptr::eq(*earlier, remote));
        earlier.any(|earlier| matches!(earlier.result(self.store, key), Ok(Some(_))))
    }

    pub(super) fn push_result(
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
        // An instruction that was edited has no history of its own.
        let is_instruction = node.step().is_some_and(|step| step.part.is_some());
        let earlier = result
            .record
            .provenance
            .predecessor
            .filter(|_| is_instruction)
            .and_then(|key| self.past_result(key));
        let similar =
            &[earlier.map(|(earlier, _)| earlier.output.own.tree).as_slice(), similar].concat();
        let push = || {
            let meter = self.options.meters.add(Direction::Up, &title);
            remote.push(self.store, result, &node.label, similar, &meter, &cancel)
        };
        let mut pushed = push()?;
        if pushed == Pushed::NoContent && self.pull(id, tree, None)?.is_some() {
            pushed = push()?;
        }
        let name = remote.name();
        match pushed {
            Pushed::Sent => (self.on_event)(Event::Pushed { title: &title, remote: &name }),
            Pushed::AlreadyThere => {}
            Pushed::NoContent => self.warn(format!("`{title}` is not pushed to {name}: its content is neither here nor on a named remote")),
            // Look-ups go in order, so a later remote's output must not displace an earlier one's.
            Pushed::Lost(_) if self.is_answered_before(remote, result.record.derivation.key()) => {
                self.warn(format!("`{title}` is not reproducible: remote {name} has another output than an earlier remote"));
            }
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
}
