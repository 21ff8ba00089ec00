//! The records through which a remote's garbage collector and concurrent pushes coordinate.

use std::collections::BTreeMap;

use super::codec::record;
use super::id::PackId;
use super::pack::Pack;

/// Packs that the collector may delete at any moment. A push treats them as absent.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct CondemnedPacks {
    pub(crate) packs: Vec<PackId>,
}
record!("mlb condemned packs 1\n", CondemnedPacks { packs });

/// Each object that is due for deletion, and since when, in nanoseconds by the remote's clock.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Condemned {
    pub(crate) since: BTreeMap<String, i64>,
}
record!("mlb condemned 1\n", Condemned { since });

/// The packs that a push has written so far. The collector spares them, and if the push is
/// interrupted, the next one goes on from them.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Unfinished {
    pub(crate) packs: Vec<Pack>,
}
record!("mlb unfinished 1\n", Unfinished { packs });
