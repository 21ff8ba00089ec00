//! A map from relative paths that lists a folder before its entries.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The paths are compared as bytes, which is several times faster than `Path`'s own order.
pub(super) struct PathMap<T>(BTreeMap<OsString, T>);

impl<T> PathMap<T> {
    pub(super) fn get(&self, path: &Path) -> Option<&T> {
        self.0.get(path.as_os_str())
    }

    pub(super) fn get_mut(&mut self, path: &Path) -> Option<&mut T> {
        self.0.get_mut(path.as_os_str())
    }

    pub(super) fn contains_key(&self, path: &Path) -> bool {
        self.get(path).is_some()
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (&Path, &T)> {
        self.0.iter().map(|(path, value)| (Path::new(path), value))
    }
}

impl<T> FromIterator<(PathBuf, T)> for PathMap<T> {
    fn from_iter<I: IntoIterator<Item = (PathBuf, T)>>(entries: I) -> Self {
        Self(entries.into_iter().map(|(path, value)| (path.into(), value)).collect())
    }
}
