//! The subcommands and flags of `mlb cache`.

use std::time::Duration;

use clap::Subcommand;

use super::Targets;
use super::values::{duration, size};

#[derive(Debug, Subcommand)]
pub(crate) enum Cache {
    /// Upload the targets and all that they depend on, as far as the store has it
    Push(Targets),
    /// Download the targets and all that they depend on, as far as a remote has it
    Pull(Targets),
    /// Serve the caches of ccache and Bazel on loopback, to builds outside mlb
    Serve(Serve),
    /// Count what the store holds, or with --remote what that holds
    Stats,
    /// Check every byte in the store, or with --remote on that
    Verify {
        /// Mend or remove what is damaged
        #[arg(long)]
        repair: bool,
    },
    /// Remove the least recently used results from the store, or with --remote from that
    Gc(Gc),
    /// Keep the targets and all that they depend on from gc, in the store or with --remote on that
    Pin(Pin),
    /// Undo `pin`
    Unpin(Pin),
    /// Remove the targets' results from the store, or with --remote from that
    Evict(Targets),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Serve {
    /// The port on 127.0.0.1 [default: a free one]
    #[arg(long, value_name = "N", default_value = "0", hide_default_value = true)]
    pub(crate) port: u16,

    /// Builds share entries under one name, so give each toolchain its own
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub(crate) scope: String,

    /// Keep each of the two caches under this size [default: 20G in the store, and no limit on a remote]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) max_size: Option<u64>,

    /// Upload new entries
    #[arg(long)]
    pub(crate) push: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Gc {
    /// Keep no more than this, such as 50G [default, for the store: $MLB_MAX_SIZE]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) max_size: Option<u64>,

    /// Remove what has not been used for this long, such as 30d
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) max_age: Option<Duration>,

    /// On a remote, how long an object stays condemned before it is deleted
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "24h")]
    pub(crate) grace: Duration,

    /// Treat pinned sources like other results, though upstream may no longer have them
    #[arg(long)]
    pub(crate) sources: bool,

    /// Say what would be removed, and remove nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Pin {
    #[command(flatten)]
    pub(crate) targets: Targets,

    /// The pin's name, such as a release's [default: each target's own, which the next pin replaces]
    #[arg(long)]
    pub(crate) name: Option<String>,
}
