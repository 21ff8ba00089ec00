//! What a remote in a shared folder needs beyond `object_store`: modes for a team, and clean-up.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use fs_err as fs;

use super::layout;
use crate::fsutil;

const SETGID: u32 = 0o2000;

/// Creates a remote's folder. Inside a setgid folder it takes that one's mode, for the group.
pub(crate) fn create(root: &Path) -> io::Result<()> {
    let around = root.ancestors().find(|folder| folder.exists());
    let Some(around) = around.filter(|around| *around != root) else { return Ok(()) };
    if fs::metadata(around)?.mode() & SETGID == 0 {
        fs::create_dir_all(root)
    } else {
        make_folders(around, root)
    }
}

/// Makes `folder` and those above it with the mode of `root`, whatever the umask.
fn make_folders(root: &Path, folder: &Path) -> io::Result<()> {
    let mode = fs::metadata(root)?.mode() & (SETGID | 0o777);
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            // Mounts without modes refuse this, and do not need it.
            Ok(()) => _ = fsutil::set_mode(folder, mode),
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Err(_) => {}
        }
        folder.parent().map_or(Ok(()), fsutil::sync_path)?;
    }
    Ok(())
}

pub(crate) fn prepare(root: &Path, object: &str) -> io::Result<()> {
    make_folders(root, root.join(object).parent().unwrap_or(root))
}

/// Gives an object the read and write permissions of the remote's folder, whatever the umask.
pub(crate) fn share(root: &Path, object: &str) {
    if let Ok(metadata) = fs::metadata(root) {
        let _ = fsutil::set_mode(&root.join(object), metadata.mode() & 0o666);
    }
}

fn is_staged(name: &str) -> bool {
    name.split_once('#')
        .is_some_and(|(object, number)| !object.is_empty() && number.parse::<u32>().is_ok())
}

/// Removes the temporary `NAME#N` files of killed writers, which `object_store` does not list.
pub(crate) fn remove_leftovers(root: &Path) -> io::Result<()> {
    sweep(root, &|name| name == layout::VERSION || name.starts_with(layout::MARKER))
}

fn sweep(folder: &Path, is_ours: &dyn Fn(&str) -> bool) -> io::Result<()> {
    const ABANDONED: Duration = Duration::from_secs(24 * 3600);
    for entry in fsutil::if_found(fs::read_dir(folder))?.into_iter().flatten() {
        let entry = entry?;
        let is_abandoned = || fsutil::age(&entry.path()).is_some_and(|age| age > ABANDONED);
        if !is_ours(&entry.file_name().to_string_lossy()) {
            continue;
        }
        if entry.file_type()?.is_dir() {
            sweep(&entry.path(), &|_| true)?;
            // This is the folder for the messages of one run on a cluster. It goes if it is empty.
            if folder.ends_with(layout::MESSAGES) && is_abandoned() {
                let _ = fs::remove_dir(entry.path());
            }
        } else if is_staged(&entry.file_name().to_string_lossy()) && is_abandoned() {
            fsutil::remove_all(&entry.path())?;
        }
    }
    Ok(())
}
