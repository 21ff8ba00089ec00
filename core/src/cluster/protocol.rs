//! What a driver asks of a job, and what the job answers. Both run the same version of mlb.

use std::collections::BTreeMap;
use std::path::PathBuf;

use mlb_store::{BuildResult, CacheUse, Derivation, FileId, TreeId};
use serde::{Deserialize, Serialize};

use crate::error::Failure;
use crate::plan::machines::{MachineFacts, ProbeRequest};
use crate::runner::BuildSpec;
use crate::sandbox::Confinement;

/// The variable that holds a job's [`JobToken`]. It is a secret.
pub const JOB_TOKEN: &str = "MLB_JOB";
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// How often a job is submitted again after it was lost through no fault of its step.
const RETRIES: u32 = 3;

/// All that a job needs to find and decrypt its [`JobSpec`].
#[derive(Clone, Serialize, Deserialize)]
pub struct JobToken {
    pub(super) version: String,
    /// Each address, and whether to push to it. The first that is pushed to carries the messages.
    pub remotes: Vec<(String, bool)>,
    /// The node's store, with `%u` for the user's id and `%N` for the node's name.
    pub store: String,
    /// See [`crate::Host::secret_files`].
    pub secret_files: Vec<PathBuf>,
    pub(crate) run: FileId,
    pub(crate) job: FileId,
    pub(crate) key: [u8; 32],
}

impl JobToken {
    pub fn parse(text: &str) -> Result<Self, Failure> {
        // serde's errors are dropped, as they could quote the key.
        let json: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        let Some(version) = json["version"].as_str().map(String::from) else {
            return Err(Failure::new("only `mlb realise --executor` starts a job"));
        };
        serde_json::from_value(json).ok().filter(|_| version == VERSION).ok_or_else(|| {
            Failure::new(format!("the node has mlb {VERSION}, and the driver another build of {version}; install one on both"))
        })
    }
}

/// What a job is to do, with the secrets that it needs and the cluster must not see.
#[derive(Serialize, Deserialize)]
pub(crate) struct JobSpec {
    pub(crate) kind: JobKind,
    /// The driver's variables that the job's step and probes read.
    pub(crate) variables: BTreeMap<String, String>,
    /// Only a job that builds gets the key.
    pub(crate) signing_key: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum JobKind {
    Survey(ProbeRequest),
    Build(Box<BuildJob>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct BuildJob {
    pub(crate) spec: BuildSpec,
    /// The inputs that are not published on the remote.
    pub(crate) encrypted: Vec<EncryptedTree>,
    pub(crate) request: ProbeRequest,
    /// What the node must answer to the `request`. Otherwise the key does not describe it.
    pub(crate) expected: Derivation,
    pub(crate) confinement: Option<Confinement>,
    /// A result that has reached the remote meanwhile will do.
    pub(crate) may_reuse: bool,
}

/// Says where the encrypted parts of a tree are on the remote.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct EncryptedTree {
    pub(crate) id: TreeId,
    /// The receiver needs this tree too, as the parts leave out its files.
    pub(crate) base: Option<TreeId>,
    /// The parts' name is random, so that it says nothing of the content.
    pub(super) name: FileId,
    pub(super) listing_parts: u64,
}

/// A message from a job to the driver. Those of one job are numbered from 1.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StatusUpdate {
    /// The first update names the node.
    pub(crate) node: Option<String>,
    /// What the step has printed since the last update, in base64.
    pub(crate) printed: String,
    pub(crate) warnings: Vec<String>,
    /// The last update says how the job has ended.
    pub(crate) verdict: Option<Verdict>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Verdict {
    Surveyed(Box<MachineFacts>),
    Delivered(Box<Delivery>),
    Failed(Failure),
    /// The job ended through no fault of its step, so it is submitted again.
    Lost(String),
}

impl Verdict {
    pub(crate) fn is_success(&self) -> bool {
        matches!(self, Self::Surveyed(_) | Self::Delivered(_))
    }
}

/// A step's result, whose files are on the remote.
#[derive(Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub(crate) result: BuildResult,
    /// This job built it. Otherwise another machine had been first.
    pub(crate) is_own: bool,
    /// The output of an uncached step.
    pub(crate) encrypted: Option<EncryptedTree>,
    /// The errors of pushes that the run can do without, such as those to further remotes.
    pub(crate) push_errors: Vec<Failure>,
    pub(crate) caches: Vec<(String, CacheUse)>,
    pub(crate) requests: u64,
}

/// How a job is getting on.
pub(crate) enum Progress<'a> {
    Queued { job: &'a str, reason: &'a str },
    Update { job: &'a str, update: &'a StatusUpdate },
    Warning(String),
}

/// Repeats `attempt` while its job is lost, and gives only a successful verdict. `on_retry` is told why.
pub(crate) fn with_retries(
    mut attempt: impl FnMut() -> Result<Verdict, Failure>,
    on_retry: impl Fn(String),
) -> Result<Verdict, Failure> {
    let mut retries = 0;
    loop {
        match attempt()? {
            Verdict::Lost(why) if retries == RETRIES => {
                return Err(Failure::new(format!(
                    "{why}, after {RETRIES} retries; see to that, and run it again"
                )));
            }
            Verdict::Lost(why) => {
                retries += 1;
                tracing::debug!(retries, why, "submitting the job again");
                on_retry(format!("{why}; retry {retries} of {RETRIES}"));
            }
            Verdict::Failed(failure) => return Err(failure),
            verdict => return Ok(verdict),
        }
    }
}
