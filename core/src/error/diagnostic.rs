//! An error in a recipe, a Dockerfile or the command line, with its position in the text.

use std::fmt::Display;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A range of bytes in the text of the recipe or of a Dockerfile.
pub(crate) type Span = Range<usize>;

/// An error in what the user wrote, with a hint on how to fix it. It is found before any step runs.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Diagnostic {
    pub message: String,
    pub remedy: String,
    pub span: Option<Range<usize>>,
    pub(crate) text: Option<Text>,
}

/// Which file a span points into. The first caller that knows sets it, and outer ones keep that.
#[derive(Clone, Debug)]
pub(crate) enum Text {
    Recipe,
    Other(Arc<TextFile>),
}

impl Diagnostic {
    pub fn new(message: impl Display, remedy: impl Display) -> Self {
        Self { message: message.to_string(), remedy: remedy.to_string(), span: None, text: None }
    }

    /// The file that the span points into, if that is not the recipe.
    pub fn file(&self) -> Option<&TextFile> {
        match &self.text {
            Some(Text::Other(file)) => Some(file),
            _ => None,
        }
    }

    pub(crate) fn within(self, file: &Arc<TextFile>) -> Self {
        Self { text: self.text.or(Some(Text::Other(file.clone()))), ..self }
    }

    pub(crate) fn in_recipe(self) -> Self {
        Self { text: self.text.or(Some(Text::Recipe)), ..self }
    }

    /// Drops a span that points into the recipe, for a generated recipe that the user never saw.
    pub(crate) fn nowhere_in_recipe(self) -> Self {
        Self { span: self.span.clone().filter(|_| self.file().is_some()), ..self }
    }

    pub(crate) fn at(self, span: &Span) -> Self {
        Self { span: Some(span.clone()), ..self }
    }

    /// The error for a name that is not among the `known` ones. It suggests the nearest, or lists them.
    pub(crate) fn unknown<'a>(
        what: &str,
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        const MAX_LISTED: usize = 24;
        let known: Vec<_> = known.into_iter().collect();
        let distances = known
            .iter()
            .map(|known| (strsim::damerau_levenshtein(&name.to_lowercase(), known), known));
        let remedy = match distances.min() {
            None => "there is none; add it".into(),
            Some((distance, nearest)) if distance <= name.chars().count().div_ceil(3) => {
                format!("did you mean `{nearest}`?")
            }
            Some(_) if known.len() > MAX_LISTED => {
                format!("use one of: {}, ...", known[..MAX_LISTED].join(", "))
            }
            Some(_) => format!("use one of: {}", known.join(", ")),
        };
        Self::new(format!("unknown {what} `{name}`"), remedy)
    }
}

/// A recipe, a Dockerfile or another file that a person wrote. A diagnostic's span is a range in `text`.
#[derive(Debug)]
pub struct TextFile {
    pub path: PathBuf,
    pub text: String,
}

impl TextFile {
    pub fn read(path: &Path) -> Result<Self, Diagnostic> {
        const MAX_SIZE: u64 = 8 << 20;
        let shown = path.display();
        let text = mlb_store::read_text(path, MAX_SIZE).map_err(|error| match error.kind() {
            ErrorKind::FileTooLarge => Diagnostic::new(
                format!("{shown} is larger than {} MiB", MAX_SIZE >> 20),
                "move long scripts into a source",
            ),
            ErrorKind::InvalidData => {
                Diagnostic::new(format!("{shown} is not UTF-8: {error}"), "save it as UTF-8")
            }
            _ => Diagnostic::new(format!("cannot read {shown}: {error}"), "name a recipe with -f"),
        })?;
        Ok(Self { path: path.to_owned(), text })
    }
}
