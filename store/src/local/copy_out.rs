//! Independent copies of trees, in a folder that the user names.

use std::ffi::OsStr;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use rayon::prelude::*;

use super::skeleton;
use crate::fsutil::{self, resolve};
use crate::{Checkout, Error, FileId, Result, Store, Tree, crash_point};

pub(super) const MARKER: &str = ".mlb-output";
const MARKER_TEXT: &str =
    "mlb wrote this folder, and replaces all that is in it on the next copy.\n";

/// A marker names its folder by inode and by path, so that a copy of it marks no other folder.
fn identities(folder: &Path) -> std::io::Result<[String; 2]> {
    let path = FileId::of(fs::canonicalize(folder)?.as_os_str().as_encoded_bytes());
    Ok([format!("inode {}", fs::metadata(folder)?.ino()), format!("path {path}")])
}

pub(super) fn is_marked(folder: &Path) -> bool {
    let marker = fs::read_to_string(folder.join(MARKER)).unwrap_or_default();
    identities(folder).is_ok_and(|own| marker.lines().any(|line| own.iter().any(|own| own == line)))
}

/// A folder that mlb may fill: new, empty, or written by mlb before.
pub struct OutputFolder(PathBuf);

impl OutputFolder {
    /// None of the canonical paths in `keep` may lie in the folder.
    pub fn claim<'a>(
        path: &Path,
        store: &'a Store,
        keep: impl Iterator<Item = &'a Path>,
    ) -> Result<Self> {
        let folder = Self(path.to_owned());
        folder.check()?;
        let real = resolve(path)?;
        if keep.chain([store.root()]).any(|kept| kept.starts_with(&real))
            || real.starts_with(store.root())
        {
            return Err(
                folder.refuse("it overlaps the store, or holds the recipe, a source or a remote; name another folder")
            );
        }
        Ok(folder)
    }

    fn refuse(&self, why: &'static str) -> Error {
        Error::NotAnOutputFolder { path: self.0.clone(), why }
    }

    fn check(&self) -> Result<()> {
        // A killed run may have left its marker unwritten.
        let is_marker = |entry: std::io::Result<fs::DirEntry>| {
            entry.is_ok_and(|entry| entry.file_name() == MARKER)
        };
        match fs::read_dir(&self.0).map(|mut entries| entries.all(is_marker)) {
            Ok(empty) if empty || is_marked(&self.0) => Ok(()),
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
        fs::create_dir_all(&self.0)?;
        // Parallel runs take turns, where the filesystem can lock a folder.
        let turn = fs::File::open(&self.0)?;
        let _ = turn.lock();
        self.check()?;
        let text = format!("{MARKER_TEXT}{}\n", identities(&self.0)?.join("\n"));
        // It is never emptied, as the folder would then be a stranger's to the run after a crash.
        let mut marker =
            fs::OpenOptions::new().write(true).create(true).open(self.0.join(MARKER))?;
        crash_point("copy marker opened");
        marker.write_all(text.as_bytes())?;
        marker.set_len(text.len() as u64)?;
        marker.sync_all()?;
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_name() != MARKER {
                fsutil::remove_all(&entry.path())?;
            }
        }
        for (subfolder, checkout) in trees {
            let root = self.0.join(subfolder);
            fs::create_dir_all(&root)?;
            let mut entries = checkout.tree.entries().clone();
            entries.remove(OsStr::new(MARKER));
            let tree = Tree::new(checkout.tree.meta().clone(), entries);
            skeleton::create(&tree, &root)?;
            crash_point("copy begun");
            let files = skeleton::Files::of(&tree);
            files.distinct.par_iter().try_for_each(|(path, file)| {
                fsutil::copy_new(&checkout.path.join(path), &root.join(path))?;
                fsutil::set_mtime(&root.join(path), file.meta.mtime)
            })?;
            files.link(&root)?;
            skeleton::finish_inside(&tree, &root)?;
        }
        Ok(())
    }
}
