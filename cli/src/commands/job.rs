//! `mlb job`, which a cluster runs on a node.

use std::cell::OnceCell;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use mlb_core::{ClusterJob, JOB_TOKEN, JobToken};
use mlb_store::{Permission, Remote};

use super::common::settings::Settings;
use crate::args::{Args, Job, Verbosity};
use crate::error::{CliError, ErrorKind, Result};
use crate::ui::signals::Interruption;
use crate::ui::terminal;

/// Creates the node's store, and refuses one of another user. Its path is easy to guess, and
/// whoever owns a store can forge its results.
fn claim(store: &Path) -> Result {
    let _ = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(store);
    let user = rustix::process::geteuid().as_raw();
    if fs_err::symlink_metadata(store)?.uid() != user || fs_err::metadata(store)?.uid() != user {
        let store = store.display();
        return Err(CliError::failed(format!("the store {store} belongs to another user")));
    }
    Ok(())
}

pub(super) fn job(args: &Args, call: &Job) -> Result {
    let token =
        JobToken::parse(&std::env::var(JOB_TOKEN).unwrap_or_default()).map_err(CliError::usage)?;
    let (settings, interruption) = (Settings::load(args)?, Interruption::watch()?);
    terminal::set_verbosity(Verbosity::Quiet);
    let user = rustix::process::geteuid().as_raw().to_string();
    let root = PathBuf::from(token.store.replace("%u", &user).replace("%N", &call.node));
    claim(&root)?;
    let open = |(address, is_writable): &(String, bool)| {
        let permission = if *is_writable { Permission::Push } else { Permission::Nothing };
        Remote::new(address, Path::new("/"), permission, &settings.variables)
    };
    let remotes: Vec<_> = token.remotes.iter().map(open).collect::<Result<_, _>>()?;
    let mut host = settings.host();
    host.secret_files.extend(token.secret_files.iter().filter(|file| file.exists()).cloned());
    let store = OnceCell::new();
    let job = ClusterJob {
        token: &token,
        node: &call.node,
        cpus: Some(call.cpus).filter(|cpus| *cpus > 0),
        memory: Some(call.mebibytes << 20).filter(|bytes| *bytes > 0),
        open_store: &|key| {
            let opened = settings.store_of_job(&root, key).map_err(mlb_core::Failure::new)?;
            Ok(store.get_or_init(|| opened))
        },
        remotes: &remotes,
        host,
        cancel: &interruption.cancel,
    };
    let has_succeeded = job.run()?;
    if let (Some(limit), Some(store)) = (settings.max_size()?, store.get()) {
        store.trim(limit)?;
    }
    // The job has sent the reason to the mlb that submitted it, so nothing is printed here.
    let exited = ErrorKind::Exited { status: 1, by_ctrl_c: false };
    if has_succeeded { Ok(()) } else { Err(CliError::new(exited, "")) }
}
