use mlb_core::{Options, Report, Status};

use super::common::run::dry_run_with;
use crate::args::{Args, Explain};
use crate::error::Result;
use crate::ui::explanation;
use crate::ui::json::Reply;
use crate::ui::style::{STDOUT, Tone};
use crate::ui::terminal::print;

pub(super) fn explain(args: &Args, call: &Explain, reply: &mut Reply) -> Result {
    let explained = |options| Options { explain: true, list_host_use: call.host, ..options };
    let report = dry_run_with(args, &call.targets, explained, reply)?;
    if !args.json {
        show(&report);
    }
    Ok(())
}

fn show(report: &Report) {
    for (id, step) in report.steps.iter().enumerate() {
        let title = STDOUT.paint(step.status.into(), &step.title);
        let Some(explanation) = &step.explanation else {
            let state = match (step.status, step.key) {
                (Status::Missing, None) => "has no pin in mlb.lock, and would be resolved",
                (Status::Missing, Some(_)) => "is pinned, and would be fetched",
                _ if report.targets.contains(&id) => "is a source, and nothing runs for it",
                _ => continue,
            };
            print(format_args!("{title} {state}"));
            continue;
        };
        print(format_args!("{title} {}", explanation::verdict(step, explanation)));
        let mut lines = explanation::changes(&explanation.changes, *STDOUT);
        if explanation.has_failed {
            lines.push(format!("it failed with this very key; see `mlb log {}`", step.name));
        }
        let label = STDOUT.paint(Tone::Warning, "hint:");
        lines.extend(explanation.advice.iter().map(|advice| format!("{label} {advice}")));
        lines.extend(explanation.host.as_deref().into_iter().flat_map(explanation::host_use));
        lines.iter().for_each(|line| print(format_args!("  {line}")));
    }
}
