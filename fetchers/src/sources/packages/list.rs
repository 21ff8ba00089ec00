//! A list of packages: as the recipe declares it, as it is once its files are read, and its spec.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mlb_store::secret::url_credentials;
use mlb_store::{FileId, redact};

use super::environment::{self, Environment};
use super::files::Files;
use super::package_cache::Located;
use super::requirements::{Requirements, Term, Wheels};
use super::target::{self, PythonVersion, Target};
use super::{pylock, pyproject};
use crate::error::Result;
use crate::pin::Package;
use crate::pin::spec::{self, CONTENTS, HIDDEN, HIDDEN_IN_FILES, ORIGINS};
use crate::{Entry, Error, Fetcher, Sha256, Spec};

#[derive(Clone, Debug)]
pub enum List {
    Inline(Vec<String>),
    File {
        /// The file's name as the recipe spells it.
        written: String,
        /// The file's path, relative to the folder that the source is loaded from.
        path: PathBuf,
    },
}

#[derive(Clone, Debug)]
pub enum Ecosystem {
    Pypi {
        python: PythonVersion,
        python_of_host: bool,
        index: Option<String>,
        deps: bool,
    },
    /// `place` is the path at which steps see the source. The generated `explicit.txt` lists the files
    /// under it.
    Conda {
        channels: Vec<String>,
        place: String,
    },
}

#[derive(Clone, Debug)]
pub struct PackageSource {
    pub ecosystem: Ecosystem,
    pub list: List,
    /// The N of the oldest glibc 2.N that the packages must run on.
    pub glibc: u32,
}

#[derive(Debug)]
pub(super) enum Wanted {
    Wheels(Wheels),
    Conda(Environment),
    /// A `pylock.toml` or an explicit file, which leaves nothing to resolve.
    Exactly(Vec<Located>),
}

/// A source whose list has been read.
#[derive(Debug)]
pub(crate) struct Request {
    pub(super) source: PackageSource,
    pub(super) wanted: Wanted,
}

impl PackageSource {
    pub(crate) fn spec(&self) -> Spec {
        let list = match &self.list {
            List::Inline(lines) => lines.join("\n"),
            List::File { written, .. } => written.clone(),
        };
        let spec =
            Spec::default().with("arch", target::ARCH).with("glibc", format!("2.{}", self.glibc));
        match &self.ecosystem {
            Ecosystem::Pypi { python, python_of_host, index, deps } => spec
                .with("pypi", list)
                .with("python", python)
                .with_flag("python_of_host", *python_of_host)
                .with_some("index", index.as_ref())
                .with_some("deps", (!deps).then_some(false)),
            Ecosystem::Conda { channels, place } => {
                let channels = Some(channels.join("\n")).filter(|channels| !channels.is_empty());
                spec.with("conda", list).with_some("channels", channels).with("place", place)
            }
        }
    }

    /// Whether this is a `pypi` source on the same file as `other`, and so takes that file's `pip:` list.
    pub fn takes_pip_list_of(&self, other: &Self) -> bool {
        matches!((&self.ecosystem, &self.list, &other.list),
            (Ecosystem::Pypi { .. }, List::File { path, .. }, List::File { path: theirs, .. }) if path == theirs)
    }

    fn inline_lines(&self) -> &[String] {
        if let List::Inline(lines) = &self.list { lines } else { &[] }
    }

    pub(crate) fn load(&self, folder: &Path, untrusted: bool) -> Result<Request> {
        let files = Files { root: untrusted.then(|| folder.to_owned()) };
        let (path, text) = match &self.list {
            List::File { path, .. } => (Some(folder.join(path)), files.read(&folder.join(path))?),
            List::Inline(lines) => (None, lines.join("\n")),
        };
        let extension = path.as_deref().and_then(|path| path.extension()?.to_str());
        let wanted = match &self.ecosystem {
            Ecosystem::Pypi { python, index, deps, .. } => {
                let target = Target { python: *python, glibc: self.glibc };
                let folder = path.as_deref().and_then(Path::parent).unwrap_or(folder);
                let wheels = |text: &str| -> Result<_> {
                    let requirements = Requirements::parse(text, folder, &files, index.as_deref())?;
                    Ok(Wanted::Wheels(Wheels { requirements, target, deps: *deps }))
                };
                match extension {
                    _ if path.as_deref().is_some_and(pyproject::is_one) => {
                        wheels(&pyproject::dependencies(&text)?)?
                    }
                    Some("toml") => Wanted::Exactly(pylock::wheels(&text, folder, &target)?),
                    Some("yml" | "yaml") => wheels(&Environment::from_yaml(&text)?.pip.join("\n"))?,
                    _ => wheels(&text)?,
                }
            }
            Ecosystem::Conda { .. } if path.is_some() && environment::is_explicit(&text) => {
                Wanted::Exactly(environment::explicit(&text)?)
            }
            Ecosystem::Conda { channels, .. } => {
                let environment = match extension {
                    Some("yml" | "yaml") => Environment::from_yaml(&text)?,
                    _ if path.is_some() => Environment::from_lines(text.lines()),
                    _ => Environment::from_lines(self.inline_lines().iter().map(String::as_str)),
                };
                Wanted::Conda(environment.checked(channels)?)
            }
        };
        Ok(Request { source: self.clone(), wanted })
    }
}

impl Request {
    /// The spec, with the digests of the wheels that the list names by path. Where this machine lacks
    /// one, its digest is taken from whichever of the lock's `entries` was made for this list.
    pub(super) fn spec_with_wheels(&self, fetcher: &Fetcher, entries: &[Entry]) -> Result<Spec> {
        let mut on_disk = BTreeMap::new();
        if let Wanted::Wheels(Wheels { requirements, .. }) = &self.wanted {
            for term in &requirements.as_written {
                if let Term::DigestOf(path) = term {
                    on_disk.insert(path.as_path(), fetcher.local_sha256(path)?);
                }
            }
        }
        let with = |pinned: &[Package]| {
            self.spec_with(|path| {
                let in_pin = || pinned.iter().find(|package| path.ends_with(&package.file));
                on_disk.get(path)?.clone().or_else(|| Some(in_pin()?.sha256.clone()))
            })
        };
        with(&[]).or_else(|absent| {
            let entry = entries.iter().find(|it| {
                with(it.pin.identity.packages())
                    .is_ok_and(|spec| spec == it.spec.without(&[HIDDEN]))
            });
            let cause = format!("cannot read the wheel {}", absent.display());
            entry.map(|it| it.spec.clone()).ok_or_else(|| Error::new(cause, "correct its path"))
        })
    }

    /// The spec, with digests of what the list's files ask for. Comments and line endings do not
    /// count. The error is the path of a wheel for which `digest_of` has no answer.
    pub(super) fn spec_with(
        &self,
        digest_of: impl Fn(&Path) -> Option<Sha256>,
    ) -> Result<Spec, PathBuf> {
        let joined = |terms: &[Term]| {
            let lines = terms.iter().map(|term| match term {
                Term::Line(line) => Ok(line.clone()),
                Term::DigestOf(path) => {
                    digest_of(path).map(|it| it.to_string()).ok_or(path.clone())
                }
            });
            lines.collect::<Result<Vec<_>, _>>().map(|lines| lines.join("\n"))
        };
        let (asked, origins) = match &self.wanted {
            Wanted::Wheels(Wheels { requirements, .. }) => {
                (joined(&requirements.as_written)?, joined(&requirements.origins)?)
            }
            Wanted::Conda(Environment { specs, channels, .. }) => {
                (format!("{}\n\n{}", specs.join("\n"), channels.join("\n")), channels.join("\n"))
            }
            Wanted::Exactly(files) => {
                (files.iter().map(Located::describe).collect(), String::new())
            }
        };
        let is_plain = |line: &String| !line.starts_with('-') && !line.contains(".whl");
        let is_self_contained =
            matches!(&self.source.list, List::Inline(lines) if lines.iter().all(is_plain));
        let inline = self.source.inline_lines().join("\n");
        let channels = match &self.source.ecosystem {
            Ecosystem::Conda { channels, .. } => channels.join("\n"),
            Ecosystem::Pypi { .. } => String::new(),
        };
        // Credentials in the recipe itself are counted under `HIDDEN`.
        let mut written = url_credentials(&asked);
        written.retain(|it| !it.starts_with('$') && !inline.contains(it) && !channels.contains(it));
        let digest = |text: &str| FileId::of(redact(text).as_bytes());
        Ok((self.source.spec())
            .with_some(ORIGINS, (!origins.is_empty()).then(|| digest(&origins)))
            .with_some(HIDDEN_IN_FILES, spec::digest_of(&written))
            .with_some(CONTENTS, (!is_self_contained).then(|| digest(&asked))))
    }
}
