//! Requirements files, flattened into one list that uv can read from anywhere.

use std::path::{Path, PathBuf};

use pep440_rs::{Version, VersionSpecifiers};

use super::choice::{Choice, Located};
use super::files::Files;
use super::pyproject::{self, Pyproject};
use super::solver::Held;
use crate::Error;
use crate::error::Result;
use crate::http::file_url;
use crate::pin::Package;
use crate::python::names::{is_in_name, normal_name, package_name};
use crate::python::target::Target;

const MAX_FILES: usize = 200;
/// The options that say where packages are.
const INDEX_OPTIONS: [&str; 6] =
    ["--index-url", "--extra-index-url", "--find-links", "--no-index", "--trusted-host", "--pre"];
/// The options that say which files may be taken. `--use-feature` changes only how pip works inside.
const OTHER_OPTIONS: [&str; 5] =
    ["--only-binary", "--no-binary", "--prefer-binary", "--require-hashes", "--use-feature"];
/// Those that uv takes from a file. mlb sees to the others.
const FOR_UV: [&str; 6] = [
    "--index-url",
    "--extra-index-url",
    "--find-links",
    "--no-index",
    "--only-binary",
    "--no-binary",
];
const ARCHIVES: [&str; 5] = [".whl", ".tar.gz", ".zip", ".tgz", ".tar.bz2"];

/// One item of the text whose digest goes into a source's spec.
#[derive(Clone, Debug)]
pub(super) enum Term {
    Line(String),
    /// The sha256 of a wheel that is named by its path.
    DigestOf(PathBuf),
}

/// What the project's own lock has settled.
#[derive(Debug)]
pub(super) enum Locked {
    No,
    Choices(Vec<Choice>),
    /// The `uv.lock` in this folder, which uv itself reads.
    ByUv(PathBuf),
}

/// The Python packages that a source asks for.
#[derive(Debug)]
pub(super) struct Wheels {
    pub(super) requirements: Requirements,
    pub(super) locked: Locked,
    pub(super) target: Target,
    pub(super) deps: bool,
    /// Whether a step installs them, and does not merely see their files.
    pub(super) are_installed: bool,
    pub(super) extras: Vec<String>,
    /// `None` stands for the default of the project's own tool.
    pub(super) groups: Option<Vec<String>>,
    pub(super) is_whole_workspace: bool,
    /// The folder from which the source was loaded. The paths in its pin start there.
    pub(super) folder: PathBuf,
    pub(super) files: Files,
    /// The `pyproject.toml` that the list is or belongs to, or an empty one.
    pub(super) project: Pyproject,
    /// What conda has installed in the environment. As with pip, those versions stay where they can.
    pub(super) installed: Vec<Held>,
}

impl Wheels {
    /// The folder whose settings for uv apply, if that is not the recipe's.
    pub(super) fn project_folder(&self) -> Option<&Path> {
        match &self.locked {
            Locked::ByUv(folder) => Some(folder),
            _ => self.requirements.projects.first()?.parent(),
        }
    }

    /// Whether the list may lead to a local project whose build tells its dependencies.
    pub(super) fn may_ask_folders(&self) -> bool {
        let Requirements { wanted, projects, .. } = &self.requirements;
        let is_folder = |line: &String| line.contains("file://") && !line.contains(".whl");
        let is_open = self.project.is_dynamic("dependencies")
            || self.project.is_dynamic("optional-dependencies")
            || self.project.at(&["tool", "uv", "sources"]).is_some();
        wanted.iter().any(is_folder) || (is_open && !projects.is_empty())
    }

    /// Whether a project's file may be taken.
    pub(super) fn accepts(&self, name: &str, file: &Located) -> bool {
        let is_listed = |option| {
            let names = self.requirements.values_of(option).flat_map(|list| list.split(','));
            let is_this = |it: &str| normal_name(it.trim()) == normal_name(name);
            names.fold((false, false), |(for_all, by_name), it| match it {
                ":none:" => (false, false),
                _ => (for_all || it == ":all:", by_name || is_this(it)),
            })
        };
        // A project's name in one option wins over `:all:` in the other.
        let ((none_for_all, none), (_, only)) =
            (is_listed("--no-binary"), is_listed("--only-binary"));
        let must_build = none || (none_for_all && !only) || self.project.uv_says("no-binary", name);
        let hashes = self.requirements.hashes_of(&normal_name(name));
        let has_hash = file
            .sha256
            .as_ref()
            .is_none_or(|it| hashes.is_empty() || hashes.contains(&it.to_string()));
        has_hash && !(must_build && file.file.ends_with(".whl"))
    }
}

#[derive(Debug, Default)]
pub(super) struct Requirements {
    /// The lines that are options, as name and value.
    pub(super) options: Vec<(String, String)>,
    pub(super) wanted: Vec<String>,
    constraints: Vec<String>,
    /// The `pyproject.toml` files whose dependencies are wanted. uv reads them, with their `tool.uv`.
    pub(super) projects: Vec<PathBuf>,
    of_projects: Vec<String>,
    /// Whether the lines stand for a `poetry.lock`, which no setting of the user's may change.
    pub(super) is_from_lock: bool,
    /// The names and URLs of the indexes in a `poetry.lock`.
    pub(super) named_indexes: Vec<(String, String)>,
    /// Every line as it was written, without comments. Unlike `wanted`, it holds no path of this machine.
    pub(super) as_written: Vec<Term>,
    /// Those of `as_written` that name an index, a URL or a local wheel.
    pub(super) origins: Vec<Term>,
    /// How many files were included so far. The count stops files that include one another.
    files_included: usize,
}

/// Where a text of requirements comes from.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    /// The file, unless the lines are the recipe's own.
    pub(super) file: Option<&'a Path>,
    /// The folder in which pip would be run.
    pub(super) workdir: &'a Path,
    pub(super) files: &'a Files,
    pub(super) are_constraints: bool,
}

impl Context<'_> {
    fn folder(&self) -> &Path {
        self.file.and_then(Path::parent).unwrap_or(self.workdir)
    }

    /// pip takes a package's path from where it runs. One that is not there is taken from the file's folder.
    fn locate(&self, path: &str) -> PathBuf {
        Some(self.workdir.join(path))
            .filter(|it| it.exists())
            .unwrap_or_else(|| self.folder().join(path))
    }
}

/// The lines of a file with their numbers, without comments, and joined where they end in a backslash.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let words = |line: &str| {
        let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        Vec::from_iter(words).join(" ")
    };
    let mut lines: Vec<(usize, String)> = Vec::new();
    for (number, line) in (1..).zip(text.lines().map(words)) {
        match lines.last_mut() {
            Some((_, last)) if last.ends_with('\\') => {
                *last = format!("{} {line}", last.trim_end_matches(['\\', ' ']))
            }
            _ => lines.push((number, line)),
        }
    }
    let lines = lines
        .into_iter()
        .map(|(number, line)| (number, line.trim_end_matches(['\\', ' ']).to_owned()));
    lines.filter(|(_, line)| !line.is_empty()).collect()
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

/// A line may have several options. Those after a requirement belong to it.
fn one_option_each(line: &str) -> Vec<&str> {
    let has_only_options = line.starts_with('-') && option(line).0 != "--editable";
    let starts = line.match_indices(" -").map(|(at, _)| at + 1).filter(|_| has_only_options);
    let bounds = Vec::from_iter([0].into_iter().chain(starts).chain([line.len()]));
    bounds.windows(2).map(|pair| line[pair[0]..pair[1]].trim_end()).collect()
}

impl Requirements {
    pub(super) fn add(&mut self, text: &str, context: Context) -> Result<()> {
        for (number, line) in logical_lines(text) {
            self.as_written.push(Term::Line(line.clone()));
            for part in one_option_each(&line) {
                let Err((why, remedy)) = self.add_line(part, context)? else { continue };
                let place = context.file.map(|file| format!("{}:{number}: ", file.display()));
                return Err(Error::new(
                    format!("{}`{line}` {why}", place.unwrap_or_default()),
                    remedy,
                ));
            }
        }
        Ok(())
    }

    /// The inner error says why the line itself is refused, and what to do.
    fn add_line(
        &mut self,
        line: &str,
        context: Context,
    ) -> Result<Result<(), (&'static str, &'static str)>> {
        let (name, value) = if line.starts_with('-') { option(line) } else { ("", line) };
        if line.contains("://") || INDEX_OPTIONS.contains(&name) {
            self.origins.push(Term::Line(line.into()));
        } else if line.contains("${") {
            return Ok(Err((
                "depends on a variable, which the lock cannot see",
                "list the requirement in the recipe, with a param",
            )));
        }
        match name {
            "" | "--editable"
                if value.split(' ').any(|it| it.starts_with('-') && !it.starts_with("--hash")) =>
            {
                return Ok(Err((
                    "has an option that mlb does not honour",
                    "set the build's variables in `package.NAME.env` of the step that installs",
                )));
            }
            // What a step installs cannot follow later edits, so an editable project is installed as any other.
            "" | "--editable" => {
                let (requirement, path) = with_absolute_path(value, name == "--editable", context);
                if path.is_none() && !is_requirement(value) {
                    return Ok(Err(("is not a requirement", "correct it")));
                }
                if let Some(path) = path {
                    if path.extension().is_some_and(|it| it == "whl") {
                        self.as_written.push(Term::DigestOf(path));
                        self.origins.extend(self.as_written.last().cloned());
                    } else if context.files.root.is_some() {
                        context.files.check(&path)?;
                    }
                }
                if context.are_constraints { &mut self.constraints } else { &mut self.wanted }
                    .push(requirement);
            }
            "--requirement" | "--constraint" if value.contains("://") => {
                return Ok(Err((
                    "names a file that could change unnoticed",
                    "copy it into the project, or fetch it as a `url` source",
                )));
            }
            "--requirement" | "--constraint" if self.files_included >= MAX_FILES => {
                return Ok(Err((
                    "is one of files that include each other without end",
                    "remove it",
                )));
            }
            "--requirement" if pyproject::is_one(value.as_ref()) && !context.are_constraints => {
                self.add_project(&context.folder().join(value), context.files)?;
            }
            "--requirement" | "--constraint" => {
                let file = &context.folder().join(value);
                self.files_included += 1;
                let are_constraints = context.are_constraints || name == "--constraint";
                self.add(
                    &context.files.read(file)?,
                    Context { file: Some(file), are_constraints, ..context },
                )?;
            }
            "--find-links" if !value.contains("://") => {
                self.options.push((name.into(), file_url(&context.folder().join(value))))
            }
            _ if INDEX_OPTIONS.contains(&name) || OTHER_OPTIONS.contains(&name) => {
                self.options.push((name.into(), value.into()))
            }
            _ => return Ok(Err(("is not an option of a requirements file", "correct it"))),
        }
        Ok(Ok(()))
    }

    pub(super) fn add_project(&mut self, file: &Path, files: &Files) -> Result<()> {
        let file = files.check(file)?;
        for line in Pyproject::in_folder(file.parent().unwrap_or(&file), files)?.dependencies() {
            let line = Vec::from_iter(line.split_whitespace()).join(" ");
            self.origins.extend(line.contains("://").then(|| Term::Line(line.clone())));
            self.as_written.push(Term::Line(line.clone()));
            self.of_projects.push(line);
        }
        self.projects.push(file);
        Ok(())
    }

    pub(super) fn use_index(&mut self, index: &str) {
        self.options.retain(|(name, _)| name != "--index-url");
        self.options.insert(0, ("--index-url".into(), index.into()));
    }

    pub(super) fn values_of(&self, option: &str) -> impl Iterator<Item = &str> {
        self.options.iter().filter(move |(name, _)| name == option).map(|(_, value)| value.as_str())
    }

    /// Without their hashes, which uv takes only for what is wanted.
    pub(super) fn constraints(&self) -> impl Iterator<Item = &str> {
        self.constraints.iter().filter_map(|line| line.split(" --hash").next())
    }

    /// All that the list itself asks for.
    pub(super) fn all_lines(&self) -> Vec<String> {
        [&self.wanted[..], &self.of_projects].concat()
    }

    /// Whether a line without markers asks for another version of a package.
    pub(super) fn rules_out(&self, package: &Package) -> bool {
        let (project, version) = (package.project(), package.version().map(str::parse::<Version>));
        let lines = self.wanted.iter().chain(&self.of_projects).chain(&self.constraints);
        lines.filter(|line| package_name(line) == project).any(|line| {
            let bounds = bounds_in(line.split(" --").next().unwrap_or(line));
            matches!((bounds.parse::<VersionSpecifiers>(), &version),
                (Ok(bounds), Some(Ok(version))) if !bounds.contains(version))
        })
    }

    /// Every URL in the list.
    pub(super) fn addresses(&self) -> impl Iterator<Item = &str> {
        let lines = self
            .options
            .iter()
            .map(|(_, value)| value)
            .chain(&self.wanted)
            .chain(&self.of_projects);
        let words =
            lines.flat_map(|line| line.split_whitespace()).filter(|word| word.contains("://"));
        // A name and an `@` may stand right before the URL.
        words.map(|word| {
            word.split_once('@')
                .filter(|(name, _)| !name.contains(':'))
                .map_or(word, |(_, url)| url)
        })
    }

    /// A requirements file with these lines, after the options that say where packages are, and
    /// perhaps those that say which of their files may be taken.
    pub(super) fn file_with(&self, lines: &[String], limits_files: bool) -> String {
        let is_taken =
            |name: &str| FOR_UV.contains(&name) && (limits_files || INDEX_OPTIONS.contains(&name));
        let options = self.options.iter().filter(|(name, _)| is_taken(name));
        let options = options.map(|(name, value)| format!("{name} {value}"));
        options.chain(lines.iter().cloned()).map(|line| line + "\n").collect()
    }

    pub(super) fn has_hashes(&self) -> bool {
        self.wanted.iter().chain(&self.constraints).any(|line| line.contains("sha256:"))
    }

    /// The lines about a project that list hashes, in lower case.
    fn hashes_of(&self, project: &str) -> String {
        let with_hashes =
            self.wanted.iter().chain(&self.constraints).filter(|line| line.contains("sha256:"));
        with_hashes
            .filter(|line| package_name(line) == project)
            .map(|line| line.to_ascii_lowercase())
            .collect()
    }

    /// Checks packages against any `--hash` in their requirements. pip does that itself, but uv does not.
    pub(super) fn check_hashes(&self, packages: &[Package]) -> Result<()> {
        let needs_hashes = self.values_of("--require-hashes").next().is_some();
        for package @ Package { file, sha256, .. } in packages.iter().filter(|it| it.is_file()) {
            let hashes = self.hashes_of(&package.project());
            if (needs_hashes || !hashes.is_empty()) && !hashes.contains(&sha256.to_string()) {
                return Err(Error::new(
                    format!("{file} has the sha256 {sha256}, which its requirement does not list"),
                    "check your index, or correct `--hash`",
                ));
            }
        }
        Ok(())
    }

    fn line_naming(&self, package: &Package) -> Option<&str> {
        let names_it = |line: &&String| {
            percent_encoding::percent_decode_str(line).decode_utf8_lossy().contains(&package.file)
        };
        self.wanted.iter().find(names_it)?.split(" --hash").next()
    }

    /// Whether a line has the URL or path of a package's file.
    pub(super) fn names(&self, package: &Package) -> bool {
        self.line_naming(package).is_some()
    }

    /// The line that asks for one pinned package: its URL if it was named by one, or else its version.
    pub(super) fn line_for(&self, package: &Package) -> String {
        self.line_naming(package).map_or_else(|| package.requirement(), str::to_owned)
    }
}

/// The requirement with any local path made a URL, and that path.
fn with_absolute_path(
    line: &str,
    is_editable: bool,
    context: Context,
) -> (String, Option<PathBuf>) {
    let end = [line.find(';'), line.find(" --")].into_iter().flatten().min().unwrap_or(line.len());
    let (subject, rest) = (line[..end].trim(), &line[end..]);
    let (name, path) =
        subject.split_once('@').map_or(("", subject), |(name, path)| (name, path.trim()));
    let (path, extras) =
        path.split_at(path.rfind('[').filter(|_| path.ends_with(']')).unwrap_or(path.len()));
    let path = path.strip_prefix("file:").unwrap_or(path);
    let is_path = is_editable
        || !name.is_empty()
        || path.contains('/')
        || path.starts_with('.')
        || ARCHIVES.iter().any(|it| path.ends_with(it));
    if subject.contains("://") || !is_path {
        return (line.into(), None);
    }
    let path = context.locate(path);
    let name = if name.is_empty() || path.extension().is_some_and(|it| it == "whl") {
        String::new()
    } else {
        format!("{name} @ ")
    };
    (format!("{name}{}{extras} {rest}", file_url(&path)), Some(path))
}

/// Whether a line could be a requirement. uv is the judge of the rest, but cannot name the line's file.
fn is_requirement(line: &str) -> bool {
    let subject =
        line.split([';', '@']).next().and_then(|it| it.split(" --").next()).unwrap_or(line);
    let is_bound = |bound: &str| {
        let version = bound.trim_start_matches(['<', '>', '=', '!', '~']);
        let is_version = version.trim().chars().all(|c| is_in_name(c) || "*+!".contains(c));
        bound.is_empty()
            || (!["", "="].contains(&&bound[..bound.len() - version.len()]) && is_version)
    };
    line.contains("://") || bounds_in(subject).split(',').map(str::trim).all(is_bound)
}

/// What follows a requirement's name and extras.
fn bounds_in(requirement: &str) -> &str {
    let rest = requirement.trim_start_matches(is_in_name).rsplit(']').next().unwrap_or_default();
    rest.trim_matches(['(', ')', ' '])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistyped_requirements_are_told_from_odd_ones() {
        for line in [
            "a",
            "a [x, y] (>= 1.0, != 1.5.*)",
            "a===1+cpu; os_name == 'x'",
            "a==1 --hash=sha256:0",
            "a>1,",
        ] {
            assert!(is_requirement(line), "{line}");
        }
        for line in ["a=1", "a >= = 1", "pip install a", "a 1.0", "a>1 <2", "<<<<<<< HEAD x"] {
            assert!(!is_requirement(line), "{line}");
        }
    }
}
