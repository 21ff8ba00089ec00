//! `mlb matrix`: the entries that still need building, for a CI system that does its own fan-out.

use std::collections::HashSet;

use mlb_core::Status;
use serde_json::json;

use super::realise::look;
use crate::args::{Args, Targets};
use crate::error::CliError;
use crate::json::Reply;
use crate::terminal;

pub(super) fn matrix(args: &Args, targets: &Targets, reply: &mut Reply) -> Result<(), CliError> {
    if targets.matrix.is_empty() {
        return Err(CliError::in_call("there is no matrix; give one with --matrix NAME=A,B"));
    }
    let report = look(args, targets, |options| options, reply)?;
    // Entries that differ only in a param that their missing targets do not use are one piece of work.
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
