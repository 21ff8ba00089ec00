//! Blocks the compilers and Pythons that a step has not declared. They would shape its output without
//! being in its cache key.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(crate) use super::file_name;
use super::{paths_in, quoted};

const COMPILERS: [&str; 20] = [
    "cc",
    "c++",
    "gcc",
    "g++",
    "gfortran",
    "clang",
    "clang++",
    "flang",
    "nvcc",
    "nvc",
    "nvc++",
    "hipcc",
    "amdclang",
    "amdclang++",
    "icc",
    "icpc",
    "icx",
    "icpx",
    "rustc",
    "javac",
];
const PYTHONS: [&str; 2] = ["python", "pypy"];

/// A program's name without target and version: `gcc` for `x86_64-linux-gnu-gcc-12`.
fn family(name: &str) -> &str {
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || matches!(c, '.' | '-'));
    match unversioned.rsplit_once('-') {
        Some((target, program)) if target.contains("linux") => program,
        _ => unversioned,
    }
}

pub(crate) fn is_compiler(name: &str) -> bool {
    COMPILERS.contains(&family(name))
}

pub(crate) fn is_python(name: &str) -> bool {
    PYTHONS.contains(&family(name))
}

pub(crate) fn is_guarded(name: &str) -> bool {
    is_compiler(name) || is_python(name)
}

/// A file's device and inode. They identify a program under all its names, hard links included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Inode(u64, u64);

impl Inode {
    pub(crate) fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|metadata| Self(metadata.dev(), metadata.ino()))
    }
}

/// The real files behind the compilers and Pythons in a folder.
pub(crate) fn guarded_in(folder: &Path) -> Vec<(PathBuf, Inode)> {
    let named = paths_in(folder).filter(|path| is_guarded(file_name(path)));
    let real = named.filter_map(|path| path.canonicalize().ok());
    // A link may lead to ccache or rustup, which have other uses and must not be blocked.
    let programs = real.filter(|real| is_guarded(file_name(real)) && real.is_file());
    programs.filter_map(|real| Some((real.clone(), Inode::of(&real)?))).collect()
}

/// The script that replaces an undeclared program, and tells the user to declare it. If another
/// program of that name is `declared`, it suggests the whole path.
pub(crate) fn stub<'a>(declared: impl Iterator<Item = &'a str>) -> String {
    let taken: String =
        declared.filter(|name| is_guarded(name)).map(|name| format!("|{}", quoted(name))).collect();
    format!(
        r#"#!/bin/sh
name=${{0##*/}}
case $name in ''{taken}) name=$0 ;; esac
echo "mlb: $0 is not declared, so it is not in this step's key. Add it to the step: tools = [\"$name\"]" >&2
exit 127
"#
    )
}

/// A compiler or Python that a log says was not found, as one outside the system's folders is.
pub(crate) fn not_found_in(log: &str) -> Option<&str> {
    let complaints = log
        .lines()
        .rev()
        .filter(|line| line.ends_with("not found") || line.ends_with("No such file or directory"));
    let mut words = complaints
        .flat_map(|line| line.split(": "))
        .map(|word| word.trim_matches(['\'', '‘', '’']));
    words.find(|word| is_guarded(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_with_versions_and_targets_are_known() {
        for name in [
            "cc",
            "g++-12",
            "x86_64-linux-gnu-gcc-12",
            "x86_64-conda-linux-gnu-c++",
            "python3.11",
            "clang++-17",
        ] {
            assert!(is_guarded(name), "{name}");
        }
        for name in [
            "gcc-ar-12",
            "python3-config",
            "clang-format",
            "c++filt",
            "ccache",
            "x86_64-linux-gnu-ld",
            "dh_python3",
        ] {
            assert!(!is_guarded(name), "{name}");
        }
    }
}
