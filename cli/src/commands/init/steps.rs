//! Writes the sources and steps of a Python project. The last step is always named `env`.

use super::compilers::CARGO;
use super::conda::{Conda, Installer};
use super::draft::Draft;
use super::package::Wheel;
use super::python::PythonProject;
use super::requirements::Requirements;
use super::survey::{Survey, is_on_path};

/// What a build outside mlb leaves in a project. The `code` source excludes it.
const BUILD_LEFTOVERS: [&str; 4] = ["__pycache__", "/dist", "/build/lib*", "/build/temp.*"];
const ABOUT_TOOLS: &str =
    "`tools` names programs of this machine; a step runs again when they change.";
/// Installs wheels over a conda environment. The listed ones are named by file, which replaces
/// conda's version. Their dependencies are named bare, so pip keeps what conda has installed.
const INSTALL_BESIDE_CONDA: &str = r#"ls /mlb/listed | cut -d- -f1 | xargs -I{} find /mlb/wheels -name "{}-*" > /tmp/wanted.txt
ls /mlb/wheels | cut -d- -f1 >> /tmp/wanted.txt
pip install --no-index --find-links /mlb/wheels -r /tmp/wanted.txt"#;

impl PythonProject {
    pub(super) fn write(&self, draft: &mut Draft, survey: &mut Survey) {
        if self.wheel.as_ref().is_some_and(|(wheel, _)| wheel.version_variable.is_some()) {
            survey.note("the version comes from git, which a step does not see; set it with -p version=1.2.3");
            draft.line("").comment(
                "The build would ask git for this, and a step sees no .git. Pass -p version=1.2.3.",
            );
            draft.line("[params]").value("version", "0.0.0.dev0");
        }
        if self.wheel.is_some() || self.needs.unpinned.iter().any(|line| is_local(line)) {
            code_source(draft, survey);
        }
        // Each step extends the one before it, and the last is `env`.
        let layers = [
            ("python", true),
            ("deps", !self.needs.pinned.is_empty()),
            ("unpinned-deps", !self.needs.unpinned.is_empty()),
            ("env", self.wheel.is_some()),
        ];
        let last = layers.iter().rposition(|(_, is_there)| *is_there);
        let [python, deps, unpinned, _] =
            [0, 1, 2, 3].map(|layer| if Some(layer) == last { "env" } else { layers[layer].0 });

        self.python_step(draft, survey, python);
        let mut base = python;
        if !self.needs.pinned.is_empty() {
            self.wheels_step(draft, survey, base, deps);
            base = deps;
        }
        if !self.needs.unpinned.is_empty() {
            unpinned_step(draft, survey, &self.needs, base, unpinned);
            base = unpinned;
        }
        if let Some((wheel, build_needs)) = &self.wheel {
            // An extension must be compiled against the very torch or numpy that it will run with.
            let imports_deps = wheel.imports.iter().any(|name| self.needs.names(name));
            let start = if imports_deps { deps } else { python };
            let build_env = self.build_env_steps(draft, survey, build_needs, start);
            wheel_step(draft, survey, wheel, build_env);
            self.install_step(draft, survey, base);
        }
    }

    fn python_step(&self, draft: &mut Draft, survey: &mut Survey, name: &str) {
        let Some(conda) = &self.conda else {
            draft.section("step", name, ABOUT_TOOLS);
            tools(draft, survey, &["python3"]).run(r#"python3 -m venv "$out""#);
            return;
        };
        draft.section(
            "source",
            "conda-packages",
            "Solved once and pinned in mlb.lock, so commit that. `mlb lock --update` solves again.",
        );
        match conda.has_added_python || !conda.is_utf8 {
            true => draft
                .list("conda", &conda.environment.specs)
                .list("channels", &conda.environment.channels),
            false => draft.value("conda", conda.file),
        };
        let Installer { tool, name: program } = Installer::find(survey);
        draft.section("step", name, ABOUT_TOOLS);
        tools(draft.list("inputs", &["conda-packages"]), survey, &[&tool]).run(&format!(
            r#"{program} create --yes --offline --prefix "$out" --file /mlb/conda-packages/explicit.txt"#
        ));
    }

    fn wheels_step(&self, draft: &mut Draft, survey: &mut Survey, base: &str, name: &str) {
        warn_of_logins(survey, &self.needs.pinned);
        let comment = match self.file_of_needs() {
            Some(_) => "Resolved once and pinned in mlb.lock, so commit that. `mlb lock --update` resolves again.",
            None => "A copy of the project's dependencies: change them here too. They are pinned in mlb.lock,
                     so commit that. `mlb lock --update` resolves again.",
        };
        self.list_needs(draft.section("source", "wheels", comment));
        if self.conda.is_some() {
            let comment = "The same list without its dependencies. Only these replace what conda has installed.";
            self.list_needs(draft.section("source", "listed", comment));
            draft.line("deps = false");
        }
        draft.section(
            "step",
            name,
            "`extends` is like FROM: $out starts as a copy of that step's output.",
        );
        draft.value("extends", base);
        match self.conda {
            Some(_) => draft.list("inputs", &["wheels", "listed"]).run(INSTALL_BESIDE_CONDA),
            None => draft.list("inputs", &["wheels"]).run(&install_all("wheels")),
        };
    }

    fn file_of_needs(&self) -> Option<&str> {
        let has_all = |conda: &&Conda| conda.is_utf8 && conda.environment.pip == self.needs.pinned;
        self.conda.as_ref().filter(has_all).map(|conda| conda.file).or(self.needs.only_file())
    }

    fn list_needs(&self, draft: &mut Draft) {
        match self.file_of_needs() {
            // Without `./`, the folder could be taken for a source of that name.
            Some(file) if file.find('/') > Some(0) => draft.value("pypi", &format!("./{file}")),
            Some(file) => draft.value("pypi", file),
            None => draft.list("pypi", &self.needs.pinned),
        };
        self.for_python(draft);
    }

    fn for_python(&self, draft: &mut Draft) {
        if let Some(python) = &self.python {
            draft.line(&format!(r#"python = "{python}"  # that of the conda environment"#));
        }
    }

    /// Writes the steps that install the build requirements, and gives the name of the last one.
    fn build_env_steps<'a>(
        &self,
        draft: &mut Draft,
        survey: &mut Survey,
        needs: &Requirements,
        mut base: &'a str,
    ) -> &'a str {
        if !needs.pinned.is_empty() {
            draft.section(
                "source",
                "build-wheels",
                "What building the wheel needs, as in [build-system]: change it here too.",
            );
            self.for_python(draft.list("pypi", &needs.pinned));
            draft.section("step", "build-env", "").value("extends", base);
            draft.list("inputs", &["build-wheels"]).run(&install_all("build-wheels"));
            base = "build-env";
        }
        if !needs.unpinned.is_empty() {
            unpinned_step(draft, survey, needs, base, "unpinned-build-env");
            base = "unpinned-build-env";
        }
        base
    }

    fn install_step(&self, draft: &mut Draft, survey: &mut Survey, base: &str) {
        draft.section(
            "step",
            "env",
            "The package, installed. A step with inputs = [\"env\"] has its python on PATH.",
        );
        draft.value("extends", base).list("inputs", &["wheel"]);
        if self.knows_dependencies {
            draft.run("pip install --no-index /mlb/wheel/*.whl");
        } else {
            survey.note("only the built wheel tells the package's dependencies, so `env` downloads those that it lacks, unpinned");
            draft.comment("For dependencies that no `pypi` source lists. What it downloads is cached, but not pinned.");
            draft.line("network = true").run("pip install /mlb/wheel/*.whl");
        }
    }
}

/// A script that installs a source's wheels. Markers may leave none, so a glob would fail.
fn install_all(source: &str) -> String {
    format!(r#"find /mlb/{source} -name "*.whl" -exec pip install --no-index {{}} +"#)
}

fn is_local(requirement: &str) -> bool {
    !requirement.contains("://")
}

fn warn_of_logins(survey: &mut Survey, lines: &[String]) {
    if lines.iter().any(|line| !line.contains("${") && mlb_store::redact(line) != *line) {
        survey.note(
            "a URL in the recipe holds a login; move that to ~/.netrc before you commit mlb.toml",
        );
    }
}

fn tools<'d>(draft: &'d mut Draft, survey: &mut Survey, tools: &[&str]) -> &'d mut Draft {
    for tool in tools.iter().filter(|tool| !tool.contains('/') && !is_on_path(tool)) {
        survey
            .note(format_args!("the recipe needs {tool}, which is not on PATH; install it first"));
    }
    draft.list("tools", tools)
}

fn code_source(draft: &mut Draft, survey: &Survey) {
    let pattern = |name: &String| {
        let escape = |c: char| if r"\*?[]{} ".contains(c) { format!(r"\{c}") } else { c.into() };
        format!("/{}", name.chars().map(escape).collect::<String>())
    };
    let mut exclude = BUILD_LEFTOVERS.map(String::from).to_vec();
    exclude.extend(survey.environments().iter().map(pattern));
    draft.section("source", "code", "Your files, without what .gitignore names. Exclude data, and all else that the build ignores.");
    draft.value("path", ".").list("exclude", &exclude);
}

fn unpinned_step(
    draft: &mut Draft,
    survey: &mut Survey,
    needs: &Requirements,
    base: &str,
    name: &str,
) {
    let lines = &needs.unpinned;
    survey.note(format_args!(
        "`{name}` installs with the network what is no wheel, and so is not pinned: {}",
        lines.join(", ")
    ));
    warn_of_logins(survey, lines);
    let comment = "Only wheels can be pinned. As with RUN in a Dockerfile, these are cached as they came out,
                   until `mlb lock --update`. If they have compiled code, add tools = [\"gcc\", \"g++\"].";
    draft.section("step", name, comment).value("extends", base);
    if lines.iter().any(|line| is_local(line)) {
        draft.value("workdir", "code");
    }
    draft.line("network = true").value("env.REQUIREMENTS", &lines.join("\n"));
    draft
        .run("printenv REQUIREMENTS > /tmp/requirements.txt\npip install -r /tmp/requirements.txt");
}

fn wheel_step(draft: &mut Draft, survey: &mut Survey, wheel: &Wheel, build_env: &str) {
    draft.section(
        "step",
        "wheel",
        "It runs in a throwaway copy of `code`, with the bin/ of its input on PATH.",
    );
    draft.list("inputs", &[build_env]).value("workdir", "code");
    tools(draft, survey, &wheel.compilers);
    if wheel.compilers.contains(&CARGO) {
        draft.line("network = true  # for the crates, which Cargo.lock pins");
    }
    if let Some(variable) = wheel.version_variable {
        draft.line(&format!(r#"env.{variable} = "${{{{ version }}}}""#));
    }
    let mut script = String::new();
    for file in &wheel.files_with_bom {
        script +=
            &format!("sed -i '1s/^\\xef\\xbb\\xbf//' {file}  # pip fails on its byte order mark\n");
    }
    draft.run(
        &(script + r#"pip wheel --no-index --no-deps --no-build-isolation --wheel-dir "$out" ."#),
    );
}
