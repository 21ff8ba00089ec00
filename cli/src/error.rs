//! Why a command failed, as the user and the JSON see it.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use mlb_core::{Diagnostic, RecipeFile};
use mlb_store::Error;
use rustix::io::Errno;

use crate::secrets::redact;
use crate::style::{Ink, STDERR};

const FAILED: u8 = 1;
const MISTAKE: u8 = 2;

/// What to add where the machine is at fault. It goes by the text, which outlasts every wrapping.
fn remedy_for(message: &str) -> &'static str {
    let has = |errno: Errno| message.contains(&format!("(os error {})", errno.raw_os_error()));
    if has(Errno::NOSPC) || has(Errno::DQUOT) {
        "; make room there, as `mlb cache gc --max-size SIZE` does in the store"
    } else if has(Errno::ROFS) {
        "; mlb must be able to write there"
    } else if has(Errno::MFILE) {
        "; raise `ulimit -n`"
    } else {
        ""
    }
}

#[derive(Debug)]
pub(crate) struct CliError {
    pub(crate) status: u8,
    /// On one line, for the JSON.
    pub(crate) message: String,
    pub(crate) rendered: String,
    /// A shell stops a loop only if the program died of Ctrl-C.
    pub(crate) dies_of_ctrl_c: bool,
}

impl CliError {
    fn new(status: u8, message: String) -> Self {
        let message = redact(&message) + remedy_for(&message);
        Self {
            status,
            rendered: format!("{} {message}", STDERR.paint(Ink::Bad, "error:")),
            message,
            dies_of_ctrl_c: false,
        }
    }

    pub(crate) fn failed(message: impl Into<String>) -> Self {
        Self::new(FAILED, message.into())
    }

    pub(crate) fn in_call(message: impl Into<String>) -> Self {
        Self::new(MISTAKE, message.into())
    }

    /// The user's own command has said what it had to.
    pub(crate) fn of_command(status: i32, signal: Option<i32>) -> Self {
        let dies_of_ctrl_c = signal.is_some_and(|signal| status == 128 + signal);
        Self {
            status: status as u8,
            message: String::new(),
            rendered: String::new(),
            dies_of_ctrl_c,
        }
    }

    pub(crate) fn nowhere_to_push() -> Self {
        Self::in_call(
            "there is no remote to push to; name a folder or a bucket with --remote or MLB_REMOTES",
        )
    }

    pub(crate) fn is_mistake(&self) -> bool {
        self.status == MISTAKE
    }

    /// The status is the one that a shell gives to a command that the signal ended.
    pub(crate) fn interrupted(signal: i32) -> Self {
        Self::new(128 + signal as u8, "interrupted; the steps that had finished are kept".into())
    }

    pub(crate) fn in_recipe(diagnostic: Diagnostic, file: &RecipeFile) -> Self {
        let Some(span) = diagnostic.span.clone() else {
            return diagnostic.into();
        };
        let file = diagnostic.file().unwrap_or(file);
        let path = file.path.to_string_lossy();
        let line = file.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
        // Redacting shortens the text, so the span is found again in it.
        let text = redact(&file.text);
        let moved = |at: usize| {
            text.floor_char_boundary(redact(&file.text[..file.text.floor_char_boundary(at)]).len())
        };
        let span = moved(span.start)..moved(span.end).max(moved(span.start));
        let (message, remedy) = (redact(&diagnostic.message), redact(&diagnostic.remedy));
        let report = Group::with_title(Level::ERROR.primary_title(&message))
            .element(
                Snippet::source(&text).path(&*path).annotation(AnnotationKind::Primary.span(span)),
            )
            .element(Level::HELP.message(&remedy));
        Self {
            status: MISTAKE,
            dies_of_ctrl_c: false,
            message: format!("{path}:{line}: {message}; {remedy}"),
            rendered: if STDERR.has_colour { Renderer::styled() } else { Renderer::plain() }
                .render(&[report]),
        }
    }
}

impl From<Diagnostic> for CliError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::in_call(format!("{}; {}", diagnostic.message, diagnostic.remedy))
    }
}

impl From<Error> for CliError {
    fn from(error: Error) -> Self {
        let is_in_call = matches!(
            error,
            Error::NotAStore(_) | Error::BadRemote(_) | Error::NotAnOutputFolder { .. }
        );
        Self::new(if is_in_call { MISTAKE } else { FAILED }, error.to_string())
    }
}

impl From<std::io::Error> for CliError {
    fn from(error: std::io::Error) -> Self {
        Self::failed(error.to_string())
    }
}
