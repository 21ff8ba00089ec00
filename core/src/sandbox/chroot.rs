//! Runs a step in an image without namespaces: the step enters a private copy of it by `chroot`.

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::remove_all;

use super::copy::{is_filled, put};
use super::ids::Ids;
use super::watch::{self, Journal};
use super::{Image, Mount, Request, Source, command, layout, owners};

pub(super) fn run(request: &Request, image: &Image) -> io::Result<i32> {
    let root = &image.root.upper;
    // mlb made this folder, perhaps with another group.
    fs::os::unix::fs::chown(root, Some(0), Some(0))?;
    let whole = Source::Tree(image.root.clone());
    if !is_filled(&whole) {
        put(&whole, root)?;
    }
    let mut copies = CopiedMounts { root, scratch: &request.scratch, undo: Vec::new() };
    let devices = layout::DEVICES.iter().map(|name| Path::new("/dev").join(name));
    let mut mounts = vec![Mount::empty("/dev"), Mount::new("/dev/shm", Source::Empty(0o1777))];
    mounts.extend(["/proc", "/sys"].map(|folder| Mount::new(folder, Source::Empty(0o555))));
    // Without `/proc` these links dangle. A script that uses one then fails, and creates no file.
    for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        let link = Source::Symlink(format!("/proc/self/fd/{number}").into());
        mounts.push(Mount::new(format!("/dev/{name}"), link));
    }
    mounts.extend(devices.filter(|device| device.exists()).map(Mount::host));
    let enter = || {
        let journal = Journal::of(request)?;
        rustix::process::chroot(root)?;
        rustix::process::chdir("/")?;
        fs::File::open("/dev/null").map_err(|error| {
            io::Error::other(format!("{error}; without namespaces, an image needs a store on a filesystem that allows devices"))
        })?;
        owners::make_workdir(&request.workdir, image)?;
        request.set_times()?;
        let is_root_already = image.ids == Ids::One && image.user.uid == 0;
        if !is_root_already {
            owners::become_user(&image.user)?;
        }
        // Root in a container may not read the memory of other users' processes.
        watch::start(request, journal)
    };
    let added =
        mounts.iter().chain(request.mounts_in_order()).try_for_each(|mount| copies.add(mount));
    let status = added.and_then(|()| command::run_to_the_last_process(request, enter));
    copies.remove().and(status)
}

enum Undo {
    RemoveIfEmpty,
    /// Moves what is at the path back to this folder, or else removes it.
    Clear(Option<PathBuf>),
    /// Moves the image's own entry back from where it was put aside.
    Restore(PathBuf),
}

/// The stand-ins for mounts in a copy of an image, with how to take each out after the step.
struct CopiedMounts<'a> {
    root: &'a Path,
    scratch: &'a Path,
    undo: Vec<(PathBuf, Undo)>,
}

impl CopiedMounts<'_> {
    fn add(&mut self, Mount { target, source, .. }: &Mount) -> io::Result<()> {
        let target = layout::under(self.root, target);
        let missing =
            target.ancestors().skip(1).take_while(|folder| folder.symlink_metadata().is_err());
        for folder in missing.collect::<Vec<_>>().into_iter().rev() {
            check_no_symlink_above(folder)?;
            fs::create_dir(folder)?;
            self.undo.push((folder.to_owned(), Undo::RemoveIfEmpty));
        }
        check_no_symlink_above(&target)?;
        if target.symlink_metadata().is_ok() {
            let aside = self.scratch.join(format!("covered{}", self.undo.len()));
            fs::rename(&target, &aside)?;
            self.undo.push((target.clone(), Undo::Restore(aside)));
        }
        let (behind, is_filled) = (source.write_target().cloned(), is_filled(source));
        self.undo.push((target.clone(), Undo::Clear(behind.clone())));
        behind.map_or(Ok(()), |folder| fs::rename(folder, &target))?;
        if is_filled || matches!(source, Source::Writable(_)) {
            Ok(())
        } else {
            put(source, &target)
        }
    }

    fn remove(self) -> io::Result<()> {
        self.undo.into_iter().rev().try_for_each(|(path, undo)| {
            check_no_symlink_above(&path)?;
            match undo {
                Undo::RemoveIfEmpty => _ = fs::remove_dir(path),
                Undo::Clear(Some(behind)) if !path.is_symlink() => fs::rename(path, behind)?,
                Undo::Clear(_) => remove_all(&path)?,
                Undo::Restore(aside) => fs::rename(aside, path)?,
            }
            Ok(())
        })
    }
}

/// This process is outside the `chroot`, so a symlink in the image would lead it to the host's files.
fn check_no_symlink_above(path: &Path) -> io::Result<()> {
    let parent = path.parent().unwrap_or(path);
    if !parent.canonicalize().is_ok_and(|real| real == parent) {
        let name = path.file_name().unwrap_or_default().display();
        return Err(io::Error::other(format!(
            "the folder around its mount {name} was removed or replaced"
        )));
    }
    Ok(())
}
