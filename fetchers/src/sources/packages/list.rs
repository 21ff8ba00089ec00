//! A list of packages: as the recipe declares it, as it is once its files are read, and its spec.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mlb_store::secret::url_credentials;
use mlb_store::{FileId, redact};

use super::choice::Located;
use super::environment::{self, Environment};
use super::files::Files;
use super::listing::InstalledOnto;
use super::pylock::{Pylock, Selection};
use super::pyproject::{self, Pyproject};
use super::requirements::{Context, Locked, Requirements, Term, Wheels};
use super::solver::Held;
use super::{conda_locks, poetry};
use crate::error::Result;
use crate::pin::Package;
use crate::pin::spec::{
    self, CONTENTS, HIDDEN, HIDDEN_IN_FILES, INSTALLED_ONTO, ORIGINS, WITH_USERS_CHANNELS,
};
use crate::prefix::{BASE_PACKAGES, conda_parts};
use crate::python::names::normal_name;
use crate::python::target::{self, Target};
use crate::{Entry, Error, Fetcher, Sha256, Spec};

/// Raise this whenever the same packages would give another system, since pins hold its tree.
const SYSTEM_LAYOUT: u32 = 1;

#[derive(Clone, Debug)]
pub enum List {
    Inline(Vec<String>),
    File {
        /// The file's name as the recipe spells it.
        written: String,
        /// The file's path, relative to the folder that the source is loaded from.
        path: PathBuf,
    },
}

#[derive(Clone, Debug)]
pub enum Ecosystem {
    Pypi {
        /// Its Python is unknown until the environment that installs the source is.
        onto: InstalledOnto,
        python_of_host: bool,
        index: Option<String>,
        deps: bool,
        extras: Vec<String>,
        groups: Option<Vec<String>>,
        /// Take what all members of a uv workspace need, and none of the members.
        workspace: bool,
    },
    /// `place` is the path at which steps see the source. The generated `explicit.txt` lists the files
    /// under it.
    Conda { channels: Vec<String>, place: String, cuda: Option<String> },
}

/// What the source's tree is.
#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    /// The packages' files.
    Files,
    /// Only their list, for a step that installs them. `onto` names what gives it its Python, if anything.
    List { onto: String },
    /// A root filesystem.
    System,
}

#[derive(Clone, Debug)]
pub struct PackageSource {
    pub ecosystem: Ecosystem,
    pub form: Form,
    pub list: List,
    /// The N of the oldest glibc 2.N that the packages must run on.
    pub glibc: u32,
    /// Which environment of a `pixi.lock`, or which category of a `conda-lock.yml`.
    pub environment: Option<String>,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a run has only a few")]
pub(super) enum Wanted {
    Wheels(Wheels),
    Conda(Environment),
    /// The conda packages of a lock or an explicit file, and whether that has Python packages too.
    Exactly(Vec<Located>, bool),
}

/// A source whose list has been read.
#[derive(Debug)]
pub(crate) struct Request {
    pub(super) source: PackageSource,
    pub(super) wanted: Wanted,
}

impl PackageSource {
    pub(crate) fn spec(&self) -> Spec {
        let list = match &self.list {
            List::Inline(lines) => lines.join("\n"),
            List::File { written, .. } => written.clone(),
        };
        let lines = |all: &[String]| Some(all.join("\n")).filter(|text| !text.is_empty());
        let onto = if let Form::List { onto } = &self.form { Some(onto) } else { None };
        let spec =
            (Spec::default().with("arch", target::ARCH).with("glibc", format!("2.{}", self.glibc)))
                .with_some(INSTALLED_ONTO, onto)
                .with_some("environment", self.environment.as_ref());
        match &self.ecosystem {
            Ecosystem::Pypi { onto, python_of_host, index, deps, extras, groups, workspace } => {
                spec.with("pypi", list)
                    .with_some("python", onto.python)
                    .with_flag("python_of_host", *python_of_host)
                    .with_some("index", index.as_ref())
                    .with_some("deps", (!deps).then_some(false))
                    .with_flag("workspace", *workspace)
                    .with_some("extras", lines(extras))
                    .with_some("groups", groups.as_ref().map(|groups| groups.join("\n")))
            }
            Ecosystem::Conda { channels, place, cuda } => {
                let spec =
                    spec.with_some("channels", lines(channels)).with_some("cuda", cuda.as_ref());
                match self.form {
                    Form::Files => spec.with("conda", list).with("place", place),
                    Form::List { .. } => spec.with("conda", list),
                    Form::System => spec.with("system", list).with("layout", SYSTEM_LAYOUT),
                }
            }
        }
    }

    /// The source for an environment. A version of Python that the recipe names stays.
    pub fn installed_onto(&self, environment: InstalledOnto) -> Self {
        let mut source = self.clone();
        if let Ecosystem::Pypi { onto, .. } = &mut source.ecosystem {
            *onto = InstalledOnto { python: onto.python.or(environment.python), ..environment };
        }
        source
    }

    /// Whether this is a `pypi` source on the same file as `other`, and so takes that file's `pip:` list.
    pub fn takes_pip_list_of(&self, other: &Self) -> bool {
        matches!((&self.ecosystem, &self.list, &other.list),
            (Ecosystem::Pypi { .. }, List::File { path, .. }, List::File { path: theirs, .. }) if path == theirs)
    }

    fn inline_lines(&self) -> &[String] {
        if let List::Inline(lines) = &self.list { lines } else { &[] }
    }

    pub(crate) fn load(&self, folder: &Path, untrusted: bool) -> Result<Request> {
        let files = Files { root: untrusted.then(|| folder.to_owned()) };
        let (path, text) = match &self.list {
            List::File { path, .. } => (Some(folder.join(path)), files.read(&folder.join(path))?),
            List::Inline(lines) => (None, lines.join("\n")),
        };
        let path = path.as_deref();
        if self.environment.is_some() && !path.is_some_and(conda_locks::is_one) {
            return Err(Error::new(
                "`environment` chooses from a pixi.lock or a conda-lock.yml",
                "remove it",
            ));
        }
        let wanted = match (&self.ecosystem, path) {
            (Ecosystem::Pypi { .. }, _) => {
                Wanted::Wheels(self.load_wheels(folder, files, path, &text)?)
            }
            (Ecosystem::Conda { channels, cuda, .. }, Some(path)) if conda_locks::is_one(path) => {
                if !channels.is_empty() || cuda.is_some() {
                    return Err(Error::new(
                        "a lock settles the packages and where they are, so `channels` and `cuda` would have no effect",
                        "remove them",
                    ));
                }
                let locked = conda_locks::read(
                    &text,
                    path.parent().unwrap_or(folder),
                    self.environment.as_deref(),
                )?;
                Wanted::Exactly(locked.conda, !locked.python.is_empty())
            }
            (_, Some(_)) if environment::is_explicit(&text) => {
                Wanted::Exactly(environment::explicit(&text)?, false)
            }
            (Ecosystem::Conda { channels, cuda, .. }, _) => {
                let mut environment = match path {
                    Some(path) if is_yaml(path) => Environment::from_yaml(&text)?,
                    _ => Environment::from_lines(text.lines()),
                };
                if self.form == Form::System {
                    let sysroot = format!("sysroot_{}=2.{}", environment::SUBDIR, self.glibc);
                    environment
                        .specs
                        .extend(BASE_PACKAGES.map(String::from).into_iter().chain([sysroot]));
                    environment.channels = vec!["conda-forge".into(), "nodefaults".into()];
                }
                Wanted::Conda(Environment { cuda: cuda.clone(), ..environment }.checked(channels)?)
            }
        };
        Ok(Request { source: self.clone(), wanted })
    }

    /// `text` is that of the file at `path`, or else the recipe's own list.
    fn load_wheels(
        &self,
        folder: &Path,
        files: Files,
        path: Option<&Path>,
        text: &str,
    ) -> Result<Wheels> {
        let Ecosystem::Pypi { onto, index, deps, extras, groups, workspace, .. } = &self.ecosystem
        else {
            unreachable!("only a pypi source has wheels")
        };
        let remedy =
            "put a `conda` source with python into `install`, or make the step extend a venv";
        let python = onto
            .python
            .ok_or_else(|| Error::new("the environment that installs it has no Python", remedy))?;
        let (target, beside) =
            (Target { python, glibc: self.glibc }, path.and_then(Path::parent).unwrap_or(folder));
        let context =
            Context { file: path, workdir: folder, files: &files, are_constraints: false };
        let (mut requirements, mut locked, mut deps) = (Requirements::default(), Locked::No, *deps);
        let mut project_folder = None;
        let name = path.and_then(|path| path.file_name()?.to_str()).unwrap_or_default();
        if *workspace && name != "uv.lock" {
            return Err(Error::new(
                "`workspace` chooses from a uv.lock",
                "name that file, or remove it",
            ));
        }
        match path {
            Some(path) if pyproject::is_one(path) => requirements.add_project(path, &files)?,
            _ if name == "uv.lock" => {
                (locked, project_folder) = (Locked::ByUv(beside.into()), Some(beside.to_owned()));
                requirements.as_written.push(Term::Line(FileId::of(text.as_bytes()).to_string()));
            }
            _ if name == "poetry.lock" => {
                let project = Pyproject::in_folder(beside, &files)?;
                let lock = poetry::translate(text, &project, &target, (extras, groups.as_deref()))?;
                let context = Context { file: None, workdir: beside, ..context };
                requirements.add(&lock.wanted.join("\n"), context)?;
                deps &= lock.constraints.is_some();
                requirements.add(
                    &lock.constraints.unwrap_or_default().join("\n"),
                    Context { are_constraints: true, ..context },
                )?;
                (requirements.named_indexes, requirements.is_from_lock) = (lock.indexes, true);
            }
            Some(path) if conda_locks::is_one(path) => {
                locked = Locked::Choices(
                    conda_locks::read(text, beside, self.environment.as_deref())?.python,
                );
            }
            _ if name.ends_with(".toml") => {
                let selection = Selection {
                    folder: beside,
                    target: &target,
                    extras,
                    groups: groups.as_deref(),
                    accepts: &|_, _| true,
                };
                locked = Locked::Choices(Pylock::parse(text)?.choices(&selection)?);
            }
            Some(path) if is_yaml(path) => requirements.add(
                &Environment::from_yaml(text)?.pip.join("\n"),
                Context { file: None, workdir: beside, ..context },
            )?,
            _ => requirements.add(text, context)?,
        }
        let has_options = !extras.is_empty() || groups.as_ref().is_some_and(|it| !it.is_empty());
        if has_options
            && requirements.projects.is_empty()
            && !(name.ends_with(".toml") || ["uv.lock", "poetry.lock"].contains(&name))
        {
            return Err(Error::new(
                "`extras` and `groups` choose from a pyproject.toml or a project's lock",
                "remove them",
            ));
        }
        if !matches!(locked, Locked::No) && (index.is_some() || !deps) {
            return Err(Error::new(
                format!(
                    "{name} settles the packages and where they are, so `index` and `deps` would have no effect"
                ),
                "remove them",
            ));
        }
        index.iter().for_each(|index| requirements.use_index(index));

        let project_folder =
            project_folder.or_else(|| Some(requirements.projects.first()?.parent()?.into()));
        let project = project_folder
            .as_ref()
            .map(|it| Pyproject::in_folder(it, &files))
            .transpose()?
            .unwrap_or_default();
        if self.form != Form::Files {
            project.check_uv_settings()?;
        }
        let further = requirements.projects.iter().skip(1).filter_map(|file| file.parent());
        for folder in project_folder.iter().map(PathBuf::as_path).chain(further) {
            let own = Pyproject::in_folder(folder, &files)?.other_terms(
                folder,
                !extras.is_empty(),
                groups.is_some(),
            );
            let terms = own
                .into_iter()
                .chain(Pyproject::of_workspace(folder, &files).and_then(|it| it.uv_terms()));
            requirements.as_written.extend(terms.map(Term::Line));
        }
        // The extras of a lock are in its lines already.
        let extras = if name == "poetry.lock" { Vec::new() } else { extras.clone() };
        let installed = onto.conda.iter().filter_map(|file| held_for_conda(file)).collect();
        Ok(Wheels {
            requirements,
            locked,
            target,
            deps,
            are_installed: self.form != Form::Files,
            extras,
            groups: groups.clone(),
            is_whole_workspace: *workspace,
            folder: folder.into(),
            files,
            project,
            installed,
        })
    }
}

fn is_yaml(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "yml" || it == "yaml")
}

/// Most conda packages of Python projects have the project's name and version.
fn held_for_conda(file: &str) -> Option<Held> {
    let [name, version, build] = conda_parts(file);
    let name = normal_name(if name == "pytorch" {
        "torch"
    } else {
        name.strip_suffix("-base").unwrap_or(name)
    });
    let is_for_python =
        build.contains("py") && name.starts_with(|c: char| c.is_ascii_alphanumeric());
    (is_for_python && version.parse::<pep440_rs::Version>().is_ok())
        .then(|| Held { spec: format!("{name}=={version}"), name })
}

impl Request {
    /// The spec, with the digests of the wheels that the list names by path. Where this machine lacks
    /// one, its digest is taken from whichever of the lock's `entries` was made for this list.
    pub(super) fn spec_with_wheels(&self, fetcher: &Fetcher, entries: &[Entry]) -> Result<Spec> {
        let mut on_disk = BTreeMap::new();
        if let Wanted::Wheels(Wheels { requirements, .. }) = &self.wanted {
            for term in &requirements.as_written {
                if let Term::DigestOf(path) = term {
                    on_disk.insert(path.as_path(), fetcher.local_sha256(path)?);
                }
            }
        }
        let with = |pinned: &[Package]| {
            self.spec_with(|path| {
                let in_pin = || pinned.iter().find(|package| path.ends_with(&package.file));
                on_disk.get(path)?.clone().or_else(|| Some(in_pin()?.sha256.clone()))
            })
        };
        // A pin that was solved in the file's own channels alone also serves where the user's may follow.
        let pinned_alone = |spec: Spec| {
            let alone = spec.without(&[WITH_USERS_CHANNELS]);
            let has = |spec: &Spec| entries.iter().any(|it| it.spec.without(&[HIDDEN]) == *spec);
            if has(&alone) && !has(&spec) { alone } else { spec }
        };
        with(&[]).map(pinned_alone).or_else(|absent| {
            let entry = entries.iter().find(|it| {
                with(it.pin.identity.packages())
                    .is_ok_and(|spec| spec == it.spec.without(&[HIDDEN]))
            });
            let cause = format!("cannot read the wheel {}", absent.display());
            entry.map(|it| it.spec.clone()).ok_or_else(|| Error::new(cause, "correct its path"))
        })
    }

    /// The spec, with digests of what the list's files ask for. Comments and line endings do not
    /// count. The error is the path of a wheel for which `digest_of` has no answer.
    pub(super) fn spec_with(
        &self,
        digest_of: impl Fn(&Path) -> Option<Sha256>,
    ) -> Result<Spec, PathBuf> {
        let joined = |terms: &[Term]| {
            let lines = terms.iter().map(|term| match term {
                Term::Line(line) => Ok(line.clone()),
                Term::DigestOf(path) => {
                    digest_of(path).map(|it| it.to_string()).ok_or(path.clone())
                }
            });
            lines.collect::<Result<Vec<_>, _>>().map(|lines| lines.join("\n"))
        };
        let (asked, origins) = match &self.wanted {
            Wanted::Wheels(Wheels { locked: Locked::Choices(choices), folder, .. }) => {
                (choices.iter().map(|choice| choice.describe(folder)).collect(), String::new())
            }
            Wanted::Wheels(Wheels { requirements, .. }) => {
                (joined(&requirements.as_written)?, joined(&requirements.origins)?)
            }
            Wanted::Conda(Environment { specs, channels, .. }) => {
                (format!("{}\n\n{}", specs.join("\n"), channels.join("\n")), channels.join("\n"))
            }
            Wanted::Exactly(files, _) => {
                (files.iter().map(Located::describe).collect(), String::new())
            }
        };
        let is_plain = |line: &String| !line.starts_with('-') && !line.contains(".whl");
        let is_self_contained =
            matches!(&self.source.list, List::Inline(lines) if lines.iter().all(is_plain));
        let inline = self.source.inline_lines().join("\n");
        let channels = match &self.source.ecosystem {
            Ecosystem::Conda { channels, .. } => channels.join("\n"),
            Ecosystem::Pypi { .. } => String::new(),
        };
        // Credentials in the recipe itself are counted under `HIDDEN`.
        let mut written = url_credentials(&asked);
        written.retain(|it| !it.starts_with('$') && !inline.contains(it) && !channels.contains(it));
        let digest = |text: &str| FileId::of(redact(text).as_bytes());
        let is_open = matches!(&self.wanted, Wanted::Conda(it) if !it.channels.is_empty() && !it.has_only_own_channels);
        Ok((self.source.spec())
            .with_flag(WITH_USERS_CHANNELS, is_open)
            .with_some(ORIGINS, (!origins.is_empty()).then(|| digest(&origins)))
            .with_some(HIDDEN_IN_FILES, spec::digest_of(&written))
            .with_some(CONTENTS, (!is_self_contained).then(|| digest(&asked))))
    }
}
