//! `mlb job`, which a cluster runs on a node.

use std::cell::OnceCell;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use mlb_core::{ClusterJob, JOB_TOKEN, JobToken};
use mlb_store::{Permission, Remote};

use crate::args::{Args, Job};
use crate::error::CliError;
use crate::settings::Settings;
use crate::signals::Interruption;

/// Its name is easy to guess, and whoever owns a store decides what its results are.
fn claim(store: &Path) -> Result<(), CliError> {
    let _ = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(store);
    let user = rustix::process::geteuid().as_raw();
    if [fs_err::symlink_metadata(store)?, fs_err::metadata(store)?]
        .iter()
        .any(|found| found.uid() != user)
    {
        return Err(CliError::failed(format!(
            "the store {} belongs to another user",
            store.display()
        )));
    }
    Ok(())
}

pub(super) fn job(args: &Args, call: &Job) -> Result<(), CliError> {
    let token = JobToken::parse(&std::env::var(JOB_TOKEN).unwrap_or_default())
        .map_err(CliError::in_call)?;
    let (settings, interruption) = (Settings::load(args)?, Interruption::watch()?);
    crate::terminal::set_verbosity(crate::terminal::Verbosity::Quiet);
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
            let opened = settings.store_of_job(&root, key).map_err(|error| error.message)?;
            Ok(store.get_or_init(|| opened))
        },
        remotes: &remotes,
        host,
        cancel: &interruption.cancel,
    };
    let has_succeeded = job.run().map_err(|failure| CliError::failed(failure.message))?;
    if let (Some(limit), Some(store)) = (settings.max_size()?, store.get()) {
        store.trim(limit)?;
    }
    // The driver has been told why.
    if has_succeeded { Ok(()) } else { Err(CliError::of_command(1, None)) }
}
