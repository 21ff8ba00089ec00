//! Examines the host programs that a recipe declares as `tools`.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use rayon::prelude::*;

use super::Host;
use super::finder::Finder;
use super::installation::Private;
use super::siblings::Loader;
pub(crate) use super::tool::{Tool, ToolError};
use crate::error::{Diagnostic, Result, Span};

/// The toolbox's name for a tool. A relative path or a version manager's shim depends on the folder
/// of the recipe that declares it, so a tool of an `included` recipe has that folder in its name.
pub(crate) fn tool_id(declared: &str, included: Option<&Path>) -> String {
    included.map_or(declared.into(), |folder| format!("{declared}\0{}", folder.display()))
}

fn declared_in(id: &str) -> &str {
    id.split('\0').next().unwrap_or(id)
}

/// The examined tools, by their [`tool_id`].
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Toolbox(BTreeMap<String, Result<Tool, ToolError>>);

impl Toolbox {
    /// Examines the tools in parallel. An unusable one is no error yet: its step may run elsewhere.
    pub(crate) fn examine<'a>(
        ids: impl Iterator<Item = &'a str>,
        host: &Host,
        project: &Path,
    ) -> Self {
        let mut by_folder = BTreeMap::<_, HashSet<_>>::new();
        for id in ids {
            let folder = id.split_once('\0').map_or(project, |(_, folder)| Path::new(folder));
            by_folder.entry(folder).or_default().insert(id);
        }
        if by_folder.is_empty() {
            return Self::default();
        }
        let home = host.home().and_then(|home| home.canonicalize().ok());
        let loader = Loader::new(host.variable("LD_LIBRARY_PATH"));
        let examined = by_folder.into_par_iter().flat_map_iter(|(project, ids)| {
            let finder = Finder::new(host, Private { home: home.as_deref(), project }, &loader);
            ids.into_par_iter()
                .map(|id| (id.into(), finder.tool(declared_in(id))))
                .collect::<Vec<_>>()
        });
        Self(examined.collect())
    }

    pub(crate) fn has_examined(&self, id: &str) -> bool {
        self.0.contains_key(id)
    }

    pub(crate) fn error_of(&self, id: &str) -> Option<&ToolError> {
        self.0.get(id)?.as_ref().err()
    }

    /// Fails if the tool is unusable. `place`, such as " on the nodes", follows its name in the message.
    pub(crate) fn require(&self, id: &str, span: &Span, place: &str) -> Result<()> {
        self.error_of(id).map_or(Ok(()), |why| {
            Err(Diagnostic::new(
                format!("cannot use the tool `{}`{place}: {why}", declared_in(id)),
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

    pub(crate) fn get(&self, id: &str) -> Option<&Tool> {
        self.0.get(id)?.as_ref().ok()
    }
}
