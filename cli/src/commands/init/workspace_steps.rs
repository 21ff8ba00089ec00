//! Writes the steps of a uv workspace. Each member has its own sources, wheel and tests, so that an edit
//! to one runs only the steps of those that depend on it.

use std::collections::BTreeSet;
use std::path::Path;

use super::dependencies::{Pypi, UV_LOCK};
use super::draft::Draft;
use super::pyproject::Pyproject;
use super::python::PythonProject;
use super::steps::{PYTEST, leftovers, pattern_of, test_script};
use super::survey::Survey;
use super::test_suite::TestNeeds;
use super::wheel_steps::{BUILD, BuildNeeds, WheelNames, write_version_probe};
use super::workspace::Member;

/// The files at the top of a workspace that pytest reads when it runs in a member.
const FOR_PYTEST: [&str; 5] =
    ["pyproject.toml", "pytest.ini", "setup.cfg", "tox.ini", "conftest.py"];
const COLLECT_REPORTS: &str =
    r#"for it in /mlb/*-test; do cp "$it/junit.xml" "$out/${it##*/}.xml"; done"#;

impl Member {
    fn step(&self, kind: &str) -> String {
        format!("{}-{kind}", self.name)
    }
}

impl PythonProject {
    pub(super) fn write_workspace(&self, draft: &mut Draft, survey: &mut Survey) {
        let wheels = || self.members.iter().filter_map(|member| member.wheel.as_ref());
        if wheels().any(|wheel| wheel.version_variable.is_some()) {
            write_version_probe(draft);
        }
        self.platform.write_sources(draft, survey, self.compilers.as_ref());
        self.python_step(draft, survey, "python");
        self.deps_step(draft, survey, &Pypi::Lock(UV_LOCK), "deps");
        let for_tests = self.test_sources(draft);

        let mut builders: Vec<BuildNeeds> = Vec::new();
        for needs in wheels().map(|wheel| self.build_needs(wheel)) {
            if !builders.contains(&needs) {
                let [source, step] =
                    ["build-wheels", "builder"].map(|it| numbered(it, builders.len()));
                self.build_env_step(draft, survey, &needs, [&source, &step, "deps"]);
                builders.push(needs);
            }
        }
        self.templates(draft, survey);
        for member in &self.members {
            let needs = member.wheel.as_ref().map(|wheel| self.build_needs(wheel));
            let builder = builders.iter().position(|it| Some(it) == needs.as_ref());
            self.member_steps(draft, survey, member, (builder.unwrap_or(0), &for_tests));
        }

        let comment = "All members, installed. `mlb develop` makes each of them editable.";
        draft.section("step", "env", comment).value("use", "env");
        draft.any_list("with.wheels", &self.wheels_of(|_| true));
        if !for_tests.is_empty() {
            draft
                .section("step", "dev", "The same with what the tests need, for `mlb develop`.")
                .value("extends", "env");
            self.platform.equip(draft, survey, self.compilers.as_ref()).list("install", &for_tests);
        }
        let tested = self.members.iter().filter(|member| member.tests.is_some());
        if let tests @ [_, ..] = &*Vec::from_iter(tested.map(|member| member.step("test"))) {
            draft.section("step", "test", "The tests of all members.");
            self.platform.equip(draft, survey, None).list("inputs", tests).run(COLLECT_REPORTS);
        }
    }

    pub(super) fn wheels_of(&self, is_taken: impl Fn(&Member) -> bool) -> Vec<String> {
        let taken = self.members.iter().filter(|member| member.wheel.is_some() && is_taken(member));
        taken.map(|member| member.step("wheel")).collect()
    }

    /// Gives the names of the sources that have what the tests need beside `deps`.
    fn test_sources(&self, draft: &mut Draft) -> Vec<String> {
        let suites = self.members.iter().filter_map(|member| member.tests.as_ref());
        let (mut all_extras, mut all_groups, mut lacks_pytest) =
            (BTreeSet::new(), BTreeSet::new(), false);
        for needs in suites.flat_map(|suite| suite.needs.iter().chain(&self.shared_test_needs)) {
            match needs {
                TestNeeds::Packages { pypi: Pypi::Lock(_), extras, groups } => {
                    all_extras.extend(extras);
                    all_groups.extend(groups);
                }
                _ => lacks_pytest |= !self.dependencies.mention("pytest"),
            }
        }
        let comment = "What the tests need. It stays out of `env`.";
        if lacks_pytest {
            draft.section("source", "test-wheels", comment).list("pypi", &["pytest"]);
        } else if all_extras.is_empty() && all_groups.is_empty() {
            return Vec::new();
        } else {
            draft
                .section("source", "test-wheels", comment)
                .value("pypi", UV_LOCK)
                .line("workspace = true");
            draft
                .list("extras", &Vec::from_iter(all_extras))
                .list("groups", &Vec::from_iter(all_groups));
        }
        vec!["test-wheels".into()]
    }

    fn templates(&self, draft: &mut Draft, survey: &mut Survey) {
        let comment =
            "A template has the fields of a step, and params. A step takes it with `use`, sets the
                       params in `with`, and may override any field.";
        draft
            .section("template", "wheel", comment)
            .line(r#"params = { code = {}, builder = "builder" }"#);
        self.platform.equip(draft, survey, None).line(r#"inputs = ["${{ builder }}"]"#);
        draft.line(r#"workdir = "${{ code }}""#).run(BUILD);

        draft
            .section("template", "env", "")
            .line("params = { wheels = {} }")
            .value("extends", "deps");
        self.platform.equip(draft, survey, None).line(r#"install = "${{ wheels }}""#);

        if self.members.iter().any(|member| member.tests.is_some()) {
            let comment =
                "Tests that have passed run again only when something that they see has changed.";
            draft.section("template", "test", comment).line("params = { code = {}, env = {} }");
            self.platform.equip(draft, survey, None).line(r#"inputs = ["${{ env }}"]"#);
            draft.line(r#"workdir = "${{ code }}""#).run(PYTEST);
        }
    }

    /// Patterns for the leftovers and the other members in a member's folder.
    fn excluded_from(&self, member: &Member) -> Vec<String> {
        let inner = self.members.iter().filter_map(|other| match &*member.folder {
            _ if other.folder == member.folder || other.folder.starts_with("..") => None,
            "." => Some(&*other.folder),
            own => Path::new(&other.folder).strip_prefix(own).ok()?.to_str(),
        });
        leftovers(&member.survey).into_iter().chain(inner.map(pattern_of)).collect()
    }

    fn member_steps(
        &self,
        draft: &mut Draft,
        survey: &mut Survey,
        member: &Member,
        (builder, for_tests): (usize, &[String]),
    ) {
        if member.wheel.is_none() && member.tests.is_none() {
            return;
        }
        let exclude = self.excluded_from(member);
        let code = member.step("code");
        draft.section("source", &code, "").value("path", &member.folder).list("exclude", &exclude);

        if let Some(wheel) = &member.wheel {
            let build_env = &numbered("builder", builder);
            let names = WheelNames { prefix: &member.step(""), code: &code, build_env };
            self.crates_steps(draft, survey, wheel, &names);
            draft
                .section("step", &member.step("wheel"), "")
                .value("use", "wheel")
                .value("with.code", &code);
            if builder > 0 {
                draft.value("with.builder", build_env);
            }
            if let Some(compilers) = &wheel.compilers {
                self.platform.equip(draft, survey, Some(compilers));
            }
            if let inputs @ [_, _, ..] = &*names.inputs(wheel) {
                draft.list("inputs", inputs);
            }
            self.wheel_settings(draft, wheel, &names);
            if let Some(script) = Some(self.wheel_script(wheel)).filter(|script| script != BUILD) {
                draft.run(&script);
            }
        }
        let Some(tests) = &member.tests else { return };
        let wheels = self.wheels_of(|other| member.test_closure.contains(&other.name));
        draft.section("step", &member.step("env"), "").value("use", "env");
        draft.any_list("with.wheels", &[for_tests, &wheels].concat());
        let workdir = with_shared_settings(draft, survey, member, &exclude).unwrap_or(code);
        draft.section("step", &member.step("test"), "").value("use", "test");
        draft.value("with.code", &workdir).value("with.env", &member.step("env"));
        let script = test_script(&member.survey, tests, member.wheel.as_ref());
        if script.contains('\n') {
            draft.run(&script);
        }
    }
}

/// If the top of the workspace has settings for pytest, writes a source with those and a member, and
/// gives the member's folder in it.
fn with_shared_settings(
    draft: &mut Draft,
    survey: &Survey,
    member: &Member,
    exclude: &[String],
) -> Option<String> {
    let is_read = |file: &&str| {
        survey.text_of(file).is_ok_and(|text| match *file {
            "conftest.py" => !text.is_empty(),
            _ => ["[pytest]", "[tool.pytest", "[tool:pytest]"].iter().any(|it| text.contains(it)),
        })
    };
    let shared = Vec::from_iter(FOR_PYTEST.into_iter().filter(is_read));
    (!shared.is_empty() && !member.folder.starts_with('.')).then_some(())?;
    let settings = Pyproject::read(survey, Pyproject::FILE).ok()?;
    let imported = ["tool.pytest.ini_options.pythonpath", "tool.pytest.pythonpath"];
    let imported = imported.iter().find_map(|key| settings.texts(key)).unwrap_or_default();
    let imported =
        imported.iter().map(|it| it.trim_start_matches("./")).filter(|it| !it.starts_with('.'));
    let include =
        Vec::from_iter(shared.into_iter().chain(imported).chain([&*member.folder]).map(pattern_of));
    let within = |it: &String| {
        if it.starts_with('/') { pattern_of(&member.folder) + it } else { it.clone() }
    };
    draft.section("source", &member.step("tests"), "").value("path", ".").list("include", &include);
    draft.list("exclude", &Vec::from_iter(exclude.iter().map(within)));
    Some(format!("{}/{}", member.step("tests"), member.folder))
}

/// `name`, `name-2` and so on.
fn numbered(name: &str, position: usize) -> String {
    if position == 0 { name.into() } else { format!("{name}-{}", position + 1) }
}
