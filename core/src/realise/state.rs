//! How far one node has come in a run.

use std::sync::Arc;
use std::time::Duration;

use mlb_fetchers::Pin;
use mlb_store::{BuildResult, Checkout, Derivation, InputRef, Key, Output, Sealed, TreeId};

use super::{Span, Status};
use crate::Failure;
use crate::build::Share;
use crate::dockerfile::action::Action;
use crate::host::tools::Tool;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its key is not known until its dependencies are bound.
    #[default]
    Unresolved,
    /// It has a key, and no result in the store.
    ToLookUp,
    ToBuild,
    /// It has an output, though perhaps not the content.
    Bound,
    /// It has no output and will get none.
    Ended,
}

/// A step with its inputs resolved.
pub(crate) struct Resolved<'a> {
    pub(super) derivation: Derivation,
    pub(crate) key: Key,
    /// For an instruction of a Dockerfile.
    pub(super) action: Option<Action>,
    pub(super) tools: Vec<&'a Tool>,
    /// With one user id, a machine takes what others built with many, but builds under another key.
    pub(super) can_be_built: bool,
}

/// A source with its pin, which is its derivation.
pub(super) struct Pinning {
    pub(super) pin: Pin,
    pub(super) derivation: Derivation,
    pub(super) key: Key,
}

/// The one output that a run uses for a node.
#[derive(Clone)]
pub(crate) struct Binding {
    pub(super) output: Output,
    /// What a push sends. `path` sources and uncached steps have none.
    pub(super) result: Option<Arc<Sealed<BuildResult>>>,
    pub(super) pin: Option<Arc<Pinning>>,
    pub(super) checkout: Option<Checkout>,
    pub(super) status: Status,
}

impl Binding {
    pub(super) fn of_result(result: Sealed<BuildResult>, status: Status) -> Self {
        Self {
            output: result.record.output.clone(),
            result: Some(Arc::new(result)),
            pin: None,
            checkout: None,
            status,
        }
    }
}

#[derive(Default)]
pub(super) struct State<'a> {
    pub(super) phase: Phase,
    /// A thread is working on it.
    pub(super) busy: bool,
    /// It runs although it has a result.
    pub(super) must_run: bool,
    /// An input changed while it was busy, so its key must be worked out again.
    pub(super) stale: bool,
    pub(super) resolved: Option<Arc<Resolved<'a>>>,
    /// It outlives the phase `Bound`, so that a rebuild can be compared with it.
    pub(super) binding: Option<Binding>,
    /// The content is not wanted here, and was seen to be on a remote.
    pub(super) is_elsewhere: bool,
    /// A job of this run has put it there.
    pub(super) is_delivered: bool,
    /// A key that no tier has, and that this machine cannot build.
    pub(super) out_of_reach: Option<Key>,
    /// While it is being built.
    pub(super) share: Share,
    pub(super) was_seen_waiting: bool,
    /// How it ended, if it has.
    pub(super) ending: Option<Status>,
    pub(super) time: Duration,
    pub(super) spans: Vec<Span>,
    /// Where the scheduler knows it without a comparison.
    pub(super) reason: Option<String>,
    pub(super) differs: Option<bool>,
    /// The tree that a rebuild has replaced.
    pub(super) replaced: Option<TreeId>,
    pub(super) failure: Option<Failure>,
}

impl State<'_> {
    pub(super) fn is_idle_in(&self, phase: Phase) -> bool {
        self.phase == phase && !self.busy
    }

    pub(super) fn bound(&self) -> Option<&Binding> {
        self.binding.as_ref().filter(|_| self.phase == Phase::Bound)
    }

    pub(super) fn checkout(&self) -> Option<&Checkout> {
        self.bound()?.checkout.as_ref()
    }

    /// Whether dependents can be given keys. That takes no content, so it holds where only the
    /// content was found to be missing.
    pub(super) fn has_output(&self) -> bool {
        self.binding.is_some()
            && (self.phase == Phase::Bound || self.ending == Some(Status::Missing))
    }

    pub(super) fn key(&self) -> Option<Key> {
        let of_pin = || Some(self.binding.as_ref()?.pin.as_ref()?.key);
        self.resolved.as_ref().map(|resolved| resolved.key).or_else(of_pin)
    }

    pub(super) fn supply(&self) -> Option<InputRef> {
        let binding = self.binding.as_ref().filter(|_| self.has_output())?;
        Some(InputRef { tree: binding.output.own.tree, key: self.key() })
    }

    pub(super) fn status(&self) -> Status {
        self.bound().map(|binding| binding.status).or(self.ending).unwrap_or(Status::Skipped)
    }
}
