//! `cache gc`, `pin`, `unpin` and `evict`, on the store or on each remote that a flag names.

use mlb_core::{Mode, Options, Report, Sharing, StepReport};
use mlb_store::{Cancel, Collected, Key, Limits, Permission, Remote};
use serde_json::{Value, json};

use super::realise::none_failed;
use crate::args::{Args, Gc, Pin, Targets};
use crate::error::CliError;
use crate::json::Reply;
use crate::project::Project;
use crate::settings::{Settings, Writes};
use crate::terminal::{self, bytes, counted, note, print, warn};

pub(super) fn gc(args: &Args, call: &Gc, reply: &mut Reply) -> Result<(), CliError> {
    let settings = Settings::load(args)?;
    let (store, remotes) =
        (settings.store(&Sharing::default())?, settings.named_remotes(Permission::MarkUse)?);
    let mut limits = Limits {
        max_size: call.max_size,
        max_age: call.max_age,
        sources: call.sources,
        dry_run: call.dry_run,
    };
    let tiers: Vec<(String, Collected)> = if remotes.is_empty() {
        limits.max_size = limits.max_size.or(settings.max_size()?);
        vec![(store.root().display().to_string(), store.collect(&limits)?)]
    } else {
        let collect = |remote: &Remote| {
            Ok((remote.name(), remote.collect(&store, &limits, call.grace, &Cancel::default())?))
        };
        remotes.iter().map(collect).collect::<Result<_, CliError>>()?
    };
    reply.set_traffic(remotes.iter().map(Remote::traffic).sum());
    let as_json = |(place, Collected { results, bytes, bytes_left, bytes_condemned }): &(
        String,
        Collected,
    )| {
        json!({"place": place, "results_removed": results, "bytes_removed": bytes, "bytes": bytes_left, "bytes_condemned": bytes_condemned})
    };
    reply.set("tiers", tiers.iter().map(as_json).collect::<Value>());
    for (place, collected) in tiers.iter().filter(|_| !args.json) {
        let verb = if call.dry_run { "would remove" } else { "removed" };
        print(format_args!(
            "{place}: {verb} {} and {}, leaving {}",
            counted(collected.results, "result"),
            bytes(collected.bytes),
            bytes(collected.bytes_left)
        ));
        if collected.bytes_condemned > 0 {
            print(format_args!(
                "  {} more is condemned; run this again after {} to remove it",
                bytes(collected.bytes_condemned),
                terminal::duration(call.grace)
            ));
        }
    }
    for (place, collected) in &tiers {
        if limits.max_size.is_some_and(|limit| {
            collected.bytes_left.saturating_sub(collected.bytes_condemned) > limit.max(1 << 20)
        }) {
            warn(format_args!(
                "{place} stays above the limit, with pins, pinned sources (see --sources), what is in use, or packs that only their signer can rewrite"
            ));
        }
    }
    Ok(())
}

/// The targets with their keys, and the remotes to act on.
struct Subject {
    project: Project,
    report: Report,
    remotes: Vec<Remote>,
}

impl Subject {
    fn find(args: &Args, targets: &Targets, reply: &mut Reply) -> Result<Self, CliError> {
        let project = Project::open(args, &targets.recipe, &targets.request(), Writes::None)?;
        let report = project.realise(
            &Options { ignore_store: !args.remotes.is_empty(), ..Options::new(Mode::Inspect) },
            &Cancel::default(),
            &crate::progress::show_warnings,
        );
        reply.set_report(&report);
        none_failed(&report)?;
        Ok(Self {
            project,
            report,
            remotes: Settings::load(args)?.named_remotes(Permission::MarkUse)?,
        })
    }

    fn targets(&self) -> impl Iterator<Item = (usize, &StepReport)> {
        self.report.targets.iter().map(|id| (*id, &self.report.steps[*id]))
    }

    /// The keys of a target and of all that it depends on.
    fn keys_under(&self, target: usize) -> Vec<Key> {
        self.project
            .plan
            .ancestors(target)
            .into_iter()
            .chain([target])
            .filter_map(|id| self.report.steps[id].key)
            .collect()
    }

    /// One pin for all targets under the given name, or one for each under its own.
    fn pins(&self, name: Option<&str>) -> Vec<(String, Vec<Key>)> {
        let own_name = |step: &StepReport| {
            let params: String =
                step.params.iter().map(|(name, value)| format!(" {name}={value}")).collect();
            format!("{}/{}{params}", step.label.project, step.name)
        };
        match name {
            Some(name) => vec![(
                name.into(),
                self.targets().flat_map(|(id, _)| self.keys_under(id)).collect(),
            )],
            None => {
                self.targets().map(|(id, step)| (own_name(step), self.keys_under(id))).collect()
            }
        }
    }

    /// Says what it did, in the store or on each remote.
    fn each_tier(
        &self,
        done: &str,
        what: &str,
        act: impl Fn(Option<&Remote>) -> mlb_store::Result<bool>,
    ) -> Result<(), CliError> {
        let tiers: Vec<_> = if self.remotes.is_empty() {
            vec![None]
        } else {
            self.remotes.iter().map(Some).collect()
        };
        for tier in tiers {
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

pub(super) fn pin(args: &Args, call: &Pin, reply: &mut Reply) -> Result<(), CliError> {
    let subject = Subject::find(args, &call.targets, reply)?;
    if let Some((_, step)) =
        subject.targets().find(|(_, step)| step.output.is_none() || step.key.is_none())
    {
        return Err(CliError::failed(format!(
            "`{}` has no result to pin; realise it first, and for a remote push it",
            step.title
        )));
    }
    let store = &subject.project.store;
    for (remote, (_, step)) in
        subject.remotes.iter().flat_map(|remote| std::iter::repeat(remote).zip(subject.targets()))
    {
        if step.key.map(|key| remote.result(store, key)).transpose()?.flatten().is_none() {
            return Err(CliError::failed(format!(
                "{} has no result for `{}`; push it first",
                remote.name(),
                step.title
            )));
        }
    }
    for (name, keys) in subject.pins(call.name.as_deref()) {
        subject.each_tier("pinned", &name, |tier| {
            tier.map_or_else(
                || store.pin(&name, keys.clone()),
                |remote| remote.pin(store, &name, keys.clone()),
            )
            .map(|()| true)
        })?;
    }
    Ok(())
}

pub(super) fn unpin(args: &Args, call: &Pin, reply: &mut Reply) -> Result<(), CliError> {
    let subject = Subject::find(args, &call.targets, reply)?;
    let store = &subject.project.store;
    for (name, _) in subject.pins(call.name.as_deref()) {
        subject.each_tier("unpinned", &name, |tier| {
            tier.map_or_else(|| store.unpin(&name), |remote| remote.unpin(store, &name))
        })?;
    }
    Ok(())
}

pub(super) fn evict(args: &Args, targets: &Targets, reply: &mut Reply) -> Result<(), CliError> {
    let subject = Subject::find(args, targets, reply)?;
    let store = &subject.project.store;
    store.end_leases()?;
    for (_, step) in subject.targets() {
        let evict = |tier: Option<&Remote>| {
            step.key.map_or(Ok(false), |key| {
                tier.map_or_else(|| store.evict(key), |remote| remote.evict(key))
            })
        };
        subject.each_tier("evicted", &step.title, evict)?;
    }
    Ok(())
}
