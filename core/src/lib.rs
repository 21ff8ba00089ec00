//! From recipe to results: text -> graph -> derivations -> sandboxed builds.
//!
//! This crate touches neither the terminal nor the process's environment: the caller describes the
//! [`Host`] and renders the [`Event`]s. It serves the `mlb` binary and is not a stable interface.
//! docs/architecture.md gives the order of the modules, each of which uses only those before it.

mod caches;
mod cluster;
mod commands;
mod dockerfile;
mod error;
mod explain;
pub mod fuzz;
mod host;
mod install;
mod key;
mod options;
mod plan;
mod recipe;
mod report;
mod runner;
mod sandbox;
mod scheduler;
mod sources;
mod tiers;

pub use cluster::node::ClusterJob;
pub use cluster::protocol::{JOB_TOKEN, JobToken};
pub use cluster::slurm::{JobSettings, Slurm};
pub use commands::develop::Develop;
pub use commands::doctor::{Check, Health, check_sandbox};
pub use commands::interactive::{Call, InteractiveRun};
pub use commands::realise::realise;
pub use commands::serve::Service;
pub use dockerfile::arguments::is_own_platform;
pub use dockerfile::download::is_url;
pub use error::{Diagnostic, Failure, FoundTriggers, TextFile};
pub use explain::{Change, Explanation, Files, HostChange, HostChanges, HostDependency, printable};
pub use host::Host;
pub use mlb_fetchers::{Codec, Destination, Developed, Exported, ImageConfig, LayerSettings};
pub use options::{Mode, Options};
pub use plan::imports::{ImportedSteps, StepExport};
pub use plan::{MatrixEntry, Plan, Request};
pub use recipe::sharing::{Config, RemoteEntry, Sharing};
pub use recipe::slurm::SlurmSettings;
pub use recipe::units::{duration as parse_duration, size as parse_size};
pub use recipe::{DockerfileCall, Recipe};
pub use report::{
    Activity, Event, JobReport, PackageCounts, Report, Span, Status, StepReport, Unpushed,
};
pub use sandbox::{Confinement, SANDBOX_ARGUMENT, Signal, UserStreams, sandbox_main};
