//! Running a request without namespaces. What would be mounted is put at its target for the time of
//! the step: on the host, or in a private copy of the image, which the step enters by `chroot`.

use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use fs_err::os::unix::fs::symlink;
use mlb_store::{MetadataLayer, remove_all};
use rustix::fs::{CWD, FileType};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Signal, WaitOptions};

use super::ids::Ids;
use super::places::Claims;
use super::shared_places::SharedPlaces;
use super::{
    Access, Image, Layers, Mount, OUTPUT, Request, Source, helper, layout, owners, recorder,
};

pub(super) fn run(request: &Request) -> io::Result<i32> {
    match &request.image {
        Some(image) => {
            // What is made from here on must have the owner 0:0.
            let _ = rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT);
            owners::around(request, image, || in_image(request, image))
        }
        None => on_host(request),
    }
}

fn on_host(request: &Request) -> io::Result<i32> {
    let is_there_anyway = |Mount { target, source, .. }: &Mount| {
        matches!(source, Source::Host(_) | Source::Symlink(_))
            && !target.starts_with(layout::PLACES)
            && target.exists()
    };
    let mut mounts = request.mounts_in_order();
    mounts.retain(|mount| !is_there_anyway(mount));
    let Some(mut claims) = Claims::await_turn(mounts.iter().map(|mount| mount.target.as_path()))?
    else {
        return Ok(helper::STOPPED);
    };
    let output = request.scratch.join(OUTPUT);
    let has_output = |status| status == 0 && request.interactive.is_none();
    let is_wanted = |folder: &Path, status| {
        (folder == output && has_output(status))
            || request.leaves_failed_build(status)
            || request.kept.iter().any(|kept| folder.starts_with(kept))
    };
    let shared = SharedPlaces::of(&claims, request)?;
    let mut ownership = shared.track()?;
    let placed = mounts.iter().try_for_each(|mount| {
        place(mount, request, &mut claims, &mut |original| {
            if let (Some(ownership), Some(real)) = (&mut ownership, shared.real(&mount.target)) {
                ownership.note_placed(&real, original);
            }
        })
    });
    let status = placed.and_then(|()| match &mut ownership {
        Some(ownership) if shared.has_a_folder() => recorder::run(request, ownership),
        _ => run_to_the_last_process(request, || request.set_times()),
    });
    let wanted: Vec<_> = (mounts.iter())
        .filter_map(|mount| Some((&*mount.target, mount.source.behind()?)))
        .filter(|(_, folder)| status.as_ref().is_ok_and(|status| is_wanted(folder, *status)))
        .collect();
    let findings = ownership.map(|ownership| shared.clear(ownership, &wanted, &claims));
    let (status, findings) = (status?, findings.transpose()?);

    for (target, folder) in wanted {
        let staged = shared.real(target).map(|real| shared.staged(&real));
        let (must_stay, left) = match &staged {
            Some(staged) => (false, &**staged),
            None => (claims.was_there(target), target),
        };
        if fs::symlink_metadata(left).is_ok_and(|found| found.is_dir()) {
            // It may lie on another filesystem.
            if must_stay || fs::rename(left, folder).is_err() {
                copy_all(left, folder, true)?;
            }
        } else if *folder == output && has_output(status) {
            findings.map_or(Ok(()), |findings| recorder::report(findings, true))?;
            return Err(io::Error::other("its script left no folder at $out"));
        }
    }
    remove_all(&shared.staging)?;
    findings.map_or(Ok(()), |findings| recorder::report(findings, has_output(status)))?;
    Ok(status)
}

/// Puts what would be mounted at its target. `on_placed` is told of the folder that it is a copy of,
/// also if the copy has failed halfway.
fn place(
    Mount { target, source, .. }: &Mount,
    request: &Request,
    claims: &mut Claims,
    on_placed: &mut dyn FnMut(Option<&Path>),
) -> io::Result<()> {
    // A crash while it is being filled must leave a trace.
    if matches!(source, Source::Tree(_) | Source::Writable(_) | Source::Empty(_)) {
        fs::create_dir_all(target)?;
        claims.note(target)?;
    }
    // Among remains, the folder around it may have what stood here last time.
    if request.has_failed_build() && target.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
        remove_all(target)?;
    }
    let failed_build = source.behind().filter(|_| is_filled(source));
    let (outcome, original) = match (source, failed_build) {
        (_, Some(folder)) => (copy_all(folder, target, true), Some(folder)),
        (Source::Host(real) | Source::Shared(real), _) => {
            (put(&Source::Symlink(real.clone()), target), None)
        }
        (Source::Tree(layers), _) => (put(source, target), Some(&layers.checkout)),
        _ => (put(source, target), None),
    };
    on_placed(original.map(PathBuf::as_path));
    outcome?;
    if let Some(folder) = failed_build {
        remove_all(folder).and_then(|()| fs::create_dir(folder))?;
    }
    claims.note(target)
}

fn in_image(request: &Request, image: &Image) -> io::Result<i32> {
    let root = &image.root.upper;
    // mlb made it, perhaps with another group.
    fs::os::unix::fs::chown(root, Some(0), Some(0))?;
    let whole = Source::Tree(image.root.clone());
    if !is_filled(&whole) {
        put(&whole, root)?;
    }
    let mut visitors = Visitors { root, attic: &request.scratch, undo: Vec::new() };
    let devices = layout::DEVICES.iter().map(|name| Path::new("/dev").join(name));
    let mut mounts = vec![Mount::empty("/dev"), Mount::new("/dev/shm", Source::Empty(0o1777))];
    mounts.extend(["/proc", "/sys"].map(|folder| Mount::new(folder, Source::Empty(0o555))));
    // They lead nowhere, so a script that uses them fails, and does not write to an ordinary file.
    let streams = ["stdin", "stdout", "stderr"].into_iter().zip(0..);
    mounts.extend(streams.map(|(name, number)| {
        Mount::new(
            format!("/dev/{name}"),
            Source::Symlink(format!("/proc/self/fd/{number}").into()),
        )
    }));
    mounts.extend(devices.filter(|device| device.exists()).map(Mount::host));
    let status = (mounts
        .iter()
        .chain(request.mounts_in_order())
        .try_for_each(|mount| visitors.admit(mount)))
    .and_then(|()| {
        run_to_the_last_process(request, || {
            rustix::process::chroot(root)?;
            rustix::process::chdir("/")?;
            fs::File::open("/dev/null").map_err(|error| {
                    io::Error::other(format!("{error}; without namespaces, an image needs a store on a filesystem that allows devices"))
                })?;
                owners::make_workdir(&request.workdir, image)?;
            request.set_times()?;
            let is_root_already = image.ids == Ids::One && image.user.uid == 0;
            if is_root_already { Ok(()) } else { owners::become_user(&image.user) }
        })
    });
    visitors.dismiss().and(status)
}

/// Whether it is a folder with what a failed step wrote. A cache's is always new, and so empty.
fn is_filled(source: &Source) -> bool {
    source
        .behind()
        .is_some_and(|folder| folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()))
}

/// Makes `target`, which is absent or an empty folder, look like the source.
fn put(source: &Source, target: &Path) -> io::Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    match source {
        Source::Host(path) => copy_all(path, target, false),
        Source::Writable(_) => fs::create_dir_all(target),
        Source::Shared(_) => Err(io::Error::other(
            "without namespaces, an image sees no folder of the host's, as a cache's `path` and `mlb run` need",
        )),
        Source::Empty(mode) => {
            fs::create_dir_all(target).and_then(|()| owners::give(target, Access::roots(*mode)))
        }
        Source::Tree(Layers { checkout, metadata_layer, .. }) => {
            fs::create_dir_all(target)?;
            metadata_layer
                .iter()
                .try_for_each(|file| MetadataLayer::load(file)?.fill(target, checkout, None))
        }
        Source::File(content, access) => {
            // Closed to others before it holds what may be a secret.
            fs::File::create(target)?.set_permissions(PermissionsExt::from_mode(0o600))?;
            fs::write(target, content).and_then(|()| owners::give(target, *access))
        }
        Source::Symlink(to) => symlink(to, target),
    }
}

/// Keeps modes and times. What `is_own` is first made readable, as a step may have closed it.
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
        fs::copy(from, to)?;
    } else if kind.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if kind.is_fifo() || (kind.is_char_device() && !is_own) {
        rustix::fs::mknodat(
            CWD,
            to,
            FileType::from_raw_mode(found.mode()),
            0o600.into(),
            found.rdev(),
        )
        .map_err(|errno| {
            io::Error::other(format!(
                "cannot make {} ({errno}); without namespaces, an image needs CAP_MKNOD",
                from.display()
            ))
        })?;
    } else {
        return Ok(());
    }
    if !kind.is_symlink() {
        fs::set_permissions(to, PermissionsExt::from_mode(found.mode() & 0o777))?;
    }
    mlb_store::copy_mtime(&found, to)
}

enum Undo {
    RemoveIfEmpty,
    /// What is there goes to this place, or away.
    Clear(Option<PathBuf>),
    /// What the image has there waits in this place.
    Restore(PathBuf),
}

/// What is in a copy of an image only for the time of a step.
struct Visitors<'a> {
    root: &'a Path,
    attic: &'a Path,
    undo: Vec<(PathBuf, Undo)>,
}

impl Visitors<'_> {
    fn inside(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    fn admit(&mut self, Mount { target, source, .. }: &Mount) -> io::Result<()> {
        let target = self.inside(target);
        let missing =
            target.ancestors().skip(1).take_while(|folder| folder.symlink_metadata().is_err());
        for folder in missing.collect::<Vec<_>>().into_iter().rev() {
            check_way(folder)?;
            fs::create_dir(folder)?;
            self.undo.push((folder.to_owned(), Undo::RemoveIfEmpty));
        }
        check_way(&target)?;
        if target.symlink_metadata().is_ok() {
            let aside = self.attic.join(format!("covered{}", self.undo.len()));
            fs::rename(&target, &aside)?;
            self.undo.push((target.clone(), Undo::Restore(aside)));
        }
        let (behind, is_filled) = (source.behind().cloned(), is_filled(source));
        self.undo.push((target.clone(), Undo::Clear(behind.clone())));
        behind.map_or(Ok(()), |folder| fs::rename(folder, &target))?;
        if is_filled || matches!(source, Source::Writable(_)) {
            Ok(())
        } else {
            put(source, &target)
        }
    }

    fn dismiss(self) -> io::Result<()> {
        self.undo.into_iter().rev().try_for_each(|(path, undo)| {
            check_way(&path)?;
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

/// A symlink in an image, followed from outside it, would lead to the host's files.
fn check_way(path: &Path) -> io::Result<()> {
    let parent = path.parent().unwrap_or(path);
    if !parent.canonicalize().is_ok_and(|real| real == parent) {
        let name = path.file_name().unwrap_or_default().display();
        return Err(io::Error::other(format!(
            "the folder around its mount {name} was removed or replaced"
        )));
    }
    Ok(())
}

/// Without a PID namespace, the helper adopts what the command leaves running, and kills it.
pub(super) fn run_to_the_last_process(
    request: &Request,
    enter: impl FnOnce() -> io::Result<()>,
) -> io::Result<i32> {
    start(request, enter).and_then(await_last_process)
}

pub(super) fn start(request: &Request, enter: impl FnOnce() -> io::Result<()>) -> io::Result<Pid> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    helper::start_command(request, enter)
}

pub(super) fn await_last_process(child: Pid) -> io::Result<i32> {
    let (own, status) = (rustix::process::getpid(), helper::wait_for(child));
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Err(Errno::CHILD) => return status,
            Ok(Some(_)) => continue,
            _ => {}
        }
        let processes = fs::read_dir("/proc")?.flatten();
        let ids =
            processes.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
        let children = ids.filter(|id| parent_of(*id) == Some(own));
        // One that has become another user cannot be killed.
        if children
            .filter(|child| rustix::process::kill_process(*child, Signal::KILL).is_ok())
            .count()
            == 0
        {
            return status;
        }
        let _ = rustix::process::wait(WaitOptions::empty());
    }
}

fn parent_of(process: Pid) -> Option<Pid> {
    let stat = std::fs::read(format!("/proc/{}/stat", process.as_raw_nonzero())).ok()?;
    // The name before these fields may hold any byte.
    let fields = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?);
    Pid::from_raw(fields.split_whitespace().nth(1)?.parse().ok()?)
}
