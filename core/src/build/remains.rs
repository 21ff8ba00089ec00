//! Keeping what a failed step wrote, for `mlb shell --failed`.

use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::{Remains, Scratch, remove_all};

use super::secrets::Secrets;
use super::{Failure, Job};
use crate::sandbox::{Request, wardrobe_of};

impl Job<'_> {
    /// Says if they were kept. Trouble here must not hide why the step failed.
    pub(super) fn keep_remains(
        &self,
        scratch: Scratch,
        request: &Request,
        secrets: &Secrets,
    ) -> bool {
        let Some(label) = &self.label_of_remains else { return false };
        let remains = Remains {
            key: self.key,
            isolation: self.confinement.into(),
            inputs: self.materials.outputs.clone(),
        };
        self.tidy_remains(request, secrets).is_ok()
            && self.store.keep_remains(label, &remains, scratch).is_ok()
    }

    /// Leaves only what the command wrote, and of that nothing that holds a secret.
    pub(super) fn tidy_remains(&self, request: &Request, secrets: &Secrets) -> Result<(), Failure> {
        let written = request.written_folders();
        for entry in fs::read_dir(&request.scratch)? {
            let path = entry?.path();
            if !written.iter().any(|folder| path == *folder || path == wardrobe_of(folder)) {
                remove_all(&path)?;
            }
        }
        let mut folders: Vec<PathBuf> =
            written.into_iter().filter(|folder| folder.is_dir() && !secrets.is_empty()).collect();
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let (path, kind) = (entry.path(), entry.file_type()?);
                let can_be_read = kind.is_dir() || kind.is_file() || kind.is_symlink();
                if can_be_read && secrets.veto(&path, Path::new(&entry.file_name()))?.is_some() {
                    remove_all(&path)?;
                } else if kind.is_dir() {
                    folders.push(path);
                }
            }
        }
        Ok(())
    }
}
