//! Turns sources into trees in the store, and turns trees into archives and images for other tools.
//!
//! A *tree* is a folder's content, stored under its hash. A [`PathSource`] is a folder of the user's,
//! which is snapshotted on each run. Every other kind of source is an [`Upstream`]: what the recipe asks
//! for (its [`Spec`]) is resolved once to a [`Pin`], such as a commit id. The [`LockFile`] keeps the pin,
//! and a pin gives the same tree whenever it is fetched.
//!
//! This crate knows nothing of steps. It serves the `mlb` binary and is not a stable interface.

mod archive;
mod compressed;
mod error;
mod export;
mod fetcher;
pub mod fuzz;
mod hidden;
mod http;
mod lock;
mod memo;
mod oci;
mod path;
mod patterns;
mod pin;
mod prefix;
pub mod products;
mod python;
mod sha256;
mod sources;
mod tool;

pub use compressed::find_in_file;
pub use error::Error;
pub use export::{
    BadDestination, Codec, Destination, Exported, Layer, LayerKind, LayerSettings, Stack, Supply,
};
pub use fetcher::{Fetcher, Sandbox, SandboxJob};
pub use hidden::HiddenParts;
pub use http::BadUrl;
pub use lock::{Lock, LockFile};
pub use memo::Memo;
pub use oci::address::{BadImageName, ImageAddress, Reference};
pub use oci::config::ImageConfig;
pub use oci::layer::{Layering, is_tar};
pub use oci::manifest::architecture;
pub use oci::origin::origin_memos;
pub use path::{ContextRules, Omissions, PathRules, PathSource, Rules, is_tracked_by_git};
pub use patterns::{
    BadDockerignore, BadGlob, BadPattern, Dockerignore, Globs, PathPattern, Wildcard, clean_parts,
};
pub use pin::{Entry, Identity, Package, Pin, SourceBuild, Spec, is_ref_name};
pub use prefix::{
    Developed, Development, Installed, LocalProject, Prefix, Unpacked, is_environment, needs_place,
};
pub use python::names::package_name;
pub use python::target::PythonVersion;
pub use sha256::Sha256;
pub use sources::packages::{
    BackendCall, Ecosystem, Environment, Form, InstalledOnto, List, PackageList, PackageSource,
    is_python_package, poetry_allows,
};
pub use sources::{
    Declared, Freshness, GitSource, HubKind, HubSource, ImageSource, Shape, Upstream, UrlSource,
};
