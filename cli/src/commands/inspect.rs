//! `cache stats` and `cache verify`, on the store or on each remote that a flag names.

use std::path::Path;

use mlb_store::{Remote, Stats, StepUsage, Verdict};
use serde_json::{Value, json};

use crate::args::Args;
use crate::json::Reply;
use crate::problem::Problem;
use crate::project::open_store;
use crate::terminal::{bytes, counted, print};

fn named_remotes(args: &Args) -> Result<Vec<Remote>, Problem> {
    args.remotes.iter().map(|address| Ok(Remote::new(address, Path::new("."), false)?)).collect()
}

pub(super) fn stats(args: &Args, reply: &mut Reply) -> Result<(), Problem> {
    let remotes = named_remotes(args)?;
    let tiers: Vec<(String, Stats)> = if remotes.is_empty() {
        let store = open_store(args)?;
        vec![(store.root().display().to_string(), store.stats()?)]
    } else {
        remotes
            .iter()
            .map(|remote| Ok((remote.name(), remote.stats()?)))
            .collect::<Result<_, Problem>>()?
    };
    reply.set_traffic(remotes.iter().map(Remote::traffic).sum());
    reply.set(
        "tiers",
        tiers.iter().map(|(place, stats)| stats_json(place, stats)).collect::<Value>(),
    );
    for (place, stats) in tiers.iter().filter(|_| !args.json) {
        print(format_args!(
            "{place}: {}, {}, {}",
            counted(stats.results, "result"),
            counted(stats.trees, "tree"),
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
    json!({"place": place, "results": stats.results, "trees": stats.trees, "bytes": stats.bytes, "steps": steps})
}

pub(super) fn verify(args: &Args, repair: bool, reply: &mut Reply) -> Result<(), Problem> {
    let (remotes, store) = (named_remotes(args)?, open_store(args)?);
    let (tiers, remedy): (Vec<(String, Verdict)>, _) = if remotes.is_empty() {
        (
            vec![(store.root().display().to_string(), store.verify(repair)?)],
            "run `mlb cache verify --repair`",
        )
    } else {
        let verdicts = remotes.iter().map(|remote| Ok((remote.name(), remote.verify(&store)?)));
        (
            verdicts.collect::<Result<_, Problem>>()?,
            "`mlb realise --push` with this store repairs what it uses",
        )
    };
    reply.set_traffic(remotes.iter().map(Remote::traffic).sum());
    let as_json = |(place, verdict): &(String, Verdict)| json!({"place": place, "results": verdict.results, "trees": verdict.trees, "problems": verdict.problems});
    reply.set("tiers", tiers.iter().map(as_json).collect::<Value>());
    for (place, Verdict { results, trees, problems }) in tiers.iter().filter(|_| !args.json) {
        problems.iter().for_each(print);
        let found = counted(problems.len() as u64, "problem");
        let repaired = if repair && !problems.is_empty() { " repaired" } else { "" };
        print(format_args!(
            "{place}: {} and {} checked, {found}{repaired}",
            counted(*results, "result"),
            counted(*trees, "tree")
        ));
    }
    if !repair && tiers.iter().any(|(_, verdict)| !verdict.problems.is_empty()) {
        return Err(Problem::failed(format!("damage was found; {remedy}")));
    }
    Ok(())
}
