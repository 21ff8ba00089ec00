//! `mlb matrix`: the entries that still need building, for a CI system that does its own fan-out.

use std::collections::HashSet;

use mlb_core::Status;
use mlb_store::secret::{is_secret, redact};
use serde_json::json;

use super::common::run::dry_run;
use crate::args::{Args, Targets};
use crate::error::{CliError, Result};
use crate::ui::json::Reply;
use crate::ui::terminal;

pub(super) fn matrix(args: &Args, targets: &Targets, reply: &mut Reply) -> Result {
    if targets.matrix.is_empty() {
        return Err(CliError::usage("there is no matrix").hint("give one with --matrix NAME=A,B"));
    }
    let report = dry_run(args, targets, reply)?;
    // A mask would reach the CI system's jobs as the value.
    let mut values = report.entries.iter().flat_map(|entry| &entry.values);
    if let Some((name, _)) = values.find(|(name, it)| is_secret(name, it) || redact(it) != **it) {
        let message = format!("the matrix would print the secret {name}");
        return Err(CliError::usage(message).hint("give it to each job with -p"));
    }
    // Entries can share a target, if it does not use the param in which they differ. An entry is
    // listed only if it needs a target that no earlier entry builds.
    let (mut covered, mut include) = (HashSet::new(), Vec::new());
    for entry in &report.entries {
        let missing =
            entry.targets.iter().filter(|id| report.steps[**id].status == Status::Missing);
        if missing.filter(|id| covered.insert(**id)).count() > 0 {
            include.push(&entry.values);
        }
    }
    let matrix = json!({"include": include});
    if !args.json {
        terminal::print(&matrix);
    }
    reply.set("matrix", matrix);
    Ok(())
}
