//! `mlb realise`, and `mlb lock`, which walks the same graph but only pins its sources.

use std::path::Path;
use std::time::Instant;

use mlb_core::{ImportedSteps, Mode, Options, Report, Request, StepReport};
use mlb_fetchers::is_environment;
use mlb_store::{OutputFolder, Remote, Store};

use super::common::project::Project;
use super::common::run::{none_missing, pushed_if_required, run};
use super::common::settings::Writes;
use crate::args::{Args, Executor, LockPolicy, Realise, RecipeArgs};
use crate::error::{CliError, Result};
use crate::ui::json::{Reply, Tier};
use crate::ui::{html, terminal};

pub(super) fn realise(args: &Args, call: &Realise, reply: &mut Reply) -> Result {
    check_offline(&call.policy, &call.targets.recipe)?;
    let writes = if call.dry_run {
        Writes::None
    } else {
        Writes::of_push_flag(call.building.push.is_some())
    };
    let update = Some(call.update.clone()).filter(|names| !names.is_empty());
    let mut given = ImportedSteps::default();
    for file in &call.from {
        given.add(ImportedSteps::read(file)?);
    }
    let request = Request { update, given, locked: call.policy.locked, ..call.targets.request() };
    let mut project = Project::open(args, &call.targets.recipe, &request, writes)?;
    if call.policy.offline {
        project.go_offline();
    }
    let mut copy = None;
    if let Some(folder) = &call.output {
        let keep =
            project.plan.users_folders().chain(project.remotes.iter().filter_map(Remote::folder));
        copy = Some(OutputFolder::claim(folder, &project.store, keep)?);
        project.plan.leave_out(&mlb_store::resolve(folder)?);
    }
    if let Some(page) = &call.report {
        // Find out now whether the file can be written, since the build may take hours.
        let opened = fs_err::OpenOptions::new().append(true).create(true).open(page);
        opened.map_err(|error| {
            CliError::usage("cannot write the report").hint("name another file").because(&error)
        })?;
        let path = mlb_store::resolve(page)?;
        if let Some(source) = project.plan.source_with(&path) {
            terminal::warn(format_args!(
                "{} would change the source `{source}` for runs without --report; ignore or `exclude` it",
                page.display()
            ));
        }
        project.plan.leave_out(&path);
    }
    let usual = project.options(&call.building)?;
    let options = Options {
        mode: if call.dry_run { Mode::DryRun } else { usual.mode },
        keep_going: call.keep_going,
        download: !call.no_download,
        needs_folders: !call.no_download,
        rebuild: call.rebuild || usual.rebuild,
        offline: call.policy.offline,
        explain: call.report.is_some(),
        ..usual
    };
    let started = Instant::now();
    let (report, verdict) = run(&project, &options, reply)?;
    let page = call.report.as_ref().map(|path| {
        let tiers = Tier::all(&report, &project.store, &project.remotes);
        (path, html::page(&report, &tiers, started.elapsed()))
    });
    let delivered = deliver(args, call, &report, verdict, copy, &project.store);
    let written = page.map_or(Ok(()), |(path, html)| fs_err::write(path, html));
    delivered.and(written.map_err(CliError::from))?;
    pushed_if_required(&call.building, &report)
}

pub(super) fn check_offline(policy: &LockPolicy, recipe: &RecipeArgs) -> Result {
    if policy.offline && recipe.executor != Executor::Local {
        return Err(CliError::usage("a cluster cannot be used offline")
            .hint("drop --offline or --executor"));
    }
    Ok(())
}

/// Prints the targets' paths, and fills the `-o` folder if the run has succeeded.
fn deliver(
    args: &Args,
    call: &Realise,
    report: &Report,
    verdict: Result,
    copy: Option<OutputFolder>,
    store: &Store,
) -> Result {
    if call.dry_run {
        return verdict
            .and_then(|()| if call.building.no_build { none_missing(report) } else { Ok(()) });
    }

    let targets: Vec<&StepReport> = report.targets.iter().map(|id| &report.steps[*id]).collect();
    if !args.json {
        let checkouts = targets.iter().flat_map(|target| &target.checkout);
        checkouts.filter_map(|checkout| checkout.folder()).for_each(terminal::print_path);
    }
    verdict.and_then(|()| none_missing(report))?;
    if let Some(copy) = copy {
        let name = |target| if targets.len() == 1 { String::new() } else { subfolder(target) };
        let trees: Vec<_> = targets
            .iter()
            .filter_map(|target| Some((name(target), target.checkout.as_ref()?)))
            .collect();
        for target in &targets {
            warn_if_misplaced(target, &call.output.clone().unwrap_or_default().join(name(target)));
        }
        if let left @ [_, ..] = &*copy.fill(&trees, store)? {
            terminal::warn(format_args!(
                "these are no part of the output, and stay in the copy as they may be yours: {}",
                mlb_store::some_paths(left)
            ));
        }
    }
    Ok(())
}

/// An environment's scripts and settings name the path at which it was made.
fn warn_if_misplaced(target: &StepReport, folder: &Path) {
    let is_environment = target.checkout.as_ref().is_some_and(|it| is_environment(&it.tree));
    if is_environment && mlb_store::resolve(folder).is_ok_and(|it| it != Path::new(&target.place)) {
        terminal::warn(format_args!(
            "`{0}` is an environment that runs only at {1}, so this copy will not; for one that does, run `mlb develop {0} --to DIR`",
            target.name, target.place
        ));
    }
}

/// A target's folder in `-o` if there are several: `wheel`, `feat/wheel`, or in a matrix `wheel-python=3.11`.
fn subfolder(target: &StepReport) -> String {
    let values = target
        .variant
        .iter()
        .map(|value| format!("-{}", value.replace('%', "%25").replace('/', "%2F")));
    [target.name.clone()].into_iter().chain(values).collect()
}

pub(super) fn lock(
    args: &Args,
    update: Option<Vec<String>>,
    policy: &LockPolicy,
    recipe: &RecipeArgs,
    reply: &mut Reply,
) -> Result {
    check_offline(policy, recipe)?;
    let request = Request { all_sources: true, update, locked: policy.locked, ..recipe.request() };
    let mut project = Project::open(args, recipe, &request, Writes::Configured)?;
    if policy.offline {
        project.go_offline();
    }
    let (report, verdict) = run(
        &project,
        &Options { offline: policy.offline, ..project.options_for(Mode::Lock) },
        reply,
    )?;
    verdict?;
    if !report.stale_pins.is_empty() {
        let names: Vec<_> = report.stale_pins.iter().map(|name| format!("`{name}`")).collect();
        let names = names.join(", ");
        let why = format!("what it has for {names} is out of date, and --locked changes nothing");
        return Err(CliError::usage(format!("mlb.lock is stale: {why}")).hint("run `mlb lock`"));
    }
    match report.lock_error {
        Some(failure) => Err(CliError::from(failure).context("cannot write mlb.lock")),
        None => Ok(()),
    }
}
