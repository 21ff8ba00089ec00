//! From a recipe and a call to the graph of what the targets need.

pub(crate) mod locking;
mod scope;
pub(crate) mod source;
pub(crate) mod view;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use mlb_fetchers::PathSource;
use mlb_store::{FileId, StepLabel};

use self::locking::Locking;
use self::scope::{Probes, Scope};
use self::source::{Content, Pinned};
use self::view::View;
use crate::host::tools::Toolbox;
use crate::host::{Host, machine};
use crate::mistake::{Checked, Mistake};
use crate::recipe::sharing::Sharing;
use crate::recipe::source::{Origin, SourceSpec};
use crate::recipe::step::StepSpec;
use crate::recipe::template::{self, Variable};
use crate::recipe::value::Text;
use crate::recipe::{Recipe, Spec, order};
use crate::sandbox::layout;

const MAX_MATRIX: usize = 4096;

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
}

pub(crate) struct Step {
    pub(crate) spec: StepSpec,
    pub(crate) view: View,
    /// As the step sees them.
    pub(crate) host_paths: Vec<PathBuf>,
    /// It uses `host.cpu`, so it may build for this processor.
    pub(crate) is_keyed_by_cpu: bool,
    /// From the lock, for a network step that has been updated.
    pub(crate) salt: Option<String>,
}

pub(crate) enum Work {
    Path(Box<PathSource>),
    Pinned(Box<Pinned>),
    Step(Box<Step>),
}

/// A source or step, with one set of values for the params that it uses.
pub(crate) struct Node {
    pub(crate) name: String,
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
        match &self.work {
            Work::Step(step) => Some(step),
            _ => None,
        }
    }

    pub(crate) fn base(&self) -> Option<NodeId> {
        self.step()?.view.base
    }

    pub(crate) fn runtime(&self) -> &[NodeId] {
        self.step().map_or(&[], |step| &step.view.runtime)
    }

    pub(crate) fn dependencies(&self) -> impl Iterator<Item = NodeId> {
        self.step().into_iter().flat_map(|step| step.view.dependencies()).chain(self.container())
    }

    /// The trees whose content it takes to build or fetch it.
    pub(crate) fn materials(&self) -> impl Iterator<Item = NodeId> {
        self.step().into_iter().flat_map(|step| step.view.visible()).chain(self.container())
    }

    pub(crate) fn container(&self) -> Option<NodeId> {
        match &self.work {
            Work::Pinned(source) => source.container(),
            _ => None,
        }
    }

    /// Its name, and in a matrix what tells it from its siblings.
    pub(crate) fn title(&self) -> String {
        match self.variant.as_slice() {
            [] => self.name.clone(),
            variant => format!("{}[{}]", self.name, variant.join(",")),
        }
    }
}

pub struct Plan {
    /// Each comes after its dependencies.
    pub(crate) nodes: Vec<Node>,
    pub(crate) targets: Vec<NodeId>,
    pub(crate) toolbox: Toolbox,
    pub(crate) locking: Locking,
    pub(crate) project: PathBuf,
    pub sharing: Sharing,
    pub warnings: Vec<String>,
}

impl Plan {
    /// Runs the probes that the targets need, and examines their tools.
    pub fn new(recipe: &Recipe, request: &Request, host: &Host) -> Checked<Self> {
        let probes = Probes::new(recipe, host);
        let (nodes, targets, ids, sharing, warnings) = Default::default();
        let locking = Locking::new(recipe, request)?;
        let mut planner = Planner {
            recipe,
            host,
            probes: &probes,
            locking,
            nodes,
            targets,
            ids,
            sharing,
            warnings,
        };
        if request.all_sources {
            planner.add_all_sources(request)?;
        } else {
            let named: Vec<_> =
                request.targets.iter().map(|name| recipe.position(name)).collect::<Checked<_>>()?;
            planner.add_matrix(&request.params, &request.matrix, &named)?;
        }
        let Planner { nodes, targets, locking, sharing, mut warnings, .. } = planner;
        locking.check(&nodes)?;
        let declared = nodes.iter().filter_map(Node::step).flat_map(|step| &step.spec.tools);
        let toolbox = Toolbox::examine(declared, host, &recipe.folder)?;
        warnings.extend(toolbox.warnings());
        let (project, warnings) = (recipe.folder.clone(), warnings.into_iter().collect());
        Ok(Self { nodes, targets, toolbox, locking, project, sharing, warnings })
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

    /// The recipe's folder, and those of its `path` sources.
    pub fn users_folders(&self) -> impl Iterator<Item = &Path> {
        let sources = self.nodes.iter().filter_map(|node| match &node.work {
            Work::Path(source) => Some(source.path.as_path()),
            _ => None,
        });
        sources.chain([self.project.as_path()])
    }
}

/// The given params of each entry of the matrix.
fn combinations<'a>(
    params: &'a [(String, String)],
    matrix: &'a [Axis],
) -> Checked<Vec<BTreeMap<&'a str, &'a str>>> {
    let mut entries = vec![
        params
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
            .collect::<BTreeMap<_, _>>(),
    ];
    for (name, values) in matrix {
        if entries.iter().any(|entry| entry.contains_key(name.as_str())) {
            return Err(Mistake::new(
                format!("`{name}` is given twice"),
                format!("give all its values in one --matrix {name}=A,B"),
            ));
        }
        if entries.len() * values.len() > MAX_MATRIX {
            return Err(Mistake::new(
                format!("the matrix has more than {MAX_MATRIX} entries"),
                "split it over several calls",
            ));
        }
        let with = |entry: &BTreeMap<_, _>, value| {
            entry.clone().into_iter().chain([(name.as_str(), value)]).collect()
        };
        entries = entries
            .iter()
            .flat_map(|entry| values.iter().map(move |value| with(entry, value.as_str())))
            .collect();
    }
    Ok(entries)
}

struct Planner<'a> {
    recipe: &'a Recipe,
    host: &'a Host,
    probes: &'a Probes<'a>,
    locking: Locking,
    nodes: Vec<Node>,
    targets: Vec<NodeId>,
    /// Entries of a matrix share a node that uses none of the params in which they differ.
    ids: HashMap<(usize, BTreeMap<String, String>), NodeId>,
    sharing: Sharing,
    warnings: BTreeSet<String>,
}

impl Planner<'_> {
    /// Each pinned source, for every combination of the `choices` that it depends on.
    fn add_all_sources(&mut self, request: &Request) -> Checked<()> {
        let recipe = self.recipe;
        let mut scope = Scope::new(self.probes, combinations(&request.params, &[])?.remove(0))?;
        // The settings may need a param that only the loop below supplies.
        self.sharing.add(
            scope
                .read(|reader| recipe.settings(reader))
                .map(|(settings, _)| settings.sharing)
                .unwrap_or_default(),
        );
        for (position, definition) in self.recipe.definitions.iter().enumerate() {
            if !definition.is_locked_source()? {
                continue;
            }
            let (mut axes, is_closed) = locking::axes(self.recipe, position)?;
            axes.retain(|(name, _)| request.params.iter().all(|(given, _)| given != name));
            self.add_matrix(&request.params, &axes, &[position])?;
            if is_closed && request.params.is_empty() {
                self.locking.note_complete(&definition.name.text);
            }
        }
        Ok(())
    }

    /// Without `named` targets, it takes the recipe's default.
    fn add_matrix(
        &mut self,
        params: &[(String, String)],
        matrix: &[Axis],
        named: &[usize],
    ) -> Checked<()> {
        let recipe = self.recipe;
        for given in combinations(params, matrix)? {
            let mut scope = Scope::new(self.probes, given)?;
            let (settings, _) = scope.read(|reader| recipe.settings(reader))?;
            let roots = match settings.default {
                _ if !named.is_empty() => Ok(named.to_vec()),
                Some(names) => names
                    .iter()
                    .map(|name| {
                        recipe.position(&name.text).map_err(|mistake| mistake.at(&name.span))
                    })
                    .collect(),
                None => recipe.unused_steps(),
            }?;
            if roots.is_empty() {
                return Err(Mistake::new(
                    "the recipe has no default target",
                    "name a target, or add a [step.NAME] with a `run`",
                ));
            }
            self.add_targets(&mut scope, &settings.name, matrix, &roots)?;
            self.sharing.add(settings.sharing);
        }
        Ok(())
    }

    fn add_targets(
        &mut self,
        scope: &mut Scope,
        project: &str,
        matrix: &[Axis],
        roots: &[usize],
    ) -> Checked<()> {
        let recipe = self.recipe;
        let needed = order::dependencies_first(recipe, roots, |definition| {
            scope.read(|reader| definition.read(reader))
        })?;
        let mut ids: HashMap<&str, NodeId> = HashMap::new();
        for (position, spec, used) in needed {
            let name = &recipe.definitions[position].name;
            let mut params = scope.values(&used);
            let mut is_fixed = used.is_empty();
            for reference in spec.references(recipe) {
                let dependency = &self.nodes[ids[reference.text.as_str()]];
                params.extend(dependency.params.clone());
                is_fixed &= dependency.is_fixed;
            }
            let id = *self.ids.entry((position, params.clone())).or_insert(self.nodes.len());
            if id == self.nodes.len() {
                let work = match spec {
                    Spec::Source(spec) => self.source(*spec, &ids)?,
                    Spec::Step(spec) => self.step(name, *spec, &used, &ids)?,
                };
                let shown: BTreeMap<_, _> = params
                    .iter()
                    .map(|(name, value)| (name.clone(), scope.shown(name, value)))
                    .collect();
                let variant = matrix
                    .iter()
                    .filter_map(|(name, _)| Some(format!("{name}={}", shown.get(name)?)))
                    .collect();
                let values: String =
                    shown.iter().map(|(name, value)| format!("{name}={value}\0")).collect();
                let label = StepLabel {
                    project: project.into(),
                    step: name.text.clone(),
                    variant: FileId::of(values.as_bytes()),
                };
                let place = match &work {
                    Work::Step(step) => step.view.place.clone(),
                    _ => layout::default_place(&name.text),
                };
                self.nodes.push(Node {
                    name: name.text.clone(),
                    place,
                    variant,
                    params,
                    shown_params: shown,
                    is_fixed,
                    label,
                    work,
                });
            }
            ids.insert(&name.text, id);
        }
        for root in roots {
            let id = ids[recipe.definitions[*root].name.text.as_str()];
            if !self.targets.contains(&id) {
                self.targets.push(id);
            }
        }
        Ok(())
    }

    fn source(&self, spec: SourceSpec, ids: &HashMap<&str, NodeId>) -> Checked<Work> {
        let (recipe, host) = (self.recipe, self.host);
        let (container, inside) = recipe
            .container_of(&spec)
            .map(|(name, inside)| (ids[name.text.as_str()], inside.into()))
            .unzip();
        let SourceSpec { name, origin, lock } = spec;
        let declared = match origin {
            Origin::Path(spec) => {
                return Ok(Work::Path(Box::new(source::path(&name, *spec, recipe, host)?)));
            }
            Origin::Declared(declared) => declared,
            Origin::Packages(spec) => source::packages(&name, spec, inside, recipe, host)?,
        };
        let content = match container {
            Some(container) => Content::InSource(container),
            None => Content::Loaded(Box::new(source::load(&name, &declared, recipe)?)),
        };
        Ok(Work::Pinned(Box::new(Pinned { declared, content, is_locked: lock, span: name.span })))
    }

    fn step(
        &mut self,
        name: &Text,
        spec: StepSpec,
        used: &BTreeSet<Variable>,
        ids: &HashMap<&str, NodeId>,
    ) -> Checked<Work> {
        let view = View::new(name, &spec, &self.nodes, |name| ids[name.text.as_str()])?;
        let mut host_paths = Vec::new();
        for written in &spec.host_paths {
            let path: PathBuf =
                self.host.locate(&written.text, &self.recipe.folder).components().collect();
            if path.iter().any(|part| part == "..") || layout::would_be_covered_by(&path) {
                let message = format!("{:?} cannot be shown to a step", written.text);
                return Err(
                    written.mistake(message, "name the one folder that it needs, without `..`")
                );
            }
            if let Err(error) = path.metadata() {
                return Err(written.mistake(
                    format!("cannot read the host's {}: {error}", path.display()),
                    "install it, or correct the path",
                ));
            }
            host_paths.push(path);
        }
        let is_keyed_by_cpu = used.contains(&Variable::Cpu);
        let native = spec
            .env
            .values()
            .chain([&spec.run])
            .find_map(|text| machine::native_flag(text.as_bytes()));
        if let (Some(flag), false) = (native, is_keyed_by_cpu) {
            self.warnings.insert(machine::native_warning(&name.text, flag));
        }
        if spec.run.contains(template::OPEN) {
            self.warnings.insert(format!(
                "`{}` has ${{{{ }}}} in its script, where it is not expanded; pass the value through `env`",
                name.text
            ));
        }
        let salt = self.locking.salt(&name.text).filter(|_| spec.network);
        Ok(Work::Step(Box::new(Step { spec, view, host_paths, is_keyed_by_cpu, salt })))
    }
}
