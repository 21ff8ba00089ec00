//! What a solver or a project's own lock has chosen, before it is pinned.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::project_sources::relative;
use crate::error::Result;
use crate::pin::is_file_name;
use crate::python::names::normal_name;
use crate::{Error, Sha256};

/// A package file and where it can be had.
#[derive(Clone, Debug)]
pub(super) struct Located {
    pub(super) file: String,
    pub(super) url: String,
    pub(super) sha256: Option<Sha256>,
    pub(super) md5: Option<String>,
}

impl Located {
    pub(super) fn at(url: &str) -> Result<Self> {
        let file = crate::http::file_name(url).ok().flatten().filter(|name| is_file_name(name));
        let file = file.ok_or_else(|| {
            Error::new(format!("{url} is not the URL of a package file"), "correct it")
        })?;
        Ok(Self { file, url: url.into(), sha256: None, md5: None })
    }

    /// The file's line in the text that the spec has a digest of. Its URL counts only if it has no digest.
    pub(super) fn describe(&self) -> String {
        let digest = self.sha256.as_ref().map(Sha256::to_string).or(self.md5.clone());
        format!("{} {}\n", self.file, digest.as_ref().unwrap_or(&self.url))
    }
}

#[derive(Clone, Debug)]
pub(super) enum Origin {
    /// A wheel or an sdist of an index.
    Index(Located),
    /// One that is named by its URL or path.
    Direct(Located),
    Git {
        url: String,
        commit: String,
    },
    Folder(PathBuf),
}

/// One Python package.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    pub(super) name: String,
    /// A lock has none for a project whose build decides it.
    pub(super) version: Option<String>,
    pub(super) origin: Origin,
    /// The folder of an archive or a repository that holds the project.
    pub(super) subdirectory: Option<String>,
}

impl Choice {
    pub(super) fn file(&self) -> Option<&Located> {
        if let Origin::Index(file) | Origin::Direct(file) = &self.origin {
            Some(file)
        } else {
            None
        }
    }

    /// Its line in the text that the spec has a digest of. A folder's path starts at `base`.
    pub(super) fn describe(&self, base: &Path) -> String {
        let within = self.subdirectory.as_ref().map(|it| format!("in {it}\n")).unwrap_or_default();
        let origin = match &self.origin {
            Origin::Index(file) | Origin::Direct(file) => file.describe(),
            Origin::Git { commit, .. } => format!("{} {commit}\n", self.name),
            Origin::Folder(path) => format!("{} {}\n", self.name, relative(path, base)),
        };
        origin + &within
    }
}

/// Refuses an extra or a group that a lock does not know.
pub(super) fn check_known(kind: &str, asked: &[String], known: &[&str]) -> Result<()> {
    let is_known = |name: &str| known.iter().any(|it| normal_name(it) == normal_name(name));
    asked.iter().find(|name| !is_known(name)).map_or(Ok(()), |name| {
        let known = Vec::from_iter(BTreeSet::from_iter(known.iter().copied())).join(", ");
        let remedy =
            if known.is_empty() { "remove it".into() } else { format!("use one of: {known}") };
        Err(Error::new(format!("its lock has no {kind} `{name}`"), remedy))
    })
}

/// A script that takes a `pypi` source expects a wheel of each package.
pub(super) fn check_are_wheels(choices: &[Choice]) -> Result<()> {
    let unbuilt = choices.iter().filter(|it| it.file().is_none_or(|it| !it.file.ends_with(".whl")));
    match &*Vec::from_iter(unbuilt.map(|choice| &*choice.name)).join(", ") {
        "" => Ok(()),
        projects => Err(Error::new(
            format!("there is no wheel of {projects}, and only a step with `install` builds one"),
            "name the source in `install`, or take older versions that have wheels with the line `--only-binary :all:`",
        )),
    }
}
