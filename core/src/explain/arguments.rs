//! Advice on an `ARG` that stands too early. It is in the key of every `RUN` below it, so a new value
//! rebuilds those that never use it.

use std::sync::Arc;

use super::Change;
use crate::dockerfile::instruction::{Instruction, Kind};
use crate::key::Fact;
use crate::plan::instruction::Part;

/// Gives advice at the first `RUN` below each such `ARG`. A program may read a variable that no line
/// names, so an `ARG` that is named nowhere is pointed out only when it is among the `changes`.
pub(crate) fn advice(part: &Part, changes: &[Change]) -> Vec<String> {
    let all = &part.chain.instructions;
    let is_run = |instruction: &&Arc<Instruction>| matches!(instruction.kind, Kind::Run(_));
    let own = part.len - 1;
    let since_last_run =
        all[..own].iter().enumerate().rev().take_while(|(_, above)| !is_run(above));
    let declared = since_last_run.filter(|_| part.is_run).flat_map(|(position, above)| {
        let names = if let Kind::Arg(names) = &above.kind { names.as_slice() } else { &[] };
        names.iter().map(move |(name, _)| (position, above.line, name))
    });
    let advise = |(position, line, name): (usize, usize, &String)| {
        let below = &all[position + 1..];
        let first_use = below.iter().position(|instruction| instruction.names(name));
        let spoilt = below[..first_use.unwrap_or(below.len())].iter().filter(is_run);
        let lines: Vec<_> = spoilt.map(|run| run.line.to_string()).collect();
        let has_changed = changes.iter().any(|change| change.subject == Fact::Env.of(name));
        let remedy = match first_use {
            Some(first_use) => format!("move it down to line {}", below[first_use].line),
            None if has_changed => "remove it, or move it down".into(),
            None => return None,
        };
        (!lines.is_empty()).then(|| {
            format!(
                "ARG {name} on line {line} is in the key of each RUN below it, and that on line {} does not name it; \
                 unless a program there reads it, {remedy}",
                lines.join(" and on line ")
            )
        })
    };
    declared.filter_map(advise).collect()
}
