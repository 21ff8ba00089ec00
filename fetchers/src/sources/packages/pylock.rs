//! `pylock.toml` (PEP 751).

use std::collections::BTreeMap;
use std::path::Path;

use pep440_rs::{Version, VersionSpecifiers};
use serde::Deserialize;

use super::marker;
use super::package_cache::Located;
use super::target::Target;
use crate::error::Result;
use crate::pin::is_file_name;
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
        let file = self.name.clone().or_else(|| Some(Located::at(&url).ok()?.file));
        let file = file.filter(|name| is_file_name(name))?;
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
        let cause = format!("`{name}` has no wheel for this Python and platform");
        let none_fits = || Error::new(cause, target.no_wheel_remedy());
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
    let allows = |range: &str| {
        let version = target.python.full().parse::<Version>();
        matches!((range.parse::<VersionSpecifiers>(), version), (Ok(range), Ok(it)) if range.contains(&it))
    };
    if let Some(range) = lock.requires_python.filter(|range| !allows(range)) {
        let cause = format!("the pylock.toml is for Python {range}, and not {}", target.python);
        return Err(Error::new(cause, "correct `python`"));
    }
    let mut packages = Vec::new();
    for LockedPackage { name, marker, wheels, archive, directory } in lock.packages {
        match marker.map_or(Some(true), |it| marker::holds(&it, target, &lock.default_groups)) {
            None => return Err(invalid(&format!("the marker of `{name}` is not valid"))),
            Some(false) => {}
            Some(true) if directory.is_some() => {
                let why = format!("`{name}` is a folder of sources, and only wheels are taken");
                return Err(invalid(&why));
            }
            Some(true) => {
                let files = wheels.iter().chain(&archive).filter_map(|file| file.located(folder));
                packages.push((name, files.collect()));
            }
        }
    }
    Ok(packages)
}
