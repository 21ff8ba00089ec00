use mlb_core::{Options, Report, Status};

use super::realise::look;
use crate::args::{Args, Targets};
use crate::error::CliError;
use crate::explanation;
use crate::json::Reply;
use crate::style::{Ink, STDOUT};
use crate::terminal::print;

pub(super) fn explain(args: &Args, targets: &Targets, reply: &mut Reply) -> Result<(), CliError> {
    let report = look(args, targets, |options| Options { explain: true, ..options }, reply)?;
    if !args.json {
        show(&report);
    }
    Ok(())
}

fn show(report: &Report) {
    for (id, step) in report.steps.iter().enumerate() {
        let title = STDOUT.paint(step.status.into(), &step.title);
        let Some(explanation) = &step.explanation else {
            match (step.status, step.key) {
                (Status::Missing, None) => {
                    print(format_args!("{title} has no pin in mlb.lock, and would be resolved"))
                }
                (Status::Missing, Some(_)) => {
                    print(format_args!("{title} is pinned, and would be fetched"))
                }
                _ if report.targets.contains(&id) => {
                    print(format_args!("{title} is a source, and nothing runs for it"))
                }
                _ => {}
            }
            continue;
        };
        print(format_args!("{title} {}", explanation::verdict(step, explanation)));
        let mut lines = explanation::changes(&explanation.changes, *STDOUT);
        if explanation.has_failed {
            lines.push(format!("it failed with this very key; see `mlb log {}`", step.name));
        }
        lines.extend(
            explanation
                .advice
                .iter()
                .map(|advice| format!("{} {advice}", STDOUT.paint(Ink::Warning, "hint:"))),
        );
        lines.iter().for_each(|line| print(format_args!("  {line}")));
    }
}
