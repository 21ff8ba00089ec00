//! The helper process, and its child, which starts the command.

use std::io::{self, BufRead, Read, Write};
use std::os::fd::AsFd;
use std::process::{self, Command, Stdio};

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions};

use super::{Confinement, Request, STARTED, namespaces, sys, unconfined};

const SETUP_FAILED: i32 = 125;
pub(super) const STOPPED: i32 = 137;

/// Exits with the command's status. Anything on stderr says why the command could not run.
pub fn sandbox_main() -> ! {
    sys::close_inherited_files();
    rustix::process::umask(0o022.into());
    exit_with(read_line().and_then(|message| {
        let request: Request = serde_json::from_str(&message)?;
        match request.confinement {
            Confinement::Namespaces => namespaces::run(&request),
            Confinement::None => unconfined::run(&request),
        }
    }))
}

fn exit_with(status: io::Result<i32>) -> ! {
    process::exit(status.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "{error}");
        SETUP_FAILED
    }))
}

pub(super) fn read_line() -> io::Result<String> {
    let mut line = String::new();
    io::stdin().lock().read_line(&mut line).map(|_| line)
}

pub(super) fn tell(signal: u8) -> io::Result<()> {
    io::stdout().write_all(&[signal]).and_then(|()| io::stdout().flush())
}

/// Runs the command under a child process that has first done `enter`.
pub(super) fn run_command(
    request: &Request,
    enter: impl FnOnce() -> io::Result<()>,
) -> io::Result<i32> {
    match sys::fork()? {
        Some(child) => wait_for(child),
        None => exit_with(enter().and_then(|()| supervise(request))),
    }
}

fn supervise(request: &Request) -> io::Result<i32> {
    // Without a controlling terminal, a step can neither prompt nor type into the caller's shell.
    rustix::process::setsid()?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let Some((program, arguments)) = request.command.split_first() else { return Ok(0) };
    if !request.workdir.is_dir() {
        let workdir = request.workdir.display();
        return Err(io::Error::other(format!("its workdir {workdir} is not a folder")));
    }
    tell(STARTED)?;
    let command = Command::new(program)
        .args(arguments)
        .envs(&request.env)
        .current_dir(&request.workdir)
        .stdin(Stdio::null())
        .stderr(io::stdout().as_fd().try_clone_to_owned()?)
        .spawn()
        .map_err(|error| io::Error::other(format!("cannot start {program}: {error}")))?;
    std::thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        process::exit(STOPPED);
    });
    wait_for(Pid::from_child(&command))
}

/// Also reaps the orphans that the kernel hands to this process.
fn wait_for(child: Pid) -> io::Result<i32> {
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == child => {
                return Ok(status
                    .exit_status()
                    .unwrap_or(128 + status.terminating_signal().unwrap_or(0)));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}
