//! Finding and running the host's own programs, outside any sandbox.

use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use mlb_store::cloud::Variables;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// Every program of that name on the `PATH` of `env`, in order.
pub(crate) fn on_path(env: &Variables, name: &str) -> impl Iterator<Item = PathBuf> {
    let folders = env.get("PATH").unwrap_or_default().split(':');
    folders
        .filter_map(move |folder| std::path::absolute(Path::new(folder).join(name)).ok())
        .filter(|path| is_program(path))
}

pub(crate) fn is_program(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

/// Runs a program that should answer at once. Returns whether it succeeded, and the start of its
/// stdout, mixed with its stderr if `with_stderr` is set.
pub(crate) fn ask(command: &mut Command, with_stderr: bool) -> io::Result<(bool, String)> {
    ask_for_up_to(4 << 20, command, with_stderr)
}

/// Like [`ask`], with a limit of the caller's on the answer's length.
pub(crate) fn ask_for_up_to(
    max_bytes: u64,
    command: &mut Command,
    with_stderr: bool,
) -> io::Result<(bool, String)> {
    const TIMEOUT: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };
    // Output goes to a file, since a daemon that the program starts would keep a pipe open.
    let mut answer = tempfile::tempfile()?;
    let stderr = if with_stderr { answer.try_clone()?.into() } else { Stdio::null() };
    let mut child =
        command.stdin(Stdio::null()).stdout(answer.try_clone()?).stderr(stderr).spawn()?;
    if let Ok(handle) = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
        && poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&TIMEOUT)) == Ok(0)
    {
        child.kill()?;
        child.wait()?;
        return Err(io::Error::other("it gave no answer within a minute"));
    }
    let succeeded = child.wait()?.success();
    let mut bytes = Vec::new();
    answer.rewind()?;
    answer.take(max_bytes).read_to_end(&mut bytes)?;
    Ok((succeeded, String::from_utf8_lossy(&bytes).trim().to_owned()))
}
