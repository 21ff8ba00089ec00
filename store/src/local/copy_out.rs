//! Independent copies of trees, in a folder that the user names.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use fs_err as fs;
use rayon::prelude::*;

use super::skeleton;
use crate::fsutil::{self, resolve};
use crate::{Checkout, Error, Result, Store};

pub(super) const MARKER: &str = ".mlb-output";
const MARKER_TEXT: &str =
    "mlb wrote this folder, and replaces all that is in it on the next copy.\n";

/// A folder that mlb may fill: new, empty, or written by mlb before.
pub struct OutputFolder(PathBuf);

impl OutputFolder {
    pub fn claim(path: &Path, project: &Path, store: &Store) -> Result<Self> {
        let folder = Self(path.to_owned());
        folder.check()?;
        let real = resolve(path)?;
        if project.starts_with(&real)
            || store.root().starts_with(&real)
            || real.starts_with(store.root())
        {
            return Err(
                folder.refuse("it overlaps the store or holds the recipe; name another folder")
            );
        }
        Ok(folder)
    }

    fn refuse(&self, why: &'static str) -> Error {
        Error::NotAnOutputFolder { path: self.0.clone(), why }
    }

    fn check(&self) -> Result<()> {
        match fs::read_dir(&self.0).map(|mut entries| entries.next().is_none()) {
            Ok(empty) if empty || self.0.join(MARKER).is_file() => Ok(()),
            Ok(_) => {
                Err(self
                    .refuse("it holds files that mlb did not write; name a new or empty folder"))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) if error.kind() == ErrorKind::NotADirectory => {
                Err(self.refuse("it is not a folder; name a new or empty folder"))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Replaces what the folder holds with these trees, each in its subfolder (`""` for none).
    /// It works in place, as the folder may be a mount point or lie where its user cannot write.
    pub fn fill(&self, trees: &[(String, &Checkout)]) -> Result<()> {
        self.check()?;
        fs::create_dir_all(&self.0)?;
        let marker = self.0.join(MARKER);
        if !fs::exists(&marker)? {
            fs::write(&marker, MARKER_TEXT)?;
        }
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_name() != MARKER {
                fsutil::remove_all(&entry.path())?;
            }
        }
        for (subfolder, checkout) in trees {
            let root = self.0.join(subfolder);
            fs::create_dir_all(&root)?;
            skeleton::create(&checkout.tree, &root)?;
            checkout.tree.files().par_iter().try_for_each(|(path, file)| {
                // This is a reflink where the filesystem has them.
                fs::copy(checkout.path.join(path), root.join(path))?;
                fsutil::set_mtime(&root.join(path), file.meta.mtime)
            })?;
            skeleton::finish_inside(&checkout.tree, &root)?;
        }
        Ok(())
    }
}
