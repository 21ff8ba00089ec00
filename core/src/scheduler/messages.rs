//! What the scheduler asks its caller to do, and what the caller answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use mlb_store::{BuildResult, Key, Output, Sealed};

use super::state::NodeState;
use crate::error::Failure;
use crate::key::KeyedStep;
use crate::plan::NodeId;
use crate::report::{Activity, Span};
use crate::runner::Share;
use crate::tiers::{Binding, Reach, Upload};

/// Something to do for one node. Only `Start` may take long. The caller does each other action, and
/// answers it, before it asks for the next.
pub(crate) enum Action {
    /// Look for the source's pin in the lock, and answer [`Event::Pinned`].
    FindPin,
    /// Work out the step's key, look for it in the store, and answer [`Event::Keyed`].
    DeriveKey,
    /// The step is going to run on this machine. If no script can run in an image here, answer
    /// [`Event::ImagesRefused`].
    CheckSandbox,
    /// Prepare the first sandbox in the background.
    WarmUp,
    /// Find why the step would have to run, and answer [`Event::Missing`].
    ExplainMiss,
    /// Put these results into the store, and answer [`Event::Adopted`].
    Adopt(Adoptions),
    /// Tell the user that the node's status is now known.
    Report(Box<NodeState>),
    Warn(String),
    /// Cancel the cluster's jobs that have not begun.
    WindDown,
    /// Stop the node's build or wait, which then ends with [`Outcome::LeftToOthers`].
    Interrupt,
    /// Run a task in the background, and answer [`Event::Finished`] when it ends.
    Start(Task),
}

pub(crate) enum Task {
    Snapshot,
    /// `ancestors` is empty unless some may give way to a remote's outputs.
    LookUp {
        ancestors: Vec<Ancestor>,
    },
    Fetch(Reach),
    Acquire,
    /// Wait until no other runner is building the step, and look it up again.
    Wait,
    /// If another process is building the key, the caller answers [`Event::KeyLocked`] instead.
    Build(BuildTask),
    Push(Upload),
}

impl Task {
    pub(crate) fn activity(&self) -> Activity {
        match self {
            Self::Snapshot => Activity::Snapshot,
            Self::LookUp { .. } => Activity::LookUp,
            Self::Fetch(_) => Activity::Fetch,
            Self::Acquire => Activity::Acquire,
            Self::Wait => Activity::Wait,
            Self::Build(_) => Activity::Build,
            Self::Push(_) => Activity::Push,
        }
    }
}

pub(crate) struct BuildTask {
    pub(crate) share: Share,
    /// A result that has turned up meanwhile will do.
    pub(crate) may_reuse: bool,
    /// For each cache mount of a `RUN`, by its id.
    pub(crate) cache_writers: BTreeMap<String, CacheWriter>,
}

/// The last `RUN` above a step that writes to one of the step's cache mounts.
pub(crate) struct CacheWriter {
    pub(crate) id: NodeId,
    pub(crate) key: Key,
    /// It may have left more than downloads there, and this run has not built it yet.
    pub(crate) can_run_again: bool,
}

/// A node that a step depends on, with the output that this run has for it.
pub(crate) struct Ancestor {
    pub(crate) id: NodeId,
    pub(crate) output: Output,
    /// The key of its declared facts.
    pub(crate) key: Option<Key>,
    /// An earlier run in this store built the output.
    pub(crate) is_own: bool,
}

/// Results of a remote's to use in place of this store's own.
pub(crate) type Adoptions = Vec<(NodeId, Sealed<BuildResult>)>;

/// Something that has happened to one node.
pub(crate) enum Event {
    /// The binding that the source's pin gives, if it has a pin that is known to hold.
    Pinned(Option<Binding>),
    /// The step's key, and the store's result for it if the run may use that.
    Keyed(Arc<KeyedStep>, Option<Binding>),
    ImagesRefused(Failure),
    /// Why the step would have to run.
    Missing(Option<String>),
    KeyLocked,
    Adopted(Adoptions),
    /// A build has left something to push beside its result.
    ToPush(Upload),
    Finished(Span, Result<Outcome, Failure>),
    /// An action other than a task has failed.
    Failed(Failure),
}

/// What a task has found or made.
pub(crate) enum Outcome {
    Bound(Binding),
    /// A job on a cluster has built the step, and has pushed the result.
    Delivered(Binding),
    /// The files are on a remote.
    OnRemote,
    /// A remote has a result for the step, once these ancestors take the remote's outputs.
    Converges(Adoptions),
    /// The step cannot start until this other one has run again.
    Awaits(NodeId),
    /// Another runner has claimed the step, or the task was interrupted.
    LeftToOthers,
    /// A push has found this other result under its key. The store now has it, with its files.
    Displaced(Box<Sealed<BuildResult>>),
    /// No tier has the result or the files.
    NotFound,
}
