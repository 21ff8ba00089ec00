//! `mlb cache push` and `mlb cache pull`.

use mlb_core::Mode;

use crate::args::{Args, Targets};
use crate::commands::common::project::Project;
use crate::commands::common::run::{none_missing, run};
use crate::commands::common::settings::Writes;
use crate::error::{CliError, Result};
use crate::ui::json::Reply;

pub(super) fn push(args: &Args, targets: &Targets, reply: &mut Reply) -> Result {
    let project = Project::open(args, &targets.recipe, &targets.request(), Writes::Asked)?;
    let (report, verdict) = run(&project, &project.options_for(Mode::Push), reply)?;
    verdict?;
    match report.push_errors.first().cloned() {
        Some(failure) => Err(CliError::from(failure).context("the push failed")),
        None => Ok(()),
    }
}

pub(super) fn pull(args: &Args, targets: &Targets, reply: &mut Reply) -> Result {
    let project = Project::open(args, &targets.recipe, &targets.request(), Writes::UseMarkers)?;
    if project.remotes.is_empty() {
        return Err(CliError::usage("there is no remote to pull from")
            .hint("name one with --remote or MLB_REMOTES"));
    }
    let (report, verdict) = run(&project, &project.options_for(Mode::Pull), reply)?;
    verdict?;
    // A result that no remote has is no failure, and nor is an error that another remote made up for.
    match (report.pull_errors.first().cloned(), none_missing(&report)) {
        (Some(failure), Err(_)) => Err(CliError::from(failure).context("the pull failed")),
        _ => Ok(()),
    }
}
