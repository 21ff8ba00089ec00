//! Temporary space on the store's filesystem. What a killed process leaves, the next one removes.

use std::path::{Path, PathBuf};
use std::sync::PoisonError;

use fs_err as fs;

use super::lock::Lock;
use super::{Area, Store};
use crate::{Result, fsutil};

/// A folder that is removed when this is dropped.
#[derive(Debug)]
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Whatever stays is swept later.
        let _ = fsutil::remove_all(&self.0);
    }
}

/// One process's share of `tmp`. The lock beside it says that the process lives.
pub(super) struct Workspace {
    folder: Scratch,
    _lock: Lock,
    names_given: u64,
}

/// Unique among the processes that share a store, and ordered by time.
pub(super) fn unique_name() -> String {
    format!("{:016x}-{:x}", fsutil::now_nanos(), std::process::id())
}

impl Store {
    pub fn scratch(&self) -> Result<Scratch> {
        let path = self.temporary_path()?;
        fs::create_dir(&path)?;
        Ok(Scratch(path))
    }

    pub(super) fn temporary_path(&self) -> Result<PathBuf> {
        let mut guard = self.workspace.lock().unwrap_or_else(PoisonError::into_inner);
        let workspace = match &mut *guard {
            Some(workspace) => workspace,
            empty => empty.insert(self.new_workspace()?),
        };
        workspace.names_given += 1;
        Ok(workspace.folder.0.join(workspace.names_given.to_string()))
    }

    fn new_workspace(&self) -> Result<Workspace> {
        for name in self.names_in(Area::Tmp)? {
            let abandoned = self.path(Area::Tmp, name).with_extension("");
            if let Ok(Some(_lock)) = Lock::try_acquire(abandoned.with_extension("lock")) {
                drop(Scratch(abandoned));
            }
        }
        let path = self.path(Area::Tmp, unique_name());
        let lock = Lock::acquire(path.with_extension("lock"))?;
        fs::create_dir(&path)?;
        fsutil::set_mode(&path, 0o700)?;
        Ok(Workspace { folder: Scratch(path), _lock: lock, names_given: 0 })
    }
}
