//! Avoids rehashing files that were only hard-linked.
//!
//! Linking a file into a new checkout moves its ctime, so every older checkout with that inode
//! looks edited. The store therefore lists the last few checkouts that were made of links, as
//! *witnesses*. If one has the same inode and was verified after that ctime, the file is unchanged.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use super::{Durability, Store};
use crate::format::tree::{File, Node};
use crate::{Result, Tree, TreeId, fsutil};

const LIST: &str = "linked";
const MAX_WITNESSES: usize = 4;
/// A checkout with fewer linked bytes is not listed: hashing them is faster than reading a listing.
pub(super) const WORTH_A_WITNESS: u64 = 16 << 20;

pub(super) struct Witness {
    tree: Arc<Tree>,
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
            Some(Witness { tree: self.listing(id).ok()??, checkout, seal })
        };
        self.witness_ids().into_iter().map(|id| LazyLock::new(move || read(id))).collect()
    }
}

impl Witness {
    /// Whether the witness has this inode at this path, and was verified after its last change.
    pub(super) fn vouches_for(&self, path: &Path, file: &File, found: &Metadata) -> bool {
        fsutil::ctime_nanos(found) <= self.seal
            && matches!(self.tree.at(path), Some(Node::File(own)) if own == *file)
            && self.checkout.join(path).symlink_metadata().is_ok_and(|own| own.ino() == found.ino())
    }
}
