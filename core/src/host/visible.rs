//! The paths outside the system's folders that a step sees because of a tool.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use mlb_store::FileId;

use crate::sandbox::layout::is_system;
use crate::sandbox::{Mount, Source};

/// Each path is mounted where the host has it, and has no symlink above it.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Visible {
    pub(crate) folders: BTreeSet<PathBuf>,
    /// Libraries that lie among things that a step must not see, with their digests.
    pub(crate) files: BTreeMap<PathBuf, FileId>,
    /// The symlinks that lead to the others, with their targets.
    pub(crate) links: BTreeMap<PathBuf, PathBuf>,
}

impl Visible {
    pub(super) fn in_folders(&self, path: &Path) -> bool {
        path.ancestors().any(|folder| self.folders.contains(folder))
    }

    /// Drops what a step sees anyway, as part of the system or of another folder.
    pub(super) fn without_repeats(&self) -> Self {
        let is_new = |path: &Path| {
            !is_system(path) && !path.parent().is_some_and(|folder| self.in_folders(folder))
        };
        let mut visible = self.clone();
        visible.folders.retain(|path| is_new(path));
        visible.files.retain(|path, _| is_new(path));
        visible.links.retain(|path, _| is_new(path));
        visible
    }

    pub(crate) fn mounts(&self) -> impl Iterator<Item = Mount> {
        let links = self.links.iter().map(|(at, to)| Mount::new(at, Source::Symlink(to.clone())));
        self.folders.iter().chain(self.files.keys()).map(Mount::host).chain(links)
    }
}
