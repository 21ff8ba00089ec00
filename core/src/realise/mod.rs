//! Realising a plan: for each node, look in the store, then in each remote, else build it.

mod report;
mod scheduler;
mod slots;
mod state;
mod tasks;

use std::num::NonZero;

use mlb_store::{Cancel, Remote, Store};

pub use self::report::{Event, Report, Status, StepReport};
use self::scheduler::Scheduler;
use self::tasks::Context;
use crate::{Host, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Build,
    /// Take results from the store and the remotes only.
    NoBuild,
    /// Like `NoBuild`, but nothing is downloaded, pushed or recorded.
    DryRun,
    /// Like `NoBuild`, but for the content of all that the targets depend on.
    Pull,
    /// Like `NoBuild`, but only to push.
    Push,
}

#[derive(Debug)]
pub struct Options {
    pub mode: Mode,
    /// How many steps run at once; by default, one for each core.
    pub jobs: Option<NonZero<u32>>,
    pub keep_going: bool,
    /// Whether the targets' content is brought into the store.
    pub download: bool,
    /// Run the targets even if they have results.
    pub rebuild: bool,
}

impl Options {
    pub fn new(mode: Mode) -> Self {
        Self { mode, jobs: None, keep_going: true, download: true, rebuild: false }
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
    std::thread::scope(|threads| Scheduler::new(&context, threads).run())
}
