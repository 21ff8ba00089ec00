//! The patterns of `include` and `exclude`, which are written as in `.gitignore`.

use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct BadGlob(#[from] ignore::Error);

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(into = "Vec<String>", try_from = "Vec<String>")]
pub struct Globs {
    patterns: Vec<String>,
    matcher: Gitignore,
}

impl Default for Globs {
    fn default() -> Self {
        Self { patterns: Vec::new(), matcher: Gitignore::empty() }
    }
}

impl From<Globs> for Vec<String> {
    fn from(globs: Globs) -> Self {
        globs.patterns
    }
}

impl TryFrom<Vec<String>> for Globs {
    type Error = BadGlob;

    fn try_from(patterns: Vec<String>) -> Result<Self, BadGlob> {
        Self::new(patterns)
    }
}

impl Globs {
    pub fn new(patterns: Vec<String>) -> Result<Self, BadGlob> {
        let mut builder = GitignoreBuilder::new(".");
        builder.allow_unclosed_class(false);
        for pattern in &patterns {
            let line = match pattern.as_bytes() {
                [b'.', b'/', ..] => pattern[1..].to_owned(),
                [b'#', ..] => format!("\\{pattern}"),
                _ => pattern.to_owned(),
            };
            builder.add_line(None, &line)?;
        }
        Ok(Self { patterns, matcher: builder.build()? })
    }

    pub fn patterns(&self) -> &[String] {
        &self.patterns
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Whether the path itself matches. The folders around it are not looked at.
    pub fn matches(&self, path: &Path, is_folder: bool) -> bool {
        self.verdict(path, is_folder) == Some(true)
    }

    /// The verdict of the last pattern that matches, if any does: `false` if it begins with `!`.
    pub(crate) fn verdict(&self, path: &Path, is_folder: bool) -> Option<bool> {
        let verdict = self.matcher.matched(path, is_folder);
        (!verdict.is_none()).then(|| verdict.is_ignore())
    }
}
