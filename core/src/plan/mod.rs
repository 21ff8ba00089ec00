//! From a recipe and a call to the graph of what the targets need.

mod dockerfile;
pub(crate) mod given;
pub(crate) mod instruction;
mod layers;
pub(crate) mod locking;
mod planner;
mod scope;
mod secrets;
mod sites;
pub(crate) mod source;
pub(crate) mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_fetchers::PathSource;
use mlb_store::StepLabel;

use self::given::ImportedSteps;
use self::instruction::Part;
use self::locking::Locking;
use self::planner::Planner;
use self::sites::{Site, Sites};
use self::source::Pinned;
use self::view::View;
use crate::error::{Diagnostic, Result};
use crate::executor::order::BuildSpec;
use crate::executor::slurm::Slurm;
use crate::executor::{Executor, Local, Pool};
use crate::host::Host;
use crate::host::gpus::Gpus;
use crate::host::tools::Toolbox;
use crate::recipe::Recipe;
use crate::recipe::cache::AllSettings;
use crate::recipe::sharing::Sharing;
use crate::recipe::step::StepSpec;
use crate::recipe::template::Variable;

/// A position in [`Plan::nodes`].
pub(crate) type NodeId = usize;

/// A param, and the values that a matrix takes for it.
pub(crate) type Axis = (String, Vec<String>);

#[derive(Debug, Default)]
pub struct Request {
    /// Empty for the recipe's default.
    pub targets: Vec<String>,
    pub params: Vec<(String, String)>,
    pub matrix: Vec<Axis>,
    /// In place of targets: every pinned source, for each combination of `choices`.
    pub all_sources: bool,
    /// The sources to resolve again and the network steps to salt anew; if empty, all of them.
    pub update: Option<Vec<String>>,
    /// Refuse to add a pin.
    pub locked: bool,
    /// Steps to take as another job built them.
    pub given: ImportedSteps,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Step {
    pub(crate) spec: StepSpec,
    pub(crate) view: View,
    /// As the step sees them.
    pub(crate) host_paths: Vec<PathBuf>,
    /// It uses `host.cpu`, so it may build for this processor.
    pub(crate) is_keyed_by_cpu: bool,
    /// From the lock, for a network step that has been updated.
    pub(crate) salt: Option<String>,
    /// The params and probes in its definition that are secrets, by name.
    pub(crate) secret_values: BTreeMap<String, String>,
    /// For an instruction of a Dockerfile.
    pub(crate) part: Option<Part>,
    /// Without one, it runs on this machine.
    #[serde(skip)]
    pub(crate) pool: Option<Pool>,
    /// The params and host facts in its definition.
    #[serde(skip)]
    pub(crate) used: BTreeSet<Variable>,
}

impl Step {
    /// Other steps only edit a tree or a config.
    pub(crate) fn runs_a_command(&self) -> bool {
        self.part.as_ref().map_or(self.spec.has_script, |part| part.is_run)
    }

    /// The nodes whose outputs it takes to work out its key.
    pub(crate) fn keyed_by(&self) -> impl Iterator<Item = NodeId> {
        self.view.dependencies().chain(self.part.as_ref().and_then(|part| part.chain.base))
    }

    pub(crate) fn runs_in_image(&self) -> bool {
        self.runs_a_command() && (self.view.is_image() || self.view.root.is_some())
    }
}

pub(crate) enum Work {
    Path(Box<PathSource>),
    Pinned(Box<Pinned>),
    Step(Box<Step>),
}

impl Work {
    fn step(&self) -> Option<&Step> {
        match self {
            Self::Step(step) => Some(step),
            _ => None,
        }
    }

    fn container(&self) -> Option<NodeId> {
        match self {
            Self::Pinned(source) => source.container(),
            _ => None,
        }
    }

    fn dependencies(&self) -> impl Iterator<Item = NodeId> {
        self.step().into_iter().flat_map(|step| step.view.dependencies()).chain(self.container())
    }
}

/// A source or step, with one set of values for the params that it uses.
pub(crate) struct Node {
    /// That of its definition; for a part of a Dockerfile, followed by a colon and its line or source.
    pub(crate) name: String,
    pub(crate) definition: String,
    pub(crate) place: String,
    /// Neither it nor its dependencies use a param, a probe or a host fact.
    pub(crate) is_fixed: bool,
    /// Those that it uses, itself or through its inputs.
    pub(crate) params: BTreeMap<String, String>,
    /// The same without credentials.
    pub(crate) shown_params: BTreeMap<String, String>,
    /// Those of `params` that the matrix varies, as `NAME=VALUE`.
    pub(crate) variant: Vec<String>,
    pub(crate) label: StepLabel,
    pub(crate) work: Work,
}

impl Node {
    pub(crate) fn step(&self) -> Option<&Step> {
        self.work.step()
    }

    pub(crate) fn is_image(&self) -> bool {
        self.place == crate::sandbox::layout::ROOT
    }

    pub(crate) fn base(&self) -> Option<NodeId> {
        self.step()?.view.base
    }

    pub(crate) fn runtime(&self) -> &[NodeId] {
        self.step().map_or(&[], |step| &step.view.runtime)
    }

    pub(crate) fn dependencies(&self) -> impl Iterator<Item = NodeId> {
        self.work.dependencies()
    }

    /// The trees whose content it takes to build or fetch it.
    pub(crate) fn materials(&self) -> impl Iterator<Item = NodeId> {
        self.step().into_iter().flat_map(|step| step.view.visible()).chain(self.container())
    }

    pub(crate) fn container(&self) -> Option<NodeId> {
        self.work.container()
    }

    /// The start of its instruction.
    pub(crate) fn summary(&self) -> Option<&str> {
        self.step()?.part.as_ref()?.summary()
    }

    /// Its name, in a matrix what tells it from its siblings, and its instruction.
    pub(crate) fn title(&self) -> String {
        let name = match self.variant.as_slice() {
            [] => self.name.clone(),
            variant => format!("{}[{}]", self.name, variant.join(",")),
        };
        self.summary().map_or(name.clone(), |summary| format!("{name} {summary}"))
    }
}

/// One combination of a matrix's values.
#[derive(Clone, Debug)]
pub struct MatrixEntry {
    pub values: BTreeMap<String, String>,
    /// Positions in a report's `steps`.
    pub targets: Vec<usize>,
}

pub struct Plan {
    /// Each comes after its dependencies.
    pub(crate) nodes: Vec<Node>,
    pub(crate) targets: Vec<NodeId>,
    /// Their content is needed like that of the targets.
    pub(crate) also_wanted: Vec<NodeId>,
    /// A run leaves these alone.
    pub(crate) passed_over: Vec<NodeId>,
    pub(crate) entries: Vec<MatrixEntry>,
    pub(crate) executor: Arc<dyn Executor>,
    sites: BTreeMap<Pool, Site>,
    /// These two are this machine's.
    pub(crate) toolbox: Toolbox,
    pub(crate) gpus: Gpus,
    pub(crate) caches: AllSettings,
    pub(crate) locking: Locking,
    pub(crate) project: PathBuf,
    pub sharing: Sharing,
    pub warnings: Vec<String>,
}

impl Plan {
    /// Runs the probes that the targets need, and examines their tools.
    pub fn new(recipe: &Recipe, request: &Request, host: &Host) -> Result<Self> {
        Self::make(recipe, request, host, Arc::new(Local))
            .map_err(|diagnostic| recipe.settle(diagnostic))
    }

    /// Plans for a cluster. It waits for the jobs that examine the nodes.
    pub fn on_slurm(
        recipe: &Recipe,
        request: &Request,
        host: &Host,
        slurm: Arc<Slurm>,
    ) -> Result<Self> {
        Self::make(recipe, request, host, slurm).map_err(|diagnostic| recipe.settle(diagnostic))
    }

    /// The recipe's remotes and trusted keys, ahead of its plan.
    pub fn sharing_of(recipe: &Recipe, request: &Request, host: &Host) -> Result<Sharing> {
        Planner::new(recipe, request, host, &Sites::new(recipe, host, &Local))?.sharing(request)
    }

    /// For a job, which knows the rest of the graph only by its order.
    pub(crate) fn of_order(order: &BuildSpec, toolbox: Toolbox, gpus: Gpus) -> Self {
        let (params, shown_params, variant) = Default::default();
        let node = Node {
            name: order.name.clone(),
            definition: order.name.clone(),
            place: order.step.view.place.clone(),
            is_fixed: false,
            params,
            shown_params,
            variant,
            label: order.label.clone(),
            work: Work::Step(Box::new(order.step.clone())),
        };
        let (targets, also_wanted, passed_over, entries, sites, locking, sharing, warnings) =
            Default::default();
        let (caches, project) = (order.caches.clone(), order.questions.project.clone());
        Self {
            nodes: vec![node],
            executor: Arc::new(Local),
            targets,
            also_wanted,
            passed_over,
            entries,
            sites,
            toolbox,
            gpus,
            caches,
            locking,
            project,
            sharing,
            warnings,
        }
    }

    /// `None` for a step that runs on this machine.
    pub(crate) fn site_of(&self, step: &Step) -> Option<&Site> {
        step.pool.as_ref().map(|pool| &self.sites[pool])
    }

    fn make(
        recipe: &Recipe,
        request: &Request,
        host: &Host,
        executor: Arc<dyn Executor>,
    ) -> Result<Self> {
        let sites = Sites::new(recipe, host, &*executor);
        let mut planner = Planner::new(recipe, request, host, &sites)?;
        if request.all_sources {
            planner.add_all_sources(request)?;
        } else {
            let named: Vec<_> =
                request.targets.iter().map(|name| recipe.position(name)).collect::<Result<_>>()?;
            planner.add_matrix(&request.params, &request.matrix, &named)?;
        }
        let Planner { nodes, targets, entries, locking, sharing, caches, mut warnings, .. } =
            planner;
        locking.check(&nodes)?;
        // A given step's tools are those that its tree links to, which only its users on the host need.
        let real =
            || nodes.iter().filter_map(Node::step).filter(|step| step.spec.imported.is_none());
        let seen =
            real().filter(|step| step.view.image().is_none()).flat_map(|step| step.view.visible());
        let declared = Vec::from_iter(
            real().chain(seen.filter_map(|id| nodes[id].step())).flat_map(|step| &step.spec.tools),
        );
        let tools: BTreeSet<_> = declared.iter().map(|tool| tool.text.clone()).collect();
        let sites = sites.finish(&nodes, &tools)?;
        let has_own_steps = real().any(|step| step.pool.is_none());
        let toolbox = Toolbox::examine(
            tools.iter().filter(|_| has_own_steps).map(String::as_str),
            host,
            &recipe.folder,
        );
        if sites.is_empty() {
            declared.iter().try_for_each(|tool| toolbox.require(&tool.text, &tool.span, ""))?;
        }
        for (node, step) in nodes.iter().filter_map(|node| {
            Some((node, node.step().filter(|step| step.spec.imported.is_none())?))
        }) {
            let facts = step.pool.as_ref().map(|pool| &sites[pool].facts);
            let (toolbox, place) = match facts {
                None => (&toolbox, ""),
                Some(facts) if facts.sees_project => (&facts.toolbox, " on the nodes"),
                Some(facts) => (&facts.toolbox, " on the nodes, which do not see the checkout"),
            };
            step.spec
                .tools
                .iter()
                .try_for_each(|tool| toolbox.require(&tool.text, &tool.span, place))?;
            if step.spec.gpus > 0 && facts.is_some_and(|facts| facts.gpu.is_none()) {
                let message = format!(
                    "`{}` has gpus, and a job that asked for one found none",
                    node.definition
                );
                return Err(Diagnostic::new(message, "check `[slurm.gpu]`, and the nodes' driver"));
            }
        }
        warnings.extend(toolbox.warnings());
        let gpus = gpus_for(&nodes, host)?;
        warnings.extend(gpus.warning());
        let host_folders: Vec<_> = caches
            .values()
            .filter_map(|cache| mlb_store::resolve(cache.path.as_ref()?).ok())
            .collect();
        let (project, warnings) = (recipe.folder.clone(), warnings.into_iter().collect());
        let mut plan = Self {
            nodes,
            targets,
            also_wanted: Vec::new(),
            passed_over: Vec::new(),
            entries,
            executor,
            sites,
            toolbox,
            gpus,
            caches,
            locking,
            project,
            sharing,
            warnings,
        };
        host_folders.iter().for_each(|folder| plan.leave_out(folder));
        secrets::files(recipe, &plan.nodes, host)?.iter().for_each(|file| plan.leave_out(file));
        Ok(plan)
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
        for node in &mut self.nodes {
            if let Work::Path(source) = &mut node.work {
                source.leave_out.push(path.to_owned());
            }
        }
    }

    /// All that a node depends on, in the plan's order, which is also that of a report's `steps`.
    pub fn ancestors(&self, node: NodeId) -> Vec<NodeId> {
        let mut is_ancestor = vec![false; node];
        for id in (0..=node).rev() {
            if id == node || is_ancestor[id] {
                self.nodes[id].dependencies().for_each(|dependency| is_ancestor[dependency] = true);
            }
        }
        (0..node).filter(|id| is_ancestor[*id]).collect()
    }

    /// All that depends on a node, in the plan's order.
    pub(crate) fn dependents(&self, node: NodeId) -> Vec<NodeId> {
        let mut is_reached: Vec<_> = (0..self.nodes.len()).map(|id| id == node).collect();
        for id in node + 1..self.nodes.len() {
            is_reached[id] = self.nodes[id].dependencies().any(|dependency| is_reached[dependency]);
        }
        (node + 1..self.nodes.len()).filter(|id| is_reached[*id]).collect()
    }

    /// It tells apart two checkouts of one project, and two projects without a name.
    pub(crate) fn local_label(&self, node: NodeId) -> StepLabel {
        StepLabel { project: self.project.display().to_string(), ..self.nodes[node].label.clone() }
    }

    /// The recipe's folder, and those of its `path` sources.
    pub fn users_folders(&self) -> impl Iterator<Item = &Path> {
        let sources = self.nodes.iter().filter_map(|node| match &node.work {
            Work::Path(source) => Some(source.path.as_path()),
            _ => None,
        });
        sources.chain([self.project.as_path()])
    }
}

fn gpus_for(nodes: &[Node], host: &Host) -> Result<Gpus> {
    let wishes = nodes.iter().filter_map(|node| {
        Some((node.step().filter(|step| step.pool.is_none())?.spec.gpus, &node.definition))
    });
    let Some((most @ 1.., name)) = wishes.max() else { return Ok(Gpus::default()) };
    let gpus = Gpus::examine(host)?;
    if gpus.count() < most {
        return Err(Diagnostic::new(
            format!("`{name}` has gpus = {most}, and this machine offers {}", gpus.count()),
            "run it on another, or check the driver and CUDA_VISIBLE_DEVICES",
        ));
    }
    Ok(gpus)
}
