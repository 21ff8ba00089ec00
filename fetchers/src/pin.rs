//! What a source was resolved to.

use std::collections::{BTreeMap, BTreeSet};

use mlb_store::{Derivation, TreeId, redact};
use serde::Deserialize;

use crate::git::Refs;
use crate::hidden::{HIDDEN, HIDDEN_IN_FILES};
use crate::{ImageConfig, Sha256};

/// What a recipe asks for, expanded and without credentials. Pins are filed under it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Spec(pub(crate) BTreeMap<String, String>);

/// A digest of what a file of requirements asks for.
pub(crate) const CONTENTS: &str = "contents";
/// A digest of the indexes, channels and URLs that a list of packages names.
pub(crate) const ORIGINS: &str = "origins";

impl Spec {
    pub(crate) fn with(mut self, key: &str, value: impl ToString) -> Self {
        self.0.insert(key.into(), redact(&value.to_string()));
        self
    }

    pub(crate) fn with_some(self, key: &str, value: Option<impl ToString>) -> Self {
        value.into_iter().fold(self, |spec, value| spec.with(key, value))
    }

    pub(crate) fn with_flag(self, key: &str, is_set: bool) -> Self {
        self.with_some(key, is_set.then_some(true))
    }

    pub(crate) fn without(&self, keys: &[&str]) -> Self {
        let mut spec = self.clone();
        spec.0.retain(|key, _| !keys.contains(&key.as_str()));
        spec
    }

    pub(crate) fn without_contents(&self) -> Self {
        self.without(&[CONTENTS, ORIGINS, HIDDEN_IN_FILES])
    }

    /// The architecture, and a Python version that a recipe leaves open, come from the machine.
    pub(crate) fn is_for_machines_of(&self, other: &Self) -> bool {
        let is_comparable = |key| {
            !self.0.contains_key(key) || !other.0.contains_key(key) || self.agrees_on(other, key)
        };
        is_comparable("arch") && (!self.0.contains_key("python_of_host") || is_comparable("python"))
    }

    /// How many lines two specs share.
    pub(crate) fn likeness(&self, other: &Self) -> usize {
        let lines: BTreeSet<_> = other.0.values().flat_map(|value| value.lines()).collect();
        self.0.values().flat_map(|value| value.lines()).filter(|line| lines.contains(line)).count()
    }

    pub(crate) fn agrees_on(&self, other: &Self, key: &str) -> bool {
        self.0.get(key) == other.0.get(key)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    pub(crate) file: String,
    pub(crate) sha256: Sha256,
}

/// The nearest tag, which is all that release 1 pinned for `keep_git`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tag {
    pub(crate) name: String,
    pub(crate) commit: String,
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
