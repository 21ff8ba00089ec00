//! What a `pyproject.toml` says of a project's dependencies and of how it is built.

use std::path::Path;

use toml::{Table, Value};

use super::files::Files;
use crate::error::Result;
use crate::python::names::normal_name;
use crate::{Error, Sha256};

pub(super) const FILE: &str = "pyproject.toml";
/// The other files in which a build may find a project's dependencies.
const OF_SETUPTOOLS: [&str; 3] = ["setup.py", "setup.cfg", "requirements.txt"];
/// uv's settings that shape a build. mlb builds by itself, and has fields for the same.
const OF_UVS_BUILDS: [&str; 3] =
    ["config-settings", "config-settings-package", "extra-build-variables"];

/// uv's settings that say only how it works, or how the project itself is packaged.
const CHOOSE_NOTHING: [&str; 12] = [
    "build-backend",
    "cache-dir",
    "cache-keys",
    "compile-bytecode",
    "link-mode",
    "managed",
    "native-tls",
    "package",
    "publish-url",
    "python-downloads",
    "python-preference",
    "required-version",
];
const VERSION_PLUGINS: [&str; 5] =
    ["setuptools-scm", "use-scm-version", "hatch-vcs", "pdm-backend", "dynamic-versioning"];

pub(super) fn is_one(path: &Path) -> bool {
    path.ends_with(FILE)
}

pub(super) fn uv_table(pyproject: &Table) -> Option<&Table> {
    pyproject.get("tool")?.get("uv")?.as_table()
}

/// Whether uv or Poetry would install the project in a folder, and not only what it depends on.
pub fn is_python_package(folder: &Path) -> bool {
    let project = Pyproject::in_folder(folder, &Files { root: None }).unwrap_or_default();
    let flags = [["tool", "uv", "package"], ["tool", "poetry", "package-mode"]];
    let said = flags.iter().find_map(|path| project.at(path)?.as_bool());
    said.unwrap_or_else(|| {
        project.at(&["build-system"]).is_some() || folder.join("setup.py").is_file()
    })
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pyproject(Table);

impl Pyproject {
    /// The file in `folder`. A project that has none gives an empty one.
    pub(super) fn in_folder(folder: &Path, files: &Files) -> Result<Self> {
        let path = folder.join(FILE);
        let text = if path.exists() { files.read(&path)? } else { String::new() };
        let invalid = |why: toml::de::Error| {
            Error::new(format!("cannot read {}: {}", path.display(), why.message()), "correct it")
        };
        text.parse().map(Self).map_err(invalid)
    }

    pub(super) fn at(&self, path: &[&str]) -> Option<&Value> {
        let (first, rest) = path.split_first()?;
        rest.iter().try_fold(self.0.get(*first)?, |value, key| value.get(key))
    }

    pub(super) fn texts(&self, path: &[&str]) -> Vec<String> {
        let items = self.at(path).and_then(Value::as_array).into_iter().flatten();
        items.filter_map(|item| Some(item.as_str()?.into())).collect()
    }

    pub(super) fn dependencies(&self) -> Vec<String> {
        self.texts(&["project", "dependencies"])
    }

    /// Whether the project leaves a field to its build backend.
    pub(super) fn is_dynamic(&self, field: &str) -> bool {
        self.at(&["project"]).is_none()
            || self.texts(&["project", "dynamic"]).iter().any(|it| it == field)
    }

    /// All that decides a solution besides `dependencies`, as lines for a digest. There are none for a
    /// project that has only those.
    pub(super) fn other_terms(
        &self,
        folder: &Path,
        has_extras: bool,
        has_groups: bool,
    ) -> Vec<String> {
        let is_dynamic = self.is_dynamic("dependencies")
            || (has_extras && self.is_dynamic("optional-dependencies"));
        let tables = [
            self.at(&["project", "optional-dependencies"]).filter(|_| has_extras),
            self.at(&["dependency-groups"]).filter(|_| has_groups),
        ];
        let of_files = is_dynamic.then(|| self.digest_of_files(folder).to_string());
        let tables = tables.into_iter().flatten().map(Value::to_string);
        self.uv_terms().into_iter().chain(tables).chain(of_files).collect()
    }

    /// Its settings for uv, as far as they may choose packages.
    pub(super) fn uv_terms(&self) -> Option<String> {
        let mut settings = uv_table(&self.0)?.clone();
        settings.retain(|key, _| !CHOOSE_NOTHING.contains(&key));
        (!settings.is_empty()).then(|| Value::Table(settings).to_string())
    }

    /// The root of the uv workspace that lies around a project.
    pub(super) fn of_workspace(folder: &Path, files: &Files) -> Option<Self> {
        let mut around =
            folder.ancestors().skip(1).filter_map(|it| Self::in_folder(it, files).ok());
        around.find(|project| project.at(&["tool", "uv", "workspace"]).is_some())
    }

    /// Whether its build takes the version from git, by a plugin that can be told it instead.
    pub(super) fn asks_git_for_version(&self, folder: &Path) -> bool {
        let script = mlb_store::read_text(&folder.join("setup.py"), 64 << 20).unwrap_or_default();
        let text = (self.build_requirements().join(" ") + &script).replace('_', "-");
        self.is_dynamic("version") && VERSION_PLUGINS.iter().any(|plugin| text.contains(plugin))
    }

    /// A digest of the files that say what a project needs, to run and to be built.
    pub(super) fn digest_of_files(&self, folder: &Path) -> Sha256 {
        let named = self.at(&["tool", "setuptools", "dynamic", "dependencies", "file"]);
        let named = named
            .map_or(&[][..], |it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
        let others = OF_SETUPTOOLS.into_iter().filter(|_| self.is_dynamic("dependencies"));
        let names = [FILE].into_iter().chain(others).chain(named.iter().filter_map(Value::as_str));
        let read = |name| mlb_store::read_text(&folder.join(name), 64 << 20).unwrap_or_default();
        Sha256::of(Vec::from_iter(names.map(read)).join("\0").as_bytes())
    }

    /// Refuses a setting of uv's that mlb would not honour.
    pub(super) fn check_uv_settings(&self) -> Result<()> {
        match OF_UVS_BUILDS.into_iter().find(|key| self.at(&["tool", "uv", key]).is_some()) {
            Some(key) => Err(Error::new(
                format!("mlb does not honour `tool.uv.{key}` in {FILE}"),
                "remove it, and set the build's variables in `package.NAME.env` of the step that installs",
            )),
            None => Ok(()),
        }
    }

    /// Whether uv is told so of a package: for all by the flag `setting`, or in the list `SETTING-package`.
    pub(super) fn uv_says(&self, setting: &str, package: &str) -> bool {
        let listed = self.texts(&["tool", "uv", &format!("{setting}-package")]);
        self.at(&["tool", "uv", setting]).and_then(Value::as_bool) == Some(true)
            || listed.iter().any(|name| normal_name(name) == normal_name(package))
    }

    /// What uv is told to add to a package's build requirements.
    pub(super) fn extra_build_requirements(&self, package: &str) -> Vec<String> {
        let all = self.at(&["tool", "uv", "extra-build-dependencies"]).and_then(Value::as_table);
        let own =
            all.into_iter().flatten().filter(|(name, _)| normal_name(name) == normal_name(package));
        let entries = own.filter_map(|(_, list)| list.as_array()).flatten();
        entries
            .filter_map(|entry| Some(entry.get("requirement").unwrap_or(entry).as_str()?.into()))
            .collect()
    }

    /// As pip has them for a project that names none.
    pub(super) fn build_requirements(&self) -> Vec<String> {
        match self.at(&["build-system", "requires"]) {
            Some(_) => self.texts(&["build-system", "requires"]),
            None => vec!["setuptools>=40.8.0".into()],
        }
    }

    /// The backend's name, and the project's folders that hold it.
    pub(super) fn backend(&self) -> (&str, Vec<String>) {
        let named = self.at(&["build-system", "build-backend"]).and_then(Value::as_str);
        (
            named.unwrap_or("setuptools.build_meta:__legacy__"),
            self.texts(&["build-system", "backend-path"]),
        )
    }
}
