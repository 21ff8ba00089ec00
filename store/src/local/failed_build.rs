//! The files that failed steps left, kept so that the user can inspect them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fs_err as fs;

use super::lock::Lock;
use super::scratch::{self, Scratch};
use super::{Area, Store, gc};
use crate::format::codec::{Record, record};
use crate::fsutil::{self, if_found};
use crate::{Isolation, Output, Result, StepLabel};

/// How many failed builds are kept. One may be very large, and mostly only the last matters.
const MAX_KEPT: usize = 5;
const RECORD: &str = "remains";
const WRITTEN: &str = "written";

/// What is needed to open a shell in a failed step's environment again.
#[derive(Clone, Debug)]
pub struct FailedBuild {
    /// The step that failed. Here `project` is the path of the recipe's folder.
    pub label: StepLabel,
    /// The name of the step in the recipe, which for a Dockerfile's instruction is the whole build.
    pub definition: String,
    pub params: BTreeMap<String, String>,
    pub isolation: Isolation,
    /// The outputs of the step's dependencies, by their labels.
    pub inputs: BTreeMap<String, Output>,
    /// The names of the top-level entries that the step wrote.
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

    /// The folders of the failed builds, newest first.
    pub(super) fn failed_build_folders(&self) -> Result<Vec<PathBuf>> {
        Ok(self.paths_in(Area::Failed)?.into_iter().rev().collect())
    }

    /// Each failed build with its folder, newest first.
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

    /// Locks a failed build against removal and gives its files' folder, or `None` if it is in use.
    pub fn claim_failed_build(
        &self,
        failed_build: &FailedBuild,
        folder: &Path,
    ) -> Result<Option<(PathBuf, Lock)>> {
        let Some(lock) = self.lock_failed_build(folder)? else { return Ok(None) };
        // A process that used this folder and was killed may have left extra entries.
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
        let mut own = self.failed_builds()?;
        own.retain(|(build, _)| build.label == *label);
        own.into_iter().try_for_each(|(_, folder)| self.remove_failed_build(&folder).map(drop))
    }

    /// Removes a failed build unless it is in use, and says whether it did. One rename hides it.
    pub(super) fn remove_failed_build(&self, folder: &Path) -> Result<bool> {
        let Some(_lock) = self.lock_failed_build(folder)? else { return Ok(false) };
        Ok(if_found(fs::rename(folder, self.scratch()?.path()))?.is_some())
    }
}
