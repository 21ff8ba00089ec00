//! Finds a project's tests, and the packages that they need.

use std::path::PathBuf;

use toml::Value;

use super::dependencies::{Dependencies, OF_PYPROJECT, PIXI_LOCK, POETRY_LOCK, Pypi, UV_LOCK};
use super::pyproject::Pyproject;
use super::survey::Survey;
use crate::error::Result;

const PYTEST: &str = "pytest";
/// What projects call their tests' folder, extra, group or environment.
const NAMES: [&str; 3] = ["tests", "test", "testing"];
const REQUIREMENTS: [&str; 9] = [
    "requirements-test.txt",
    "requirements_test.txt",
    "test-requirements.txt",
    "requirements/test.txt",
    "requirements/tests.txt",
    "tests/requirements.txt",
    "requirements-dev.txt",
    "requirements_dev.txt",
    "dev-requirements.txt",
];
const SETTINGS: [&str; 4] = [Pyproject::FILE, "pytest.ini", "setup.cfg", "tox.ini"];

pub(super) struct TestSuite {
    /// The folder at the top of the project that holds the tests, if there is one.
    pub(super) folder: Option<&'static str>,
    /// Whether pytest's settings say where the tests are.
    pub(super) has_testpaths: bool,
    /// What the tests need beside the project's environment.
    pub(super) needs: Option<TestNeeds>,
}

pub(super) enum TestNeeds {
    Packages { pypi: Pypi, extras: Vec<String>, groups: Vec<String> },
    PixiEnvironment(String),
}

impl TestSuite {
    pub(super) fn find(
        survey: &Survey,
        pyproject: &Pyproject,
        dependencies: &Dependencies,
    ) -> Result<Option<Self>> {
        let is_test = |file: &&PathBuf| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            name.ends_with("_test.py") || name.starts_with("test_") && name.ends_with(".py")
        };
        // A project in a subfolder has dependencies of its own, which `env` may lack.
        let is_own = |file: &&PathBuf| {
            let mut folders = file.ancestors().skip(1).filter(|it| !it.as_os_str().is_empty());
            !folders.any(|folder| survey.has(folder.join(Pyproject::FILE)))
        };
        let tests = Vec::from_iter(survey.files().iter().filter(is_test).filter(is_own));
        if tests.is_empty() {
            return Ok(None);
        }
        let has_testpaths =
            |file: &&str| survey.text_of(file).is_ok_and(|it| it.contains("testpaths"));
        Ok(Some(Self {
            folder: NAMES.into_iter().find(|name| tests.iter().any(|file| file.starts_with(name))),
            has_testpaths: SETTINGS.iter().any(has_testpaths),
            needs: needs(survey, pyproject, dependencies)?,
        }))
    }
}

fn has_pytest(list: &Value) -> bool {
    list.to_string().contains(PYTEST)
}

/// Of these extras or groups, the one that is named for tests, or else the first that has pytest.
fn for_tests<'a>(lists: &[(&'a str, &'a Value)]) -> Option<(&'a str, &'a Value)> {
    let named = lists.iter().find(|(name, _)| NAMES.contains(name));
    named.or_else(|| lists.iter().find(|(_, list)| has_pytest(list))).copied()
}

pub(super) fn needs(
    survey: &Survey,
    pyproject: &Pyproject,
    dependencies: &Dependencies,
) -> Result<Option<TestNeeds>> {
    if dependencies.conda == Some(PIXI_LOCK) {
        let pixi = Pyproject::read(survey, "pixi.toml")?;
        let all =
            [pixi.entries("environments"), pyproject.entries("tool.pixi.environments")].concat();
        let mut names = NAMES.into_iter().chain(["dev"]);
        if let Some(name) = names.find(|name| all.iter().any(|(found, _)| found == name)) {
            return Ok(Some(TestNeeds::PixiEnvironment(name.into())));
        }
    }
    let lock = if let Some(Pypi::Lock(lock)) = dependencies.pypi { Some(lock) } else { None };
    let group = for_tests(&pyproject.groups(lock == Some(POETRY_LOCK)));
    let extra =
        for_tests(&pyproject.extras()).filter(|(name, _)| group.is_none() || NAMES.contains(name));
    let [extras, groups] =
        [extra, group].map(|it| Vec::from_iter(it.map(|(name, _)| name.to_owned())));
    let is_chosen = extra.is_some() || group.is_some();

    let mut lines = match &dependencies.pypi {
        Some(Pypi::Lock(lock @ (UV_LOCK | POETRY_LOCK)))
            if is_chosen && dependencies.mention(PYTEST) =>
        {
            let is_there =
                extra.is_none() && groups.iter().all(|it| is_default(pyproject, lock, it));
            return Ok((!is_there).then_some(TestNeeds::Packages {
                pypi: Pypi::Lock(lock),
                extras,
                groups,
            }));
        }
        // They are resolved again with the tests' packages, so that they still hold.
        Some(Pypi::Lines(lines)) => lines.clone(),
        _ => Vec::new(),
    };
    if is_chosen && lines.iter().any(|line| line == OF_PYPROJECT) {
        let has_pytest = extra.into_iter().chain(group).any(|(_, list)| has_pytest(list));
        lines.extend((!has_pytest).then(|| PYTEST.into()));
        return Ok(Some(TestNeeds::Packages { pypi: Pypi::Lines(lines), extras, groups }));
    }
    let file = REQUIREMENTS.into_iter().find(|file| survey.has(file));
    if file.is_none() && dependencies.mention(PYTEST) {
        return Ok(None);
    }
    lines.extend(file.map(|file| format!("-r {file}")).into_iter().chain([PYTEST.into()]));
    Ok(Some(TestNeeds::Packages {
        pypi: Pypi::Lines(lines),
        extras: Vec::new(),
        groups: Vec::new(),
    }))
}

/// Whether the lock's own tool installs a group without being asked.
fn is_default(pyproject: &Pyproject, lock: &str, group: &str) -> bool {
    if lock == POETRY_LOCK {
        let is_optional = pyproject.get(&format!("tool.poetry.group.{group}.optional"));
        return is_optional.and_then(Value::as_bool) != Some(true);
    }
    let defaults = pyproject.texts("tool.uv.default-groups").unwrap_or_else(|| vec!["dev".into()]);
    defaults.iter().any(|name| name == group || name == "all")
}
