//! What a run tells its caller, as it goes and at the end.

mod reporter;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use mlb_fetchers::ImageConfig;
use mlb_store::{CacheUse, Checkout, Key, Output, OutputId, StepLabel, Traffic};

pub(crate) use self::reporter::Reporter;
use crate::error::Failure;
use crate::explain::{Explanation, Files};
use crate::plan::MatrixEntry;
use crate::plan::imports::StepExport;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Built,
    /// A hit in the store.
    Local,
    /// A hit on a remote.
    Remote,
    Failed,
    /// Not attempted or not finished, because of a failure or an interruption; or a pinned source
    /// that is not here and was not needed.
    Skipped,
    /// It would have to be built.
    Missing,
}

/// A piece of work on a source or step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Taking a `path` source into the store.
    Snapshot,
    /// Asking the remotes for a key.
    LookUp,
    /// Checking an output's files in the store, or downloading them from a remote.
    Fetch,
    /// Resolving or downloading a source from its own server.
    Acquire,
    /// Waiting for another runner that has claimed the step.
    Wait,
    Build,
    Push,
}

/// When an activity took place, counted from the start of the run.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub activity: Activity,
    pub start: Duration,
    pub end: Duration,
}

/// The last of a step's jobs on a cluster.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct JobReport {
    pub id: String,
    pub node: String,
    pub attempts: u32,
    /// The time that it took on the node to run the script and store the output.
    pub build_seconds: f64,
    /// The job's requests to the remotes, apart from its messages to the driver.
    pub requests: u64,
}

/// What a step asked of each compile cache, by the cache's name.
pub(crate) type CacheUses = Vec<(&'static str, CacheUse)>;

/// How many of an environment's packages came from where.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct PackageCounts {
    pub local: usize,
    pub remote: usize,
    /// Those that this run unpacked, compiled or built.
    pub built: usize,
}

/// What there is to tell of a step's build, whether or not it succeeded.
#[derive(Clone, Default)]
pub(crate) struct BuildNotes {
    pub(crate) reason: Option<String>,
    pub(crate) caches: CacheUses,
    pub(crate) packages: Option<PackageCounts>,
    pub(crate) job: Option<JobReport>,
}

#[derive(Clone, Debug)]
pub struct StepReport {
    pub name: String,
    /// The recipe's source or step that this is, or is a part of.
    pub definition: String,
    /// The params that a matrix varies for it, as `NAME=VALUE`.
    pub variant: Vec<String>,
    /// What messages call it: its name with its variant.
    pub title: String,
    pub params: BTreeMap<String, String>,
    pub label: StepLabel,
    pub is_source: bool,
    /// It is a source that is downloaded, and not a `path`.
    pub is_pinned: bool,
    pub uses_network: bool,
    /// The command had no need of it.
    pub is_passed_over: bool,
    /// Positions in the report's `steps`.
    pub dependencies: Vec<usize>,
    pub status: Status,
    pub key: Option<Key>,
    pub output: Option<OutputId>,
    pub(crate) whole_output: Option<Output>,
    /// The path at which steps see its output.
    pub place: String,
    pub config: Option<ImageConfig>,
    /// What `--from` needs to know of the step.
    pub handover: Option<StepExport>,
    pub time: Duration,
    pub spans: Vec<Span>,
    /// For a hit: when it was built, in seconds since 1970.
    pub built_at: Option<i64>,
    /// For a hit: how long it took to build, and the size of its output.
    pub saved: Option<(Duration, u64)>,
    /// What it asked of each compile cache, if it ran.
    pub caches: CacheUses,
    /// Its packages, if it has `install` and ran.
    pub packages: Option<PackageCounts>,
    /// Where its tree is in the store, if it is there.
    pub path: Option<PathBuf>,
    /// Its tree in the store, if this run has checked the files, as it does for targets.
    pub checkout: Option<Checkout>,
    pub log: Option<PathBuf>,
    /// Why it was or would be built, where that is known.
    pub reason: Option<String>,
    pub explanation: Option<Explanation>,
    /// After a rebuild: whether the output is another than before, and in which files.
    pub differs: Option<bool>,
    pub differing_files: Files,
    pub failure: Option<Failure>,
    pub job: Option<JobReport>,
}

/// A result that was to be pushed to a remote, and is not there.
#[derive(Clone, Debug)]
pub struct Unpushed {
    pub title: String,
    pub key: Key,
    pub remote: String,
    pub why: String,
}

#[derive(Debug)]
pub struct Report {
    /// Each comes after what it depends on.
    pub steps: Vec<StepReport>,
    /// Positions in `steps`.
    pub targets: Vec<usize>,
    pub entries: Vec<MatrixEntry>,
    /// Why something could not be read from a remote.
    pub pull_errors: Vec<Failure>,
    /// Why something could not be pushed.
    pub push_errors: Vec<Failure>,
    /// How the plan's export has ended, if the run came as far as that.
    pub exported: Option<Result<mlb_fetchers::Exported, Failure>>,
    pub unpushed: Vec<Unpushed>,
    /// Why `mlb lock` could not write the lock.
    pub lock_error: Option<Failure>,
    /// The names whose pins or salts --locked has found missing or out of date.
    pub stale_pins: BTreeSet<String>,
    /// What was downloaded from sources' servers.
    pub upstream: Traffic,
}

#[derive(Debug)]
pub enum Event<'a> {
    Started {
        title: &'a str,
        reason: Option<&'a str>,
    },
    /// A step's job has begun on a cluster's node.
    Placed {
        title: &'a str,
        job: &'a str,
        node: &'a str,
    },
    /// What a step has just printed, without its secrets.
    Printed {
        title: &'a str,
        bytes: &'a [u8],
    },
    /// A thread has ended its work on a step or source, whatever comes of that.
    Idle {
        title: &'a str,
    },
    /// A source is being fetched from upstream.
    Fetching {
        title: &'a str,
    },
    Waiting {
        title: &'a str,
        reason: &'a str,
    },
    /// A step's status is known, or has changed because its content had to be fetched or rebuilt.
    Settled(&'a StepReport),
    Downloaded {
        title: &'a str,
        remote: &'a str,
    },
    Pushed {
        title: &'a str,
        remote: &'a str,
    },
    /// The same warning is given only once.
    Warning(&'a str),
}
