use std::io;
use std::path::PathBuf;

use fs_err as fs;
use mlb_core::{Mode, Request, StepReport};
use mlb_store::{Cancel, History, Key, Remote};

use super::common::project::{Project, definition_of};
use super::common::run::none_failed;
use super::common::settings::Writes;
use crate::args::{Args, RecipeArgs};
use crate::error::{CliError, Result};
use crate::ui::json::Reply;
use crate::ui::style::IN_CI;
use crate::ui::{ci, terminal};

pub(super) fn log(args: &Args, target: &str, recipe: &RecipeArgs, reply: &mut Reply) -> Result {
    let definition = definition_of(target);
    let request = Request { targets: vec![definition.clone()], ..recipe.request() };
    let project = Project::open(args, recipe, &request, Writes::None)?;
    let mut report =
        project.realise_with(&project.options_for(Mode::Inspect), &Cancel::default(), &|_| {});
    none_failed(&report)?;
    if report.steps[report.targets[0]].is_source {
        return Err(CliError::usage(format!("`{target}` is a source, and only steps have logs")));
    }
    // A Dockerfile has a log for each `RUN`.
    let mut logs = Vec::new();
    let is_meant = |step: &StepReport| step.name == target || step.definition == target;
    for step in report.steps.iter_mut().filter(|step| !step.is_source && is_meant(step)) {
        step.log = find(&project, step);
        logs.extend(step.log.clone().map(|log| (step.title.clone(), log)));
    }
    // Empty logs are not pushed, so a step that has run may have none.
    let has_run = |step: &StepReport| step.definition == definition && step.output.is_some();
    if logs.is_empty() && report.steps.iter().any(has_run) {
        terminal::note(format_args!(
            "note: `{target}` printed nothing, or its log is no longer kept"
        ));
    } else if logs.is_empty() {
        return Err(CliError::failed(format!("there is no log of `{target}` here or on a remote"))
            .hint(format!("`mlb realise --rebuild {definition}` writes one")));
    }
    if args.json {
        reply.set_report(&report);
        return Ok(());
    }
    for (title, log) in &logs {
        if logs.len() > 1 {
            terminal::print(format!("==> {title}"));
        }
        let (mut log, out) = (fs::File::open(log)?, &mut io::stdout());
        let copied =
            if *IN_CI { ci::copy_log(log, "", out) } else { io::copy(&mut log, out).map(drop) };
        match copied {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

fn log_of(project: &Project, key: Key) -> Option<PathBuf> {
    let (store, path) = (&project.store, project.store.log_path(key));
    let pull = |remote: &Remote| {
        remote.pull_log(store, key).inspect_err(|error| terminal::warn(error)).unwrap_or(false)
    };
    (path.exists() || project.remotes.iter().any(pull)).then_some(path)
}

/// Finds the log for the step's present key, or else that of its last run, here or on a remote.
fn find(project: &Project, step: &StepReport) -> Option<PathBuf> {
    let store = &project.store;
    let has_result = step.output.is_some();
    let present = step.key.and_then(|key| log_of(project, key));
    if present.is_some() || has_result {
        return present;
    }
    let last = |history: History| history.failed_key(&step.label).or(history.last_key(&step.label));
    let own = store.histories(std::slice::from_ref(&step.label));
    let theirs =
        project.remotes.iter().filter_map(|remote| remote.history(store, &step.label).ok());
    let log =
        own.into_iter().chain(theirs).filter_map(last).find_map(|key| log_of(project, key))?;
    terminal::note(format_args!(
        "note: `{}` has changed since it last ran; this is the log of that run",
        step.title
    ));
    Some(log)
}
