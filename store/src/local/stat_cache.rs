//! The digests of a source's files as last seen, so that unchanged files are not read again.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fs_err as fs;

use super::{Area, Durability, Store};
use crate::format::codec::{Record, fields, record};
use crate::{FileId, Result, Sealed, TreeId, fsutil};

/// Identifies one state of one file. Its ctime moves on every write, and no user can set it back.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Fingerprint {
    device: u64,
    inode: u64,
    size: u64,
    mtime: i64,
    ctime: i64,
    /// A hash of the path, since some network and FUSE filesystems reuse or invent inode numbers.
    pub(super) path_hash: [u8; 8],
}
fields!(Fingerprint { device, inode, size, mtime, ctime, path_hash });

impl Fingerprint {
    pub(super) fn of(path: &Path, metadata: &Metadata) -> Self {
        let mut path_hash = [0; 8];
        path_hash.copy_from_slice(&FileId::of(path.as_os_str().as_bytes()).0[..8]);
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            mtime: fsutil::mtime_nanos(metadata),
            ctime: fsutil::ctime_nanos(metadata),
            path_hash,
        }
    }

    /// Whether the state can be cached. A file that was written in the current tick of the
    /// filesystem's clock could be written again with no change to its times.
    pub(super) fn had_settled_by(&self, moment: i64) -> bool {
        const SECOND: i64 = 1_000_000_000;
        let tick = if self.ctime % SECOND == 0 { 2 * SECOND } else { SECOND / 50 };
        self.ctime < moment - tick
    }
}

pub(super) struct Seen {
    pub(super) fingerprint: Fingerprint,
    pub(super) content: FileId,
}
fields!(Seen { fingerprint, content });

#[derive(Default)]
pub(super) struct StatCache {
    pub(super) tree: Option<TreeId>,
    pub(super) files: Vec<Seen>,
}
record!("mlb stat cache 1\n", StatCache { tree, files });

impl StatCache {
    pub(super) fn load(store: &Store, source: FileId) -> Self {
        let bytes = fs::read(store.path(Area::Sources, source)).unwrap_or_default();
        Sealed::decode(&bytes).map(|sealed| sealed.record).unwrap_or_default()
    }

    pub(super) fn save(self, store: &Store, source: FileId) -> Result<()> {
        let bytes = Sealed::unsigned(self).encode();
        store.write_file(&store.path(Area::Sources, source), &bytes, Durability::Hint)
    }

    pub(super) fn by_fingerprint(&self) -> HashMap<Fingerprint, FileId> {
        self.files.iter().map(|seen| (seen.fingerprint, seen.content)).collect()
    }
}
