//! Python requirements, sorted into those that a `pypi` source can pin and the rest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use mlb_fetchers::{RequirementLine, package_name};

use super::survey::Survey;
use crate::error::Result;

/// Reading stops after this many files, since `-r` lines may form a loop.
const MAX_FILES: usize = 200;

#[derive(Default)]
pub(super) struct Requirements {
    /// Lines for a `pypi` source, with paths from the project's folder.
    pub(super) pinned: Vec<String>,
    /// Repositories, sdists and folders, which pip has to build.
    pub(super) unpinned: Vec<String>,
    /// The projects that `pinned` names, itself or through its files.
    names: BTreeSet<String>,
    /// Whether `pinned` holds a copy of some file's lines, since a source could not read that file.
    pub(super) is_copy: bool,
    /// Whether any line has `--hash`. pip then wants one on every line, so none can be added.
    pub(super) has_hashes: bool,
}

impl Requirements {
    pub(super) fn of_lines(survey: &mut Survey, lines: &[String]) -> Result<Self> {
        Self::of_text(survey, &lines.join("\n"), Path::new(""), &mut 0)
    }

    /// Reads a requirements file. It stays an `-r` line if it can, so that edits reach the recipe.
    fn of_file(survey: &mut Survey, path: PathBuf, files_read: &mut usize) -> Result<Self> {
        *files_read += 1;
        if *files_read > MAX_FILES {
            return Err(survey.error_in(path, "requirements files include each other without end"));
        }
        let file = survey.read(&path)?;
        let needs = Self::of_text(survey, &file.text, path.parent().unwrap_or(&path), files_read)?;
        if file.is_utf8 && !needs.is_copy && needs.unpinned.is_empty() {
            return Ok(Self { pinned: vec![format!("-r {}", path.display())], ..needs });
        }
        let why = match file.is_utf8 {
            true => "has lines that a pypi source does not take",
            false => "is not UTF-8",
        };
        survey.note(format_args!(
            "{} {why}, so the recipe holds a copy of its list; make later changes there too",
            path.display()
        ));
        Ok(Self { is_copy: true, ..needs })
    }

    fn of_text(
        survey: &mut Survey,
        text: &str,
        folder: &Path,
        files_read: &mut usize,
    ) -> Result<Self> {
        let mut needs = Self::default();
        for line in RequirementLine::all_in(text) {
            match line {
                RequirementLine::Include(file) => {
                    needs.add(Self::of_file(survey, folder.join(file), files_read)?)
                }
                RequirementLine::Constraints(file) => {
                    needs.pinned.push(format!("-c {}", folder.join(file).display()))
                }
                RequirementLine::Taken(line) => {
                    needs.names.insert(package_name(&line));
                    needs.has_hashes |= line.contains("--hash");
                    needs.pinned.push(line);
                }
                // The recipe installs the project from its wheel.
                RequirementLine::Refused(line) if is_the_project(&line) => needs.is_copy = true,
                RequirementLine::Refused(line) => needs.unpinned.push(line),
            }
        }
        Ok(needs)
    }

    pub(super) fn add(&mut self, other: Self) {
        for line in other.pinned {
            if !self.pinned.contains(&line) {
                self.pinned.push(line);
            }
        }
        self.unpinned.extend(other.unpinned);
        self.names.extend(other.names);
        self.is_copy |= other.is_copy;
        self.has_hashes |= other.has_hashes;
    }

    pub(super) fn names(&self, project: &str) -> bool {
        self.names.contains(&package_name(project))
    }

    /// The file's path, if `pinned` is just one `-r FILE`.
    pub(super) fn only_file(&self) -> Option<&str> {
        match &self.pinned[..] {
            [line] => line.strip_prefix("-r "),
            _ => None,
        }
    }
}

/// Whether a requirement is the project itself: `.`, `./`, `.[dev]` or pip-compile's `file:.`.
fn is_the_project(line: &str) -> bool {
    let path = line.split(['[', '#']).next().unwrap_or_default().trim();
    matches!(path.trim_start_matches("file:").trim_end_matches('/'), ".")
}
