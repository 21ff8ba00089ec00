//! Makes a copy where a mount would be: of a tree if overlayfs is of no use, and of everything if
//! namespaces are denied.

use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use fs_err as fs;
use fs_err::os::unix::fs::symlink;
use mlb_store::{MetadataLayer, Ownership};
use rustix::fs::{CWD, FileType, mknodat};

use super::{Access, Layers, Source, owners};

/// Whether the source's folder holds what a failed step wrote. Otherwise it is new and empty.
pub(super) fn is_filled(source: &Source) -> bool {
    source.write_target().and_then(|folder| folder.read_dir().ok()?.next()).is_some()
}

/// Copies a tree into its `upper` folder, unless that holds what a failed step left.
pub(super) fn fill(layers: &Layers, ownership: Ownership) -> io::Result<()> {
    let tree = Source::Tree(layers.clone());
    if is_filled(&tree) { Ok(()) } else { put(&tree, &layers.upper, ownership) }
}

/// Makes `target`, which is absent or an empty folder, look like the source.
pub(super) fn put(source: &Source, target: &Path, ownership: Ownership) -> io::Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    match source {
        Source::Host(path) => copy_all(path, target, false),
        Source::Writable(_) => fs::create_dir_all(target),
        Source::Shared(_) => Err(io::Error::other(
            "without namespaces, an image sees no folder of the host's, as a cache's `path` and `mlb run` need",
        )),
        Source::Empty(mode) => fs::create_dir_all(target)
            .and_then(|()| owners::give(target, Access::owned_by_root(*mode), ownership)),
        Source::Tree(layers) => {
            fs::create_dir_all(target)?;
            layers.metadata_layer.iter().try_for_each(|file| {
                MetadataLayer::load(file)?.fill(target, &layers.folders(), ownership)
            })
        }
        Source::File(content, access) => {
            // The file is closed to other users before it gets what may be a secret.
            fs::File::create(target)?.set_permissions(PermissionsExt::from_mode(0o600))?;
            fs::write(target, content).and_then(|()| owners::give(target, *access, ownership))
        }
        Source::Symlink(to) => symlink(to, target),
    }
}

/// Copies recursively, with modes and times. `is_own` marks a step's files, which are first made
/// readable, as the step may have taken that permission away.
pub(super) fn copy_all(from: &Path, to: &Path, is_own: bool) -> io::Result<()> {
    let found = fs::symlink_metadata(from)?;
    let kind = found.file_type();
    let needed = if kind.is_dir() { 0o500 } else { 0o400 };
    if is_own && found.mode() & needed != needed {
        fs::set_permissions(from, PermissionsExt::from_mode(found.mode() | needed))?;
    }
    if kind.is_dir() {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_all(&from.join(&name), &to.join(&name), is_own)?;
        }
    } else if kind.is_file() {
        mlb_store::copy_file(from, to)?;
    } else if kind.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if kind.is_fifo() || (kind.is_char_device() && !is_own) {
        let kind = FileType::from_raw_mode(found.mode());
        mknodat(CWD, to, kind, 0o600.into(), found.rdev()).map_err(|errno| {
            mlb_store::reworded(errno, |error| {
                let from = from.display();
                format!(
                    "cannot make {from} ({error}); without namespaces, an image needs CAP_MKNOD"
                )
            })
        })?;
    } else {
        return Ok(());
    }
    if !kind.is_symlink() {
        fs::set_permissions(to, PermissionsExt::from_mode(found.mode() & 0o777))?;
    }
    mlb_store::copy_mtime(&found, to)
}
