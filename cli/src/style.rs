//! Colours, and text that is safe to show.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::LazyLock;

use mlb_core::Status;

#[derive(Clone, Copy)]
pub(crate) enum Ink {
    Good,
    Busy,
    Warning,
    Bad,
    Faint,
}

/// Whether one kind of output gets colours.
#[derive(Clone, Copy)]
pub(crate) struct Palette {
    pub(crate) has_colour: bool,
}

pub(crate) static STDERR: LazyLock<Palette> = LazyLock::new(|| Palette::of(io::stderr()));
pub(crate) static STDOUT: LazyLock<Palette> = LazyLock::new(|| Palette::of(io::stdout()));

/// Whether a stream is a terminal that takes escape sequences, and that a person watches.
pub(crate) fn is_screen(stream: impl IsTerminal) -> bool {
    stream.is_terminal()
        && !*crate::ci::IS_ACTIVE
        && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
}

impl Palette {
    fn of(stream: impl IsTerminal) -> Self {
        Self {
            has_colour: is_screen(stream)
                && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        }
    }

    pub(crate) fn paint(self, ink: Ink, text: impl Display) -> String {
        let code = match ink {
            Ink::Good => "32",
            Ink::Busy => "36",
            Ink::Warning => "33",
            Ink::Bad => "31",
            Ink::Faint => "2",
        };
        if self.has_colour { format!("\x1b[{code}m{text}\x1b[0m") } else { text.to_string() }
    }
}

impl From<Status> for Ink {
    fn from(status: Status) -> Self {
        match status {
            Status::Built | Status::Local | Status::Remote => Self::Good,
            Status::Failed => Self::Bad,
            Status::Missing => Self::Warning,
            Status::Skipped => Self::Faint,
        }
    }
}

/// A line that a step printed, without its escape sequences and other controls.
pub(crate) fn plain(line: &str) -> String {
    let mut parts = line.split('\x1b');
    let start = parts.next().unwrap_or_default();
    let without_sequence = |part: &str| {
        // A window's title ends in a bell, or at the next escape.
        if part.starts_with(']') {
            return part.split_once('\x07').map_or("", |(_, rest)| rest).to_owned();
        }
        if let Some(rest) = part.strip_prefix('\\') {
            return rest.to_owned();
        }
        let rest = part.strip_prefix('[').map(|codes| {
            codes.trim_start_matches(|c: char| c.is_ascii_digit() || ";?".contains(c))
        });
        rest.map_or(part.to_owned(), |rest| rest.chars().skip(1).collect())
    };
    let line = parts.fold(start.to_owned(), |line, part| line + &without_sequence(part));
    line.replace(|c: char| c.is_control() && c != '\t', " ")
}
