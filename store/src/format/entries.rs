//! The index of a compile cache on a remote.

use super::codec::{fields, record};
use super::id::{FileId, PackId};
use super::tree::Blob;

/// One zstd frame in a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) batch: PackId,
    pub(crate) offset: u32,
    pub(crate) len: u32,
}
fields!(Piece { batch, offset, len });

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    /// The digest of the name that the tool knows it by.
    pub(crate) name: FileId,
    pub(crate) content: Blob,
    /// Of two with one name, the later counts.
    pub(crate) written: i64,
    pub(crate) pieces: Vec<Piece>,
}
fields!(Entry { name, content, written, pieces });

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EntryIndex {
    /// So that a signed index cannot be moved to another toolchain's cache.
    pub(crate) scope: FileId,
    pub(crate) entries: Vec<Entry>,
}
record!("mlb entries 1\n", EntryIndex { scope, entries });
