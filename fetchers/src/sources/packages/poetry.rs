//! `poetry.lock`, as the requirements that stand for it.

use std::collections::BTreeMap;

use pep440_rs::{Version, VersionSpecifier};
use serde::Deserialize;
use toml::Value;

use super::choice::check_known;
use super::pyproject::Pyproject;
use crate::Error;
use crate::error::Result;
use crate::python::marker;
use crate::python::target::Target;

const MAIN: &str = "main";

#[derive(Deserialize)]
struct PoetryLock {
    #[serde(default)]
    package: Vec<LockedPackage>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct LockedPackage {
    name: String,
    version: String,
    python_versions: Option<String>,
    /// Locks from before Poetry 2 have neither groups nor markers.
    groups: Option<Vec<String>>,
    /// One marker, or one for each group.
    markers: Option<Value>,
    #[serde(default)]
    files: Vec<BTreeMap<String, String>>,
    #[serde(default)]
    source: BTreeMap<String, String>,
}

#[derive(Default)]
pub(super) struct Translation {
    pub(super) wanted: Vec<String>,
    /// If the lock does not say which of its packages are needed, these hold what `wanted` leads to.
    pub(super) constraints: Option<Vec<String>>,
    /// The names and URLs of its indexes.
    pub(super) indexes: Vec<(String, String)>,
}

/// Whether a range in Poetry's notation, such as `^3.9 || ~2.7`, holds a version.
pub fn poetry_allows(range: &str, version: &str) -> bool {
    let Ok(version) = version.parse::<Version>() else { return false };
    let holds =
        |text: String| text.parse::<VersionSpecifier>().is_ok_and(|it| it.contains(&version));
    let part_holds = |part: &str| {
        let number = part.trim_start_matches(['^', '~']);
        let first = |count| Vec::from_iter(number.split('.').take(count)).join(".");
        match part.as_bytes() {
            [] | [b'*'] => true,
            [b'^', ..] => holds(format!(">={number}")) && holds(format!("=={}.*", first(1))),
            [b'~', b'0'..=b'9', ..] => {
                holds(format!(">={number}")) && holds(format!("=={}.*", first(2)))
            }
            [b'0'..=b'9', ..] => holds(format!("=={}.*", part.trim_end_matches(".*"))),
            _ => holds(part.into()),
        }
    };
    let joined =
        ["< ", "> ", "= "].iter().fold(range.to_owned(), |text, it| text.replace(it, it.trim()));
    joined
        .split('|')
        .filter(|it| !it.is_empty())
        .any(|range| range.split([',', ' ']).all(part_holds))
}

impl LockedPackage {
    fn requirement(&self) -> String {
        let (name, source) = (&self.name, |key| self.source.get(key).map_or("", String::as_str));
        let within = self
            .source
            .get("subdirectory")
            .map(|it| format!("#subdirectory={it}"))
            .unwrap_or_default();
        let hashes =
            self.files.iter().filter_map(|file| Some(format!(" --hash={}", file.get("hash")?)));
        match source("type") {
            "git" => {
                // git's short form of an SSH address is no URL.
                let url = source("url");
                let url = if url.contains("://") {
                    url.into()
                } else {
                    format!("ssh://{}", url.replacen(':', "/", 1))
                };
                format!("{name} @ git+{url}@{}{within}", source("resolved_reference"))
            }
            "url" => format!("{name} @ {}{within}", source("url")),
            "directory" | "file" => format!("{name} @ ./{}", source("url")),
            _ => format!("{name}=={}{}", self.version, String::from_iter(hashes)),
        }
    }
}

/// `groups` are wanted beside the main one. By default they are those that are not optional.
pub(super) fn translate(
    text: &str,
    project: &Pyproject,
    target: &Target,
    (extras, groups): (&[String], Option<&[String]>),
) -> Result<Translation> {
    let invalid = |why: &str| {
        Error::new(format!("it is not a poetry.lock that mlb can read: {why}"), "run `poetry lock`")
    };
    let PoetryLock { package: mut packages } =
        toml::from_str(text).map_err(|error| invalid(error.message()))?;
    let keys = |path: &[&str]| {
        let table = project.at(path).and_then(Value::as_table);
        Vec::from_iter(table.into_iter().flat_map(|it| it.keys()).map(String::as_str))
    };
    let locked = packages.iter().flat_map(|it| it.groups.iter().flatten()).map(String::as_str);
    let known = [
        keys(&["tool", "poetry", "group"]),
        keys(&["dependency-groups"]),
        locked.chain([MAIN, "dev"]).collect(),
    ];
    check_known("group", groups.unwrap_or_default(), &known.concat())?;
    let known = [keys(&["tool", "poetry", "extras"]), keys(&["project", "optional-dependencies"])];
    check_known("extra", extras, &known.concat())?;
    let is_wanted = |group: &str| {
        let is_optional =
            project.at(&["tool", "poetry", "group", group, "optional"]).and_then(Value::as_bool);
        group == MAIN
            || groups.map_or(is_optional != Some(true), |it| it.iter().any(|it| it == group))
    };
    let mut translation = Translation::default();
    for source in packages
        .iter()
        .map(|it| &it.source)
        .filter(|it| it.get("type").is_some_and(|it| it == "legacy"))
    {
        let index = source.get("reference").cloned().zip(source.get("url").cloned());
        translation.indexes.extend(index.filter(|it| !translation.indexes.contains(it)));
    }
    if packages.iter().any(|package| package.groups.is_none()) {
        let python = target.python.full();
        packages.retain(|it| {
            it.python_versions.as_ref().is_none_or(|range| poetry_allows(range, &python))
        });
        packages.sort_by_cached_key(|it| it.version.parse::<Version>().ok());
        let newest = BTreeMap::from_iter(packages.iter().map(|it| (&it.name, it)));
        let (direct, of_index): (Vec<_>, Vec<_>) =
            newest.into_values().map(LockedPackage::requirement).partition(|it| it.contains(" @ "));
        let wanted = [declared(project, &python, extras, &is_wanted), direct].concat();
        return Ok(Translation { wanted, constraints: Some(of_index), ..translation });
    }
    for package in &packages {
        for group in package.groups.iter().flatten().filter(|group| is_wanted(group)) {
            let marker =
                package.markers.as_ref().and_then(|it| it.get(group).unwrap_or(it).as_str());
            let holds = marker.map_or(Some(true), |it| marker::holds(it, target, extras, &[]));
            if holds
                .ok_or_else(|| invalid(&format!("the marker of `{}` is not valid", package.name)))?
            {
                translation.wanted.push(package.requirement());
                break;
            }
        }
    }
    Ok(translation)
}

/// The project's own dependencies, without their versions.
fn declared(
    project: &Pyproject,
    python: &str,
    extras: &[String],
    is_wanted: &dyn Fn(&str) -> bool,
) -> Vec<String> {
    let poetry =
        |path: &[&str]| project.at(&[&["tool", "poetry"], path].concat()).and_then(Value::as_table);
    let groups = poetry(&["group"]).into_iter().flatten().filter(|(name, _)| is_wanted(name));
    let tables = groups.filter_map(|(_, group)| group.get("dependencies")?.as_table());
    let tables = tables
        .chain(poetry(&["dependencies"]))
        .chain(poetry(&["dev-dependencies"]).filter(|_| is_wanted("dev")));
    let in_extras = Vec::from_iter(
        extras.iter().flat_map(|extra| project.texts(&["tool", "poetry", "extras", extra])),
    );
    let mut lines = Vec::new();
    for (name, entry) in tables.flatten().filter(|(name, _)| *name != "python") {
        for entry in entry.as_array().map_or(std::slice::from_ref(entry), Vec::as_slice) {
            let text = |key| entry.get(key).and_then(Value::as_str);
            let is_optional = entry.get("optional").and_then(Value::as_bool) == Some(true);
            if (is_optional && !in_extras.iter().any(|it| it.eq_ignore_ascii_case(name)))
                || text("python").is_some_and(|range| !poetry_allows(range, python))
                || text("platform").is_some_and(|platform| platform != "linux")
            {
                continue;
            }
            let own = entry
                .get("extras")
                .and_then(Value::as_array)
                .into_iter()
                .flatten()
                .filter_map(Value::as_str);
            let marker = text("markers").map(|marker| format!(" ; {marker}")).unwrap_or_default();
            lines.push(format!("{name}[{}]{marker}", Vec::from_iter(own).join(",")));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_read_as_poetry_does() {
        for range in [
            "*",
            "^3.9",
            "~3.11",
            ">=3.8,<4",
            ">= 3.8 < 3.12",
            "3.11",
            "3.11.*",
            "~2.7 || ^3.6",
            "!=3.0.*, >=2.7",
        ] {
            assert!(poetry_allows(range, "3.11.4"), "{range}");
        }
        for range in ["^3.12", "~3.10", "<3.11", "3.1", "^2.7 || >=3.12"] {
            assert!(!poetry_allows(range, "3.11.4"), "{range}");
        }
    }
}
