//! From a recipe and a call to the graph of what the targets need.

mod scope;
pub(crate) mod view;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use mlb_fetchers::PathSource;
use mlb_store::{FileId, StepLabel};

use self::scope::{Probes, Scope};
use self::view::View;
use crate::host::tools::Toolbox;
use crate::host::{Host, machine};
use crate::mistake::{Checked, Mistake};
use crate::recipe::source::SourceSpec;
use crate::recipe::step::StepSpec;
use crate::recipe::template::{self, Variable};
use crate::recipe::value::Text;
use crate::recipe::{Recipe, RemoteEntry, Spec, order};
use crate::sandbox::layout;

const MAX_MATRIX: usize = 4096;

/// A position in [`Plan::nodes`].
pub(crate) type NodeId = usize;

#[derive(Debug, Default)]
pub struct Request {
    /// Empty for the recipe's default.
    pub targets: Vec<String>,
    pub params: Vec<(String, String)>,
    pub matrix: Vec<(String, Vec<String>)>,
}

pub(crate) struct Step {
    pub(crate) spec: StepSpec,
    pub(crate) view: View,
    /// As the step sees them.
    pub(crate) host_paths: Vec<PathBuf>,
    /// It uses `host.cpu`, so it may build for this processor.
    pub(crate) is_keyed_by_cpu: bool,
}

pub(crate) enum Work {
    Source { source: Box<PathSource>, place: String },
    Step(Box<Step>),
}

/// A source or step, with one set of values for the params that it uses.
pub(crate) struct Node {
    pub(crate) name: String,
    /// Those that it uses, itself or through its inputs.
    pub(crate) params: BTreeMap<String, String>,
    /// Those of `params` that the matrix varies, as `NAME=VALUE`.
    pub(crate) variant: Vec<String>,
    pub(crate) label: StepLabel,
    pub(crate) work: Work,
}

impl Node {
    pub(crate) fn step(&self) -> Option<&Step> {
        match &self.work {
            Work::Step(step) => Some(step),
            Work::Source { .. } => None,
        }
    }

    pub(crate) fn place(&self) -> &str {
        match &self.work {
            Work::Step(step) => &step.view.place,
            Work::Source { place, .. } => place,
        }
    }

    pub(crate) fn base(&self) -> Option<NodeId> {
        self.step()?.view.base
    }

    pub(crate) fn runtime(&self) -> &[NodeId] {
        self.step().map_or(&[], |step| &step.view.runtime)
    }

    pub(crate) fn dependencies(&self) -> impl Iterator<Item = NodeId> {
        self.step().into_iter().flat_map(|step| step.view.dependencies())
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
    pub(crate) project: PathBuf,
    pub remotes: Vec<RemoteEntry>,
    pub warnings: Vec<String>,
}

impl Plan {
    /// Runs the probes that the targets need, and examines their tools.
    pub fn new(recipe: &Recipe, request: &Request, host: &Host) -> Checked<Self> {
        let probes = Probes::new(recipe, host);
        let mut planner = Planner {
            recipe,
            request,
            host,
            nodes: Vec::new(),
            ids: HashMap::new(),
            warnings: BTreeSet::new(),
        };
        let mut targets = Vec::new();
        let mut remotes: Vec<RemoteEntry> = Vec::new();
        for given in combinations(request)? {
            let mut scope = Scope::new(&probes, given)?;
            let (settings, _) = scope.read(|reader| recipe.settings(reader))?;
            for target in planner.add_targets(&mut scope, &settings.name, settings.default)? {
                if !targets.contains(&target) {
                    targets.push(target);
                }
            }
            for remote in settings.remotes {
                if remotes.iter().all(|known| known.url != remote.url) {
                    remotes.push(remote);
                }
            }
        }
        let Planner { nodes, warnings, .. } = planner;
        let declared = nodes.iter().filter_map(Node::step).flat_map(|step| &step.spec.tools);
        let toolbox = Toolbox::examine(declared, host, &recipe.folder)?;
        Ok(Self {
            nodes,
            targets,
            toolbox,
            project: recipe.folder.clone(),
            remotes,
            warnings: warnings.into_iter().collect(),
        })
    }

    /// Keeps a canonical path that mlb writes to out of every `path` source.
    pub fn leave_out(&mut self, path: &std::path::Path) {
        for node in &mut self.nodes {
            if let Work::Source { source, .. } = &mut node.work {
                source.leave_out.push(path.to_owned());
            }
        }
    }
}

/// The given params of each entry of the matrix.
fn combinations(request: &Request) -> Checked<Vec<BTreeMap<&str, &str>>> {
    let mut entries = vec![
        request
            .params
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
            .collect::<BTreeMap<_, _>>(),
    ];
    for (name, values) in &request.matrix {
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
    request: &'a Request,
    host: &'a Host,
    nodes: Vec<Node>,
    /// Entries of a matrix share a node that uses none of the params in which they differ.
    ids: HashMap<(usize, BTreeMap<String, String>), NodeId>,
    warnings: BTreeSet<String>,
}

impl Planner<'_> {
    fn roots(&self, default: Option<Vec<Text>>) -> Checked<Vec<usize>> {
        let recipe = self.recipe;
        let roots = match default {
            _ if !self.request.targets.is_empty() => {
                self.request.targets.iter().map(|name| recipe.position(name)).collect()
            }
            Some(names) => names
                .iter()
                .map(|name| recipe.position(&name.text).map_err(|mistake| mistake.at(&name.span)))
                .collect(),
            None => recipe.unused_steps(),
        }?;
        if roots.is_empty() {
            return Err(Mistake::new(
                "the recipe has no default target",
                "name a target, or add a [step.NAME] with a `run`",
            ));
        }
        Ok(roots)
    }

    fn add_targets(
        &mut self,
        scope: &mut Scope,
        project: &str,
        default: Option<Vec<Text>>,
    ) -> Checked<Vec<NodeId>> {
        let recipe = self.recipe;
        let roots = self.roots(default)?;
        let needed = order::dependencies_first(recipe, &roots, |definition| {
            scope.read(|reader| definition.read(reader))
        })?;
        let mut ids: HashMap<&str, NodeId> = HashMap::new();
        for (position, spec, used) in needed {
            let name = &recipe.definitions[position].name;
            let mut params = scope.values(&used);
            for reference in spec.references() {
                params.extend(self.nodes[ids[reference.text.as_str()]].params.clone());
            }
            let id = *self.ids.entry((position, params.clone())).or_insert(self.nodes.len());
            if id == self.nodes.len() {
                let work = match spec {
                    Spec::Source(spec) => self.source(name, *spec)?,
                    Spec::Step(spec) => self.step(name, *spec, &used, &ids)?,
                };
                self.nodes.push(self.node(project, name, params, work));
            }
            ids.insert(&name.text, id);
        }
        Ok(roots.iter().map(|root| ids[recipe.definitions[*root].name.text.as_str()]).collect())
    }

    fn node(
        &self,
        project: &str,
        name: &Text,
        params: BTreeMap<String, String>,
        work: Work,
    ) -> Node {
        let varied = self
            .request
            .matrix
            .iter()
            .filter_map(|(name, _)| Some(format!("{name}={}", params.get(name)?)));
        let values: String =
            params.iter().map(|(name, value)| format!("{name}={value}\0")).collect();
        let label = StepLabel {
            project: project.into(),
            step: name.text.clone(),
            variant: FileId::of(values.as_bytes()),
        };
        Node { name: name.text.clone(), variant: varied.collect(), params, label, work }
    }

    fn source(&self, name: &Text, spec: SourceSpec) -> Checked<Work> {
        let SourceSpec { path, include, exclude, gitignore } = spec;
        let project = self.recipe.folder.clone();
        let found =
            std::fs::canonicalize(self.host.locate(&path.text, &project)).map_err(|error| {
                let message =
                    format!("cannot read {:?} for the source `{}`: {error}", path.text, name.text);
                path.mistake(
                    message,
                    "name a file or folder; a relative path starts at the recipe's folder",
                )
            })?;
        let leave_out = vec![self.recipe.file.clone()];
        let source = PathSource {
            name: name.text.clone(),
            path: found,
            project,
            include,
            exclude,
            gitignore,
            leave_out,
        };
        Ok(Work::Source { source: Box::new(source), place: layout::default_place(&name.text) })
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
        Ok(Work::Step(Box::new(Step { spec, view, host_paths, is_keyed_by_cpu })))
    }
}
