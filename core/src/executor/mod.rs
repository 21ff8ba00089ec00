//! Where steps run: on this machine, or as jobs on a cluster.
//!
//! A cluster shares only a remote with the driver. [`order`] and [`mail`] say what passes through
//! it, whatever the cluster; an executor adds how a job is submitted, watched and cancelled.

mod environment;
pub(crate) mod facts;
pub(crate) mod mail;
pub(crate) mod order;
pub(crate) mod private_trees;
pub(crate) mod slurm;

use self::facts::{Facts, ProbeRequest};
use self::private_trees::PrivateTrees;
use crate::realise::{Attempt, Context, Task};
use crate::{Failure, Host};

/// The nodes on which a step may run. They are taken to be alike, and each job checks that.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pool {
    /// The cluster's options for all such steps, which a step's resources override.
    general: Vec<String>,
    /// Those for one step, which override its resources.
    own: Vec<String>,
    pub(crate) has_gpus: bool,
}

pub(crate) trait Executor: Send + Sync {
    /// `None` stands for this machine. Without a step, it is where sources and params get their probes.
    fn pool_of(&self, step: Option<&str>, gpus: u32) -> Option<Pool>;
    /// What keys must say of a pool's nodes.
    fn survey(&self, pool: &Pool, questions: &ProbeRequest, host: &Host) -> Result<Facts, Failure>;
    fn build(&self, context: &Context, task: Task) -> Attempt;
    /// Whether a probe runs on this machine, wherever its steps do.
    fn is_local_probe(&self, name: &str) -> bool;
    /// A step has failed. Those that have not begun end as cancelled.
    fn wind_down(&self);
    /// `None` where no tree leaves this machine.
    fn private_trees(&self) -> Option<PrivateTrees<'_>> {
        None
    }
}

pub(crate) struct Local;

impl Executor for Local {
    fn pool_of(&self, _: Option<&str>, _: u32) -> Option<Pool> {
        None
    }

    fn survey(&self, _: &Pool, questions: &ProbeRequest, host: &Host) -> Result<Facts, Failure> {
        Facts::examine(questions, host)
    }

    fn build(&self, context: &Context, task: Task) -> Attempt {
        context.build(task)
    }

    fn is_local_probe(&self, _: &str) -> bool {
        true
    }

    fn wind_down(&self) {}
}
