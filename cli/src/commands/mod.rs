//! One module for each command of mlb.

mod cache;
mod common;
mod develop;
mod doctor;
mod explain;
mod export;
mod graph;
mod init;
mod interactive;
mod job;
mod key;
mod log;
mod manual;
mod matrix;
mod realise;

use crate::args::{Args, Command, KeyCommand};
use crate::error::{CliError, ErrorKind, Result};
use crate::ui::json::Reply;
use crate::ui::progress;

/// A plan is made before its base images are fetched. If one then brings `ONBUILD` instructions that
/// its pin did not tell of, the command starts over.
pub(crate) fn run(args: &mut Args, reply: &mut Reply) -> Result {
    loop {
        let outcome = run_once(args, reply);
        let Err(CliError { kind: ErrorKind::Replan(found), .. }) = &outcome else { return outcome };
        let known = args.found_triggers.clone();
        args.found_triggers.extend(found.iter().map(|it| (it.image.clone(), it.triggers.clone())));
        if args.found_triggers == known {
            return outcome;
        }
        found.iter().for_each(|it| progress::replanning(&it.image));
        *reply = Reply::default();
    }
}

fn run_once(args: &Args, reply: &mut Reply) -> Result {
    match &args.command {
        Command::Realise(realise) => realise::realise(args, realise, reply),
        Command::Develop(develop) => develop::develop(args, develop, reply),
        Command::Export(export) => export::export(args, export, reply),
        Command::Lock { update, policy, recipe } => {
            realise::lock(args, update.clone(), policy, recipe, reply)
        }
        Command::Cache(command) => cache::run(args, command, reply),
        Command::Key(KeyCommand::Generate { file }) => key::generate(args, file, reply),
        Command::Explain(call) => explain::explain(args, call, reply),
        Command::Graph(graph) => graph::graph(args, graph, reply),
        Command::Matrix(targets) => matrix::matrix(args, targets, reply),
        Command::Job(job) => job::job(args, job),
        Command::Run(run) => interactive::run(args, run),
        Command::Shell(shell) => interactive::shell(args, shell),
        Command::Doctor(recipe) => doctor::doctor(args, recipe, reply),
        Command::Completions { shell } => manual::completions(args, *shell, reply),
        Command::Man { folder } => manual::man(folder),
        Command::Log { target, recipe } => log::log(args, target, recipe, reply),
        Command::Init { folder, host_tools } => init::init(folder, *host_tools, reply),
        Command::Schema => manual::schema(args, reply),
    }
}
