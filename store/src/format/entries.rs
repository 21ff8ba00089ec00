//! The index of a compile cache on a remote. It says where each entry lies in the batches, which
//! are objects that hold many entries.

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
    /// The digest of the name that the tool (such as ccache) gave the entry.
    pub(crate) name: FileId,
    pub(crate) content: Blob,
    /// When it was written, in nanoseconds. Of two entries with one name, the later is used.
    pub(crate) written: i64,
    pub(crate) pieces: Vec<Piece>,
}
fields!(Entry { name, content, written, pieces });

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EntryIndex {
    /// A digest of the toolchain, so that a signed index cannot be moved to another one's cache.
    pub(crate) scope: FileId,
    pub(crate) entries: Vec<Entry>,
}
record!("mlb entries 1\n", EntryIndex { scope, entries });
