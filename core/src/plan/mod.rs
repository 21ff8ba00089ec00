//! From a recipe and a request to the graph of sources and steps that the targets need.
//!
//! Planning reads the project's files and runs its probes. It changes nothing, and uses neither
//! the store nor the network.

pub(crate) mod imports;
pub(crate) mod instruction;
pub(crate) mod layers;
pub(crate) mod locking;
pub(crate) mod machines;
mod make;
mod planner;
mod scope;
mod secrets;
mod sites;
pub(crate) mod source;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use mlb_fetchers::PathSource;
use mlb_store::StepLabel;
use serde::{Deserialize, Serialize};

use self::imports::{ImportedResult, ImportedSteps};
use self::instruction::Part;
use self::locking::Locking;
use self::machines::{Cluster, Nodes, Pool};
use self::sites::Site;
use self::source::Pinned;
use self::view::View;
use crate::error::{Diagnostic, Result};
use crate::host::gpus::Gpus;
use crate::host::tools::Toolbox;
use crate::recipe::cache::AllSettings;
use crate::recipe::sharing::Sharing;
use crate::recipe::step::StepSpec;
use crate::recipe::variable::Variable;
use crate::sandbox::Confinement;

/// A position in [`Plan::nodes`].
pub(crate) type NodeId = usize;

/// A param, and the values that a matrix takes for it.
pub(crate) type Axis = (String, Vec<String>);

/// What the user asks for.
#[derive(Debug, Default)]
pub struct Request {
    /// If this is empty, the recipe's default targets are planned.
    pub targets: Vec<String>,
    pub params: Vec<(String, String)>,
    pub matrix: Vec<Axis>,
    /// Plan every pinned source in place of targets, for each combination of `choices`.
    pub all_sources: bool,
    /// The sources to resolve again and the network steps to salt anew. An empty list means all.
    pub update: Option<Vec<String>>,
    /// The params that are no error where a Dockerfile does not declare them.
    pub optional_args: BTreeSet<String>,
    /// Resolve the bases and downloads of every Dockerfile again.
    pub pull: bool,
    /// Refuse to add a pin.
    pub locked: bool,
    /// The steps that `--from` takes as another CI job built them.
    pub given: ImportedSteps,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) enum StepKind {
    /// A `[step]` with a `run`.
    Script,
    /// A `[step]` without one, which passes its base on, perhaps with another image config.
    #[default]
    Passthrough,
    /// One instruction of a Dockerfile.
    Instruction(Part),
    /// A `[step]` with `install`. It mostly joins listings, and so stays on this machine.
    #[serde(skip)]
    Install(Box<Installation>),
    /// A step that `--from` lists. It is never built, so it never goes to a cluster.
    #[serde(skip)]
    Imported(ImportedResult),
}

/// What a step installs, and how it builds the packages that have no wheel.
#[derive(Clone)]
pub(crate) struct Installation {
    /// Lists of packages, and trees that hold wheels, in the recipe's order.
    pub(crate) sources: Vec<NodeId>,
    /// How the environment's Python and its packages' own scripts are run: on the step's root, with
    /// nothing else of its settings.
    pub(crate) plain: Step,
    pub(crate) default: PackageBuild,
    /// The builds that have a table of their own, by project.
    pub(crate) packages: BTreeMap<String, PackageBuild>,
}

/// A package's build, still without its sources and build requirements. The environment's base is
/// among the step's inputs.
#[derive(Clone)]
pub(crate) struct PackageBuild {
    pub(crate) step: Step,
    /// The projects of the environment that it sees.
    pub(crate) needs: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) kind: StepKind,
    pub(crate) spec: StepSpec,
    pub(crate) view: View,
    /// The step's `host_paths`, made absolute.
    pub(crate) host_paths: Vec<PathBuf>,
    /// A random text from the lock that gives a network step a new key after `--update`.
    pub(crate) salt: Option<String>,
    /// The params and probes in the step's definition that are secrets, by name.
    pub(crate) secret_values: BTreeMap<String, String>,
    /// The cluster nodes that it runs on. Without a pool, it runs on this machine.
    #[serde(skip)]
    pub(crate) pool: Option<Pool>,
    /// The toolbox's name for each tool that it or a tree in its view declares.
    #[serde(skip)]
    pub(crate) tool_ids: BTreeMap<String, String>,
    /// The params and host facts in the step's definition.
    #[serde(skip)]
    pub(crate) used: BTreeSet<Variable>,
}

impl Step {
    pub(crate) fn instruction(&self) -> Option<&Part> {
        if let StepKind::Instruction(part) = &self.kind { Some(part) } else { None }
    }

    pub(crate) fn installation(&self) -> Option<&Installation> {
        if let StepKind::Install(installation) = &self.kind { Some(installation) } else { None }
    }

    pub(crate) fn imported(&self) -> Option<&ImportedResult> {
        if let StepKind::Imported(result) = &self.kind { Some(result) } else { None }
    }

    pub(crate) fn tool_id<'s>(&'s self, declared: &'s str) -> &'s str {
        self.tool_ids.get(declared).map_or(declared, String::as_str)
    }

    /// Whether it is one command in a sandbox. Other steps edit a tree or a config.
    pub(crate) fn runs_a_command(&self) -> bool {
        match &self.kind {
            StepKind::Script => true,
            StepKind::Instruction(part) => part.is_run,
            StepKind::Passthrough | StepKind::Install(_) | StepKind::Imported(_) => false,
        }
    }

    pub(crate) fn runs_in_image(&self) -> bool {
        self.runs_a_command() && (self.view.is_image() || self.view.root.is_some())
    }

    /// Whether its output depends on how many user ids the machine can give it. On a `system` it has one.
    pub(crate) fn uses_host_ids(&self) -> bool {
        self.runs_in_image() && !self.view.is_on_system
    }

    /// The nodes whose outputs it takes to work out the step's key.
    pub(crate) fn keyed_by(&self) -> impl Iterator<Item = NodeId> {
        self.view.dependencies().chain(self.instruction().and_then(|part| part.chain.base))
    }
}

pub(crate) enum Work {
    Path(Box<PathSource>),
    Pinned(Box<Pinned>),
    Step(Box<Step>),
}

impl Work {
    fn step(&self) -> Option<&Step> {
        if let Self::Step(step) = self { Some(step) } else { None }
    }

    fn pinned(&self) -> Option<&Pinned> {
        if let Self::Pinned(source) = self { Some(source) } else { None }
    }

    fn dependencies(&self) -> impl DoubleEndedIterator<Item = NodeId> {
        let read = self.pinned().into_iter().flat_map(Pinned::dependencies);
        self.step().into_iter().flat_map(|step| step.view.dependencies()).chain(read)
    }
}

/// A source or step, with one set of values for the params that it uses.
pub(crate) struct Node {
    /// The name of its definition. A part of a Dockerfile adds a colon and its line or source.
    pub(crate) name: String,
    /// The qualified name of its `[source]` or `[step]` in the recipe.
    pub(crate) definition: String,
    /// The position of its recipe in [`Plan::recipes`].
    pub(crate) recipe: usize,
    /// What messages call it: its name, its variant, and the start of its instruction.
    pub(crate) title: String,
    /// The absolute path at which steps see its output.
    pub(crate) place: String,
    /// Neither it nor its dependencies use a param, a probe or a host fact.
    pub(crate) is_fixed: bool,
    /// The params that it uses, itself or through its inputs.
    pub(crate) params: BTreeMap<String, String>,
    /// The same params with their secrets masked.
    pub(crate) shown_params: BTreeMap<String, String>,
    /// The params that the matrix varies for it, as `NAME=VALUE`.
    pub(crate) variant: Vec<String>,
    /// What its earlier results are filed under.
    pub(crate) label: StepLabel,
    pub(crate) work: Work,
}

impl Node {
    pub(crate) fn step(&self) -> Option<&Step> {
        self.work.step()
    }

    pub(crate) fn pinned(&self) -> Option<&Pinned> {
        self.work.pinned()
    }

    pub(crate) fn is_image(&self) -> bool {
        self.place == crate::sandbox::layout::ROOT
    }

    /// Whether its tree only lists packages, for a step that installs them.
    pub(crate) fn is_list(&self) -> bool {
        self.pinned().is_some_and(|source| source.declared.is_list())
    }

    /// Whether it is a `system` source, or extends one.
    pub(crate) fn is_system(&self) -> bool {
        let extends_one = |step: &Step| step.view.is_image() && step.view.is_on_system;
        self.pinned().is_some_and(|source| source.declared.is_system())
            || self.step().is_some_and(extends_one)
    }

    /// The node that it extends.
    pub(crate) fn base(&self) -> Option<NodeId> {
        self.step()?.view.base
    }

    /// The nodes that its output needs wherever it is used.
    pub(crate) fn runtime(&self) -> &[NodeId] {
        self.step().map_or(&[], |step| &step.view.runtime)
    }

    /// The nodes whose outputs must be known before its key is.
    pub(crate) fn dependencies(&self) -> impl DoubleEndedIterator<Item = NodeId> {
        self.work.dependencies()
    }

    /// The dependencies whose files it takes to build or fetch it.
    pub(crate) fn content_inputs(&self) -> impl DoubleEndedIterator<Item = NodeId> {
        let read = self.pinned().into_iter().flat_map(Pinned::dependencies);
        self.step().into_iter().flat_map(|step| step.view.visible()).chain(read)
    }

    /// For a package source: the other source that holds its list of packages.
    pub(crate) fn container(&self) -> Option<NodeId> {
        self.pinned()?.container()
    }
}

/// One combination of a matrix's values.
#[derive(Clone, Debug)]
pub struct MatrixEntry {
    pub values: BTreeMap<String, String>,
    /// Positions in a report's `steps`.
    pub targets: Vec<usize>,
}

/// One of the files of a recipe. Each has its own lock, so that it pins the same from any folder.
pub(crate) struct PlannedRecipe {
    pub(crate) folder: PathBuf,
    pub(crate) file: PathBuf,
    /// What the qualified names of its sources and steps begin with.
    pub(crate) prefix: String,
    pub(crate) locking: Locking,
    pub(crate) caches: AllSettings,
    /// Whether it has a `pypi` source, planned or not.
    pub(crate) has_pypi_source: bool,
}

#[derive(Default)]
pub struct Plan {
    /// Each node comes after its dependencies.
    pub(crate) nodes: Vec<Node>,
    pub(crate) targets: Vec<NodeId>,
    /// Further nodes whose content a run must bring into the store, like that of the targets.
    pub(crate) also_wanted: Vec<NodeId>,
    pub(crate) export: Option<layers::Export>,
    /// Nodes that a run leaves alone.
    pub(crate) passed_over: BTreeSet<NodeId>,
    pub(crate) entries: Vec<MatrixEntry>,
    sites: BTreeMap<Pool, Site>,
    /// This machine's tools, as far as the steps declare them.
    pub(crate) toolbox: Toolbox,
    /// This machine's GPUs, if a step asks for any.
    pub(crate) gpus: Gpus,
    /// The recipe that the command names, and then those that it includes.
    pub(crate) recipes: Vec<PlannedRecipe>,
    /// The first recipe's folder.
    pub(crate) project: PathBuf,
    /// The paths that no snapshot of the user's files takes.
    pub(crate) left_out: Vec<PathBuf>,
    pub sharing: Sharing,
    pub warnings: Vec<String>,
}

impl Plan {
    pub(crate) fn recipe_of(&self, node: NodeId) -> &PlannedRecipe {
        &self.recipes[self.nodes[node].recipe]
    }

    /// The name of a node's results, which no other recipe's node has.
    pub(crate) fn qualified_label(&self, node: NodeId) -> String {
        format!("{}{}", self.recipe_of(node).prefix, self.nodes[node].label.step)
    }

    /// What is known of the cluster nodes that a step runs on. `None` stands for this machine.
    pub(crate) fn site_of(&self, step: &Step) -> Option<&Site> {
        step.pool.as_ref().map(|pool| &self.sites[pool])
    }

    /// The same nodes with their tools, for asking what they have.
    pub(crate) fn nodes_of<'a>(
        &'a self,
        step: &Step,
        (cluster, confinement): (Option<&'a dyn Cluster>, Option<Confinement>),
    ) -> Option<(Nodes<'a>, &'a Toolbox)> {
        let (pool, Site { facts, .. }) = self.sites.get_key_value(step.pool.as_ref()?)?;
        Some((Nodes { pool, facts, project: &self.project, cluster, confinement }, &facts.toolbox))
    }

    pub(crate) fn sole_target(&self) -> Result<NodeId> {
        let names: Vec<_> = self.targets.iter().map(|id| self.nodes[*id].name.as_str()).collect();
        match self.targets[..] {
            [target] => Ok(target),
            _ => Err(Diagnostic::new(
                "this command takes one target",
                format!("name one of: {}", names.join(", ")),
            )),
        }
    }

    /// The name of a `path` source that takes the file at a canonical path.
    pub fn source_with(&self, file: &Path) -> Option<&str> {
        let takes = |node: &&Node| matches!(&node.work, Work::Path(source) if source.takes(file));
        self.nodes.iter().find(takes).map(|node| node.name.as_str())
    }

    /// Keeps a canonical path that mlb writes to out of every `path` source.
    pub fn leave_out(&mut self, path: &Path) {
        self.left_out.push(path.to_owned());
        for node in &mut self.nodes {
            if let Work::Path(source) = &mut node.work {
                source.leave_out.push(path.to_owned());
            }
        }
    }

    /// All that a node depends on, in the plan's order, which is also that of a report's `steps`.
    pub fn ancestors(&self, node: NodeId) -> Vec<NodeId> {
        reachable(node, |id| self.nodes[id].dependencies())
    }

    /// A label that tells apart two checkouts of one project, and two projects without a name.
    pub(crate) fn local_label(&self, node: NodeId) -> StepLabel {
        let (project, step) = (self.project.display().to_string(), self.qualified_label(node));
        StepLabel { project, step, ..self.nodes[node].label.clone() }
    }

    /// The recipes' folders, and those of their `path` sources.
    pub fn users_folders(&self) -> impl Iterator<Item = &Path> {
        let sources = self.nodes.iter().filter_map(|node| match &node.work {
            Work::Path(source) => Some(source.path.as_path()),
            _ => None,
        });
        sources.chain(self.recipes.iter().map(|recipe| recipe.folder.as_path()))
    }
}

/// The nodes that `edges` lead to from `start`, directly or not, in the plan's order.
pub(crate) fn reachable<I: IntoIterator<Item = NodeId>>(
    start: NodeId,
    edges: impl Fn(NodeId) -> I,
) -> Vec<NodeId> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(id) = pending.pop() {
        pending.extend(edges(id).into_iter().filter(|next| found.insert(*next)));
    }
    found.into_iter().collect()
}
