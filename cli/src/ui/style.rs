//! Colours, and whether the output goes to a person or to a CI system.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::LazyLock;

use mlb_core::Status;

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| !matches!(value.as_str(), "" | "0" | "false"))
}

pub(super) static ON_GITHUB: LazyLock<bool> = LazyLock::new(|| is_set("GITHUB_ACTIONS"));
pub(crate) static IN_CI: LazyLock<bool> = LazyLock::new(|| *ON_GITHUB || is_set("CI"));

#[derive(Clone, Copy)]
pub(crate) enum Tone {
    Good,
    Busy,
    Warning,
    Bad,
    Faint,
}

/// Colours text for one stream, or leaves it as it is if that stream takes no colours.
#[derive(Clone, Copy)]
pub(crate) struct Palette {
    pub(crate) has_colour: bool,
}

pub(crate) static STDERR: LazyLock<Palette> = LazyLock::new(|| Palette::of(io::stderr()));
pub(crate) static STDOUT: LazyLock<Palette> = LazyLock::new(|| Palette::of(io::stdout()));

/// Whether a stream is a terminal that takes escape sequences, and that a person watches.
pub(crate) fn is_screen(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && !*IN_CI && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
}

impl Palette {
    fn of(stream: impl IsTerminal) -> Self {
        Self {
            has_colour: is_screen(stream)
                && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        }
    }

    pub(crate) fn paint(self, tone: Tone, text: impl Display) -> String {
        let code = match tone {
            Tone::Good => "32",
            Tone::Busy => "36",
            Tone::Warning => "33",
            Tone::Bad => "31",
            Tone::Faint => "2",
        };
        if self.has_colour { format!("\x1b[{code}m{text}\x1b[0m") } else { text.to_string() }
    }
}

impl From<Status> for Tone {
    fn from(status: Status) -> Self {
        match status {
            Status::Built | Status::Local | Status::Remote => Self::Good,
            Status::Failed => Self::Bad,
            Status::Missing => Self::Warning,
            Status::Skipped => Self::Faint,
        }
    }
}
