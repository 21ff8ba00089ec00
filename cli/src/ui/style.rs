//! Colours, and text that is safe to show.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::LazyLock;

use mlb_core::Status;

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| !matches!(value.as_str(), "" | "0" | "false"))
}

pub(super) static ON_GITHUB: LazyLock<bool> = LazyLock::new(|| is_set("GITHUB_ACTIONS"));
pub(crate) static IS_ACTIVE: LazyLock<bool> = LazyLock::new(|| *ON_GITHUB || is_set("CI"));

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
        && !*IS_ACTIVE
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
