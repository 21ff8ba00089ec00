//! Roots: named sets of results that are to be kept.

use super::codec::{Record, fields};
use super::id::Key;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Root {
    pub(crate) name: String,
    pub(crate) keys: Vec<Key>,
}
fields!(Root { name, keys });

impl Record for Root {
    const TAG: &'static str = "mlb root 1\n";
}
