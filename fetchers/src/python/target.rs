//! The Python and platform that wheels are chosen for.

use std::fmt;
use std::path::{Path, PathBuf};

pub(crate) const ARCH: &str = std::env::consts::ARCH;
/// The versions of glibc whose `manylinux` tag also has an older name.
const OLD_NAMES: [(u32, &str); 3] = [(17, "2014"), (12, "2010"), (5, "1")];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PythonVersion {
    pub(crate) minor: u32,
    patch: Option<u32>,
}

impl PythonVersion {
    /// Parses `3.11` or `3.11.7`.
    pub fn parse(text: &str) -> Option<Self> {
        let numbers: Vec<u32> =
            text.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?;
        match numbers[..] {
            [3, minor] | [3, minor, _] if minor < 100 => {
                Some(Self { minor, patch: numbers.get(2).copied() })
            }
            _ => None,
        }
    }

    /// The version at the start of a longer one, such as `3.14.0rc1` or `3.11.2.final.0`.
    pub(crate) fn starting(text: &str) -> Option<Self> {
        let numbers = text.split(|c: char| !c.is_ascii_digit()).take(3);
        Self::parse(&Vec::from_iter(numbers).join("."))
    }

    /// Whether packages that were installed for one of the two work with the other.
    pub fn is_like(self, other: Self) -> bool {
        self.minor == other.minor
    }

    /// The folder of the standard library in a prefix.
    pub(crate) fn library(self) -> PathBuf {
        format!("lib/python3.{}", self.minor).into()
    }

    pub(crate) fn site_packages(self) -> PathBuf {
        self.library().join("site-packages")
    }

    /// Where this Python looks for a source's bytecode.
    pub fn bytecode_of(self, source: &Path) -> PathBuf {
        let mut name = source.file_stem().unwrap_or_default().to_owned();
        name.push(format!(".cpython-3{}.pyc", self.minor));
        source.with_file_name("__pycache__").join(name)
    }

    /// Of one project's wheels, the one that suits this Python best, whatever C library it needs.
    pub fn best_of<'w>(self, wheels: impl Iterator<Item = &'w str>) -> Option<&'w str> {
        let target = Target { python: self, glibc: 99 };
        wheels.filter_map(|wheel| Some((target.rank(wheel)?, wheel))).min().map(|(_, wheel)| wheel)
    }

    /// The version with three numbers. A missing patch level becomes 99, as packages often exclude early
    /// ones.
    pub(crate) fn full(self) -> String {
        format!("3.{}.{}", self.minor, self.patch.unwrap_or(99))
    }
}

impl fmt::Display for PythonVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "3.{}", self.minor)?;
        self.patch.iter().try_for_each(|patch| write!(f, ".{patch}"))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub(crate) python: PythonVersion,
    pub(crate) glibc: u32,
}

impl Target {
    /// The platform tags that fit, best first.
    pub(crate) fn platforms(&self) -> Vec<String> {
        let mut platforms = Vec::new();
        for glibc in (5..=self.glibc).rev() {
            platforms.push(format!("manylinux_2_{glibc}_{ARCH}"));
            let old_name = OLD_NAMES.into_iter().find(|(version, _)| *version == glibc);
            platforms.extend(old_name.map(|(_, year)| format!("manylinux{year}_{ARCH}")));
        }
        platforms.push(format!("linux_{ARCH}"));
        platforms
    }

    /// How well a wheel fits, where lower is better; `None` if it does not.
    pub(crate) fn rank(&self, wheel: &str) -> Option<(bool, usize, usize)> {
        let mut tags = wheel.strip_suffix(".whl")?.rsplit('-');
        let (platforms, abis, pythons) = (tags.next()?, tags.next()?, tags.next()?);
        let has = |set: &str, tag: &str| set.split('.').any(|member| member == tag);
        let minor = self.python.minor;
        let own = format!("cp3{minor}");
        let mut interpreters =
            vec![(own.clone(), own.as_str()), (own.clone(), "abi3"), (own.clone(), "none")];
        interpreters.extend((2..minor).rev().map(|older| (format!("cp3{older}"), "abi3")));
        interpreters.extend([(format!("py3{minor}"), "none"), ("py3".into(), "none")]);
        interpreters.extend((0..minor).rev().map(|older| (format!("py3{older}"), "none")));
        let interpreter =
            interpreters.iter().position(|(python, abi)| has(pythons, python) && has(abis, abi))?;
        let platform = self.platforms().iter().position(|platform| has(platforms, platform));
        Some((platform.is_none(), interpreter, platform.or(has(platforms, "any").then_some(0))?))
    }

    /// The values of PEP 508's marker variables.
    pub(crate) fn markers(&self) -> [(&'static str, String); 11] {
        [
            ("python_version", format!("3.{}", self.python.minor)),
            ("python_full_version", self.python.full()),
            ("implementation_version", self.python.full()),
            ("implementation_name", "cpython".into()),
            ("platform_python_implementation", "CPython".into()),
            ("os_name", "posix".into()),
            ("sys_platform", "linux".into()),
            ("platform_system", "Linux".into()),
            ("platform_machine", ARCH.into()),
            ("platform_release", "0".into()),
            ("platform_version", String::new()),
        ]
    }

    pub(crate) fn remedy(&self) -> String {
        format!(
            "correct the requirements, `python` ({}) or `glibc` (2.{})",
            self.python, self.glibc
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wheels_are_ranked_as_pip_does() {
        let target = Target { python: PythonVersion::parse("3.11").unwrap(), glibc: 28 };
        let rank = |tags: &str| target.rank(&format!("a-1-{}.whl", tags.replace("ARCH", ARCH)));
        let best_first = [
            "cp311-cp311-manylinux_2_28_ARCH",
            "cp311-cp311-manylinux2014_ARCH",
            "cp37-abi3-manylinux1_ARCH",
            "py3-none-linux_ARCH",
            "py2.py3-none-any",
        ];
        assert!(best_first.map(|tags| rank(tags).unwrap()).is_sorted_by(|a, b| a < b));
        for tags in [
            "cp312-abi3-linux_ARCH",
            "cp310-cp310-linux_ARCH",
            "cp311-cp311-manylinux_2_34_ARCH",
            "py3-none-win_amd64",
            "py2-none-any",
        ] {
            assert_eq!(rank(tags), None, "{tags}");
        }
    }
}
