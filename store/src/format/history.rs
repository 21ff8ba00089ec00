//! A step's latest results. They save transfers and explain misses, but never decide a hit.

use std::collections::HashMap;

use super::codec::{fields, record};
use super::id::{FileId, Key, TreeId, digest};

const MAX_VARIANTS: usize = 32;
const MAX_OF_A_VARIANT: usize = 8;
/// Beyond this, the oldest entries are dropped, except each variant's newest.
const MAX_ENTRIES: usize = 96;

/// Says which step of which project a result is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct StepLabel {
    pub project: String,
    pub step: String,
    /// A digest of the params that the step uses. Each set of values is a variant of the step.
    pub variant: FileId,
}
fields!(StepLabel { project, step, variant });

impl StepLabel {
    /// The name under which the step's history is filed.
    pub(crate) fn history_name(&self) -> String {
        let names = vec![self.project.clone(), self.step.clone()];
        FileId(digest("mlb history 1", &names)).to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    variant: FileId,
    /// The key of a result.
    key: Option<Key>,
    /// The key of a later attempt that failed.
    failed: Option<Key>,
    tree: Option<TreeId>,
}
fields!(Entry { variant, key, failed, tree });

/// The latest results of each variant of one step, newest first. Release 1 reads only a variant's
/// first entry, so that one has its failure and its tree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    entries: Vec<Entry>,
}
record!("mlb history 1\n", History { entries });

impl History {
    /// Records a result. If its tree was not downloaded, the variant keeps its previous tree.
    pub(crate) fn record(&mut self, label: &StepLabel, key: Key, tree: Option<TreeId>) {
        let variant = label.variant;
        let tree = tree.or_else(|| self.entry(label)?.tree);
        self.entries.retain_mut(|entry| {
            if entry.variant != variant {
                return true;
            }
            (entry.failed, entry.tree) = (None, None);
            entry.key.is_some_and(|other| other != key)
        });
        self.put_first(Entry { variant, key: Some(key), failed: None, tree });
    }

    pub(crate) fn record_failure(&mut self, label: &StepLabel, key: Key) {
        let variant = label.variant;
        let last = match self.entries.iter().position(|entry| entry.variant == variant) {
            Some(position) => self.entries.remove(position),
            None => Entry { variant, key: None, failed: None, tree: None },
        };
        self.put_first(Entry { failed: Some(key), ..last });
    }

    fn put_first(&mut self, entry: Entry) {
        self.entries.insert(0, entry);
        let mut counts = HashMap::new();
        let mut room_for_older = MAX_ENTRIES - MAX_VARIANTS;
        self.entries.retain(|entry| match counts.get_mut(&entry.variant) {
            Some(count) if *count == MAX_OF_A_VARIANT || room_for_older == 0 => false,
            Some(count) => {
                *count += 1;
                room_for_older -= 1;
                true
            }
            None => counts.len() < MAX_VARIANTS && counts.insert(entry.variant, 1).is_none(),
        });
    }

    /// The key of this variant's last result.
    pub fn last_key(&self, label: &StepLabel) -> Option<Key> {
        self.entry(label)?.key
    }

    /// The keys of this variant's latest results, newest first.
    pub fn keys_of(&self, label: &StepLabel) -> Vec<Key> {
        let own = self.entries.iter().filter(|entry| entry.variant == label.variant);
        own.filter_map(|entry| entry.key).take(MAX_OF_A_VARIANT).collect()
    }

    /// The keys of the latest results of any variant, newest first.
    pub fn newest_keys(&self) -> Vec<Key> {
        self.entries.iter().filter_map(|entry| entry.key).take(MAX_OF_A_VARIANT).collect()
    }

    /// The key of this variant's last run, if that failed.
    pub fn failed_key(&self, label: &StepLabel) -> Option<Key> {
        self.entry(label)?.failed
    }

    /// The trees most likely to resemble the step's next one: this variant's last, and the newest.
    pub fn similar_trees(&self, label: &StepLabel) -> Vec<TreeId> {
        let own = self.entry(label).and_then(|entry| entry.tree);
        let newest = self.entries.iter().find_map(|entry| entry.tree);
        own.into_iter().chain(newest.filter(|tree| Some(*tree) != own)).collect()
    }

    fn entry(&self, label: &StepLabel) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.variant == label.variant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(variant: u8) -> StepLabel {
        StepLabel { project: "p".into(), step: "s".into(), variant: FileId([variant; 32]) }
    }

    fn key(number: u8) -> Key {
        Key([number; 32])
    }

    #[test]
    fn a_variant_keeps_its_latest_keys_once_each_and_its_state_in_the_first() {
        let (mut history, own, tree) = (History::default(), &label(0), TreeId([1; 32]));
        history.record_failure(own, key(99));
        (1..=10).for_each(|n| history.record(own, key(n), (n == 1).then_some(tree)));
        history.record(own, key(5), None);
        assert_eq!(history.failed_key(own), None);
        history.record(&label(1), key(20), None);
        history.record_failure(own, key(98));
        assert_eq!(history.keys_of(own), [5, 10, 9, 8, 7, 6, 4, 3].map(key));
        assert_eq!((history.last_key(own), history.failed_key(own)), (Some(key(5)), Some(key(98))));
        assert_eq!(history.similar_trees(own), [tree]);
    }

    #[test]
    fn older_results_make_room_before_any_variant_is_forgotten() {
        let mut history = History::default();
        for variant in 0..40 {
            (0..10).for_each(|n| history.record(&label(variant), key(n), None));
        }
        assert_eq!(history.entries.len(), MAX_ENTRIES);
        let kept = [7, 8, 39].map(|variant| history.keys_of(&label(variant)).len());
        assert_eq!(kept, [0, 1, MAX_OF_A_VARIANT]);
    }
}
