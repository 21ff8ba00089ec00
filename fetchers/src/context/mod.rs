//! The context of a Dockerfile: a folder of the user's, less what `.dockerignore` names.

mod wildcard;

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use mlb_store::{Entry, Selection};

pub use self::wildcard::{PathPattern, Wildcard, clean_parts};
use crate::path::LOCK_IN_THE_MAKING;
use crate::path::leftovers::Leftovers;

/// Each pattern, and whether it begins with `!`.
#[derive(Debug, Default)]
pub struct Dockerignore(Vec<(Wildcard, bool)>);

impl Dockerignore {
    pub fn parse(text: &str) -> Result<Self, String> {
        let lines = text.trim_start_matches('\u{feff}').lines();
        let patterns = lines.filter(|line| !line.starts_with('#')).map(str::trim).map(|line| {
            let exception = line.strip_prefix('!').map(str::trim);
            (clean_parts(exception.unwrap_or(line)).join("/"), exception.is_some())
        });
        let patterns = patterns.filter(|(pattern, _)| !pattern.is_empty());
        let compiled =
            patterns.map(|(pattern, is_exception)| Ok((Wildcard::new(&pattern)?, is_exception)));
        compiled.collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ignores(&self, path: &Path) -> bool {
        let last = self.0.iter().rev().find(|(pattern, _)| pattern.covers(path));
        !path.as_os_str().is_empty() && last.is_some_and(|(_, is_exception)| !is_exception)
    }

    /// Whether anything in a folder may be left: an exception can reach into one that is ignored.
    pub fn spares_some_of(&self, folder: &Path) -> bool {
        let inside = format!("{}/", folder.display());
        let may_reach = |(pattern, is_exception): &(Wildcard, bool)| {
            let start = pattern.literal_start();
            *is_exception
                && (start.starts_with(&inside)
                    || (!pattern.is_literal() && inside.starts_with(&start)))
        };
        !self.ignores(folder) || self.0.iter().any(may_reach)
    }
}

#[derive(Debug)]
pub struct ContextRules {
    ignore: Dockerignore,
    /// Only what these lead to is taken, so that data beside a Dockerfile is never read.
    wanted: Option<Vec<PathPattern>>,
}

impl ContextRules {
    /// `wanted` are the sources of all that reads the context, where they are known.
    pub fn new(folder: &Path, ignore: Dockerignore, wanted: Option<Vec<PathPattern>>) -> Self {
        let names_in = |inside: &Path| {
            let entries = folder.join(inside).read_dir().into_iter().flatten().flatten();
            entries.map(|entry| entry.file_name().into()).collect()
        };
        // A symlink may lead anywhere in the context.
        let passes_link = |pattern: &PathPattern| {
            let paths = pattern.expand(names_in);
            paths
                .iter()
                .flat_map(|path| path.ancestors())
                .any(|path| folder.join(path).is_symlink())
        };
        Self { wanted: wanted.filter(|wanted| !wanted.iter().any(passes_link)), ignore }
    }
}

#[derive(Clone)]
pub(crate) struct Context<'a> {
    rules: &'a ContextRules,
    leave_out: &'a [&'a Path],
    leftovers: Leftovers<'a>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(root: &'a Path, rules: &'a ContextRules, leave_out: &'a [&'a Path]) -> Self {
        Self { rules, leave_out, leftovers: Leftovers::around(root) }
    }

    fn takes(&self, path: &Path) -> bool {
        self.is_wanted(path) && !self.rules.ignore.ignores(path)
    }

    fn is_wanted(&self, path: &Path) -> bool {
        let leads_here = |pattern: &PathPattern| {
            pattern.0.iter().zip(path).all(|(level, name)| level.matches(Path::new(name)))
        };
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        !self.leave_out.contains(&path)
            && !name.starts_with(LOCK_IN_THE_MAKING.as_bytes())
            && self.rules.wanted.as_ref().is_none_or(|wanted| wanted.iter().any(leads_here))
    }
}

impl Selection for Context<'_> {
    fn may_enter(&self, folder: &Path) -> bool {
        self.is_wanted(folder) && self.rules.ignore.spares_some_of(folder)
    }

    fn inside(&self, folder: &Path, names: &[&OsStr]) -> io::Result<Option<Self>> {
        Ok(Some(Self { leftovers: self.leftovers.inside(folder, names), ..*self }))
    }

    /// Docker takes what a build by hand has left, with its real time, which shows if it is stale.
    fn entry(&self, path: &Path, _: bool) -> Option<Entry> {
        let is_leftover = || {
            (self.leftovers.has(path) || self.leftovers.may_have(path))
                && !self.leftovers.is_shipped(path)
        };
        self.takes(path).then(|| if is_leftover() { Entry::Outdated } else { Entry::Taken })
    }

    fn takes_empty(&self, folder: &Path) -> bool {
        // An empty folder on the way to `-o a/b` was made by mlb.
        self.takes(folder) && !self.leave_out.iter().any(|left| left.starts_with(folder))
    }

    fn is_exact(&self) -> bool {
        true
    }
}
