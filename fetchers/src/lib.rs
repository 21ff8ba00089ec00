//! Turns sources into trees in the store, with one module for each kind of source; and turns
//! trees into the archives and images that others take.
//!
//! A [`PathSource`] is snapshotted. Every other kind is an [`Upstream`]: it is resolved to a
//! [`Pin`], which the [`LockFile`] keeps, and a pin gives the same tree whenever it is fetched.
//!
//! This crate knows nothing of steps. It serves the `mlb` binary and is not a stable interface.

mod archive;
mod compressed;
mod context;
mod download;
mod error;
mod export;
mod fetcher;
mod freshness;
#[cfg(test)]
mod fuzz;
mod git;
mod globs;
mod hidden;
mod image;
mod lock;
mod packages;
mod path;
mod pin;
pub mod products;
mod sha256;
mod tool;
mod upstream;
mod url;

pub use compressed::find_in_file;
pub use context::{ContextRules, Dockerignore, PathPattern, Wildcard, clean_parts};
pub use error::Error;
pub use export::{Destination, Exported, Layer, Stack};
pub use fetcher::Fetcher;
pub use freshness::Freshness;
pub use git::{GitSource, is_ref_name};
pub use globs::{BadGlob, Globs};
pub use hidden::HiddenParts;
pub use image::layer::{Layering, is_tar};
pub use image::manifest::architecture;
pub use image::{ImageAddress, ImageConfig, ImageSource, Reference};
pub use lock::{Entry, Lock, LockFile};
pub use packages::{
    Ecosystem, Environment, List, PackageSource, PythonVersion, RequirementLine, package_name,
};
pub use path::{Omissions, PathRules, PathSource, Rules, is_tracked_by_git};
pub use pin::{Identity, Pin, Spec};
pub use sha256::Sha256;
pub use upstream::{Declared, Upstream};
pub use url::{Shape, UrlSource};
