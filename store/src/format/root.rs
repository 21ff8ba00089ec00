//! Roots: named sets of results that are to be kept.

use super::codec::{Record, fields};
use super::id::{FileId, Key};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Root {
    pub(crate) name: String,
    pub(crate) keys: Vec<Key>,
}
fields!(Root { name, keys });

impl Root {
    /// A name may be any text.
    pub(crate) fn file_name(name: &str) -> FileId {
        FileId::of(name.as_bytes())
    }
}

impl Record for Root {
    const TAG: &'static str = "mlb root 1\n";
}
