//! `mlb develop`: keeps a folder of the user's in step with one of the recipe's environments.

mod state;

use std::path::Path;

use mlb_core::{Develop, Mode, Options, Recipe, Request};
use mlb_store::{OutputFolder, Remote};
use serde_json::json;

use self::state::State;
use super::common::project::{Project, parse};
use super::common::run::{none_missing, pushed_if_required, run};
use super::common::settings::Writes;
use super::realise::check_offline;
use crate::args::{self, Args};
use crate::error::{CliError, Result};
use crate::ui::json::Reply;
use crate::ui::{progress, terminal};

const FOLDER: &str = ".venv";

/// The step to build, if it is not the recipe's default target.
fn choose_target(
    recipe: &mut Recipe,
    call: &args::Develop,
) -> Result<Option<String>, mlb_core::Diagnostic> {
    let Some(target) = call.target.clone().or(recipe.development_target()?) else {
        return Ok(None);
    };
    let added = (!call.no_project).then(|| recipe.add_project_to(&target, call.policy.locked));
    Ok(added.transpose()?.flatten().or(Some(target)))
}

pub(super) fn develop(args: &Args, call: &args::Develop, reply: &mut Reply) -> Result {
    check_offline(&call.policy, &call.recipe)?;
    let (mut recipe, file) = parse(&call.recipe)?;
    let target = choose_target(&mut recipe, call).map_err(|it| CliError::in_recipe(it, &file))?;
    let adds_project = target.as_ref().is_some_and(|name| name.contains(':'));
    let folder = mlb_store::resolve(&call.to.clone().unwrap_or(recipe.folder().join(FOLDER)))?;
    let request = Request {
        targets: Vec::from_iter(target),
        update: Some(call.update.clone()).filter(|names| !names.is_empty()),
        locked: call.policy.locked,
        ..call.recipe.request()
    };
    let writes = Writes::of_push_flag(call.building.push.is_some());
    let mut project =
        Project::of_recipe(args, ((recipe, file), call.recipe.executor), &request, writes)?;
    if call.policy.offline {
        project.go_offline();
    }
    let develop = Develop::new(&mut project.plan, &folder)?;
    let keep =
        project.plan.users_folders().chain(project.remotes.iter().filter_map(Remote::folder));
    let copy = OutputFolder::claim(&folder, &project.store, keep)?;
    let options =
        Options { offline: call.policy.offline, lazy: false, ..project.options(&call.building)? };

    let may_skip = !call.repair && call.update.is_empty() && call.building.push.is_none();
    if let Some(state) = State::read(&folder).filter(|_| may_skip) {
        let remotes = std::mem::take(&mut project.remotes);
        let inspect = Options {
            offline: true,
            confinement: options.confinement,
            ..Options::new(Mode::Inspect)
        };
        let report = project.realise_with(&inspect, &Default::default(), &|_| {});
        if state.holds(develop.digest(&project.plan, &report), &folder) {
            reply.set_report(&report);
            conclude(args, &folder, (&state, false), reply);
            return Ok(());
        }
        project.remotes = remotes;
    }

    let (report, verdict) = run(&project, &options, reply)?;
    let last = &report.steps[report.targets[0]];
    let is_projects = adds_project && last.failure.is_some();
    verdict.map_err(|it| {
        it.hint_if_any(is_projects.then_some("--no-project leaves the project out"))
    })?;
    none_missing(&report)?;
    let developed = develop.make(
        (&project.plan, &report),
        (&project.store, &project.host),
        &Default::default(),
    )?;
    developed.warnings.iter().for_each(terminal::warn);
    State::forget(&folder)?;
    copy.fill(&[(String::new(), &developed.checkout)], &project.store).map_err(|error| {
        let error = CliError::from(error);
        let hint = "to keep a package that you installed there, name it in the recipe; then remove the folder";
        let hint = error.is_usage().then_some(hint);
        error.hint_if_any(hint)
    })?;
    if let others @ [_, ..] = &*state::other_packages(&folder, &developed.checkout.tree) {
        terminal::warn(format_args!(
            "these packages are not from the recipe, so CI lacks them; they stay: {}",
            mlb_store::some_paths(others)
        ));
    }
    let state = State::new(develop.digest(&project.plan, &report), developed.editable, &folder);
    state.write(&folder)?;
    conclude(args, &folder, (&state, true), reply);
    pushed_if_required(&call.building, &report)
}

fn conclude(args: &Args, folder: &Path, (state, is_updated): (&State, bool), reply: &mut Reply) {
    progress::developed(folder, &state.editable, is_updated);
    let editable =
        state.editable.iter().map(|(name, folder)| json!({"name": name, "folder": folder}));
    let editable = Vec::from_iter(editable);
    reply.set("develop", json!({"path": folder, "updated": is_updated, "editable": editable}));
    if !args.json {
        terminal::print_path(folder);
    }
}
