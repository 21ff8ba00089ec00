//! The name of every object on a remote.

use crate::format::id::PackId;
use crate::{Key, StepLabel, TreeId};

pub(crate) const MARKER: &str = ".mlb-remote";
pub(super) const FORMAT: &str = "mlb remote 1\n";

pub(super) const VERSION: &str = "v1";
const PACKS: &str = "v1/packs";
pub(super) const MANIFESTS: &str = "v1/manifests";
pub(super) const RESULTS: &str = "v1/results";
pub(super) const ROOTS: &str = "v1/roots";

/// Results, manifests and hints have one slot for each signer, so that nobody can take a signer's
/// place. This is the slot that needs no key.
const ANYONE: &str = "any";

pub(super) fn pack(id: PackId) -> String {
    format!("{PACKS}/{id:.2}/{id}")
}

pub(super) fn manifest(tree: TreeId) -> String {
    format!("{MANIFESTS}/{tree:.2}/{tree}.{ANYONE}")
}

pub(super) fn result(key: Key) -> String {
    format!("{RESULTS}/{key:.2}/{key}.{ANYONE}")
}

pub(super) fn history(label: &StepLabel) -> String {
    format!("v1/history/{}.{ANYONE}", label.history_name())
}

pub(super) fn log(key: Key) -> String {
    format!("v1/logs/{key:.2}/{key}.zst")
}

/// The digest in an object's name.
pub(super) fn id_of<T: std::str::FromStr>(object: &str) -> Option<T> {
    object.rsplit('/').next()?.split('.').next()?.parse().ok()
}
