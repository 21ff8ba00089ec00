//! The compilers that a package's extensions need.

use super::pyproject::Pyproject;
use super::survey::Survey;
use crate::error::Result;

/// Build requirements that only a package with compiled code has.
const FOR_C: [&str; 4] = ["cython", "hatch_cython", "hatch_mypyc", "meson_python"];
const FOR_CPP: [&str; 3] = ["pybind11", "nanobind", "pythran"];
const FOR_CMAKE: [&str; 3] = ["cmake", "scikit_build", "scikit_build_core"];
const FOR_RUST: [&str; 2] = ["maturin", "setuptools_rust"];
/// The endings of C++ files. Cython may write C++ too.
const CPP_FILES: [&str; 5] = ["cc", "cpp", "cxx", "cu", "pyx"];

pub(super) fn has_c_or_cpp(survey: &Survey) -> bool {
    survey.has_ending(&["c"]) || survey.has_ending(&CPP_FILES)
}

/// What it takes beside a C compiler.
#[derive(Clone, Default)]
pub(super) struct Compilers {
    /// Whether the C compiler only links, so that ccache would have nothing to do.
    pub(super) only_links: bool,
    pub(super) cpp: bool,
    pub(super) fortran: bool,
    pub(super) cuda: bool,
    pub(super) cmake: bool,
    pub(super) rust: Option<Rust>,
}

#[derive(Clone)]
pub(super) struct Rust {
    /// The path of the extension's `Cargo.toml`.
    pub(super) manifest: String,
    pub(super) has_lock: bool,
    /// The release that `rust-toolchain.toml` names.
    pub(super) version: Option<String>,
}

impl Compilers {
    /// What it takes to build both packages.
    pub(super) fn with(self, other: Self) -> Self {
        Self {
            only_links: self.only_links && other.only_links,
            cpp: self.cpp || other.cpp,
            fortran: self.fortran || other.fortran,
            cuda: self.cuda || other.cuda,
            cmake: self.cmake || other.cmake,
            rust: self.rust.or(other.rust),
        }
    }

    /// `uses` says whether the build requires a given package.
    pub(super) fn of_package(
        survey: &Survey,
        pyproject: &Pyproject,
        has_extensions: bool,
        uses: impl Fn(&str) -> bool,
    ) -> Result<Option<Self>> {
        let uses_any = |names: &[&str]| names.iter().any(|name| uses(name));
        if !has_extensions && !uses_any(&[&FOR_C[..], &FOR_CPP, &FOR_CMAKE, &FOR_RUST].concat()) {
            return Ok(None);
        }
        let cmake = uses_any(&FOR_CMAKE);
        Ok(Some(Self {
            only_links: uses_any(&FOR_RUST) && !has_c_or_cpp(survey),
            // CMake looks for a C++ compiler unless it is told otherwise.
            cpp: cmake || uses_any(&FOR_CPP) || survey.has_ending(&CPP_FILES),
            fortran: survey.has_ending(&["f", "f90"]),
            cuda: survey.has_ending(&["cu"]),
            cmake,
            rust: uses_any(&FOR_RUST).then(|| Rust::find(survey, pyproject)).transpose()?,
        }))
    }
}

impl Rust {
    fn find(survey: &Survey, pyproject: &Pyproject) -> Result<Self> {
        let nearest =
            |name: &str| survey.files().iter().find(|file| file.ends_with(name))?.to_str();
        let manifest =
            pyproject.text("tool.maturin.manifest-path").or_else(|| nearest("Cargo.toml"));
        let toolchain = Pyproject::read(survey, "rust-toolchain.toml")?;
        let is_number = |channel: &&str| channel.chars().all(|c| c.is_ascii_digit() || c == '.');
        Ok(Self {
            manifest: manifest.unwrap_or("Cargo.toml").into(),
            has_lock: nearest("Cargo.lock").is_some(),
            version: toolchain.text("toolchain.channel").filter(is_number).map(Into::into),
        })
    }
}
