//! `pypi` and `conda` sources: a folder of package files, each pinned by its name and sha256.

mod conda;
mod environment;
mod local;
mod marker;
pub(crate) mod package_cache;
mod pip;
mod pylock;
mod pyproject;
mod requirements;
mod target;
mod uv;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use mlb_store::secret::url_credentials;
use mlb_store::{Checkout, FileId, TreeId, redact};

pub use self::environment::Environment;
use self::package_cache::{Located, PackageCache};
pub use self::requirements::RequirementLine;
use self::requirements::{Requirements, Term};
pub use self::target::PythonVersion;
use self::target::Target;
use crate::error::Result;
use crate::hidden::{self, HIDDEN, HIDDEN_IN_FILES};
use crate::pin::{CONTENTS, ORIGINS, Package};
use crate::{Error, Fetcher, Identity, Lock, Pin, Sha256, Spec};

const MAX_FILE: u64 = 64 << 20;
/// How often to loosen the earlier versions, before resolving with no regard for them.
const LOOSENINGS: usize = 4;

#[derive(Clone, Debug)]
pub enum List {
    Inline(Vec<String>),
    File {
        /// As the recipe has it.
        written: String,
        /// From the folder that it is loaded from.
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
    /// `explicit.txt` names the packages by their `place`.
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

pub(crate) fn of(identity: &Identity) -> &[Package] {
    match identity {
        Identity::Packages(packages) => packages,
        _ => &[],
    }
}

pub(crate) fn is_file_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-+!".contains(c))
}

/// The project that a requirement or a conda spec begins with, in a form that can be compared.
pub fn package_name(line: &str) -> String {
    normal_name(line.split(|c| !is_in_name(c)).next().unwrap_or_default())
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.".contains(character)
}

fn normal_name(name: &str) -> String {
    name.to_ascii_lowercase().replace(['-', '.'], "_")
}

/// Reads the files that a list of packages consists of.
struct Files {
    /// If there is one, no file outside it is read.
    fence: Option<PathBuf>,
}

impl Files {
    fn read(&self, path: &Path) -> Result<String> {
        let refuse = |why: String, remedy| {
            Error::new(format!("cannot read {}: {why}", path.display()), remedy)
        };
        let real =
            path.canonicalize().map_err(|error| refuse(error.to_string(), "correct its path"))?;
        if self.fence.as_ref().is_some_and(|fence| !real.starts_with(fence)) {
            return Err(refuse("it lies outside its source".into(), "name a file inside it"));
        }
        let mut text = String::new();
        let read = std::fs::File::open(&real)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_string(&mut text));
        if read
            .map_err(|error| refuse(error.to_string(), "name a text file that is saved as UTF-8"))?
            as u64
            > MAX_FILE
        {
            return Err(refuse("it is larger than 64 MiB".into(), "name a list of packages"));
        }
        Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
    }
}

#[derive(Debug)]
enum Wanted {
    Wheels {
        requirements: Requirements,
        target: Target,
        deps: bool,
    },
    Conda(Environment),
    /// A `pylock.toml` or an explicit file, which leaves nothing to resolve.
    Exactly(Vec<Located>),
}

#[derive(Debug)]
pub(crate) struct Request {
    source: PackageSource,
    wanted: Wanted,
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

    /// Whether it is the `pypi` source for the `pip:` list in another source's file.
    pub fn takes_pip_list_of(&self, other: &Self) -> bool {
        matches!((&self.ecosystem, &self.list, &other.list),
            (Ecosystem::Pypi { .. }, List::File { path, .. }, List::File { path: theirs, .. }) if path == theirs)
    }

    pub(crate) fn load(&self, folder: &Path, untrusted: bool) -> Result<Request> {
        let files = Files { fence: untrusted.then(|| folder.to_owned()) };
        let file = match &self.list {
            List::File { path, .. } => Some((folder.join(path), files.read(&folder.join(path))?)),
            List::Inline(_) => None,
        };
        let inline = match &self.list {
            List::Inline(lines) => lines.as_slice(),
            List::File { .. } => &[],
        };
        let has_extension = |path: &Path, known: &[&str]| {
            path.extension().is_some_and(|found| known.iter().any(|known| found == *known))
        };
        let wanted = match &self.ecosystem {
            Ecosystem::Pypi { python, index, deps, .. } => {
                let target = Target { python: *python, glibc: self.glibc };
                let folder = file.as_ref().and_then(|(path, _)| path.parent()).unwrap_or(folder);
                let wheels = |text: &str| -> Result<_> {
                    Ok(Wanted::Wheels {
                        requirements: Requirements::parse(text, folder, &files, index.as_deref())?,
                        target,
                        deps: *deps,
                    })
                };
                match &file {
                    Some((path, text)) if pyproject::is_one(path) => {
                        wheels(&pyproject::dependencies(text)?)?
                    }
                    Some((path, text)) if has_extension(path, &["toml"]) => {
                        Wanted::Exactly(pylock::wheels(text, folder, &target)?)
                    }
                    Some((path, text)) if has_extension(path, &["yml", "yaml"]) => {
                        wheels(&Environment::from_yaml(text)?.pip.join("\n"))?
                    }
                    Some((_, text)) => wheels(text)?,
                    None => wheels(&inline.join("\n"))?,
                }
            }
            Ecosystem::Conda { channels, .. } => match &file {
                Some((_, text)) if environment::is_explicit(text) => {
                    Wanted::Exactly(environment::explicit(text)?)
                }
                Some((path, text)) if has_extension(path, &["yml", "yaml"]) => {
                    Wanted::Conda(Environment::from_yaml(text)?.checked(channels)?)
                }
                Some((_, text)) => {
                    Wanted::Conda(Environment::from_lines(text.lines()).checked(channels)?)
                }
                None => Wanted::Conda(
                    Environment::from_lines(inline.iter().map(String::as_str)).checked(channels)?,
                ),
            },
        };
        Ok(Request { source: self.clone(), wanted })
    }
}

impl Request {
    /// The spec, with the digests of the wheels that the list names by path. Where this machine lacks
    /// one, the digest is that of the pin in the `lock` which was made for this list.
    pub(crate) fn spec_on_disk(&self, fetcher: &Fetcher, lock: &Lock) -> Result<Spec> {
        let mut on_disk = BTreeMap::new();
        if let Wanted::Wheels { requirements, .. } = &self.wanted {
            for term in &requirements.as_written {
                if let Term::DigestOf(path) = term {
                    on_disk.insert(path.as_path(), fetcher.local_sha256(path)?);
                }
            }
        }
        let with = |pinned: &[Package]| {
            self.spec(|path| {
                let in_pin = || pinned.iter().find(|package| path.ends_with(&package.file));
                on_disk.get(path)?.clone().or_else(|| Some(in_pin()?.sha256.clone()))
            })
        };
        with(&[]).or_else(|absent| {
            let mut entries = lock.entries.iter();
            let entry = entries.find(|it| {
                with(of(&it.pin.identity)).is_ok_and(|spec| spec == it.spec.without(&[HIDDEN]))
            });
            let cause = format!("cannot read the wheel {}", absent.display());
            entry.map(|it| it.spec.clone()).ok_or_else(|| Error::new(cause, "correct its path"))
        })
    }

    /// A comment or a line ending in a file does not change it. The error is a wheel whose digest
    /// is not known.
    pub(crate) fn spec(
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
        let asked = match &self.wanted {
            Wanted::Wheels { requirements, .. } => joined(&requirements.as_written)?,
            Wanted::Conda(environment) => {
                format!("{}\n\n{}", environment.specs.join("\n"), environment.channels.join("\n"))
            }
            Wanted::Exactly(files) => files.iter().map(Located::describe).collect(),
        };
        let origins = match &self.wanted {
            Wanted::Wheels { requirements, .. } => joined(&requirements.origins)?,
            Wanted::Conda(environment) => environment.channels.join("\n"),
            Wanted::Exactly(_) => String::new(),
        };
        let is_self_contained = matches!(&self.source.list, List::Inline(lines) if lines.iter().all(|line| !line.starts_with('-') && !line.contains(".whl")));
        let digest = |text: &str| FileId::of(redact(text).as_bytes());
        let spec =
            self.source.spec().with_some(ORIGINS, (!origins.is_empty()).then(|| digest(&origins)));
        let inline = if let List::Inline(lines) = &self.source.list {
            lines.join("\n")
        } else {
            String::new()
        };
        let channels = match &self.source.ecosystem {
            Ecosystem::Conda { channels, .. } => channels.join("\n"),
            Ecosystem::Pypi { .. } => String::new(),
        };
        let mut written = url_credentials(&asked);
        written.retain(|it| !it.starts_with('$') && !inline.contains(it) && !channels.contains(it));
        let spec = spec.with_some(HIDDEN_IN_FILES, hidden::digest_of(&written));
        Ok(spec.with_some(CONTENTS, (!is_self_contained).then(|| digest(&asked))))
    }

    pub(crate) fn warning(&self) -> Option<&str> {
        matches!(&self.wanted, Wanted::Conda(environment) if !environment.pip.is_empty())
            .then_some("a `conda` source leaves out the file's `pip:` list; a `pypi` source that names the same file, and its `python`, takes it")
    }

    /// The packages of an earlier pin whose versions may be held: all but those that have changed
    /// in a local folder.
    fn still_valid(&self, fetcher: &Fetcher, earlier: &Pin) -> Result<Vec<Package>> {
        let mut packages = of(&earlier.identity).to_vec();
        for observation in self.observe(fetcher, &packages)? {
            for (project, _) in observation.differences(earlier) {
                packages.retain(|package| local::project_of(&package.file) != project);
            }
        }
        Ok(packages)
    }

    pub(crate) fn resolve(
        &self,
        fetcher: &Fetcher,
        earlier: Option<&Pin>,
        similar: &[TreeId],
    ) -> Result<(Identity, Checkout)> {
        let earlier = &earlier.map_or(Ok(Vec::new()), |pin| self.still_valid(fetcher, pin))?;
        let mut package_cache = PackageCache::new(fetcher)?;
        let packages = match &self.wanted {
            Wanted::Exactly(files) => {
                let files = package_cache.with_known_digests(files, earlier)?;
                package_cache.download(&files, &[])?
            }
            Wanted::Conda(environment) => {
                let solve =
                    |kept: &[&Package]| conda::solve(fetcher, environment, self.source.glibc, kept);
                package_cache.download(
                    &keeping_versions(earlier, &environment.specs, conda::name_of, solve)?,
                    &environment.channels,
                )?
            }
            Wanted::Wheels { requirements, .. } if requirements.wanted.is_empty() => Vec::new(),
            Wanted::Wheels { requirements, target, deps } => {
                let mut packages = if uv::is_preferred(fetcher)? {
                    let solve =
                        |kept: &[&Package]| uv::solve(fetcher, requirements, target, *deps, kept);
                    package_cache.download(
                        &keeping_versions(
                            earlier,
                            &requirements.wanted,
                            target::project_of,
                            solve,
                        )?,
                        &uv::logins(fetcher, requirements),
                    )?
                } else {
                    keeping_versions(earlier, &requirements.wanted, target::project_of, |kept| {
                        pip::resolve(&mut package_cache, requirements, target, *deps, kept)
                    })?
                };
                requirements.check_hashes(&packages)?;
                packages.sort_by_key(|package| package.file.to_ascii_lowercase());
                packages
            }
        };
        let checkout = self.assemble(package_cache, &packages, similar)?;
        Ok((Identity::Packages(packages), checkout))
    }

    /// The user's own tools say where the pinned files are, so each machine may have its own mirror.
    pub(crate) fn fetch(
        &self,
        fetcher: &Fetcher,
        packages: &[Package],
        similar: &[TreeId],
    ) -> Result<Checkout> {
        let mut package_cache = PackageCache::new(fetcher)?;
        let missing = package_cache.missing(packages)?;
        match &self.wanted {
            _ if missing.is_empty() => {}
            Wanted::Exactly(files) => package_cache.download_pinned(&missing, files, &[])?,
            Wanted::Conda(environment) => {
                let files = conda::locate(fetcher, environment, self.source.glibc, packages)?;
                package_cache.download_pinned(&missing, &files, &environment.channels)?;
            }
            Wanted::Wheels { requirements, target, .. } if uv::is_preferred(fetcher)? => {
                let files = uv::locate(fetcher, requirements, target, &missing)?;
                package_cache.download_pinned(
                    &missing,
                    &files,
                    &uv::logins(fetcher, requirements),
                )?;
            }
            Wanted::Wheels { requirements, target, .. } => {
                pip::fetch(&mut package_cache, requirements, target, &missing)?
            }
        }
        self.assemble(package_cache, packages, similar)
    }

    fn assemble(
        &self,
        package_cache: PackageCache,
        packages: &[Package],
        similar: &[TreeId],
    ) -> Result<Checkout> {
        let explicit = match &self.source.ecosystem {
            Ecosystem::Conda { place, .. } => Some(conda::explicit_file(packages, place)),
            Ecosystem::Pypi { .. } => None,
        };
        package_cache.into_tree(packages, explicit, similar)
    }
}

/// Resolves with the earlier versions held, so that changing one requirement moves little else.
/// Those that the solver complains of are let go.
fn keeping_versions<T>(
    earlier: &[Package],
    asked: &[String],
    name_of: fn(&str) -> &str,
    mut solve: impl FnMut(&[&Package]) -> Result<T, Unsolved>,
) -> Result<T> {
    let mut kept: Vec<&Package> = earlier.iter().collect();
    for _ in 0..LOOSENINGS {
        if kept.is_empty() {
            break;
        }
        let said = match solve(&kept) {
            Ok(solution) => return Ok(solution),
            Err(Unsolved::Conflict { said, .. }) => said,
            Err(Unsolved::Other(error)) => return Err(error),
        };
        let is_in = |text: &str, package: &Package| {
            let name = normal_name(name_of(&package.file));
            text.split(|c| !is_in_name(c))
                .any(|word| normal_name(word.trim_end_matches('.')) == name)
        };
        let blamed: Vec<_> = kept.iter().copied().filter(|package| is_in(&said, package)).collect();
        // A solver may name every held package, and the list's own are the likelier to have changed.
        let (listed, others): (Vec<_>, Vec<_>) =
            blamed.into_iter().partition(|package| asked.iter().any(|line| is_in(line, package)));
        let loose = if listed.is_empty() { others } else { listed };
        if loose.is_empty() {
            break;
        }
        kept.retain(|package| !loose.contains(package));
    }
    solve(&[]).map_err(Error::from)
}

enum Unsolved {
    /// `said` is the part of the solver's answer that names the packages at fault.
    Conflict {
        said: String,
        error: Error,
    },
    Other(Error),
}

impl From<Unsolved> for Error {
    fn from(unsolved: Unsolved) -> Self {
        let (Unsolved::Conflict { error, .. } | Unsolved::Other(error)) = unsolved;
        error
    }
}

impl From<Error> for Unsolved {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}
