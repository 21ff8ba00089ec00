//! Builds a step's root. The new root is entered first, with the host's under [`HOST`], so that a
//! symlink on the way to a target resolves as it will for the step.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use fs_err::os::unix::fs::symlink;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use super::sys::{self, Depth};
use super::{Mount, Request, Source};

const HOST: &str = "/.host";
/// Where files are written before they are mounted over others.
const FILES: &str = "/.files";
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const SAFE: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

fn on_host(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    Path::new(HOST).join(path.strip_prefix("/").unwrap_or(path))
}

fn context(what: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| {
        io::Error::new(error.kind(), format!("cannot set up {what} in the sandbox: {error}"))
    }
}

pub(super) fn enter_root(request: &Request) -> io::Result<()> {
    pivot(&request.staging).map_err(context("a root"))?;
    kernel_folders(request.network).map_err(context("/proc, /sys and /dev"))?;
    fs::create_dir(FILES)?;

    let mut mounts: Vec<_> = request.mounts.iter().enumerate().collect();
    mounts.sort_by_key(|(_, mount)| mount.target.components().count());
    for (number, mount) in mounts {
        apply(mount, number).map_err(context(mount.target.display()))?;
    }
    mount::unmount(HOST, UnmountFlags::DETACH)?;
    fs::remove_dir(HOST)?;
    fs::remove_dir_all(FILES)?;
    sys::make_read_only(Path::new("/"), Depth::OneMount)
}

fn pivot(staging: &Path) -> io::Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    tmpfs(staging, c"mode=755")?;
    let old_root = staging.join(&HOST[1..]);
    fs::create_dir(&old_root)?;
    rustix::process::pivot_root(staging, &old_root)?;
    Ok(rustix::process::chdir("/")?)
}

fn tmpfs(target: &Path, options: &std::ffi::CStr) -> io::Result<()> {
    Ok(mount::mount("tmpfs", target, "tmpfs", SAFE, options)?)
}

fn bind_read_only(source: &Path, target: &Path) -> io::Result<()> {
    make_mount_point(target, fs::metadata(source)?.is_dir())?;
    mount::mount_bind_recursive(source, target)?;
    sys::make_read_only(target, Depth::Recursive)
}

fn kernel_folders(network: bool) -> io::Result<()> {
    for folder in ["/proc", "/sys", "/dev/pts", "/dev/shm"] {
        fs::create_dir_all(folder)?;
    }
    mount::mount("proc", "/proc", "proc", SAFE | MountFlags::NOEXEC, None)?;
    // The kernel lets the host's root write to these, even from inside a user namespace.
    for path in ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"].map(Path::new) {
        if path.exists() {
            bind_read_only(path, path)?;
        }
    }
    // A new sysfs lists only the step's own network devices, but needs a network namespace.
    if network || mount::mount("sysfs", "/sys", "sysfs", SAFE | MountFlags::RDONLY, None).is_err() {
        bind_read_only(&on_host("/sys"), Path::new("/sys"))?;
    }
    for device in DEVICES.map(|name| Path::new("/dev").join(name)) {
        if on_host(&device).exists() {
            bind_read_only(&on_host(&device), &device)?;
        }
    }
    tmpfs(Path::new("/dev/shm"), c"mode=1777")?;
    mount::mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"newinstance,ptmxmode=666")?;
    symlink("pts/ptmx", "/dev/ptmx")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn apply(Mount { target, source }: &Mount, number: usize) -> io::Result<()> {
    match source {
        Source::Host(path) => bind_read_only(&on_host(path), target),
        Source::Writable(folder) => {
            make_mount_point(target, true)?;
            Ok(mount::mount_bind(on_host(folder), target)?)
        }
        Source::Overlay { lower, upper, work } => {
            make_mount_point(target, true)?;
            overlay([lower, upper, work].map(on_host), target)
        }
        Source::Empty => {
            make_mount_point(target, true)?;
            tmpfs(target, c"mode=755")
        }
        Source::File { content, executable } => {
            let file = Path::new(FILES).join(number.to_string());
            fs::write(&file, content)?;
            fs::set_permissions(
                &file,
                PermissionsExt::from_mode(if *executable { 0o555 } else { 0o400 }),
            )?;
            bind_read_only(&file, target)
        }
        Source::Symlink(_) if target.is_symlink() => Ok(()),
        Source::Symlink(to) => create(target, || symlink(to, target)),
    }
}

fn overlay(layers: [PathBuf; 3], target: &Path) -> io::Result<()> {
    // By descriptor, so that no character in the store's path can be read as an option.
    let [lower, upper, work] = layers.map(fs::File::open);
    let layers = [lower?, upper?, work?];
    let [lower, upper, work] =
        layers.each_ref().map(|folder| format!("/proc/self/fd/{}", folder.as_raw_fd()));
    // `volatile` spares a sync of the whole filesystem: the store syncs what it keeps.
    let options = std::ffi::CString::new(format!(
        "lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile"
    ))?;
    mount::mount("overlay", target, "overlay", SAFE, options.as_c_str()).map_err(|errno| {
        io::Error::other(format!(
            "overlayfs refused ({errno}). It needs Linux 5.12, and a store on a local filesystem such as \
             ext4, xfs or btrfs (not NFS or another overlay); choose one with --store"
        ))
    })
}

fn make_mount_point(target: &Path, is_folder: bool) -> io::Result<()> {
    match (target.exists(), is_folder) {
        (true, _) => Ok(()),
        (false, true) => create(target, || fs::create_dir(target)),
        (false, false) => create(target, || fs::File::create(target).map(drop)),
    }
}

/// Makes a new entry and the folders above it, even inside one of the host's read-only folders.
fn create(target: &Path, make: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let parent = target.parent().unwrap_or(target);
    let attempt = || fs::create_dir_all(parent).and_then(|()| make());
    match (attempt(), parent.ancestors().find(|folder| folder.exists())) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::ReadOnlyFilesystem => {
            reopen(folder)?;
            attempt()
        }
        (result, _) => result,
    }
}

/// Covers a read-only folder with a writable one that has the same entries.
fn reopen(folder: &Path) -> io::Result<()> {
    // The working directory keeps the covered folder within reach.
    rustix::process::chdir(folder)?;
    tmpfs(folder, c"mode=755")?;
    for entry in fs::read_dir(".")? {
        let name = entry?.file_name();
        match fs::read_link(&name) {
            Ok(to) => symlink(to, folder.join(&name))?,
            Err(_) => bind_read_only(Path::new(&name), &folder.join(&name))?,
        }
    }
    Ok(rustix::process::chdir("/")?)
}
