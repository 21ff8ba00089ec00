//! Planning sources.

use std::path::PathBuf;

use mlb_fetchers::{
    Declared, Ecosystem, HiddenParts, List, PackageSource, PathRules, PathSource, PythonVersion,
    Rules, Upstream,
};

use super::NodeId;
use crate::error::{Result, Span};
use crate::host::{Host, ask};
use crate::recipe::Recipe;
use crate::recipe::source::{self, PackagesSpec, PathSpec};
use crate::recipe::value::Text;
use crate::sandbox::layout;

/// A source that is downloaded, and that `mlb.lock` pins.
pub(crate) struct Pinned {
    pub(crate) declared: Declared,
    pub(crate) content: Content,
    /// Takes the secrets out of the source's spec before that is written down.
    pub(crate) hidden: HiddenParts,
    /// This is false for `lock = false`, and the source is then resolved on every run.
    pub(crate) is_locked: bool,
    pub(crate) span: Span,
}

pub(crate) enum Content {
    Loaded(Box<Upstream>),
    /// The list of packages is a file of this other source, and is read once that is fetched.
    InSource(NodeId),
}

impl Pinned {
    pub(crate) fn container(&self) -> Option<NodeId> {
        match self.content {
            Content::Loaded(_) => None,
            Content::InSource(container) => Some(container),
        }
    }
}

pub(super) fn path(
    name: &Text,
    spec: PathSpec,
    recipe: &Recipe,
    host: &Host,
) -> Result<PathSource> {
    let PathSpec { path, include, exclude, gitignore } = spec;
    let project = recipe.folder.clone();
    let written = host.locate(&path.text, &project);
    // A file keeps the name that it was given by, even where that is a symlink.
    let found = match (written.is_file(), written.parent(), written.file_name()) {
        (true, Some(folder), Some(file)) => folder.canonicalize().map(|folder| folder.join(file)),
        _ => written.canonicalize(),
    };
    let found = found.map_err(|error| {
        let message =
            format!("cannot read {:?} for the source `{}`: {error}", path.text, name.text);
        path.diagnostic(
            message,
            "name a file or folder; a relative path starts at the recipe's folder",
        )
    })?;
    let leave_out = vec![recipe.file.clone()];
    Ok(PathSource {
        name: name.text.clone(),
        path: found,
        project,
        rules: Rules::Path(Box::new(PathRules { include, exclude, gitignore })),
        leave_out,
    })
}

/// `inside` is the path of the list of packages in another source, if it lies in one.
pub(super) fn packages(
    name: &Text,
    spec: PackagesSpec,
    inside: Option<PathBuf>,
    recipe: &Recipe,
    host: &Host,
) -> Result<Declared> {
    let list = match spec.list {
        source::List::Inline(lines) => List::Inline(lines),
        source::List::File(file) => List::File {
            path: inside.unwrap_or_else(|| host.locate(&file.text, &recipe.folder)),
            written: file.text,
        },
    };
    let ecosystem = match spec.ecosystem {
        source::Ecosystem::Pypi { python, index, deps } => {
            let unknown = || {
                name.diagnostic(
                    "there is no python3 on PATH to take the version from",
                    "add python = \"3.11\"",
                )
            };
            Ecosystem::Pypi {
                python_of_host: python.is_none(),
                python: python.or_else(|| host_python(recipe, host)).ok_or_else(unknown)?,
                index,
                deps,
            }
        }
        source::Ecosystem::Conda { channels } => {
            Ecosystem::Conda { channels, place: layout::default_place(&name.text) }
        }
    };
    Ok(Declared::Packages(PackageSource { ecosystem, list, glibc: spec.glibc }))
}

fn host_python(recipe: &Recipe, host: &Host) -> Option<PythonVersion> {
    let mut python = host.command("python3");
    python
        .args(["-I", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"])
        .current_dir(&recipe.folder);
    PythonVersion::parse(&ask(&mut python, false).ok()?.1)
}

/// Reads a source's file of packages from the project.
pub(super) fn load(name: &Text, declared: &Declared, recipe: &Recipe) -> Result<Upstream> {
    declared.load(&recipe.folder, false).map_err(|error| {
        let (cause, remedy) = error.into_parts();
        name.diagnostic(format!("the source `{}`: {cause}", name.text), remedy)
    })
}
