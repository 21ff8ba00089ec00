//! The part of a machine that one step can see, and whether a result's dependencies hold there.
//!
//! A list of dependencies may come from a stranger. So a path that the step could not see is never
//! looked at: to the step it would be absent.

use std::path::{Path, PathBuf};

use mlb_store::HostUse;

use super::dependency::{
    ABSENT, Aspect, Dependency, is_header_or_library, state_of_confinement, unescaped,
};
use super::entry::UNKNOWN;
use crate::host::tools::Tool;
use crate::sandbox::Confinement;
use crate::sandbox::layout::{self, SYSTEM_FOLDERS};

/// This machine, or the nodes of a cluster's pool.
pub(crate) trait Machine: Sync {
    /// The state of each of the dependencies with these names.
    fn states(&self, names: &[&str]) -> Vec<String>;
}

/// What a step asks to see of its host.
pub(crate) struct Shown<'a> {
    /// It runs on the host's root, and not in an image.
    pub(crate) has_system: bool,
    pub(crate) has_libraries: bool,
    pub(crate) tools: &'a [&'a Tool],
    pub(crate) host_paths: &'a [PathBuf],
}

pub(crate) struct HostView<'a> {
    machine: Box<dyn Machine + 'a>,
    pub(super) has_system: bool,
    has_libraries: bool,
    /// The system's folders and the tools' installations.
    provided: Vec<PathBuf>,
    /// Each of the step's `host_paths`, and the real path behind it.
    pub(super) host_paths: Vec<(PathBuf, PathBuf)>,
    /// The user's own folders that lie in the system's or in a tool's, as `/usr/src/app` does. A
    /// sandbox covers them, and the secret files too.
    pub(crate) covered: Vec<PathBuf>,
    secret_files: &'a [PathBuf],
}

impl<T: Machine + ?Sized> Machine for &T {
    fn states(&self, names: &[&str]) -> Vec<String> {
        (**self).states(names)
    }
}

impl<'a> HostView<'a> {
    /// `private` has the real paths of the project, the home folder and the store.
    pub(crate) fn new(
        machine: impl Machine + 'a,
        Shown { has_system, has_libraries, tools, host_paths }: Shown,
        private: &[PathBuf],
        secret_files: &'a [PathBuf],
    ) -> Self {
        let system = SYSTEM_FOLDERS.iter().filter(|_| has_system).map(Path::new);
        let provided = system.chain(tools.iter().flat_map(|tool| tool.folders()));
        let targets =
            host_paths.iter().map(|path| Dependency::of(Aspect::Target, path).to_string());
        let targets = Vec::from_iter(targets);
        let reals = machine.states(&Vec::from_iter(targets.iter().map(String::as_str)));
        let reals = reals.iter().map(|real| unescaped(real).into_owned());
        let mut view = Self {
            machine: Box::new(machine),
            has_system,
            has_libraries,
            provided: provided.map(Path::to_owned).collect(),
            host_paths: host_paths
                .iter()
                .cloned()
                .zip(reals)
                .filter(|(_, real)| real.is_absolute())
                .collect(),
            secret_files,
            covered: Vec::new(),
        };
        let is_covered = |folder: &&PathBuf| {
            view.provided.iter().any(|root| lies_in(folder, root))
                && !view.is_asked_for(folder)
                && !layout::is_reserved(&folder.to_string_lossy())
        };
        view.covered = private.iter().filter(is_covered).cloned().collect();
        view
    }

    /// The real folders and files that the step sees, each with all that is in it.
    pub(super) fn roots(&self) -> impl Iterator<Item = &Path> {
        self.provided
            .iter()
            .chain(self.host_paths.iter().map(|(_, real)| real))
            .map(PathBuf::as_path)
    }

    fn is_asked_for(&self, path: &Path) -> bool {
        self.host_paths.iter().any(|(_, real)| lies_in(path, real))
    }

    /// Whether a sandbox shows the host's own entry at a path.
    pub(super) fn shows(&self, path: &Path) -> bool {
        let depth = |folder: &Path| lies_in(path, folder).then_some(folder.as_os_str().len());
        let hidden = self.covered.iter().chain(self.secret_files).filter_map(|it| depth(it)).max();
        self.roots().any(|root| depth(root) > hidden)
    }

    /// Whether `host_packages = false` leaves a dependency out.
    pub(super) fn leaves_out(&self, dependency: &Dependency) -> bool {
        !self.has_libraries
            && match dependency {
                Dependency::Library(_) => true,
                Dependency::Path(_, path) if self.is_asked_for(path) => false,
                Dependency::Path(Aspect::Listing, path) => {
                    is_header_or_library(&path.join("any.so"))
                }
                Dependency::Path(_, path) => is_header_or_library(path),
                _ => false,
            }
    }

    /// The dependency on all of one of the `roots`.
    pub(super) fn whole<'p>(&self, root: &'p Path) -> Dependency<'p> {
        let is_whole = self.has_libraries || self.is_asked_for(root);
        Dependency::of(if is_whole { Aspect::Tree } else { Aspect::TreeWithoutLibraries }, root)
    }

    /// Whether the step could learn the state of the dependency with this name.
    pub(crate) fn sees(&self, name: &str) -> bool {
        let is_unconfined = || {
            self.machine.states(&[&Dependency::Confinement.to_string()])
                == [state_of_confinement(Confinement::None)]
        };
        match Dependency::parse(name) {
            Some(Dependency::Path(Aspect::Target, path)) => {
                self.host_paths.iter().any(|(it, _)| *it == path)
            }
            Some(Dependency::Path(Aspect::Tree | Aspect::TreeWithoutLibraries, path)) => {
                self.roots().any(|root| root == path)
            }
            Some(Dependency::Path(_, path)) => {
                self.shows(&path)
                    || (self.has_system && !layout::is_of_kernel(&path) && is_unconfined())
            }
            _ => true,
        }
    }

    /// The state that the step would now find for each of these names.
    fn states_of(&self, names: &[&str]) -> Vec<String> {
        let are_seen: Vec<_> = names.iter().map(|name| self.sees(name)).collect();
        let seen =
            names.iter().zip(&are_seen).filter(|(_, is_seen)| **is_seen).map(|(name, _)| *name);
        let mut states = self.machine.states(&Vec::from_iter(seen)).into_iter();
        let state =
            |is_seen| if is_seen { states.next().unwrap_or(UNKNOWN.into()) } else { ABSENT.into() };
        are_seen.into_iter().map(state).collect()
    }

    /// Whether the step would find all these dependencies as they were.
    pub(crate) fn holds<'u>(&self, used: impl Iterator<Item = (&'u str, &'u str)>) -> bool {
        // Whole folders take long, and are read only if all else holds.
        let (trees, rest): (Vec<_>, Vec<_>) =
            used.partition(|(name, _)| Dependency::is_whole_folder(name));
        [rest, trees].into_iter().filter(|part| !part.is_empty()).all(|part| {
            let (names, recorded): (Vec<_>, Vec<_>) = part.into_iter().unzip();
            !recorded.contains(&UNKNOWN) && self.states_of(&names) == recorded
        })
    }

    pub(crate) fn holds_all(&self, used: &HostUse) -> bool {
        self.holds(used.iter().map(|(name, state)| (name.as_str(), state.as_str())))
    }

    /// The same dependencies, with their present states.
    pub(crate) fn present(&self, used: &HostUse) -> HostUse {
        let names = Vec::from_iter(used.keys().map(String::as_str));
        used.keys().cloned().zip(self.states_of(&names)).collect()
    }
}

/// Like `Path::starts_with` for normal paths, and several times faster.
fn lies_in(path: &Path, folder: &Path) -> bool {
    let rest =
        path.as_os_str().as_encoded_bytes().strip_prefix(folder.as_os_str().as_encoded_bytes());
    rest.is_some_and(|rest| matches!(rest, [] | [b'/', ..]) || folder.parent().is_none())
}
