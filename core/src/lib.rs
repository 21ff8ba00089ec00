//! From recipe to results: text -> graph -> derivations -> sandboxed builds.
//!
//! This crate touches neither the terminal nor the process's environment: the caller describes the
//! [`Host`] and renders the [`Event`]s. It serves the `mlb` binary and is not a stable interface.

mod build;
mod caches;
mod derive;
mod dockerfile;
mod export;
mod host;
mod mistake;
mod plan;
mod realise;
mod recipe;
mod sandbox;

pub use build::Failure;
pub use caches::Service;
pub use export::Export;
pub use host::Host;
pub use mistake::Mistake;
pub use mlb_fetchers::{Destination, Exported, ImageConfig};
pub use plan::given::{Given, Handover};
pub use plan::{Plan, Request};
pub use realise::{Event, Mode, Options, Report, Status, StepReport, realise};
pub use recipe::sharing::{Config, RemoteEntry, Sharing};
pub use recipe::units::{duration as parse_duration, size as parse_size};
pub use recipe::{DockerfileCall, Recipe, RecipeFile};
pub use sandbox::{Confinement, SANDBOX_ARGUMENT, sandbox_main};
