//! The error of fetching, locking and exporting.

use std::fmt::Display;
use std::io;

use mlb_store::redact;

use crate::Sha256;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Its message holds no credentials.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] mlb_store::Error),

    /// A server, a tool or a file failed. `remedy` says what the user can do about it.
    #[error("{cause}{}{remedy}", if cause.contains('\n') { "\n       to mend it, " } else { "; " })]
    Upstream {
        cause: String,
        remedy: String,
        /// The `io::Error` or `mlb_store::Error` behind it. `cause` already quotes it, redacted.
        source: Option<Box<dyn std::error::Error + Send + Sync>>,
    },

    /// It has no remedy, because only the caller knows where the expected digest was written.
    #[error("{what} has the sha256 {found}, and not {expected}")]
    WrongDigest { what: String, expected: Sha256, found: Sha256 },
}

impl Error {
    pub(crate) fn new(cause: impl Display, remedy: impl Display) -> Self {
        let (cause, remedy) = (redact(&cause.to_string()), redact(&remedy.to_string()));
        Self::Upstream { cause, remedy, source: None }
    }

    /// An error that reads "`context`: `error`", and has `error` as its source.
    pub(crate) fn wrap(
        context: impl Display,
        error: impl Into<mlb_store::Error>,
        remedy: impl Display,
    ) -> Self {
        let error = error.into();
        Self::new(format!("{context}: {error}"), remedy).caused_by(error)
    }

    /// Sets the source, and leaves the message as it is.
    pub(crate) fn caused_by(mut self, error: impl Into<mlb_store::Error>) -> Self {
        if let Self::Upstream { source, .. } = &mut self {
            *source = Some(match error.into() {
                mlb_store::Error::Io(error) => error.into(),
                other => other.into(),
            });
        }
        self
    }

    /// The I/O error behind this one, by which a caller can recognise a full disk.
    pub fn io_error(&self) -> Option<&io::Error> {
        match self {
            Self::Store(mlb_store::Error::Io(error)) => Some(error),
            Self::Upstream { source, .. } => source.as_ref()?.downcast_ref(),
            _ => None,
        }
    }

    /// The cause and the remedy.
    pub fn into_parts(self) -> (String, String) {
        match self {
            Self::Upstream { cause, remedy, .. } => (cause, remedy),
            other => (other.to_string(), "correct it".into()),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Store(error.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_recognised_behind_any_message() {
        let full = || io::Error::from(io::ErrorKind::StorageFull);
        for error in [full().into(), Error::wrap("cannot unpack", full(), "check it")] {
            assert_eq!(error.io_error().map(io::Error::kind), Some(io::ErrorKind::StorageFull));
        }
    }
}
