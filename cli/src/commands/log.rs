use std::io;
use std::path::PathBuf;

use fs_err as fs;
use mlb_core::{Mode, Options, Request, StepReport};
use mlb_store::Cancel;

use super::realise::none_failed;
use crate::args::{Args, RecipeArgs};
use crate::ci;
use crate::json::Reply;
use crate::problem::Problem;
use crate::project::Project;
use crate::settings::Writes;
use crate::terminal::{self, say};

pub(super) fn log(
    args: &Args,
    target: &str,
    recipe: &RecipeArgs,
    reply: &mut Reply,
) -> Result<(), Problem> {
    let definition = target.split(':').next().unwrap_or(target);
    let request = Request { targets: vec![definition.into()], ..recipe.request() };
    let project = Project::open(args, recipe, &request, Writes::None)?;
    let mut report = project.realise(&Options::new(Mode::Inspect), &Cancel::default(), |_| {});
    none_failed(&report)?;
    if report.steps[report.targets[0]].is_source {
        return Err(Problem::in_call(format!("`{target}` is a source, and only steps have logs")));
    }
    // A Dockerfile has a log for each `RUN`.
    let mut logs = Vec::new();
    for step in report
        .steps
        .iter_mut()
        .filter(|step| !step.is_source && [&step.name, &step.definition].contains(&&target.into()))
    {
        step.log = find(&project, step);
        logs.extend(step.log.clone().map(|log| (step.title.clone(), log)));
    }
    if logs.is_empty() {
        return Err(Problem::failed(format!(
            "there is no log of `{target}` here or on a remote; `mlb realise --rebuild {definition}` writes one"
        )));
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
        match if *ci::IS_ACTIVE {
            ci::copy_log(log, "", out)
        } else {
            io::copy(&mut log, out).map(drop)
        } {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

/// The log for the step's present key, from any tier; or else that of its last run here.
fn find(project: &Project, step: &StepReport) -> Option<PathBuf> {
    let store = &project.store;
    if let (None, Some(key)) = (&step.log, step.key) {
        for remote in &project.remotes {
            match remote.pull_log(store, key) {
                Ok(true) => return Some(store.log_path(key)),
                Ok(false) => {}
                Err(error) => say(format_args!("warning: {error}")),
            }
        }
    }
    step.log.clone().or_else(|| {
        let last = store.histories(std::slice::from_ref(&step.label))[0].last_key(&step.label)?;
        let log = Some(store.log_path(last)).filter(|log| log.exists())?;
        say(format_args!(
            "note: `{}` has changed since it last ran; this is the log of that run",
            step.title
        ));
        Some(log)
    })
}
