//! Pins: what a source was resolved to, so that it can be fetched again with the same result.

pub(crate) mod git;
pub(crate) mod hub;
mod package;
pub(crate) mod spec;

use std::collections::BTreeMap;

use mlb_store::{Derivation, FileId, TreeId};

pub use self::git::is_ref_name;
use self::git::{Refs, Tag};
use self::hub::HubFile;
pub use self::package::{Package, SourceBuild};
pub(crate) use self::package::{is_file_name, project_of};
pub use self::spec::Spec;
use self::spec::{HIDDEN, HIDDEN_IN_FILES};
use crate::{ImageConfig, Sha256};

/// What names the content upstream: a file's digest, a commit, packages, an image's digest, or a model's files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    File(Sha256),
    Commit {
        commit: String,
        tag: Option<Tag>,
        /// With `keep_git`, the tags and branches of the repository and of each submodule.
        refs: Vec<Refs>,
    },
    /// Wheels are sorted by name, and conda packages are in the order of installation.
    Packages(Vec<Package>),
    /// The config is pinned too, since the cache keys of steps that use the image depend on it.
    Image {
        digest: Sha256,
        config: Box<ImageConfig>,
    },
    /// The files are sorted by path.
    Hub {
        commit: String,
        files: Vec<HubFile>,
    },
}

impl Identity {
    pub fn image_config(&self) -> Option<&ImageConfig> {
        match self {
            Self::Image { config, .. } => Some(config),
            _ => None,
        }
    }

    /// The files of a `pypi` or `conda` source; empty for any other kind.
    pub fn packages(&self) -> &[Package] {
        if let Self::Packages(packages) = self { packages } else { &[] }
    }

    /// The facts that the fetch's cache key is a hash of. With a key, a source can be looked up in caches
    /// and pushed like a step. `place` is the path at which steps see it.
    pub fn derivation(&self, spec: &Spec, place: &str) -> Derivation {
        let mut facts = Derivation::default();
        facts.set("fetch rules", 1);
        facts.set("place", place);
        // Whichever ref led to a commit, the checkout is the same.
        for (key, value) in &spec.without(&["ref", HIDDEN, HIDDEN_IN_FILES]).0 {
            facts.set(format!("spec: {key}"), value);
        }
        match self {
            Self::File(sha256) => facts.set("sha256", sha256),
            // The refs also affect the tree. For a source that has them, the caller adds the tree's id.
            Self::Commit { commit, tag, refs: _ } => {
                facts.set("commit", commit);
                tag.iter().for_each(|tag| facts.set("tag", format!("{} {}", tag.name, tag.commit)));
            }
            Self::Image { digest, config } => {
                facts.set("digest", digest);
                facts.set("config", config.to_json());
            }
            Self::Hub { commit, files } => {
                let lines = files.iter().map(|it| format!("{} {}\0", it.digest, it.path));
                facts.set("commit", commit);
                facts.set("files", FileId::of(String::from_iter(lines).as_bytes()));
            }
            Self::Packages(packages) => {
                for (position, package) in packages.iter().enumerate() {
                    let value = format!("{position} {}", package.sha256);
                    facts.set(format!("package {}", package.file), value);
                }
            }
        }
        facts
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pin {
    pub identity: Identity,
    /// The id of the fetched tree. With it, steps' cache keys are known without fetching anything.
    pub tree: TreeId,
    /// What the source's local folders held when it was resolved: by folder, a digest for each package.
    pub(crate) local: BTreeMap<String, BTreeMap<String, String>>,
}

impl Pin {
    pub fn new(identity: Identity, tree: TreeId) -> Self {
        Self { identity, tree, local: BTreeMap::new() }
    }
}

/// The pin of one source in `mlb.lock`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub spec: Spec,
    pub pin: Pin,
    /// The tree of the other source that holds its list of packages. While that tree stays the same, it
    /// need not be fetched to know that the pin is current.
    pub read_from: Option<TreeId>,
}
