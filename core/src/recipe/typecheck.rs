//! Refuses expressions that Jinja would answer, but not as their author meant. Most params are text, and to
//! Jinja the text "false" is true, "12" differs from 12, and "3.10" comes before "3.9".

use std::collections::BTreeMap;

use minijinja::machinery::ast::{BinOpKind, CallArg, CompareOpKind, Expr, UnaryOpKind};
use minijinja::machinery::{self, CodeGenerator};
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Value};

use crate::error::{Diagnostic, Result};

const LOOKS_FALSE: [&str; 4] = ["false", "no", "off", "0"];

#[derive(Clone, Copy, PartialEq)]
enum Comparison {
    Equality,
    Ordering,
    Membership,
}

pub(super) struct TypeCheck<'a> {
    pub(super) environment: &'a Environment<'static>,
    pub(super) context: &'a Value,
}

impl TypeCheck<'_> {
    pub(super) fn check(&self, source: &str) -> Result<()> {
        machinery::parse_expr(source).map_or(Ok(()), |expression| self.visit(&expression))
    }

    /// Evaluates a subexpression. A failure gives undefined, and is reported with the whole.
    fn value(&self, expression: &Expr) -> Value {
        let mut generator = CodeGenerator::new("", "");
        generator.compile_expr(expression);
        let ((code, _), blocks, mut printed) = (generator.finish(), BTreeMap::new(), String::new());
        let (output, context) =
            (&mut machinery::make_string_output(&mut printed), self.context.clone());
        let outcome =
            machinery::eval(self.environment, &code, context, &blocks, output, AutoEscape::None);
        outcome.ok().and_then(|(value, _)| value).unwrap_or_default()
    }

    /// Checks an expression, but only the branches that are taken.
    fn visit(&self, expression: &Expr) -> Result<()> {
        match expression {
            Expr::IfExpr(choice) => {
                match (self.condition(&choice.test_expr)?, &choice.false_expr) {
                    (true, _) => self.visit(&choice.true_expr),
                    (false, otherwise) => otherwise.iter().try_for_each(|other| self.visit(other)),
                }
            }
            Expr::UnaryOp(unary) if matches!(unary.op, UnaryOpKind::Not) => {
                self.condition(&unary.expr).map(drop)
            }
            Expr::BinOp(binary) => {
                let comparison = match binary.op {
                    BinOpKind::ScAnd if !self.condition(&binary.left)? => return Ok(()),
                    // As a value, `jobs or '4'` only fills in for empty text.
                    BinOpKind::ScOr if self.value(&binary.left).is_true() => {
                        return self.visit(&binary.left);
                    }
                    BinOpKind::Eq | BinOpKind::Ne => Some(Comparison::Equality),
                    BinOpKind::Lt | BinOpKind::Lte | BinOpKind::Gt | BinOpKind::Gte => {
                        Some(Comparison::Ordering)
                    }
                    BinOpKind::In => Some(Comparison::Membership),
                    _ => None,
                };
                self.operands(&binary.left, &binary.right, comparison)
            }
            Expr::Compare(chain) => {
                let lefts =
                    [&chain.expr].into_iter().chain(chain.ops.iter().map(|link| &link.expr));
                lefts.zip(&chain.ops).try_for_each(|(left, link)| {
                    let comparison = match link.op {
                        CompareOpKind::Eq | CompareOpKind::Ne => Comparison::Equality,
                        CompareOpKind::In | CompareOpKind::NotIn => Comparison::Membership,
                        _ => Comparison::Ordering,
                    };
                    self.operands(left, &link.expr, Some(comparison))
                })
            }
            Expr::Test(test) => match (test.name, test.args.first()) {
                ("eq" | "equalto" | "ne", Some(CallArg::Pos(other))) => {
                    self.operands(&test.expr, other, Some(Comparison::Equality))
                }
                _ => self.visit(&test.expr),
            },
            Expr::Filter(filter) if filter.name == "bool" => {
                filter.expr.iter().try_for_each(|operand| self.condition(operand).map(drop))
            }
            Expr::Filter(filter) => {
                let arguments = filter.args.iter().filter_map(|argument| match argument {
                    CallArg::Pos(value) | CallArg::Kwarg(_, value) => Some(value),
                    _ => None,
                });
                filter.expr.iter().chain(arguments).try_for_each(|operand| self.visit(operand))
            }
            Expr::GetItem(item) => self.operands(&item.expr, &item.subscript_expr, None),
            Expr::List(list) => list.items.iter().try_for_each(|item| self.visit(item)),
            Expr::Map(map) => map.values.iter().try_for_each(|value| self.visit(value)),
            _ => Ok(()),
        }
    }

    fn condition(&self, expression: &Expr) -> Result<bool> {
        self.visit(expression)?;
        let value = self.value(expression);
        match value.as_str() {
            Some(text) if LOOKS_FALSE.contains(&text.to_lowercase().as_str()) => {
                Err(Diagnostic::new(
                    format!(
                        "this condition is the text {text:?}, and all text but \"\" counts as true"
                    ),
                    "give the param the default true or false without quotes, or compare it, as in flag == 'true'",
                ))
            }
            _ => Ok(value.is_true()),
        }
    }

    fn operands(&self, left: &Expr, right: &Expr, comparison: Option<Comparison>) -> Result<()> {
        self.visit(left).and_then(|()| self.visit(right))?;
        let Some(comparison) = comparison else { return Ok(()) };
        let (left, right) = (self.value(left), self.value(right));
        match (comparison, right.try_iter()) {
            (Comparison::Membership, Ok(items)) if right.kind() != ValueKind::String => {
                let items: Vec<_> = items.collect();
                let mut others = items.iter().filter(|_| !items.contains(&left));
                others.try_for_each(|item| check_kinds(&left, item))
            }
            (Comparison::Ordering, _) => {
                check_kinds(&left, &right).and_then(|()| check_order(&left, &right))
            }
            (Comparison::Equality, _) => check_kinds(&left, &right),
            _ => Ok(()),
        }
    }
}

fn check_kinds(left: &Value, right: &Value) -> Result<()> {
    let mismatch = [(left, right), (right, left)].into_iter().find_map(|(text, other)| {
        Some((text.as_str()?, other))
            .filter(|_| matches!(other.kind(), ValueKind::Number | ValueKind::Bool))
    });
    // Text that reads as neither is rightly unequal, as "auto" is where a param's default is 4.
    let is_confusable = |(text, _): &(&str, _)| {
        text.starts_with(|c: char| c.is_ascii_digit())
            || text.to_lowercase().parse::<bool>().is_ok()
    };
    mismatch.filter(is_confusable).map_or(Ok(()), |(text, other)| {
        Err(Diagnostic::new(
            format!(
                "this compares the text {text:?} with the {} {other}, and text never equals that",
                other.kind()
            ),
            format!("write '{other}' in quotes, or convert the text with `| int` or `| float`"),
        ))
    })
}

fn check_order(left: &Value, right: &Value) -> Result<()> {
    let numbers = |value: &Value| -> Option<Vec<u64>> {
        value.as_str()?.split('.').map(|part| part.parse().ok()).collect()
    };
    match numbers(left).zip(numbers(right)) {
        Some((first, second)) if first.cmp(&second) != left.as_str().cmp(&right.as_str()) => {
            Err(Diagnostic::new(
                format!(
                    "this orders \"{left}\" and \"{right}\" as text, which is not their order as versions"
                ),
                "compare lists of numbers, as in python | split('.') | map('int') | list >= [3, 10]",
            ))
        }
        _ => Ok(()),
    }
}
