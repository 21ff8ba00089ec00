//! `pypi` and `conda` sources: a folder of package files, each pinned by its name and sha256.

mod conda;
mod environment;
mod files;
mod list;
mod local;
mod marker;
mod names;
mod package_cache;
mod pip;
mod pylock;
mod pyproject;
mod requirements;
mod solver;
mod target;
mod uv;

use std::path::PathBuf;

use mlb_store::{Checkout, TreeId};

pub use self::environment::Environment;
pub use self::list::{Ecosystem, List, PackageSource};
use self::list::{Request, Wanted};
pub use self::names::package_name;
use self::package_cache::PackageCache;
pub(super) use self::package_cache::remember;
pub use self::requirements::RequirementLine;
use self::solver::keeping_versions;
pub use self::target::PythonVersion;
use super::freshness::Observation;
use super::interface::{Source, wrong_kind};
use crate::error::Result;
use crate::pin::Package;
use crate::{Entry, Fetcher, Identity, Pin, Spec};

impl Request {
    /// The packages of an earlier pin whose versions may be held: all but those that have changed
    /// in a local folder.
    fn still_valid(&self, fetcher: &Fetcher, earlier: &Pin) -> Result<Vec<Package>> {
        let mut packages = earlier.identity.packages().to_vec();
        for observation in self.observe(fetcher, &earlier.identity)? {
            for (project, _) in observation.differences(earlier) {
                packages.retain(|package| local::project_of(&package.file) != project);
            }
        }
        Ok(packages)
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

impl Source for Request {
    fn spec(&self) -> Spec {
        self.source.spec()
    }

    fn resolve(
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
                let files = keeping_versions(earlier, &environment.specs, conda::name_of, solve)?;
                package_cache.download(&files, &environment.channels)?
            }
            Wanted::Wheels { requirements, .. } if requirements.wanted.is_empty() => Vec::new(),
            Wanted::Wheels { requirements, target, deps } => {
                let mut packages = if uv::is_preferred(fetcher)? {
                    let solve =
                        |kept: &[&Package]| uv::solve(fetcher, requirements, target, *deps, kept);
                    let files =
                        keeping_versions(earlier, &requirements.wanted, target::project_of, solve)?;
                    package_cache.download(&files, &uv::logins(fetcher, requirements))?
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
    fn fetch(&self, fetcher: &Fetcher, pinned: &Identity, similar: &[TreeId]) -> Result<Checkout> {
        let Identity::Packages(packages) = pinned else { return Err(wrong_kind()) };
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

    fn loaded_spec(&self) -> Option<Spec> {
        self.spec_with(|_| None).ok()
    }

    fn spec_on_disk(&self, fetcher: &Fetcher, entries: &[Entry]) -> Result<Spec> {
        self.spec_with_wheels(fetcher, entries)
    }

    fn local_paths(&self, fetcher: &Fetcher) -> Vec<PathBuf> {
        self.locations(fetcher).into_iter().map(|(.., path)| path).collect()
    }

    fn observe(&self, fetcher: &Fetcher, pinned: &Identity) -> Result<Vec<Observation>> {
        self.observe_locations(fetcher, pinned.packages())
    }

    fn warning(&self) -> Option<&str> {
        matches!(&self.wanted, Wanted::Conda(environment) if !environment.pip.is_empty())
            .then_some("a `conda` source leaves out the file's `pip:` list; a `pypi` source that names the same file, and its `python`, takes it")
    }
}
