//! Finding and fetching pinned packages. A pin holds no index's address: the user's own tools and
//! settings locate the files, so each machine may use its own mirror.

use std::path::Path;

use mlb_store::Checkout;

use super::choice::Located;
use super::conda::Solver;
use super::list::{Request, Wanted};
use super::package_cache::{self, DOWNLOADS};
use super::project_sources::check_out;
use super::requirements::{Locked, Wheels};
use super::settings::CondaSettings;
use super::uv::Uv;
use crate::error::Result;
use crate::http::{Access, file_url};
use crate::pin::Package;
use crate::{Fetcher, Sha256};

/// The files that a `uv.lock` has URLs for.
fn files_in_uv_lock(wheels: &Wheels, folder: &Path) -> Result<Vec<Located>> {
    let lock: toml::Table = wheels.files.read(&folder.join("uv.lock"))?.parse().unwrap_or_default();
    let packages = lock.get("package").and_then(toml::Value::as_array).into_iter().flatten();
    let files = packages.flat_map(|package| {
        let wheels = package.get("wheels").and_then(toml::Value::as_array).into_iter().flatten();
        let registry = package.get("source").and_then(|source| source.get("registry")?.as_str());
        wheels.chain(package.get("sdist")).map(move |file| (file, registry))
    });
    let located = |(file, registry): (&toml::Value, Option<&str>)| {
        let text = |key| file.get(key).and_then(toml::Value::as_str);
        let local = || Some(file_url(&folder.join(registry?).join(text("path")?)));
        let sha256 = text("hash").and_then(|hash| Sha256::parse(hash.strip_prefix("sha256:")?));
        Some(Located {
            sha256,
            ..Located::at(&text("url").map(String::from).or_else(local)?).ok()?
        })
    };
    Ok(files.filter_map(located).collect())
}

impl Request {
    pub(super) fn conda_access(&self, fetcher: &Fetcher) -> Access {
        let channels = if let Wanted::Conda(environment) = &self.wanted {
            &environment.channels[..]
        } else {
            &[]
        };
        CondaSettings::read(fetcher, channels).access
    }

    /// The folder from which the paths in a pin of Python packages start.
    pub(super) fn python_folder(&self) -> Option<&Path> {
        if let Wanted::Wheels(wheels) = &self.wanted { Some(&wheels.folder) } else { None }
    }

    /// Where the `wanted` files of the pin `all` are, in their order, and how to get them.
    pub(super) fn locate(
        &self,
        fetcher: &Fetcher,
        all: &[Package],
        wanted: &[&Package],
    ) -> Result<(Vec<Located>, Access)> {
        let at = |package: &Package, url| Located {
            file: package.file.clone(),
            url,
            sha256: Some(package.sha256.clone()),
            md5: None,
        };
        let resolved = fetcher.addresses.lock().clone();
        let mut offered = Vec::from_iter(
            wanted.iter().filter_map(|it| Some(at(it, resolved.get(&it.sha256)?.clone()))),
        );
        // uv respells a name such as `PyYAML` in what it exports, but not in its lock.
        let is_for = |package: &Package, file: &Located| {
            file.file == package.file || file.sha256.as_ref() == Some(&package.sha256)
        };
        let lacking = |offered: &[Located]| {
            Vec::from_iter(
                wanted.iter().copied().filter(|it| !offered.iter().any(|file| is_for(it, file))),
            )
        };
        let access = match &self.wanted {
            _ if wanted.is_empty() => Access::default(),
            Wanted::Exactly(files, _) => {
                offered.extend(files.iter().cloned());
                self.conda_access(fetcher)
            }
            Wanted::Conda(environment) => {
                let solver = Solver::new(fetcher, environment, self.source.glibc);
                if !lacking(&offered).is_empty() {
                    offered.extend(solver.locate(all)?);
                }
                solver.settings.access
            }
            Wanted::Wheels(wheels) => {
                let uv = Uv::new(fetcher, wheels);
                offered.extend(wanted.iter().filter_map(|package| {
                    let local =
                        package.local_path().map(|path| file_url(&wheels.folder.join(path)));
                    Some(at(package, local.or_else(|| Some(uv.with_login(package.url.as_ref()?)))?))
                }));
                match &wheels.locked {
                    Locked::Choices(choices) => {
                        offered.extend(choices.iter().filter_map(|it| it.file().cloned()))
                    }
                    Locked::ByUv(folder) if !lacking(&offered).is_empty() => {
                        offered.extend(files_in_uv_lock(wheels, folder)?)
                    }
                    _ => {}
                }
                offered.extend(uv.locate(&lacking(&offered))?);
                uv.settings.access
            }
        };
        let find = |package: &&Package| {
            // Two indexes may have different files of one name.
            let files = offered.iter().filter(|file| is_for(package, file));
            let best = files.min_by_key(|file| file.sha256.as_ref() != Some(&package.sha256));
            best.map(|file| at(package, file.url.clone()))
                .ok_or_else(|| package_cache::gone(package))
        };
        Ok((wanted.iter().map(find).collect::<Result<_>>()?, access))
    }

    /// The files of each `wanted` package of the pin `all`. None of them may be a local folder.
    pub(super) fn unpack_all(
        &self,
        fetcher: &Fetcher,
        all: &[Package],
        wanted: &[&Package],
    ) -> Result<Vec<Checkout>> {
        let mut missing = Vec::new();
        for package in wanted.iter().filter(|it| it.is_file()) {
            if !package_cache::is_at_hand(fetcher, &package.sha256)? {
                missing.push(*package);
            }
        }
        let (located, access) = self.locate(fetcher, all, &missing)?;
        mlb_store::in_parallel(DOWNLOADS, wanted, |(): &mut (), package| {
            let commit = package.build.as_ref().and_then(|build| build.commit.as_ref());
            if let (Some((url, commit)), Wanted::Wheels(wheels)) =
                (package.url.as_ref().zip(commit), &self.wanted)
            {
                return check_out(fetcher, &Uv::new(fetcher, wheels).with_login(url), commit);
            }
            let (file, sha256) = (package.file.clone(), Some(package.sha256.clone()));
            let url = located
                .iter()
                .find(|it| it.sha256 == sha256)
                .map(|it| it.url.clone())
                .unwrap_or_default();
            package_cache::unpacked(fetcher, &Located { file, url, sha256, md5: None }, &access)
        })
    }
}
