//! Running steps as jobs on a cluster.
//!
//! The driver is the mlb that the user started. It plans and schedules, and each job is an mlb on a
//! node that builds one step. They share nothing but a remote: [`protocol`] says what passes through
//! it, whatever the cluster, and [`slurm`] adds how a job is submitted, watched and cancelled.

mod channel;
pub(crate) mod dispatch;
mod environment;
pub(crate) mod node;
mod outbox;
mod private_trees;
pub(crate) mod protocol;
pub(crate) mod slurm;
mod survey;
