//! What the steps run on: pinned systems, or this machine with its tools.

use super::compilers::Compilers;
use super::draft::Draft;
use super::survey::{Survey, is_on_path};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Platform {
    Pinned,
    Host,
}

/// The names whose condition holds.
fn needed<const N: usize>(names: [(&str, bool); N]) -> Vec<&str> {
    names.into_iter().filter_map(|(name, is_needed)| is_needed.then_some(name)).collect()
}

impl Platform {
    pub(super) fn write_sources(
        self,
        draft: &mut Draft,
        survey: &mut Survey,
        compilers: Option<&Compilers>,
    ) {
        if self == Self::Host {
            return;
        }
        let comment = "A root filesystem with a shell and the core utilities. A step that has it as `root` sees nothing
                       of this machine, so every machine shares its output. Add conda packages such as \"git\" here.";
        draft.section("source", "system", comment).line("system = []");
        let Some(compilers) = compilers else { return };
        let version = compilers.rust.as_ref().and_then(|rust| rust.version.as_ref());
        let rust = version.map_or("rust".into(), |version| format!("rust={version}"));
        let packages = needed([
            ("gcc", true),
            ("gxx", compilers.cpp),
            ("gfortran", compilers.fortran),
            (&rust, compilers.rust.is_some()),
            ("ccache", self.has_ccache(compilers)),
            ("make", true),
            ("pkg-config", true),
        ]);
        let comment = "The same with compilers. Add the C libraries that the build needs. An export of `env` has none of it.";
        draft.section("source", "toolchain", comment).list("system", &packages);
        if compilers.cuda {
            survey.note("the project has CUDA files; add `cuda-nvcc` and its libraries to `toolchain`, or use this machine's with `mlb init --host-tools`");
        }
    }

    /// Writes the fields that say what a step runs on.
    pub(super) fn equip<'d>(
        self,
        draft: &'d mut Draft,
        survey: &mut Survey,
        compilers: Option<&Compilers>,
    ) -> &'d mut Draft {
        match (self, compilers) {
            (Self::Pinned, None) => draft.value("root", "system"),
            (Self::Pinned, Some(_)) => draft.value("root", "toolchain"),
            (Self::Host, None) => draft,
            (Self::Host, Some(compilers)) => {
                let programs = needed([
                    ("gcc", true),
                    ("g++", compilers.cpp),
                    ("gfortran", compilers.fortran),
                    // A build usually leaves its CUDA code out where there is no nvcc.
                    ("nvcc", compilers.cuda && is_on_path("nvcc")),
                    ("cargo", compilers.rust.is_some()),
                    ("rustc", compilers.rust.is_some()),
                    ("ccache", self.has_ccache(compilers)),
                ]);
                tools(draft, survey, &programs)
            }
        }
    }

    pub(super) fn has_ccache(self, compilers: &Compilers) -> bool {
        !compilers.only_links && (self == Self::Pinned || is_on_path("ccache"))
    }
}

pub(super) fn tools<'d>(
    draft: &'d mut Draft,
    survey: &mut Survey,
    tools: &[&str],
) -> &'d mut Draft {
    for tool in tools.iter().filter(|tool| !is_on_path(tool)) {
        survey
            .note(format_args!("the recipe needs {tool}, which is not on PATH; install it first"));
    }
    draft.list("tools", tools)
}
