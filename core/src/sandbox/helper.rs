//! The helper process, and its child, which starts the command.

use std::io::{self, BufRead, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions};

use super::{
    AWAITING_STREAMS, Confinement, InteractiveMode, LISTENING, Request, STARTED, namespaces,
    passing, sys, unconfined,
};

/// `make` takes this to remove a half-written file, which would look up to date in its cache.
const GRACE: Duration = Duration::from_secs(3);
const SETUP_FAILED: i32 = 125;
pub(super) const STOPPED: i32 = 137;

static CALLERS_UMASK: OnceLock<Mode> = OnceLock::new();

/// Exits with the command's status. Anything on stderr but a warning says why the step failed.
pub fn sandbox_main() -> ! {
    exit_with(read_line().and_then(|message| {
        let request: Request = serde_json::from_str(&message)?;
        if request.interactive != Some(InteractiveMode::OnHost) {
            sys::close_inherited_files();
        }
        if request.joins_caller {
            sys::outlast_signals();
        }
        CALLERS_UMASK.get_or_init(|| rustix::process::umask(0o022.into()));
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

/// A listener stays in the network namespace where it was made, whoever holds it.
pub(super) fn hand_over(listener: &TcpListener) -> io::Result<()> {
    passing::send(io::stdin(), &[listener.as_fd()])?;
    tell(LISTENING)
}

/// Runs the command under a child process that has first done `enter`.
pub(super) fn run_command(
    request: &Request,
    enter: impl FnOnce() -> io::Result<()>,
) -> io::Result<i32> {
    start_command(request, enter).and_then(wait_for)
}

pub(super) fn start_command(
    request: &Request,
    enter: impl FnOnce() -> io::Result<()>,
) -> io::Result<Pid> {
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
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Unconfined, its death would end nothing else, so it waits for the lifeline.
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
    let mut complaints = None;
    if let Some(interactive) = request.interactive {
        tell(AWAITING_STREAMS)?;
        let [stdin, stdout, stderr] = passing::receive(io::stdin())?;
        complaints = Some(std::fs::File::from(stderr.try_clone()?));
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
    let command = match (command.spawn(), complaints) {
        (Ok(command), _) => command,
        (Err(error), None) => {
            return Err(io::Error::other(format!("cannot start {program}: {error}")));
        }
        (Err(error), Some(mut complaints)) => {
            writeln!(complaints, "error: cannot start {program}: {error}")?;
            // As from a shell.
            return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    let kill = if request.joins_caller {
        rustix::process::kill_process
    } else {
        rustix::process::kill_process_group
    };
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
    if !IS_STOPPING.load(Ordering::SeqCst) {
        return status;
    }
    while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    Ok(STOPPED)
}

/// Also reaps the orphans that the kernel hands to this process.
pub(super) fn wait_for(child: Pid) -> io::Result<i32> {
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
