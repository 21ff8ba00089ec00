//! The host as it is, with trees added at their places.

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};

use super::sys::{self, Depth};
use super::{Request, Source, mounts};

/// A place that the host lacks cannot be made in the host's folders, so those around it are made anew,
/// with the host's entries mounted in them.
pub(super) fn enter_root(request: &Request) -> io::Result<()> {
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let root = request.scratch.join("staging");
    fs::create_dir(&root)?;
    mounts::tmpfs(&root, c"mode=755")?;
    // It lies inside one of the folders that it will show.
    mount::mount_change(&root, MountPropagationFlags::UNBINDABLE)?;

    let mut trees = Vec::new();
    for mount in &request.mounts {
        if let Source::Tree(layers) = &mount.source {
            trees.push((mlb_store::resolve(&mount.target)?, layers));
        }
    }
    let lacking: Vec<_> =
        trees.iter().map(|(place, _)| place.as_path()).filter(|place| !place.is_dir()).collect();
    mirror(Path::new("/"), &root, &lacking)?;
    for (place, layers) in &trees {
        let target = root.join(place.strip_prefix("/").unwrap_or(place));
        fs::create_dir_all(&target)?;
        mounts::overlay(layers, Path::to_owned, &target, mounts::SAFE)?;
    }
    // A new file in such a folder would be lost without a word.
    sys::make_read_only(&root, Depth::OneMount)?;
    mount::mount_change(&root, MountPropagationFlags::PRIVATE)?;
    rustix::process::chdir(&root)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

fn mirror(folder: &Path, copy: &Path, lacking: &[&Path]) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (path, target): (PathBuf, _) = (entry.path(), copy.join(entry.file_name()));
        if lacking.contains(&path.as_path()) {
            continue;
        }
        if let Ok(to) = fs::read_link(&path) {
            fs::os::unix::fs::symlink(to, target)?;
        } else if lacking.iter().any(|place| place.starts_with(&path)) {
            fs::create_dir(&target)?;
            mirror(&path, &target, lacking)?;
        } else if let Ok(found) = fs::metadata(&path) {
            if found.is_dir() {
                fs::create_dir(&target)?
            } else {
                fs::write(&target, "")?
            }
            mount::mount_bind_recursive(&path, &target)?;
        }
    }
    Ok(())
}
