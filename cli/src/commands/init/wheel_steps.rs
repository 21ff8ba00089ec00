//! Writes the steps that build a project's own wheel, without network.

use mlb_fetchers::package_name;

use super::compilers::{Compilers, Rust};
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
const BUILD: &str =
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

impl PythonProject {
    /// `deps` is the step that has the project's dependencies.
    pub(super) fn wheel_steps(
        &self,
        draft: &mut Draft,
        survey: &mut Survey,
        wheel: &Wheel,
        deps: &str,
    ) {
        let compilers = wheel.compilers.as_ref();
        let is_audited = compilers.is_some() && self.platform == Platform::Pinned;
        self.build_env_step(draft, survey, wheel, deps, is_audited);
        let rust = compilers.and_then(|compilers| compilers.rust.as_ref());
        if let Some(rust) = rust {
            self.crates_steps(draft, survey, rust);
        }

        draft.section(
            "step",
            "wheel",
            "It runs in a throwaway copy of `code`, with the bin/ of its input on PATH.",
        );
        let inputs = Vec::from_iter(["build-env"].into_iter().chain(rust.map(|_| "crates")));
        self.platform
            .equip(draft, survey, compilers)
            .list("inputs", &inputs)
            .value("workdir", "code");
        if let Some(compilers) = compilers {
            self.compile_caches(draft, compilers);
        }
        if let Some(variable) = wheel.version_variable {
            draft.line(&format!(r#"env.{variable} = "${{{{ version or probe.version }}}}""#));
        }
        let without_bom = |file| {
            format!(r"sed -i '1s/^\xef\xbb\xbf//' {file}  # the build fails on its byte order mark")
        };
        let mut script = Vec::from_iter(wheel.files_with_bom.iter().map(without_bom));
        script.push(BUILD.into());
        script.extend(is_audited.then(|| audit_script(wheel)));
        draft.run(&script.join("\n"));
    }

    fn build_env_step(
        &self,
        draft: &mut Draft,
        survey: &mut Survey,
        wheel: &Wheel,
        deps: &str,
        is_audited: bool,
    ) {
        // An extension must be compiled against the very torch or numpy that it will run with.
        let (installed, lacking): (Vec<&str>, _) =
            wheel.imports.iter().partition(|name| self.dependencies.mention(name));
        let auditors = ["auditwheel", "patchelf"].into_iter().filter(|_| is_audited);
        let added = lacking.into_iter().chain(["build"]).chain(auditors);
        let added = added.filter(|name| {
            wheel.requires.iter().all(|line| package_name(line) != package_name(name))
        });
        let lines = wheel.requires.iter().cloned().chain(added.map(String::from)).collect();

        let comment = "What building the wheel needs, as in [build-system]: change it here too.";
        Pypi::Lines(lines).write(draft.section("source", "build-wheels", comment), survey);
        draft.section("step", "build-env", "");
        draft.value("extends", if installed.is_empty() { "python" } else { deps });
        self.platform.equip(draft, survey, None).list("install", &["build-wheels"]);
    }

    fn crates_steps(&self, draft: &mut Draft, survey: &mut Survey, rust: &Rust) {
        if !rust.has_lock {
            survey.note("there is no Cargo.lock, so the crates are cached as they first came, but not pinned");
        }
        draft.section(
            "step",
            "manifests",
            "The crate without its code, so that an edit downloads nothing.",
        );
        self.platform.equip(draft, survey, None).value("workdir", "code").run(COPY_MANIFESTS);
        draft.section("step", "crates", "A CARGO_HOME with the crates that Cargo.lock pins.");
        self.platform.equip(draft, survey, self.compilers.as_ref()).value("workdir", "manifests");
        draft.line("network = true").value("env.MANIFEST", &rust.manifest);
        draft.run(r#"cargo vendor --manifest-path "$MANIFEST" "$out/vendor" > "$out/config.toml""#);
    }

    fn compile_caches(&self, draft: &mut Draft, compilers: &Compilers) {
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
            draft.value("env.CARGO_HOME", "/mlb/crates");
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
    auditwheel repair --plat "manylinux_2_28_$(uname -m)"{excluded} --wheel-dir "$out" "$wheel"
    rm "$wheel"
done"#
    )
}
