//! Reads a `[step.NAME]` table: a script, a Dockerfile or packages to install, with its inputs and resources.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::time::Duration;

use mlb_fetchers::Globs;

use super::env;
use super::image::{ConfigSpec, DockerfileSpec};
use super::names::{Names, check_name};
use super::reader::Reader;
use super::ssh::SshSource;
use super::units::{self, number};
use super::value::{Kind, Table, Text, Value};
use crate::error::{Diagnostic, Result, Span};
use crate::sandbox::layout;

/// The keys that both script steps and Dockerfile steps take.
pub(super) const SHARED_KEYS: &[&str] = &[
    "network", "pass_env", "secrets", "timeout", "retries", "cpus", "memory", "gpus", "cache",
    "caches",
];
pub(super) const SCRIPT_KEYS: &[&str] = &[
    "run",
    "inputs",
    "extends",
    "root",
    "place",
    "workdir",
    "runtime",
    "exclude",
    "env",
    "user",
    "config",
    "tools",
    "host_paths",
    "host_packages",
    "install",
    "package",
];
/// The keys of a step with `install` that concern the environment, and not the builds of its packages.
pub(super) const ENVIRONMENT_KEYS: &[&str] =
    &["install", "package", "extends", "place", "runtime", "exclude", "config", "cache"];
/// The keys that a step with `install` takes neither itself nor from `[defaults]`.
pub(super) const NOT_WITH_INSTALL: &[&str] = &["run", "workdir"];
pub(super) const DOCKERFILE_KEYS: &[&str] =
    &["context", "contexts", "args", "labels", "ssh", "stage", "bases", "inputs"];

pub(super) fn check_keys(table: &Table) -> Result<()> {
    let (what, own) = match table.get("dockerfile") {
        Some(_) => ("key of a dockerfile step", DOCKERFILE_KEYS),
        None => ("step key", SCRIPT_KEYS),
    };
    table.check_keys(what, &[own, SHARED_KEYS, &["dockerfile"]].concat())
}

/// The keys of a `[step.NAME.package.NAME]` table.
pub(super) fn package_keys() -> Vec<&'static str> {
    let mut keys = [SCRIPT_KEYS, SHARED_KEYS, &["needs"]].concat();
    keys.retain(|key| !ENVIRONMENT_KEYS.contains(key) && *key != "workdir");
    keys
}

#[derive(Clone)]
pub(crate) struct InstallSpec {
    /// The package sources, and the sources or steps that hold wheels.
    pub(crate) sources: Vec<Text>,
    /// How a package is built that has no table of its own.
    pub(crate) build: StepSpec,
    pub(crate) packages: Vec<PackageSpec>,
}

/// How one package is built.
#[derive(Clone)]
pub(crate) struct PackageSpec {
    pub(crate) name: Text,
    /// The packages of the environment that the build sees.
    pub(crate) needs: Vec<Text>,
    pub(crate) build: StepSpec,
}

/// A step's qualified name, and what the names in it stand for.
type Own<'a> = (&'a Text, &'a Names);

impl InstallSpec {
    fn read(step: Own, sources: &Value, table: &Table, reader: &mut Reader) -> Result<Self> {
        let mut keys = table.entries().iter().map(|(key, _)| key);
        if let Some(key) = keys.find(|key| NOT_WITH_INSTALL.contains(&&*key.text)) {
            return Err(key.diagnostic(
                format!("a step with `install` takes no `{}`", key.text),
                "put the script into another step, which extends this one",
            ));
        }
        let (shared, mut packages) = (table.without(ENVIRONMENT_KEYS), Vec::new());
        for (package, own) in table.section("package")? {
            let own = own.table()?;
            own.check_keys("key of a package", &package_keys())?;
            packages.push(PackageSpec {
                name: package.clone(),
                needs: reader.texts(own.get("needs"))?,
                build: StepSpec::of_keys(step, &own.over(&shared, "env")?, reader)?,
            });
        }
        let mut sources = reader.texts(Some(sources))?;
        sources.retain(|source| !source.text.is_empty());
        let sources = sources.into_iter().map(|source| step.1.qualify(source)).collect();
        Ok(Self { sources, build: StepSpec::of_keys(step, &shared, reader)?, packages })
    }
}

/// A variable that the step gets, but that is not in its cache key.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Passed {
    pub(crate) name: String,
    /// `None` takes the value from the caller's environment.
    pub(crate) value: Option<String>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) enum SecretSource {
    Variable(Passed),
    File(String),
    /// The content of a file, read by the submitting machine for a cluster job.
    Packed(Vec<u8>),
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Secret {
    /// The name that the step knows the secret by; by default, that of its variable or file.
    pub(crate) id: String,
    pub(crate) source: SecretSource,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Workdir {
    /// The source or step that the folder is in. `None` stands for the step's image.
    pub(crate) tree: Option<Text>,
    /// The path inside the tree: empty, or starting with a slash.
    pub(crate) inside: String,
    pub(crate) span: Span,
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct StepSpec {
    pub(crate) run: String,
    /// False for a step that has no `run`, such as one that only changes its base's config.
    pub(crate) has_script: bool,
    #[serde(skip)]
    pub(crate) dockerfile: Option<DockerfileSpec>,
    #[serde(skip)]
    pub(crate) install: Option<Box<InstallSpec>>,
    pub(crate) root: Option<Text>,
    pub(crate) user: Option<Text>,
    pub(crate) config: Option<ConfigSpec>,
    pub(crate) gpus: u32,
    pub(crate) caches: BTreeSet<String>,
    /// The step's `inputs` and the trees that `workdir` and `runtime` name, without repeats.
    pub(crate) inputs: Vec<Text>,
    pub(crate) extends: Option<Text>,
    pub(crate) place: Option<Text>,
    pub(crate) workdir: Option<Workdir>,
    pub(crate) runtime: Vec<Text>,
    pub(crate) exclude: Globs,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) tools: Vec<Text>,
    pub(crate) host_paths: Vec<Text>,
    pub(crate) host_packages: bool,
    pub(crate) network: bool,
    pub(crate) pass_env: Vec<Passed>,
    pub(crate) secrets: Vec<Secret>,
    pub(crate) ssh: Vec<SshSource>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) retries: u32,
    pub(crate) cpus: Option<NonZeroU32>,
    pub(crate) memory: Option<u64>,
    pub(crate) cache: bool,
}

impl StepSpec {
    pub(super) fn read(own @ (name, _): Own, table: &Table, reader: &mut Reader) -> Result<Self> {
        check_keys(table)?;
        let only_configures = table.get("config").and(table.get("extends")).is_some();
        let has_work = ["run", "dockerfile", "install"].iter().any(|key| table.get(key).is_some());
        if !has_work && !only_configures {
            return Err(name.diagnostic(
                format!("the step `{}` has no `run`", name.text),
                "add the script that fills $out, as in run = 'make'",
            ));
        }
        let install = match (table.get("install"), table.get("package")) {
            (Some(sources), _) => Some(InstallSpec::read(own, sources, table, reader)?.into()),
            (None, Some(package)) => {
                let message = "`package` says how a step with `install` builds one";
                return Err(
                    Diagnostic::new(message, "add `install`, or remove this").at(&package.span)
                );
            }
            (None, None) => None,
        };
        Ok(Self { install, ..Self::of_keys(own, table, reader)? })
    }

    /// The sources and steps that it sees as they are, and does not install.
    pub(crate) fn seen(&self) -> Vec<&Text> {
        let packages = self.install.iter().flat_map(|install| &install.packages);
        let own = self.extends.iter().chain(&self.root).chain(&self.inputs);
        own.chain(packages.flat_map(|package| package.build.seen())).collect()
    }

    pub(crate) fn installed(&self) -> &[Text] {
        self.install.as_ref().map_or(&[], |install| &install.sources)
    }

    fn of_keys((name, names): Own, table: &Table, reader: &mut Reader) -> Result<Self> {
        let qualify = |name| names.qualify(name);
        let dockerfile = table
            .get("dockerfile")
            .map(|file| DockerfileSpec::read(file, table, reader))
            .transpose()?;
        let run = table.get("run").map(Value::text).transpose()?.map(|run| run.text);
        let mut step = Self {
            has_script: run.is_some(),
            run: run.unwrap_or_default(),
            // `[defaults]` gives its `root` to the step that builds that root too, which ignores it.
            root: reader
                .text(table.get("root"))?
                .map(qualify)
                .filter(|root| root.text != name.text),
            user: reader.text(table.get("user"))?,
            config: table
                .get("config")
                .map(|config| ConfigSpec::read(config, reader))
                .transpose()?,
            gpus: gpus(table, reader)?,
            caches: (reader.texts(table.get("caches"))?.into_iter())
                .map(|name| check_name(&name).map(|()| name.text))
                .collect::<Result<_>>()?,
            inputs: Vec::new(),
            extends: reader.text(table.get("extends"))?.map(qualify),
            place: reader.text(table.get("place"))?.map(place).transpose()?,
            workdir: reader.text(table.get("workdir"))?.map(|it| workdir(it, names)).transpose()?,
            runtime: reader.texts(table.get("runtime"))?.into_iter().map(qualify).collect(),
            exclude: reader.globs(table.get("exclude"))?,
            env: env::read(table, reader)?,
            tools: reader.texts(table.get("tools"))?,
            host_paths: reader.texts(table.get("host_paths"))?,
            host_packages: reader.flag(table.get("host_packages"))?.unwrap_or(true),
            network: reader.flag(table.get("network"))?.unwrap_or(dockerfile.is_some()),
            pass_env: pass_env(table, reader)?,
            secrets: secrets(table, reader)?,
            ssh: reader
                .texts(table.get("ssh"))?
                .iter()
                .map(SshSource::parse)
                .collect::<Result<_>>()?,
            timeout: reader.parsed(
                table.get("timeout"),
                "a duration",
                "\"45s\", \"90m\" or \"2h\"",
                |text| units::duration(text).filter(|time| !time.is_zero()),
            )?,
            retries: reader
                .parsed(table.get("retries"), "a number of retries", "2", number)?
                .unwrap_or(0),
            cpus: reader.parsed(table.get("cpus"), "a whole number of cores", "4", number)?,
            memory: reader.parsed(
                table.get("memory"),
                "an amount of memory",
                "\"512M\" or \"8G\"",
                |text| units::size(text).filter(|bytes| *bytes > 0),
            )?,
            cache: reader.flag(table.get("cache"))?.unwrap_or(true),
            dockerfile,
            install: None,
        };

        let is_base =
            |name: &Text| step.extends.iter().chain(&step.root).any(|base| base.text == name.text);
        step.runtime.retain(|name| !is_base(name));
        let implied = step.workdir.iter().flat_map(|workdir| &workdir.tree).chain(&step.runtime);
        let declared = Vec::from_iter(reader.texts(table.get("inputs"))?.into_iter().map(qualify));
        for input in declared.iter().chain(implied) {
            if !is_base(input) && step.inputs.iter().all(|known| known.text != input.text) {
                step.inputs.push(input.clone());
            }
        }
        let secret_files = step.secrets.iter_mut().filter_map(|secret| match &mut secret.source {
            SecretSource::File(path) => Some(path),
            _ => None,
        });
        for path in secret_files.chain(step.ssh.iter_mut().flat_map(|source| &mut source.paths)) {
            *path = names.anchored(path);
        }
        Ok(step)
    }
}

pub(super) fn gpus(table: &Table, reader: &mut Reader) -> Result<u32> {
    let count = reader.parsed(table.get("gpus"), "a number of GPUs", "1", number)?;
    Ok(count.unwrap_or(0))
}

/// Normalises a path to `/a/b`, or returns `None` if it holds `..`.
fn normal_path(path: &str) -> Option<String> {
    let parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
    parts.map(|part| (part != "..").then(|| format!("/{part}"))).collect()
}

fn place(place: Text) -> Result<Text> {
    let refuse = |why: &str| {
        place.diagnostic(
            format!("{:?} cannot be a place: {why}", place.text),
            "use a path such as \"/opt/env\"",
        )
    };
    let normal = normal_path(&place.text).filter(|_| place.text.starts_with('/'));
    let text = normal.ok_or_else(|| refuse("it must be absolute, without `..`"))?;
    if text.contains(':') {
        return Err(refuse("PATH cannot hold a colon"));
    }
    if layout::is_reserved(&text) {
        return Err(refuse("the sandbox needs it"));
    }
    Ok(Text { text, ..place })
}

fn workdir(workdir: Text, names: &Names) -> Result<Workdir> {
    let (tree, inside) = names.split(&workdir.text);
    match normal_path(inside) {
        Some(inside) if !workdir.text.is_empty() && !matches!(tree, "." | "..") => {
            let tree = (!tree.is_empty()).then(|| names.qualify(workdir.with(tree)));
            Ok(Workdir { tree, inside, span: workdir.span })
        }
        _ => Err(workdir.diagnostic(
            format!("{:?} is not a folder of a source or step", workdir.text),
            "write NAME or NAME/folder, as in workdir = \"code/python\"",
        )),
    }
}

fn passed(entry: &Text) -> Result<Passed> {
    let (name, value) = entry
        .text
        .split_once('=')
        .map_or((&*entry.text, None), |(name, value)| (name, Some(value)));
    env::check_name(name, entry)?;
    if name == "PATH" {
        return Err(entry.diagnostic(
            "PATH decides what a step runs, so it must be in the key",
            "declare `tools`, or set it in `env`",
        ));
    }
    Ok(Passed { name: name.into(), value: value.map(Into::into) })
}

fn pass_env(table: &Table, reader: &mut Reader) -> Result<Vec<Passed>> {
    let entries = reader.texts(table.get("pass_env"))?;
    let all = entries.iter().map(passed).collect::<Result<Vec<_>>>()?;
    for Passed { name, value } in &all {
        value.iter().for_each(|value| reader.note_variable(name, value));
    }
    Ok(all)
}

/// `secrets` is a list, or a table whose keys are the secrets' ids.
fn secrets(table: &Table, reader: &mut Reader) -> Result<Vec<Secret>> {
    let all: Vec<_> = match table.get("secrets") {
        Some(Value { kind: Kind::Table(_), .. }) => (reader.pairs(table, "secrets")?.into_iter())
            .map(|(id, entry)| Ok(Secret { id: id.text, ..secret(&entry)? }))
            .collect::<Result<_>>()?,
        list => reader.texts(list)?.iter().map(secret).collect::<Result<_>>()?,
    };
    reader.secrets.extend(all.iter().filter_map(|secret| match &secret.source {
        SecretSource::Variable(variable) => variable.value.clone(),
        _ => None,
    }));
    Ok(all)
}

fn secret(entry: &Text) -> Result<Secret> {
    let before_value = entry.text.split('=').next().unwrap_or_default();
    if before_value.contains(['/', '.']) {
        let id = entry.text.rsplit('/').next().unwrap_or_default().into();
        return Ok(Secret { id, source: SecretSource::File(entry.text.clone()) });
    }
    Ok(Secret { id: before_value.into(), source: SecretSource::Variable(passed(entry)?) })
}
