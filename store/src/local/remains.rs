//! What failed steps left in their folders, kept so that their owners can look at it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use fs_err as fs;

use super::scratch::Scratch;
use super::{Area, Store, gc};
use crate::format::codec::{Field, Record, fields};
use crate::fsutil::{self, if_found};
use crate::{FileId, Isolation, Key, Output, Result, StepLabel};

/// A failed build may be very large, and mostly only the last is of interest.
const MAX_KEPT: usize = 5;
const RECORD: &str = "remains";

/// What it takes to set a failed step up again.
#[derive(Debug)]
pub struct Remains {
    pub key: Key,
    pub isolation: Isolation,
    /// By the names of the step's dependencies.
    pub inputs: BTreeMap<String, Output>,
}
fields!(Remains { key, isolation, inputs });

impl Record for Remains {
    const TAG: &'static str = "mlb remains 1\n";
}

impl Store {
    fn remains_path(&self, label: &StepLabel) -> std::path::PathBuf {
        let mut bytes = Vec::new();
        label.write(&mut bytes);
        self.path(Area::Failed, FileId::of(&bytes))
    }

    /// In place of the step's earlier ones.
    pub fn keep_remains(
        &self,
        label: &StepLabel,
        remains: &Remains,
        folder: Scratch,
    ) -> Result<()> {
        self.take_remains(label)?;
        fs::write(folder.path().join(RECORD), remains.encode())?;
        fsutil::set_mode(folder.path(), 0o700)?;
        self.note_growth(gc::measure(folder.path())?.0);
        let path = self.remains_path(label);
        fsutil::with_parent(&path, || fs::rename(folder.path(), &path))?;

        let mut all: Vec<_> =
            self.names_in(Area::Failed)?.iter().map(|name| self.path(Area::Failed, name)).collect();
        all.sort_by_cached_key(|path| std::cmp::Reverse(kept_at(path)));
        all.iter().skip(MAX_KEPT).try_for_each(|path| self.take_folder(path).map(drop))
    }

    /// With the time at which they were kept.
    pub fn remains(&self, label: &StepLabel) -> Option<(Remains, SystemTime)> {
        let path = self.remains_path(label);
        Remains::decode(&fs::read(path.join(RECORD)).ok()?).ok().zip(kept_at(&path))
    }

    /// They are gone unless the caller keeps them again.
    pub fn take_remains(&self, label: &StepLabel) -> Result<Option<Scratch>> {
        self.take_folder(&self.remains_path(label))
    }

    /// By renaming, so that nobody sees half of it.
    pub(super) fn take_folder(&self, path: &std::path::Path) -> Result<Option<Scratch>> {
        if !path.exists() {
            return Ok(None);
        }
        let scratch = self.scratch()?;
        Ok(if_found(fs::rename(path, scratch.path()))?.map(|()| scratch))
    }
}

fn kept_at(folder: &std::path::Path) -> Option<SystemTime> {
    folder.join(RECORD).metadata().and_then(|record| record.modified()).ok()
}
