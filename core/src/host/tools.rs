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
