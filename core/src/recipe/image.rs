//! Reads the keys of a step that concern images: `config`, and `dockerfile` with its options.

use std::collections::BTreeMap;

use mlb_fetchers::ImageConfig;

use super::env;
use super::reader::Reader;
use super::value::{Table, Text, Value};
use crate::dockerfile::words::{ExpandError, Expander};
use crate::error::{Diagnostic, Result};

pub(super) const CONFIG_KEYS: &[&str] = &["env", "user", "workdir", "entrypoint", "cmd", "labels"];

/// The changes that a step's `config` makes to an image's config.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct ConfigSpec {
    env: BTreeMap<String, String>,
    user: Option<String>,
    workdir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    labels: BTreeMap<String, String>,
}

impl ConfigSpec {
    pub(super) fn read(value: &Value, reader: &mut Reader) -> Result<Self> {
        let table = value.table()?;
        table.check_keys("config key", CONFIG_KEYS)?;
        let mut words = |key| table.get(key).map(|list| reader.strings(Some(list))).transpose();
        let spec = Self {
            entrypoint: words("entrypoint")?,
            cmd: words("cmd")?,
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
}

impl DockerfileSpec {
    pub(super) fn read(file: &Value, table: &Table, reader: &mut Reader) -> Result<Self> {
        Ok(Self {
            file: reader.text(Some(file))?.unwrap_or(file.text()?),
            context: reader.text(table.get("context"))?,
            args: reader.pairs(table, "args")?,
            stage: reader.text(table.get("stage"))?,
            bases: reader.pairs(table, "bases")?,
        })
    }

    /// Splits a `context` of the form `NAME/folder`. `NAME` may or may not be a source or step.
    pub(crate) fn context_tree(&self) -> Option<(Text, &str)> {
        let context = self.context.as_ref()?;
        let (name, inside) = context.text.split_once('/').unwrap_or((&context.text, ""));
        Some((context.with(name), inside))
    }
}
