//! Environment markers (PEP 508), such as `python_version < '3.11'`, in a lock file.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use pep508_rs::{MarkerEnvironment, MarkerTree, MarkerWarningKind};
use regex::{Captures, Regex};

use super::names::normal_name;
use super::target::Target;

/// The parser recurses at each parenthesis, so their number is bounded to protect the stack.
const MAX_PARENTHESES: usize = 256;

/// A test such as `'dev' in dependency_groups`, which PEP 751 added and pep508_rs does not know.
static MEMBERSHIP: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"['"]([^'"]*)['"][ \t]*(not[ \t]+)?in[ \t]+(extras|dependency_groups)"#)
        .expect("the pattern is valid")
});

/// Whether a marker holds for `target`, with these `extras` and dependency `groups`. Gives `None` for
/// a marker that is not valid.
pub(crate) fn holds(
    marker: &str,
    target: &Target,
    extras: &[String],
    groups: &[String],
) -> Option<bool> {
    if marker.matches('(').count() > MAX_PARENTHESES {
        return None;
    }
    // Each such test is replaced by a comparison that has the same answer on every target.
    let marker = MEMBERSHIP.replace_all(marker, |test: &Captures| {
        let chosen = if &test[3] == "extras" { extras } else { groups };
        let is_member = chosen.iter().any(|name| normal_name(name) == normal_name(&test[1]));
        if is_member == test.get(2).is_none() { "os_name == 'posix'" } else { "os_name != 'posix'" }
    });
    let values = serde_json::json!(BTreeMap::from(target.markers()));
    let environment: MarkerEnvironment = serde_json::from_value(values).ok()?;
    let tree: MarkerTree = marker.parse().ok()?;
    // A comparison that cannot be made only gives a warning, and counts as false.
    let extras = Vec::from_iter(extras.iter().filter_map(|name| name.parse().ok()));
    let (holds, warnings) = tree.evaluate_collect_warnings(&environment, &extras);
    warnings
        .iter()
        .all(|(kind, ..)| *kind == MarkerWarningKind::DeprecatedMarkerName)
        .then_some(holds)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PythonVersion;

    #[test]
    fn markers_are_evaluated_for_the_target() {
        let target = Target { python: PythonVersion::parse("3.10").unwrap(), glibc: 28 };
        for (marker, verdict) in [
            ("python_version > '3.9' and python_version < \"3.11\"", Some(true)),
            ("python_full_version == '3.10.*' and python_version ~= '3.8'", Some(true)),
            ("python_full_version ~= '3.9.1' or python_full_version >= '3.11.0a1'", Some(false)),
            ("os_name == 'posix' or sys_platform == 'win32' and os_name == 'nt'", Some(true)),
            ("(os_name == 'posix' or sys_platform == 'win32') and os_name == 'nt'", Some(false)),
            (
                "'default' in dependency_groups and 'gpu' not in extras and 'lin' in sys_platform",
                Some(true),
            ),
            ("'dev' in dependency_groups or 'gpu' in extras or extra == 'gpu'", Some(false)),
            ("python_version == 'three'", None),
            ("pyton_version == '3'", None),
            ("(os_name == 'posix'", None),
        ] {
            assert_eq!(holds(marker, &target, &[], &["default".into()]), verdict, "{marker}");
        }
    }
}
