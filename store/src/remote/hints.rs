//! Records that only save work and explain misses: steps' histories, and the listings of sources.

use std::collections::{HashMap, HashSet};

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backend::MAX_RECORD;
use super::{Remote, first_of, layout, unless_newer, unless_unreadable};
use crate::format::codec::{self, Record, ensure};
use crate::{BuildResult, History, Result, StepLabel, Store, Tree, TreeId};

/// How long a history that was read is reused. Writing back an older one would drop what other
/// machines have added since.
const FRESH: Duration = Duration::from_secs(5);
/// The limit on a source's listing before compression, which allows some 100,000 files.
const MAX_LISTING: u64 = 8 << 20;

#[derive(Default)]
pub(crate) struct Hints {
    histories: HashMap<String, (Instant, History)>,
    sent_listings: HashSet<TreeId>,
}

impl Remote {
    pub fn history(&self, store: &Store, label: &StepLabel) -> Result<History> {
        let name = label.history_name();
        {
            let histories = &mut self.hints.lock().histories;
            histories.retain(|_, (read_at, _)| read_at.elapsed() < FRESH);
            if let Some((_, history)) = histories.get(&name) {
                return Ok(history.clone());
            }
        }
        let read_at = Instant::now();
        let found = first_of(&store.trust.push_slots(), |slot| {
            self.read_in::<History>(&layout::history(label, slot), slot)
        });
        // A history only saves work, so a push may replace a damaged or newer one.
        let history = unless_unreadable(found)?.unwrap_or_default();
        self.hints.lock().histories.entry(name).or_insert((read_at, history.clone()));
        Ok(history)
    }

    pub(crate) fn put_history(
        &self,
        store: &Store,
        label: &StepLabel,
        history: History,
    ) -> Result<()> {
        let hint = store.trust.seal(history.clone()).encode();
        for slot in store.trust.own_slot().and_any() {
            self.backend.put(&layout::history(label, slot), hint.clone())?;
        }
        let name = label.history_name();
        self.hints.lock().histories.entry(name).and_modify(|known| known.1 = history);
        Ok(())
    }

    /// Uploads the listings of a result's `path` sources, so other machines can tell what changed.
    pub(crate) fn put_listings(&self, store: &Store, result: &BuildResult) -> Result<()> {
        for tree in result.provenance.local_sources() {
            if self.hints.lock().sent_listings.insert(tree)
                && let Some(listing) = store.listing(tree)?.map(|tree| tree.encode())
                && listing.len() as u64 <= MAX_LISTING
            {
                self.backend.put(&layout::listing(tree), zstd::bulk::compress(&listing, 3)?)?;
            }
        }
        Ok(())
    }

    /// The listing of a `path` source (a user's folder) that a pushed result was built from.
    pub fn source_listing(&self, id: TreeId) -> Result<Option<Arc<Tree>>> {
        unless_newer(self.read(&layout::listing(id), MAX_RECORD, |bytes| {
            let tree = Arc::<Tree>::decode(&codec::decompress(bytes, MAX_LISTING)?)?;
            ensure(tree.id() == id, "describes another tree").map(|()| tree)
        }))
    }

    /// The listing of a tree that was pushed.
    pub fn listing(&self, store: &Store, id: TreeId) -> Result<Option<Arc<Tree>>> {
        let manifest =
            unless_newer(first_of(&store.trust.pull_slots(), |slot| self.manifest(id, slot)))?;
        Ok(manifest.map(|manifest| manifest.tree))
    }
}
