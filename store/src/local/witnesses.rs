//! Avoids rehashing files that were only hard-linked.
//!
//! Linking a file into a new checkout moves its ctime, so every older checkout with that inode
//! looks edited. The store therefore lists the last few checkouts that were made of links, as
//! *witnesses*. If one has the same inode and was verified after that ctime, the file is unchanged.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use super::{Durability, Store};
use crate::format::tree::{Blob, File, Node};
use crate::{Result, Tree, TreeId, fsutil};

const LIST: &str = "linked";
const MAX_WITNESSES: usize = 4;
/// A checkout with fewer linked bytes is not listed: hashing them is faster than reading a listing.
pub(super) const WORTH_A_WITNESS: u64 = 16 << 20;

/// How many paths of one content are tried. Contents with more are small, such as an empty file.
const MAX_PATHS: usize = 4;

/// A witness's files. A process keeps this, since an environment is the witness for each of its packages.
pub(super) struct WitnessIndex {
    tree: Arc<Tree>,
    paths: OnceLock<HashMap<Blob, Vec<PathBuf>>>,
}

pub(super) struct Witness {
    index: Arc<WitnessIndex>,
    checkout: PathBuf,
    seal: i64,
}

impl Store {
    fn witness_ids(&self) -> Vec<TreeId> {
        let list = std::fs::read_to_string(self.root.join(LIST)).unwrap_or_default();
        list.lines().filter_map(|line| line.parse().ok()).take(MAX_WITNESSES).collect()
    }

    pub(super) fn add_witness(&self, id: TreeId) -> Result<()> {
        let others = self.witness_ids().into_iter().filter(|other| *other != id);
        let list: String = [id].into_iter().chain(others).map(|id| format!("{id}\n")).collect();
        self.write_file(&self.root.join(LIST), list.as_bytes(), Durability::Hint)
    }

    /// The witnesses, each of which is read only when it is first needed.
    pub(super) fn witnesses(
        &self,
    ) -> Vec<LazyLock<Option<Witness>, impl FnOnce() -> Option<Witness>>> {
        let read = |id| {
            let (seal, checkout) = (self.seal_of(id).ok()??, self.checkout_path(id));
            let mut known = self.witness_indexes.lock();
            if !known.contains_key(&id) {
                let (tree, current) = (self.listing(id).ok()??, self.witness_ids());
                known.retain(|id, _| current.contains(id));
                known.insert(id, WitnessIndex { tree, paths: OnceLock::new() }.into());
            }
            Some(Witness { index: known[&id].clone(), checkout, seal })
        };
        self.witness_ids().into_iter().map(|id| LazyLock::new(move || read(id))).collect()
    }
}

impl WitnessIndex {
    fn paths_of(&self, blob: Blob) -> &[PathBuf] {
        let index = || {
            let mut paths = HashMap::<_, Vec<_>>::new();
            for (path, file) in self.tree.files() {
                let known = paths.entry(file.blob).or_default();
                known.extend((known.len() < MAX_PATHS).then_some(path));
            }
            paths
        };
        self.paths.get_or_init(index).get(&blob).map_or(&[], Vec::as_slice)
    }
}

impl Witness {
    /// Whether the witness has this inode, and was verified after its last change. It is most
    /// likely at the same `path`.
    pub(super) fn vouches_for(&self, path: &Path, file: &File, found: &Metadata) -> bool {
        let has_it_at = |path: &Path| {
            matches!(self.index.tree.at(path), Some(Node::File(own)) if own == *file)
                && self
                    .checkout
                    .join(path)
                    .symlink_metadata()
                    .is_ok_and(|own| own.ino() == found.ino())
        };
        fsutil::ctime_nanos(found) <= self.seal
            && (has_it_at(path)
                || self.index.paths_of(file.blob).iter().any(|path| has_it_at(path)))
    }
}
