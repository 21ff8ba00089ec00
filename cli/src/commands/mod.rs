mod doctor;
mod explain;
mod export;
mod graph;
mod init;
mod inspect;
mod job;
mod key;
mod log;
mod manual;
mod matrix;
mod realise;
mod schema;
mod serve;
mod tidy;
mod visit;

use crate::args::{Args, Cache, Command, KeyCommand};
use crate::error::CliError;
use crate::json::Reply;

pub(crate) fn run(args: &Args, reply: &mut Reply) -> Result<(), CliError> {
    match &args.command {
        Command::Realise(realise) => realise::realise(args, realise, reply),
        Command::Export(export) => export::export(args, export, reply),
        Command::Lock { update, policy, recipe } => {
            realise::lock(args, update.clone(), policy, recipe, reply)
        }
        Command::Cache(Cache::Push(targets)) => realise::push(args, targets, reply),
        Command::Cache(Cache::Pull(targets)) => realise::pull(args, targets, reply),
        Command::Cache(Cache::Serve(serve)) => serve::serve(args, serve, reply),
        Command::Cache(Cache::Stats) => inspect::stats(args, reply),
        Command::Cache(Cache::Verify { repair }) => inspect::verify(args, *repair, reply),
        Command::Cache(Cache::Gc(gc)) => tidy::gc(args, gc, reply),
        Command::Cache(Cache::Pin(pin)) => tidy::pin(args, pin, reply),
        Command::Cache(Cache::Unpin(pin)) => tidy::unpin(args, pin, reply),
        Command::Cache(Cache::Evict(targets)) => tidy::evict(args, targets, reply),
        Command::Key(KeyCommand::Generate { file }) => key::generate(args, file, reply),
        Command::Explain(targets) => explain::explain(args, targets, reply),
        Command::Graph(graph) => graph::graph(args, graph, reply),
        Command::Matrix(targets) => matrix::matrix(args, targets, reply),
        Command::Job(job) => job::job(args, job),
        Command::Run(run) => visit::run(args, run),
        Command::Shell(shell) => visit::shell(args, shell),
        Command::Doctor(recipe) => doctor::doctor(args, recipe, reply),
        Command::Completions { shell } => {
            manual::completions(args, *shell, reply);
            Ok(())
        }
        Command::Man { folder } => manual::man(folder),
        Command::Log { target, recipe } => log::log(args, target, recipe, reply),
        Command::Init { folder } => init::init(folder, reply),
        Command::Schema => schema::schema(args, reply),
    }
}
