//! `mlb job`, which a cluster runs on a node.

use std::cell::OnceCell;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use mlb_core::{ClusterJob, TICKET, Ticket};
use mlb_store::{Permission, Remote};

use crate::args::{Args, Job};
use crate::problem::Problem;
use crate::settings::Settings;
use crate::signals::Interruption;

/// Its name is easy to guess, and whoever owns a store decides what its results are.
fn claim(store: &Path) -> Result<(), Problem> {
    let _ = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(store);
    let user = rustix::process::geteuid().as_raw();
    if [fs_err::symlink_metadata(store)?, fs_err::metadata(store)?]
        .iter()
        .any(|found| found.uid() != user)
    {
        return Err(Problem::failed(format!(
            "the store {} belongs to another user",
            store.display()
        )));
    }
    Ok(())
}

pub(super) fn job(args: &Args, call: &Job) -> Result<(), Problem> {
    let ticket =
        Ticket::parse(&std::env::var(TICKET).unwrap_or_default()).map_err(Problem::in_call)?;
    let (settings, interruption) = (Settings::load(args)?, Interruption::watch()?);
    crate::terminal::set_verbosity(crate::terminal::Verbosity::Quiet);
    let user = rustix::process::geteuid().as_raw().to_string();
    let root = PathBuf::from(ticket.store.replace("%u", &user).replace("%N", &call.node));
    claim(&root)?;
    let open = |(address, is_writable): &(String, bool)| {
        let permission = if *is_writable { Permission::Push } else { Permission::Nothing };
        Remote::new(address, Path::new("/"), permission, &settings.variables)
    };
    let remotes: Vec<_> = ticket.remotes.iter().map(open).collect::<Result<_, _>>()?;
    let mut host = settings.host();
    host.secret_files.extend(ticket.secret_files.iter().filter(|file| file.exists()).cloned());
    let store = OnceCell::new();
    let job = ClusterJob {
        ticket: &ticket,
        node: &call.node,
        cpus: Some(call.cpus).filter(|cpus| *cpus > 0),
        memory: Some(call.mebibytes << 20).filter(|bytes| *bytes > 0),
        open_store: &|key| {
            let opened = settings.store_of_job(&root, key).map_err(|problem| problem.message)?;
            Ok(store.get_or_init(|| opened))
        },
        remotes: &remotes,
        host,
        cancel: &interruption.cancel,
    };
    let has_succeeded = job.run().map_err(|failure| Problem::failed(failure.message))?;
    if let (Some(limit), Some(store)) = (settings.max_size()?, store.get()) {
        store.trim(limit)?;
    }
    // The driver has been told why.
    if has_succeeded { Ok(()) } else { Err(Problem::of_command(1, None)) }
}
