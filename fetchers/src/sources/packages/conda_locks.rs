//! `pixi.lock` and `conda-lock.yml`. Each has the conda and the Python packages of every platform.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use yaml_rust2::Yaml;

use super::choice::{Choice, Located, Origin};
use super::environment::{self, SUBDIR};
use crate::error::Result;
use crate::http::file_url;
use crate::prefix::conda_parts;
use crate::{Error, Sha256};

#[derive(Default)]
pub(super) struct LockedEnvironment {
    /// In the order of installation.
    pub(super) conda: Vec<Located>,
    pub(super) python: Vec<Choice>,
}

pub(super) fn is_one(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with("pixi.lock")
        || name.ends_with("conda-lock.yml")
        || name.ends_with("conda-lock.yaml")
}

fn list(yaml: &Yaml) -> &[Yaml] {
    yaml.as_vec().map_or(&[], Vec::as_slice)
}

/// A version such as `1.0` is a number to YAML.
fn text(yaml: &Yaml) -> Option<String> {
    match yaml {
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        other => other.as_i64().map(|number| number.to_string()),
    }
}

/// The lock's entries for this platform, each with whether it is a conda package, and its address.
fn entries<'y>(
    lock: &'y Yaml,
    environment: Option<&str>,
) -> Result<Vec<(bool, &'y str, &'y Yaml)>> {
    let found: Vec<_> = match lock["environments"].as_hash() {
        Some(all) => {
            let name = environment.unwrap_or("default");
            if lock["environments"][name].is_badvalue() {
                let known = Vec::from_iter(all.keys().filter_map(Yaml::as_str)).join(", ");
                return Err(Error::new(
                    format!("it has no environment `{name}`"),
                    format!("set `environment` to one of: {known}"),
                ));
            }
            let address = |entry: &'y Yaml| {
                entry["conda"].as_str().or(entry["pypi"].as_str()).or(entry["url"].as_str())
            };
            let described = BTreeMap::from_iter(
                list(&lock["packages"]).iter().map(|it| (address(it).or(it["path"].as_str()), it)),
            );
            let entry = |entry: &'y Yaml| {
                Some((
                    !entry["conda"].is_badvalue(),
                    address(entry)?,
                    *described.get(&address(entry)).unwrap_or(&entry),
                ))
            };
            let used = list(&lock["environments"][name]["packages"][SUBDIR]).iter().map(entry);
            let unknown = || {
                Error::new(
                    "it has a package that is built from source by conda",
                    "publish that to a channel",
                )
            };
            used.collect::<Option<_>>().ok_or_else(unknown)?
        }
        None => {
            let known = list(&lock["package"]).iter().filter_map(|it| it["category"].as_str());
            let asked = environment.map(String::from);
            super::choice::check_known(
                "category",
                asked.as_slice(),
                &Vec::from_iter(known.chain(["main"])),
            )?;
            // As with `conda-lock install`, the categories `main` and `dev` are the default.
            let is_wanted = |entry: &&Yaml| {
                let category = entry["category"].as_str().unwrap_or("main");
                entry["platform"].as_str() == Some(SUBDIR)
                    && ["main", environment.unwrap_or("dev")].contains(&category)
            };
            let entry =
                |it: &'y Yaml| Some((it["manager"].as_str()? == "conda", it["url"].as_str()?, it));
            list(&lock["package"]).iter().filter(is_wanted).filter_map(entry).collect()
        }
    };
    match found.is_empty() {
        true => Err(Error::new(
            format!("it has no package for {SUBDIR}"),
            "add that platform, and lock it again",
        )),
        false => Ok(found),
    }
}

/// `folder` holds the lock. The project in that folder itself is left out, as `uv.lock`'s is.
pub(super) fn read(
    text_of_lock: &str,
    folder: &Path,
    environment: Option<&str>,
) -> Result<LockedEnvironment> {
    let lock = environment::parse_yaml(text_of_lock, "a lock")?;
    let (mut locked, mut conda, mut seen) =
        (LockedEnvironment::default(), Vec::new(), BTreeSet::new());
    for (is_conda, address, entry) in
        entries(&lock, environment)?.into_iter().filter(|it| seen.insert(it.1))
    {
        let address = address.strip_prefix("direct+").unwrap_or(address);
        let local = (!address.contains("://")).then(|| folder.join(address));
        if local.as_deref() == Some(folder) {
            continue;
        }
        let hash = |name: &str| entry[name].as_str().or(entry["hash"][name].as_str());
        let located = || -> Result<_> {
            let url = local.as_deref().map_or(address.into(), file_url);
            Ok(Located {
                sha256: hash("sha256").and_then(Sha256::parse),
                md5: hash("md5").map(Into::into),
                ..Located::at(&url)?
            })
        };
        if is_conda {
            let of_table =
                entry["dependencies"].as_hash().into_iter().flat_map(|table| table.keys());
            let needs = list(&entry["depends"]).iter().chain(of_table).filter_map(text).collect();
            conda.push((located()?, needs));
            continue;
        }
        let (origin, subdirectory) = match (address.strip_prefix("git+"), &local) {
            (Some(url), _) => git_origin(url)?,
            (_, Some(path)) if path.is_dir() => (Origin::Folder(path.clone()), None),
            _ => (Origin::Index(located()?), None),
        };
        let (name, version) = (text(&entry["name"]).unwrap_or_default(), text(&entry["version"]));
        locked.python.push(Choice { name, version, origin, subdirectory });
    }
    locked.conda = in_installation_order(conda);
    Ok(locked)
}

/// pixi writes `URL?subdirectory=PATH#COMMIT`, and conda-lock `URL@COMMIT`.
fn git_origin(address: &str) -> Result<(Origin, Option<String>)> {
    let (url, commit) = address.rsplit_once('#').or(address.rsplit_once('@')).unwrap_or_default();
    if !crate::pin::git::is_commit_id(commit) {
        return Err(Error::new(format!("git+{address} names no commit"), "lock it again"));
    }
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let within =
        url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "subdirectory");
    Ok((
        Origin::Git { url: url.into(), commit: commit.into() },
        within.map(|(_, path)| path.into()),
    ))
}

/// Sorts dependencies first, and otherwise by name, so that one solution always has one order. Each
/// package comes with the specs of its dependencies.
pub(super) fn in_installation_order(packages: Vec<(Located, Vec<String>)>) -> Vec<Located> {
    type Left = BTreeMap<String, (Located, Vec<String>)>;
    fn visit(name: &str, left: &mut Left, order: &mut Vec<Located>) {
        let Some((package, specs)) = left.remove(name) else { return };
        let needed: BTreeSet<_> = specs.iter().map(|spec| environment::name_in(spec)).collect();
        // conda makes Python depend on pip, which cannot be installed before it.
        for needed in needed.into_iter().filter(|needed| (name, *needed) != ("python", "pip")) {
            visit(needed, left, order);
        }
        order.push(package);
    }
    let mut left: Left =
        packages.into_iter().map(|it| (conda_parts(&it.0.file)[0].to_owned(), it)).collect();
    let mut order = Vec::new();
    while let Some(name) = left.keys().next().cloned() {
        visit(&name, &mut left, &mut order);
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_project_itself_is_left_out_as_either_kind_of_package() {
        let packages = "[{conda: .}, {pypi: ./}, {conda: 'https://example.org/a-1-0.conda'}]";
        let lock = format!("environments:\n default:\n  packages:\n   {SUBDIR}: {packages}");
        let locked = read(&lock, Path::new("/project"), None).unwrap();
        assert_eq!(Vec::from_iter(locked.conda.iter().map(|it| &it.file)), ["a-1-0.conda"]);
        assert!(locked.python.is_empty());
    }
}
