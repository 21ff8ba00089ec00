//! A seccomp filter that pauses each system call that would change a path, and a decoder for those
//! calls. This is how mlb tells, without namespaces, what a step wrote from what others did.
//!
//! It is no security barrier: arguments are read before the call runs, and could change after that.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};

use self::Argument::{At, Plain};
use super::sys;

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
const ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
/// Calls of the x32 ABI have this bit in their number.
const X32: u32 = 0x4000_0000;
const WRITE_FLAGS: i32 = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;
/// The kernel's limit on the symlinks in one path.
const MAX_SYMLINKS: usize = 40;

/// What a call is about to do. Paths are absolute, and no folder in them is a symlink.
pub(super) enum Change {
    Open { path: PathBuf, flags: i32 },
    Create(PathBuf),
    Modify(PathBuf),
    Remove(PathBuf),
    Rename { from: PathBuf, to: PathBuf },
}

/// Where a path is among a call's arguments.
#[derive(Clone, Copy)]
enum Argument {
    Plain(usize),
    /// A folder's descriptor is at this position, and a path relative to it at the next.
    At(usize),
}

#[derive(Clone, Copy)]
enum Call {
    /// The number is the position of the call's flags.
    Open(Argument, usize),
    Openat2,
    #[cfg(target_arch = "x86_64")]
    Creat,
    Create(Argument),
    Bind,
    Link(Argument, Argument),
    Modify(Argument),
    Remove(Argument),
    Rename(Argument, Argument),
    Renameat2,
}

const CALLS: &[(libc::c_long, Call)] = &[
    (libc::SYS_openat, Call::Open(At(0), 2)),
    (libc::SYS_openat2, Call::Openat2),
    (libc::SYS_mkdirat, Call::Create(At(0))),
    (libc::SYS_mknodat, Call::Create(At(0))),
    (libc::SYS_symlinkat, Call::Create(At(1))),
    (libc::SYS_bind, Call::Bind),
    (libc::SYS_linkat, Call::Link(At(0), At(2))),
    (libc::SYS_truncate, Call::Modify(Plain(0))),
    (libc::SYS_utimensat, Call::Modify(At(0))),
    (libc::SYS_unlinkat, Call::Remove(At(0))),
    (libc::SYS_renameat2, Call::Renameat2),
];
#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: &[(libc::c_long, Call)] = &[
    (libc::SYS_open, Call::Open(Plain(0), 1)),
    (libc::SYS_creat, Call::Creat),
    (libc::SYS_mkdir, Call::Create(Plain(0))),
    (libc::SYS_mknod, Call::Create(Plain(0))),
    (libc::SYS_symlink, Call::Create(Plain(1))),
    (libc::SYS_link, Call::Link(Plain(0), Plain(1))),
    (libc::SYS_utime, Call::Modify(Plain(0))),
    (libc::SYS_utimes, Call::Modify(Plain(0))),
    (libc::SYS_futimesat, Call::Modify(At(0))),
    (libc::SYS_unlink, Call::Remove(Plain(0))),
    (libc::SYS_rmdir, Call::Remove(Plain(0))),
    (libc::SYS_rename, Call::Rename(Plain(0), Plain(1))),
    (libc::SYS_renameat, Call::Rename(At(0), At(2))),
];
/// Call 38 is `renameat`, which the libc crate does not name for aarch64.
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[(libc::c_long, Call)] = &[(38, Call::Rename(At(0), At(2)))];

/// Installs the filter, and returns its listener. From now on this thread and its descendants wait at
/// each filtered call for an answer on that listener.
pub(super) fn install() -> io::Result<OwnedFd> {
    let op = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    // The offsets in `seccomp_data` are 0 for the number, 4 for the architecture, 16 for the arguments.
    let load = |offset: usize| op(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let unless = |test: u32, k: u32, skip: u8| op(BPF_JMP | test, k, 0, skip);
    let answer = |action| op(BPF_RET, action, 0, 0);
    let (notify, allow) = (answer(libc::SECCOMP_RET_USER_NOTIF), answer(libc::SECCOMP_RET_ALLOW));
    let mut program = vec![load(4), op(BPF_JMP | BPF_JEQ, ARCH, 1, 0), notify];
    program.extend([load(0), unless(BPF_JGE, X32, 1), notify]);
    // io_uring would write files unseen, so it is reported as absent. Programs then do without it.
    let absent = answer(libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32);
    program.extend([unless(BPF_JEQ, libc::SYS_io_uring_setup as u32, 1), absent]);
    for (number, call) in CALLS.iter().chain(OLDER_CALLS) {
        let body = match call {
            Call::Open(_, flags) => {
                vec![load(16 + 8 * flags), unless(BPF_JSET, WRITE_FLAGS as u32, 1), notify, allow]
            }
            _ => vec![notify],
        };
        program.push(unless(BPF_JEQ, *number as u32, body.len() as u8));
        program.extend(body);
    }
    program.push(allow);
    rustix::thread::set_no_new_privs(true)?;
    sys::install_filter(&program)
}

/// Decodes what a paused call would change. An error means that this cannot be told.
pub(super) fn changes(held: &libc::seccomp_notif) -> io::Result<Vec<Change>> {
    let (number, args) = (libc::c_long::from(held.data.nr), held.data.args);
    let known = CALLS.iter().chain(OLDER_CALLS).find(|(known, _)| *known == number);
    let Some((_, call)) = known.filter(|_| held.data.arch == ARCH) else {
        return Err(io::Error::other("it is a 32-bit program"));
    };
    let folder = PathBuf::from(format!("/proc/{}", held.pid));
    let (memory, root) = (File::open(folder.join("mem"))?, folder.join("root").read_link()?);
    let caller = Caller { folder, memory, root, args };
    let (name, target) = (|at| caller.path(at, false), |at| caller.path(at, true));
    let open = |at, flags| Some(vec![Change::Open { path: target(at)?, flags }]);
    let modify = |at| Some(vec![Change::Modify(name(at)?), Change::Modify(target(at)?)]);
    let rename = |from, to| Some(Change::Rename { from: name(from)?, to: name(to)? });
    let read = || match *call {
        Call::Open(at, flags) => open(at, args[flags] as i32),
        Call::Openat2 => {
            let flags = i32::from_le_bytes(caller.read(args[2], 4).try_into().ok()?);
            open(At(0), flags).filter(|_| flags & WRITE_FLAGS != 0)
        }
        #[cfg(target_arch = "x86_64")]
        Call::Creat => open(Plain(0), libc::O_CREAT | libc::O_WRONLY),
        Call::Create(at) => Some(vec![Change::Create(name(at)?)]),
        Call::Bind => {
            let address =
                caller.read(args[1], (args[2] as usize).min(size_of::<libc::sockaddr_un>()));
            let path = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())?;
            let path = Some(up_to_nul(path)).filter(|path| !path.as_os_str().is_empty())?;
            Some(vec![Change::Create(caller.resolve(libc::AT_FDCWD, path, false)?)])
        }
        // Linking counts as modifying the file, which may then change under its new name.
        Call::Link(from, to) => {
            Some(modify(from).into_iter().flatten().chain([Change::Create(name(to)?)]).collect())
        }
        Call::Modify(at) => modify(at),
        Call::Remove(at) => Some(vec![Change::Remove(name(at)?)]),
        Call::Rename(from, to) => Some(vec![rename(from, to)?]),
        Call::Renameat2 if args[4] as u32 & libc::RENAME_EXCHANGE != 0 => {
            Some(vec![rename(At(0), At(2))?, rename(At(2), At(0))?])
        }
        // `mv` tries RENAME_NOREPLACE first. That fails if the target exists, and changes nothing.
        Call::Renameat2
            if args[4] as u32 & libc::RENAME_NOREPLACE != 0
                && name(At(2))?.symlink_metadata().is_ok() =>
        {
            None
        }
        Call::Renameat2 => Some(vec![rename(At(0), At(2))?]),
    };
    // With a bad descriptor or a loop of symlinks, the call itself will fail.
    Ok(read().unwrap_or_default())
}

fn up_to_nul(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes.split(|byte| *byte == 0).next().unwrap_or_default()))
}

/// The thread that waits in a call.
struct Caller {
    /// The thread's folder in `/proc`.
    folder: PathBuf,
    memory: File,
    root: PathBuf,
    args: [u64; 6],
}

impl Caller {
    /// Reads the thread's memory. It returns fewer bytes where the mapping ends.
    fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let len = self.memory.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(len);
        bytes
    }

    fn path(&self, argument: Argument, follows: bool) -> Option<PathBuf> {
        let (descriptor, address) = match argument {
            Plain(at) => (libc::AT_FDCWD, self.args[at]),
            At(at) => (self.args[at] as i32, self.args[at + 1]),
        };
        let bytes = self.read(address, libc::PATH_MAX as usize);
        self.resolve(descriptor, up_to_nul(&bytes), follows)
    }

    /// Resolves a path as the kernel will for this thread, with its root, working folder and
    /// `/proc/self`. An empty path is the descriptor's file. `follows` applies to a final symlink.
    fn resolve(&self, descriptor: i32, path: &Path, follows: bool) -> Option<PathBuf> {
        let mut resolved = match descriptor {
            _ if path.is_absolute() => self.root.clone(),
            libc::AT_FDCWD => self.folder.join("cwd").read_link().ok()?,
            _ => self.folder.join(format!("fd/{descriptor}")).read_link().ok()?,
        };
        let backwards = |path: &Path| Vec::from_iter(path.iter().rev().map(OsStr::to_owned));
        let (mut rest, mut symlinks) = (backwards(path), 0);
        while let Some(name) = rest.pop() {
            match name.as_bytes() {
                b".." if resolved != self.root => _ = resolved.pop(),
                b"/" | b"." | b".." => {}
                b"self" | b"thread-self" if resolved == self.root.join("proc") => {
                    resolved.clone_from(&self.folder)
                }
                _ => {
                    resolved.push(name);
                    let is_followed = follows || !rest.is_empty();
                    let Some(Ok(target)) = is_followed.then(|| resolved.read_link()) else {
                        continue;
                    };
                    symlinks += 1;
                    if symlinks > MAX_SYMLINKS {
                        return None;
                    }
                    resolved.pop();
                    if target.is_absolute() {
                        // The targets of links in /proc are relative to this process's root.
                        let is_magic = resolved.starts_with("/proc");
                        resolved = if is_magic { "/".into() } else { self.root.clone() };
                    }
                    rest.extend(backwards(&target));
                }
            }
        }
        Some(resolved)
    }
}
