//! `pylock.toml` (PEP 751).

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::marker::{self, Environment};
use super::package_cache::Located;
use super::target::Target;
use crate::error::Result;
use crate::{Error, Sha256};

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Pylock {
    lock_version: String,
    requires_python: Option<String>,
    #[serde(default)]
    default_groups: Vec<String>,
    #[serde(default)]
    packages: Vec<LockedPackage>,
}

#[derive(Deserialize)]
struct LockedPackage {
    name: String,
    marker: Option<String>,
    #[serde(default)]
    wheels: Vec<LockedFile>,
    archive: Option<LockedFile>,
    directory: Option<toml::Table>,
}

#[derive(Deserialize)]
struct LockedFile {
    name: Option<String>,
    url: Option<String>,
    path: Option<String>,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

impl LockedFile {
    fn located(&self, folder: &Path) -> Option<Located> {
        let local =
            || url::Url::from_file_path(folder.join(self.path.as_ref()?)).ok().map(String::from);
        let url = self.url.clone().or_else(local)?;
        let file = self
            .name
            .clone()
            .or_else(|| Some(Located::at(&url).ok()?.file))
            .filter(|name| super::is_file_name(name))?;
        let sha256 = self.hashes.get("sha256").and_then(|digest| Sha256::parse(digest));
        Some(Located { file, url, sha256, md5: self.hashes.get("md5").cloned() })
    }
}

/// The best wheel of each package that the target needs.
pub(super) fn wheels(text: &str, folder: &Path, target: &Target) -> Result<Vec<Located>> {
    let mut best = Vec::new();
    for (name, wheels) in all_wheels(text, folder, target)? {
        let fitting =
            wheels.into_iter().filter_map(|wheel| Some((target.rank(&wheel.file)?, wheel)));
        let none_fits = || {
            Error::new(
                format!("`{name}` has no wheel for this Python and platform"),
                target.no_wheel_remedy(),
            )
        };
        best.push(fitting.min_by_key(|(rank, _)| *rank).ok_or_else(none_fits)?.1);
    }
    best.sort_by_key(|wheel| wheel.file.to_ascii_lowercase());
    Ok(best)
}

/// Each package that the target needs, with its wheels for every platform.
pub(super) fn all_wheels(
    text: &str,
    folder: &Path,
    target: &Target,
) -> Result<Vec<(String, Vec<Located>)>> {
    let invalid = |why: &str| {
        Error::new(
            format!("it is not a pylock.toml that mlb can read: {why}"),
            "export one, as with `uv export --no-emit-workspace -o pylock.toml`",
        )
    };
    let lock: Pylock = toml::from_str(text).map_err(|error| invalid(error.message()))?;
    if !lock.lock_version.starts_with("1.") {
        return Err(invalid(&format!("its lock-version is {}", lock.lock_version)));
    }
    let allows = |clause: &str| {
        let (operator, version) =
            clause.split_at(clause.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
        marker::compare(&target.python.full(), operator.trim(), version.trim())
    };
    if let Some(range) = lock.requires_python.filter(|range| !range.split(',').all(allows)) {
        return Err(Error::new(
            format!("the pylock.toml is for Python {range}, and not {}", target.python),
            "correct `python`",
        ));
    }
    let environment = Environment { target, groups: &lock.default_groups };
    let mut packages = Vec::new();
    for package in lock.packages {
        let holds = |marker: &String| {
            environment
                .holds(marker)
                .ok_or_else(|| invalid(&format!("the marker of `{}` is not valid", package.name)))
        };
        if package.marker.as_ref().map_or(Ok(true), holds)? {
            if package.directory.is_some() {
                return Err(invalid(&format!(
                    "`{}` is a folder of sources, and only wheels are taken",
                    package.name
                )));
            }
            let files = package
                .wheels
                .iter()
                .chain(&package.archive)
                .filter_map(|file| file.located(folder))
                .collect();
            packages.push((package.name, files));
        }
    }
    Ok(packages)
}
