//! `cache stats` and `cache verify`, on the store or on each remote that a flag names.

use mlb_core::Sharing;
use mlb_store::{Permission, Remote, Stats, StepUsage, Verdict};
use serde_json::{Value, json};

use crate::args::Args;
use crate::error::CliError;
use crate::json::Reply;
use crate::settings::Settings;
use crate::terminal::{bytes, counted, print};

pub(super) fn stats(args: &Args, reply: &mut Reply) -> Result<(), CliError> {
    let settings = Settings::load(args)?;
    let remotes = settings.named_remotes(Permission::Nothing)?;
    let tiers: Vec<(String, Stats)> = if remotes.is_empty() {
        let store = settings.store(&Sharing::default())?;
        vec![(store.root().display().to_string(), store.stats()?)]
    } else {
        remotes
            .iter()
            .map(|remote| Ok((remote.name(), remote.stats()?)))
            .collect::<Result<_, CliError>>()?
    };
    reply.set_traffic(remotes.iter().map(Remote::traffic).sum());
    reply.set(
        "tiers",
        tiers.iter().map(|(place, stats)| stats_json(place, stats)).collect::<Value>(),
    );
    for (place, stats) in tiers.iter().filter(|_| !args.json) {
        print(format_args!(
            "{place}: {}, {}, {}, {}",
            counted(stats.results, "result"),
            counted(stats.trees, "tree"),
            counted(stats.pins, "pin"),
            bytes(stats.bytes)
        ));
        let name = |usage: &StepUsage| format!("{}/{}", usage.project, usage.step);
        let width = stats.steps.iter().map(|usage| name(usage).chars().count()).max().unwrap_or(0);
        for usage in &stats.steps {
            print(format_args!(
                "  {:width$}  {:>9}  {}",
                name(usage),
                bytes(usage.bytes),
                counted(usage.results, "result")
            ));
        }
    }
    Ok(())
}

fn stats_json(place: &str, stats: &Stats) -> Value {
    let usage = |usage: &StepUsage| {
        let StepUsage { project, step, results, bytes, last_used } = usage;
        json!({"project": project, "name": step, "results": results, "bytes": bytes, "last_used": last_used})
    };
    let steps: Value = stats.steps.iter().map(usage).collect();
    json!({"place": place, "results": stats.results, "trees": stats.trees, "pins": stats.pins, "bytes": stats.bytes, "steps": steps})
}

pub(super) fn verify(args: &Args, repair: bool, reply: &mut Reply) -> Result<(), CliError> {
    let settings = Settings::load(args)?;
    let (remotes, store) =
        (settings.named_remotes(Permission::Nothing)?, settings.store(&Sharing::default())?);
    let tiers: Vec<(String, Verdict)> = if remotes.is_empty() {
        vec![(store.root().display().to_string(), store.verify(repair)?)]
    } else {
        let verdicts =
            remotes.iter().map(|remote| Ok((remote.name(), remote.verify(&store, repair)?)));
        verdicts.collect::<Result<_, CliError>>()?
    };
    reply.set_traffic(remotes.iter().map(Remote::traffic).sum());
    let as_json = |(place, verdict): &(String, Verdict)| {
        let mut tier = json!({"place": place, "results": verdict.results, "trees": verdict.trees, "problems": verdict.problems});
        if !verdict.newer.is_empty() {
            tier["newer"] = json!(verdict.newer);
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
        let found = counted(problems.len() as u64, "problem");
        let repaired = if repair && !problems.is_empty() { " repaired" } else { "" };
        print(format_args!(
            "{place}: {} and {} checked, {found}{repaired}",
            counted(*results, "result"),
            counted(*trees, "tree")
        ));
    }
    if !repair && tiers.iter().any(|(_, verdict)| !verdict.problems.is_empty()) {
        return Err(CliError::failed("damage was found; run this again with --repair"));
    }
    Ok(())
}
