//! The compilers that a package's extensions need.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;

use super::survey::{is_environment, is_on_path};

/// Build requirements that only a package with compiled code has.
const FOR_C: [&str; 4] = ["cython", "hatch_cython", "hatch_mypyc", "meson_python"];
/// CMake looks for a C++ compiler unless it is told otherwise.
const FOR_CPP: [&str; 5] = ["pybind11", "nanobind", "cmake", "scikit_build", "scikit_build_core"];
const FOR_RUST: [&str; 2] = ["maturin", "setuptools_rust"];
pub(super) const CARGO: &str = "cargo";
/// The search for source files stops after this many, as the project may also hold a data set.
const MAX_ENTRIES: usize = 50_000;

/// The compilers for the wheel's `tools`. `uses` says whether the build requires a given package.
pub(super) fn needed(
    folder: &Path,
    has_extensions: bool,
    uses: impl Fn(&str) -> bool,
) -> Vec<&'static str> {
    let uses_any = |names: &[&str]| names.iter().any(|name| uses(name));
    if !has_extensions && !uses_any(&[&FOR_C[..], &FOR_CPP, &FOR_RUST].concat()) {
        return Vec::new();
    }
    let endings = file_endings(folder);
    let has_any = |wanted: &[&str]| wanted.iter().any(|ending| endings.contains(*ending));
    // Cython may write C++, and CUDA code is usually left out where there is no nvcc.
    let may_be_cpp = has_any(&["pyx"]) && is_on_path("g++");
    let compilers = [
        ("gcc", true),
        ("g++", uses_any(&FOR_CPP) || has_any(&["cc", "cpp", "cxx", "cu"]) || may_be_cpp),
        ("gfortran", has_any(&["f", "f90"])),
        ("nvcc", has_any(&["cu"]) && is_on_path("nvcc")),
        (CARGO, uses_any(&FOR_RUST)),
        ("rustc", uses_any(&FOR_RUST)),
    ];
    compilers.into_iter().filter_map(|(name, is_needed)| is_needed.then_some(name)).collect()
}

fn file_endings(top: &Path) -> BTreeSet<String> {
    let (mut endings, mut folders) = (BTreeSet::new(), VecDeque::from([top.to_owned()]));
    let mut seen = 0;
    while let Some(folder) = folders.pop_front().filter(|_| seen < MAX_ENTRIES) {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_ENTRIES) {
            seen += 1;
            let path = entry.path();
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                endings
                    .extend(path.extension().map(|ending| ending.to_string_lossy().to_lowercase()));
            } else if !entry.file_name().to_string_lossy().starts_with('.')
                && !is_environment(&path)
            {
                folders.push_back(path);
            }
        }
    }
    endings
}
