//! Derivations (what goes into a step), outputs (what comes out), and results, which pair the two.

use std::collections::{BTreeMap, BTreeSet};

use super::codec::{Decoded, Field, Newer, fields, record};
use super::history::StepLabel;
use super::id::{Key, OutputId, TreeId, digest};

/// All that decides an output, as named facts in text, so that two can be shown and compared.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Derivation {
    facts: BTreeMap<String, String>,
}
fields!(Derivation { facts });

/// The fact that marks a result as the snapshot of a step's cache folder.
const CACHE: &str = "snapshot of cache";

/// Begins the name of each fact that was found by watching the step, and not declared beforehand.
const USED: &str = "used ";

/// What a step used of its host: the name of each dependency, such as `file /usr/bin/cc`, and its state.
pub type HostUse = BTreeMap<String, String>;

impl Derivation {
    /// The facts that are known before the step runs. Their key leads to the step's results, of which
    /// there is one for each kind of host.
    pub fn declared(&self) -> Self {
        let declared = self.facts.iter().filter(|(name, _)| !name.starts_with(USED));
        Self { facts: declared.map(|(name, value)| (name.clone(), value.clone())).collect() }
    }

    /// The other facts, as in a [`HostUse`].
    pub fn used(&self) -> impl Iterator<Item = (&str, &str)> + Clone {
        let from_first = self.facts.range(USED.to_owned()..);
        from_first.map_while(|(name, state)| Some((name.strip_prefix(USED)?, state.as_str())))
    }

    /// The dependency of a result that no host can be known to fit. Its state is a random text.
    pub const UNKNOWN_HOST: &str = "unknown host";

    /// Whether the result is to be found by its declared facts, on the hosts that fit it.
    pub(crate) fn is_for_a_host(&self) -> bool {
        self.used().next().is_some() && self.get(&format!("{USED}{}", Self::UNKNOWN_HOST)).is_none()
    }

    pub fn host_use(&self) -> HostUse {
        self.used().map(|(name, state)| (name.into(), state.into())).collect()
    }

    pub fn with_use(mut self, used: &HostUse) -> Self {
        self.facts
            .extend(used.iter().map(|(name, state)| (format!("{USED}{name}"), state.clone())));
        self
    }

    /// Whether the other has the same declared facts, and fits every host that this one fits.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        self.declared() == other.declared()
            && other.iter().all(|(name, it)| self.get(name) == Some(it))
    }

    pub fn of_cache(name: &str) -> Self {
        Self { facts: [(CACHE.into(), name.into())].into() }
    }

    pub fn cache_name(&self) -> Option<&str> {
        self.facts.get(CACHE).map(String::as_str)
    }

    pub fn set(&mut self, name: impl Into<String>, value: impl ToString) {
        self.facts.insert(name.into(), value.to_string());
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.facts.get(name).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.facts.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn key(&self) -> Key {
        Key(digest("mlb derivation 1", self))
    }

    /// The names of the declared facts in which two derivations differ.
    pub fn declared_differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        self.differences(other).into_iter().filter(|name| !name.starts_with(USED))
    }

    /// The names of the facts in which two derivations differ.
    pub fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let names = self.facts.keys().chain(other.facts.keys());
        names.map(String::as_str).filter(|name| self.get(name) != other.get(name)).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PlacedTree {
    pub tree: TreeId,
    /// The absolute path at which steps see the tree.
    pub place: String,
    /// For a root filesystem: each member of its OCI `config` object, as compact JSON.
    pub image_config: Option<BTreeMap<String, String>>,
}
fields!(PlacedTree { tree, place, image_config });

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Output {
    pub own: PlacedTree,
    /// The other trees that must be mounted wherever this one is used, including indirect ones.
    pub runtime: BTreeMap<String, PlacedTree>,
    /// The declared host tools that the tree links to, as a venv links to its Python.
    pub linked_tools: Vec<String>,
}
fields!(Output { own, runtime, linked_tools });

impl Output {
    pub fn id(&self) -> OutputId {
        OutputId(digest("mlb output 1", self))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Isolation {
    Namespaces,
    Unconfined,
    /// No script ran: the output is a pinned source.
    Fetched,
    /// The output is a source that no lock file pins, so it is useless once upstream has changed.
    FetchedUnlocked,
}

impl Field for Isolation {
    fn write(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn read(input: &mut &[u8]) -> Decoded<Self> {
        let kinds = [Self::Namespaces, Self::Unconfined, Self::Fetched, Self::FetchedUnlocked];
        kinds.get(usize::read(input)?).copied().ok_or(Newer)
    }
}

/// The record of one build. It holds its whole derivation, so a wrong key is always noticed.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct BuildResult {
    pub derivation: Derivation,
    pub output: Output,
    /// The size of the output's own tree.
    pub size: u64,
    pub isolation: Isolation,
    pub label: StepLabel,
    /// When it was built, in seconds since 1970.
    pub built_at: i64,
    pub build_millis: u64,
    pub provenance: Provenance,
}
record!(
    "mlb result 1\n",
    BuildResult { derivation, output, size, isolation, label, built_at, build_millis, provenance }
);

/// How a result came about. This is only for explanations, and never decides a hit.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Provenance {
    /// The values of the step's params, without credentials.
    pub params: BTreeMap<String, String>,
    /// The step's inputs, each by the name of its fact in the derivation.
    pub inputs: BTreeMap<String, InputRef>,
    /// The key of the step's previous result.
    pub predecessor: Option<Key>,
    /// Why it was built, in a few words.
    pub reason: Option<String>,
    /// The version of each of the host's packages of which the step used a file, by name.
    pub packages: BTreeMap<String, String>,
}

/// Packages are stored among the params, behind this prefix that no param's name can have.
const PACKAGE: &str = "package ";

impl Field for Provenance {
    fn write(&self, out: &mut Vec<u8>) {
        let mut named = self.params.clone();
        named.extend(
            self.packages.iter().map(|(name, it)| (format!("{PACKAGE}{name}"), it.clone())),
        );
        named.write(out);
        self.inputs.write(out);
        self.predecessor.write(out);
        self.reason.write(out);
    }

    fn read(input: &mut &[u8]) -> Decoded<Self> {
        let (mut params, mut packages) = <(BTreeMap<_, _>, BTreeMap<_, _>)>::default();
        for (name, value) in BTreeMap::<String, String>::read(input)? {
            match name.strip_prefix(PACKAGE) {
                Some(package) => packages.insert(package.into(), value),
                None => params.insert(name, value),
            };
        }
        let (inputs, predecessor) = (Field::read(input)?, Field::read(input)?);
        Ok(Self { params, inputs, predecessor, reason: Field::read(input)?, packages })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct InputRef {
    pub tree: TreeId,
    /// The key of the input's result. A `path` source (a folder of the user's) has none.
    pub key: Option<Key>,
}
fields!(InputRef { tree, key });

impl Provenance {
    /// The `reason` of a result that is meant to replace the key's existing one.
    pub const REBUILD: &str = "a rebuild was asked for, without folder caches";

    pub fn is_rebuild(&self) -> bool {
        self.reason.as_deref() == Some(Self::REBUILD)
    }

    pub fn local_sources(&self) -> impl Iterator<Item = TreeId> {
        self.inputs.values().filter(|input| input.key.is_none()).map(|input| input.tree)
    }
}
