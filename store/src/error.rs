use std::io;
use std::path::{Path, PathBuf};

use crate::format::codec::DecodeError;
use crate::format::id::TreeId;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the user can do about an I/O error that is the machine's fault, such as a full disk.
pub fn io_hint(error: &io::Error) -> Option<&'static str> {
    use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    // An error that had a path added keeps its kind but not its errno. EMFILE has no kind of its
    // own, so it can be recognised only by the operating system's text at the error's end.
    let out_of_descriptors = io::Error::from(rustix::io::Errno::MFILE).to_string();
    match error.kind() {
        StorageFull | QuotaExceeded => {
            Some("make room there, as `mlb cache gc --max-size SIZE` does in the store")
        }
        ReadOnlyFilesystem => Some("mlb must be able to write there"),
        _ => error.to_string().ends_with(&out_of_descriptors).then_some("raise `ulimit -n`"),
    }
}

/// Gives an error the message of its usual cause. A full disk is never that cause, and stays as
/// it is, so that it gets its own hint.
pub fn reworded(
    error: impl Into<io::Error>,
    message: impl FnOnce(&io::Error) -> String,
) -> io::Error {
    let error = error.into();
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => error,
        _ => io::Error::other(message(&error)),
    }
}

/// Lists the first few paths for a message, and counts the rest.
pub fn some_paths(paths: &[impl AsRef<Path>]) -> String {
    const SHOWN: usize = 5;
    let shown = paths.iter().take(SHOWN).map(|path| path.as_ref().display().to_string());
    let rest = (paths.len() > SHOWN).then(|| format!("and {} more", paths.len() - SHOWN));
    shown.chain(rest).collect::<Vec<_>>().join(", ")
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// File operations go through `fs_err`, so the message names the path.
    #[error(transparent)]
    Io(#[from] io::Error),

    #[error("the tree {0}; split it, or exclude a part")]
    TooLarge(DecodeError),

    #[error(
        "{0} holds other files and is not an mlb store; \
         give --store or MLB_STORE a new or empty folder"
    )]
    NotAStore(PathBuf),

    #[error(
        "{place} is marked {found:?}, a format that this mlb does not know; \
         upgrade mlb, or use another folder"
    )]
    UnknownFormat { place: String, found: String },

    #[error("{0} changed while it was being read; exclude it, or stop what writes to it")]
    Changed(PathBuf),

    #[error("{path} cannot be stored: {why}")]
    Unstorable { path: PathBuf, why: String },

    #[error("the stored copy of tree {0:.12} was edited, so it cannot be pushed; realise it again")]
    ContentLost(TreeId),

    #[error("cannot copy the output to {path}: {why}")]
    NotAnOutputFolder { path: PathBuf, why: String },

    #[error(
        "cannot copy the output to {path}: it would replace what was changed, added or mounted there: {entries}; move that away, or name another folder"
    )]
    WouldReplace { path: PathBuf, entries: String },

    #[error("the store's index cannot be used: {0}")]
    Index(#[from] sled::Error),

    #[error("{0}")]
    BadRemote(String),

    #[error("{0}")]
    Cloud(String),

    #[error("remote {remote} cannot be {access}: {cause}")]
    Unreachable { remote: String, access: &'static str, cause: String, hint: Option<&'static str> },

    #[error("remote {remote} is damaged: {object} {why}; the next push from this store repairs it")]
    Damaged { remote: String, object: String, why: DecodeError },

    /// Look-ups turn this into a miss. A push reports it, since it must not replace the object.
    #[error("remote {remote} has {object} from a newer mlb, which is left as it is; upgrade mlb")]
    Newer { remote: String, object: String },

    #[error("nothing was collected in {place}, as {why}")]
    NotCollectable { place: String, why: GcBlocker },

    #[error("interrupted")]
    Cancelled,
}

/// Why a garbage collector cannot tell what is still needed.
#[derive(Debug, thiserror::Error)]
pub enum GcBlocker {
    #[error("a pin is damaged; run `mlb cache verify --repair`, and pin again what it kept")]
    DamagedPin,
    #[error("it lacks the marker of an mlb remote")]
    NoMarker,
    #[error("a newer mlb wrote {}, which may need anything there; upgrade mlb", some_paths(.0))]
    Newer(Vec<String>),
}

impl Error {
    /// A remedy to show after the message. Only I/O errors have one: the others state their own.
    pub fn hint(&self) -> Option<&'static str> {
        match self {
            Self::Io(error) | Self::Index(sled::Error::Io(error)) => io_hint(error),
            Self::Unreachable { hint, .. } => *hint,
            _ => None,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            other => Self::other(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    #[test]
    fn a_hint_outlasts_the_added_path() {
        let hint = |errno| super::io_hint(&crate::fsutil::at("file".as_ref())(errno));
        let errors = [Errno::NOSPC, Errno::DQUOT, Errno::ROFS, Errno::MFILE, Errno::IO];
        let first_words = errors.map(|errno| hint(errno).and_then(|hint| hint.split(' ').next()));
        assert_eq!(first_words, [Some("make"), Some("make"), Some("mlb"), Some("raise"), None]);
    }
}
