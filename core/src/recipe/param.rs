//! Reads `[params]`: the values that a user sets with `-p NAME=VALUE`, and expressions use.

use std::collections::BTreeSet;

use super::reader::Reader;
use super::template::{Scalar, Template, Variable};
use super::value::{Kind, Text, Value};
use crate::error::{Diagnostic, Result};

pub(super) const KEYS: &[&str] = &["default", "choices", "help"];

#[derive(Debug)]
pub(crate) struct Param {
    pub(crate) name: Text,
    default: Option<Value>,
    choices: Option<Value>,
    help: Option<String>,
}

impl Param {
    pub(crate) fn read(name: &Text, value: &Value) -> Result<Self> {
        check_identifier(name)?;
        if ["probe", "host"].contains(&name.text.as_str()) {
            return Err(name.diagnostic(
                format!("`{}` already has a meaning in expressions", name.text),
                "rename the param",
            ));
        }
        let Kind::Table(table) = &value.kind else {
            let default = Some(value.clone());
            return Ok(Self { name: name.clone(), default, choices: None, help: None });
        };
        table.check_keys("param key", KEYS)?;
        Ok(Self {
            name: name.clone(),
            default: table.get("default").cloned(),
            choices: table.get("choices").cloned(),
            help: table.get("help").map(Value::text).transpose()?.map(|help| help.text),
        })
    }

    /// Checks all that does not depend on the values of other params.
    pub(super) fn check(
        &self,
        check_template: &mut dyn FnMut(&Template) -> Result<()>,
    ) -> Result<()> {
        let mut is_literal = true;
        let mut unexpanded = |template: &Template| {
            is_literal = false;
            check_template(template).map(|()| None)
        };
        let mut reader = Reader::new(&mut unexpanded);
        let default = reader.text(self.default.as_ref())?;
        let choices = reader.strings(self.choices.as_ref())?;
        match default {
            Some(default) if is_literal => self.check_choice(&default.text, &choices),
            _ => Ok(()),
        }
    }

    /// The param's value: the one `given` on the command line, or else its default.
    pub(crate) fn value(&self, given: Option<&str>, reader: &mut Reader) -> Result<Scalar> {
        let name = &self.name.text;
        let text = match given {
            Some(given) => given.to_owned(),
            None => reader.text(self.default.as_ref())?.ok_or_else(|| self.required())?.text,
        };
        self.check_choice(&text, &reader.strings(self.choices.as_ref())?)?;
        // The default's type carries over, so that `-p debug=false` is not true in an `if`.
        Ok(match &self.default {
            Some(Value { kind: Kind::Bool(_), .. }) => {
                Scalar::Bool(text.parse().map_err(|_| {
                    self.name.diagnostic(
                        format!("`{name}` cannot be {text:?}"),
                        format!("pass -p {name}=true or -p {name}=false"),
                    )
                })?)
            }
            Some(default) if default.as_integer().is_some() => {
                let exact = text.parse().ok().filter(|number: &i64| number.to_string() == text);
                exact.map_or(Scalar::Text(text), Scalar::Integer)
            }
            _ => Scalar::Text(text),
        })
    }

    /// The param's `choices`, if it has some and they use no variable.
    pub(crate) fn literal_choices(&self) -> Option<Vec<String>> {
        let (choices, variables) =
            Reader::unexpanded(|reader| reader.strings(self.choices.as_ref())).ok()?;
        (!choices.is_empty() && variables.is_empty()).then_some(choices)
    }

    pub(crate) fn default_variables(&self) -> Result<BTreeSet<Variable>> {
        Ok(Reader::unexpanded(|reader| reader.text(self.default.as_ref()))?.1)
    }

    fn required(&self) -> Diagnostic {
        let help = self.help.as_ref().map(|help| format!(" ({help})")).unwrap_or_default();
        let name = &self.name.text;
        self.name.diagnostic(
            format!("the param `{name}` is required{help}"),
            format!("pass -p {name}=VALUE, or give it a default"),
        )
    }

    fn check_choice(&self, value: &str, choices: &[String]) -> Result<()> {
        if choices.is_empty() || choices.iter().any(|choice| choice == value) {
            return Ok(());
        }
        Err(self.name.diagnostic(
            format!("`{}` cannot be {value:?}", self.name.text),
            format!("use one of: {}", choices.join(", ")),
        ))
    }
}

pub(super) fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c == '_' || c.is_ascii_alphanumeric())
}

/// Checks that the name of a param or probe can be written in an expression.
pub(super) fn check_identifier(name: &Text) -> Result<()> {
    if is_identifier(&name.text) {
        return Ok(());
    }
    Err(name.diagnostic(
        format!("{:?} cannot be used in an expression", name.text),
        "use ASCII letters, digits and `_`, and start with a letter",
    ))
}
