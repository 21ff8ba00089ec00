//! Goes through all of a host's folder. A step that could not be watched depends on each folder that
//! it saw in this way.

use std::fs::Metadata;
use std::io::ErrorKind::PermissionDenied;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use mlb_store::{Cancel, DigestCache, FileId};
use rayon::prelude::*;

use super::dependency::{is_closed, is_header_or_library, is_identity};
use super::entry::{UNKNOWN, state_of};
use crate::sandbox::watch::Stamp;

pub(super) struct Walker<'a> {
    pub(super) root: &'a Path,
    pub(super) left_out: Vec<PathBuf>,
    /// Whether the system's headers and libraries count.
    pub(super) has_libraries: bool,
    pub(super) cancel: &'a Cancel,
}

impl Walker<'_> {
    /// The entries that count, in order. It is `None` after an error, other than a denial.
    fn entries(&self, folder: &Path) -> Option<Vec<(PathBuf, Metadata)>> {
        self.cancel.check().ok()?;
        let listed = match folder.read_dir() {
            Err(error) if error.kind() == PermissionDenied => return Some(Vec::new()),
            listed => listed.ok()?,
        };
        let mut entries = Vec::new();
        for entry in listed {
            let (path, found) =
                entry.and_then(|entry| Ok((entry.path(), entry.metadata()?))).ok()?;
            let is_left_out = path.ends_with(Stamp::BYTECODE)
                || self.left_out.contains(&path)
                || is_identity(&path)
                || is_closed(&path, &found)
                || (!self.has_libraries && is_header_or_library(&path));
            entries.extend((!is_left_out).then_some((path, found)));
        }
        entries.sort_unstable_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
        Some(entries)
    }

    pub(super) fn digest(&self, digests: &DigestCache) -> Option<FileId> {
        self.digest_of(self.root, digests)
    }

    fn digest_of(&self, folder: &Path, digests: &DigestCache) -> Option<FileId> {
        let line = |(path, found): (PathBuf, Metadata)| {
            let state = match found.is_dir() {
                true => self.digest_of(&path, digests)?.to_string(),
                false => Some(state_of(&path, &found, Some(digests))).filter(|it| it != UNKNOWN)?,
            };
            Some([path.file_name()?.as_bytes(), b"/", state.as_bytes(), b"\0"].concat())
        };
        let lines: Option<Vec<_>> = self.entries(folder)?.into_par_iter().map(line).collect();
        Some(FileId::of(&lines?.concat()))
    }

    /// Some path that has changed since a moment.
    pub(super) fn changed_since(&self, moment: SystemTime) -> Option<PathBuf> {
        self.first_change(self.root, &self.root.symlink_metadata().ok()?, moment)
    }

    fn first_change(&self, path: &Path, found: &Metadata, moment: SystemTime) -> Option<PathBuf> {
        let changed = UNIX_EPOCH + Duration::new(found.ctime() as u64, found.ctime_nsec() as u32);
        // A folder's time also moves when Python adds its bytecode.
        if changed >= moment && !(found.is_dir() && path.join(Stamp::BYTECODE).exists()) {
            return Some(path.into());
        }
        let entries = found.is_dir().then(|| self.entries(path))??;
        entries
            .into_par_iter()
            .find_map_any(|(path, found)| self.first_change(&path, &found, moment))
    }
}
