//! The note in a developed folder that lets a call with nothing to do end without reading its files.

use std::io;
use std::path::{Path, PathBuf};

use mlb_store::{FileId, Tree};
use serde::{Deserialize, Serialize};

const FILE: &str = ".mlb-develop";

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// A digest of what the environment was made from.
    made_from: Option<FileId>,
    /// A digest of the names of its programs and packages, which change when pip is run in it.
    names: FileId,
    /// The name and folder of each editable project.
    pub(super) editable: Vec<(String, PathBuf)>,
}

/// The entries of one of the environment's folders, sorted, by their paths in the environment.
fn entries(environment: &Path, folder: &Path) -> Vec<PathBuf> {
    let found = environment.join(folder).read_dir().into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(found.map(|entry| folder.join(entry.file_name())));
    paths.sort();
    paths
}

fn in_site_packages(environment: &Path) -> impl Iterator<Item = PathBuf> {
    // conda also links to a Python's folder under a shorter name.
    let is_python = |path: &PathBuf| {
        path.to_string_lossy().starts_with("lib/python") && !environment.join(path).is_symlink()
    };
    let pythons = entries(environment, "lib".as_ref()).into_iter().filter(is_python);
    pythons.flat_map(|python| entries(environment, &python.join("site-packages")))
}

fn names_in(environment: &Path) -> FileId {
    let paths =
        entries(environment, "bin".as_ref()).into_iter().chain(in_site_packages(environment));
    let paths = paths.filter(|path| !path.ends_with("__pycache__"));
    FileId::of(String::from_iter(paths.map(|path| format!("{}\n", path.display()))).as_bytes())
}

/// The packages in a folder that its tree lacks, each as `NAME-VERSION`.
pub(super) fn other_packages(environment: &Path, tree: &std::sync::Arc<Tree>) -> Vec<PathBuf> {
    let is_package = |path: &PathBuf| path.extension().is_some_and(|it| it == "dist-info");
    let others = in_site_packages(environment).filter(|it| is_package(it) && tree.at(it).is_none());
    others.filter_map(|path| Some(path.file_stem()?.into())).collect()
}

impl State {
    pub(super) fn new(
        made_from: Option<FileId>,
        editable: Vec<(String, PathBuf)>,
        folder: &Path,
    ) -> Self {
        Self { made_from, names: names_in(folder), editable }
    }

    pub(super) fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(folder.join(FILE)).ok()?).ok()
    }

    pub(super) fn holds(&self, made_from: Option<FileId>, folder: &Path) -> bool {
        made_from.is_some() && made_from == self.made_from && self.names == names_in(folder)
    }

    /// Call this before the folder changes, as the change may be cut short.
    pub(super) fn forget(folder: &Path) -> io::Result<()> {
        mlb_store::remove_all(&folder.join(FILE))
    }

    pub(super) fn write(&self, folder: &Path) -> io::Result<()> {
        fs_err::write(folder.join(FILE), serde_json::to_vec(self)?)
    }
}
