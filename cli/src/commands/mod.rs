mod inspect;
mod log;
mod realise;

use crate::args::{Args, Cache, Command};
use crate::json::Reply;
use crate::problem::Problem;

pub(crate) fn run(args: &Args, reply: &mut Reply) -> Result<(), Problem> {
    match &args.command {
        Command::Realise(realise) => realise::realise(args, realise, reply),
        Command::Lock { update, policy, recipe } => {
            realise::lock(args, update.clone(), policy, recipe, reply)
        }
        Command::Cache(Cache::Push(targets)) => realise::push(args, targets, reply),
        Command::Cache(Cache::Pull(targets)) => realise::pull(args, targets, reply),
        Command::Cache(Cache::Stats) => inspect::stats(args, reply),
        Command::Cache(Cache::Verify { repair }) => inspect::verify(args, *repair, reply),
        Command::Log { target, recipe } => log::log(args, target, recipe, reply),
    }
}
