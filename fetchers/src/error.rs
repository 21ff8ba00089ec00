use mlb_store::redact;

use crate::Sha256;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// No credentials are in it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] mlb_store::Error),

    #[error("{cause}{}{remedy}", if cause.contains('\n') { "\n       to mend it, " } else { "; " })]
    Upstream { cause: String, remedy: String },

    /// The remedy depends on where the digest came from, which the caller knows.
    #[error("{what} has the sha256 {found}, and not {expected}")]
    WrongDigest { what: String, expected: Sha256, found: Sha256 },
}

impl Error {
    pub(crate) fn new(cause: impl AsRef<str>, remedy: impl AsRef<str>) -> Self {
        Self::Upstream { cause: redact(cause.as_ref()), remedy: redact(remedy.as_ref()) }
    }

    /// The cause and the remedy.
    pub fn into_parts(self) -> (String, String) {
        match self {
            Self::Upstream { cause, remedy } => (cause, remedy),
            other => (other.to_string(), "correct it".into()),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Store(error.into())
    }
}
