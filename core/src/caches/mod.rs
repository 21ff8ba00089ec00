//! State that outlives a step. It may make the step faster, and never different.

pub(crate) mod http;
pub(crate) mod kind;
pub(crate) mod ledger;
mod peer;
pub(crate) mod toolchain;
pub(crate) mod tracking;

use std::net::TcpListener;

use mlb_store::{
    CacheSettings, CacheUse, Cancel, Derivation, EntryCache, FileId, Key, Remote, Store,
};

/// A compile cache that mlb serves entry by entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tool {
    Ccache,
    Bazel,
}

impl Tool {
    const ALL: [Self; 2] = [Self::Ccache, Self::Bazel];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ccache => "ccache",
            Self::Bazel => "bazel",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|tool| tool.name() == name)
    }

    /// Those who require the sandbox share no entries with those who may run without it.
    pub(crate) fn scope(self, toolchain: impl std::fmt::Display, store: &Store) -> FileId {
        FileId::of(format!("{} {} {toolchain}", self.name(), store.requires_sandbox()).as_bytes())
    }
}

/// What every snapshot of a folder cache is filed under, beside facts of its own.
pub(crate) fn snapshots_of(name: &str) -> Derivation {
    let mut derivation = Derivation::of_cache(name);
    derivation.set("rules", crate::derive::RULES);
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

/// For builds outside mlb.
pub struct Service<'a> {
    pub store: &'a Store,
    pub remotes: &'a [Remote],
    /// Builds with other toolchains need other names.
    pub scope: &'a str,
    pub max_size: Option<u64>,
    pub warn: &'a (dyn Fn(String) + Sync),
}

impl Service<'_> {
    /// Serves `/ccache` and `/bazel` until it is cancelled.
    pub fn serve(
        &self,
        listener: TcpListener,
        cancel: &Cancel,
    ) -> mlb_store::Result<Vec<(&'static str, CacheUse)>> {
        let open = |tool: Tool| {
            let scope = tool.scope(format_args!("outside {}", self.scope), self.store);
            let settings = CacheSettings { max_size: self.max_size, is_private: false };
            Ok((tool, EntryCache::new(self.store, self.remotes, scope, settings, self.warn)?))
        };
        let caches = Tool::ALL.into_iter().map(open).collect::<mlb_store::Result<_>>()?;
        let mut server = http::Server::new(String::new(), caches, &|_| Ok(None), self.warn);
        server.admits = peer::is_trusted;
        let ((), used) = server.during(|serve| {
            serve(listener);
            while cancel.sleep(std::time::Duration::from_secs(3600)).is_ok() {}
        });
        self.remotes.iter().for_each(|remote| remote.mark_use(self.store));
        Ok(used.into_iter().map(|(tool, used)| (tool.name(), used)).collect())
    }
}
