//! The name of every object on a remote.

use crate::format::id::PackId;
use crate::format::root::Root;
use crate::trust::Slot;
use crate::{FileId, Key, StepLabel, TreeId};

pub(crate) const MARKER: &str = ".mlb-remote";
pub(super) const FORMAT: &str = "mlb remote 1\n";

pub(super) const VERSION: &str = "v1";
pub(super) const PACKS: &str = "v1/packs";
pub(super) const MANIFESTS: &str = "v1/manifests";
pub(super) const RESULTS: &str = "v1/results";
pub(super) const ENTRIES: &str = "v1/entries";
pub(super) const ROOTS: &str = "v1/roots";
pub(super) const LOGS: &str = "v1/logs";
pub(super) const LISTINGS: &str = "v1/listings";
pub(super) const UNFINISHED: &str = "v1/unfinished";
pub(super) const LETTERS: &str = "v1/letters";
pub(super) const USED: &str = "v1/used";
pub(super) const CONDEMNED: &str = "v1/gc/condemned";
pub(super) const CONDEMNED_PACKS: &str = "v1/gc/condemned-packs";

/// A use marker is an empty object whose name holds the first digits of up to `KEYS_PER_MARKER`
/// keys. So a run writes few, the same run again overwrites them, and a listing reads them all.
pub(super) const KEY_DIGITS: usize = 12;
pub(super) const KEYS_PER_MARKER: usize = 16;

pub(super) fn pack(id: PackId) -> String {
    format!("{PACKS}/{id:.2}/{id}")
}

pub(super) fn entries(scope: FileId) -> String {
    format!("{ENTRIES}/{scope}")
}

pub(super) fn batch(scope: FileId, id: PackId) -> String {
    format!("{}/{id}.batch", entries(scope))
}

pub(super) fn is_batch(object: &str) -> bool {
    object.starts_with(ENTRIES) && object.ends_with(".batch")
}

pub(super) fn entry_index(scope: FileId, id: PackId, slot: Slot) -> String {
    format!("{}/{id}.{slot}", entries(scope))
}

pub(super) fn manifest(tree: TreeId, slot: Slot) -> String {
    format!("{MANIFESTS}/{tree:.2}/{tree}.{slot}")
}

pub(super) fn unfinished(tree: TreeId, slot: Slot) -> String {
    format!("{UNFINISHED}/{tree}.{slot}")
}

/// The folder that holds the key's results, among others.
pub(super) fn results_near(key: Key) -> String {
    format!("{RESULTS}/{key:.2}")
}

pub(super) fn result(key: Key, slot: Slot) -> String {
    format!("{}/{key}.{slot}", results_near(key))
}

pub(super) fn history(label: &StepLabel, slot: Slot) -> String {
    format!("v1/history/{}.{slot}", label.history_name())
}

pub(super) fn root(name: &str, slot: Slot) -> String {
    format!("{ROOTS}/{}.{slot}", Root::file_name(name))
}

pub(super) fn log(key: Key) -> String {
    format!("{LOGS}/{key:.2}/{key}.zst")
}

/// Its digest vouches for it, so it needs no signer.
pub(super) fn listing(tree: TreeId) -> String {
    format!("{LISTINGS}/{tree:.2}/{tree}.{}", Slot::Any)
}

pub(super) fn short(key: Key) -> String {
    format!("{key:.KEY_DIGITS$}")
}

pub(super) fn use_marker(keys: &[Key]) -> String {
    format!("{USED}/{}", keys.iter().map(|key| short(*key)).collect::<Vec<_>>().join("-"))
}

pub(super) fn keys_in_marker(object: &str) -> impl Iterator<Item = &str> {
    object.rsplit('/').next().unwrap_or_default().split('-')
}

/// The digest in an object's name.
pub(super) fn id_of<T: std::str::FromStr>(object: &str) -> Option<T> {
    object.rsplit('/').next()?.split('.').next()?.parse().ok()
}

pub(super) fn slot_of(object: &str) -> Option<Slot> {
    Slot::parse(object.rsplit('.').next()?)
}
