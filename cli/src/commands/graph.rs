use mlb_core::{Report, Status, StepReport, printable};

use super::common::run::dry_run;
use crate::args::{Args, Graph, GraphFormat};
use crate::error::Result;
use crate::ui::json::Reply;
use crate::ui::style::STDOUT;
use crate::ui::terminal::print;

pub(super) fn graph(args: &Args, call: &Graph, reply: &mut Reply) -> Result {
    let report = dry_run(args, &call.targets, reply)?;
    match call.format {
        _ if args.json => {}
        GraphFormat::Tree => tree(&report),
        GraphFormat::Dot => dot(&report),
        GraphFormat::Mermaid => mermaid(&report),
    }
    Ok(())
}

/// A step's state in words, its class for Mermaid, and its fill colour.
fn state(step: &StepReport) -> (&'static str, &'static str, &'static str) {
    match (step.is_source, step.status) {
        (true, Status::Missing) => ("source, to fetch", "missing", "#ffe5b4"),
        (true, _) => ("source", "source", "#e8e8e8"),
        (_, Status::Local) => ("cached", "local", "#c9efd0"),
        (_, Status::Remote) => ("cached on a remote", "remote", "#cfe3ff"),
        _ => ("to build", "missing", "#ffe5b4"),
    }
}

fn tree(report: &Report) {
    let mut is_shown = vec![false; report.steps.len()];
    // The steps still to print, each with the prefix of its own line and that of its inputs' lines.
    let mut pending: Vec<_> =
        report.targets.iter().rev().map(|id| (*id, String::new(), String::new())).collect();
    while let Some((id, branch, margin)) = pending.pop() {
        let step = &report.steps[id];
        let is_repeat = std::mem::replace(&mut is_shown[id], true) && !step.dependencies.is_empty();
        let state = format!("({}{})", state(step).0, if is_repeat { "; see above" } else { "" });
        let state = STDOUT.paint(step.status.into(), state);
        print(format_args!("{branch}{} {state}", printable(&step.title)));
        for (position, input) in step.dependencies.iter().rev().enumerate().filter(|_| !is_repeat) {
            let (own, below) =
                if position == 0 { ("└── ", "    ") } else { ("├── ", "│   ") };
            pending.push((*input, format!("{margin}{own}"), format!("{margin}{below}")));
        }
    }
}

fn edges(report: &Report) -> impl Iterator<Item = (usize, usize)> {
    let steps = report.steps.iter().enumerate();
    steps.flat_map(|(id, step)| step.dependencies.iter().map(move |input| (*input, id)))
}

fn dot(report: &Report) {
    print("digraph mlb {\n  node [shape=box, style=\"filled,rounded\", fontname=\"sans-serif\"];");
    for (id, step) in report.steps.iter().enumerate() {
        let title =
            printable(&step.title).replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;");
        let (words, _, colour) = state(step);
        print(format_args!("  n{id} [label=\"{title}\\n{words}\", fillcolor=\"{colour}\"];"));
    }
    edges(report).for_each(|(from, to)| print(format_args!("  n{from} -> n{to};")));
    print("}");
}

fn mermaid(report: &Report) {
    let plain = |c: char| match c {
        _ if c.is_alphanumeric() || " -.,=/".contains(c) => c.to_string(),
        _ => format!("#{};", u32::from(c)),
    };
    print("flowchart TD");
    let mut classes = std::collections::BTreeMap::new();
    for (id, step) in report.steps.iter().enumerate() {
        let (title, (words, class, colour)) =
            (printable(&step.title).chars().map(plain).collect::<String>(), state(step));
        print(format_args!("  n{id}[\"{title}<br>{words}\"]:::{class}"));
        classes.insert(class, colour);
    }
    edges(report).for_each(|(from, to)| print(format_args!("  n{from} --> n{to}")));
    classes.iter().for_each(|(class, colour)| {
        print(format_args!("  classDef {class} fill:{colour},color:#000"))
    });
}
