//! Roots, which `mlb cache pin` writes: named sets of results that the garbage collector keeps.

use super::codec::record;
use super::id::{FileId, Key};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Root {
    pub(crate) name: String,
    pub(crate) keys: Vec<Key>,
}
record!("mlb root 1\n", Root { name, keys });

impl Root {
    /// The root's file is named by a digest, since its name may be any text.
    pub(crate) fn file_name(name: &str) -> FileId {
        FileId::of(name.as_bytes())
    }
}
