//! Reads TOML values of a recipe, and expands the `${{ expressions }}` in them.

use std::collections::{BTreeMap, BTreeSet};

use mlb_fetchers::Globs;
use mlb_store::secret::is_secret;

use super::expression::{Interpolated, OPEN};
use super::value::{Kind, Table, Text, Value};
use super::variable::Variable;
use crate::error::Result;

/// Expands a string. It returns `None` while a recipe is only being checked, before values are known.
type Expand<'a> = dyn FnMut(&Interpolated) -> Result<Option<String>> + 'a;

/// Reads optional values. A missing key gives `None`, and so does a string that is not yet expanded.
pub(crate) struct Reader<'a> {
    expand: &'a mut Expand<'a>,
    /// The values read so far that are secrets by the name or the key that they are given to.
    pub(crate) secrets: Vec<String>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(expand: &'a mut Expand<'a>) -> Self {
        Self { expand, secrets: Vec::new() }
    }

    pub(super) fn note_variable(&mut self, name: &str, value: &str) {
        self.secrets.extend(is_secret(name, value).then(|| value.into()));
    }

    /// Runs `read` without expanding anything, and also returns the variables that expressions use.
    pub(crate) fn unexpanded<T>(
        read: impl FnOnce(&mut Reader) -> Result<T>,
    ) -> Result<(T, BTreeSet<Variable>)> {
        let mut used = BTreeSet::new();
        let mut note = |string: &Interpolated| {
            string.variables().map(|variables| used.extend(variables)).map(|()| None)
        };
        Ok((read(&mut Reader::new(&mut note))?, used))
    }

    pub(crate) fn text(&mut self, value: Option<&Value>) -> Result<Option<Text>> {
        let Some(value) = value else { return Ok(None) };
        let written = value.scalar()?;
        if !written.text.contains(OPEN) {
            return Ok(Some(written));
        }
        let string = Interpolated::parse(&written, &value.bindings)?;
        let arguments = string.arguments();
        // What follows from a template's params alone is known at once, like a literal.
        let expanded = match !arguments.is_empty() && string.variables()?.is_empty() {
            true => Some(string.render(&BTreeMap::new())?),
            false => (self.expand)(&string)?,
        };
        // A wrong value is more likely the fault of the step that gave it than of the template.
        let given = arguments.iter().find(|it| it.is_given).map(|it| &it.value.span);
        Ok(expanded.map(|text| Text { text, span: given.unwrap_or(&written.span).clone() }))
    }

    pub(crate) fn texts(&mut self, value: Option<&Value>) -> Result<Vec<Text>> {
        let items = value.map(Value::list).transpose()?.unwrap_or_default();
        items.iter().filter_map(|item| self.text(Some(item)).transpose()).collect()
    }

    /// Like `text`, without the position.
    pub(super) fn string(&mut self, value: Option<&Value>) -> Result<Option<String>> {
        Ok(self.text(value)?.map(|text| text.text))
    }

    pub(super) fn strings(&mut self, value: Option<&Value>) -> Result<Vec<String>> {
        Ok(self.texts(value)?.into_iter().map(|text| text.text).collect())
    }

    /// The keys and values of a table of strings.
    pub(super) fn pairs(&mut self, table: &Table, key: &str) -> Result<Vec<(Text, Text)>> {
        let mut pairs = Vec::new();
        for (name, value) in table.section(key)? {
            let Some(value) = self.text(Some(value))? else { continue };
            self.note_variable(&name.text, &value.text);
            pairs.push((name.clone(), value));
        }
        Ok(pairs)
    }

    pub(super) fn absolute_path(
        &mut self,
        value: Option<&Value>,
        example: &str,
    ) -> Result<Option<String>> {
        self.parsed(value, "an absolute path", example, |path| {
            path.starts_with('/').then(|| path.into())
        })
    }

    /// Reads a value with `parse`. If that gives `None`, the error says `what` was expected.
    pub(crate) fn parsed<T>(
        &mut self,
        value: Option<&Value>,
        what: &str,
        examples: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let refuse = |text: &Text| {
            text.diagnostic(
                format!("{:?} is not {what}", text.text),
                format!("write it like {examples}"),
            )
        };
        self.text(value)?
            .map(|text| parse(text.text.trim()).ok_or_else(|| refuse(&text)))
            .transpose()
    }

    pub(crate) fn flag(&mut self, value: Option<&Value>) -> Result<Option<bool>> {
        match value {
            Some(value) if matches!(value.kind, Kind::List(_) | Kind::Table(_)) => {
                Err(value.expected("true or false", "true"))
            }
            _ => self.parsed(value, "true or false", "true or false", |text| text.parse().ok()),
        }
    }

    pub(crate) fn globs(&mut self, value: Option<&Value>) -> Result<Globs> {
        let compile = |patterns: &[Text]| {
            Globs::new(patterns.iter().map(|pattern| pattern.text.clone()).collect())
        };
        let patterns = self.texts(value)?;
        compile(&patterns).map_err(|error| {
            let bad =
                patterns.chunks(1).find(|pattern| compile(pattern).is_err()).unwrap_or(&patterns);
            bad[0].diagnostic(
                error.to_string(),
                "write patterns as in .gitignore, such as \"docs/**\" or \"*.o\"",
            )
        })
    }
}
