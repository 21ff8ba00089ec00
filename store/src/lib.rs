//! Content-addressed file trees and build results: their formats, the local store, and remotes
//! (shared caches in a folder, a bucket or on a web server).
//!
//! This crate knows nothing of recipes. It serves the `mlb` binary and is not a stable interface.

pub mod cloud;
mod compile_cache;
mod error;
mod format;
pub mod fuzz;
mod local;
mod maintenance;
mod remote;
pub mod secret;
#[cfg(test)]
mod testing;
mod transfer;
mod tree;
mod trust;
mod util;

pub use compile_cache::{CacheSettings, CacheUse, EntryCache, EntryReader};
pub use error::{Error, Result, io_hint, reworded, some_paths};
pub use format::history::{History, StepLabel};
pub use format::id::{FileId, Key, OutputId, TreeId};
pub use format::result::{
    BuildResult, Derivation, HostUse, InputRef, Isolation, Output, PlacedTree, Provenance,
};
pub use format::sealed::Sealed;
pub use format::tree::{
    Blob, Device, EPOCH, FAR_FUTURE, File, LONG_AGO, Meta, Node, Symlink, Tree,
};
pub use local::Store;
pub use local::capture::{Capture, Metadata, Times};
pub use local::checkout::Presence;
pub use local::copy_out::OutputFolder;
pub use local::digest_cache::DigestCache;
pub use local::failed_build::FailedBuild;
pub use local::gc::{Collected, Limits};
pub use local::import::{Announced, Import, Sink};
pub use local::index::{StepUsage, Use};
pub use local::inspect::{Stats, Verdict};
pub use local::kept_metadata::KeptMetadata;
pub use local::layers::{Checkout, Files, Layer, LazyFiles};
pub use local::lock::Lock;
pub use local::log::LogWriter;
pub use local::metadata_layer::{MetadataLayer, MetadataTable, Owners};
pub use local::ownership::Ownership;
pub use local::scan::{Choice, Entry, Selection};
pub use local::scratch::Scratch;
pub use local::working_copy::{LentCopy, WorkingCopy};
pub use remote::{Claimant, LIKELY_WORTH, Permission, RENEW_CLAIM_EVERY, Remote, Traffic};
pub use secret::redact;
pub use transfer::publish::Pushed;
use tree::content;
pub use tree::content::hash_file;
pub use tree::diff::Difference;
pub use tree::draft::{Draft, Found, Last};
pub use trust::{PublicKey, SecretKey, Trust};
pub use util::child::wait_or_kill;
pub use util::crash::crash_point;
pub use util::fsutil::{
    copy_mtime, far_ahead, mount_id, now_seconds, random, remove_all, remove_named_like, resolve,
    set_mtime,
};
pub use util::memory::release_freed_memory;
pub use util::meter::{Direction, Meter, Meters, Reading};
pub use util::sparse::copy_file;
pub use util::text::{decode_text, read_text, read_text_lossily};
pub use util::workers::{Cancel, in_parallel};
use util::{fsutil, sparse, workers};
