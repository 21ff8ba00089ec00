//! Requirements files, flattened into one list that pip and uv can read from anywhere.

use std::path::{Path, PathBuf};

use super::{Files, pyproject, target};
use crate::error::Result;
use crate::pin::Package;
use crate::{Error, download};

const MAX_FILES: usize = 200;
const WHERE_TO_LOOK: [&str; 6] =
    ["--index-url", "--extra-index-url", "--find-links", "--no-index", "--trusted-host", "--pre"];
/// They are about sdists, or about what a tool does anyway.
const BESIDE_THE_POINT: [&str; 5] =
    ["--only-binary", "--prefer-binary", "--require-hashes", "--use-feature", "--no-binary"];

/// A part of what a list's spec is a digest of.
#[derive(Clone, Debug)]
pub(super) enum Term {
    Line(String),
    /// The sha256 of a wheel that is named by its path.
    DigestOf(PathBuf),
}

#[derive(Debug, Default)]
pub(super) struct Requirements {
    /// Lines that say where packages are, as option and value.
    pub(super) options: Vec<(String, String)>,
    pub(super) wanted: Vec<String>,
    pub(super) constraints: Vec<String>,
    /// Every line but comments, with no path of this machine.
    pub(super) as_written: Vec<Term>,
    /// Those of them that name an index or a URL.
    pub(super) origins: Vec<Term>,
    /// It bounds files that include one another.
    files_included: usize,
}

/// Lines without comments, and joined where they end in a backslash.
fn logical_lines(text: &str) -> Vec<String> {
    let words = |line: &str| {
        line.split_whitespace()
            .take_while(|word| !word.starts_with('#'))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let mut lines: Vec<String> = Vec::new();
    for line in text.lines().map(words) {
        match lines.last_mut() {
            Some(last) if last.ends_with('\\') => {
                *last = format!("{} {line}", last.trim_end_matches(['\\', ' ']))
            }
            _ => lines.push(line),
        }
    }
    lines
        .iter()
        .map(|line| line.trim_end_matches(['\\', ' ']).to_owned())
        .filter(|line| !line.is_empty())
        .collect()
}

/// The long name of a line's option, and its value.
fn option(line: &str) -> (&str, &str) {
    let short = [
        ("-r", "--requirement"),
        ("-c", "--constraint"),
        ("-i", "--index-url"),
        ("-f", "--find-links"),
        ("-e", "--editable"),
    ];
    let (name, value) =
        match short.iter().find_map(|(short, long)| Some((*long, line.strip_prefix(short)?))) {
            Some(found) => found,
            None => line.split_once([' ', '=']).unwrap_or((line, "")),
        };
    (name, value.trim().trim_matches(['"', '\'']))
}

/// What a line of a requirements file is to a `pypi` source.
#[derive(Debug)]
pub enum RequirementLine {
    /// The file that `-r` names.
    Include(String),
    /// The file that `-c` names.
    Constraints(String),
    Taken(String),
    /// Only pip itself can install it. It comes without any `-e`.
    Refused(String),
}

impl RequirementLine {
    pub fn all_in(text: &str) -> Vec<Self> {
        let classify = |line: String| match option(&line) {
            ("--requirement" | "--constraint", url) if url.contains("://") => Self::Refused(line),
            ("--requirement", file) => Self::Include(file.into()),
            ("--constraint", file) => Self::Constraints(file.into()),
            ("--editable", code) => Self::Refused(code.into()),
            _ if line.starts_with('-') || as_wheel(&line, Path::new("/")).is_some() => {
                Self::Taken(line)
            }
            _ => Self::Refused(line),
        };
        logical_lines(text).into_iter().map(classify).collect()
    }
}

impl Requirements {
    pub(super) fn parse(
        text: &str,
        folder: &Path,
        files: &Files,
        index: Option<&str>,
    ) -> Result<Self> {
        let mut requirements = Self::default();
        requirements.add(text, folder, files, false)?;
        if let Some(index) = index {
            requirements.options.retain(|(name, _)| name != "--index-url");
            requirements.options.insert(0, ("--index-url".into(), index.into()));
        }
        Ok(requirements)
    }

    fn add(
        &mut self,
        text: &str,
        folder: &Path,
        files: &Files,
        as_constraints: bool,
    ) -> Result<()> {
        for line in logical_lines(text) {
            self.as_written.push(Term::Line(line.clone()));
            let refuse =
                |why: &str, remedy: &str| Err(Error::new(format!("`{line}` {why}"), remedy));
            if line.contains("://")
                || (line.starts_with('-') && WHERE_TO_LOOK.contains(&option(&line).0))
            {
                self.origins.push(Term::Line(line.clone()));
            } else if line.contains("${") {
                return refuse(
                    "depends on a variable, which the lock cannot see",
                    "list the requirement in the recipe, with a param",
                );
            }
            if !line.starts_with('-') {
                let Some(requirement) = as_wheel(&line, folder) else {
                    return refuse(
                        "would have to be built, and only wheels are taken",
                        "fetch it as a `git`, `url` or `path` source, and build it in a step with `pip wheel`",
                    );
                };
                if !line.contains("://")
                    && let Some(path) = requirement.split(' ').next().and_then(download::local_path)
                {
                    self.as_written.push(Term::DigestOf(path));
                    self.origins.extend(self.as_written.last().cloned());
                }
                if as_constraints { &mut self.constraints } else { &mut self.wanted }
                    .push(requirement);
                continue;
            }
            match option(&line) {
                ("--requirement" | "--constraint", url) if url.contains("://") => {
                    return refuse(
                        "names a file that could change unnoticed",
                        "copy it into the project, or fetch it as a `url` source",
                    );
                }
                (name @ ("--requirement" | "--constraint"), file)
                    if self.files_included < MAX_FILES =>
                {
                    let path = folder.join(file);
                    self.files_included += 1;
                    let text = files.read(&path)?;
                    self.add(
                        &if pyproject::is_one(&path) {
                            pyproject::dependencies(&text)?
                        } else {
                            text
                        },
                        path.parent().unwrap_or(folder),
                        files,
                        as_constraints || name == "--constraint",
                    )?;
                }
                ("--requirement" | "--constraint", _) => {
                    return refuse(
                        "is one of files that include each other without end",
                        "remove it",
                    );
                }
                ("--editable", _) => {
                    return refuse(
                        "is an editable install",
                        "remove it, and install that code in a step",
                    );
                }
                (name @ "--find-links", local) if !local.contains("://") => {
                    self.options.push((name.into(), file_url(&folder.join(local))))
                }
                (name, value) if WHERE_TO_LOOK.contains(&name) => {
                    self.options.push((name.into(), value.into()))
                }
                (name, _) if BESIDE_THE_POINT.contains(&name) => {}
                _ => return refuse("is not an option of a requirements file", "correct it"),
            }
        }
        Ok(())
    }

    /// A requirements file with these lines, after the options.
    pub(super) fn file_with(&self, lines: &[String]) -> String {
        let options = self.options.iter().map(|(name, value)| format!("{name} {value}"));
        options.chain(lines.iter().cloned()).map(|line| line + "\n").collect()
    }

    /// Whether a line asks for the wheel's project with extras.
    pub(super) fn has_extras(&self, wheel: &str) -> bool {
        self.lines_about(wheel).any(|rest| rest.trim_start().starts_with('['))
    }

    /// What follows the name in each line that asks for the wheel's project.
    fn lines_about(&self, wheel: &str) -> impl Iterator<Item = &str> {
        let project = super::normal_name(target::project_of(wheel));
        let split = self
            .wanted
            .iter()
            .map(|line| line.split_at(line.find(|c| !super::is_in_name(c)).unwrap_or(line.len())));
        split.filter(move |(name, _)| super::normal_name(name) == project).map(|(_, rest)| rest)
    }

    /// pip checks `--hash` as it downloads, and uv does not as it resolves.
    pub(super) fn check_hashes(&self, packages: &[Package]) -> Result<()> {
        for Package { file, sha256 } in packages {
            let hashes: String =
                self.lines_about(file).filter(|rest| rest.contains("sha256:")).collect();
            if !hashes.is_empty() && !hashes.to_ascii_lowercase().contains(&sha256.to_string()) {
                return Err(Error::new(
                    format!("{file} has the sha256 {sha256}, which its requirement does not list"),
                    "check your index, or correct `--hash`",
                ));
            }
        }
        Ok(())
    }

    /// The line that asks for one pinned wheel: its URL if it was named by one, or else its version.
    pub(super) fn line_for(&self, package: &Package) -> String {
        let names_it = |line: &&String| {
            percent_encoding::percent_decode_str(line).decode_utf8_lossy().contains(&package.file)
        };
        let direct =
            self.wanted.iter().find(names_it).and_then(|line| line.split(" --hash").next());
        direct.map_or_else(|| target::requirement_of(&package.file), str::to_owned)
    }
}

pub(super) fn file_url(path: &Path) -> String {
    url::Url::from_file_path(path).map(String::from).unwrap_or_default()
}

/// The requirement with any local path made absolute, or `None` if it names what is no wheel.
fn as_wheel(line: &str, folder: &Path) -> Option<String> {
    let (subject, rest) = line.split_at(
        [line.find(';'), line.find(" --")].into_iter().flatten().min().unwrap_or(line.len()),
    );
    let is_wheel =
        subject.split(['#', '?']).next().is_some_and(|path| path.trim_end().ends_with(".whl"));
    let is_archive = [".tar.gz", ".zip"].iter().any(|ending| subject.trim_end().ends_with(ending));
    match (subject.contains("://"), is_wheel) {
        (true, true) => Some(line.into()),
        (false, true) => {
            Some(format!("{} {rest}", file_url(&folder.join(subject.rsplit('@').next()?.trim()))))
        }
        _ if is_archive || subject.contains('/') || subject.starts_with('.') => None,
        _ => Some(line.into()),
    }
}
