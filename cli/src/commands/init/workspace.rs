//! The members of a uv workspace, and which of them each one depends on, as its lock has them.

use std::collections::BTreeSet;

use toml::Value;

use super::dependencies::{Dependencies, UV_LOCK};
use super::package::{Package, Wheel};
use super::pyproject::Pyproject;
use super::survey::Survey;
use super::test_suite::TestSuite;
use crate::error::Result;

pub(super) struct Member {
    pub(super) name: String,
    /// Its path from the top of the workspace, which is `.` for the root.
    pub(super) folder: String,
    pub(super) survey: Survey,
    pub(super) wheel: Option<Wheel>,
    pub(super) tests: Option<TestSuite>,
    /// Itself and all that it needs, by name.
    pub(super) closure: BTreeSet<String>,
    /// The same, with what its dependency groups need.
    pub(super) test_closure: BTreeSet<String>,
}

fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
    list.and_then(Value::as_array).into_iter().flatten()
}

fn name_of(entry: &Value) -> &str {
    entry.get("name").and_then(Value::as_str).unwrap_or_default()
}

/// The names of the packages that these entries of a lock lead to, with their own.
fn closure<'v>(mut pending: Vec<&'v Value>, packages: &[&'v Value]) -> BTreeSet<String> {
    // Each package is visited once by itself, and once for each extra that is asked of it.
    let mut seen = BTreeSet::new();
    while let Some(edge) = pending.pop() {
        let extras = items(edge.get("extra")).filter_map(Value::as_str).map(Some);
        for extra in extras.chain([None]).filter(|extra| seen.insert((name_of(edge), *extra))) {
            for package in packages.iter().filter(|it| name_of(it) == name_of(edge)) {
                pending.extend(items(match extra {
                    Some(extra) => {
                        package.get("optional-dependencies").and_then(|it| it.get(extra))
                    }
                    None => package.get("dependencies"),
                }));
            }
        }
    }
    seen.into_iter().map(|(name, _)| name.into()).collect()
}

/// Gives none for a project that has no other members.
pub(super) fn members(
    survey: &mut Survey,
    pyproject: &Pyproject,
    dependencies: &Dependencies,
) -> Result<Vec<Member>> {
    if !pyproject.has("tool.uv.workspace") {
        return Ok(Vec::new());
    }
    if !survey.found.contains(&UV_LOCK) {
        survey.note("a workspace's members are read only from its lock; run `uv lock`, remove mlb.toml and run mlb init again");
        return Ok(Vec::new());
    }
    let lock = Pyproject::read(survey, UV_LOCK)?;
    let (packages, mut members) = (Vec::from_iter(items(lock.get("package"))), Vec::new());
    for name in lock.texts("manifest.members").unwrap_or_default() {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let package = packages.iter().find(|it| is_plain && name_of(it) == name);
        let folder = package.and_then(|it| it.get("source")?.as_table()?.values().next()?.as_str());
        let found =
            package.zip(folder.filter(|it| survey.has(format!("{it}/{}", Pyproject::FILE))));
        let Some((package, folder)) = found else {
            return Err(survey.error_in(
                UV_LOCK,
                format_args!("its member {name:?} is not there; run `uv lock`"),
            ));
        };
        let mut own = Survey::new(&survey.folder.join(folder));
        own.within = folder.into();
        let pyproject = Pyproject::read(&own, Pyproject::FILE)?;
        let is_virtual = package["source"].get("virtual").is_some();
        let wheel =
            (!is_virtual).then(|| Package::wheel_of(&own, &pyproject, &name)).transpose()?;
        let tests = TestSuite::find(&own, &pyproject, dependencies)?;
        let groups =
            package.get("dev-dependencies").and_then(Value::as_table).into_iter().flatten();
        let for_tests = groups.flat_map(|(_, group)| items(Some(group))).chain([*package]);
        let [closure, test_closure] =
            [vec![*package], for_tests.collect()].map(|it| closure(it, &packages));
        let folder = folder.into();
        members.push(Member { name, folder, survey: own, wheel, tests, closure, test_closure });
    }
    if members.iter().all(|member| member.folder == ".") {
        return Ok(Vec::new());
    }
    // A root that is no project may still have tests, which can mean any member.
    if members.iter().all(|member| member.folder != ".") {
        let names = BTreeSet::from_iter(members.iter().map(|member| member.name.clone()));
        let mut name = String::from("workspace");
        while names.contains(&name) {
            name += "-root";
        }
        members.push(Member {
            name,
            folder: ".".into(),
            survey: Survey::new(&survey.folder),
            wheel: None,
            tests: TestSuite::find(survey, pyproject, dependencies)?,
            closure: BTreeSet::new(),
            test_closure: names,
        });
    }
    Ok(members)
}
