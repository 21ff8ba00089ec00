//! `make`, `ninja` and `cargo` rebuild what is newer than its product, but all of mlb's inputs have
//! the same old time. So a build folder keeps a ledger: a copy of the inputs' listing in which each
//! file's time says when its content last changed. Every later run shows the file with that time, as
//! the run that saw the change may have built only some of what depends on it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_store::{Difference, Draft, File, Meta, Node, Tree};

/// In a ledger, the time of a file that has never changed.
const NEVER: i64 = 0;
/// A file has to be copied to give it a time, so there are limits on how many get one.
const MAX_FILES: usize = 5000;
const MAX_BYTES: u64 = 128 << 20;

pub(crate) struct Ledger(pub(crate) Arc<Tree>);

impl Ledger {
    /// The ledger of an empty cache.
    pub(crate) fn begin(inputs: &Tree) -> Self {
        Self(inputs.with_meta(&|meta| meta.mtime = NEVER))
    }

    /// The files whose content has changed. Gives `None` if anything else has changed.
    pub(crate) fn edits(&self, inputs: &Arc<Tree>) -> Option<Vec<PathBuf>> {
        let differences = Self::begin(inputs).0.differences(&Self::begin(&self.0).0);
        let is_file = |tree: &Arc<Tree>, path: &Path| matches!(tree.at(path), Some(Node::File(_)));
        let edit = |(path, difference): (PathBuf, _)| {
            (difference == Difference::Changed && is_file(inputs, &path) && is_file(&self.0, &path))
                .then_some(path)
        };
        differences.into_iter().map(edit).collect()
    }

    /// Gives changed and new files the time `now`, unless they are too many to copy.
    pub(crate) fn advance(&self, inputs: &Tree, now: i64) -> Option<Self> {
        self.with_times(inputs, &|_, _| now)
    }

    /// Like `advance`, for a cache that has been dated before every input. Only changed files that
    /// kept their size get a time, as Python and rsync would take those for unchanged.
    pub(crate) fn advance_lookalikes(&self, inputs: &Tree, now: i64) -> Option<Self> {
        self.with_times(inputs, &|old, new| match old {
            Some(Node::File(old)) if old.blob.size == new.blob.size => now,
            _ => NEVER,
        })
    }

    fn with_times(&self, inputs: &Tree, time_of: &TimeOfChange) -> Option<Self> {
        let ledger = Self(folder(Some(&self.0), inputs, time_of)?);
        let changed = ledger.changed();
        let bytes: u64 = changed.iter().map(|(_, file)| file.blob.size).sum();
        // The sandbox gets their paths as JSON.
        let are_text = changed.iter().all(|(path, _)| path.to_str().is_some());
        (changed.len() <= MAX_FILES && bytes <= MAX_BYTES && are_text).then_some(ledger)
    }

    fn changed(&self) -> Vec<(PathBuf, &File)> {
        self.0.files().into_iter().filter(|(_, file)| file.meta.mtime != NEVER).collect()
    }

    /// The files that need a time, by their paths in the step.
    pub(crate) fn times(&self) -> impl Iterator<Item = (PathBuf, i64)> {
        self.changed().into_iter().map(|(path, file)| (Path::new("/").join(path), file.meta.mtime))
    }
}

/// Gives a changed file's time, from the ledger's old entry and the new file.
type TimeOfChange<'a> = dyn Fn(Option<&Node>, &File) -> i64 + 'a;

fn folder(before: Option<&Tree>, inputs: &Tree, time_of: &TimeOfChange) -> Option<Arc<Tree>> {
    let mut ledger = Draft::default();
    ledger.meta = inputs.meta().clone();
    for (name, input) in inputs.children() {
        let at = |mtime| input.with_meta(&|meta: &mut Meta| meta.mtime = mtime);
        let node = match (before.and_then(|before| before.child(name)), input) {
            (old, Node::Folder(new)) => {
                Node::Folder(folder(old.and_then(Node::as_folder).map(Arc::as_ref), new, time_of)?)
            }
            (Some(Node::File(old)), Node::File(new)) if old.blob == new.blob => at(old.meta.mtime),
            (old, Node::File(new)) => at(time_of(old, new)),
            _ => at(NEVER),
        };
        ledger.put(name, node, inputs.meta()).ok()?;
    }
    Some(ledger.finish())
}
