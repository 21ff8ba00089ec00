//! The output that a run has settled on for a source or step.

use std::sync::Arc;

use mlb_fetchers::Pin;
use mlb_store::{BuildResult, Checkout, Derivation, Key, Output, Sealed, TreeId};

use crate::report::Status;

/// A source's pin, with the derivation that its result is filed under.
pub(crate) struct KeyedPin {
    pub(crate) pin: Pin,
    pub(crate) derivation: Derivation,
    pub(crate) key: Key,
}

/// Steps need not be reproducible, so a key may have several outputs. A run uses only this one.
#[derive(Clone)]
pub(crate) struct Binding {
    pub(crate) output: Output,
    /// The key of the result. With what its step used of the host, that is more than the declared facts.
    pub(crate) key: Option<Key>,
    /// The record that a push sends. `path` sources and uncached steps have none.
    pub(crate) result: Option<Arc<Sealed<BuildResult>>>,
    pub(crate) pin: Option<Arc<KeyedPin>>,
    /// The output's files, once they have been checked or fetched.
    pub(crate) checkout: Option<Checkout>,
    pub(crate) status: Status,
}

impl Binding {
    pub(crate) fn new(output: Output, status: Status) -> Self {
        Self { output, key: None, result: None, pin: None, checkout: None, status }
    }

    pub(crate) fn of_result(result: Sealed<BuildResult>, status: Status) -> Self {
        let (output, key) = (result.record.output.clone(), Some(result.record.derivation.key()));
        Self { key, result: Some(Arc::new(result)), ..Self::new(output, status) }
    }

    pub(crate) fn with_checkout(self, checkout: Checkout, status: Status) -> Self {
        Self { checkout: Some(checkout), status, ..self }
    }

    pub(crate) fn tree(&self) -> TreeId {
        self.output.own.tree
    }
}
