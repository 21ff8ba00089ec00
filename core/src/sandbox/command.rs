//! Runs the step's command from the helper process. The helper forks a child, which enters the
//! sandbox, starts the command, and stops it when mlb closes the helper's stdin.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Pid, Signal, WaitOptions, kill_process, kill_process_group,
};

use super::programs::why_not_started;
use super::protocol::{self, AWAITING_STREAMS, STARTED, STOPPED, tell};
use super::{Confinement, InteractiveMode, Request, sys};

/// The time between SIGTERM and SIGKILL for a step with caches. `make` needs it to remove a
/// half-written file, which would later look up to date.
const GRACE: Duration = Duration::from_secs(3);
const SETUP_FAILED: i32 = 125;

/// The helper sets a fixed umask. The command of `mlb run` gets this one back.
pub(super) static CALLERS_UMASK: OnceLock<Mode> = OnceLock::new();

pub(super) fn exit_with(status: io::Result<i32>) -> ! {
    process::exit(status.unwrap_or_else(|error| {
        let kind = super::protocol::HINTED_KINDS
            .contains(&error.kind())
            .then(|| format!("{}\n", error.kind()));
        let _ = writeln!(io::stderr(), "{}{error}", kind.unwrap_or_default());
        SETUP_FAILED
    }))
}

/// Runs the command under a child process that first calls `enter`, and returns its status.
pub(super) fn run(request: &Request, enter: impl FnOnce() -> io::Result<()>) -> io::Result<i32> {
    start(request, enter).and_then(wait_for)
}

fn start(request: &Request, enter: impl FnOnce() -> io::Result<()>) -> io::Result<Pid> {
    match sys::fork()? {
        Some(child) => Ok(child),
        None => exit_with(enter().and_then(|()| supervise(request))),
    }
}

fn supervise(request: &Request) -> io::Result<i32> {
    // Without a controlling terminal, a step can neither prompt nor type into the caller's shell.
    if !request.joins_caller {
        rustix::process::setsid()?;
    }
    // The watcher has to read the call that starts the command, from a copy of this process.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    // Without a PID namespace, dying with the helper would leave the command running.
    if request.confinement == Confinement::Namespaces {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    let Some((program, arguments)) = request.command.split_first() else { return Ok(0) };
    if !request.workdir.is_dir() {
        let workdir = request.workdir.display();
        return Err(io::Error::other(format!("its workdir {workdir} is not a folder")));
    }
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let mut command = Command::new(program);
    command.args(arguments).envs(&request.env).current_dir(&request.workdir);
    let mut users_stderr = None;
    if let Some(interactive) = request.interactive {
        tell(AWAITING_STREAMS)?;
        let [stdin, stdout, stderr] = protocol::receive_files(io::stdin())?;
        users_stderr = Some(std::fs::File::from(stderr.try_clone()?));
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        if !request.joins_caller {
            sys::lead_session(&mut command);
        }
        if let (InteractiveMode::OnHost | InteractiveMode::InImage, Some(umask)) =
            (interactive, CALLERS_UMASK.get())
        {
            rustix::process::umask(*umask);
        }
    } else {
        let stderr = io::stdout().as_fd().try_clone_to_owned()?;
        command.process_group(0).stdin(Stdio::null()).stderr(stderr);
    }
    tell(STARTED)?;
    let command = match command.spawn() {
        Ok(command) => command,
        Err(error) => {
            let message = format!("cannot start {program}: {}", why_not_started(&command, &error));
            let Some(mut users_stderr) = users_stderr else {
                return Err(io::Error::other(message));
            };
            writeln!(users_stderr, "error: {message}")?;
            // These are the statuses that a shell gives.
            return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    if request.confinement == Confinement::Namespaces {
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    let kill = if request.joins_caller { kill_process } else { kill_process_group };
    static IS_STOPPING: AtomicBool = AtomicBool::new(false);
    let (command, has_caches) = (Pid::from_child(&command), request.has_caches());
    std::thread::spawn(move || {
        let signals = io::stdin().lock().bytes().map_while(Result::ok);
        for signal in signals.filter_map(|number| Signal::from_named_raw(number.into())) {
            let _ = kill(command, signal);
        }
        if has_caches {
            IS_STOPPING.store(true, Ordering::SeqCst);
            let _ = kill(command, Signal::TERM);
            std::thread::sleep(GRACE);
        }
        IS_STOPPING.store(true, Ordering::SeqCst);
        let _ = kill(command, Signal::KILL);
        process::exit(STOPPED);
    });
    let status = wait_for(command);
    if request.interactive.is_none() && status.as_ref().is_ok_and(|status| *status != 0) {
        super::network_use::note_any_attempt();
    }
    if !IS_STOPPING.load(Ordering::SeqCst) {
        return status;
    }
    while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    Ok(STOPPED)
}

/// Returns the child's status, and meanwhile reaps the orphans that the kernel hands over.
fn wait_for(child: Pid) -> io::Result<i32> {
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == child => {
                let signal = status.terminating_signal().unwrap_or(0);
                return Ok(status.exit_status().unwrap_or(128 + signal));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Like `run`, without a PID namespace: the helper adopts what the command leaves running, and kills it.
pub(super) fn run_to_the_last_process(
    request: &Request,
    enter: impl FnOnce() -> io::Result<()>,
) -> io::Result<i32> {
    start_as_reaper(request, enter).and_then(await_last_process)
}

/// Starts the command so that its orphans become the helper's children.
pub(super) fn start_as_reaper(
    request: &Request,
    enter: impl FnOnce() -> io::Result<()>,
) -> io::Result<Pid> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    start(request, enter)
}

pub(super) fn await_last_process(child: Pid) -> io::Result<i32> {
    let (own, status) = (rustix::process::getpid(), wait_for(child));
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Err(Errno::CHILD) => return status,
            Ok(Some(_)) => continue,
            _ => {}
        }
        let processes = fs_err::read_dir("/proc")?.flatten();
        let ids =
            processes.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
        let children = ids.filter(|id| parent_of(*id) == Some(own));
        // A process that has become another user cannot be killed.
        let killed = children.filter(|child| kill_process(*child, Signal::KILL).is_ok());
        if killed.count() == 0 {
            return status;
        }
        let _ = rustix::process::wait(WaitOptions::empty());
    }
}

fn parent_of(process: Pid) -> Option<Pid> {
    let stat = std::fs::read(format!("/proc/{}/stat", process.as_raw_nonzero())).ok()?;
    // The process's name, in parentheses before these fields, may hold any byte.
    let fields = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?);
    Pid::from_raw(fields.split_whitespace().nth(1)?.parse().ok()?)
}
