//! One examined tool: its programs, and what a step must see and be told to run them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mlb_store::Tree;

use super::inode::Inode;
use super::installation::Installation;
use super::names;
use super::program::Program;
use super::tool_env::ToolEnv;
use super::visible::Visible;
use crate::sandbox::Mount;

#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Tool {
    /// The name or path as the recipe writes it.
    pub(crate) declared: String,
    /// Where the tool was found, if that was in a venv. `programs` then has the venv's base Python.
    pub(super) in_venv: Option<PathBuf>,
    /// The tool, then the programs that it runs if it is a script.
    pub(crate) programs: Vec<Program>,
    pub(crate) visible: Visible,
    pub(super) env: ToolEnv,
    /// Whether the search for the prefixes that it needs reached a limit.
    pub(super) is_cut_short: bool,
}

/// Why a tool cannot be used. It holds only text, since a cluster's node sends it to the driver.
#[derive(Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{0}")]
pub(crate) struct ToolError(String);

impl ToolError {
    pub(super) fn new(why: impl ToString) -> Self {
        Self(why.to_string())
    }
}

impl Tool {
    /// The canonical folders of the host that a step sees because of the tool, each at its own path.
    pub(crate) fn folders(&self) -> impl Iterator<Item = &Path> {
        self.visible.folders.iter().map(PathBuf::as_path)
    }

    /// The other paths of the host that a step reaches because of the tool: single files and symlinks.
    /// The tool's facts hold their digests and targets.
    pub(crate) fn own_paths(&self) -> impl Iterator<Item = &Path> {
        let alone = self.programs.iter().filter(|it| it.installation == Installation::SingleFile);
        let others = self.visible.files.keys().chain(self.visible.links.keys());
        alone.map(|program| &program.real).chain(others).map(PathBuf::as_path)
    }

    /// One of the `own_paths` that is no longer as it was when the tool was examined.
    pub(crate) fn changed_path(&self) -> Option<&Path> {
        let alone = self.programs.iter().filter_map(|it| Some((&it.real, it.content.as_ref()?)));
        let mut files = alone.chain(&self.visible.files);
        let file = files.find(|(path, id)| mlb_store::hash_file(path).ok().as_ref() != Some(id));
        file.map(|(path, _)| path.as_path())
    }

    /// The variables that a step gets for its tools. `PATH` holds only the folders to add to the step's.
    pub(crate) fn variables<'a>(tools: impl Iterator<Item = &'a Self>) -> BTreeMap<String, String> {
        ToolEnv::merge(tools.map(|tool| &tool.env))
    }

    /// Makes a tool that is declared as `~/bin/x` run by that path, in a step whose home is `home`.
    pub(crate) fn mount_in_home(&self, home: &Path) -> Option<Mount> {
        let inside = Path::new(self.declared.strip_prefix("~/")?);
        let stays_inside = inside.is_relative() && !inside.iter().any(|name| name == "..");
        stays_inside.then(|| self.programs[0].launcher(home.join(inside)))
    }

    /// Whether the tree has a symlink to this tool, or a copy of a Python, which still needs its library.
    pub(crate) fn is_linked_from(&self, tree: &Tree) -> bool {
        let leads_here = |target: &Path| {
            let inode = Inode::of(target);
            self.programs.iter().any(|program| target == program.path || inode == program.inode)
        };
        let is_copied = |program: &Program| {
            let content = || program.content.or_else(|| mlb_store::hash_file(&program.real).ok());
            names::is_python(&program.name) && content().is_some_and(|id| tree.has_file(id))
        };
        tree.absolute_link_targets().into_iter().any(leads_here) || is_copied(&self.programs[0])
    }
}
