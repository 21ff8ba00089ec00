//! Finds the files that say what a project's environment holds. A lock comes before any list.

use mlb_fetchers::{Environment, package_name};
use toml::Value;

use super::compilers::has_c_or_cpp;
use super::draft::Draft;
use super::package::Package;
use super::pyproject::Pyproject;
use super::survey::Survey;
use crate::error::Result;

pub(super) const PIXI_LOCK: &str = "pixi.lock";
pub(super) const POETRY_LOCK: &str = "poetry.lock";
pub(super) const UV_LOCK: &str = "uv.lock";
const CONDA_LOCKS: [&str; 2] = [PIXI_LOCK, "conda-lock.yml"];
const PYTHON_LOCKS: [&str; 3] = [UV_LOCK, POETRY_LOCK, "pylock.toml"];
const ENVIRONMENTS: [&str; 2] = ["environment.yml", "environment.yaml"];
const REQUIREMENTS: &str = "requirements.txt";
/// The line of a requirements file that stands for the project's own dependencies.
pub(super) const OF_PYPROJECT: &str = "-r pyproject.toml";

/// The field `pypi` of a source.
#[derive(Clone)]
pub(super) enum Pypi {
    Lock(&'static str),
    /// Lines of a requirements file.
    Lines(Vec<String>),
}

impl Pypi {
    pub(super) fn write(&self, draft: &mut Draft, survey: &mut Survey) {
        let lines = match self {
            Self::Lock(file) => {
                draft.value("pypi", file);
                return;
            }
            Self::Lines(lines) => lines,
        };
        if lines.iter().any(|line| !line.contains("${") && mlb_store::redact(line) != *line) {
            survey.note(
            "a URL in the recipe holds a login; move that to ~/.netrc before you commit mlb.toml",
        );
        }
        match lines.first().filter(|_| lines.len() == 1).and_then(|line| line.strip_prefix("-r ")) {
            // Without `./`, the folder could be taken for a source of that name.
            Some(file) if file.find('/') > Some(0) => draft.value("pypi", &format!("./{file}")),
            Some(file) => draft.value("pypi", file),
            None => draft.list("pypi", lines),
        };
    }
}

pub(super) struct Dependencies {
    /// The project's own conda file, which brings its Python.
    pub(super) conda: Option<&'static str>,
    pub(super) pypi: Option<Pypi>,
    /// The text of all these files, and the package's own list.
    text: String,
    /// Whether some are known to have no wheel, and may so need a compiler.
    pub(super) need_building: bool,
}

impl Dependencies {
    pub(super) fn find(
        survey: &mut Survey,
        pyproject: &Pyproject,
        package: Option<&Package>,
    ) -> Result<Self> {
        let kinds = [&CONDA_LOCKS[..], &PYTHON_LOCKS, &ENVIRONMENTS, &[REQUIREMENTS]].concat();
        let file = survey.find(&kinds);
        let listed =
            package.and_then(|package| package.dependencies.as_deref()).unwrap_or_default();
        let text = file.map_or(Ok(String::new()), |file| survey.text_of(file))?
            + "\n"
            + &listed.join("\n");
        let own = package.map(|package| own_lines(survey, pyproject, package)).unwrap_or_default();
        let (conda, pypi) = match file {
            Some(lock) if CONDA_LOCKS.contains(&lock) => (Some(lock), Pypi::Lines(Vec::new())),
            Some(lock) if PYTHON_LOCKS.contains(&lock) => (None, Pypi::Lock(lock)),
            Some(REQUIREMENTS) => {
                let line = format!("-r {REQUIREMENTS}");
                let others = own.into_iter().filter(|other| *other != line);
                (None, Pypi::Lines([line.clone()].into_iter().chain(others).collect()))
            }
            Some(file) => {
                let lines = if listed.is_empty() { &own } else { listed };
                (Some(file), Pypi::Lines(lacking_in(survey, file, lines)?))
            }
            None => (None, Pypi::Lines(own)),
        };
        for other in kinds.into_iter().filter(|other| Some(*other) != file && !text.contains(other))
        {
            if let Some(file) = file.filter(|_| survey.has(other)) {
                survey.note(format_args!("{other} is left out, as {file} says what to install"));
            }
        }
        if file != Some(PIXI_LOCK) && (survey.has("pixi.toml") || pyproject.has("tool.pixi")) {
            survey.note("pixi's packages are read only from its lock; run `pixi lock`, remove mlb.toml and run mlb init again");
        }
        let need_building = match pypi {
            Pypi::Lock(lock) => lacks_wheels(survey, &Pyproject::read(survey, lock)?),
            Pypi::Lines(_) => ["git+", "--no-binary"].iter().any(|mark| text.contains(mark)),
        };
        let pypi =
            Some(pypi).filter(|pypi| !matches!(pypi, Pypi::Lines(lines) if lines.is_empty()));
        Ok(Self { conda, pypi, text, need_building })
    }

    /// Whether the files name a package.
    pub(super) fn mention(&self, package: &str) -> bool {
        let words = self.text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c));
        // A lock of conda packages has only file names, in which a version follows the name.
        let is_version =
            |rest: &str| rest.strip_prefix('-').is_some_and(|it| it.starts_with(char::is_numeric));
        let name = |word| if word == "pytorch" { "torch" } else { word };
        words
            .filter_map(|word| name(word).strip_prefix(package))
            .any(|rest| rest.is_empty() || is_version(rest))
    }
}

/// The lines that give a package's own dependencies. A file is named where it can be, so that edits count.
fn own_lines(survey: &mut Survey, pyproject: &Pyproject, package: &Package) -> Vec<String> {
    match &package.dependencies {
        Some(lines) if !pyproject.has("project") || pyproject.is_dynamic("dependencies") => {
            lines.clone()
        }
        _ if survey.found.contains(&Pyproject::FILE) => vec![OF_PYPROJECT.into()],
        // Only building the project tells what it needs.
        _ => vec![".".into()],
    }
}

/// Those of a package's requirements that an `environment.yml` does not name.
fn lacking_in(survey: &Survey, file: &str, lines: &[String]) -> Result<Vec<String>> {
    let environment = Environment::from_yaml(&survey.read(file)?.text)
        .map_err(|error| survey.error_in(file, error.into_parts().0))?;
    let specs = environment.specs.iter().filter_map(|spec| spec.rsplit("::").next());
    let names = specs.chain(environment.pip.iter().map(String::as_str)).map(package_name);
    let names =
        Vec::from_iter(names.map(|name| if name == "pytorch" { "torch".into() } else { name }));
    let is_lacking = |line: &&String| match line.starts_with(['-', '.']) {
        true => !environment.pip.contains(line),
        false => !names.contains(&package_name(line)),
    };
    Ok(lines.iter().filter(is_lacking).cloned().collect())
}

/// Whether a lock has a package without any wheel. A folder counts only if the project has C or C++.
fn lacks_wheels(survey: &Survey, lock: &Pyproject) -> bool {
    let has_native_code = has_c_or_cpp(survey);
    let packages = lock.get("package").or(lock.get("packages")).and_then(Value::as_array);
    packages.into_iter().flatten().any(|package| {
        let source = package.get("source").map(Value::to_string).unwrap_or_default();
        match ["editable", "virtual", "directory"].iter().any(|kind| source.contains(kind)) {
            true => has_native_code && !source.contains(r#"= ".""#),
            false => !package.to_string().contains(".whl"),
        }
    })
}
