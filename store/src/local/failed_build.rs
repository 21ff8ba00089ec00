//! What failed steps left in their folders, kept so that their owners can look at it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fs_err as fs;

use super::lock::Lock;
use super::scratch::{self, Scratch};
use super::{Area, Store, gc};
use crate::format::codec::{Record, record};
use crate::fsutil::{self, if_found};
use crate::{Isolation, Output, Result, StepLabel};

/// A failed build may be very large, and mostly only the last is of interest.
const MAX_KEPT: usize = 5;
const RECORD: &str = "remains";
const WRITTEN: &str = "written";

/// What it takes to set a failed step up again.
#[derive(Clone, Debug)]
pub struct FailedBuild {
    /// Its project is the recipe's folder.
    pub label: StepLabel,
    /// The step of the recipe that it is, or is a part of.
    pub definition: String,
    pub params: BTreeMap<String, String>,
    pub isolation: Isolation,
    /// By the labels of the step's dependencies.
    pub inputs: BTreeMap<String, Output>,
    /// The names of what it wrote.
    pub entries: Vec<String>,
}
record!("mlb remains 1\n", FailedBuild { label, definition, params, isolation, inputs, entries });

impl Store {
    pub fn keep_failed_build(&self, failed_build: FailedBuild, written: Scratch) -> Result<()> {
        let folder = self.scratch()?;
        fs::rename(written.path(), folder.path().join(WRITTEN))?;
        fs::write(folder.path().join(RECORD), failed_build.encode())?;
        fsutil::set_mode(folder.path(), 0o700)?;
        self.note_growth(gc::measure(folder.path())?.0);
        let path = self.path(Area::Failed, scratch::unique_name());
        crate::crash_point("remains written");
        fsutil::with_parent(&path, || fs::rename(folder.path(), &path))?;
        let mut older = self.failed_build_folders()?.into_iter().skip(MAX_KEPT);
        older.try_for_each(|folder| self.remove_failed_build(&folder).map(drop))
    }

    /// The newest come first.
    pub(super) fn failed_build_folders(&self) -> Result<Vec<PathBuf>> {
        Ok(self.paths_in(Area::Failed)?.into_iter().rev().collect())
    }

    /// Each with its folder, and the newest first.
    pub fn failed_builds(&self) -> Result<Vec<(FailedBuild, PathBuf)>> {
        let read = |folder: PathBuf| {
            Some((FailedBuild::decode(&fs::read(folder.join(RECORD)).ok()?).ok()?, folder))
        };
        Ok(self.failed_build_folders()?.into_iter().filter_map(read).collect())
    }

    fn lock_failed_build(&self, folder: &Path) -> Result<Option<Lock>> {
        let name = folder.file_name().unwrap_or_default().display();
        Ok(Lock::try_acquire(self.path(Area::Locks, format!("failed-{name}")))?)
    }

    /// Gives what the step wrote, which nobody removes while the lock is held; or `None` if another has it.
    pub fn claim_failed_build(
        &self,
        failed_build: &FailedBuild,
        folder: &Path,
    ) -> Result<Option<(PathBuf, Lock)>> {
        let Some(lock) = self.lock_failed_build(folder)? else { return Ok(None) };
        // The last one to have them may have been killed.
        let written = folder.join(WRITTEN);
        for entry in fs::read_dir(&written)? {
            let entry = entry?;
            if !failed_build.entries.iter().any(|name| entry.file_name() == **name) {
                fsutil::remove_all(&entry.path())?;
            }
        }
        Ok(Some((written, lock)))
    }

    pub fn drop_failed_build(&self, label: &StepLabel) -> Result<()> {
        let mut own = self
            .failed_builds()?
            .into_iter()
            .filter(|(failed_build, _)| failed_build.label == *label);
        own.try_for_each(|(_, folder)| self.remove_failed_build(&folder).map(drop))
    }

    /// Says if it did. They are first moved away, so that nobody sees half of them.
    pub(super) fn remove_failed_build(&self, folder: &Path) -> Result<bool> {
        let Some(_lock) = self.lock_failed_build(folder)? else { return Ok(false) };
        Ok(if_found(fs::rename(folder, self.scratch()?.path()))?.is_some())
    }
}
