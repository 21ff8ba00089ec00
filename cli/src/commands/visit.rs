//! `run` and `shell`.

use mlb_core::{Call, Options, Request, StepReport, Visit};

use super::realise::{none_failed, none_missing, writes};
use crate::args::{Args, Building, RecipeArgs, Run, Shell};
use crate::problem::Problem;
use crate::progress::{self, Progress};
use crate::project::Project;
use crate::signals::Interruption;
use crate::{attach, terminal};

fn open(
    args: &Args,
    name: Option<&str>,
    recipe: &RecipeArgs,
    building: &Building,
) -> Result<Project, Problem> {
    if args.json {
        return Err(Problem::in_call(
            "stdout belongs to the command, so there is no JSON; drop --json",
        ));
    }
    let targets =
        name.and_then(|name| name.split(':').next()).into_iter().map(String::from).collect();
    Project::open(args, recipe, &Request { targets, ..recipe.request() }, writes(building))
}

pub(super) fn run(args: &Args, call: &Run) -> Result<(), Problem> {
    let mut project = open(args, call.target.as_deref(), &call.recipe, &call.building)?;
    let visit = Visit::of_target(&mut project.plan, &project.host, std::env::current_dir()?)?;
    let options = project.options(&call.building)?;
    let (steps, interruption) = prepare(&project, &options)?;
    enter(&project, &visit, &steps, &options, interruption, &call.command)
}

pub(super) fn shell(args: &Args, call: &Shell) -> Result<(), Problem> {
    let name = call.step.as_deref();
    let mut project = open(args, name, &call.recipe, &call.building)?;
    let options = project.options(&call.building)?;
    let (visit, (steps, interruption), place) = match name.filter(|_| !call.failed) {
        Some(name) => {
            let visit = Visit::of_step(&mut project.plan, name)?;
            (visit, prepare(&project, &options)?, "the sandbox of")
        }
        None => {
            let visit = Visit::of_failure(&project.plan, &project.store, name).ok_or_else(|| {
                let which = name.map_or("a default target".into(), |name| format!("`{name}`"));
                Problem::failed(format!(
                    "nothing is kept of a failure of {which} with these params; name the step and its -p, or run it again outside CI"
                ))
            })?;
            (visit, (Vec::new(), Interruption::watch()?), "what is left of")
        }
    };
    if call.command.is_empty() {
        terminal::note(format_args!(
            "This is {place} `{}`. `eval \"$MLB_RUN\"` runs its script, and nothing done here is cached.",
            visit.title(&project.plan)
        ));
    }
    enter(&project, &visit, &steps, &options, interruption, &call.command)
}

/// With everything at hand, it says nothing.
fn prepare(
    project: &Project,
    options: &Options,
) -> Result<(Vec<StepReport>, Interruption), Problem> {
    let interruption = Interruption::watch()?;
    let report = Progress::of_work_only().watch(project, options, &interruption.cancel);
    if let Some(signal) = interruption.signal() {
        return Err(Problem::interrupted(signal));
    }
    none_failed(&report).and_then(|()| none_missing(&report))?;
    Ok((report.steps, interruption))
}

fn enter(
    project: &Project,
    visit: &Visit,
    steps: &[StepReport],
    options: &Options,
    interruption: Interruption,
    command: &[String],
) -> Result<(), Problem> {
    let Project { plan, store, remotes, host, .. } = project;
    let status = attach::attended(interruption, |attendance| {
        let call = Call { command, attendance, on_event: &progress::show_warnings };
        visit.enter((plan, steps), (store, remotes), host, options, &call)
    })?;
    match status.map_err(|failure| Problem::failed(failure.message))? {
        0 => Ok(()),
        status => Err(Problem::of_command(status)),
    }
}
