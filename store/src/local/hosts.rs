//! Finding a step's result for this machine, among those that the store has for any host.
//!
//! The key of the step's declared facts names a folder, with an empty file for each result. So two
//! processes never rewrite one list, and the sync of a result makes its entry last too.

use std::path::PathBuf;
use std::time::Duration;

use fs_err as fs;

use super::{Area, Store, names_in};
use crate::{BuildResult, Derivation, Key, Result, Sealed, fsutil};

const HOSTS: &str = "hosts";
/// An entry is written before its result, so a younger one may be about to get that.
const LEAST_AGE: Duration = Duration::from_secs(60);

impl Store {
    fn hosts_folder(&self, declared: impl std::fmt::Display) -> PathBuf {
        self.path(Area::Hints, format!("{HOSTS}/{declared}"))
    }

    /// Makes a result the first that is tried for its declared facts. It takes the place of one that
    /// it was built to replace.
    pub(super) fn list_for_host(&self, key: Key, result: &BuildResult) -> Result<()> {
        let folder = self.hosts_folder(result.derivation.declared().key());
        let path = folder.join(key.to_string());
        fsutil::with_parent(&path, || fs::File::create(&path))?;
        fsutil::set_mtime_nanos(&path, fsutil::now_nanos())?;
        let replaced = result
            .provenance
            .predecessor
            .filter(|old| result.provenance.is_rebuild() && *old != key);
        Ok(replaced.map_or(Ok(()), |old| fsutil::remove_all(&folder.join(old.to_string())))?)
    }

    /// The newest trusted result that has these `declared` facts and whose dependencies `hold`.
    pub fn result_for_host(
        &self,
        declared: Key,
        hold: &dyn Fn(&Derivation) -> bool,
    ) -> Result<Option<Sealed<BuildResult>>> {
        let folder = self.hosts_folder(declared);
        let mut names = names_in(&folder)?;
        if names.len() > 1 {
            let written = |name: &String| {
                folder.join(name).metadata().ok().map(|it| fsutil::mtime_nanos(&it))
            };
            names.sort_by_cached_key(|name| std::cmp::Reverse(written(name)));
        }
        for key in names.iter().filter_map(|name| name.parse().ok()) {
            if let Some(result) = self.result(key)?
                && result.record.derivation.declared().key() == declared
                && hold(&result.record.derivation)
            {
                return Ok(Some(result));
            }
        }
        Ok(None)
    }

    pub(super) fn unlist_removed_results(&self) -> Result<()> {
        for declared in names_in(&self.path(Area::Hints, HOSTS))? {
            let folder = self.hosts_folder(declared);
            for name in names_in(&folder)? {
                let is_old = fsutil::age(&folder.join(&name)).is_some_and(|age| age > LEAST_AGE);
                if is_old && !self.path(Area::Results, &name).exists() {
                    fsutil::remove_all(&folder.join(name))?;
                }
            }
            // This fails, as it should, unless the folder is empty.
            let _ = std::fs::remove_dir(folder);
        }
        Ok(())
    }
}
