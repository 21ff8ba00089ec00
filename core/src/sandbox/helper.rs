//! The helper process, and its child that is the first process of the step's PID namespace.

use std::io::{self, BufRead, Read};
use std::os::fd::AsFd;
use std::process::{self, Command, Stdio};

use fs_err as fs;
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions, getegid, geteuid};
use rustix::thread::UnshareFlags;

use super::{Request, layout, mounts, sys};

const SETUP_FAILED: i32 = 125;
const STOPPED: i32 = 137;

/// Exits with the command's status. Anything on stderr says why the command could not run.
pub fn sandbox_main() -> ! {
    process::exit(helper().unwrap_or_else(|error| {
        eprintln!("{error}");
        SETUP_FAILED
    }))
}

fn helper() -> io::Result<i32> {
    sys::close_inherited_files();
    let mut message = String::new();
    io::stdin().lock().read_line(&mut message)?;
    let request: Request = serde_json::from_str(&message)?;

    let mut namespaces =
        UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    namespaces.set(UnshareFlags::NEWNET, !request.network);
    // Root mounts with its own rights, since in a user namespace it could not enter other users' folders.
    if sys::unshare(namespaces).is_err() {
        become_user(0, namespaces)?;
    }
    match sys::fork()? {
        Some(first) => wait_for(first),
        None => first_process(&request),
    }
}

/// Enters a new user namespace in which the current user has the given id.
fn become_user(id: u32, with: UnshareFlags) -> io::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let entered = sys::unshare(UnshareFlags::NEWUSER | with).and_then(|()| {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{id} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{id} {gid} 1"))
    });
    entered.map_err(|error| {
        io::Error::other(format!(
            "this system denies user namespaces ({error}). On Ubuntu, set the sysctl \
             kernel.apparmor_restrict_unprivileged_userns to 0; in a container, run it with --privileged"
        ))
    })
}

fn first_process(request: &Request) -> io::Result<i32> {
    // Without a controlling terminal, a step can neither prompt nor type into the caller's shell.
    rustix::process::setsid()?;
    rustix::process::umask(0o022.into());
    mounts::enter_root(request)?;
    rustix::system::sethostname(layout::HOST_NAME.as_bytes())?;
    if !request.network {
        sys::raise_loopback()?;
    }
    // This namespace does not own the mounts, so nothing in it can undo them.
    become_user(layout::USER_ID, UnshareFlags::empty())?;
    rustix::thread::set_no_new_privs(true)?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;

    if !request.workdir.is_dir() {
        return Err(io::Error::other(format!(
            "its workdir {} is not a folder",
            request.workdir.display()
        )));
    }
    let (program, arguments) = request.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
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

/// Also reaps the orphans that the kernel hands to a namespace's first process.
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
