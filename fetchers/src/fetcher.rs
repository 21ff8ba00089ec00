//! The settings, HTTP client and counters that all fetches of one run share.

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use mlb_store::cloud::{self, Variables};
use mlb_store::{Cancel, Meters, Store, Traffic};

use crate::Error;
use crate::error::Result;

const DEFAULT_STALL: Duration = Duration::from_secs(30);

pub struct Fetcher<'a> {
    pub(crate) store: &'a Store,
    pub(crate) variables: &'a Variables,
    pub(crate) project: &'a Path,
    pub(crate) cancel: &'a Cancel,
    pub meters: Meters,
    offline: bool,
    client: OnceLock<reqwest::Client>,
    pub(crate) requests: AtomicU64,
    pub(crate) bytes: AtomicU64,
}

impl<'a> Fetcher<'a> {
    pub fn new(
        store: &'a Store,
        variables: &'a Variables,
        project: &'a Path,
        offline: bool,
        cancel: &'a Cancel,
    ) -> Self {
        let (meters, client, requests, bytes) = Default::default();
        Self { store, variables, project, cancel, meters, offline, client, requests, bytes }
    }

    /// The requests and bytes of mlb's own downloads. Those of git, pip and conda are not counted.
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

    /// Waits before a retry: half a second after one failure, then twice as long each time, with jitter.
    pub(crate) fn back_off(&self, failures: u32, what: &str) -> Result<()> {
        let delay = Duration::from_millis(250 << failures).mul_f64(0.75 + fastrand::f64() / 2.0);
        tracing::debug!(what, failures, ?delay, "retry");
        Ok(self.cancel.sleep(delay)?)
    }

    pub(crate) fn client(&self) -> Result<&reqwest::Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = cloud::http_client(reqwest::redirect::Policy::none())?;
        Ok(self.client.get_or_init(|| client))
    }
}
