//! Pushing results to the remotes.

use std::sync::Arc;

use mlb_store::{BuildResult, Cancel, Direction, Key, Pushed, Remote, Sealed, TreeId};

use super::{CacheTiers, Subject};
use crate::error::Failure;
use crate::key::Fact;
use crate::options::Mode;
use crate::report::Event;

pub(crate) enum Upload {
    /// A result with its files, but for those that the remote already has in the `similar` trees.
    Result {
        result: Arc<Sealed<BuildResult>>,
        similar: Vec<TreeId>,
    },
    /// A pinned source that one remote has, and that this store has never needed.
    FromAnotherRemote(Key),
    LogOfFailure(Key),
    /// The snapshot of a folder cache.
    Snapshot(Arc<Sealed<BuildResult>>),
}

impl CacheTiers<'_> {
    /// Pushes to each writable remote. A push that fails gives a warning.
    pub(crate) fn push(&self, subject: &Subject, upload: &Upload) {
        for remote in self.remotes.iter().filter(|remote| remote.is_writable()) {
            let pushed = self.push_to(remote, subject, upload);
            if let Some(failure) = pushed.err().filter(|failure| !failure.cancelled) {
                self.errors.lock().push.insert(failure.message.clone(), failure.clone());
                self.reporter.warn(failure.message);
            }
        }
    }

    fn push_to(&self, remote: &Remote, subject: &Subject, upload: &Upload) -> Result<(), Failure> {
        match upload {
            Upload::Result { result, similar } => {
                self.push_result(subject, remote, result, similar)
            }
            Upload::FromAnotherRemote(key) => match self.remote_result(&(*key).into())? {
                Some(result) => self.push_result(subject, remote, &result, &[]),
                None => Ok(()),
            },
            Upload::Snapshot(result) => {
                let label = &result.record.label;
                let meter = self.meter(Direction::Up, &label.step);
                Ok(remote
                    .push(self.store, result, label, &[], &meter, &Cancel::default())
                    .map(drop)?)
            }
            Upload::LogOfFailure(key) => Ok(remote.push_log_of_failure(self.store, *key)?),
        }
    }

    fn is_answered_before(&self, remote: &Remote, key: Key) -> bool {
        let mut earlier = self.remotes.iter().take_while(|earlier| !std::ptr::eq(*earlier, remote));
        earlier.any(|earlier| matches!(earlier.result(self.store, key), Ok(Some(_))))
    }

    pub(crate) fn push_result(
        &self,
        subject: &Subject,
        remote: &Remote,
        result: &Sealed<BuildResult>,
        similar: &[TreeId],
    ) -> Result<(), Failure> {
        let (Subject { title, label }, record) = (subject, &result.record);
        let tree = record.output.own.tree;
        // An interrupted build still pushes what it had finished; an interrupted `cache push` stops.
        let cancel =
            if self.options.mode == Mode::Push { self.cancel.clone() } else { Cancel::default() };
        // An edited instruction has a new label, so the remote does not know its predecessor.
        let is_instruction = record.derivation.get(Fact::Instruction.name()).is_some();
        let predecessor = record.provenance.predecessor.filter(|_| is_instruction);
        let earlier = predecessor.and_then(|key| Some(self.past_result(key)?.0.output.own.tree));
        let similar = &[earlier.as_slice(), similar].concat();
        let push = || {
            remote.push(
                self.store,
                result,
                label,
                similar,
                &self.meter(Direction::Up, title),
                &cancel,
            )
        };
        let mut pushed = push()?;
        if pushed == Pushed::NoContent && self.pull(subject, tree, None)?.is_some() {
            pushed = push()?;
        }
        let name = remote.name();
        match pushed {
            Pushed::Sent => self.reporter.send(Event::Pushed { title, remote: &name }),
            Pushed::AlreadyThere => {}
            Pushed::NoContent => self.reporter.warn(format!("`{title}` is not pushed to {name}: its content is neither here nor on a named remote")),
            // Look-ups go in order, so a later remote's output must not displace an earlier one's.
            Pushed::Lost(_) if self.is_answered_before(remote, result.record.derivation.key()) => {
                self.reporter.warn(format!("`{title}` is not reproducible: remote {name} has another output than an earlier remote"));
            }
            Pushed::Lost(winner) => {
                // Its files come along, so that the store still works without the remote.
                if self.pull(subject, winner.record.output.own.tree, Some(tree))?.is_some() {
                    self.store.put_result(&winner)?;
                    self.reporter.warn(format!("`{title}` is not reproducible: remote {name} already had another output, which later runs here will use"));
                }
            }
        }
        Ok(())
    }
}
