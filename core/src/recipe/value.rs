//! TOML values that remember where they were written, so that errors can point to them.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::variable::{Scalar, Variable};
use crate::error::{Diagnostic, Result, Span};

/// A string with its position in the recipe.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Text {
    pub(crate) text: String,
    pub(crate) span: Span,
}

impl Text {
    pub(crate) fn diagnostic(&self, message: impl Display, remedy: impl Display) -> Diagnostic {
        Diagnostic::new(message, remedy).at(&self.span)
    }

    /// Another string with the same position, such as a part of this one.
    pub(crate) fn with(&self, text: &str) -> Self {
        Self { text: text.into(), span: self.span.clone() }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    String(String),
    /// A number or date as it was typed, so that `3.10` is not `3.1`.
    Bare(String),
    Bool(bool),
    List(Vec<Value>),
    Table(Table),
}

#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub(crate) kind: Kind,
    pub(crate) span: Span,
    /// What the variables in its expressions stand for.
    pub(super) bindings: Arc<Bindings>,
}

/// What the names in an expression stand for, where it is written.
#[derive(Debug, Default)]
pub(super) struct Bindings {
    /// The prefix of the recipe whose params and probes it sees.
    pub(super) prefix: String,
    /// In a template, its own params. They hide the recipe's.
    pub(super) arguments: Vec<Arc<Argument>>,
}

impl Bindings {
    pub(super) fn of_recipe(prefix: &str) -> Self {
        Self { prefix: prefix.into(), arguments: Vec::new() }
    }

    pub(super) fn with(&self, argument: Argument) -> Self {
        let arguments = self.arguments.iter().cloned().chain([argument.into()]).collect();
        Self { prefix: self.prefix.clone(), arguments }
    }

    pub(super) fn argument(&self, name: &str) -> Option<&Argument> {
        self.arguments.iter().map(Arc::as_ref).find(|it| it.name == name)
    }
}

/// A template's param, with its value for one step.
#[derive(Debug)]
pub(super) struct Argument {
    pub(super) name: String,
    pub(super) value: Value,
    pub(super) default: Option<Value>,
    pub(super) choices: Vec<Value>,
    /// The value is from `with`, and is not the default.
    pub(super) is_given: bool,
    /// What the value and the choices depend on.
    pub(super) variables: BTreeSet<Variable>,
}

/// A text as a value of the type of `model`, so that `-p debug=false` is not true in an `if`.
pub(super) fn typed(text: &str, model: Option<&Value>) -> Option<Scalar> {
    let exact = || text.parse().ok().filter(|number: &i64| number.to_string() == text);
    match model {
        Some(Value { kind: Kind::Bool(_), .. }) => text.parse().ok().map(Scalar::Bool),
        Some(model) if model.as_integer().is_some() && exact().is_some() => {
            exact().map(Scalar::Integer)
        }
        _ => Some(Scalar::Text(text.into())),
    }
}

/// The text of a TOML file, and where its spans start.
type Source<'a> = (&'a str, usize);

fn shifted(span: Span, start: usize) -> Span {
    span.start + start..span.end + start
}

impl Value {
    fn convert(value: &Spanned<DeValue>, source @ (text, start): Source) -> Self {
        let kind = match value.get_ref() {
            DeValue::String(text) => Kind::String(text.to_string()),
            DeValue::Boolean(flag) => Kind::Bool(*flag),
            DeValue::Array(items) => {
                Kind::List(items.iter().map(|item| Self::convert(item, source)).collect())
            }
            DeValue::Table(table) => Kind::Table(Table::convert(table, source)),
            _ => Kind::Bare(text[value.span()].to_owned()),
        };
        Self { kind, span: shifted(value.span(), start), bindings: Arc::default() }
    }

    /// A value that mlb supplies, and whose errors point to `at`.
    pub(super) fn generated(kind: Kind, at: &Text) -> Self {
        Self { kind, span: at.span.clone(), bindings: Arc::default() }
    }

    pub(super) fn bound_to(&self, bindings: &Arc<Bindings>) -> Self {
        let kind = match &self.kind {
            Kind::List(items) => Kind::List(items.iter().map(|it| it.bound_to(bindings)).collect()),
            Kind::Table(table) => Kind::Table(table.bound_to(bindings)),
            scalar => scalar.clone(),
        };
        Self { kind, span: self.span.clone(), bindings: bindings.clone() }
    }

    pub(crate) fn expected(&self, what: &str, example: &str) -> Diagnostic {
        let found = match self.kind {
            Kind::String(_) => "a string",
            Kind::Bare(_) => "a number",
            Kind::Bool(_) => "true or false",
            Kind::List(_) => "a list",
            Kind::Table(_) => "a table",
        };
        Diagnostic::new(format!("expected {what}, found {found}"), format!("write it as {example}"))
            .at(&self.span)
    }

    pub(crate) fn as_integer(&self) -> Option<i64> {
        match &self.kind {
            Kind::Bare(text) => text.parse().ok(),
            _ => None,
        }
    }

    /// A string as it was written, with no expression expanded.
    pub(crate) fn text(&self) -> Result<Text> {
        match &self.kind {
            Kind::String(text) if text.contains('\0') => {
                Err(Diagnostic::new("this string holds a NUL character", "remove it")
                    .at(&self.span))
            }
            Kind::String(text) => Ok(Text { text: text.clone(), span: self.span.clone() }),
            _ => Err(self.expected("a string", "\"...\"")),
        }
    }

    /// Like `text`, but numbers and booleans stand for their spelling.
    pub(crate) fn scalar(&self) -> Result<Text> {
        let text = match &self.kind {
            Kind::Bare(text) => text.clone(),
            Kind::Bool(flag) => flag.to_string(),
            _ => return self.text(),
        };
        Ok(Text { text, span: self.span.clone() })
    }

    pub(crate) fn list(&self) -> Result<&[Value]> {
        match &self.kind {
            Kind::List(items) => Ok(items),
            _ => Err(self.expected("a list", "[\"a\", \"b\"]")),
        }
    }

    pub(crate) fn table(&self) -> Result<&Table> {
        match &self.kind {
            Kind::Table(table) => Ok(table),
            _ => {
                Err(self.expected("a table", "{ key = \"value\" }, or under a [header] of its own"))
            }
        }
    }
}

/// A table's entries, in the order of the text.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table(Vec<(Text, Value)>);

impl Table {
    pub(crate) fn parse(source: &str) -> Result<Self> {
        Self::parse_from(source, 0)
    }

    /// Like `parse`, with spans that count from `start`.
    pub(super) fn parse_from(source: &str, start: usize) -> Result<Self> {
        let table = DeTable::parse(source).map_err(|error| Diagnostic {
            message: format!("invalid TOML: {}", error.message()),
            remedy: "correct the syntax here; strings need quotes, and a script of several lines goes between ''' and '''".into(),
            span: error.span().map(|span| shifted(span, start)),
            text: None,
        })?;
        Ok(Self::convert(table.get_ref(), (source, start)))
    }

    fn convert(table: &DeTable, source: Source) -> Self {
        let entry = |(key, value): (&Spanned<toml::de::DeString>, _)| {
            let key = Text { text: key.get_ref().to_string(), span: shifted(key.span(), source.1) };
            (key, Value::convert(value, source))
        };
        let mut entries: Vec<_> = table.iter().map(entry).collect();
        entries.sort_by_key(|(key, _)| key.span.start);
        Self(entries)
    }

    pub(super) fn bound_to(&self, bindings: &Arc<Bindings>) -> Self {
        Self(self.0.iter().map(|(key, value)| (key.clone(), value.bound_to(bindings))).collect())
    }

    /// Adds a key that mlb supplies, and whose errors point to `at`.
    pub(super) fn with(mut self, key: &str, kind: Kind, at: &Text) -> Self {
        self.0.push((at.with(key), Value::generated(kind, at)));
        self
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = (&str, &mut Value)> {
        self.0.iter_mut().map(|(key, value)| (&*key.text, value))
    }

    pub(crate) fn entries(&self) -> &[(Text, Value)] {
        &self.0
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(name, _)| name.text == key).map(|(_, value)| value)
    }

    /// The entries of the table under `key`, or none if the key is absent.
    pub(crate) fn section(&self, key: &str) -> Result<&[(Text, Value)]> {
        self.get(key).map_or(Ok(&[]), |value| value.table().map(Self::entries))
    }

    pub(crate) fn check_keys(&self, what: &str, known: &[&str]) -> Result<()> {
        let unknown = self.0.iter().find(|(key, _)| !known.contains(&key.text.as_str()));
        unknown.map_or(Ok(()), |(key, _)| {
            Err(Diagnostic::unknown(what, &key.text, known.iter().copied()).at(&key.span))
        })
    }

    pub(crate) fn only(&self, keys: &[&str]) -> Self {
        Self(self.0.iter().filter(|(key, _)| keys.contains(&key.text.as_str())).cloned().collect())
    }

    pub(crate) fn without(&self, keys: &[&str]) -> Self {
        Self(self.0.iter().filter(|(key, _)| !keys.contains(&key.text.as_str())).cloned().collect())
    }

    /// Returns this table with the keys of `defaults` that it lacks. If both have a table under the
    /// key `merged`, those two are joined in the same way.
    pub(crate) fn over(&self, defaults: &Self, merged: &str) -> Result<Self> {
        let mut table = self.clone();
        for (key, default) in &defaults.0 {
            match table.0.iter_mut().find(|(own, _)| own.text == key.text) {
                None => table.0.push((key.clone(), default.clone())),
                Some((_, own)) if key.text == merged => {
                    own.kind = Kind::Table(own.table()?.over(default.table()?, "")?)
                }
                Some(_) => {}
            }
        }
        Ok(table)
    }
}
