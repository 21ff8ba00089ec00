//! Realising a plan: for each node, look in the store, then in each remote, else build it.

mod confinement;
mod context;
mod converge;
mod dispatch;
mod job;
mod omissions;
mod outbox;
mod pins;
mod reasons;
mod report;
mod scheduler;
mod slots;
mod snapshots;
mod sources;
mod state;
mod steps;
mod summary;
mod tiers;
mod visit;

use std::num::NonZero;

use mlb_store::{Cancel, Meters, Remote, Store};

pub(crate) use self::context::{Attempt, Context};
pub use self::job::ClusterJob;
pub use self::report::{Activity, Event, JobReport, Report, Span, Status, StepReport};
use self::scheduler::Scheduler;
pub(crate) use self::steps::Task;
pub use self::visit::{Call, InteractiveRun};
use crate::{Confinement, Host, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Build,
    /// Run no step.
    NoBuild,
    /// Like `NoBuild`, but nothing is fetched, pushed or recorded.
    DryRun,
    /// Like `NoBuild`, but for the content of all that the targets depend on.
    Pull,
    /// Like `NoBuild`, but only to push.
    Push,
    /// Like `DryRun`, but only to find keys: no content is looked for.
    Inspect,
    /// Pin the targets, which are sources.
    Lock,
}

impl Mode {
    fn leaves_traces(self) -> bool {
        !matches!(self, Self::DryRun | Self::Inspect)
    }

    /// Whether an uncached step stands for its last output, and does not count as missing.
    fn follows_last_effects(self) -> bool {
        matches!(self, Self::Push | Self::Inspect)
    }

    /// Whether a pinned source may be fetched from upstream.
    fn may_fetch(self) -> bool {
        matches!(self, Self::Build | Self::NoBuild | Self::Lock)
    }
}

#[derive(Debug)]
pub struct Options {
    pub mode: Mode,
    /// How many steps run at once; by default, one for each core, and 100 on a cluster.
    pub jobs: Option<NonZero<u32>>,
    pub keep_going: bool,
    /// Whether the targets' content is brought into the store.
    pub download: bool,
    /// Run the targets even if they have results.
    pub rebuild: bool,
    /// Use the network neither for sources nor for steps.
    pub offline: bool,
    /// Find keys as a machine with an empty store would.
    pub ignore_store: bool,
    /// By default, namespaces wherever they are allowed.
    pub confinement: Option<Confinement>,
    /// Give each step an explanation.
    pub explain: bool,
    /// Keep what a step that fails has written.
    pub keep_failed_build: bool,
    /// Gets each transfer.
    pub meters: Meters,
}

impl Options {
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            jobs: None,
            keep_going: true,
            download: true,
            rebuild: false,
            offline: false,
            ignore_store: false,
            confinement: None,
            explain: false,
            keep_failed_build: false,
            meters: Meters::default(),
        }
    }
}

/// Results go to each of the `remotes` that is writable. After `cancel`, running steps are stopped,
/// and those that had finished are still recorded and pushed.
pub fn realise(
    plan: &Plan,
    store: &Store,
    remotes: &[Remote],
    host: &Host,
    options: &Options,
    cancel: &Cancel,
    on_event: &(dyn Fn(Event) + Sync),
) -> Report {
    let context = Context::new(plan, store, remotes, host, options, cancel, on_event);
    plan.warnings.iter().for_each(|warning| context.warn(warning.clone()));
    context.write_salts();
    std::thread::scope(|threads| Scheduler::new(&context, threads).run())
}
