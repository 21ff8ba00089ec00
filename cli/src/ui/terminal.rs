//! Messages on stderr and data on stdout. Unlike `println!`, nothing here panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::sanitize::defuse_ci_commands;
use super::style::{IN_CI, STDERR, Tone};
use crate::args::Verbosity;

static VERBOSITY: OnceLock<Verbosity> = OnceLock::new();
/// The lines of the live view. They are erased before each message, and drawn again below it.
static LIVE: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(crate) fn set_verbosity(verbosity: Verbosity) {
    VERBOSITY.get_or_init(|| verbosity);
}

pub(crate) fn verbosity() -> Verbosity {
    VERBOSITY.get().copied().unwrap_or_default()
}

/// Writes a line to stderr, even under `-q`.
pub(crate) fn say(line: impl Display) {
    // A message may quote a step's output or file names, which could be commands to a CI runner.
    let line = if *IN_CI { defuse_ci_commands(&line.to_string()) } else { line.to_string() };
    write_above_live(&format!("{line}\n"), None);
}

/// Writes a line to stderr, except under `-q`.
pub(crate) fn note(line: impl Display) {
    if verbosity() != Verbosity::Quiet {
        say(line);
    }
}

pub(crate) fn warn(warning: impl Display) {
    let warning = crate::secrets::redact(&warning.to_string());
    say(format_args!("{} {warning}", STDERR.paint(Tone::Warning, "warning:")));
}

/// Whether this process is in the terminal's foreground job.
pub(crate) fn is_in_foreground(terminal: impl AsFd) -> bool {
    rustix::termios::tcgetpgrp(terminal).is_ok_and(|group| group == rustix::process::getpgrp())
}

/// Forgets the live view without erasing it: after Ctrl-Z, the shell's text may stand below it.
pub(crate) fn abandon_live() {
    LIVE.lock().clear();
}

pub(crate) fn draw(live: Vec<String>) {
    write_above_live("", Some(live));
}

fn write_above_live(message: &str, new: Option<Vec<String>>) {
    let mut live = LIVE.lock();
    let erase =
        if live.is_empty() { String::new() } else { format!("\r\x1b[{}A\x1b[J", live.len()) };
    new.into_iter().for_each(|new| *live = new);
    // Line wrapping is turned off, so that each line takes one row and the rows can be counted.
    let rows = if live.is_empty() {
        String::new()
    } else {
        format!("\x1b[?7l{}\x1b[?7h\n", live.join("\n"))
    };
    let _ = io::stderr().write_all(format!("{erase}{message}{rows}").as_bytes());
}

/// Writes a line to stdout, which is only for data that scripts may read.
pub(crate) fn print(line: impl Display) {
    write_data(format!("{line}\n").as_bytes());
}

pub(crate) fn print_path(path: &Path) {
    write_data(&[path.as_os_str().as_bytes(), b"\n"].concat());
}

static LOST_DATA: OnceLock<io::Error> = OnceLock::new();

fn write_data(bytes: &[u8]) {
    if let Some(error) = io::stdout()
        .write_all(bytes)
        .err()
        .filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
    {
        LOST_DATA.get_or_init(|| error);
    }
}

/// The first error in writing to stdout. A closed pipe, as after `| head`, does not count.
pub(crate) fn lost_data() -> Option<&'static io::Error> {
    LOST_DATA.get()
}
