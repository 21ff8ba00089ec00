//! `mlb cache stats`, `verify` and `gc`. They act on each `--remote`, or without one on the store.

use mlb_core::Sharing;
use mlb_store::{Cancel, Limits, Permission, Remote, Stats, StepUsage, Store, Verdict};
use serde_json::{Value, json};

use crate::args::{Args, Gc};
use crate::commands::common::settings::Settings;
use crate::error::{CliError, Result};
use crate::ui::format::{bytes, counted, duration};
use crate::ui::json::Reply;
use crate::ui::terminal::{print, warn};

fn name_of(store: &Store) -> String {
    store.root().display().to_string()
}

/// Runs `work` on each remote, and gives each outcome with the remote's name.
fn on_each<T>(
    remotes: &[Remote],
    work: impl Fn(&Remote) -> mlb_store::Result<T>,
    reply: &mut Reply,
) -> Result<Vec<(String, T)>> {
    let outcomes = remotes.iter().map(|remote| Ok((remote.name(), work(remote)?)));
    let outcomes = outcomes.collect::<Result<_>>()?;
    reply.set_traffic(remotes.iter().map(Remote::traffic).sum());
    Ok(outcomes)
}

pub(super) fn stats(args: &Args, reply: &mut Reply) -> Result {
    let settings = Settings::load(args)?;
    let mut tiers = on_each(&settings.named_remotes(Permission::Nothing)?, Remote::stats, reply)?;
    if tiers.is_empty() {
        let store = settings.store(&Sharing::default())?;
        tiers.push((name_of(&store), store.stats()?));
    }
    reply.set("tiers", tiers.iter().map(stats_json).collect::<Value>());
    for (place, stats) in tiers.iter().filter(|_| !args.json) {
        let (results, trees) = (counted(stats.results, "result"), counted(stats.trees, "tree"));
        let (pins, size) = (counted(stats.pins, "pin"), bytes(stats.bytes));
        print(format_args!("{place}: {results}, {trees}, {pins}, {size}"));
        let name = |usage: &StepUsage| format!("{}/{}", usage.project, usage.step);
        let width = stats.steps.iter().map(|usage| name(usage).chars().count()).max().unwrap_or(0);
        for usage in &stats.steps {
            let (size, results) = (bytes(usage.bytes), counted(usage.results, "result"));
            print(format_args!("  {:width$}  {size:>9}  {results}", name(usage)));
        }
    }
    Ok(())
}

fn stats_json((place, stats): &(String, Stats)) -> Value {
    let usage = |StepUsage { project, step, results, bytes, last_used }: &StepUsage| {
        json!({
            "project": project, "name": step, "results": results, "bytes": bytes,
            "last_used": last_used,
        })
    };
    json!({
        "place": place, "results": stats.results, "trees": stats.trees, "pins": stats.pins,
        "bytes": stats.bytes, "steps": stats.steps.iter().map(usage).collect::<Value>(),
    })
}

pub(super) fn verify(args: &Args, repair: bool, reply: &mut Reply) -> Result {
    let settings = Settings::load(args)?;
    let remotes = settings.named_remotes(Permission::Nothing)?;
    let store = settings.store(&Sharing::default())?;
    let mut tiers = on_each(&remotes, |remote| remote.verify(&store, repair), reply)?;
    if tiers.is_empty() {
        tiers.push((name_of(&store), store.verify(repair)?));
    }
    let as_json = |(place, Verdict { results, trees, problems, newer }): &(_, _)| {
        let mut tier =
            json!({"place": place, "results": results, "trees": trees, "problems": problems});
        if !newer.is_empty() {
            tier["newer"] = json!(newer);
        }
        tier
    };
    reply.set("tiers", tiers.iter().map(as_json).collect::<Value>());
    for (place, Verdict { results, trees, problems, newer }) in tiers.iter().filter(|_| !args.json)
    {
        problems.iter().for_each(print);
        for object in newer {
            print(format_args!("{object} is from a newer mlb; upgrade mlb to check it"));
        }
        let (results, trees) = (counted(*results, "result"), counted(*trees, "tree"));
        let found = counted(problems.len() as u64, "problem");
        let repaired = if repair && !problems.is_empty() { " repaired" } else { "" };
        print(format_args!("{place}: {results} and {trees} checked, {found}{repaired}"));
    }
    if !repair && tiers.iter().any(|(_, verdict)| !verdict.problems.is_empty()) {
        return Err(CliError::failed("damage was found").hint("run this again with --repair"));
    }
    Ok(())
}

pub(super) fn gc(args: &Args, call: &Gc, reply: &mut Reply) -> Result {
    let settings = Settings::load(args)?;
    let store = settings.store(&Sharing::default())?;
    let remotes = settings.named_remotes(Permission::MarkUse)?;
    let Gc { max_size, max_age, sources, dry_run, grace } = *call;
    let mut limits = Limits { max_size, max_age, sources, dry_run };
    let collect = |remote: &Remote| remote.collect(&store, &limits, grace, &Cancel::default());
    let mut tiers = on_each(&remotes, collect, reply)?;
    if tiers.is_empty() {
        limits.max_size = max_size.or(settings.max_size()?);
        tiers.push((name_of(&store), store.collect(&limits)?));
    }
    let as_json = tiers.iter().map(|(place, collected)| {
        json!({
            "place": place, "results_removed": collected.results, "bytes_removed": collected.bytes,
            "bytes": collected.bytes_left, "bytes_condemned": collected.bytes_condemned,
        })
    });
    reply.set("tiers", as_json.collect::<Value>());
    for (place, collected) in tiers.iter().filter(|_| !args.json) {
        let verb = if dry_run { "would remove" } else { "removed" };
        let results = counted(collected.results, "result");
        let [removed, left] = [collected.bytes, collected.bytes_left].map(bytes);
        print(format_args!("{place}: {verb} {results} and {removed}, leaving {left}"));
        if collected.bytes_condemned > 0 {
            let (size, grace) = (bytes(collected.bytes_condemned), duration(grace));
            print(format!("  {size} more is condemned; run this again after {grace} to remove it"));
        }
    }
    for (place, collected) in &tiers {
        let kept = collected.bytes_left.saturating_sub(collected.bytes_condemned);
        if limits.max_size.is_some_and(|limit| kept > limit.max(1 << 20)) {
            warn(format_args!(
                "{place} stays above the limit, with pins, pinned sources (see --sources), what is in use, or packs that only their signer can rewrite"
            ));
        }
    }
    Ok(())
}
