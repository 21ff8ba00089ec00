//! Why a step runs: how its derivation differs from an earlier one, down to files and lines.

pub(crate) mod arguments;
mod compare;
pub(crate) mod host;
mod nearest;
#[cfg(test)]
mod tests;
mod text;

use std::path::PathBuf;

use mlb_store::{BuildResult, Derivation, Difference, Key, Provenance};

pub(crate) use self::compare::{Archive, Comparison, Depth};
pub(crate) use self::nearest::{Distance, Ruler};
pub use self::text::printable;

/// Listing more changed files would only make the JSON large.
const MAX_FILES: usize = 1000;

/// One side of a comparison.
#[derive(Clone, Copy)]
pub(crate) struct Version<'a> {
    pub(crate) facts: &'a Derivation,
    pub(crate) provenance: &'a Provenance,
}

impl<'a> From<&'a BuildResult> for Version<'a> {
    fn from(result: &'a BuildResult) -> Self {
        Self { facts: &result.derivation, provenance: &result.provenance }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Explanation {
    /// The result that the step is compared with.
    pub earlier: Option<Earlier>,
    pub changes: Vec<Change>,
    /// The titles of the steps that have to run before its key is known.
    pub awaits: Vec<String>,
    /// Its last run here, with this very key, failed.
    pub has_failed: bool,
    pub advice: Vec<String>,
    /// What the step's result used of the host, if it has one and that was asked for.
    pub host: Option<Vec<HostDependency>>,
}

#[derive(Clone, Debug)]
pub struct HostDependency {
    /// As in `file`, `listing`, `library` or `processor`.
    pub how: String,
    /// A path or a library's name. It is empty for the hardware.
    pub path: String,
    pub state: String,
    /// The owner's name and version.
    pub package: Option<(String, String)>,
}

#[derive(Clone, Debug)]
pub struct Earlier {
    pub key: Key,
    /// Seconds since 1970.
    pub built_at: i64,
    /// The remote that has the result, unless the store does.
    pub remote: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Change {
    /// As in `env CC` or `input code`.
    pub subject: String,
    /// `added`, `removed` or `changed`. Things of the host have `appeared` or `disappeared`.
    pub verb: &'static str,
    /// The change in a few words.
    pub detail: Option<String>,
    /// The old and new values, if each is one line.
    pub before: Option<String>,
    pub after: Option<String>,
    /// The lines that differ, for a longer value.
    pub lines: Vec<Line>,
    pub files: Files,
    /// The host's package that owns the `paths`. Its versions are `before` and `after`.
    pub package: Option<String>,
    pub paths: HostChanges,
    /// What changed in the step or source that gives this input, unless its own explanation says so.
    pub causes: Vec<Change>,
}

/// A line that only the earlier or only the present text has.
#[derive(Clone, Debug)]
pub struct Line {
    pub is_new: bool,
    pub number: usize,
    pub text: String,
}

#[derive(Clone, Debug, Default)]
pub struct Files {
    pub count: usize,
    /// The first of the files that differ. Those that differ only in time come last.
    pub listed: Vec<(PathBuf, Difference)>,
}

impl Files {
    pub(crate) fn of(mut listed: Vec<(PathBuf, Difference)>) -> Self {
        let count = listed.len();
        listed.sort_by_key(|(_, difference)| *difference == Difference::Time);
        listed.truncate(MAX_FILES);
        Self { count, listed }
    }

    fn in_short(&self) -> Option<String> {
        let first = text::clipped(&self.listed.first()?.0.to_string_lossy(), 0);
        Some(if self.count == 1 { first } else { format!("{first} and {} more", self.count - 1) })
    }
}

/// A path of the host that is not as the earlier result found it.
#[derive(Clone, Debug)]
pub struct HostChange {
    pub path: String,
    /// `appeared`, `disappeared` or `changed`.
    pub verb: &'static str,
    pub detail: Option<String>,
    /// Its states, as results store them.
    pub before: String,
    pub after: String,
}

#[derive(Clone, Debug, Default)]
pub struct HostChanges {
    pub count: usize,
    pub listed: Vec<HostChange>,
}

impl HostChanges {
    fn of(mut listed: Vec<HostChange>) -> Self {
        let count = listed.len();
        listed.truncate(MAX_FILES);
        Self { count, listed }
    }

    /// What has happened to all of the paths, or else `changed`.
    fn verb(&self) -> &'static str {
        let verb = self.listed.first().map(|first| first.verb);
        verb.filter(|verb| self.listed.iter().all(|path| path.verb == *verb)).unwrap_or("changed")
    }

    fn in_short(&self) -> Option<String> {
        let first = &self.listed.first()?.path;
        Some(if self.count == 1 {
            first.clone()
        } else {
            format!("{first} and {} more", self.count - 1)
        })
    }
}

impl Change {
    /// The headline. For a package it also names a path, as no list follows.
    fn in_short(&self) -> String {
        match self.package.as_ref().and(self.paths.in_short()) {
            Some(paths) => format!("{}, in {paths}", self.headline()),
            None => self.headline(),
        }
    }

    pub fn headline(&self) -> String {
        let detail = self.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
        format!("{} {}{detail}", self.subject, self.verb)
    }
}

impl Explanation {
    /// The first change, and the subjects of a few more.
    pub(crate) fn in_short(&self) -> Option<String> {
        const MAX_NAMED: usize = 3;
        let Some((first, rest)) = self.changes.split_first() else {
            return self.has_failed.then(|| "it failed last time".into());
        };
        let named: Vec<_> = rest.iter().take(MAX_NAMED).map(|change| &*change.subject).collect();
        let (first, named) = (first.in_short(), named.join(", "));
        Some(match rest.len() {
            0 => first,
            1..=MAX_NAMED => format!("{first}; also {named}"),
            all => format!("{first}; also {named} and {} more", all - MAX_NAMED),
        })
    }
}
