//! Requirements files, flattened into one list that pip and uv can read from anywhere.

use std::path::{Path, PathBuf};

use super::files::Files;
use super::names::{is_in_name, normal_name};
use super::pyproject;
use super::target::{self, Target};
use crate::Error;
use crate::error::Result;
use crate::http::{file_url, local_path};
use crate::pin::Package;

const MAX_FILES: usize = 200;
const INDEX_OPTIONS: [&str; 6] =
    ["--index-url", "--extra-index-url", "--find-links", "--no-index", "--trusted-host", "--pre"];
/// Options that are accepted and dropped: they concern sdists, or ask for what happens anyway.
const IGNORED_OPTIONS: [&str; 5] =
    ["--only-binary", "--prefer-binary", "--require-hashes", "--use-feature", "--no-binary"];

/// One item of the text whose digest goes into a source's spec.
#[derive(Clone, Debug)]
pub(super) enum Term {
    Line(String),
    /// The sha256 of a wheel that is named by its path.
    DigestOf(PathBuf),
}

/// What pip or uv is asked to resolve.
#[derive(Debug)]
pub(super) struct Wheels {
    pub(super) requirements: Requirements,
    pub(super) target: Target,
    pub(super) deps: bool,
}

#[derive(Debug, Default)]
pub(super) struct Requirements {
    /// Lines that say where packages are, as option and value.
    pub(super) options: Vec<(String, String)>,
    pub(super) wanted: Vec<String>,
    pub(super) constraints: Vec<String>,
    /// Every line as it was written, without comments. Unlike `wanted`, it holds no path of this machine.
    pub(super) as_written: Vec<Term>,
    /// Those of `as_written` that name an index, a URL or a local wheel.
    pub(super) origins: Vec<Term>,
    /// How many files were included so far. The count stops files that include one another.
    files_included: usize,
}

/// The lines of a file without comments, joined where they end in a backslash.
fn logical_lines(text: &str) -> Vec<String> {
    let words = |line: &str| {
        let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        Vec::from_iter(words).join(" ")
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
    let lines = lines.iter().map(|line| line.trim_end_matches(['\\', ' ']).to_owned());
    lines.filter(|line| !line.is_empty()).collect()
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
    let found = short.iter().find_map(|(short, long)| Some((*long, line.strip_prefix(short)?)));
    let (name, value) = found.or(line.split_once([' ', '='])).unwrap_or((line, ""));
    (name, value.trim().trim_matches(['"', '\'']))
}

/// How a `pypi` source treats one line of a requirements file.
#[derive(Debug)]
pub enum RequirementLine {
    /// The file that `-r` names.
    Include(String),
    /// The file that `-c` names.
    Constraints(String),
    Taken(String),
    /// A requirement that is no wheel, such as a local project, without any leading `-e`.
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
                || (line.starts_with('-') && INDEX_OPTIONS.contains(&option(&line).0))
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
                    && let Some(path) = requirement.split(' ').next().and_then(local_path)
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
                    let mut text = files.read(&path)?;
                    if pyproject::is_one(&path) {
                        text = pyproject::dependencies(&text)?;
                    }
                    let as_constraints = as_constraints || name == "--constraint";
                    self.add(&text, path.parent().unwrap_or(folder), files, as_constraints)?;
                }
                ("--requirement" | "--constraint", _) => {
                    let why = "is one of files that include each other without end";
                    return refuse(why, "remove it");
                }
                ("--editable", _) => {
                    let remedy = "remove it, and install that code in a step";
                    return refuse("is an editable install", remedy);
                }
                (name @ "--find-links", local) if !local.contains("://") => {
                    self.options.push((name.into(), file_url(&folder.join(local))))
                }
                (name, value) if INDEX_OPTIONS.contains(&name) => {
                    self.options.push((name.into(), value.into()))
                }
                (name, _) if IGNORED_OPTIONS.contains(&name) => {}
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
        let project = normal_name(target::project_of(wheel));
        let name_len = |line: &str| line.find(|c| !is_in_name(c)).unwrap_or(line.len());
        let split = self.wanted.iter().map(move |line| line.split_at(name_len(line)));
        split.filter(move |(name, _)| normal_name(name) == project).map(|(_, rest)| rest)
    }

    /// Checks packages against any `--hash` in their requirements. pip does that itself, but uv does not.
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
