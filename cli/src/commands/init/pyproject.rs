//! A `pyproject.toml`, or another of a project's TOML files.

use toml::Value;

use super::survey::Survey;
use crate::error::Result;

pub(super) struct Pyproject(Value);

impl Pyproject {
    pub(super) const FILE: &str = "pyproject.toml";

    /// A missing file reads as an empty one.
    pub(super) fn read(survey: &Survey, file: &str) -> Result<Self> {
        let text = survey.text_of(file)?;
        let table = text.parse::<toml::Table>().map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = before.filter(|byte| *byte == b'\n').count() + 1;
            survey.error_in(file, format_args!("line {line}: {}", error.message()))
        })?;
        Ok(Self(table.into()))
    }

    pub(super) fn get(&self, path: &str) -> Option<&Value> {
        path.split('.').try_fold(&self.0, |table, key| table.get(key))
    }

    pub(super) fn has(&self, path: &str) -> bool {
        self.get(path).is_some()
    }

    pub(super) fn text(&self, path: &str) -> Option<&str> {
        self.get(path)?.as_str()
    }

    /// The strings at a dotted path, which may hold a list or a single one.
    pub(super) fn texts(&self, path: &str) -> Option<Vec<String>> {
        let value = self.get(path)?;
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        Some(items.iter().filter_map(Value::as_str).map(|text| text.trim().to_owned()).collect())
    }

    /// The entries of the table at a dotted path.
    pub(super) fn entries(&self, path: &str) -> Vec<(&str, &Value)> {
        let table = self.get(path).and_then(Value::as_table).into_iter().flatten();
        table.map(|(name, value)| (name.as_str(), value)).collect()
    }

    pub(super) fn is_dynamic(&self, field: &str) -> bool {
        self.texts("project.dynamic").unwrap_or_default().iter().any(|name| name == field)
    }

    /// The project's extras, each with what it asks for.
    pub(super) fn extras(&self) -> Vec<(&str, &Value)> {
        [self.entries("project.optional-dependencies"), self.entries("tool.poetry.extras")].concat()
    }

    /// The dependency groups that uv knows, or else those that Poetry does.
    pub(super) fn groups(&self, of_poetry: bool) -> Vec<(&str, &Value)> {
        let (mut groups, tool) =
            (self.entries("dependency-groups"), if of_poetry { "poetry" } else { "uv" });
        groups.extend(self.entries("tool.poetry.group").into_iter().filter(|_| of_poetry));
        groups.extend(self.get(&format!("tool.{tool}.dev-dependencies")).map(|list| ("dev", list)));
        groups.sort_by_key(|(name, _)| *name);
        groups.dedup_by_key(|(name, _)| *name);
        groups
    }
}
