//! Writing for people. A closed pipe must not end a build.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use crate::ci;

/// Progress and messages go to stderr.
pub(crate) fn say(line: impl Display) {
    // Messages quote what steps have printed and named.
    let line = if *ci::IS_ACTIVE { ci::harmless(&line.to_string()) } else { line.to_string() };
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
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

pub(crate) fn bytes(count: u64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.iter().find(|(size, _)| count as f64 >= *size) {
        Some((size, unit)) => format!("{:.1} {unit}", count as f64 / size),
        None => format!("{count} B"),
    }
}

pub(crate) fn duration(time: Duration) -> String {
    match time.as_secs() {
        0..60 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// As in `1 tree` and `2 trees`.
pub(crate) fn counted(count: u64, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
