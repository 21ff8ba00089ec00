//! What a remote's garbage collector and its pushes tell one another.

use std::collections::BTreeMap;

use super::codec::{Record, fields};
use super::id::PackId;
use super::pack::Pack;

/// Packs that may be deleted at any moment. A push treats them as absent.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct CondemnedPacks {
    pub(crate) packs: Vec<PackId>,
}
fields!(CondemnedPacks { packs });

impl Record for CondemnedPacks {
    const TAG: &'static str = "mlb condemned packs 1\n";
}

/// Every object that is to go, and when that was first announced, in nanoseconds by the remote's clock.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Condemned {
    pub(crate) since: BTreeMap<String, i64>,
}
fields!(Condemned { since });

impl Record for Condemned {
    const TAG: &'static str = "mlb condemned 1\n";
}

/// The packs that a push has written so far. The collector spares them, and if the push is
/// interrupted, the next one goes on from them.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Unfinished {
    pub(crate) packs: Vec<Pack>,
}
fields!(Unfinished { packs });

impl Record for Unfinished {
    const TAG: &'static str = "mlb unfinished 1\n";
}
