//! Content-addressed trees and results: their formats, the local store, and remotes.
//!
//! This crate knows nothing of recipes or processes. It serves the `mlb` binary and is not a
//! stable interface.

pub mod cloud;
mod content;
mod crash;
mod diff;
mod draft;
mod entry_cache;
mod error;
mod format;
mod fsutil;
mod local;
mod meter;
mod remote;
pub mod secret;
#[cfg(test)]
mod testing;
mod text;
mod trust;
mod workers;

pub use content::hash_file;
pub use crash::crash_point;
pub use diff::Difference;
pub use draft::{Draft, Found, Last};
pub use entry_cache::{CacheSettings, CacheUse, EntryCache};
pub use error::{Error, Result, io_hint, some_paths};
pub use format::history::{History, StepLabel};
pub use format::id::{FileId, Key, OutputId, TreeId};
pub use format::result::{
    BuildResult, Derivation, InputRef, Isolation, Output, PlacedTree, Provenance,
};
pub use format::sealed::Sealed;
pub use format::tree::{
    Blob, Device, EPOCH, FAR_FUTURE, File, LONG_AGO, Meta, Node, Symlink, Tree,
};
pub use fsutil::{
    copy_mtime, far_ahead, now_seconds, random, remove_all, remove_named_like, resolve, set_mtime,
};
pub use local::Store;
pub use local::capture::{Capture, Metadata, Times};
pub use local::checkout::{Checkout, Presence};
pub use local::copy_out::OutputFolder;
pub use local::failed_build::FailedBuild;
pub use local::gc::{Collected, Limits};
pub use local::import::Import;
pub use local::index::{StepUsage, Use};
pub use local::inspect::{Stats, Verdict};
pub use local::lock::Lock;
pub use local::metadata_layer::{MetadataLayer, MetadataTable};
pub use local::scratch::Scratch;
pub use local::snapshot::{Entry, Selection};
pub use meter::{Direction, Meter, Meters, Reading};
pub use remote::{Permission, Pushed, Remote, Traffic};
pub use secret::redact;
pub use text::{decode_text, read_text};
pub use trust::{PublicKey, SecretKey, Trust};
pub use workers::{Cancel, in_parallel};
