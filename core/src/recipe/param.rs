//! Reads params, which expressions use: a recipe's, which `-p NAME=VALUE` sets, and a template's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::expression::Interpolated;
use super::names::unqualified;
use super::reader::Reader;
use super::value::{Argument, Bindings, Kind, Text, Value, typed};
use super::variable::{Scalar, Variable};
use crate::error::{Diagnostic, Result};

pub(super) const KEYS: &[&str] = &["default", "choices", "help"];

#[derive(Debug)]
pub(crate) struct Param {
    pub(crate) name: Text,
    default: Option<Value>,
    choices: Option<Value>,
    help: Option<String>,
}

/// Whether `-p given=...` sets a param. A plain name sets the param of that name in every recipe.
pub(crate) fn is_set_by(param: &str, given: &str) -> bool {
    param == given || unqualified(param) == given
}

/// The value that `-p` gives to a param. Its qualified name comes before its plain one.
pub(crate) fn given_for<'v>(param: &str, given: &BTreeMap<&str, &'v str>) -> Option<&'v str> {
    given.get(param).or(given.get(unqualified(param))).copied()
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
        check_string: &mut dyn FnMut(&Interpolated) -> Result<()>,
    ) -> Result<()> {
        let mut is_literal = true;
        let mut unexpanded = |string: &Interpolated| {
            is_literal = false;
            check_string(string).map(|()| None)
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
        typed(&text, self.default.as_ref()).ok_or_else(|| {
            self.name.diagnostic(
                format!("`{name}` cannot be {text:?}"),
                format!("pass -p {name}=true or -p {name}=false"),
            )
        })
    }

    /// For a template's param: the value that is `given` to the `template`, or else its default,
    /// which sees the params above it.
    pub(super) fn argument(
        &self,
        given: Option<&Value>,
        above: &Arc<Bindings>,
        template: &Text,
    ) -> Result<Argument> {
        let bound = |value: &Option<Value>| value.as_ref().map(|it| it.bound_to(above));
        let (name, default, choices) = (&self.name, bound(&self.default), bound(&self.choices));
        let value = given.or(default.as_ref()).cloned().ok_or_else(|| {
            template.diagnostic(
                format!("the template `{}` needs `{}`{}", template.text, name.text, self.help()),
                format!("add with.{} = \"...\"", name.text),
            )
        })?;
        let is_scalar = !matches!(value.kind, Kind::List(_) | Kind::Table(_));
        let ((), variables) = Reader::unexpanded(|reader| {
            reader.text(Some(&value).filter(|_| is_scalar))?;
            reader.strings(choices.as_ref()).map(drop)
        })?;
        let choices = choices.as_ref().map(Value::list).transpose()?.unwrap_or_default().into();
        let (name, is_given) = (name.text.clone(), given.is_some());
        Ok(Argument { name, value, default, choices, is_given, variables })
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

    fn help(&self) -> String {
        self.help.as_ref().map(|help| format!(" ({help})")).unwrap_or_default()
    }

    fn required(&self) -> Diagnostic {
        let (name, help) = (&self.name.text, self.help());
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
