//! The folder of `mlb develop`, in which the user also works.

use std::io;
use std::path::{Path, PathBuf};

use mlb_fetchers::package_name;
use mlb_store::{Checkout, FileId, Node, OutputFolder, Store, some_paths};
use serde::{Deserialize, Serialize};

use crate::error::{CliError, Result};
use crate::ui::terminal::warn;

const STATE: &str = ".mlb-develop";

/// The note that lets a call with nothing to do end without reading the folder's files.
#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// A digest of what the environment was made from.
    pub(super) made_from: Option<FileId>,
    /// A digest of the names of its programs and packages, which change when pip is run in it.
    pub(super) names: FileId,
    /// The name and folder of each editable project.
    pub(super) editable: Vec<(String, PathBuf)>,
    /// `--no-project` was given.
    pub(super) no_project: bool,
    /// mlb has added the package beside the recipe.
    pub(super) adds_project: bool,
    /// The recipe itself installs that package.
    pub(super) has_own_project: bool,
}

pub(super) struct Folder {
    pub(super) path: PathBuf,
}

/// The project of a `.dist-info` folder.
fn project_of(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?.strip_suffix(".dist-info")?;
    Some(package_name(name.split('-').next()?))
}

fn shown<'p>(packages: impl IntoIterator<Item = &'p PathBuf>) -> String {
    some_paths(&Vec::from_iter(packages.into_iter().filter_map(|it| it.file_stem().map(Path::new))))
}

impl Folder {
    /// The entries of one of its folders, sorted, by their paths from its top.
    fn entries(&self, folder: &Path) -> Vec<PathBuf> {
        let found = self.path.join(folder).read_dir().into_iter().flatten().flatten();
        let mut paths = Vec::from_iter(found.map(|entry| folder.join(entry.file_name())));
        paths.sort();
        paths
    }

    fn in_site_packages(&self) -> impl Iterator<Item = PathBuf> {
        // conda also links to a Python's folder under a shorter name.
        let is_python = |path: &PathBuf| {
            path.to_string_lossy().starts_with("lib/python") && !self.path.join(path).is_symlink()
        };
        let pythons = self.entries("lib".as_ref()).into_iter().filter(is_python);
        pythons.flat_map(|python| self.entries(&python.join("site-packages")))
    }

    pub(super) fn names(&self) -> FileId {
        let paths = self.entries("bin".as_ref()).into_iter().chain(self.in_site_packages());
        let paths = paths.filter(|path| !path.ends_with("__pycache__"));
        FileId::of(String::from_iter(paths.map(|path| format!("{}\n", path.display()))).as_bytes())
    }

    pub(super) fn state(&self) -> Option<State> {
        serde_json::from_slice(&std::fs::read(self.path.join(STATE)).ok()?).ok()
    }

    pub(super) fn holds(&self, state: &State, made_from: Option<FileId>) -> bool {
        made_from.is_some() && made_from == state.made_from && state.names == self.names()
    }

    pub(super) fn write(&self, state: &State) -> io::Result<()> {
        fs_err::write(self.path.join(STATE), serde_json::to_vec(state)?)
    }

    /// None of the paths in `keep` may lie in the folder.
    pub(super) fn claim<'a>(
        &self,
        store: &'a Store,
        keep: impl Iterator<Item = &'a Path>,
    ) -> Result<OutputFolder> {
        let is_venv = self.path.join("pyvenv.cfg").exists();
        let hint = is_venv.then_some("if it is another tool's venv, or a copy of one, remove it");
        OutputFolder::claim(&self.path, store, keep)
            .map_err(|it| CliError::from(it).hint_if_any(hint))
    }

    pub(super) fn fill(
        &self,
        copy: &OutputFolder,
        environment: &Checkout,
        store: &Store,
    ) -> Result {
        let refuse = |what: String| {
            let folder = self.path.display();
            CliError::usage(format!("{folder} was changed where mlb has to write: {what}"))
        };
        let site_of = |package: &Path| environment.tree.at(package.parent()?);
        let is_twin = |package: &PathBuf| {
            let Some(Node::Folder(site)) = site_of(package) else { return false };
            site.children().any(|(name, _)| project_of(name) == project_of(package))
        };
        let packages = || self.in_site_packages().filter(|path| project_of(path).is_some());
        let others = || packages().filter(|path| environment.tree.at(path).is_none());
        // Two installs of a package would mix their files.
        let records = packages().filter(is_twin).map(|package| package.join("RECORD"));
        let records = copy.not_as_written(records.collect());
        if !records.is_empty() {
            let replaced =
                Vec::from_iter(records.iter().filter_map(|it| Some(it.parent()?.into())));
            let names = Vec::from_iter(replaced.iter().filter_map(|it: &PathBuf| project_of(it)));
            return Err(refuse(shown(&replaced))
                .hint(format!(
                    "pip or uv has installed these; uninstall them with it: {}",
                    names.join(" ")
                ))
                .hint("`uv run` installs the project again, unless it has --no-sync"));
        }
        // The copy may be cut short.
        mlb_store::remove_all(&self.path.join(STATE))?;
        copy.fill(&[(String::new(), environment)], store).map_err(|error| match error {
            mlb_store::Error::WouldReplace { entries, .. } => {
                refuse(entries).hint("move an edited file away, or remove the whole folder")
            }
            other => other.into(),
        })?;
        let (usable, stranded): (Vec<_>, Vec<_>) = others().partition(|it| site_of(it).is_some());
        if !usable.is_empty() {
            warn(format_args!(
                "these packages are not from the recipe, so CI lacks them; they stay: {}",
                shown(&usable)
            ));
        }
        if !stranded.is_empty() {
            warn(format_args!(
                "you have installed these for another Python, so this one lacks them: {}",
                shown(&stranded)
            ));
        }
        Ok(())
    }
}
