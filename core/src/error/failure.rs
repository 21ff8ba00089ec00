//! An error that comes up while a source is fetched or a step runs.

use std::fmt::Display;
use std::path::PathBuf;

/// Why a source or step has no result.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Failure {
    pub message: String,
    /// The end of its log.
    pub tail: String,
    pub log: Option<PathBuf>,
    pub cancelled: bool,
    /// What the step wrote is kept.
    pub has_failed_build: bool,
}

impl Failure {
    pub(crate) fn new(message: impl Display) -> Self {
        Self {
            message: message.to_string(),
            tail: String::new(),
            log: None,
            cancelled: false,
            has_failed_build: false,
        }
    }
}

impl From<mlb_store::Error> for Failure {
    fn from(error: mlb_store::Error) -> Self {
        let cancelled = matches!(error, mlb_store::Error::Cancelled);
        Self { cancelled, ..Self::new(error.to_string()) }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        mlb_store::Error::from(error).into()
    }
}
