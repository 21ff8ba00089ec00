//! Parses and evaluates the `${{ Jinja expressions }}` inside a recipe's strings.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Environment, Expression, UndefinedBehavior};

use super::typecheck::TypeCheck;
use super::value::Text;
use crate::error::{Diagnostic, Result, Span};

pub(crate) const OPEN: &str = "${{";
const CLOSE: &str = "}}";

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment
});

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Variable {
    Param(String),
    Probe(String),
    Arch,
    Cpu,
}

impl Variable {
    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Param(name) | Self::Probe(name) => name,
            Self::Arch => "arch",
            Self::Cpu => "cpu",
        }
    }
}

/// The value of a variable in an expression.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scalar {
    Text(String),
    Integer(i64),
    Bool(bool),
}

impl std::fmt::Display for Scalar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Integer(number) => number.fmt(f),
            Self::Bool(flag) => flag.fmt(f),
        }
    }
}

pub(crate) struct Template<'a> {
    source: &'a Text,
    /// For each expression: the text before it, its source, and its compiled form.
    parts: Vec<(&'a str, &'a str, Expression<'static, 'static>)>,
    rest: &'a str,
}

impl<'a> Template<'a> {
    pub(crate) fn parse(source: &'a Text) -> Result<Self> {
        let mut template = Self { source, parts: Vec::new(), rest: &source.text };
        while let Some((before, after)) = template.rest.split_once(OPEN) {
            let end = closing(after).ok_or_else(|| {
                source.diagnostic("this `${{` is never closed", "end the expression with `}}`")
            })?;
            let expression = ENVIRONMENT.compile_expression_owned(after[..end].to_owned());
            let expression = expression.map_err(|error| template.failed(&error))?;
            template.parts.push((before, &after[..end], expression));
            template.rest = &after[end + CLOSE.len()..];
        }
        Ok(template)
    }

    pub(crate) fn span(&self) -> &Span {
        &self.source.span
    }

    pub(crate) fn variables(&self) -> Result<BTreeSet<Variable>> {
        let mut variables = BTreeSet::new();
        for path in
            self.parts.iter().flat_map(|(.., expression)| expression.undeclared_variables(true))
        {
            let mut names = path.split('.');
            variables.insert(match (names.next().unwrap_or_default(), names.next()) {
                ("probe", Some(name)) => Variable::Probe(name.into()),
                ("probe", None) => {
                    return Err(self.source.diagnostic("`probe` needs a name", "write probe.NAME"));
                }
                ("host", Some("arch")) => Variable::Arch,
                ("host", Some("cpu")) => Variable::Cpu,
                ("host", name) => {
                    let name = name.unwrap_or_default();
                    return Err(
                        Diagnostic::unknown("host fact", name, ["arch", "cpu"]).at(self.span())
                    );
                }
                (name, _) => Variable::Param(name.into()),
            });
        }
        Ok(variables)
    }

    pub(crate) fn render(&self, values: &BTreeMap<Variable, Scalar>) -> Result<String> {
        let context = context(values);
        let mut text = String::new();
        for (before, source, expression) in &self.parts {
            let check = TypeCheck { environment: &ENVIRONMENT, context: &context };
            check.check(source).map_err(|diagnostic| diagnostic.at(self.span()))?;
            let value = expression.eval(context.clone()).map_err(|error| self.failed(&error))?;
            text += before;
            text += &match value.kind() {
                ValueKind::Bool => value.is_true().to_string(),
                ValueKind::String | ValueKind::Number => value.to_string(),
                kind => {
                    let remedy = "make it give text: add an `else`, or `| join(',')` after a list";
                    return Err(self
                        .source
                        .diagnostic(format!("this expression gives {kind}"), remedy));
                }
            };
        }
        Ok(text + self.rest)
    }

    fn failed(&self, error: &minijinja::Error) -> Diagnostic {
        let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
        let remedy = "write a Jinja expression, as in ${{ python | replace('.', '') }}";
        self.source.diagnostic(format!("invalid expression: {}{detail}", error.kind()), remedy)
    }
}

/// Where the first `}}` outside quotes is.
fn closing(text: &str) -> Option<usize> {
    let mut quote = None;
    let mut characters = text.char_indices();
    while let Some((position, character)) = characters.next() {
        match (quote, character) {
            (None, '}') if text[position..].starts_with(CLOSE) => return Some(position),
            (None, '\'' | '"') => quote = Some(character),
            (Some(_), '\\') => _ = characters.next(),
            (Some(open), _) if open == character => quote = None,
            _ => {}
        }
    }
    None
}

fn context(values: &BTreeMap<Variable, Scalar>) -> minijinja::Value {
    use minijinja::Value;
    let (mut top, mut probes, mut host) = (Vec::new(), Vec::new(), Vec::new());
    for (variable, value) in values {
        let value = match value {
            Scalar::Text(text) => Value::from(text),
            Scalar::Integer(number) => Value::from(*number),
            Scalar::Bool(flag) => Value::from(*flag),
        };
        match variable {
            Variable::Param(_) => top.push((variable.name(), value)),
            Variable::Probe(_) => probes.push((variable.name(), value)),
            Variable::Arch | Variable::Cpu => host.push((variable.name(), value)),
        }
    }
    top.extend([("probe", Value::from_pairs(probes)), ("host", Value::from_pairs(host))]);
    Value::from_pairs(top)
}
