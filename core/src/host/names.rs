//! Knows compilers and Pythons by their names.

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

pub(crate) fn is_compiler_or_python(name: &str) -> bool {
    is_compiler(name) || is_python(name)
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
    words.find(|word| is_compiler_or_python(word))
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
            assert!(is_compiler_or_python(name), "{name}");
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
            assert!(!is_compiler_or_python(name), "{name}");
        }
    }
}
