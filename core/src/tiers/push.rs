//! Pushing results to the remotes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use mlb_store::{
    BuildResult, Cancel, Direction, Key, LIKELY_WORTH, Pushed, Remote, Sealed, TreeId,
};

use super::{CacheTiers, Subject};
use crate::error::Failure;
use crate::key::Fact;
use crate::options::Mode;
use crate::report::{Event, Unpushed};

/// One push of this size uses every core and fills its buffers, so several at once only take more memory.
const LARGE_PACKAGE: u64 = 64 << 20;

/// How many packages are moved at once. Most are small, and wait for answers; a large one takes memory.
pub(crate) const PACKAGES_AT_ONCE: usize = 3;

#[derive(Clone)]
pub(crate) enum Upload {
    /// A result with its files, but for those that the remote already has in the `similar` trees.
    Result {
        result: Arc<Sealed<BuildResult>>,
        similar: Vec<TreeId>,
    },
    /// A pinned source that one remote has, and that this store has never needed.
    FromAnotherRemote(Key),
    LogOfFailure(Key),
    /// What a step has made beside its output: the snapshot of a folder cache, or a package's wheel.
    ByProduct(Arc<Sealed<BuildResult>>),
}

impl Upload {
    /// The key of the source's or step's own result, if that is what is sent.
    fn key(&self) -> Option<Key> {
        match self {
            Self::Result { result, .. } => Some(result.record.derivation.key()),
            Self::FromAnotherRemote(key) => Some(*key),
            Self::LogOfFailure(_) | Self::ByProduct(_) => None,
        }
    }

    /// What others would lose without it. Pushes run beside the steps, so a quick one's waits as if
    /// its time were unknown.
    fn worth(&self) -> Option<Duration> {
        let (Self::Result { result, .. } | Self::ByProduct(result)) = self else { return None };
        Some(Duration::from_millis(result.record.build_millis)).filter(|it| *it > LIKELY_WORTH)
    }
}

/// An upload that one remote lacks.
struct FailedPush {
    remote: Remote,
    subject: Subject,
    upload: Arc<Upload>,
    /// It is `None` if no tier has the content.
    failure: Option<Failure>,
}

#[derive(Default)]
pub(super) struct FailedPushes {
    all: Vec<FailedPush>,
    /// The last upload of each subject's own result. A step that is built again, or gets another key,
    /// no longer needs an earlier one.
    latest: HashMap<Subject, Arc<Upload>>,
}

impl FailedPushes {
    fn is_still_needed(&self, FailedPush { subject, upload, .. }: &FailedPush) -> bool {
        upload.key().is_none() || Arc::ptr_eq(&self.latest[subject], upload)
    }
}

const NO_CONTENT: &str = "its content is neither here nor on a named remote";

impl CacheTiers<'_> {
    /// Pushes to each writable remote. A push that fails gives a warning, and is kept for
    /// [`Self::retry_pushes`]. Gives the result that has taken the place of the upload's in the store.
    pub(crate) fn push(&self, subject: &Subject, upload: &Upload) -> Option<Sealed<BuildResult>> {
        let (upload, mut winner) = (&Arc::new(upload.clone()), None);
        if upload.key().is_some() {
            self.failed_pushes.lock().latest.insert(subject.clone(), upload.clone());
        }
        for remote in self.remotes.iter().filter(|remote| remote.is_writable()) {
            let remote = remote.worth(upload.worth()).until(self.cancel);
            let remote = if self.finishes_pushes() { remote.finishing() } else { remote };
            winner = winner.or(self.push_or_keep(remote, subject, upload));
        }
        winner
    }

    fn push_or_keep(
        &self,
        remote: Remote,
        subject: &Subject,
        upload: &Arc<Upload>,
    ) -> Option<Sealed<BuildResult>> {
        let failure = match self.push_to(&remote, subject, upload) {
            Ok(Pushed::Lost(winner)) => return Some(*winner),
            Ok(Pushed::Sent | Pushed::AlreadyThere) => return None,
            Ok(Pushed::NoContent) => None,
            Err(failure) => Some(failure),
        };
        if let Some(failure) = failure.as_ref().filter(|failure| !failure.cancelled) {
            self.errors.lock().push.insert(failure.message.clone(), failure.clone());
            self.reporter.warn(failure.message.clone());
        }
        let (subject, upload) = (subject.clone(), upload.clone());
        self.failed_pushes.lock().all.push(FailedPush { remote, subject, upload, failure });
        None
    }

    /// Tries each push that has failed once more, in their order, and gives the results that stay unpushed.
    pub(crate) fn retry_pushes(&self) -> Vec<Unpushed> {
        if !self.cancel.is_cancelled() {
            let mut failed = std::mem::take(&mut self.failed_pushes.lock().all);
            for FailedPush { remote, failure, .. } in &failed {
                remote.try_again();
                failure.iter().for_each(|it| _ = self.errors.lock().push.remove(&it.message));
            }
            failed.retain(|it| self.failed_pushes.lock().is_still_needed(it));
            failed
                .into_iter()
                .for_each(|it| _ = self.push_or_keep(it.remote, &it.subject, &it.upload));
        }
        let describe = |FailedPush { remote, subject, upload, failure }: &FailedPush| {
            Some(Unpushed {
                title: subject.title.clone(),
                key: upload.key()?,
                remote: remote.name(),
                why: failure.as_ref().map_or(NO_CONTENT, |failure| &failure.message).into(),
            })
        };
        let failed = self.failed_pushes.lock();
        failed.all.iter().filter(|it| failed.is_still_needed(it)).filter_map(describe).collect()
    }

    fn push_to(
        &self,
        remote: &Remote,
        subject: &Subject,
        upload: &Upload,
    ) -> Result<Pushed, Failure> {
        match upload {
            Upload::Result { result, similar } => {
                self.push_result(subject, remote, result, similar)
            }
            Upload::FromAnotherRemote(key) => {
                let query = &(*key).into();
                match self.remote_result(query)?.or(self.look_up_again(query)?) {
                    Some(result) => self.push_result(subject, remote, &result, &[]),
                    None => Ok(Pushed::AlreadyThere),
                }
            }
            Upload::ByProduct(result) => {
                self.push_by_product(remote, result).map(|()| Pushed::Sent)
            }
            Upload::LogOfFailure(key) => {
                Ok(remote.push_log_of_failure(self.store, *key).map(|()| Pushed::Sent)?)
            }
        }
    }

    fn push_by_product(
        &self,
        remote: &Remote,
        result: &Sealed<BuildResult>,
    ) -> Result<(), Failure> {
        let label = &result.record.label;
        let meter = self.meter(Direction::Up, &label.step);
        Ok(remote
            .push(self.store, result, label, &[], &meter, &self.cancel_of_pushes())
            .map(drop)?)
    }

    /// An interrupted build still pushes what it had finished; an interrupted `cache push` stops.
    fn finishes_pushes(&self) -> bool {
        self.options.mode != Mode::Push
    }

    fn cancel_of_pushes(&self) -> Cancel {
        if self.finishes_pushes() { Cancel::default() } else { self.cancel.clone() }
    }

    /// Pushes the packages of an environment that the remote lacks, and gives their trees. The
    /// environment then only refers to their content.
    fn push_packages(
        &self,
        remote: &Remote,
        environment: &BuildResult,
    ) -> Result<Vec<TreeId>, Failure> {
        let is_package =
            |name: &str| Fact::parse(name).is_some_and(|(kind, _)| kind == Fact::Package);
        let parts = environment.provenance.inputs.iter().filter(|(name, _)| is_package(name));
        let parts = Vec::from_iter(parts.map(|(_, part)| part));
        if parts.is_empty()
            || matches!(remote.result(self.store, environment.derivation.key()), Ok(Some(_)))
        {
            return Ok(Vec::new());
        }
        let large_turn = parking_lot::Mutex::new(());
        mlb_store::in_parallel(PACKAGES_AT_ONCE, &parts, |(): &mut (), part| {
            let result = part.key.map(|key| self.store.result(key)).transpose()?.flatten();
            let Some(result) = result else { return Ok(part.tree) };
            let _turn = (result.record.size > LARGE_PACKAGE).then(|| large_turn.lock());
            self.push_by_product(remote, &result).map(|()| part.tree)
        })
    }

    fn is_answered_before(&self, remote: &Remote, key: Key) -> bool {
        let mut earlier = self.remotes.iter().take_while(|earlier| earlier.name() != remote.name());
        earlier.any(|earlier| matches!(earlier.result(self.store, key), Ok(Some(_))))
    }

    /// Gives [`Pushed::Lost`] only if the store has taken the remote's result in place of this one.
    pub(crate) fn push_result(
        &self,
        subject: &Subject,
        remote: &Remote,
        result: &Sealed<BuildResult>,
        similar: &[TreeId],
    ) -> Result<Pushed, Failure> {
        let (Subject { title, label }, record) = (subject, &result.record);
        let tree = record.output.own.tree;
        let cancel = self.cancel_of_pushes();
        // An edited instruction has a new label, so the remote does not know its predecessor.
        let is_instruction = record.derivation.get(Fact::Instruction.name()).is_some();
        let predecessor = record.provenance.predecessor.filter(|_| is_instruction);
        let earlier = predecessor.and_then(|key| Some(self.past_result(key)?.0.output.own.tree));
        // A step may have made its change to a tree that is only on a remote.
        let lowest = self.store.lowest_layer_of(tree);
        let similar =
            &[earlier.as_slice(), similar, lowest.as_slice(), &self.push_packages(remote, record)?]
                .concat();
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
        if pushed == Pushed::NoContent
            && let Some(lowest) = lowest
            && self.open_lazily(None, subject, lowest)?.is_some()
        {
            pushed = push()?;
        }
        if pushed == Pushed::NoContent && self.pull(subject, tree, None)?.is_some() {
            pushed = push()?;
        }
        let name = remote.name();
        match &pushed {
            Pushed::Sent => self.reporter.send(Event::Pushed { title, remote: &name }),
            Pushed::AlreadyThere => {}
            Pushed::NoContent => {
                self.reporter.warn(format!("`{title}` is not pushed to {name}: {NO_CONTENT}"));
            }
            // Look-ups go in order, so a later remote's output must not displace an earlier one's.
            Pushed::Lost(_) if self.is_answered_before(remote, result.record.derivation.key()) => {
                self.reporter.warn(format!("`{title}` is not reproducible: remote {name} has another output than an earlier remote"));
                return Ok(Pushed::AlreadyThere);
            }
            Pushed::Lost(winner) => {
                // Its files come along, so that the store still works without the remote.
                if self.pull(subject, winner.record.output.own.tree, Some(tree))?.is_none() {
                    return Ok(Pushed::AlreadyThere);
                }
                self.store.put_result(winner)?;
                self.reporter.warn(format!("`{title}` is not reproducible: remote {name} already had another output, which replaces this one in the store"));
            }
        }
        Ok(pushed)
    }
}
