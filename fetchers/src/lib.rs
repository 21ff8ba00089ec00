//! Turns sources into trees in the store, with one module for each kind of source.
//!
//! This crate knows nothing of steps. It serves the `mlb` binary and is not a stable interface.

mod globs;
mod path;

pub use globs::{BadGlob, Globs};
pub use path::PathSource;
