//! Writing for people. A closed pipe must not end a build.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use super::sanitize::harmless;
use super::style::{IS_ACTIVE, Ink, STDERR};
use crate::args::Verbosity;

static VERBOSITY: OnceLock<Verbosity> = OnceLock::new();
/// The lines that stand below all messages, and are drawn again after each.
static LIVE: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(crate) fn set_verbosity(verbosity: Verbosity) {
    VERBOSITY.get_or_init(|| verbosity);
}

pub(crate) fn verbosity() -> Verbosity {
    VERBOSITY.get().copied().unwrap_or_default()
}

/// Warnings and errors go to stderr.
pub(crate) fn say(line: impl Display) {
    // Messages quote what steps have printed and named.
    let line = if *IS_ACTIVE { harmless(&line.to_string()) } else { line.to_string() };
    write_above_live(&format!("{line}\n"), None);
}

/// So does progress, except under `-q`.
pub(crate) fn note(line: impl Display) {
    if verbosity() != Verbosity::Quiet {
        say(line);
    }
}

pub(crate) fn warn(warning: impl Display) {
    let warning = crate::secrets::redact(&warning.to_string());
    say(format_args!("{} {warning}", STDERR.paint(Ink::Warning, "warning:")));
}

/// Whether the keys that are typed at a terminal go to this job.
pub(crate) fn is_in_front(terminal: impl AsFd) -> bool {
    rustix::termios::tcgetpgrp(terminal).is_ok_and(|group| group == rustix::process::getpgrp())
}

/// After a pause, other text may stand below the live lines, so they are not erased.
pub(crate) fn abandon_live() {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner).clear();
}

pub(crate) fn draw(live: Vec<String>) {
    write_above_live("", Some(live));
}

fn write_above_live(message: &str, new: Option<Vec<String>>) {
    let mut live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
    let erase =
        if live.is_empty() { String::new() } else { format!("\r\x1b[{}A\x1b[J", live.len()) };
    new.into_iter().for_each(|new| *live = new);
    // With wrapping off, each takes one row, however wide its characters are.
    let rows = if live.is_empty() {
        String::new()
    } else {
        format!("\x1b[?7l{}\x1b[?7h\n", live.join("\n"))
    };
    let _ = io::stderr().write_all(format!("{erase}{message}{rows}").as_bytes());
}

/// Stdout is for data.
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

/// Why stdout did not take all that was printed, unless its reader had left.
pub(crate) fn lost_data() -> Option<&'static io::Error> {
    LOST_DATA.get()
}
