//! Shows a command's error on stderr, with an excerpt where it points into a file.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use mlb_core::TextFile;

use super::style::{STDERR, Tone};
use super::{ci, terminal};
use crate::error::{CliError, ErrorKind};
use crate::secrets::redact;

pub(crate) fn show(error: &CliError) {
    match &error.kind {
        ErrorKind::Exited { .. } => {}
        ErrorKind::InFile { file, span } => terminal::say(with_excerpt(error, file, span)),
        _ => terminal::say(format_args!("{} {error}", STDERR.paint(Tone::Bad, "error:"))),
    }
    // A step that failed has had its annotation already.
    if error.is_usage() {
        ci::annotate(&error.to_string());
    }
}

fn with_excerpt(error: &CliError, file: &TextFile, span: &Range<usize>) -> String {
    // Masking a secret changes the text's length, so the span has to move with it.
    let text = redact(&file.text);
    let moved = |at: usize| {
        text.floor_char_boundary(redact(&file.text[..file.text.floor_char_boundary(at)]).len())
    };
    let span = moved(span.start)..moved(span.end).max(moved(span.start));
    let excerpt = Snippet::source(&text).path(file.path.to_string_lossy());
    let report = Group::with_title(Level::ERROR.primary_title(redact(&error.message)))
        .element(excerpt.annotation(AnnotationKind::Primary.span(span)))
        .elements(error.hints.iter().map(|hint| Level::HELP.message(redact(hint))));
    if STDERR.has_colour { Renderer::styled() } else { Renderer::plain() }.render(&[report])
}
