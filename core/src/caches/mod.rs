//! The caches that tools keep between runs of a step. They may make a step faster, and never different.
//!
//! A compile cache (ccache, Bazel) is served to the tool over HTTP, entry by entry. A folder cache
//! (pip, a build folder) is mounted whole. This module has the rules; `runner` applies them.

pub(crate) mod entries;
pub(crate) mod http;
pub(crate) mod kind;
pub(crate) mod ledger;
pub(crate) mod peer;
pub(crate) mod toolchain;
pub(crate) mod tracking;

use mlb_store::{Derivation, FileId, Key, Store};

use crate::key::{Fact, RULES};

/// A compile cache that mlb serves entry by entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tool {
    Ccache,
    Bazel,
}

impl Tool {
    pub(crate) const ALL: [Self; 2] = [Self::Ccache, Self::Bazel];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ccache => "ccache",
            Self::Bazel => "bazel",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|tool| tool.name() == name)
    }

    /// Only builds with the same scope share entries. Those who require the sandbox share none with
    /// those who may run without it.
    pub(crate) fn scope(self, toolchain: impl std::fmt::Display, store: &Store) -> FileId {
        FileId::of(format!("{} {} {toolchain}", self.name(), store.requires_sandbox()).as_bytes())
    }
}

/// What every snapshot of a folder cache is filed under, beside facts of its own.
pub(crate) fn snapshots_of(name: &str) -> Derivation {
    let mut derivation = Derivation::of_cache(name);
    derivation.set(Fact::Rules, RULES);
    derivation
}

/// The snapshot of a cache mount as the `RUN` with this key left it.
pub(crate) fn left_by(name: &str, key: Key) -> Derivation {
    let mut derivation = snapshots_of(name);
    derivation.set("left by", key);
    derivation
}

/// The variables that point ccache at a URL.
pub(crate) fn ccache_variables(url: &str) -> [(&'static str, String); 3] {
    // An entry may have to come from a remote first, and ccache waits no longer than this.
    let storage = format!("{url}|layout=flat|connect-timeout=10000|operation-timeout=60000");
    [
        ("CCACHE_REMOTE_STORAGE", storage.clone()),
        ("CCACHE_SECONDARY_STORAGE", storage),
        ("CCACHE_REMOTE_ONLY", "1".into()),
    ]
}
