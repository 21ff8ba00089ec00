//! `mlb cache serve`: the compile caches, for builds outside mlb.

use std::net::TcpListener;

use mlb_store::{CacheSettings, Cancel, EntryCache, Remote, Store};

use crate::caches::entries::{Entries, Outside};
use crate::caches::{Tool, http, peer};
use crate::report::CacheUses;

pub struct Service<'a> {
    pub store: &'a Store,
    pub remotes: &'a [Remote],
    /// Only builds with the same scope share entries, so each toolchain needs its own.
    pub scope: &'a str,
    pub max_size: Option<u64>,
    pub warn: &'a (dyn Fn(String) + Sync),
}

impl Service<'_> {
    /// Serves `/ccache` and `/bazel` until it is cancelled.
    pub fn serve(&self, listener: TcpListener, cancel: &Cancel) -> mlb_store::Result<CacheUses> {
        let open = |tool: Tool| {
            let scope = tool.scope(format_args!("labelled, outside {}", self.scope), self.store);
            let settings = CacheSettings { max_size: self.max_size, is_private: false };
            let cache = EntryCache::new(self.store, self.remotes, scope, settings, self.warn)?;
            Ok((tool, Entries::new(cache, &Outside)))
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
