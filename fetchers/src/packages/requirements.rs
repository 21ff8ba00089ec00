//! Requirements files, flattened into one list that pip and uv can read from anywhere.

use std::path::{Path, PathBuf};

use super::{Files, target};
use crate::Error;
use crate::error::Result;
use crate::pin::Package;

const MAX_FILES: usize = 200;
const WHERE_TO_LOOK: [&str; 6] =
    ["--index-url", "--extra-index-url", "--find-links", "--no-index", "--trusted-host", "--pre"];
/// They are about sdists, or about what a tool does anyway.
const BESIDE_THE_POINT: [&str; 5] =
    ["--only-binary", "--prefer-binary", "--require-hashes", "--use-feature", "--no-binary"];

#[derive(Debug, Default)]
pub(super) struct Requirements {
    /// Lines that say where packages are, as option and value.
    pub(super) options: Vec<(String, String)>,
    pub(super) wanted: Vec<String>,
    pub(super) constraints: Vec<String>,
    /// Every line but comments, with no path of this machine.
    pub(super) as_written: Vec<String>,
    /// What was read, which bounds files that include one another.
    included: Vec<PathBuf>,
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
                *last = last.trim_end_matches('\\').to_owned() + &line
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
            self.as_written.push(line.clone());
            let refuse =
                |why: &str, remedy: &str| Err(Error::new(format!("`{line}` {why}"), remedy));
            if !line.starts_with('-') {
                let Some(requirement) = as_wheel(&line, folder) else {
                    return refuse(
                        "would have to be built, and only wheels are taken",
                        "fetch it as a `git`, `url` or `path` source, and build it in a step with `pip wheel`",
                    );
                };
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
                    if self.included.len() < MAX_FILES =>
                {
                    let path = folder.join(file);
                    self.included.push(path.clone());
                    self.add(
                        &files.read(&path)?,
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
