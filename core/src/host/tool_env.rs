//! Chooses the caller's variables that a tool outside the system's folders needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use mlb_store::cloud::Variables;
use mlb_store::secret;

use super::installation::{Installation, Private};
use super::modules::Modules;
use super::siblings::Siblings;
use super::{is_listed, network};
use crate::sandbox::layout::SYSTEM_PATH;

const SEARCH_PATHS: &str = "*PATH PERL5LIB R_LIBS R_LIBS_SITE";
const ROOTS: &str = "*HOME *ROOT EBROOT*";
/// The state of the shell and of what runs in it, and what mlb sets itself. Not even a module passes these.
const NEVER: &str = "
    HOME PWD OLDPWD CDPATH FPATH MANPATH INFOPATH USER LOGNAME SHELL SHLVL PS1 TERM DISPLAY ENV BASH_ENV
    LANG LC_* TZ TMPDIR SOURCE_DATE_EPOCH out _* XDG_* CONDA_* MAMBA_* VIRTUAL_ENV*
    MODULE* LOADEDMODULES LMOD_* SLURM_* MLB_*";

/// The entries of each variable's value, by their position in the caller's.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct ToolEnv(BTreeMap<String, BTreeMap<usize, String>>);

impl ToolEnv {
    /// What the loaded modules have set. It shows the prefixes that those variables name.
    pub(super) fn of_modules(env: &Variables, private: Private, siblings: &mut Siblings) -> Self {
        let modules = Modules::loaded(env);
        let (mut chosen, mut roots) = (Self::default(), Vec::new());
        let is_set = |(name, value): &(&str, &str)| {
            let has_no_paths = !value.split(':').any(|entry| entry.starts_with('/'));
            (modules.set.contains(*name) && *name != "PATH")
                || (modules.extended.contains(*name) && has_no_paths)
        };
        for (name, value) in passable(env).filter(is_set) {
            for (position, entry) in value.split(':').enumerate() {
                let path = Path::new(entry);
                let folder = if path.is_file() { path.parent().unwrap_or(path) } else { path };
                if siblings.show_folder(folder, rule_for(name)) {
                    siblings.show_links_of(path);
                    roots.push(path);
                }
                chosen.add(name, position, entry);
            }
        }

        let known = modules.paths.iter().map(PathBuf::as_path).chain(roots.iter().copied());
        let known: Vec<_> = known.filter(|path| !private.is_shared(path)).collect();
        // An environment that the user has activated may lie inside a module's prefix.
        let active = ["CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(|name| env.get(name));
        let active: Vec<_> =
            active.filter(|prefix| !known.iter().any(|path| path.starts_with(prefix))).collect();
        let is_of_module = |entry: &str| {
            let path = Path::new(entry);
            !active.iter().any(|prefix| path.starts_with(prefix))
                && (known.iter().any(|root| path.starts_with(root)) || modules.has_title_in(entry))
        };
        let is_list = |name: &str| modules.extended.contains(name) || modules.set.contains(name);
        for (name, value) in passable(env).filter(|it| is_list(it.0) && !is_set(it)) {
            for (position, entry) in value.split(':').enumerate().filter(|it| is_of_module(it.1)) {
                // A step has the system's `PATH` anyway, in an order of its own.
                let is_usual = name == "PATH" && is_on_system_path(entry);
                if !is_usual && siblings.show_folder(Path::new(entry), rule_for(name)) {
                    chosen.add(name, position, entry);
                }
            }
        }

        let bins = roots.iter().map(|root| root.join("bin")).filter(|bin| bin.is_dir());
        let end = env.get("PATH").map_or(0, |path| path.split(':').count());
        for (position, bin) in (end..).zip(bins) {
            if let Some(bin) = bin.to_str().filter(|bin| !is_on_system_path(bin)) {
                chosen.add("PATH", position, bin);
            }
        }
        for folder in chosen.0.get("PATH").into_iter().flat_map(BTreeMap::values) {
            siblings.follow_programs_in(Path::new(folder), 1);
        }
        for prefix in siblings.visible.folders.clone() {
            siblings.follow_helpers(&prefix);
        }
        siblings.follow_views();
        chosen
    }

    /// Adds the entries of the caller's search paths and roots that lie in the visible prefixes.
    pub(super) fn add_locations(&mut self, env: &Variables, siblings: &mut Siblings) {
        for (name, value) in passable(env).filter(|(name, _)| *name != "PATH" && is_location(name))
        {
            for (position, entry) in value.split(':').enumerate() {
                let path = Path::new(entry);
                let is_inside = |real: PathBuf| siblings.visible.in_folders(&real);
                if (name == "LD_LIBRARY_PATH" && siblings.library_folders.contains(path))
                    || (path.is_absolute() && path.canonicalize().is_ok_and(is_inside))
                {
                    siblings.show_links_of(path);
                    self.add(name, position, entry);
                }
            }
        }
    }

    fn add(&mut self, name: &str, position: usize, entry: &str) {
        self.0.entry(name.into()).or_default().insert(position, entry.into());
    }

    /// The values for a step with all these tools. Entries keep the caller's order.
    pub(super) fn merge<'a>(all: impl Iterator<Item = &'a Self>) -> BTreeMap<String, String> {
        let mut merged = Self::default();
        for (name, entries) in all.flat_map(|env| &env.0) {
            merged.0.entry(name.clone()).or_default().extend(entries.clone());
        }
        let join = |entries: BTreeMap<usize, String>| {
            let mut seen = BTreeSet::new();
            let is_new = |entry: &String| seen.insert(entry.clone());
            let mut entries = Vec::from_iter(entries.into_values());
            // What is no list of paths, such as a URL, must stay as it is.
            if entries.iter().all(|entry| entry.starts_with('/')) {
                entries.retain(is_new);
            }
            entries.join(":")
        };
        merged.0.into_iter().map(|(name, entries)| (name, join(entries))).collect()
    }
}

/// The names of the variables that may reach a step through some tool.
pub(crate) fn candidates(env: &Variables) -> Vec<String> {
    let Modules { set, extended, .. } = Modules::loaded(env);
    let names = passable(env).map(|(name, _)| name.to_owned());
    names.filter(|it| is_location(it) || set.contains(it) || extended.contains(it)).collect()
}

fn is_location(name: &str) -> bool {
    is_listed(name, SEARCH_PATHS) || is_listed(name, ROOTS)
}

fn passable(env: &Variables) -> impl Iterator<Item = (&str, &str)> {
    let all = env.0.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    all.filter(|(name, value)| {
        !is_listed(name, NEVER)
            && !network::is_setting(name)
            && !secret::is_secret(name, value)
            && secret::redact(value) == *value
    })
}

/// A folder in a search path is software. Another variable may name data or scratch space, and so
/// brings only what looks like a prefix.
fn rule_for(name: &str) -> impl Fn(&Path, Private) -> Installation {
    move |folder, private| match Installation::named_by(folder, private) {
        Installation::SingleFile if is_listed(name, SEARCH_PATHS) => {
            Installation::of_folder(folder, private)
        }
        installation => installation,
    }
}

fn is_on_system_path(folder: &str) -> bool {
    SYSTEM_PATH.split(':').any(|usual| Path::new(usual) == Path::new(folder))
}
