//! What one process remembers of trees, so that it neither reads nor checks one twice in a row.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::{Tree, TreeId};

/// How long a clean audit stays valid. Auditing a large tree takes about this long anyway.
pub(super) const FRESH: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct TreeCache {
    /// The listings that some other part of the process still holds.
    listings: HashMap<TreeId, Weak<Tree>>,
    clean_at: HashMap<TreeId, Instant>,
}

impl TreeCache {
    pub(super) fn listing(&self, id: TreeId) -> Option<Arc<Tree>> {
        self.listings.get(&id)?.upgrade()
    }

    pub(super) fn note_listing(&mut self, tree: &Arc<Tree>) {
        self.listings.insert(tree.id(), Arc::downgrade(tree));
    }

    pub(super) fn note_clean(&mut self, id: TreeId) {
        self.clean_at.insert(id, Instant::now());
    }

    pub(super) fn was_just_clean(&self, id: TreeId) -> bool {
        self.clean_at.get(&id).is_some_and(|at| at.elapsed() < FRESH)
    }

    pub(super) fn forget(&mut self, id: TreeId) {
        self.listings.remove(&id);
        self.clean_at.remove(&id);
    }
}
