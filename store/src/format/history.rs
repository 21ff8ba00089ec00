//! A step's latest results. They save transfers and explain misses, but never decide a hit.

use super::codec::{fields, record};
use super::id::{FileId, Key, TreeId, digest};

const MAX_VARIANTS: usize = 32;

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
    /// The key of the variant's last result.
    key: Option<Key>,
    /// The key of a later attempt that failed.
    failed: Option<Key>,
    tree: Option<TreeId>,
}
fields!(Entry { variant, key, failed, tree });

/// The latest key and tree of each variant of one step, newest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    entries: Vec<Entry>,
}
record!("mlb history 1\n", History { entries });

impl History {
    /// Records a result. If its tree was not downloaded, the variant keeps its previous tree.
    pub(crate) fn record(&mut self, label: &StepLabel, key: Key, tree: Option<TreeId>) {
        let entry = self.renew(label);
        (entry.key, entry.failed, entry.tree) = (Some(key), None, tree.or(entry.tree));
    }

    pub(crate) fn record_failure(&mut self, label: &StepLabel, key: Key) {
        self.renew(label).failed = Some(key);
    }

    fn renew(&mut self, label: &StepLabel) -> &mut Entry {
        let variant = label.variant;
        let blank = Entry { variant, key: None, failed: None, tree: None };
        let entry = self.entry(label).cloned().unwrap_or(blank);
        self.entries.retain(|entry| entry.variant != variant);
        self.entries.insert(0, entry);
        self.entries.truncate(MAX_VARIANTS);
        &mut self.entries[0]
    }

    /// The key of this variant's last result.
    pub fn last_key(&self, label: &StepLabel) -> Option<Key> {
        self.entry(label)?.key
    }

    /// The key of the newest result of any variant.
    pub fn newest_key(&self) -> Option<Key> {
        self.entries.iter().find_map(|entry| entry.key)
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
