//! Everything of a tree on disk but the bytes of its files.

use std::path::Path;

use fs_err as fs;
use rayon::prelude::*;
use rustix::fs::{CWD, Mode};

use crate::format::tree::{Meta, Node};
use crate::{Error, Result, Tree, fsutil};

/// Creates the folders, symlinks and FIFOs of `tree` inside the existing folder `root`.
pub(super) fn create(tree: &Tree, root: &Path) -> Result<()> {
    tree.entries().par_iter().try_for_each(|(name, node)| match node {
        Node::File(file) if file.meta.is_plain() && file.link_label.is_none() => Ok(()),
        Node::Folder(folder) if folder.meta().is_plain() => {
            let path = root.join(name);
            fs::create_dir(&path)?;
            create(folder, &path)
        }
        Node::Symlink(link) => {
            let path = root.join(name);
            fs::os::unix::fs::symlink(link.target(), &path)?;
            Ok(fsutil::set_mtime(&path, link.meta.mtime)?)
        }
        Node::Fifo(meta) if meta.is_plain() => {
            let path = root.join(name);
            rustix::fs::mkfifoat(CWD, &path, Mode::empty()).map_err(fsutil::at(&path))?;
            apply(meta, &path)
        }
        _ => Err(Error::NeedsImageSupport(name.as_ref().to_owned())),
    })
}

/// Gives the folders their modes and times. It comes last, as adding a file changes that time.
pub(super) fn finish(tree: &Tree, root: &Path) -> Result<()> {
    finish_inside(tree, root)?;
    apply(tree.meta(), root)
}

/// Like `finish`, but leaves `root` itself as it is.
pub(super) fn finish_inside(tree: &Tree, root: &Path) -> Result<()> {
    tree.entries().par_iter().try_for_each(|(name, node)| match node {
        Node::Folder(folder) => finish(folder, &root.join(name)),
        _ => Ok(()),
    })
}

/// Never call this on a file that is already linked elsewhere.
pub(super) fn apply(meta: &Meta, path: &Path) -> Result<()> {
    fsutil::set_mode(path, meta.mode & 0o777)?;
    Ok(fsutil::set_mtime(path, meta.mtime)?)
}
