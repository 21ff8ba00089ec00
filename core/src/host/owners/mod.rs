//! Which package owns a file of the host. This only explains misses, and never decides a hit.

mod index;
mod prefixes;
mod system;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use mlb_store::HostUse;
use parking_lot::Mutex;

use self::index::Index;
pub(crate) use self::index::Package;
use self::system::SystemPackages;
use super::Host;
use super::usage::dependency::{ABSENT, Aspect, Dependency};

/// Each database is read once, when the first path needs it.
pub(crate) struct Owners<'a> {
    host: &'a Host,
    system: OnceLock<SystemPackages>,
    /// The packages that are installed in each folder, by pip or conda. Most folders have none.
    folders: Mutex<HashMap<PathBuf, Index>>,
}

impl<'a> Owners<'a> {
    pub(crate) fn new(host: &'a Host) -> Self {
        Self { host, system: OnceLock::new(), folders: Mutex::default() }
    }

    fn system(&self) -> &SystemPackages {
        self.system.get_or_init(|| SystemPackages::read(Path::new("/"), self.host))
    }

    /// All the packages in a folder on which a step depends as a whole.
    fn in_tree(&self, name: &str) -> Vec<Arc<Package>> {
        match Dependency::parse(name) {
            Some(Dependency::Path(Aspect::Tree, path)) if path == Path::new("/usr") => {
                self.system().packages().to_vec()
            }
            Some(Dependency::Path(Aspect::Tree, path)) => prefixes::read(&path).packages().to_vec(),
            _ => Vec::new(),
        }
    }

    /// The owner of a file or link. No folder in `path` may be a symlink.
    fn of_path(&self, path: &Path) -> Option<Arc<Package>> {
        self.system().owner(path).or_else(|| {
            let mut folders = self.folders.lock();
            // The nearest folder comes first, since pip may have replaced a package of conda's.
            path.ancestors().skip(1).find_map(|folder| {
                let index = folders.entry(folder.into()).or_insert_with(|| prefixes::read(folder));
                index.owner(path.strip_prefix(folder).ok()?)
            })
        })
    }

    /// The owner of the file or link behind a dependency in that state. Folders belong to nobody.
    pub(crate) fn of(&self, name: &str, state: &str) -> Option<Arc<Package>> {
        let is_file = state != ABSENT && !state.starts_with("folder");
        match Dependency::parse(name)? {
            Dependency::Path(Aspect::Entry | Aspect::File | Aspect::Status, path) if is_file => {
                self.of_path(&path)
            }
            _ => None,
        }
    }

    /// The version of each owner, by name. Two prefixes may have one name, which then gets both versions.
    pub(super) fn versions(&self, used: &HostUse) -> BTreeMap<String, String> {
        let mut owners: BTreeSet<_> = used.keys().flat_map(|name| self.in_tree(name)).collect();
        owners.extend(used.iter().filter_map(|(name, state)| self.of(name, state)));
        let mut versions = BTreeMap::<String, String>::new();
        for Package { name, version } in owners.iter().map(Arc::as_ref) {
            let known = versions.entry(name.clone()).or_default();
            known.extend([if known.is_empty() { "" } else { " and " }, version]);
        }
        versions
    }
}

/// A database's file, or nothing if it cannot be read.
fn text_of(path: impl AsRef<Path>) -> String {
    String::from_utf8(std::fs::read(path).unwrap_or_default())
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}
