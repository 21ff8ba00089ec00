//! How the host differs in what a step used of it: by path, and by package where one is known.

use std::collections::{BTreeMap, BTreeSet};

use mlb_store::{BuildResult, Derivation};

use super::{Change, HostChange, HostChanges, HostDependency, Version, printable};
use crate::host::owners::Owners;
use crate::host::usage::dependency::{ABSENT, Aspect, Dependency, LINK};

/// A dependency's name, its earlier state and its present one.
type Difference<'a> = (&'a str, &'a str, &'a str);

/// Compares only what both used. That a step went on to use other paths is an effect, and not a cause.
pub(super) fn differences<'a>(
    before: &'a Derivation,
    now: &'a Derivation,
) -> impl Iterator<Item = Difference<'a>> {
    let present: BTreeMap<_, _> = now.used().collect();
    before.used().filter_map(move |(name, old)| {
        let new = present.get(name).copied().or_else(|| {
            // A file that was only looked for is read once it exists, and the other way round.
            let (aspect, path) = match Dependency::parse(name)? {
                Dependency::Path(Aspect::Entry, path) => (Aspect::File, path),
                Dependency::Path(Aspect::File | Aspect::Status, path) => (Aspect::Entry, path),
                _ => return None,
            };
            let new = *present.get(Dependency::of(aspect, &path).to_string().as_str())?;
            [old, new].iter().any(|it| *it == ABSENT || it.starts_with(LINK)).then_some(new)
        })?;
        (old != new).then_some((name, old, new))
    })
}

/// The hardware and the links come first, since one of those often leads to all the rest.
pub(super) fn changes(owners: &Owners, before: Version, now: Version) -> Vec<Change> {
    let (mut changes, mut links, mut others) = (Vec::new(), Vec::new(), Vec::new());
    let mut packages = BTreeMap::<String, Vec<HostChange>>::new();
    let [old_versions, new_versions] = [before, now].map(|version| &version.provenance.packages);
    let (mut told, mut has_tree) = (BTreeSet::new(), false);
    for (name, old, new) in differences(before.facts, now.facts) {
        let dependency = Dependency::parse(name);
        let path = match &dependency {
            Some(Dependency::Path(_, path)) => printable(&path.to_string_lossy()),
            Some(Dependency::Library(name)) => printable(name),
            _ => {
                changes.push(Change::of_value(&format!("host {name}"), Some(old), Some(new)));
                continue;
            }
        };
        has_tree |= Dependency::is_whole_folder(name);
        let change = of_path(path, dependency.as_ref(), old, new);
        // A path that has come or gone differs in each way in which it was used.
        if !told.insert((change.path.clone(), change.verb, change.detail.clone())) {
            continue;
        }
        // Either result may be another machine's, so an owner counts only if one of them knows it.
        let owner = owners.of(name, new).or_else(|| owners.of(name, old)).filter(|owner| {
            old_versions.contains_key(&owner.name) || new_versions.contains_key(&owner.name)
        });
        match owner {
            Some(owner) => packages.entry(owner.name.clone()).or_default().push(change),
            None if change.is_of_link() || is_target(dependency.as_ref()) => links.push(change),
            None => others.push(change),
        }
    }
    changes.extend(of_paths("link", links));
    changes.extend(packages.into_iter().map(|(name, paths)| {
        of_package(&name, [old_versions, new_versions].map(|versions| versions.get(&name)), paths)
    }));
    let has_lost_paths = others.iter().any(|path| path.after == ABSENT);
    changes.extend(of_paths("path", others));
    // Without the present versions, as on a cluster, every package would seem to be gone.
    if !new_versions.is_empty() && !old_versions.is_empty() {
        let names: BTreeSet<_> = old_versions.keys().chain(new_versions.keys()).collect();
        let is_told = |name: &&String| changes.iter().any(|it| it.package.as_ref() == Some(name));
        let untold = Vec::from_iter(names.into_iter().filter(|name| !is_told(name)));
        let [old_names, new_names] = [before, now].map(|it| it.facts.used().map(|(name, _)| name));
        let has_same_paths = old_names.eq(new_names);
        // No path leads to these: a folder's digest names none, and a path that is gone has no owner.
        changes.extend(untold.into_iter().filter_map(|name| {
            let [old, new] = [old_versions, new_versions].map(|versions| versions.get(name));
            let is_lost = has_lost_paths && has_same_paths && new.is_none();
            (old != new && (has_tree || is_lost)).then(|| of_package(name, [old, new], Vec::new()))
        }));
    }
    changes
}

fn of_path(path: String, dependency: Option<&Dependency>, old: &str, new: &str) -> HostChange {
    let verb = match (old, new) {
        (ABSENT, _) => "appeared",
        (_, ABSENT) => "disappeared",
        _ => "changed",
    };
    let detail = match (dependency, old.strip_prefix(LINK), new.strip_prefix(LINK)) {
        (_, Some(old), Some(new)) => Some(format!("{old} -> {new}")),
        (Some(Dependency::Library(_)), ..) => {
            Some(format!("in the dynamic loader's cache, {old} -> {new}"))
        }
        (_, Some(target), _) | (_, _, Some(target)) if verb != "changed" => {
            Some(format!("a link to {target}"))
        }
        _ if verb != "changed" => None,
        _ if is_target(dependency) => Some(format!("{old} -> {new}")),
        _ if kind(old) != kind(new) => Some(format!("{} -> {}", kind(old), kind(new))),
        (Some(Dependency::Path(Aspect::Listing, _)), ..) => {
            Some("the folder's entries differ".into())
        }
        (Some(Dependency::Path(Aspect::Tree | Aspect::TreeWithoutLibraries, _)), ..) => {
            Some("the step could not be watched, and so depends on all of this folder".into())
        }
        _ => None,
    };
    let detail = detail.as_deref().map(printable);
    HostChange { path, verb, detail, before: old.into(), after: new.into() }
}

fn is_target(dependency: Option<&Dependency>) -> bool {
    matches!(dependency, Some(Dependency::Path(Aspect::Target, _)))
}

/// A state without its digest.
fn kind(state: &str) -> &str {
    match state.split_once(' ') {
        Some((kind @ ("file" | "program" | "folder" | "unreadable" | "private"), _)) => kind,
        _ => state,
    }
}

impl HostChange {
    fn is_of_link(&self) -> bool {
        self.before.starts_with(LINK) && self.after.starts_with(LINK)
    }
}

/// The paths that no package owns. `noun` says what they are.
fn of_paths(noun: &str, paths: Vec<HostChange>) -> Option<Change> {
    let paths = HostChanges::of(paths);
    let (subject, verb, detail) = match paths.listed.as_slice() {
        [] => return None,
        [only] => (format!("host {noun} {}", only.path), only.verb, only.detail.clone()),
        _ => (format!("host {noun}s"), paths.verb(), paths.in_short()),
    };
    Some(Change { subject, verb, detail, paths, ..Change::default() })
}

fn of_package(name: &str, [old, new]: [Option<&String>; 2], mut paths: Vec<HostChange>) -> Change {
    paths.sort_by_key(|path| !path.is_of_link());
    let paths = HostChanges::of(paths);
    let detail = match (old, new) {
        (Some(old), Some(new)) if old == new => Some(format!("still {new}, with other files")),
        (Some(old), Some(new)) => Some(format!("{old} -> {new}")),
        _ => old.map(|old| format!("was {old}")).or(new.map(|new| format!("now {new}"))),
    };
    Change {
        subject: printable(&format!("host package {name}")),
        verb: match (old, new) {
            (Some(_), Some(_)) => "changed",
            _ if paths.count > 0 => paths.verb(),
            (None, _) => "appeared",
            (_, None) => "disappeared",
        },
        detail: detail.as_deref().map(printable),
        before: old.cloned(),
        after: new.cloned(),
        package: Some(name.into()),
        paths,
        ..Change::default()
    }
}

/// All that a result used of the host, by path. A version is the one that it was built with.
pub(crate) fn dependencies(owners: &Owners, result: &BuildResult) -> Vec<HostDependency> {
    let describe = |(name, state): (&str, &str)| {
        let (how, path) = match Dependency::parse(name) {
            Some(Dependency::Path(aspect, path)) => {
                (<&str>::from(aspect), path.to_string_lossy().into_owned())
            }
            Some(Dependency::Library(library)) => ("library", library.into()),
            _ => (name, String::new()),
        };
        let package = owners.of(name, state).and_then(|owner| {
            Some((owner.name.clone(), result.provenance.packages.get(&owner.name)?.clone()))
        });
        HostDependency { how: how.into(), path, state: state.into(), package }
    };
    let mut all: Vec<_> = result.derivation.used().map(describe).collect();
    all.sort_by(|a, b| a.path.cmp(&b.path));
    all
}
