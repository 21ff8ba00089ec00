//! Connects the command of `mlb run` or `mlb shell` to the user's streams. A shell in a PID
//! namespace gets a pseudo-terminal, which it needs for job control; other commands get the real
//! streams.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;

use mlb_core::{Signal, UserStreams};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::{SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH};

use super::signals::Interruption;
use super::terminal;

/// Keeps the user's terminal in raw mode until it is dropped, so that every key is passed on.
struct RawMode(Termios);

impl RawMode {
    fn begin(usual: Termios) -> io::Result<Self> {
        let mut raw = usual.clone();
        raw.make_raw();
        // Without output processing, a newline in mlb's own messages would not return the cursor.
        raw.output_modes = usual.output_modes;
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

fn copy_size(to: impl AsFd) {
    let _ = termios::tcgetwinsize(io::stdin()).and_then(|size| termios::tcsetwinsize(to, size));
}

/// Runs `work` with the streams for the command, and with a channel of the signals that mlb gets.
pub(crate) fn with_user_streams<T>(
    interruption: &Interruption,
    wants_terminal: bool,
    work: impl FnOnce(&UserStreams) -> T,
) -> io::Result<T> {
    let own = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()]
        .map(|stream| stream.try_clone_to_owned());
    let [stdin, stdout, stderr] = own;
    let mut streams = [stdin?, stdout?, stderr?];
    let is_interactive =
        wants_terminal && terminal::is_in_foreground(io::stdin()) && io::stdout().is_terminal();
    let controller = is_interactive.then(|| new_terminal(&mut streams)).transpose()?;

    let (sender, signals) = mpsc::channel();
    let resized = controller.as_ref().map(File::try_clone).transpose()?;
    let pass_on = move |number| {
        let is_typed = [SIGINT, SIGQUIT].contains(&number)
            && File::open("/dev/tty").is_ok_and(terminal::is_in_foreground);
        match number {
            SIGWINCH => resized.iter().for_each(copy_size),
            _ => _ = sender.send(Signal { number, is_for_job: is_typed && !is_interactive }),
        }
    };
    interruption.pass_on(&[SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH], pass_on)?;
    let user_streams = UserStreams { streams, has_terminal: is_interactive, signals };
    let Some(controller) = controller else { return Ok(work(&user_streams)) };
    let _raw = RawMode::begin(termios::tcgetattr(io::stdin())?)?;
    let mut keys = controller.try_clone()?;
    // This thread may wait for a key forever, so it is not joined.
    std::thread::spawn(move || io::copy(&mut io::stdin().lock().take(u64::MAX), &mut keys));
    let (ended, is_working) = io::pipe()?;
    std::thread::scope(|threads| {
        threads.spawn(|| relay(&controller, &ended));
        let _is_working = is_working;
        Ok(work(&user_streams))
    })
}

/// Opens a pseudo-terminal in place of each stream that is a terminal, and gives its master end.
fn new_terminal(streams: &mut [OwnedFd; 3]) -> io::Result<File> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = pty::openpt(flags)?;
    pty::unlockpt(&controller)?;
    let terminal = pty::ioctl_tiocgptpeer(&controller, flags)?;
    termios::tcsetattr(&terminal, OptionalActions::Now, &termios::tcgetattr(io::stdin())?)?;
    copy_size(&terminal);
    for stream in streams.iter_mut().filter(|stream| stream.is_terminal()) {
        *stream = terminal.try_clone()?;
    }
    Ok(controller.into())
}

/// Copies the pseudo-terminal's output to stdout, until `ended` is closed and nothing is left.
fn relay(mut controller: &File, ended: &io::PipeReader) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    loop {
        let mut waited =
            [PollFd::new(&controller, PollFlags::IN), PollFd::new(ended, PollFlags::IN)];
        match poll(&mut waited, None) {
            Err(Errno::INTR) => continue,
            ready => ready?,
        };
        if !waited[0].revents().contains(PollFlags::IN) {
            return Ok(());
        }
        let len = controller.read(&mut buffer)?;
        // If the user's terminal is gone, keep reading, or the command would block on its writes.
        let _ = io::stdout().write_all(&buffer[..len]).and_then(|()| io::stdout().flush());
    }
}
