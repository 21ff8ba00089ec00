//! What a driver asks of a job, and what the job answers. Both run the same version of mlb.

use std::collections::BTreeMap;
use std::path::PathBuf;

use mlb_store::{BuildResult, CacheUse, Derivation, FileId, Provenance, StepLabel, TreeId};
use serde::{Deserialize, Serialize};

use super::facts::{Facts, ProbeRequest};
use super::private_trees::EncryptedTree;
use crate::build::ResolvedInputs;
use crate::dockerfile::action::Action;
use crate::plan::Step;
use crate::recipe::cache::AllSettings;
use crate::{Confinement, Failure};

/// The variable that holds a job's ticket. It is a secret.
pub const JOB_TOKEN: &str = "MLB_JOB";
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// How often a job is submitted again after it was lost through no fault of its step.
const RETRIES: u32 = 3;

/// All that a job needs to find its order.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobToken {
    pub(super) version: String,
    /// Each address, and whether to push to it. The first that is pushed to carries the letters.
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
    pub fn parse(text: &str) -> Result<Self, String> {
        // No message quotes it.
        let json: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        let Some(version) = json["version"].as_str().map(String::from) else {
            return Err("only `mlb realise --executor` starts a job".into());
        };
        serde_json::from_value(json).ok().filter(|_| version == VERSION).ok_or_else(|| {
            format!("the node has mlb {VERSION}, and the driver another build of {version}; install one on both")
        })
    }
}

/// An order, with what the job must have for it and the cluster must not see.
#[derive(Serialize, Deserialize)]
pub(crate) struct JobSpec {
    pub(crate) order: JobKind,
    /// Those of the driver's that its step and probes read.
    pub(crate) variables: BTreeMap<String, String>,
    /// Only a job that builds gets it.
    pub(crate) signing_key: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum JobKind {
    Survey(ProbeRequest),
    Build(Box<BuildSpec>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BuildSpec {
    pub(crate) name: String,
    pub(crate) label: StepLabel,
    pub(crate) step: Step,
    pub(crate) derivation: Derivation,
    pub(crate) action: Option<Action>,
    pub(crate) materials: ResolvedInputs<TreeId>,
    /// Those of the materials that are not published.
    pub(crate) encrypted: Vec<EncryptedTree>,
    pub(crate) provenance: Provenance,
    /// In the order of the step's `PATH`.
    pub(crate) tools: Vec<String>,
    /// The node must give these answers, or the key would not describe it.
    pub(crate) questions: ProbeRequest,
    pub(crate) asks_cpu: bool,
    pub(crate) answers: Derivation,
    pub(crate) caches: AllSettings,
    pub(crate) confinement: Option<Confinement>,
    pub(crate) may_reuse: bool,
}

/// One of a job's letters, which are numbered from 1.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StatusUpdate {
    /// Only in the first.
    pub(crate) node: Option<String>,
    /// In base64.
    pub(crate) printed: String,
    pub(crate) warnings: Vec<String>,
    /// Only in the last.
    pub(crate) verdict: Option<Verdict>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Verdict {
    Surveyed(Box<Facts>),
    Delivered(Box<Delivery>),
    Failed(Failure),
    /// It is worth another job.
    Lost(String),
}

impl Verdict {
    pub(crate) fn is_success(&self) -> bool {
        matches!(self, Self::Surveyed(_) | Self::Delivered(_))
    }
}

/// The result's tree is on the remote.
#[derive(Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub(crate) result: BuildResult,
    /// The node built it. Otherwise another machine had been first.
    pub(crate) is_own: bool,
    /// The output of an uncached step.
    pub(crate) encrypted: Option<EncryptedTree>,
    /// Of pushes that the run can do without, such as those to further remotes.
    pub(crate) push_errors: Vec<String>,
    pub(crate) caches: Vec<(String, CacheUse)>,
    pub(crate) requests: u64,
}

/// How a job is getting on.
pub(crate) enum Progress<'a> {
    Queued { job: &'a str, reason: &'a str },
    Update { job: &'a str, news: &'a StatusUpdate },
    Warning(String),
}

/// Gives no `Lost`. `on_retry` is told why there is another attempt.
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
                on_retry(format!("{why}; retry {retries} of {RETRIES}"));
            }
            Verdict::Failed(failure) => return Err(failure),
            verdict => return Ok(verdict),
        }
    }
}
