//! Why a command failed, with the exit status and the hints that say what to do about it.

use std::fmt::{self, Display};
use std::io;
use std::ops::Range;

use mlb_core::{Diagnostic, Failure, FoundTriggers, TextFile};
use mlb_store::io_hint;

use crate::secrets::redact;

pub(crate) type Result<T = (), E = CliError> = std::result::Result<T, E>;

/// `Display` gives `message; hint` on one line, with secrets masked. The JSON holds that form.
#[derive(Debug, thiserror::Error)]
pub(crate) struct CliError {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
    pub(crate) hints: Vec<String>,
}

#[derive(Debug)]
pub(crate) enum ErrorKind {
    /// The call was right, but the work failed.
    Failed,
    /// The call has to be planned and run again, now that these are known.
    Replan(Vec<FoundTriggers>),
    /// The call, a setting or the recipe is wrong.
    Usage,
    /// Like `Usage`, at a known range of bytes in a file.
    InFile {
        file: Box<TextFile>,
        span: Range<usize>,
    },
    Interrupted {
        signal: i32,
    },
    /// A command that mlb ran has failed and said why, so mlb only passes its status on.
    Exited {
        status: i32,
        by_ctrl_c: bool,
    },
}

impl CliError {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), hints: Vec::new() }
    }

    pub(crate) fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub(crate) fn usage(message: impl Display) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub(crate) fn interrupted(signal: i32) -> Self {
        Self::new(ErrorKind::Interrupted { signal }, "interrupted")
            .hint("the steps that had finished are kept")
    }

    /// `recipe` is the file that the span points into, unless the diagnostic names another.
    pub(crate) fn in_recipe(diagnostic: Diagnostic, recipe: &TextFile) -> Self {
        let Some(span) = diagnostic.span.clone() else { return diagnostic.into() };
        let file = diagnostic.file().unwrap_or(recipe);
        let file = Box::new(TextFile { path: file.path.clone(), text: file.text.clone() });
        Self { kind: ErrorKind::InFile { file, span }, ..diagnostic.into() }
    }

    pub(crate) fn hint(self, hint: impl Display) -> Self {
        self.hint_if_any(Some(hint))
    }

    pub(crate) fn hint_if_any(mut self, hint: Option<impl Display>) -> Self {
        self.hints.extend(hint.map(|hint| hint.to_string()));
        self
    }

    /// Adds the I/O error to the message, and its hint if the machine is at fault, as with a full disk.
    pub(crate) fn because(self, cause: &io::Error) -> Self {
        let message = format!("{}: {cause}", self.message);
        Self { message, ..self }.hint_if_any(io_hint(cause))
    }

    /// Puts what was being done before the message.
    pub(crate) fn context(self, context: &str) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    pub(crate) fn is_usage(&self) -> bool {
        matches!(self.kind, ErrorKind::Usage | ErrorKind::InFile { .. })
    }

    pub(crate) fn exit_status(&self) -> u8 {
        match self.kind {
            ErrorKind::Failed | ErrorKind::Replan(_) => 1,
            ErrorKind::Usage | ErrorKind::InFile { .. } => 2,
            // As a shell reports a command that the signal ended.
            ErrorKind::Interrupted { signal } => 128 + signal as u8,
            ErrorKind::Exited { status, .. } => status as u8,
        }
    }
}

impl Display for CliError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let ErrorKind::InFile { file, span } = &self.kind {
            let line = file.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
            write!(f, "{}:{line}: ", file.path.display())?;
        }
        f.write_str(&redact(&self.message))?;
        self.hints.iter().try_for_each(|hint| write!(f, "; {}", redact(hint)))
    }
}

impl From<Failure> for CliError {
    fn from(failure: Failure) -> Self {
        Self::failed(&failure.message).hint_if_any(failure.hint.as_deref())
    }
}

impl From<Diagnostic> for CliError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::usage(diagnostic.message).hint(diagnostic.remedy)
    }
}

impl From<mlb_store::Error> for CliError {
    fn from(error: mlb_store::Error) -> Self {
        use mlb_store::Error::{BadRemote, NotAStore, NotAnOutputFolder, WouldReplace};
        match error {
            NotAStore(_) | BadRemote(_) | NotAnOutputFolder { .. } | WouldReplace { .. } => {
                Self::usage(error)
            }
            _ => Self::failed(&error).hint_if_any(error.hint()),
        }
    }
}

impl From<io::Error> for CliError {
    fn from(error: io::Error) -> Self {
        Self::failed(&error).hint_if_any(io_hint(&error))
    }
}
