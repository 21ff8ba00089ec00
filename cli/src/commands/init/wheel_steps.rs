//! Writes the steps that build a project's own wheel, without network.

use mlb_fetchers::package_name;

use super::compilers::Compilers;
use super::dependencies::Pypi;
use super::draft::Draft;
use super::package::Wheel;
use super::platform::Platform;
use super::python::PythonProject;
use super::survey::Survey;

/// Turns `v1.2-3-gabc` into `1.3.dev3+gabc`, as setuptools-scm does.
const VERSION_FROM_GIT: &str = r#"described=$(git describe --tags --long --abbrev=9 --match '*[0-9]*' 2> /dev/null)
[[ $described =~ (^|[-/v])([0-9].*[^0-9])?([0-9]+)-([0-9]+)-(g.+)$ ]] || exec echo 0.1.dev0
set -- "${BASH_REMATCH[@]:2}"
if [ "$3" = 0 ]; then echo "$1$2"; else echo "$1$((10#$2 + 1)).dev$3+$4"; fi"#;
pub(super) const BUILD: &str =
    r#"pyproject-build --wheel --no-isolation --skip-dependency-check --outdir "$out""#;
/// An extension of torch's must use the libraries that torch has loaded, and not copies.
const TORCHS_LIBRARIES: &str = r#" --exclude "libtorch*" --exclude "libc10*" --exclude "libcu*""#;
/// cargo needs the source files to exist, but does not read them.
const COPY_MANIFESTS: &str = r#"find . -name "*.rs" -exec install -D /dev/null "$out/{}" \;
find . -type f \( -name "Cargo.*" -o -path "*/.cargo/*" \) -exec cp --parents -t "$out" {} +"#;

pub(super) fn write_version_probe(draft: &mut Draft) {
    draft
        .line("")
        .line("[params]")
        .line(r#"version = ""  # in place of git's, as in -p version=1.2.3"#);
    draft.line("").comment(
        "The build would ask git for its version, and a step sees no .git. A probe runs outside.",
    );
    draft.line("[probe]").script("version", VERSION_FROM_GIT);
}

/// What the build of a wheel has installed.
#[derive(PartialEq)]
pub(super) struct BuildNeeds {
    requirements: Vec<String>,
    /// The steps that build the members of a workspace which it requires.
    wheels: Vec<String>,
    /// An extension must be compiled against the very torch or numpy that it will run with.
    sees_dependencies: bool,
}

/// The sources and steps that the build of a wheel takes.
pub(super) struct WheelNames<'a> {
    /// What the names of its further steps begin with.
    pub(super) prefix: &'a str,
    pub(super) code: &'a str,
    pub(super) build_env: &'a str,
}

impl WheelNames<'_> {
    fn crates(&self) -> String {
        format!("{}crates", self.prefix)
    }

    pub(super) fn inputs(&self, wheel: &Wheel) -> Vec<String> {
        let crates = wheel.compilers.iter().flat_map(|it| &it.rust).map(|_| self.crates());
        [self.build_env.into()].into_iter().chain(crates).collect()
    }
}

impl PythonProject {
    /// `deps` is the step that has the project's dependencies.
    pub(super) fn wheel_steps(
        &self,
        draft: &mut Draft,
        survey: &mut Survey,
        wheel: &Wheel,
        deps: &str,
    ) {
        let names = WheelNames { prefix: "", code: "code", build_env: "build-env" };
        self.build_env_step(
            draft,
            survey,
            &self.build_needs(wheel),
            ["build-wheels", names.build_env, deps],
        );
        self.crates_steps(draft, survey, wheel, &names);
        let comment = "It runs in a throwaway copy of `code`, with the bin/ of its input on PATH.";
        draft.section("step", "wheel", comment);
        self.platform.equip(draft, survey, wheel.compilers.as_ref());
        draft.list("inputs", &names.inputs(wheel)).value("workdir", names.code);
        self.wheel_settings(draft, wheel, &names);
        draft.run(&self.wheel_script(wheel));
    }

    fn is_audited(&self, wheel: &Wheel) -> bool {
        wheel.compilers.is_some() && self.platform == Platform::Pinned
    }

    /// Writes the caches and variables of a wheel's step.
    pub(super) fn wheel_settings(&self, draft: &mut Draft, wheel: &Wheel, names: &WheelNames) {
        if let Some(compilers) = &wheel.compilers {
            self.compile_caches(draft, compilers, names);
        }
        if let Some(variable) = wheel.version_variable {
            draft.line(&format!(r#"env.{variable} = "${{{{ version or probe.version }}}}""#));
        }
    }

    pub(super) fn wheel_script(&self, wheel: &Wheel) -> String {
        let without_bom = |file| {
            format!(r"sed -i '1s/^\xef\xbb\xbf//' {file}  # the build fails on its byte order mark")
        };
        let mut script = Vec::from_iter(wheel.files_with_bom.iter().map(without_bom));
        script.push(BUILD.into());
        script.extend(self.is_audited(wheel).then(|| audit_script(wheel)));
        script.join("\n")
    }

    pub(super) fn build_needs(&self, wheel: &Wheel) -> BuildNeeds {
        let (installed, lacking): (Vec<&str>, _) =
            wheel.imports.iter().partition(|name| self.dependencies.mention(name));
        let auditors = ["auditwheel", "patchelf"].into_iter().filter(|_| self.is_audited(wheel));
        let added = lacking.into_iter().chain(["build"]).chain(auditors);
        let added = added.filter(|name| {
            wheel.requires.iter().all(|line| package_name(line) != package_name(name))
        });
        let member = |line: &String| {
            self.members.iter().find(|it| package_name(&it.name) == package_name(line))
        };
        let members = Vec::from_iter(wheel.requires.iter().filter_map(member));
        let wheels =
            self.wheels_of(|other| members.iter().any(|it| it.closure.contains(&other.name)));
        let others = wheel.requires.iter().filter(|line| member(line).is_none()).cloned();
        let requirements = others.chain(added.map(String::from)).collect();
        BuildNeeds {
            requirements,
            sees_dependencies: !installed.is_empty() || !wheels.is_empty(),
            wheels,
        }
    }

    /// The names are those of the source and step to write, and of the step with the dependencies.
    pub(super) fn build_env_step(
        &self,
        draft: &mut Draft,
        survey: &mut Survey,
        needs: &BuildNeeds,
        [source, step, deps]: [&str; 3],
    ) {
        let comment = "What building the wheel needs, as in [build-system]: change it here too.";
        Pypi::Lines(needs.requirements.clone())
            .write(draft.section("source", source, comment), survey);
        draft.section("step", step, "");
        draft.value("extends", if needs.sees_dependencies { deps } else { "python" });
        let install = [&[source.to_owned()], &needs.wheels[..]].concat();
        self.platform.equip(draft, survey, None).list("install", &install);
    }

    pub(super) fn crates_steps(
        &self,
        draft: &mut Draft,
        survey: &mut Survey,
        wheel: &Wheel,
        names: &WheelNames,
    ) {
        let Some(rust) = wheel.compilers.as_ref().and_then(|it| it.rust.as_ref()) else { return };
        if !rust.has_lock {
            survey.note("there is no Cargo.lock, so the crates are cached as they first came, but not pinned");
        }
        let manifests = &format!("{}manifests", names.prefix);
        draft.section(
            "step",
            manifests,
            "The crate without its code, so that an edit downloads nothing.",
        );
        self.platform.equip(draft, survey, None).value("workdir", names.code).run(COPY_MANIFESTS);
        draft.section(
            "step",
            &names.crates(),
            "A CARGO_HOME with the crates that Cargo.lock pins.",
        );
        self.platform.equip(draft, survey, self.compilers.as_ref()).value("workdir", manifests);
        draft.line("network = true").value("env.MANIFEST", &rust.manifest);
        draft.run(r#"cargo vendor --manifest-path "$MANIFEST" "$out/vendor" > "$out/config.toml""#);
    }

    fn compile_caches(&self, draft: &mut Draft, compilers: &Compilers, names: &WheelNames) {
        let (has_ccache, has_rust) =
            (self.platform.has_ccache(compilers), compilers.rust.is_some());
        let caches = [has_ccache.then_some("ccache"), has_rust.then_some("cargo")];
        draft.list("caches", &Vec::from_iter(caches.into_iter().flatten()));
        if has_ccache && compilers.cmake {
            draft.value("env.CMAKE_C_COMPILER_LAUNCHER", "ccache");
            draft.value("env.CMAKE_CXX_COMPILER_LAUNCHER", "ccache");
        } else if has_ccache {
            draft.value("env.CC", "ccache gcc");
            if compilers.cpp {
                draft.value("env.CXX", "ccache g++");
            }
        }
        if has_rust {
            draft.value("env.CARGO_HOME", &format!("/mlb/{}", names.crates()));
            draft.value("env.CARGO_TARGET_DIR", "/mlb/.cache/cargo");
            draft.value("env.CARGO_BUILD_RUSTFLAGS", "--remap-path-prefix=/mlb/=");
        }
    }
}

/// A build whose extensions are optional may give a pure wheel, which auditwheel refuses.
fn audit_script(wheel: &Wheel) -> String {
    let has_torch = wheel.imports.contains(&"torch")
        || wheel.requires.iter().any(|it| package_name(it) == "torch");
    let excluded = if has_torch { TORCHS_LIBRARIES } else { "" };
    format!(
        r#"# auditwheel gives a native wheel its manylinux tag, and adds the libraries that other systems lack.
shopt -s nullglob
for wheel in "$out"/*-linux_*.whl; do
    auditwheel show "$wheel" > /dev/null || continue  # an optional extension may be missing
    auditwheel repair --plat "manylinux_2_28_$(uname -m)"{excluded} --wheel-dir "$out" "$wheel"
    rm "$wheel"
done"#
    )
}
