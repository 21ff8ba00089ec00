//! `mlb cache serve`: a cache server on loopback, for ccache and Bazel outside mlb.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use mlb_core::{Service, Sharing};
use mlb_store::Remote;

use crate::args::{Args, Serve};
use crate::commands::common::settings::{Settings, Writes};
use crate::error::{CliError, Result};
use crate::ui::json::{self, Reply};
use crate::ui::signals::Interruption;
use crate::ui::{progress, terminal};

pub(super) fn serve(args: &Args, call: &Serve, reply: &mut Reply) -> Result {
    let (settings, sharing) = (Settings::load(args)?, &Sharing::default());
    let writes = Writes::of_push_flag(call.push);
    let remotes = &settings.remotes(sharing, Path::new("."), writes)?;
    writes.check(remotes)?;
    let store = &settings.store(sharing)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, call.port)).map_err(|error| {
        let message = format!("cannot listen on port {}", call.port);
        CliError::failed(message).hint("choose another with --port").because(&error)
    })?;
    let url = format!("http://{}", listener.local_addr()?);
    let interruption = Interruption::watch()?;
    terminal::say(format_args!(
        "serving until Ctrl-C or SIGTERM; use it with\n  export CCACHE_REMOTE_STORAGE='{url}/ccache|layout=flat'\n  bazel build --remote_cache={url}/bazel"
    ));
    if !args.json {
        terminal::print(&url);
    }
    let warn = &terminal::warn;
    let service = Service { store, remotes, scope: &call.scope, max_size: call.max_size, warn };
    let used = service.serve(listener, &interruption.cancel)?;
    progress::caches(&used);
    reply.set("caches", json::caches(&used));
    reply.set_traffic(remotes.iter().map(Remote::traffic).sum());
    Ok(())
}
