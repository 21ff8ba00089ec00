//! The settings, HTTP client and counters that all fetches of one run share.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mlb_store::cloud::{Http, Tls, Variables};
use mlb_store::{Cancel, Meters, Scratch, Store, Traffic};
use parking_lot::Mutex;

use crate::error::Result;
use crate::{Error, Sha256};

const DEFAULT_STALL: Duration = Duration::from_secs(30);

/// A command to run apart from the user's files, and without network.
pub struct SandboxJob<'a> {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub workdir: &'a Path,
    /// The folders that it sees beside the system's, each at its own path.
    pub writable: &'a Path,
    pub readable: &'a Path,
}

/// Runs the code of packages.
pub trait Sandbox: Sync {
    /// Gives whether the command succeeded, and the end of what it printed. An error says why it could not run.
    fn run(&self, job: &SandboxJob) -> Result<(bool, String), String>;
}

/// A clone shares the clients, the run's folder and the counters.
#[derive(Clone)]
pub struct Fetcher<'a> {
    pub(crate) store: &'a Store,
    pub(crate) variables: &'a Variables,
    /// The folder of the recipe, where relative paths start.
    pub project: &'a Path,
    pub(crate) cancel: &'a Cancel,
    pub meters: Meters,
    offline: bool,
    pub sandbox: Option<&'a dyn Sandbox>,
    /// The paths that no snapshot of a local project may take.
    pub leave_out: Vec<PathBuf>,
    clients: Arc<Mutex<HashMap<Tls, Http>>>,
    run_folder: Arc<OnceLock<Scratch>>,
    /// Where this run's solvers have said that packages are.
    pub(crate) addresses: Arc<Mutex<BTreeMap<Sha256, String>>>,
    /// Held while conda's solver uses the run's folder.
    pub(crate) solver_turn: Arc<Mutex<()>>,
    pub(crate) uv: Arc<OnceLock<PathBuf>>,
    pub(crate) requests: Arc<AtomicU64>,
    pub(crate) bytes: Arc<AtomicU64>,
}

impl<'a> Fetcher<'a> {
    pub fn new(
        store: &'a Store,
        variables: &'a Variables,
        project: &'a Path,
        offline: bool,
        cancel: &'a Cancel,
    ) -> Self {
        let (meters, sandbox, leave_out, clients, run_folder) = Default::default();
        let (addresses, solver_turn, uv, requests, bytes) = Default::default();
        Self {
            store,
            variables,
            project,
            cancel,
            meters,
            offline,
            sandbox,
            leave_out,
            clients,
            run_folder,
            addresses,
            solver_turn,
            uv,
            requests,
            bytes,
        }
    }

    /// A folder for what several fetches share. It goes when the run ends.
    pub(crate) fn run_folder(&self) -> Result<&Path> {
        if self.run_folder.get().is_none() {
            let _ = self.run_folder.set(self.store.scratch()?);
        }
        Ok(self.run_folder.wait().path())
    }

    /// The requests and bytes of mlb's own downloads. Those of git, uv and conda are not counted.
    pub fn traffic(&self) -> Traffic {
        Traffic {
            bytes_down: self.bytes.load(Ordering::Relaxed),
            requests: self.requests.load(Ordering::Relaxed),
            ..Traffic::default()
        }
    }

    /// Fails under `--offline`. Call it before anything that may use the network.
    pub(crate) fn go_online(&self, for_what: &str) -> Result<()> {
        if self.offline {
            let cause = format!("{for_what} needs the network");
            return Err(Error::new(cause, "run without --offline"));
        }
        Ok(())
    }

    /// How long a server may send nothing before the attempt counts as failed.
    pub(crate) fn stall_timeout(&self) -> Duration {
        let seconds = self.variables.get("MLB_STALL_TIMEOUT").and_then(|it| it.trim().parse().ok());
        seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).unwrap_or(DEFAULT_STALL)
    }

    pub(crate) fn client(&self, tls: &Tls) -> Result<Http> {
        let mut clients = self.clients.lock();
        if !clients.contains_key(tls) {
            clients.insert(tls.clone(), Http::new(self.variables, tls)?);
        }
        Ok(clients[tls].clone())
    }
}
