//! Building one derivation: run its script in the sandbox, and take `$out` into the store.

mod log;
mod request;
mod secrets;

use std::io::Write;
use std::path::{Path, PathBuf};

use mlb_store::{Cancel, Capture, Checkout, Key, Store, TreeId};

use self::log::Log;
use self::secrets::{Masked, Secrets};
use crate::host::network::NetworkSettings;
use crate::host::system::System;
use crate::host::tools::Tool;
use crate::host::{Host, guard, machine};
use crate::plan::Step;
use crate::sandbox::{self, Ending};

/// Why a source or step has no result.
#[derive(Clone, Debug)]
pub struct Failure {
    pub message: String,
    /// The end of its log.
    pub tail: String,
    pub log: Option<PathBuf>,
    pub cancelled: bool,
}

impl Failure {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), tail: String::new(), log: None, cancelled: false }
    }
}

impl From<mlb_store::Error> for Failure {
    fn from(error: mlb_store::Error) -> Self {
        let cancelled = matches!(error, mlb_store::Error::Cancelled);
        Self { cancelled, ..Self::new(error.to_string()) }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        mlb_store::Error::from(error).into()
    }
}

/// The cores and bytes of memory that a step may use.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Share {
    pub(crate) cpus: u32,
    pub(crate) memory: u64,
}

pub(crate) struct Job<'a> {
    pub(crate) name: &'a str,
    pub(crate) step: &'a Step,
    pub(crate) key: Key,
    pub(crate) base: Option<Checkout>,
    /// Each visible input with its place.
    pub(crate) inputs: Vec<(String, Checkout)>,
    pub(crate) tools: &'a [&'a Tool],
    /// Trees that probably share files with the output.
    pub(crate) similar: Vec<TreeId>,
    pub(crate) share: Share,
    pub(crate) project: &'a Path,
    pub(crate) system: &'a System,
    pub(crate) host: &'a Host,
    pub(crate) store: &'a Store,
    pub(crate) cancel: &'a Cancel,
    pub(crate) warn: &'a dyn Fn(String),
}

impl Job<'_> {
    pub(crate) fn build(&self) -> Result<Checkout, Failure> {
        let spec = &self.step.spec;
        let mut secrets = Secrets::gather(&spec.secrets, self.host, self.project)?;
        let network =
            if spec.network { NetworkSettings::of(self.host) } else { NetworkSettings::default() };
        secrets.add_passwords(&network.passwords);
        let private = || {
            secrets.to_mask().chain(network.proxies.iter().map(|text| text.clone().into_bytes()))
        };

        let file = self.store.create_log(self.key)?;
        let log_path = file.path().to_owned();
        let mut log = Masked::new(Log::new(file), private());
        let built = self.attempts(&secrets, &network, &mut log);
        if let (Some(flag), false) = (log.finish()?.native_flag, self.step.is_keyed_by_cpu) {
            (self.warn)(machine::native_warning(self.name, flag));
        }
        if built.is_ok() {
            self.store.keep_log(self.key, &log_path)?;
        }
        built.or_else(|failure| {
            let tail = log::tail(&log_path)?;
            let mut message = Masked::new(Vec::new(), private());
            write!(message, "{}", failure.message)?;
            if let Some(program) = guard::not_found_in(&tail) {
                write!(message, "; a step sees the host's {program} only if it declares it: tools = [\"{program}\"]")?;
            }
            Err(Failure { message: String::from_utf8_lossy(&message.finish()?).into_owned(), tail,
                log: Some(log_path), ..failure })
        })
    }

    fn attempts(
        &self,
        secrets: &Secrets,
        network: &NetworkSettings,
        log: &mut dyn Write,
    ) -> Result<Checkout, Failure> {
        let spec = &self.step.spec;
        let mut retries = 0;
        loop {
            let scratch = self.store.scratch()?;
            let request = self.request(scratch.path(), secrets, network)?;
            let message = match sandbox::run(
                &self.host.executable,
                &request,
                spec.timeout,
                self.cancel,
                log,
            )? {
                Ending::Exited(0) => {
                    return self.capture(&scratch.path().join(request::OUTPUT), secrets);
                }
                Ending::Exited(137) => {
                    "its script was killed (exit status 137), perhaps for lack of memory".into()
                }
                Ending::Exited(status) => format!("its script ended with exit status {status}"),
                Ending::TimedOut(after) => {
                    format!("it timed out after {after:?}; raise its `timeout`")
                }
                Ending::Cancelled => return Err(mlb_store::Error::Cancelled.into()),
            };
            if retries == spec.retries {
                return Err(Failure::new(message));
            }
            retries += 1;
            writeln!(log, "mlb: {message}; retry {retries} of {}", spec.retries)?;
            (self.warn)(format!("`{}`: {message}; retry {retries} of {}", self.name, spec.retries));
        }
    }

    fn capture(&self, folder: &Path, secrets: &Secrets) -> Result<Checkout, Failure> {
        let globs = &self.step.spec.exclude;
        let exclude = |path: &Path, is_folder| globs.matches(path, is_folder);
        let veto = |path: &Path| {
            let found = secrets.found_in(&folder.join(path), path)?;
            Ok(found.map(|name| format!("it holds the secret {name}; remove or `exclude` it")))
        };
        Ok(self.store.capture(&Capture {
            folder,
            base: self.base.as_ref().map(|base| &base.tree),
            exclude: (!globs.is_empty()).then_some(&exclude),
            veto: (!secrets.is_empty()).then_some(&veto),
            similar: &self.similar,
        })?)
    }
}
