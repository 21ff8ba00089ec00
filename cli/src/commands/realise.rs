//! `realise`, `lock`, `cache push` and `cache pull`: one walk of the graph, with different options.

use std::time::Instant;

use mlb_core::{ImportedSteps, Mode, Options, Report, Request, Status, StepReport};
use mlb_store::{Cancel, OutputFolder, Remote, Store};

use crate::args::{Args, Building, Executor, LockPolicy, Realise, RecipeArgs, Targets};
use crate::error::CliError;
use crate::json::{Reply, Tier};
use crate::progress::Progress;
use crate::project::{Project, definition_of};
use crate::settings::Writes;
use crate::signals::Interruption;
use crate::{ci, progress, report, terminal};

pub(super) fn realise(args: &Args, call: &Realise, reply: &mut Reply) -> Result<(), CliError> {
    check_offline(&call.policy, &call.targets.recipe)?;
    let writes = if call.dry_run { Writes::None } else { writes(&call.building) };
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
        // Before the build, which may take hours.
        let opened = fs_err::OpenOptions::new().append(true).create(true).open(page);
        opened.map_err(|error| {
            CliError::in_call(format!("cannot write the report: {error}; name another file"))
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
        rebuild: call.rebuild,
        offline: call.policy.offline,
        explain: call.report.is_some(),
        ..usual
    };
    let started = Instant::now();
    let (report, verdict) = run(&project, &options, reply)?;
    let page = call.report.as_ref().map(|path| {
        let tiers = Tier::all(&report, &project.store, &project.remotes);
        (path, report::page(&report, &tiers, started.elapsed()))
    });
    let delivered = deliver(args, call, &report, verdict, copy, &project.store);
    let written = page.map_or(Ok(()), |(path, html)| fs_err::write(path, html));
    delivered.and(written.map_err(CliError::from))
}

fn check_offline(policy: &LockPolicy, recipe: &RecipeArgs) -> Result<(), CliError> {
    if policy.offline && recipe.executor != Executor::Local {
        return Err(CliError::in_call(
            "a cluster cannot be used offline; drop --offline or --executor",
        ));
    }
    Ok(())
}

fn deliver(
    args: &Args,
    call: &Realise,
    report: &Report,
    verdict: Result<(), CliError>,
    copy: Option<OutputFolder>,
    store: &Store,
) -> Result<(), CliError> {
    if call.dry_run {
        return verdict
            .and_then(|()| if call.building.no_build { none_missing(report) } else { Ok(()) });
    }

    let targets: Vec<&StepReport> = report.targets.iter().map(|id| &report.steps[*id]).collect();
    if !args.json {
        targets
            .iter()
            .flat_map(|target| &target.checkout)
            .for_each(|checkout| terminal::print_path(&checkout.path));
    }
    verdict.and_then(|()| none_missing(report))?;
    if let Some(copy) = copy {
        let name = |target| if targets.len() == 1 { String::new() } else { subfolder(target) };
        let trees: Vec<_> = targets
            .iter()
            .filter_map(|target| Some((name(target), target.checkout.as_ref()?)))
            .collect();
        if let left @ [_, ..] = &*copy.fill(&trees, store)? {
            terminal::warn(format_args!(
                "these are no part of the output, and stay in the copy as they may be yours: {}",
                mlb_store::some_paths(left)
            ));
        }
    }
    Ok(())
}

pub(super) fn lock(
    args: &Args,
    update: Option<Vec<String>>,
    policy: &LockPolicy,
    recipe: &RecipeArgs,
    reply: &mut Reply,
) -> Result<(), CliError> {
    check_offline(policy, recipe)?;
    let request = Request { all_sources: true, update, locked: policy.locked, ..recipe.request() };
    let mut project = Project::open(args, recipe, &request, Writes::Configured)?;
    if policy.offline {
        project.go_offline();
    }
    let (report, verdict) =
        run(&project, &Options { offline: policy.offline, ..Options::new(Mode::Lock) }, reply)?;
    verdict?;
    if !report.stale_pins.is_empty() {
        let names: Vec<_> = report.stale_pins.iter().map(|name| format!("`{name}`")).collect();
        return Err(CliError::in_call(format!(
            "mlb.lock is stale: what it has for {} is out of date, and --locked changes nothing; run `mlb lock`",
            names.join(", ")
        )));
    }
    report
        .lock_error
        .map_or(Ok(()), |error| Err(CliError::failed(format!("cannot write mlb.lock: {error}"))))
}

pub(super) fn push(args: &Args, targets: &Targets, reply: &mut Reply) -> Result<(), CliError> {
    let (report, verdict) =
        run(&open(args, targets, Writes::Asked)?, &Options::new(Mode::Push), reply)?;
    verdict?;
    report
        .push_errors
        .first()
        .map_or(Ok(()), |error| Err(CliError::failed(format!("the push failed: {error}"))))
}

pub(super) fn pull(args: &Args, targets: &Targets, reply: &mut Reply) -> Result<(), CliError> {
    let project = open(args, targets, Writes::UseMarkers)?;
    if project.remotes.is_empty() {
        return Err(CliError::in_call(
            "there is no remote to pull from; name one with --remote or MLB_REMOTES",
        ));
    }
    let (report, verdict) = run(&project, &Options::new(Mode::Pull), reply)?;
    verdict?;
    // What no remote has is no failure, and nor is trouble that another remote made up for.
    match (report.pull_errors.first(), none_missing(&report)) {
        (Some(error), Err(_)) => Err(CliError::failed(format!("the pull failed: {error}"))),
        _ => Ok(()),
    }
}

/// A dry run that says nothing of its progress.
pub(super) fn look(
    args: &Args,
    targets: &Targets,
    adjust: impl FnOnce(Options) -> Options,
    reply: &mut Reply,
) -> Result<Report, CliError> {
    let names = targets.names.iter().map(|name| definition_of(name)).collect();
    let project = Project::open(
        args,
        &targets.recipe,
        &Request { targets: names, ..targets.request() },
        Writes::None,
    )?;
    let report = project.realise(
        &adjust(Options::new(Mode::DryRun)),
        &Cancel::default(),
        &progress::show_warnings,
    );
    reply.set_report(&report);
    reply.set_traffic(project.traffic());
    none_failed(&report).map(|()| report)
}

pub(super) fn writes(building: &Building) -> Writes {
    if building.push { Writes::Asked } else { Writes::Configured }
}

fn open(args: &Args, targets: &Targets, writes: Writes) -> Result<Project, CliError> {
    Project::open(args, &targets.recipe, &targets.request(), writes)
}

/// The report comes with the verdict, since a run that failed still has results.
type Ran = (Report, Result<(), CliError>);

fn run(project: &Project, options: &Options, reply: &mut Reply) -> Result<Ran, CliError> {
    let interruption = project.interruption()?;
    let report = run_watched(project, options, &interruption, reply);
    let verdict = match interruption.end() {
        Some(signal) => Err(CliError::interrupted(signal)),
        None => none_failed(&report),
    };
    Ok((report, verdict))
}

pub(super) fn run_watched(
    project: &Project,
    options: &Options,
    interruption: &Interruption,
    reply: &mut Reply,
) -> Report {
    let started = Instant::now();
    let report = Progress::default().watch(project, options, &interruption.cancel);
    let traffic = [project.traffic(), report.upstream].into_iter().sum();
    if let (Some(limit), true) =
        (project.max_size, options.mode != Mode::DryRun && !interruption.cancel.is_cancelled())
    {
        progress::trimmed(project.store.trim(limit));
    }
    let tiers = Tier::all(&report, &project.store, &project.remotes);
    progress::summarise(&report, &tiers, started.elapsed());
    reply.set("tiers", serde_json::json!(tiers));
    ci::write_summary(&report, &traffic);
    reply.set_report(&report);
    reply.set_traffic(traffic);
    report
}

pub(super) fn none_failed(report: &Report) -> Result<(), CliError> {
    let describe = |step: &StepReport| {
        Some(format!("`{}` failed: {}", step.title, step.failure.as_ref()?.message))
    };
    let failures: Vec<_> = report.steps.iter().filter_map(describe).collect();
    let error = if report.stale_pins.is_empty() { CliError::failed } else { CliError::in_call };
    if failures.is_empty() { Ok(()) } else { Err(error(failures.join("\n       "))) }
}

pub(super) fn none_missing(report: &Report) -> Result<(), CliError> {
    let missing = report.steps.iter().filter(|step| step.status == Status::Missing);
    let titles: Vec<_> = missing.map(|step| step.title.as_str()).collect();
    if titles.is_empty() {
        return Ok(());
    }
    Err(CliError::failed(format!(
        "these would have to be built: {}; run without --no-build",
        titles.join(", ")
    )))
}

/// As in `wheel`, or in a matrix `wheel-python=3.11`.
fn subfolder(target: &StepReport) -> String {
    let values = target
        .variant
        .iter()
        .map(|value| format!("-{}", value.replace('%', "%25").replace('/', "%2F")));
    [target.name.clone()].into_iter().chain(values).collect()
}
