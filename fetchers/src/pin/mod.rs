//! What a source was resolved to.

pub(crate) mod git;
pub(crate) mod spec;

use std::collections::BTreeMap;

use mlb_store::{Derivation, TreeId};
use serde::Deserialize;

pub use self::git::is_ref_name;
use self::git::{Refs, Tag};
pub use self::spec::Spec;
use self::spec::{HIDDEN, HIDDEN_IN_FILES};
use crate::{ImageConfig, Sha256};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    pub(crate) file: String,
    pub(crate) sha256: Sha256,
}

/// Whether a package's file name is safe to use in a path and on a command line.
pub(crate) fn is_file_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-+!".contains(c))
}

/// The content, in upstream's own terms.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    File(Sha256),
    Commit {
        commit: String,
        tag: Option<Tag>,
        /// With `keep_git`, those of the repository and of each submodule.
        refs: Vec<Refs>,
    },
    /// Wheels by name; conda packages in the order of installation.
    Packages(Vec<Package>),
    /// With its config, which is part of the output and so of dependents' keys.
    Image {
        digest: Sha256,
        config: Box<ImageConfig>,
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
    pub(crate) fn packages(&self) -> &[Package] {
        if let Self::Packages(packages) = self { packages } else { &[] }
    }

    /// A fetch is a derivation like any other, so sources share look-up and push with steps.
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
            // The refs shape the tree, which the caller adds for a source that has them.
            Self::Commit { commit, tag, refs: _ } => {
                facts.set("commit", commit);
                tag.iter().for_each(|tag| facts.set("tag", format!("{} {}", tag.name, tag.commit)));
            }
            Self::Image { digest, config } => {
                facts.set("digest", digest);
                facts.set("config", config.to_json());
            }
            Self::Packages(packages) => {
                for (position, package) in packages.iter().enumerate() {
                    facts.set(
                        format!("package {}", package.file),
                        format!("{position} {}", package.sha256),
                    );
                }
            }
        }
        facts
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pin {
    pub identity: Identity,
    /// With this, the keys of dependents are known without fetching anything.
    pub tree: TreeId,
    /// What the source's local folders held when it was resolved: a digest for each project.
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
    /// The tree that its file of requirements was read from. While that stays the same, the file
    /// need not be fetched to know that the pin holds.
    pub read_from: Option<TreeId>,
}
