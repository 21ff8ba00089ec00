//! Parses and evaluates the `${{ Jinja expressions }}` inside a recipe's strings.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Environment, Expression, UndefinedBehavior};

use super::names::unqualified;
use super::typecheck::TypeCheck;
use super::value::{Argument, Bindings, Kind, Text, Value, typed};
use super::variable::{Scalar, Variable};
use crate::error::{Diagnostic, Result, Span};

pub(crate) const OPEN: &str = "${{";
const CLOSE: &str = "}}";

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment
});

/// A string with expressions in it.
pub(crate) struct Interpolated<'a> {
    source: &'a Text,
    bindings: &'a Bindings,
    /// For each expression: the text before it, its source, and its compiled form.
    parts: Vec<(&'a str, &'a str, Expression<'static, 'static>)>,
    rest: &'a str,
}

impl<'a> Interpolated<'a> {
    pub(super) fn parse(source: &'a Text, bindings: &'a Bindings) -> Result<Self> {
        let mut string = Self { source, bindings, parts: Vec::new(), rest: &source.text };
        while let Some((before, after)) = string.rest.split_once(OPEN) {
            let end = closing(after).ok_or_else(|| {
                source.diagnostic("this `${{` is never closed", "end the expression with `}}`")
            })?;
            let expression = ENVIRONMENT.compile_expression_owned(after[..end].to_owned());
            let expression = expression.map_err(|error| string.failed(&error))?;
            string.parts.push((before, &after[..end], expression));
            string.rest = &after[end + CLOSE.len()..];
        }
        Ok(string)
    }

    pub(crate) fn span(&self) -> &Span {
        &self.source.span
    }

    /// The names in its expressions, as in `python` or `probe.cuda`.
    fn paths(&self) -> BTreeSet<String> {
        self.parts.iter().flat_map(|(.., it)| it.undeclared_variables(true)).collect()
    }

    fn argument_at(&self, path: &str) -> Option<&'a Argument> {
        self.bindings.argument(path.split('.').next()?)
    }

    /// The params of a template that it uses.
    pub(super) fn arguments(&self) -> Vec<&'a Argument> {
        if self.bindings.arguments.is_empty() {
            return Vec::new();
        }
        self.paths().iter().filter_map(|path| self.argument_at(path)).collect()
    }

    /// The prefix of its recipe, and the names of the template's params that it could use.
    pub(super) fn surroundings(&self) -> (&str, impl Iterator<Item = &str>) {
        (&self.bindings.prefix, self.bindings.arguments.iter().map(|it| &*it.name))
    }

    /// The variables that it names itself.
    fn own_variables(&self) -> Result<BTreeSet<Variable>> {
        let qualified = |name| format!("{}{name}", self.bindings.prefix);
        let mut variables = BTreeSet::new();
        for path in self.paths().iter().filter(|path| self.argument_at(path).is_none()) {
            let mut names = path.split('.');
            variables.insert(match (names.next().unwrap_or_default(), names.next()) {
                ("probe", Some(name)) => Variable::Probe(qualified(name.to_owned())),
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
                (name, _) => Variable::Param(qualified(name.to_owned())),
            });
        }
        Ok(variables)
    }

    /// All that [`Self::render`] needs values for, itself or through a template's params.
    pub(crate) fn variables(&self) -> Result<BTreeSet<Variable>> {
        let mut variables = self.own_variables()?;
        self.arguments().iter().for_each(|it| variables.extend(it.variables.iter().cloned()));
        Ok(variables)
    }

    pub(crate) fn render(&self, values: &BTreeMap<Variable, Scalar>) -> Result<String> {
        let mut arguments = Vec::new();
        for argument in self.arguments() {
            if matches!(argument.value.kind, Kind::List(_) | Kind::Table(_)) {
                let message = format!(
                    "`{}` is a list or a table here, which an expression cannot use",
                    argument.name
                );
                return Err(self.source.diagnostic(
                    message,
                    format!(
                        "write just \"${{{{ {} }}}}\", where a list or a table may stand",
                        argument.name
                    ),
                ));
            }
            arguments.push((&*argument.name, scalar_of(argument, values)?));
        }
        let own = self.own_variables()?;
        let context = context(values.iter().filter(|(it, _)| own.contains(it)), &arguments);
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

/// The value of a template's param, which may have expressions of its own.
fn scalar_of(argument: &Argument, values: &BTreeMap<Variable, Scalar>) -> Result<Scalar> {
    let render =
        |value: &Value| Interpolated::parse(&value.scalar()?, &value.bindings)?.render(values);
    let text = render(&argument.value)?;
    let choices: Vec<_> = argument.choices.iter().map(render).collect::<Result<_>>()?;
    let refuse = |remedy: String| {
        Diagnostic::new(format!("`{}` cannot be {text:?}", argument.name), remedy)
            .at(&argument.value.span)
    };
    if !choices.is_empty() && !choices.contains(&text) {
        return Err(refuse(format!("use one of: {}", choices.join(", "))));
    }
    let model = argument.default.as_ref().unwrap_or(&argument.value);
    typed(&text, Some(model)).ok_or_else(|| refuse("give true or false".into()))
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

fn context<'v>(
    values: impl Iterator<Item = (&'v Variable, &'v Scalar)>,
    arguments: &[(&'v str, Scalar)],
) -> minijinja::Value {
    use minijinja::Value;
    let convert = |value: &Scalar| match value {
        Scalar::Text(text) => Value::from(text),
        Scalar::Integer(number) => Value::from(*number),
        Scalar::Bool(flag) => Value::from(*flag),
    };
    let mut top = Vec::from_iter(arguments.iter().map(|(name, value)| (*name, convert(value))));
    let (mut probes, mut host) = (Vec::new(), Vec::new());
    for (variable, value) in values {
        let group = match variable {
            Variable::Param(_) => &mut top,
            Variable::Probe(_) => &mut probes,
            Variable::Arch | Variable::Cpu => &mut host,
        };
        group.push((unqualified(variable.name()), convert(value)));
    }
    top.extend([("probe", Value::from_pairs(probes)), ("host", Value::from_pairs(host))]);
    Value::from_pairs(top)
}
