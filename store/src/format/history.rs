//! What a step gave lately. History only saves work and explains misses: it never decides a hit.

use super::codec::{Record, fields};
use super::id::{FileId, Key, TreeId, digest};

const MAX_VARIANTS: usize = 32;

/// Says which step of which project a result is for.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    key: Key,
    tree: Option<TreeId>,
}
fields!(Entry { variant, key, tree });

/// The latest key and tree of each variant of one step, newest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    entries: Vec<Entry>,
}
fields!(History { entries });

impl Record for History {
    const TAG: &'static str = "mlb history 1\n";
}

impl History {
    /// Without a tree (the step failed, or was not downloaded), the variant keeps its last one.
    pub(crate) fn record(&mut self, label: &StepLabel, key: Key, tree: Option<TreeId>) {
        let tree = tree.or_else(|| self.entry(label)?.tree);
        let variant = label.variant;
        self.entries.retain(|entry| entry.variant != variant);
        self.entries.insert(0, Entry { variant, key, tree });
        self.entries.truncate(MAX_VARIANTS);
    }

    pub fn last_key(&self, label: &StepLabel) -> Option<Key> {
        Some(self.entry(label)?.key)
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
