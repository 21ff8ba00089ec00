//! Writes the sources and steps of a Python project's environment, `env`, and of its tests.

use super::dependencies::{OF_PYPROJECT, PIXI_LOCK, Pypi};
use super::draft::Draft;
use super::package::Wheel;
use super::platform::{Platform, tools};
use super::python::{Interpreter, PythonProject};
use super::survey::Survey;
use super::test_suite::{TestNeeds, TestSuite};
use super::wheel_steps::write_version_probe;

/// What a build outside mlb leaves in a project. The `code` source excludes it.
const BUILD_LEFTOVERS: [&str; 4] = ["__pycache__", "/dist", "/build/lib*", "/build/temp.*"];
pub(super) const PYTEST: &str = r#"python -m pytest --junit-xml="$out/junit.xml""#;

impl PythonProject {
    pub(super) fn write(&self, draft: &mut Draft, survey: &mut Survey) {
        if !self.members.is_empty() {
            return self.write_workspace(draft, survey);
        }
        if self.wheel.as_ref().is_some_and(|wheel| wheel.version_variable.is_some()) {
            write_version_probe(draft);
        }
        if self.wheel.is_some() || self.tests.is_some() {
            code_source(draft, survey);
        }
        self.platform.write_sources(draft, survey, self.compilers.as_ref());

        // Each step extends the one before it, and the last is `env`. An export takes the root of that one.
        let has_toolchain = self.platform == Platform::Pinned && self.compilers.is_some();
        let ends_apart = self.wheel.is_some() || has_toolchain;
        let (python, deps) = match (&self.dependencies.pypi, ends_apart) {
            (None, false) => ("env", "env"),
            (None, true) => ("python", "python"),
            (Some(_), false) => ("python", "env"),
            (Some(_), true) => ("python", "deps"),
        };
        self.python_step(draft, survey, python);
        if let Some(pypi) = &self.dependencies.pypi {
            self.deps_step(draft, survey, pypi, deps);
        }
        if let Some(wheel) = &self.wheel {
            self.wheel_steps(draft, survey, wheel, deps);
            let comment =
                "The package, installed. A step with inputs = [\"env\"] has its python on PATH.";
            draft.section("step", "env", comment).value("extends", deps);
            self.platform.equip(draft, survey, None).list("install", &["wheel"]);
        } else if ends_apart {
            let comment =
                "The same files on the small system, so that an export holds no compiler.";
            draft.section("step", "env", comment).value("extends", deps);
            self.platform.equip(draft, survey, None).run("true");
        }
        if let Some(tests) = &self.tests {
            self.test_steps(draft, survey, tests);
        }
    }

    pub(super) fn python_step(&self, draft: &mut Draft, survey: &mut Survey, name: &str) {
        let about_pins = "Packages are pinned in mlb.lock, so commit that. `mlb lock --update` moves on to newer ones.";
        // Only the project's own file can have Python packages that need building.
        let compilers = match &self.interpreter {
            Interpreter::Host => {
                let comment =
                    "`tools` names programs of this machine; a step runs again when they change.";
                draft.section("step", name, comment);
                tools(draft, survey, &["python3"]).run(r#"python3 -m venv "$out""#);
                return;
            }
            Interpreter::CondaSpec(spec) => {
                draft.section("source", "conda-packages", about_pins).list("conda", &[spec]);
                None
            }
            Interpreter::CondaFile(file) => {
                draft.section("source", "conda-packages", about_pins).value("conda", file);
                self.compilers.as_ref()
            }
        };
        draft.section(
            "step",
            name,
            "`install` makes an environment. Each package is cached on its own.",
        );
        self.platform.equip(draft, survey, compilers).list("install", &["conda-packages"]);
    }

    pub(super) fn deps_step(
        &self,
        draft: &mut Draft,
        survey: &mut Survey,
        pypi: &Pypi,
        name: &str,
    ) {
        let is_reference = |line: &String| line.starts_with("-r ") || line == ".";
        let (comment, has_choices) = match pypi {
            Pypi::Lock(_) => {
                ("The project's own lock decides the versions, and mlb.lock follows it.", true)
            }
            Pypi::Lines(lines) if lines.iter().all(is_reference) => (
                "Resolved once and pinned in mlb.lock. Later edits to the project's files take effect.",
                lines.iter().any(|line| line == OF_PYPROJECT),
            ),
            Pypi::Lines(_) => {
                ("A copy of the project's dependencies: change them here too.", false)
            }
        };
        pypi.write(draft.section("source", "wheels", comment), survey);
        if !self.members.is_empty() {
            draft.line("workspace = true  # what all members need, without the members");
        }
        if has_choices {
            draft.choices("extras", &self.extras).choices("groups", &self.groups);
        }
        let comment = "`extends` is like FROM: $out starts as a copy of that step's output.";
        draft.section("step", name, comment).value("extends", "python");
        self.platform.equip(draft, survey, self.compilers.as_ref()).list("install", &["wheels"]);
        match self.platform {
            _ if self.compilers.is_some() => draft,
            Platform::Pinned => draft.comment("To compile a package that has no wheel, give it a source with system = [\"gcc\", \"gxx\"]:\npackage.NAME.root = \"SOURCE\""),
            Platform::Host => draft.comment("To compile a package that has no wheel:\ntools = [\"gcc\", \"g++\"]"),
        };
    }

    fn test_steps(&self, draft: &mut Draft, survey: &mut Survey, tests: &TestSuite) {
        let comment = "What the tests need. It stays out of `env`.";
        let compilers = self.compilers.as_ref();
        // The wheel comes last, since a package for tests may depend on a release of this very project.
        let wheel = self.wheel.as_ref().map(|_| "wheel");
        let with_wheel = |source| Vec::from_iter([source].into_iter().chain(wheel));
        match &tests.needs {
            Some(TestNeeds::Packages { pypi, extras, groups }) => {
                pypi.write(draft.section("source", "test-wheels", comment), survey);
                draft.list("extras", extras).list("groups", groups);
                draft.section("step", "test-env", "").value("extends", "env");
                self.platform
                    .equip(draft, survey, compilers)
                    .list("install", &with_wheel("test-wheels"));
            }
            Some(TestNeeds::PixiEnvironment(name)) => {
                draft.section("source", "test-packages", comment).value("conda", PIXI_LOCK);
                draft.value("environment", name).section("step", "test-env", "");
                self.platform
                    .equip(draft, survey, compilers)
                    .list("install", &with_wheel("test-packages"));
            }
            None => {}
        }
        draft.section(
            "step",
            "test",
            "Tests that have passed run again only when something that they see has changed.",
        );
        let env = if tests.needs.is_some() { "test-env" } else { "env" };
        self.platform.equip(draft, survey, None).list("inputs", &[env]).value("workdir", "code");
        draft.run(&test_script(survey, tests, self.wheel.as_ref()));
    }
}

pub(super) fn test_script(survey: &Survey, tests: &TestSuite, wheel: Option<&Wheel>) -> String {
    let folder = tests.folder.filter(|_| !tests.has_testpaths);
    let plain = Vec::from_iter([PYTEST].into_iter().chain(folder)).join(" ");
    let module = wheel.filter(|wheel| wheel.compilers.is_some()).map(|wheel| &wheel.module);
    let Some(module) =
        module.filter(|it| !it.is_empty() && survey.has(format!("{it}/__init__.py")))
    else {
        return plain;
    };
    let removal =
        format!("rm -r ./{module}  # in a throwaway copy; it would hide the compiled package");
    match tests.folder {
        Some(_) => format!("{removal}\n{plain}"),
        None => format!("{removal}\n{PYTEST} --pyargs {module}"),
    }
}

/// The pattern that matches just this path of a source.
pub(super) fn pattern_of(path: &str) -> String {
    let escape = |c: char| if r"\*?[]{} ".contains(c) { format!(r"\{c}") } else { c.into() };
    format!("/{}", path.chars().map(escape).collect::<String>())
}

/// Patterns for what builds and environments outside mlb have left in a project.
pub(super) fn leftovers(survey: &Survey) -> Vec<String> {
    let environments = survey.environments().into_iter().map(|name| pattern_of(&name));
    BUILD_LEFTOVERS.map(String::from).into_iter().chain(environments).collect()
}

fn code_source(draft: &mut Draft, survey: &Survey) {
    draft.section("source", "code", "Your files, without what .gitignore names. Exclude data, and all else that the build ignores.");
    draft.value("path", ".").list("exclude", &leftovers(survey));
}
