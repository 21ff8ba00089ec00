//! `mlb cache pin`, `unpin` and `evict`. They act on each `--remote`, or without one on the store.

use std::collections::BTreeMap;

use mlb_core::{Mode, Options, Report, StepReport};
use mlb_store::{Key, Permission, Remote};

use crate::args::{Args, Pin, Targets};
use crate::commands::common::project::Project;
use crate::commands::common::run::none_failed;
use crate::commands::common::settings::{Settings, Writes};
use crate::error::{CliError, Result};
use crate::ui::json::Reply;
use crate::ui::terminal::{note, warn};

/// The targets with their keys, and the remotes to act on.
struct Selection {
    project: Project,
    report: Report,
    remotes: Vec<Remote>,
}

impl Selection {
    fn find(args: &Args, targets: &Targets, reply: &mut Reply) -> Result<Self> {
        let project = Project::open(args, &targets.recipe, &targets.request(), Writes::None)?;
        let ignore_store = !args.remotes.is_empty();
        let report = project
            .realise_quietly(&Options { ignore_store, ..project.options_for(Mode::Inspect) });
        reply.set_report(&report);
        none_failed(&report)?;
        let remotes = Settings::load(args)?.named_remotes(Permission::MarkUse)?;
        Ok(Self { project, report, remotes })
    }

    fn targets(&self) -> impl Iterator<Item = (usize, &StepReport)> {
        self.report.targets.iter().map(|id| (*id, &self.report.steps[*id]))
    }

    /// The keys of a target and of all that it depends on.
    fn keys_under(&self, target: usize) -> Vec<Key> {
        let ids = self.project.plan.ancestors(target).into_iter().chain([target]);
        ids.filter_map(|id| self.report.steps[id].key).collect()
    }

    /// Each pin's name and keys: one pin for all targets if `name` is given, or else one for each.
    fn pins(&self, name: Option<&str>) -> Vec<(String, Vec<Key>)> {
        let own_name = |step: &StepReport| {
            // A step of an included recipe has the name that it has in its own folder.
            let (recipe, name) =
                step.name.split_at(step.definition.find('/').map_or(0, |at| at + 1));
            let own = step
                .params
                .iter()
                .map(|(it, value)| (it.strip_prefix(recipe).unwrap_or(it), value));
            let own = BTreeMap::from_iter(own)
                .into_iter()
                .map(|(name, value)| format!(" {name}={value}"));
            format!("{}/{name}{}", step.label.project, String::from_iter(own))
        };
        let own_pins = self.targets().map(|(id, step)| (own_name(step), self.keys_under(id)));
        match name {
            Some(name) => vec![(name.into(), own_pins.flat_map(|(_, keys)| keys).collect())],
            None => own_pins.collect(),
        }
    }

    /// Calls `act` for each remote, or with `None` for the store. It says whether it found `what`.
    fn each_tier(
        &self,
        done: &str,
        what: &str,
        act: impl Fn(Option<&Remote>) -> mlb_store::Result<bool>,
    ) -> Result {
        let store = self.remotes.is_empty().then_some(None);
        for tier in self.remotes.iter().map(Some).chain(store) {
            let place = tier.map_or_else(|| "the store".into(), Remote::name);
            if act(tier)? {
                note(format_args!("{done} `{what}` in {place}"));
            } else {
                warn(format_args!("{place} has no `{what}`, so nothing was {done}"));
            }
        }
        Ok(())
    }
}

pub(super) fn pin(args: &Args, call: &Pin, reply: &mut Reply) -> Result {
    let selection = Selection::find(args, &call.targets, reply)?;
    if let Some((_, step)) =
        selection.targets().find(|(_, step)| step.output.is_none() || step.key.is_none())
    {
        return Err(CliError::failed(format!("`{}` has no result to pin", step.title))
            .hint("realise it first, and for a remote push it"));
    }
    let store = &selection.project.store;
    for remote in &selection.remotes {
        for (_, step) in selection.targets() {
            if step.key.map(|key| remote.result(store, key)).transpose()?.flatten().is_none() {
                let message = format!("{} has no result for `{}`", remote.name(), step.title);
                return Err(CliError::failed(message).hint("push it first"));
            }
        }
    }
    for (name, keys) in selection.pins(call.name.as_deref()) {
        selection.each_tier("pinned", &name, |tier| match tier {
            Some(remote) => remote.pin(store, &name, keys.clone()).map(|()| true),
            None => store.pin(&name, keys.clone()).map(|()| true),
        })?;
    }
    Ok(())
}

pub(super) fn unpin(args: &Args, call: &Pin, reply: &mut Reply) -> Result {
    let selection = Selection::find(args, &call.targets, reply)?;
    let store = &selection.project.store;
    for (name, _) in selection.pins(call.name.as_deref()) {
        selection.each_tier("unpinned", &name, |tier| {
            tier.map_or_else(|| store.unpin(&name), |remote| remote.unpin(store, &name))
        })?;
    }
    Ok(())
}

pub(super) fn evict(args: &Args, targets: &Targets, reply: &mut Reply) -> Result {
    let selection = Selection::find(args, targets, reply)?;
    let store = &selection.project.store;
    store.end_leases()?;
    for (_, step) in selection.targets() {
        selection.each_tier("evicted", &step.title, |tier| match (step.key, tier) {
            (Some(key), Some(remote)) => remote.evict(key),
            (Some(key), None) => store.evict(key),
            (None, _) => Ok(false),
        })?;
    }
    Ok(())
}
