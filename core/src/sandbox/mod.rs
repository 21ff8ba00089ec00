//! Runs a command in namespaces of its own, without root and without a daemon.
//!
//! mlb starts itself again as a helper and sends it a [`Request`] on stdin, so no secret is in an
//! argument or on disk. That pipe then stays open as a lifeline: when it closes, because mlb wants
//! the step stopped or has died, the namespace's first process exits and the kernel ends the rest.

mod helper;
mod launch;
pub(crate) mod layout;
mod mounts;
mod sys;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::helper::sandbox_main;
pub(crate) use self::launch::{Ending, run};

/// The first argument that makes the binary act as the helper.
pub const SANDBOX_ARGUMENT: &str = "__sandbox";

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    /// An empty folder on the host, to build the root in.
    pub(crate) staging: PathBuf,
    /// In any order; of two at one target, the later wins.
    pub(crate) mounts: Vec<Mount>,
    pub(crate) network: bool,
    pub(crate) workdir: PathBuf,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) command: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mount {
    pub(crate) target: PathBuf,
    pub(crate) source: Source,
}

/// Paths on the host are canonical.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Source {
    /// A file or folder, read-only.
    Host(PathBuf),
    Writable(PathBuf),
    /// `lower` with changes going to `upper`. `work` is an empty folder beside that.
    Overlay {
        lower: PathBuf,
        upper: PathBuf,
        work: PathBuf,
    },
    /// An empty folder in memory, to hide one of the host's.
    Empty,
    File {
        content: Vec<u8>,
        executable: bool,
    },
    Symlink(PathBuf),
}

impl Mount {
    pub(crate) fn new(target: impl Into<PathBuf>, source: Source) -> Self {
        Self { target: target.into(), source }
    }

    /// Shows a canonical path of the host at that same path.
    pub(crate) fn host(path: impl AsRef<Path>) -> Self {
        Self::new(path.as_ref(), Source::Host(path.as_ref().to_owned()))
    }

    /// Shows a path of the host, and the `real` one that its symlinks lead to. In the system's
    /// folders there is nothing to do.
    pub(crate) fn host_by_both_names(path: &Path, real: PathBuf) -> impl Iterator<Item = Self> {
        let is_hidden = |mount: &Self| !crate::host::system::is_system(&mount.target);
        [Self::new(path, Source::Host(real.clone())), Self::host(real)]
            .into_iter()
            .filter(is_hidden)
    }

    pub(crate) fn file(target: impl Into<PathBuf>, content: impl Into<Vec<u8>>) -> Self {
        Self::new(target, Source::File { content: content.into(), executable: false })
    }

    pub(crate) fn program(target: impl Into<PathBuf>, script: String) -> Self {
        Self::new(target, Source::File { content: script.into(), executable: true })
    }
}
