use std::io;
use std::path::{Path, PathBuf};

use crate::format::codec::Malformed;
use crate::format::id::TreeId;

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) const DAMAGED_PIN: &str =
    "a pin is damaged; run `mlb cache verify --repair`, and pin again what it kept";

/// The first few of some paths, for a message.
pub fn some_paths(paths: &[impl AsRef<Path>]) -> String {
    const SHOWN: usize = 5;
    let shown = paths.iter().take(SHOWN).map(|path| path.as_ref().display().to_string());
    let rest = (paths.len() > SHOWN).then(|| format!("and {} more", paths.len() - SHOWN));
    shown.chain(rest).collect::<Vec<_>>().join(", ")
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Raised through `fs_err`, so the message names the path.
    #[error(transparent)]
    Io(#[from] io::Error),

    #[error("the tree {0}; split it, or exclude a part")]
    TooLarge(Malformed),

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

    #[error("the store's index cannot be used: {0}")]
    Index(#[from] sled::Error),

    #[error("{0}")]
    BadRemote(String),

    #[error("{0}")]
    Cloud(String),

    #[error("remote {remote} cannot be {access}: {cause}")]
    Unreachable { remote: String, access: &'static str, cause: String },

    #[error("remote {remote} is damaged: {object} {why}; the next push from this store repairs it")]
    Damaged { remote: String, object: String, why: Malformed },

    #[error("nothing was collected in {place}, as {why}")]
    NotCollectable { place: String, why: &'static str },

    #[error("interrupted")]
    Cancelled,
}
