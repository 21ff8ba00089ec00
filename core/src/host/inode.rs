//! Tells whether two paths lead to one file.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A file's device and inode. They identify a program under all its names, hard links included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Inode(u64, u64);

impl Inode {
    pub(super) fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|metadata| Self(metadata.dev(), metadata.ino()))
    }
}
