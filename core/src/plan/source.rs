//! Planning sources.

use std::path::PathBuf;
use std::sync::Arc;

use mlb_fetchers::{
    Declared, Ecosystem, Form, HiddenParts, InstalledOnto, List, PackageSource, PathRules,
    PathSource, PythonVersion, Rules, Upstream,
};

use super::NodeId;
use crate::error::{Result, Span};
use crate::host::{Host, ask};
use crate::recipe::files::RecipeFile;
use crate::recipe::names::unqualified;
use crate::recipe::source::{self, PackagesSpec, PathSpec, PypiSpec};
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
    /// For Python packages that a step installs: the trees that tell which Python that step has.
    pub(crate) onto: Vec<NodeId>,
}

pub(crate) enum Content {
    Loaded(Arc<Upstream>),
    /// The list of packages is the project's, and is read once the Python is known.
    InProject,
    /// The list of packages is a file of this other source, and is read once that is fetched.
    InSource(NodeId),
}

impl Pinned {
    pub(crate) fn container(&self) -> Option<NodeId> {
        match self.content {
            Content::Loaded(_) | Content::InProject => None,
            Content::InSource(container) => Some(container),
        }
    }

    /// The nodes whose files it takes to read its list of packages.
    pub(crate) fn dependencies(&self) -> impl DoubleEndedIterator<Item = NodeId> {
        self.container().into_iter().chain(self.onto.iter().copied())
    }

    pub(crate) fn packages(&self) -> Option<&PackageSource> {
        if let Declared::Packages(packages) = &self.declared { Some(packages) } else { None }
    }

    pub(crate) fn is_of_conda(&self) -> bool {
        self.packages().is_some_and(|it| matches!(it.ecosystem, Ecosystem::Conda { .. }))
    }

    /// It is false for a `pypi` source with `deps = false`.
    pub(crate) fn takes_dependencies(&self) -> bool {
        self.packages()
            .is_none_or(|it| !matches!(it.ecosystem, Ecosystem::Pypi { deps: false, .. }))
    }

    /// Whether it takes the Python packages from the file of a conda source.
    pub(crate) fn takes_pip_list_of(&self, conda: &Self) -> bool {
        self.packages()
            .zip(conda.packages())
            .is_some_and(|(own, conda)| own.takes_pip_list_of(conda))
    }
}

pub(super) fn path(
    name: &Text,
    spec: PathSpec,
    recipe: &RecipeFile,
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
    let leave_out = vec![recipe.path.clone()];
    Ok(PathSource {
        name: unqualified(&name.text).into(),
        path: found,
        project,
        rules: Rules::Path(Box::new(PathRules { include, exclude, gitignore })),
        leave_out,
    })
}

/// The environment that a step installs a list of packages into.
#[derive(Default)]
pub(super) struct Destination {
    /// The trees that tell which Python it has.
    pub(super) onto: Vec<NodeId>,
    /// Their names, under which the lock files the pin.
    pub(super) name: String,
    pub(super) has_python_of_host: bool,
}

/// `inside` is the path of the list of packages in another source, if it lies in one.
pub(super) fn packages(
    name: &Text,
    spec: PackagesSpec,
    (inside, destination): (Option<PathBuf>, Option<&Destination>),
    recipe: &RecipeFile,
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
        source::Ecosystem::Pypi(PypiSpec {
            mut python,
            index,
            deps,
            extras,
            groups,
            workspace,
        }) => {
            let python_of_host =
                python.is_none() && destination.is_none_or(|it| it.has_python_of_host);
            if python.is_none() && destination.is_none() {
                python = Some(host_python(recipe, host).ok_or_else(|| {
                    name.diagnostic(
                        "there is no python3 on PATH to take the version from",
                        "add python = \"3.11\"",
                    )
                })?);
            }
            let onto = InstalledOnto::with_python(python);
            Ecosystem::Pypi { onto, python_of_host, index, deps, extras, groups, workspace }
        }
        source::Ecosystem::Conda { channels, cuda } => Ecosystem::Conda {
            channels,
            cuda,
            place: layout::default_place(unqualified(&name.text)),
        },
    };
    let form = match destination {
        _ if spec.is_system => Form::System,
        Some(destination) => Form::List { onto: destination.name.clone() },
        None => Form::Files,
    };
    let PackagesSpec { glibc, environment, .. } = spec;
    Ok(Declared::Packages(PackageSource { ecosystem, form, list, glibc, environment }))
}

fn host_python(recipe: &RecipeFile, host: &Host) -> Option<PythonVersion> {
    let mut python = host.command("python3");
    python
        .args(["-I", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"])
        .current_dir(&recipe.folder);
    PythonVersion::parse(&ask(&mut python, false).ok()?.1)
}

/// Reads a source's file of packages from the project.
pub(super) fn load(name: &Text, declared: &Declared, recipe: &RecipeFile) -> Result<Upstream> {
    declared.load(&recipe.folder, false).map_err(|error| {
        let (cause, remedy) = error.into_parts();
        name.diagnostic(format!("the source `{}`: {cause}", name.text), remedy)
    })
}
