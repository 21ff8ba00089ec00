//! `pypi`, `conda` and `system` sources: packages, each pinned by its file's name and sha256.

mod backend;
mod choice;
mod conda;
mod conda_locks;
mod environment;
mod files;
mod list;
mod listing;
mod local;
mod micromamba;
mod package_cache;
mod poetry;
mod programs;
mod project_sources;
mod pylock;
mod pyproject;
mod requirements;
mod resolve;
mod settings;
mod solver;
mod supply;
mod uv;

use std::path::PathBuf;

use mlb_store::{Checkout, TreeId};

pub use self::backend::BackendCall;
use self::conda::Solver;
pub use self::environment::Environment;
pub use self::list::{Ecosystem, Form, List, PackageSource};
use self::list::{Request, Wanted};
pub use self::listing::{InstalledOnto, PackageList};
use self::package_cache::PackageCache;
pub(super) use self::package_cache::remember;
pub use self::poetry::poetry_allows;
use self::pyproject::Pyproject;
pub use self::pyproject::is_python_package;
use self::uv::Uv;
use super::freshness::Observation;
use super::interface::{Fetched, Source, wrong_kind};
use crate::error::Result;
use crate::pin::Package;
use crate::pin::spec::WITH_USERS_CHANNELS;
use crate::prefix::Unpacked;
use crate::{Entry, Error, Fetcher, Identity, Pin, Spec};

impl Request {
    /// The packages of an earlier pin whose versions may be held: all but those that have changed
    /// in a local folder.
    fn still_valid(&self, fetcher: &Fetcher, earlier: &Pin) -> Result<Vec<Package>> {
        let mut packages = earlier.identity.packages().to_vec();
        for observation in self.observe(fetcher, &earlier.identity)? {
            for (project, _) in observation.differences(earlier) {
                packages.retain(|package| package.project() != project);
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

    fn tree_of(
        &self,
        packages: &[Package],
        mut cache: PackageCache,
        similar: &[TreeId],
    ) -> Result<Checkout> {
        let fetcher = cache.fetcher;
        match self.source.form {
            Form::List { .. } => {
                cache.keep_for_run().and_then(|()| listing::write(fetcher, packages, None))
            }
            Form::Files => {
                let files = Vec::from_iter(packages.iter().filter(|it| it.is_file()));
                let missing = cache.missing(&files)?;
                let (located, access) = self.locate(fetcher, packages, &missing)?;
                cache.download(&located, &access)?;
                cache.into_tree(self.explicit_file(packages), &files, similar)
            }
            Form::System => {
                cache.keep_for_run()?;
                let trees = self.unpack_all(fetcher, packages, &Vec::from_iter(packages))?;
                let unpacked = packages.iter().zip(trees).map(|(package, files)| {
                    Unpacked::new(&package.file, Some(package.sha256.clone()), files)
                });
                fetcher.make_system(&Vec::from_iter(unpacked), similar)
            }
        }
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
        let mut cache = PackageCache::new(fetcher)?;
        let packages = match &self.wanted {
            Wanted::Exactly(files, _) => {
                cache.digests(files, earlier, &self.conda_access(fetcher))?
            }
            Wanted::Conda(environment) => {
                let solver = Solver::new(fetcher, environment, self.source.glibc);
                cache.digests(&solver.solve(earlier)?, earlier, &solver.settings.access)?
            }
            Wanted::Wheels(wheels) => {
                let uv = Uv::new(fetcher, wheels);
                let choices = uv.choices(earlier)?;
                if self.source.form == Form::Files {
                    choice::check_are_wheels(&choices)?;
                }
                uv.pin(&choices, earlier, &mut cache)?
            }
        };
        let checkout = self.tree_of(&packages, cache, similar)?;
        Ok((Identity::Packages(packages), checkout))
    }

    fn fetch(&self, fetcher: &Fetcher, pinned: &Identity, similar: &[TreeId]) -> Result<Checkout> {
        let Identity::Packages(packages) = pinned else { return Err(wrong_kind()) };
        self.tree_of(packages, PackageCache::new(fetcher)?, similar)
    }

    fn list(&self, fetcher: &Fetcher, pinned: &Identity) -> Result<Checkout> {
        listing::write(fetcher, pinned.packages(), self.python_folder())
    }

    fn unpack(
        &self,
        fetcher: &Fetcher,
        pinned: &[Package],
        wanted: &[&Package],
    ) -> Result<Vec<Checkout>> {
        self.unpack_all(fetcher, pinned, wanted)
    }

    fn loaded_spec(&self) -> Option<Spec> {
        self.spec_with(|_| None).ok().filter(|spec| !spec.0.contains_key(WITH_USERS_CHANNELS))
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

    /// A local project may have other dependencies by now, and a local archive other bytes.
    fn has_changed(&self, fetcher: &Fetcher, pinned: &Identity) -> Result<bool> {
        for package in pinned.packages() {
            let Some(path) =
                self.python_folder().zip(package.local_path()).map(|(base, it)| base.join(it))
            else {
                continue;
            };
            let digest = match path.is_dir() {
                true => Some(
                    Pyproject::in_folder(&path, &files::Files { root: None })?
                        .digest_of_files(&path),
                ),
                false => fetcher.local_sha256(&path)?,
            };
            if digest.is_some_and(|digest| digest != package.sha256) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn python_packages_left_out(&self) -> Option<Error> {
        let has_some = match &self.wanted {
            Wanted::Conda(environment) => !environment.pip.is_empty(),
            Wanted::Exactly(_, has_python_packages) => *has_python_packages,
            Wanted::Wheels(_) => false,
        };
        has_some.then(|| Error::new(
            "its file also has a `pip:` list or other Python packages, which a `conda` source does not take",
            "add a `pypi` source that names the same file, and use both",
        ))
    }
}
