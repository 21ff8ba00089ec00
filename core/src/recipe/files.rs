//! The files of a recipe: the one that a command names, and all that `include` leads to.
//!
//! Spans count through all these texts as if they were one, so that a span also tells its file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::expression::OPEN;
use super::names::check_name;
use super::value::{Bindings, Table, Text, Value};
use crate::error::{Diagnostic, Result, TextFile};

pub(super) const KEYS: &[&str] = &[
    "version",
    "name",
    "default",
    "include",
    "params",
    "probe",
    "defaults",
    "template",
    "source",
    "step",
    "remote",
    "trusted_keys",
    "require_sandbox",
    "cache",
    "slurm",
];
const MAX_DEPTH: usize = 64;

#[derive(Debug)]
pub(crate) struct RecipeFile {
    /// The canonical folder in which it was found, even if it is a symlink.
    pub(crate) folder: PathBuf,
    pub(crate) path: PathBuf,
    /// What its names begin with: `NAME/`, or nothing in the file that the command names.
    pub(crate) prefix: String,
    pub(super) top: Table,
    /// The positions of the files that it includes, directly or not.
    pub(super) included: BTreeSet<usize>,
    text: Arc<TextFile>,
    /// Where its spans start.
    start: usize,
}

/// The file that the command names comes first.
#[derive(Debug, Default)]
pub(crate) struct RecipeFiles(pub(super) Vec<RecipeFile>);

impl std::ops::Deref for RecipeFiles {
    type Target = [RecipeFile];

    fn deref(&self) -> &[RecipeFile] {
        &self.0
    }
}

impl RecipeFiles {
    pub(super) fn read(first: &TextFile) -> Result<Self> {
        let mut files = Self::default();
        let first = TextFile { path: first.path.clone(), text: first.text.clone() };
        match files.add(first, &mut Vec::new()) {
            Ok(_) => Ok(files),
            Err(diagnostic) => Err(files.locate(diagnostic)),
        }
    }

    /// Makes an error whose span lies in an included file point into that file.
    pub(super) fn locate(&self, diagnostic: Diagnostic) -> Diagnostic {
        let span = diagnostic.span.as_ref().filter(|_| diagnostic.file().is_none());
        let file = span.and_then(|span| self.iter().skip(1).rfind(|it| it.start <= span.start));
        match span.zip(file) {
            Some((span, file)) => {
                let span = Some(span.start - file.start..span.end - file.start);
                Diagnostic { span, text: None, ..diagnostic }.within(&file.text)
            }
            None => diagnostic,
        }
    }

    /// `open` are the files whose `include` has led here.
    fn add(&mut self, text: TextFile, open: &mut Vec<usize>) -> Result<usize> {
        let (path, position) = (found_at(&text.path)?, self.len());
        let start = self.last().map_or(0, |last| last.start + last.text.text.len() + 1);
        let text = Arc::new(text);
        self.0.push(RecipeFile {
            folder: path.parent().unwrap_or(&path).into(),
            path,
            prefix: String::new(),
            top: Table::default(),
            included: BTreeSet::new(),
            text: text.clone(),
            start,
        });
        let top = Table::parse_from(&text.text, start)?;
        check_top(&top)?;
        let prefix = if position == 0 { String::new() } else { self.prefix_of(&top, start)? };
        let top = top.bound_to(&Arc::new(Bindings::of_recipe(&prefix)));
        self.0[position].prefix = prefix;

        open.push(position);
        for pattern in top.get("include").map(Value::list).transpose()?.unwrap_or_default() {
            let pattern = pattern.text()?;
            for path in matches(&pattern, &self[position])? {
                let other = self.include(&path, &pattern, open)?;
                let reached = self[other].included.clone();
                self.0[position].included.extend(reached.into_iter().chain([other]));
            }
        }
        open.pop();
        self.0[position].top = top;
        Ok(position)
    }

    fn include(&mut self, path: &Path, pattern: &Text, open: &mut Vec<usize>) -> Result<usize> {
        let unreadable = |why: Diagnostic| pattern.diagnostic(why.message, "correct `include`");
        let found = found_at(path).map_err(unreadable)?;
        match self.iter().position(|file| file.path == found) {
            Some(known) if open.contains(&known) => {
                let cycle = open.iter().skip_while(|it| **it != known).chain([&known]);
                let cycle = Vec::from_iter(cycle.map(|it| self[*it].shown())).join(" -> ");
                Err(pattern.diagnostic(
                    format!("these recipes form a cycle: {cycle}"),
                    "move what both need into a third recipe, and include that in each",
                ))
            }
            Some(known) => Ok(known),
            None if open.len() > MAX_DEPTH => Err(pattern.diagnostic(
                format!("includes are nested more than {MAX_DEPTH} deep"),
                "include the recipes from the top",
            )),
            None => self.add(TextFile::read(path).map_err(unreadable)?, open),
        }
    }

    fn prefix_of(&self, top: &Table, start: usize) -> Result<String> {
        let unnamed = || {
            let remedy = "add name = \"NAME\" at the top; its steps are then NAME/STEP";
            Diagnostic::new("an included recipe needs a `name`", remedy).at(&(start..start))
        };
        let name = top.get("name").ok_or_else(unnamed)?.scalar()?;
        check_name(&name)?;
        let prefix = format!("{}/", name.text);
        match self.iter().find(|other| other.prefix == prefix) {
            Some(other) => Err(name
                .diagnostic(format!("{} has this name too", other.shown()), "rename one of them")),
            None => Ok(prefix),
        }
    }
}

impl RecipeFile {
    fn shown(&self) -> String {
        self.text.path.display().to_string()
    }

    /// A name of this file's as the whole recipe knows it.
    pub(super) fn qualified(&self, name: &Text) -> Text {
        name.with(&format!("{}{}", self.prefix, name.text))
    }
}

fn found_at(path: &Path) -> Result<PathBuf> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let folder = fs_err::canonicalize(parent.unwrap_or(Path::new(".")))
        .map_err(|error| Diagnostic::new(error, "name a recipe with -f"))?;
    Ok(folder.join(path.file_name().unwrap_or_default()))
}

fn check_top(top: &Table) -> Result<()> {
    if let Some(version) = top.get("version").filter(|version| version.as_integer() != Some(1)) {
        let remedy = "upgrade mlb, or write `version = 1`";
        return Err(
            Diagnostic::new("this mlb reads recipes of version 1", remedy).at(&version.span)
        );
    }
    top.check_keys("key", KEYS)
}

/// The recipes that an item of `include` names, sorted. A wildcard does not stand for the file itself.
fn matches(pattern: &Text, file: &RecipeFile) -> Result<Vec<PathBuf>> {
    let written = &pattern.text;
    if written.contains(OPEN) {
        return Err(pattern.diagnostic("`include` takes no expressions", "write the path itself"));
    }
    let beside = file.text.path.parent().unwrap_or(Path::new(""));
    let recipe_in = |path: PathBuf| if path.is_dir() { path.join("mlb.toml") } else { path };
    if beside.join(written).exists() || !written.contains(['*', '?', '[']) {
        return Ok(vec![recipe_in(beside.join(written))]);
    }
    let whole = Path::new(&glob::Pattern::escape(&beside.to_string_lossy())).join(written);
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
    let remedy = "write a path from this recipe's folder, as in \"libs/*/mlb.toml\"";
    let found = glob::glob_with(&whole.to_string_lossy(), options)
        .map_err(|why| pattern.diagnostic(why.msg, remedy))?;
    let mut paths = Vec::new();
    for path in found {
        let path = recipe_in(path.map_err(|why| pattern.diagnostic(why, remedy))?);
        if path.is_file() && found_at(&path)? != file.path {
            paths.push(path);
        }
    }
    if paths.is_empty() {
        return Err(pattern.diagnostic("no recipe matches this pattern", remedy));
    }
    Ok(paths)
}
