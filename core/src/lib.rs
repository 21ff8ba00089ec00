//! From recipe to results: text -> graph -> derivations -> sandboxed builds.
//!
//! This crate touches neither the terminal nor the process's environment: the caller describes the
//! [`Host`] and renders the [`Event`]s. It serves the `mlb` binary and is not a stable interface.

mod build;
mod caches;
mod derive;
mod dockerfile;
mod doctor;
mod error;
mod executor;
mod explain;
mod export;
mod host;
mod plan;
mod realise;
mod recipe;
mod sandbox;

pub use caches::Service;
pub use doctor::{Check, Health, check_sandbox};
pub use error::{Diagnostic, Failure, RecipeFile};
pub use executor::order::{JOB_TOKEN, JobToken};
pub use executor::slurm::{JobSettings, Slurm};
pub use explain::{Change, Explanation, Files, printable};
pub use export::Export;
pub use host::Host;
pub use mlb_fetchers::{Destination, Exported, ImageConfig};
pub use plan::given::{ImportedSteps, StepExport};
pub use plan::{MatrixEntry, Plan, Request};
pub use realise::{
    Activity, Call, ClusterJob, Event, InteractiveRun, JobReport, Mode, Options, Report, Span,
    Status, StepReport, realise,
};
pub use recipe::sharing::{Config, RemoteEntry, Sharing};
pub use recipe::slurm::SlurmSettings;
pub use recipe::units::{duration as parse_duration, size as parse_size};
pub use recipe::{DockerfileCall, Recipe};
pub use sandbox::{Confinement, SANDBOX_ARGUMENT, Signal, UserStreams, sandbox_main};
