//! The host programs that a recipe declares as `tools`, and what a step must see and be told to run them.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use mlb_store::Tree;
use rayon::prelude::*;

use super::finder::Finder;
use super::inode::Inode;
use super::installation::{Installation, Private};
use super::program::Program;
use super::siblings::Loader;
use super::tool_env::ToolEnv;
use super::visible::Visible;
use super::{Host, file_name, names};
use crate::error::{Diagnostic, Result, Span};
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

/// The examined tools, by the name that the recipe declares.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Toolbox(BTreeMap<String, Result<Tool, ToolError>>);

impl Toolbox {
    /// Examines the tools in parallel. An unusable one is no error yet: its step may run elsewhere.
    pub(crate) fn examine<'a>(
        declared: impl Iterator<Item = &'a str>,
        host: &Host,
        project: &Path,
    ) -> Self {
        let declared: HashSet<_> = declared.collect();
        if declared.is_empty() {
            return Self::default();
        }
        let home = host.home().and_then(|home| home.canonicalize().ok());
        let loader = Loader::new(host.variable("LD_LIBRARY_PATH"));
        let finder = Finder::new(host, Private { home: home.as_deref(), project }, &loader);
        Self(declared.into_par_iter().map(|name| (name.into(), finder.tool(name))).collect())
    }

    pub(crate) fn has_examined(&self, declared: &str) -> bool {
        self.0.contains_key(declared)
    }

    pub(crate) fn error_of(&self, declared: &str) -> Option<&ToolError> {
        self.0.get(declared)?.as_ref().err()
    }

    /// Fails if the tool is unusable. `place`, such as " on the nodes", follows its name in the message.
    pub(crate) fn require(&self, name: &str, span: &Span, place: &str) -> Result<()> {
        self.error_of(name).map_or(Ok(()), |why| {
            Err(Diagnostic::new(
                format!("cannot use the tool `{name}`{place}: {why}"),
                "install it, put it on PATH, or give its whole path",
            )
            .at(span))
        })
    }

    pub(crate) fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.0.values().flatten()
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let cut_short = self.tools().filter(|tool| tool.is_cut_short).map(|Tool { declared, .. }| {
            format!("the tool `{declared}` leads to too many files to follow them all; if a step misses a folder, add that to `host_paths`")
        });
        cut_short.chain(self.tools().filter_map(|tool| {
            let (venv, base) = (tool.in_venv.as_ref()?.display(), tool.programs[0].path.display());
            Some(format!("{venv} belongs to a venv; steps get the Python behind it, {base}, and none of the venv's packages"))
        }))
    }

    pub(crate) fn get(&self, declared: &str) -> Option<&Tool> {
        self.0.get(declared)?.as_ref().ok()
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

    pub(crate) fn is_compiler(&self) -> bool {
        self.programs.iter().any(|program| {
            names::is_compiler(&program.name) || names::is_compiler(file_name(&program.real))
        })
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
