//! The keys of a step that concern images: `config`, and `dockerfile` with its companions.

use std::collections::BTreeMap;

use mlb_fetchers::ImageConfig;

use super::reader::Reader;
use super::step;
use super::value::{Table, Text, Value};
use crate::dockerfile::words::{ExpandError, Expander};
use crate::error::{Diagnostic, Result};

pub(super) const CONFIG_KEYS: &[&str] = &["env", "user", "workdir", "entrypoint", "cmd", "labels"];

/// What a step's `config` changes.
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
        let mut words = |key| {
            let list = table.get(key).map(|list| reader.texts(Some(list))).transpose()?;
            Ok(list.map(|list| list.into_iter().map(|word| word.text).collect()))
        };
        let (entrypoint, cmd) = (words("entrypoint")?, words("cmd")?);
        let is_absolute = |path: &str| path.starts_with('/').then(|| path.to_owned());
        let spec = Self {
            env: step::env(table.get("env"), reader)?,
            user: reader.text(table.get("user"))?.map(|user| user.text),
            workdir: reader.parsed(
                table.get("workdir"),
                "an absolute path",
                "\"/app\"",
                is_absolute,
            )?,
            labels: texts(table.get("labels"), reader)?
                .into_iter()
                .map(|(name, text)| (name.text, text.text))
                .collect(),
            entrypoint,
            cmd,
        };
        let remedy = "correct it, or write \\$ for the character itself";
        spec.apply(ImageConfig::default())
            .map_err(|why| Diagnostic::new(why, remedy).at(&value.span))?;
        Ok(spec)
    }

    /// In `env`, `$NAME` is the value that `config` had.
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
            // The base's arguments were for another program.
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
    /// What stands in for each of these names: a source, a step or an image.
    pub(crate) bases: Vec<(Text, Text)>,
}

impl DockerfileSpec {
    pub(super) fn read(file: &Value, table: &Table, reader: &mut Reader) -> Result<Self> {
        Ok(Self {
            file: reader.text(Some(file))?.unwrap_or(file.text()?),
            context: reader.text(table.get("context"))?,
            args: texts(table.get("args"), reader)?,
            stage: reader.text(table.get("stage"))?,
            bases: texts(table.get("bases"), reader)?,
        })
    }

    /// For `NAME/folder`: the name of what may be a source or step, and the folder in it.
    pub(crate) fn context_tree(&self) -> Option<(Text, &str)> {
        let Text { text, span } = self.context.as_ref()?;
        let (name, inside) = text.split_once('/').unwrap_or((text, ""));
        Some((Text { text: name.into(), span: span.clone() }, inside))
    }
}

/// The entries of a table of strings.
pub(super) fn texts(table: Option<&Value>, reader: &mut Reader) -> Result<Vec<(Text, Text)>> {
    let mut entries = Vec::new();
    for (name, value) in table.map(Value::table).transpose()?.map_or(&[][..], Table::entries) {
        entries.extend(reader.text(Some(value))?.map(|value| (name.clone(), value)));
    }
    Ok(entries)
}
