//! `mlb develop`: keeps a folder of the user's in step with one of the recipe's environments.

mod folder;

use std::path::PathBuf;

use mlb_core::{Develop, Developed, Mode, Options, Report, Request};
use mlb_store::Remote;
use serde_json::json;

use self::folder::{Folder, State};
use super::common::project::{Project, find_recipe, parse};
use super::common::run::{none_missing, pushed_if_required, run};
use super::common::settings::Writes;
use super::realise::check_offline;
use crate::args::{self, Args};
use crate::error::{CliError, Result};
use crate::ui::json::Reply;
use crate::ui::{progress, terminal};

const FOLDER: &str = ".venv";

/// The plan of an environment, or of that with the project added.
struct Planned {
    project: Project,
    develop: Develop,
    options: Options,
    /// The package beside the recipe, unless it has been added or is not wanted.
    package: Option<PathBuf>,
}

impl Planned {
    fn new(args: &Args, call: &args::Develop, folder: &Folder, adds_project: bool) -> Result<Self> {
        let (mut recipe, file) = parse(&call.recipe)?;
        let in_recipe = |diagnostic| CliError::in_recipe(diagnostic, &file);
        let mut target = call.target.clone().or(recipe.development_target().map_err(in_recipe)?);
        let mut package = target.as_ref().and_then(|it| recipe.package_beside(it));
        package = package.filter(|_| !call.no_project);
        if let Some(name) = target.as_mut().filter(|_| adds_project && package.take().is_some()) {
            *name = recipe.add_project_to(name).map_err(in_recipe)?;
        }
        // Only the added source has a colon in its name, and the first plan has updated all others.
        let update = call.update.iter().filter(|name| name.contains(':') == adds_project);
        let request = Request {
            targets: Vec::from_iter(target),
            update: Some(Vec::from_iter(update.cloned())).filter(|names| !names.is_empty()),
            locked: call.policy.locked,
            ..call.recipe.request()
        };
        let writes = Writes::of_push_flag(call.building.push.is_some());
        let recipe = ((recipe, file), call.recipe.executor);
        let mut project = Project::of_recipe(args, recipe, &request, writes)?;
        if call.policy.offline {
            project.go_offline();
        }
        let develop = Develop::new(&mut project.plan, &folder.path)?;
        let options = Options {
            offline: call.policy.offline,
            lazy: false,
            ..project.options(&call.building)?
        };
        Ok(Self { project, develop, options, package })
    }

    /// Finds what the store has, and changes nothing.
    fn inspect(&mut self) -> Report {
        self.project.remotes.clear();
        let confinement = self.options.confinement;
        let options = Options { offline: true, confinement, ..Options::new(Mode::Inspect) };
        self.project.realise_with(&options, &Default::default(), &|_| {})
    }

    fn make(&self, reply: &mut Reply) -> Result<(Report, Developed)> {
        let Project { plan, store, host, .. } = &self.project;
        let (report, verdict) = run(&self.project, &self.options, reply)?;
        verdict.and_then(|()| none_missing(&report))?;
        let developed = self.develop.make((plan, &report), (store, host), &Default::default())?;
        Ok((report, developed))
    }
}

pub(super) fn develop(args: &Args, call: &args::Develop, reply: &mut Reply) -> Result {
    check_offline(&call.policy, &call.recipe)?;
    let beside = find_recipe(call.recipe.file.as_deref())?.with_file_name(FOLDER);
    let folder = Folder { path: mlb_store::resolve(call.to.as_ref().unwrap_or(&beside))? };
    let may_skip = !call.repair && call.update.is_empty() && call.building.push.is_none();
    if let Some(state) = folder.state().filter(|it| may_skip && it.no_project == call.no_project)
        && let Ok(mut planned) = Planned::new(args, call, &folder, state.adds_project)
    {
        let report = planned.inspect();
        if folder.holds(&state, planned.develop.digest(&planned.project.plan, &report))
            && planned.package.is_some() == state.has_own_project
        {
            reply.set_report(&report);
            conclude(args, &folder, (&state, false), reply);
            return Ok(());
        }
    }

    let mut planned = Planned::new(args, call, &folder, false)?;
    let Project { plan, store, remotes, .. } = &planned.project;
    let copy = folder
        .claim(store, plan.users_folders().chain(remotes.iter().filter_map(Remote::folder)))?;
    let (mut report, mut developed) = planned.make(reply)?;
    // Only the finished environment tells whether some step has installed the project.
    let is_lacking = |package: &PathBuf| developed.editable.iter().all(|(_, home)| home != package);
    let adds_project = planned.package.as_ref().is_some_and(is_lacking);
    if adds_project {
        pushed_if_required(&call.building, &report)?;
        planned = Planned::new(args, call, &folder, true).map_err(|it| of_project(it, call))?;
        (report, developed) = planned.make(reply).map_err(|it| of_project(it, call))?;
    }
    developed.warnings.iter().for_each(terminal::warn);
    folder.fill(&copy, &developed.checkout, &planned.project.store)?;
    let state = State {
        made_from: planned.develop.digest(&planned.project.plan, &report),
        names: folder.names(),
        editable: developed.editable,
        no_project: call.no_project,
        adds_project,
        has_own_project: planned.package.is_some(),
    };
    folder.write(&state)?;
    conclude(args, &folder, (&state, true), reply);
    pushed_if_required(&call.building, &report)
}

/// An error in adding the project. `mlb lock` knows nothing of that source, and so is no remedy.
fn of_project(error: CliError, call: &args::Develop) -> CliError {
    let error = match error.is_usage() && call.policy.locked {
        true => CliError::usage("mlb.lock has no current pin for the project's build requirements")
            .hint("run `mlb develop` without --locked"),
        false => error,
    };
    error.hint("--no-project leaves the project out")
}

fn conclude(args: &Args, folder: &Folder, (state, is_updated): (&State, bool), reply: &mut Reply) {
    progress::developed(&folder.path, &state.editable, is_updated);
    let editable = state.editable.iter().map(|(name, home)| json!({"name": name, "folder": home}));
    let editable = Vec::from_iter(editable);
    reply.set("develop", json!({"path": folder.path, "updated": is_updated, "editable": editable}));
    if !args.json {
        terminal::print_path(&folder.path);
    }
}
