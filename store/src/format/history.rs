//! What a step gave lately. History only saves work and explains misses: it never decides a hit.

use super::codec::{fields, record};
use super::id::{FileId, Key, TreeId, digest};

const MAX_VARIANTS: usize = 32;

/// Says which step of which project a result is for.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct StepLabel {
    pub project: String,
    pub step: String,
    /// A digest of the params that the step uses, which tells the entries of a matrix apart.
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
    /// Of its last result.
    key: Option<Key>,
    /// Of a later attempt that failed.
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
    /// Without a tree (it was not downloaded), the variant keeps its last one.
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

    /// Of this variant's last result.
    pub fn last_key(&self, label: &StepLabel) -> Option<Key> {
        self.entry(label)?.key
    }

    /// Of the last result of any variant.
    pub fn newest_key(&self) -> Option<Key> {
        self.entries.iter().find_map(|entry| entry.key)
    }

    /// Of this variant's last run, if that failed.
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
