//! What the command of `mlb run` writes into a tree or an image. No tree takes it, but it may be a
//! checkpoint, so it is kept for the user.

use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::{Node, remove_all};

/// A folder that got the command's writes to `place`, where it saw `before`.
pub(super) struct WrittenFolder {
    pub(super) folder: PathBuf,
    pub(super) place: PathBuf,
    pub(super) before: Option<Node>,
}

/// Moves the new and changed files and symlinks to their paths under `to`, and gives the paths that the command saw.
pub(super) fn gather(written: &[WrittenFolder], to: &Path) -> io::Result<Vec<PathBuf>> {
    let mut saved = Vec::new();
    for WrittenFolder { folder, place, before } in written.iter().filter(|it| it.folder.is_dir()) {
        let mut pending = vec![(folder.clone(), place.clone(), before.clone())];
        while let Some((path, seen_at, old)) = pending.pop() {
            let found = fs::symlink_metadata(&path)?;
            let is_unchanged = match &old {
                Some(Node::File(old)) => {
                    found.is_file()
                        && (old.blob.size, old.meta.mtime) == (found.len(), found.mtime())
                }
                Some(Node::Symlink(old)) => path.read_link().is_ok_and(|new| new == old.target()),
                _ => false,
            };
            if found.is_dir() && !path.ends_with("__pycache__") {
                fs::set_permissions(&path, PermissionsExt::from_mode(0o700))?;
                for entry in fs::read_dir(&path)? {
                    let name = entry?.file_name();
                    let old = old
                        .as_ref()
                        .and_then(Node::as_folder)
                        .and_then(|old| old.child(name.as_ref()));
                    pending.push((path.join(&name), seen_at.join(&name), old.cloned()));
                }
            } else if (found.is_file() || found.is_symlink()) && !is_unchanged {
                let kept = to.join(seen_at.strip_prefix("/").unwrap_or(&seen_at));
                fs::create_dir_all(kept.parent().unwrap_or(to))?;
                fs::rename(path, kept)?;
                saved.push(seen_at);
            }
        }
    }
    saved.sort();
    Ok(saved)
}

/// Removes the folder in which the command worked, and the one around it if nothing was kept there.
pub(super) fn tidy(working: &Path) -> io::Result<()> {
    remove_all(working)?;
    working.parent().into_iter().for_each(|around| _ = fs::remove_dir(around));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_symlink_is_kept() {
        let top = tempfile::tempdir().unwrap();
        let (folder, to) = (top.path().join("written"), top.path().join("kept"));
        fs::create_dir(&folder).unwrap();
        fs::os::unix::fs::symlink("new", folder.join("best")).unwrap();
        let written = WrittenFolder { folder, place: "/ck".into(), before: None };
        assert_eq!(gather(&[written], &to).unwrap(), [Path::new("/ck/best")]);
        assert_eq!(fs::read_link(to.join("ck/best")).unwrap(), Path::new("new"));
    }
}
