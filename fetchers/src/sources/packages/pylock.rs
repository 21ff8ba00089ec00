//! `pylock.toml` (PEP 751). uv gives its solutions and its own lock in this form too.

use std::collections::BTreeMap;
use std::path::Path;

use pep440_rs::{Version, VersionSpecifiers};
use serde::Deserialize;

use super::choice::{Choice, Located, Origin, check_known};
use crate::error::Result;
use crate::pin::is_file_name;
use crate::python::marker;
use crate::python::target::Target;
use crate::{Error, Sha256};

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Pylock {
    lock_version: String,
    requires_python: Option<String>,
    #[serde(default)]
    default_groups: Vec<String>,
    #[serde(default)]
    dependency_groups: Vec<String>,
    #[serde(default)]
    extras: Vec<String>,
    #[serde(default)]
    packages: Vec<LockedPackage>,
}

#[derive(Deserialize)]
struct LockedPackage {
    name: String,
    version: Option<String>,
    marker: Option<String>,
    #[serde(default)]
    wheels: Vec<LockedFile>,
    sdist: Option<LockedFile>,
    archive: Option<LockedFile>,
    directory: Option<LockedFile>,
    vcs: Option<LockedFile>,
}

/// A file, a folder or a repository.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct LockedFile {
    name: Option<String>,
    url: Option<String>,
    path: Option<String>,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
    subdirectory: Option<String>,
    commit_id: Option<String>,
    r#type: Option<String>,
}

/// What to take of a lock.
pub(super) struct Selection<'a> {
    /// The folder from which its paths start.
    pub(super) folder: &'a Path,
    pub(super) target: &'a Target,
    pub(super) extras: &'a [String],
    /// `None` stands for the lock's default.
    pub(super) groups: Option<&'a [String]>,
    /// Whether a project's file may be taken.
    pub(super) accepts: &'a dyn Fn(&str, &Located) -> bool,
}

fn invalid(why: &str) -> Error {
    Error::new(
        format!("it is not a pylock.toml that mlb can read: {why}"),
        "write it again, as with `uv export -o pylock.toml`",
    )
}

impl LockedFile {
    fn address(&self, folder: &Path) -> Option<String> {
        let local =
            || url::Url::from_file_path(folder.join(self.path.as_ref()?)).ok().map(String::from);
        self.url.clone().or_else(local)
    }

    fn located(&self, folder: &Path) -> Option<Located> {
        let url = self.address(folder)?;
        let file = self.name.clone().or_else(|| Some(Located::at(&url).ok()?.file));
        let file = file.filter(|name| is_file_name(name))?;
        let sha256 = self.hashes.get("sha256").and_then(|digest| Sha256::parse(digest));
        Some(Located { file, url, sha256, md5: self.hashes.get("md5").cloned() })
    }
}

impl LockedPackage {
    /// The best wheel, or else what there is to build one from.
    fn origin(&self, Selection { folder, target, accepts, .. }: &Selection) -> Option<Origin> {
        if let Some(vcs) = self.vcs.as_ref().filter(|vcs| vcs.r#type.as_deref() == Some("git")) {
            return Some(Origin::Git { url: vcs.address(folder)?, commit: vcs.commit_id.clone()? });
        }
        if let Some(directory) = &self.directory {
            return Some(Origin::Folder(folder.join(directory.path.as_ref()?)));
        }
        if let Some(archive) = &self.archive {
            let fits = |it: &Located| !it.file.ends_with(".whl") || target.rank(&it.file).is_some();
            return archive.located(folder).filter(fits).map(Origin::Direct);
        }
        let taken = |file: &LockedFile| file.located(folder).filter(|it| accepts(&self.name, it));
        let wheels = self
            .wheels
            .iter()
            .filter_map(taken)
            .filter_map(|it| Some((target.rank(&it.file)?, it)));
        let best = wheels.min_by_key(|(rank, _)| *rank).map(|(_, wheel)| wheel);
        best.or_else(|| taken(self.sdist.as_ref()?)).map(Origin::Index)
    }
}

impl Pylock {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let lock: Self = toml::from_str(text).map_err(|error| invalid(error.message()))?;
        match lock.lock_version.starts_with("1.") {
            true => Ok(lock),
            false => Err(invalid(&format!("its lock-version is {}", lock.lock_version))),
        }
    }

    /// Makes its paths absolute, for a lock whose `folder` will be gone when they are used.
    pub(super) fn with_paths_from(mut self, folder: &Path) -> Self {
        for LockedPackage { wheels, sdist, archive, directory, .. } in &mut self.packages {
            let files = wheels.iter_mut().chain(sdist).chain(archive).chain(directory);
            for path in files.filter_map(|file| file.path.as_mut()) {
                let inside = path.trim_start_matches("../");
                let start = folder.ancestors().nth((path.len() - inside.len()) / "../".len());
                *path = start.unwrap_or(Path::new("/")).join(inside).display().to_string();
            }
        }
        self
    }

    /// The files of all packages, for every platform.
    pub(super) fn files(&self, folder: &Path) -> Vec<Located> {
        let files = self
            .packages
            .iter()
            .flat_map(|it| it.wheels.iter().chain(&it.sdist).chain(&it.archive));
        files.filter_map(|file| file.located(folder)).collect()
    }

    pub(super) fn choices(&self, selection: &Selection) -> Result<Vec<Choice>> {
        let Selection { target, extras, groups, .. } = selection;
        let allows = |range: &str| {
            let version = target.python.full().parse::<Version>();
            matches!((range.parse::<VersionSpecifiers>(), version), (Ok(range), Ok(it)) if range.contains(&it))
        };
        if let Some(range) = self.requires_python.as_ref().filter(|range| !allows(range)) {
            let cause = format!("its lock is for Python {range}, and not {}", target.python);
            return Err(Error::new(cause, "correct the version of Python"));
        }
        let known = self.default_groups.iter().chain(&self.dependency_groups).map(String::as_str);
        check_known("group", groups.unwrap_or_default(), &Vec::from_iter(known))?;
        check_known("extra", extras, &Vec::from_iter(self.extras.iter().map(String::as_str)))?;
        let mut choices = Vec::new();
        for package @ LockedPackage { name, version, marker, .. } in &self.packages {
            let holds = |it: &String| {
                marker::holds(it, target, extras, groups.unwrap_or(&self.default_groups))
            };
            let is_wanted = marker.as_ref().map_or(Some(true), holds);
            if !is_wanted.ok_or_else(|| invalid(&format!("the marker of `{name}` is not valid")))? {
                continue;
            }
            let cause =
                format!("`{name}` has neither a wheel for this Python and platform nor a source");
            let origin =
                package.origin(selection).ok_or_else(|| Error::new(cause, target.remedy()))?;
            let within = [&package.vcs, &package.archive, &package.directory].into_iter().flatten();
            let subdirectory = within.filter_map(|it| it.subdirectory.clone()).next();
            choices.push(Choice {
                name: name.clone(),
                version: version.clone(),
                origin,
                subdirectory,
            });
        }
        choices.sort_by_key(|choice| {
            choice.file().map_or(&choice.name, |it| &it.file).to_ascii_lowercase()
        });
        Ok(choices)
    }
}
