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
use super::interface::{Fetched, Source, wrong_kind};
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

    /// The text of a conda source's `explicit.txt`, which `conda create --file` installs from.
    fn explicit_file(&self, packages: &[Package]) -> Option<String> {
        let Ecosystem::Conda { place, .. } = &self.source.ecosystem else { return None };
        let lines = packages.iter().map(|package| format!("{place}/{}\n", package.file));
        Some(format!("@EXPLICIT\n{}", String::from_iter(lines)))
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
    ) -> Result<Fetched> {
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
            Wanted::Wheels(wheels) if wheels.requirements.wanted.is_empty() => Vec::new(),
            Wanted::Wheels(wheels) => {
                let (asked, name_of) = (&wheels.requirements.wanted, target::project_of);
                let mut packages = if uv::is_preferred(fetcher)? {
                    let solve = |kept: &[&Package]| uv::solve(fetcher, wheels, kept);
                    let files = keeping_versions(earlier, asked, name_of, solve)?;
                    package_cache.download(&files, &uv::logins(fetcher, wheels))?
                } else {
                    let solve = |kept: &[&Package]| pip::resolve(&mut package_cache, wheels, kept);
                    keeping_versions(earlier, asked, name_of, solve)?
                };
                wheels.requirements.check_hashes(&packages)?;
                packages.sort_by_key(|package| package.file.to_ascii_lowercase());
                packages
            }
        };
        let checkout =
            package_cache.into_tree(self.explicit_file(&packages), &packages, similar)?;
        Ok((Identity::Packages(packages), checkout))
    }

    /// The lock holds no URLs. The user's own tools locate the files, so each machine may use its own
    /// mirror.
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
            Wanted::Wheels(wheels) if uv::is_preferred(fetcher)? => {
                let files = uv::locate(fetcher, wheels, &missing)?;
                package_cache.download_pinned(&missing, &files, &uv::logins(fetcher, wheels))?;
            }
            Wanted::Wheels(wheels) => pip::fetch(&mut package_cache, wheels, &missing)?,
        }
        package_cache.into_tree(self.explicit_file(packages), packages, similar)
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
