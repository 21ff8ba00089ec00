//! `mlb cache`.

mod maintain;
mod pin;
mod serve;
mod transfer;

use crate::args::{Args, Cache};
use crate::error::Result;
use crate::ui::json::Reply;

pub(super) fn run(args: &Args, command: &Cache, reply: &mut Reply) -> Result {
    match command {
        Cache::Push(targets) => transfer::push(args, targets, reply),
        Cache::Pull(targets) => transfer::pull(args, targets, reply),
        Cache::Serve(serve) => serve::serve(args, serve, reply),
        Cache::Stats => maintain::stats(args, reply),
        Cache::Verify { repair } => maintain::verify(args, *repair, reply),
        Cache::Gc(gc) => maintain::gc(args, gc, reply),
        Cache::Pin(pin) => pin::pin(args, pin, reply),
        Cache::Unpin(pin) => pin::unpin(args, pin, reply),
        Cache::Evict(targets) => pin::evict(args, targets, reply),
    }
}
