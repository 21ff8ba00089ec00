//! Reads the keys of a step that concern images: `config`, and `dockerfile` with its options.

use std::collections::BTreeMap;

use mlb_fetchers::ImageConfig;

use super::reader::Reader;
use super::value::{Table, Text, Value};
use super::{env, healthcheck};
use crate::dockerfile::state::ports;
use crate::dockerfile::words::{ExpandError, Expander};
use crate::error::{Diagnostic, Result};

pub(super) const CONFIG_KEYS: &[&str] = &[
    "env",
    "user",
    "workdir",
    "entrypoint",
    "cmd",
    "labels",
    "ports",
    "volumes",
    "stop_signal",
    "healthcheck",
    "shell",
    "onbuild",
];

/// The changes that a step's `config` makes to an image's config. Its JSON is in the step's key.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct ConfigSpec {
    env: BTreeMap<String, String>,
    user: Option<String>,
    workdir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    labels: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ports: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    volumes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_signal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    healthcheck: Option<serde_json::Map<String, serde_json::Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    shell: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) onbuild: Option<Vec<String>>,
}

fn exposed_ports(table: &Table, reader: &mut Reader) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for port in reader.texts(table.get("ports"))? {
        all.extend(ports(&port.text).map_err(|diagnostic| diagnostic.at(&port.span))?);
    }
    Ok(all)
}

fn volumes(table: &Table, reader: &mut Reader) -> Result<Vec<String>> {
    let items = table.get("volumes").map(Value::list).transpose()?.unwrap_or_default();
    items.iter().filter_map(|it| reader.absolute_path(Some(it), "\"/data\"").transpose()).collect()
}

impl ConfigSpec {
    pub(super) fn read(value: &Value, reader: &mut Reader) -> Result<Self> {
        let table = value.table()?;
        table.check_keys("config key", CONFIG_KEYS)?;
        let mut words = |key| table.get(key).map(|list| reader.strings(Some(list))).transpose();
        let spec = Self {
            entrypoint: words("entrypoint")?,
            cmd: words("cmd")?,
            shell: words("shell")?,
            onbuild: words("onbuild")?,
            ports: exposed_ports(table, reader)?,
            volumes: volumes(table, reader)?,
            stop_signal: reader.string(table.get("stop_signal"))?,
            healthcheck: (table.get("healthcheck"))
                .map(|check| healthcheck::read(check, reader))
                .transpose()?,
            env: env::read(table, reader)?,
            user: reader.string(table.get("user"))?,
            workdir: reader.absolute_path(table.get("workdir"), "\"/app\"")?,
            labels: (reader.pairs(table, "labels")?.into_iter())
                .map(|(name, value)| (name.text, value.text))
                .collect(),
        };
        let remedy = "correct it, or write \\$ for the character itself";
        spec.apply(ImageConfig::default())
            .map_err(|why| Diagnostic::new(why, remedy).at(&value.span))?;
        Ok(spec)
    }

    /// Returns `config` with the changes made. In `env`, `$NAME` is the variable's old value.
    pub(crate) fn apply(&self, mut config: ImageConfig) -> Result<ImageConfig, ExpandError> {
        let before = config.clone();
        let value_of = |name: &str| {
            let usual = (name == "PATH").then_some(crate::sandbox::layout::SYSTEM_PATH);
            before.variable(name).or(usual).map(Into::into)
        };
        let expander = Expander { escape: '\\', reads_quotes: false, value_of: &value_of };
        for (name, value) in &self.env {
            config.set_variable(name, &expander.expand(value)?);
        }
        config.user = self.user.clone().unwrap_or(config.user);
        config.working_dir = self.workdir.clone().unwrap_or(config.working_dir);
        if let Some(entrypoint) = &self.entrypoint {
            // As in Docker, a new entrypoint drops the `cmd` that was meant for the old one.
            (config.entrypoint, config.cmd) = (entrypoint.clone(), Vec::new());
        }
        config.cmd = self.cmd.clone().unwrap_or(config.cmd);
        config.labels.extend(self.labels.clone());
        let member = |name: &String| (name.clone(), Default::default());
        config.exposed_ports.extend(self.ports.iter().map(member));
        config.volumes.extend(self.volumes.iter().map(member));
        config.stop_signal = self.stop_signal.clone().unwrap_or(config.stop_signal);
        config.healthcheck = self.healthcheck.clone().unwrap_or(config.healthcheck);
        config.shell = self.shell.clone().unwrap_or(config.shell);
        config.on_build = self.onbuild.clone().unwrap_or(config.on_build);
        Ok(config)
    }
}

#[derive(Clone)]
pub(crate) struct DockerfileSpec {
    pub(crate) file: Text,
    pub(crate) context: Option<Text>,
    pub(crate) args: Vec<(Text, Text)>,
    pub(crate) stage: Option<Text>,
    /// Names that the Dockerfile uses, each with the source, step or image that replaces it.
    pub(crate) bases: Vec<(Text, Text)>,
    /// Names of stages or images, each with what replaces it, as Docker's `--build-context` takes that.
    pub(crate) contexts: Vec<(Text, Text)>,
    pub(crate) labels: Vec<(Text, Text)>,
}

impl DockerfileSpec {
    pub(super) fn read(file: &Value, table: &Table, reader: &mut Reader) -> Result<Self> {
        Ok(Self {
            file: reader.text(Some(file))?.unwrap_or(file.text()?),
            context: reader.text(table.get("context"))?,
            args: reader.pairs(table, "args")?,
            stage: reader.text(table.get("stage"))?,
            bases: reader.pairs(table, "bases")?,
            contexts: reader.pairs(table, "contexts")?,
            labels: reader.pairs(table, "labels")?,
        })
    }
}
