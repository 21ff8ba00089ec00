//! Keeping what a failed step wrote, for `mlb shell --failed`.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::{FailedBuild, Scratch, remove_all};

use super::Command;
use crate::error::Failure;
use crate::runner::secrets::Secrets;
use crate::sandbox::{Request, metadata_table_of};

impl Command<'_> {
    /// Says whether the attempt was kept. An error here must not hide why the step failed.
    pub(super) fn keep_failed_build(&self, scratch: Scratch, request: &Request) -> bool {
        let Some(record) = &self.build.spec.failed_build else { return false };
        let kept = tidy(request, &self.secrets).map_err(Failure::from).and_then(|entries| {
            let record =
                FailedBuild { entries, isolation: request.confinement.into(), ..record.clone() };
            Ok(self.build.store.keep_failed_build(record, scratch)?)
        });
        let warn = |failure: &Failure| {
            self.build.warn(format!(
                "what `{}` left is not kept: {}",
                self.build.spec.name, failure.message
            ))
        };
        kept.inspect_err(warn).is_ok()
    }
}

/// Leaves only what the command wrote, and gives the names of that.
fn tidy(request: &Request, secrets: &Secrets) -> io::Result<Vec<String>> {
    let (written, mut names) = (request.written_folders(), Vec::new());
    for entry in fs::read_dir(&request.scratch)? {
        let entry = entry?;
        if written
            .iter()
            .any(|folder| [folder, &metadata_table_of(folder)].contains(&&entry.path()))
        {
            names.extend(entry.file_name().into_string());
        } else {
            remove_all(&entry.path())?;
        }
    }
    remove_secrets(written, secrets).map(|()| names)
}

/// Removes each file that holds a secret. It also makes readable what the step has closed to its own
/// user, who could otherwise not even remove it.
pub(super) fn remove_secrets(mut pending: Vec<PathBuf>, secrets: &Secrets) -> io::Result<()> {
    while let Some(path) = pending.pop() {
        let found = fs::symlink_metadata(&path)?;
        let (mode, needed) =
            (found.permissions().mode(), if found.is_dir() { 0o700 } else { 0o400 });
        let has_content = found.is_dir() || found.is_file();
        if has_content && mode & needed != needed {
            fs::set_permissions(&path, PermissionsExt::from_mode(mode | needed))?;
        }
        let name = Path::new(path.file_name().unwrap_or_default());
        if (has_content || found.is_symlink()) && secrets.veto(&path, name)?.is_some() {
            remove_all(&path)?;
        } else if found.is_dir() {
            for entry in fs::read_dir(&path)? {
                pending.push(entry?.path());
            }
        }
    }
    Ok(())
}
