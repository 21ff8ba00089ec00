//! The fixed paths and names that every step sees. A step's inputs and output each appear at a path,
//! their "place". Changing a name here changes outputs, and so needs new rules for keys.

use std::path::{Path, PathBuf};

pub(crate) const SYSTEM_FOLDERS: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc"];
pub(crate) const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub(crate) const LOADER_CACHE: &str = "/etc/ld.so.cache";
pub(crate) const PLACES: &str = "/mlb";
/// The place of a tree that is an image.
pub(crate) const ROOT: &str = "/";
pub(crate) const TOOLS: &str = "/mlb/.tools";
pub(crate) const SCRIPT: &str = "/mlb/.run";
/// The places of a package's build: of its wheel, its sources, and the Python that builds it.
pub(crate) const PACKAGE_OUTPUT: &str = "/mlb/.wheel";
pub(crate) const PACKAGE_SOURCE: &str = "/mlb/.source";
pub(crate) const BUILD_ENVIRONMENT: &str = "/mlb/.env";
/// The folder through which mlb and a script of its own hand over files.
pub(crate) const EXCHANGE: &str = "/mlb/.exchange";
pub(crate) const SECRETS: &str = "/run/secrets";
pub(crate) const EMPTY_WORKDIR: &str = "/build";
pub(crate) const HOME: &str = "/home/mlb";
pub(crate) const TMP: &str = "/tmp";
/// The folder for what mlb adds to an image. It lies in the step's own `/dev`, and so in no output.
pub(crate) const IN_IMAGE: &str = "/dev/.mlb";
/// Without namespaces, these hold the lock file of each place and each step's own folders.
pub(super) const LOCKS: &str = "/mlb/.locks";
pub(crate) const PRIVATE: &str = "/mlb/.steps";
pub(super) const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
pub(super) const DESCRIPTOR_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];
/// The port of a step's compile cache: below the ephemeral range, and not well known.
pub(crate) const CACHE_PORT: u16 = 29_417;
/// The kernel's limit on the symlinks in one path.
pub(super) const MAX_SYMLINKS: usize = 40;
pub(crate) const HOST_NAME: &str = "mlb";
pub(crate) const USER: &str = "mlb";
/// Steps never run as root: `tar` would try to set owners, and some build tools refuse root.
pub(crate) const USER_ID: u32 = 1000;

pub(crate) const HOW_TO_ALLOW_NAMESPACES: &str = "allow user namespaces: on Ubuntu, set the sysctl \
    kernel.apparmor_restrict_unprivileged_userns to 0; in a container, run it with --privileged";

/// Where an absolute path lies when `root` stands for `/`.
pub(super) fn under(root: impl AsRef<Path>, path: &Path) -> PathBuf {
    root.as_ref().join(path.strip_prefix("/").unwrap_or(path))
}

pub(crate) fn is_default_place(place: &str) -> bool {
    place.starts_with(&default_place(""))
}

pub(crate) fn default_place(name: &str) -> String {
    format!("{PLACES}/{name}")
}

pub(crate) fn cache_folder(name: &str) -> String {
    format!("{PLACES}/.cache/{name}")
}

pub(crate) fn is_system(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
}

/// Whether a path is `/dev`, or lies in `/proc` or `/sys`.
pub(crate) fn is_kernel_path(path: &str) -> bool {
    path == "/dev" || ["/proc", "/sys"].iter().any(|kernel| Path::new(path).starts_with(kernel))
}

/// It lies in `/dev`, but holds ordinary files.
pub(crate) const SHARED_MEMORY: &str = "/dev/shm";
pub(crate) const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];

pub(crate) fn is_of_kernel(path: &Path) -> bool {
    KERNEL_FOLDERS.iter().any(|folder| path.starts_with(folder)) && !path.starts_with(SHARED_MEMORY)
}

/// Whether a mount at `path` would hide something that the sandbox provides.
pub(crate) fn would_be_covered_by(path: &Path) -> bool {
    let own = [TOOLS, SECRETS, EMPTY_WORKDIR, HOME, TMP, "/var/tmp", SHARED_MEMORY, "/proc"];
    own.iter().any(|own| Path::new(own).starts_with(path)) || path.starts_with("/proc")
}

/// Whether the sandbox needs `path` for itself, so that no tree may be placed there.
pub(crate) fn is_reserved(path: &str) -> bool {
    let is_needed = |needed: &str| Path::new(needed).starts_with(path);
    let is_kernel = ["/dev", "/sys"].iter().any(|kernel| Path::new(path).starts_with(kernel));
    would_be_covered_by(Path::new(path))
        || SYSTEM_FOLDERS.into_iter().chain(["/usr/bin", "/usr/lib"]).any(is_needed)
        || is_kernel
        || path.starts_with("/mlb/.")
        || path.starts_with("/.")
}
