//! Making the nodes that the targets need, for each entry of a matrix.

mod dockerfile;
mod install;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use mlb_store::{FileId, StepLabel};

use super::imports::{ImportedResult, ImportedSteps, is_shown_as};
use super::locking::{self, Locking};
use super::scope::Scope;
use super::sites::Sites;
use super::source::{self, Content, Destination, Pinned};
use super::view::View;
use super::{Axis, MatrixEntry, Node, NodeId, Plan, PlannedRecipe, Request, Step, StepKind, Work};
use crate::error::{Diagnostic, Result};
use crate::host::Host;
use crate::recipe::expression;
use crate::recipe::files::RecipeFile;
use crate::recipe::names::unqualified;
use crate::recipe::param::is_set_by;
use crate::recipe::reader::Reader;
use crate::recipe::sharing::Sharing;
use crate::recipe::source::{Origin, SourceSpec};
use crate::recipe::step::StepSpec;
use crate::recipe::value::Text;
use crate::recipe::variable::Variable;
use crate::recipe::{Recipe, Spec, order};
use crate::sandbox::layout;

const MAX_MATRIX: usize = 4096;

/// The params that the request sets, for each entry of the matrix.
fn combinations<'a>(
    params: &'a [(String, String)],
    matrix: &'a [Axis],
) -> Result<Vec<BTreeMap<&'a str, &'a str>>> {
    let mut entries = vec![
        params
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
            .collect::<BTreeMap<_, _>>(),
    ];
    for (name, values) in matrix {
        if entries.iter().any(|entry| entry.contains_key(name.as_str())) {
            return Err(Diagnostic::new(
                format!("`{name}` is given twice"),
                format!("give all its values in one --matrix {name}=A,B"),
            ));
        }
        if entries.len() * values.len() > MAX_MATRIX {
            return Err(Diagnostic::new(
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

/// The package sources among these definitions that steps install, and that nothing uses otherwise.
fn only_installed<'s>(
    recipe: &Recipe,
    specs: impl Iterator<Item = (&'s Text, &'s Spec)> + Clone,
) -> BTreeSet<String> {
    let installed = specs.clone().flat_map(|(_, spec)| spec.installed());
    let mut names = BTreeSet::from_iter(installed.map(|name| name.text.clone()));
    for (name, spec) in specs {
        if names.is_empty() {
            break;
        }
        recipe
            .seen_by(recipe.definition(&name.text), spec)
            .iter()
            .for_each(|seen| _ = names.remove(&seen.text));
        if !matches!(spec, Spec::Source(source) if source.installable().is_some()) {
            names.remove(&name.text);
        }
    }
    names
}

/// The params and host facts that a definition uses.
#[derive(Clone)]
struct Values {
    params: BTreeMap<String, String>,
    is_fixed: bool,
    used: BTreeSet<Variable>,
}

/// A node, without what follows from its dependencies.
struct Draft {
    name: String,
    definition: String,
    /// The name under which its earlier results are filed.
    label: String,
    values: Values,
    work: Work,
}

impl Draft {
    fn part_of(step: &Text, part: &str, values: &Values, work: Work) -> Self {
        let name = format!("{}:{part}", step.text);
        // A fixed source has one pin, but a Dockerfile has several under one name.
        let values = Values { is_fixed: false, ..values.clone() };
        Self { label: name.clone(), name, definition: step.text.clone(), values, work }
    }
}

pub(super) struct Planner<'a> {
    pub(super) plan: Plan,
    pub(super) warnings: BTreeSet<String>,
    recipe: &'a Recipe,
    host: &'a Host,
    sites: &'a Sites<'a>,
    request: &'a Request,
    imported: &'a ImportedSteps,
    /// Only the sources of a Dockerfile are planned, as for `mlb lock`.
    is_pinning: bool,
    /// Entries of a matrix share a node that uses none of the params in which they differ.
    ids: HashMap<(String, BTreeMap<String, String>), NodeId>,
    targets: BTreeSet<NodeId>,
    entry: CurrentEntry,
}

/// The entry of the matrix that is being planned.
#[derive(Default)]
struct CurrentEntry {
    axes: Vec<Axis>,
    /// Where a Dockerfile stands for the recipe, the request's params are its `ARG`s.
    build_args: BTreeMap<String, String>,
    /// The Dockerfile steps that are being expanded. One that comes up again is in a cycle.
    expanding: Vec<String>,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        recipe: &'a Recipe,
        request: &'a Request,
        host: &'a Host,
        sites: &'a Sites,
    ) -> Result<Self> {
        let mut recipes = Vec::new();
        for (position, file) in recipe.files.iter().enumerate() {
            let mut own = recipe.definitions.iter().filter(|it| it.file == position);
            recipes.push(PlannedRecipe {
                folder: file.folder.clone(),
                file: file.path.clone(),
                prefix: file.prefix.clone(),
                locking: Locking::new(recipe, position, request)?,
                caches: Default::default(),
                has_pypi_source: own.any(|it| it.is_pypi_source()),
            });
        }
        Ok(Self {
            plan: Plan { recipes, project: recipe.folder().into(), ..Plan::default() },
            warnings: BTreeSet::new(),
            recipe,
            host,
            sites,
            request,
            imported: &request.given,
            is_pinning: request.all_sources,
            ids: HashMap::new(),
            targets: BTreeSet::new(),
            entry: CurrentEntry::default(),
        })
    }

    /// The file that has the definition of this name.
    fn file_of(&self, name: &Text) -> &'a RecipeFile {
        &self.recipe.files[self.recipe.definition(&name.text).file]
    }

    fn locking_of(&self, name: &Text) -> &Locking {
        &self.plan.recipes[self.recipe.definition(&name.text).file].locking
    }

    fn scope<'s>(&mut self, given: BTreeMap<&'s str, &'s str>) -> Result<Scope<'s>>
    where
        'a: 's,
    {
        if !self.recipe.is_dockerfile {
            return Scope::new(self.sites, given);
        }
        self.entry.build_args =
            given.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Scope::new(self.sites, BTreeMap::new())
    }

    /// The recipe's remotes and trusted keys, for the first entry of the matrix.
    pub(super) fn sharing(&mut self, request: &Request) -> Result<Sharing> {
        let recipe = self.recipe;
        let first =
            combinations(&request.params, &request.matrix)?.into_iter().next().unwrap_or_default();
        Ok(self.scope(first)?.read(|reader| recipe.sharing(reader))?.0)
    }

    /// Plans each pinned source, for every combination of the `choices` that it depends on.
    pub(super) fn add_all_sources(&mut self, request: &Request) -> Result<()> {
        let recipe = self.recipe;
        let mut scope = self.scope(combinations(&request.params, &[])?.remove(0))?;
        // The settings may need a param that only the loop below supplies.
        self.plan.sharing.add(
            scope
                .read(|reader| recipe.settings(reader))
                .map(|(settings, _)| settings.sharing)
                .unwrap_or_default(),
        );
        let unexpanded =
            recipe.definitions.iter().map(|it| Ok((&it.name, it.read_unexpanded()?.0)));
        let unexpanded: Vec<_> = unexpanded.collect::<Result<_>>()?;
        let only_installed =
            only_installed(recipe, unexpanded.iter().map(|(name, spec)| (*name, spec)));
        // Whether all the pins that a name can have are planned.
        let mut are_complete = BTreeMap::new();
        for (position, (definition, (name, spec))) in
            recipe.definitions.iter().zip(&unexpanded).enumerate()
        {
            let is_source = definition.is_locked_source()? && !only_installed.contains(&name.text);
            if !is_source && !definition.is_dockerfile() && !definition.is_install() {
                continue;
            }
            let (mut axes, is_closed) = locking::axes(self.recipe, position)?;
            axes.retain(|(name, _)| {
                request.params.iter().all(|(given, _)| !is_set_by(name, given))
            });
            // The pins of an environment may depend on the steps below it.
            self.is_pinning = !definition.is_install();
            self.add_matrix(&request.params, &axes, &[position])?;
            for name in spec.installed().iter().chain([*name]) {
                *are_complete.entry(&name.text).or_insert(true) &= is_closed;
            }
        }
        for (name, is_complete) in are_complete {
            if is_complete && request.params.is_empty() && !recipe.is_dockerfile {
                self.plan.recipes[recipe.definition(name).file].locking.note_complete(name);
            }
        }
        let plan = &mut self.plan;
        plan.targets =
            (0..plan.nodes.len()).filter(|id| plan.nodes[*id].pinned().is_some()).collect();
        let needed = BTreeSet::from_iter(plan.targets.iter().flat_map(|id| plan.ancestors(*id)));
        let is_idle = |id: &NodeId| !needed.contains(id) && plan.nodes[*id].pinned().is_none();
        plan.passed_over = (0..plan.nodes.len()).filter(is_idle).collect();
        Ok(())
    }

    /// Plans the `named` targets, or else the recipe's default, for each entry of the matrix.
    pub(super) fn add_matrix(
        &mut self,
        params: &[(String, String)],
        matrix: &[Axis],
        named: &[usize],
    ) -> Result<()> {
        let recipe = self.recipe;
        for given in combinations(params, matrix)? {
            let values = matrix
                .iter()
                .map(|(name, _)| (name.clone(), given[name.as_str()].to_owned()))
                .collect();
            let mut scope = self.scope(given)?;
            let (settings, _) = scope.read(|reader| recipe.settings(reader))?;
            let takes_unused = named.is_empty() && settings.default.is_none();
            let roots = match settings.default {
                _ if !named.is_empty() => Ok(named.to_vec()),
                Some(names) => names
                    .iter()
                    .map(|name| {
                        recipe.position(&name.text).map_err(|diagnostic| diagnostic.at(&name.span))
                    })
                    .collect(),
                None => recipe.unused_steps(),
            }?;
            if roots.is_empty() {
                return Err(Diagnostic::new(
                    "the recipe has no default target",
                    "name a target, or add a [step.NAME] with a `run`",
                ));
            }
            self.sites.project_name.replace(settings.name);
            self.entry.axes = matrix.to_vec();
            let ids = self.add_definitions(&mut scope, &roots)?;
            self.add_caches(&mut scope)?;
            let names = roots.iter().map(|root| recipe.definitions[*root].name.text.as_str());
            let targets: Vec<_> = names.filter_map(|name| ids.get(name).copied()).collect();
            targets.iter().for_each(|id| self.add_target(*id));
            self.plan.entries.push(MatrixEntry { values, targets });
            self.plan.sharing.add(settings.sharing);
            if takes_unused {
                // The default is the steps that nothing uses, and what a Dockerfile uses is known only now.
                let parts =
                    self.plan.nodes.iter().filter(|node| {
                        node.step().is_some_and(|step| step.instruction().is_some())
                    });
                let used: BTreeSet<_> = parts.flat_map(Node::dependencies).collect();
                self.targets.retain(|target| !used.contains(target));
                self.plan.targets.retain(|target| !used.contains(target));
            }
        }
        Ok(())
    }

    /// Reads the cache settings of each recipe. One without a node may lack values for its params, but the
    /// folders that it spells out still have to stay out of `path` sources.
    fn add_caches(&mut self, scope: &mut Scope) -> Result<()> {
        let planned = BTreeSet::from_iter(self.plan.nodes.iter().map(|it| it.recipe).chain([0]));
        for (file, PlannedRecipe { folder, caches, .. }) in self.plan.recipes.iter_mut().enumerate()
        {
            let read = |reader: &mut Reader| self.recipe.caches(file, reader);
            let (own, _) =
                if planned.contains(&file) { scope.read(read) } else { Reader::unexpanded(read) }?;
            for (name, mut cache) in own {
                cache.path = cache.path.map(|it| self.host.locate(&it.to_string_lossy(), folder));
                caches.insert(name, cache);
            }
        }
        Ok(())
    }

    fn add_target(&mut self, id: NodeId) {
        if self.targets.insert(id) {
            self.plan.targets.push(id);
        }
    }

    /// Plans the definitions and all that they name, and gives the node of each.
    fn add_definitions(
        &mut self,
        scope: &mut Scope,
        roots: &[usize],
    ) -> Result<HashMap<&'a str, NodeId>> {
        let recipe = self.recipe;
        let mut needed = order::dependencies_first(recipe, roots, |definition| {
            let name = &definition.name;
            match self.imported.find(name, scope.given())?.filter(|_| definition.is_step) {
                Some(step) => {
                    let (spec, result) = step.spec(name, self.imported)?;
                    Ok((
                        Spec::Step(spec.into()),
                        (BTreeSet::new(), step.params.clone(), Some(result)),
                    ))
                }
                None => {
                    let (gpus, _) = scope.read(|reader| definition.gpus(reader))?;
                    let pool = self.sites.pool_of(definition.is_step.then_some(&name.text), gpus);
                    let (spec, used) =
                        scope.read_for(pool.as_ref(), |reader| definition.read(reader))?;
                    scope.note_arguments(definition, pool.as_ref(), &used)?;
                    let params = scope.values(&used);
                    Ok((spec, (used, params, None)))
                }
            }
        })?;
        // To pin a Dockerfile's bases and downloads, the steps below it are not needed.
        if self.is_pinning && roots.iter().any(|root| recipe.definitions[*root].is_step) {
            needed.retain(|(position, ..)| roots.contains(position));
        }
        let specs =
            needed.iter().map(|(position, spec, _)| (&recipe.definitions[*position].name, spec));
        let only_installed = only_installed(recipe, specs);
        let (mut ids, mut installable) = (HashMap::<&str, NodeId>::new(), HashMap::new());
        for (position, spec, (used, params, imported)) in needed {
            let name = &recipe.definitions[position].name;
            let values = Values {
                is_fixed: used.is_empty() && params.is_empty(),
                params,
                used: used.clone(),
            };
            let work = match spec {
                Spec::Source(spec) => {
                    if let Some(packages) = spec.installable() {
                        let (packages, values) = (packages.clone(), values.clone());
                        installable.insert(
                            &*name.text,
                            install::Source { name, packages, lock: spec.lock, values },
                        );
                    }
                    if only_installed.contains(&name.text) && !roots.contains(&position) {
                        continue;
                    }
                    self.source(*spec, None, &ids)?
                }
                Spec::Step(spec) if spec.install.is_some() => Work::Step(
                    self.install(scope, name, *spec, (&ids, &installable), &used)?.into(),
                ),
                Spec::Step(mut spec) => match spec.dockerfile.take() {
                    None => Work::Step(self.step(name, *spec, imported, &ids)?.into()),
                    Some(_) if self.entry.expanding.contains(&name.text) => {
                        let message =
                            format!("the Dockerfile of `{}` names what depends on it", name.text);
                        return Err(name.diagnostic(message, "remove one of these links"));
                    }
                    Some(own) => {
                        self.entry.expanding.push(name.text.clone());
                        ids.extend(
                            self.expand_dockerfile(scope, name, *spec, &own, &values)?
                                .map(|id| (&*name.text, id)),
                        );
                        self.entry.expanding.pop();
                        continue;
                    }
                },
            };
            let [own, definition, label] = [(); 3].map(|()| name.text.clone());
            ids.insert(
                &name.text,
                self.add_node(scope, Draft { name: own, definition, label, values, work })?,
            );
        }
        Ok(ids)
    }

    fn add_node(&mut self, scope: &Scope, draft: Draft) -> Result<NodeId> {
        let Draft {
            mut name,
            definition,
            mut label,
            values: Values { mut params, mut is_fixed, used },
            mut work,
        } = draft;
        if let Work::Pinned(source) = &mut work {
            let mut redactor = scope.redactor(&used);
            self.entry
                .build_args
                .iter()
                .for_each(|(name, value)| redactor.add_variable(name, value));
            // A Dockerfile's download is named after its URL.
            name = redactor.clone().only_distinctive().text(&name);
            label.clone_from(&name);
            let passed =
                scope.passed(&used).chain(self.entry.build_args.values().map(String::as_str));
            source.hidden = source.declared.hidden_parts(redactor, &Vec::from_iter(passed));
        }
        if let Work::Step(step) = &mut work {
            step.secret_values = scope.secrets_of(&definition, &used);
            if step.runs_a_command() {
                step.used = used;
            }
        }
        for dependency in work.dependencies().map(|id| &self.plan.nodes[id]) {
            for (param, value) in &dependency.params {
                if params
                    .insert(param.clone(), value.clone())
                    .is_some_and(|own| !is_shown_as(&own, value))
                {
                    let message = format!(
                        "--from has `{}` for another `{param}` than `{name}` uses",
                        dependency.name
                    );
                    return Err(Diagnostic::new(
                        message,
                        format!("pass the same -p {param}=VALUE as the job that built it"),
                    ));
                }
            }
            is_fixed &= dependency.is_fixed;
        }
        // Two downloads of a Dockerfile may differ only in what their names do not show.
        let identity = match &work {
            Work::Pinned(source) => {
                format!("{name} {}", source.hidden.apply(source.declared.spec()).digest())
            }
            _ => name.clone(),
        };
        let id = *self.ids.entry((identity, params.clone())).or_insert(self.plan.nodes.len());
        if id < self.plan.nodes.len() {
            return Ok(id);
        }
        let show = |(name, value): (&String, &String)| (name.clone(), scope.shown(name, value));
        let shown: BTreeMap<_, _> = params.iter().map(show).collect();
        let variant = self.entry.axes.iter().filter_map(|(name, values)| {
            let (param, value) = params.iter().find(|(param, _)| is_set_by(param, name))?;
            let shown = &shown[param];
            // Entries that differ only in a secret still need names of their own.
            let is_twin = |other: &String| other != value && scope.shown(param, other) == *shown;
            let number = values.iter().position(|other| other == value).unwrap_or(0) + 1;
            let number =
                if values.iter().any(is_twin) { number.to_string() } else { String::new() };
            Some(format!("{name}={shown}{number}"))
        });
        let variant: Vec<_> = variant.collect();
        let mut title = name.clone();
        if !variant.is_empty() {
            title += &format!("[{}]", variant.join(","));
        }
        if let Some(summary) = work.step().and_then(|step| step.instruction()?.summary()) {
            title += &format!(" {summary}");
        }
        // The label is the one that the node has when its own recipe is run.
        let recipe = self.recipe.definition(&definition).file;
        let own = |name: &str| {
            name.strip_prefix(&self.recipe.files[recipe].prefix).unwrap_or(name).to_owned()
        };
        let values = BTreeMap::from_iter(shown.iter().map(|(name, value)| (own(name), value)));
        let values =
            String::from_iter(values.iter().map(|(name, value)| format!("{name}={value}\0")));
        let label = StepLabel {
            project: self.sites.project_of(recipe),
            step: own(&label),
            variant: FileId::of(values.as_bytes()),
        };
        let place = match &work {
            Work::Step(step) => step.view.place.clone(),
            Work::Pinned(source) if source.declared.is_image() => layout::ROOT.into(),
            _ => layout::default_place(unqualified(&definition)),
        };
        self.plan.nodes.push(Node {
            name,
            definition,
            recipe,
            title,
            place,
            variant,
            params,
            shown_params: shown,
            is_fixed,
            label,
            work,
        });
        Ok(id)
    }

    /// With a `destination`, the source is planned as a list that a step installs.
    fn source(
        &self,
        spec: SourceSpec,
        destination: Option<Destination>,
        ids: &HashMap<&str, NodeId>,
    ) -> Result<Work> {
        let (recipe, host) = (self.file_of(&spec.name), self.host);
        let (container, inside) = self
            .recipe
            .container_of(&spec)
            .map(|(name, inside)| (ids[name.text.as_str()], inside.into()))
            .unzip();
        let SourceSpec { name, origin, lock } = spec;
        let declared = match origin {
            Origin::Path(spec) => {
                return Ok(Work::Path(Box::new(source::path(&name, *spec, recipe, host)?)));
            }
            Origin::Declared(declared) => declared,
            Origin::Packages(spec) => {
                source::packages(&name, spec, (inside, destination.as_ref()), recipe, host)?
            }
        };
        let onto = destination.map(|destination| destination.onto).unwrap_or_default();
        let content = match container {
            Some(container) => Content::InSource(container),
            None if !onto.is_empty() => Content::InProject,
            None => Content::Loaded(source::load(&name, &declared, recipe)?.into()),
        };
        Ok(Work::Pinned(Box::new(Pinned {
            declared,
            content,
            hidden: Default::default(),
            is_locked: lock,
            span: name.span,
            onto,
        })))
    }

    fn step(
        &mut self,
        name: &Text,
        spec: StepSpec,
        imported: Option<ImportedResult>,
        ids: &HashMap<&str, NodeId>,
    ) -> Result<Step> {
        let (definition, nodes) = (self.recipe.definition(&name.text), &self.plan.nodes);
        let own = (name, definition.file, &*self.file_of(name).prefix);
        let view = View::new(own, &spec, nodes, |name| ids[name.text.as_str()])?;
        let declared = spec.tools.iter().map(|it| (it.text.clone(), definition.tool_id(&it.text)));
        let of_trees = view.visible().rev().filter_map(|id| nodes[id].step());
        // Of two tools with one name, the step's own is taken, or else that of its first tree.
        let tool_ids = of_trees.flat_map(|step| step.tool_ids.clone()).chain(declared).collect();
        let pool = self.sites.pool_of(Some(&name.text), spec.gpus).filter(|_| imported.is_none());
        let mut host_paths = Vec::new();
        for written in &spec.host_paths {
            let path: PathBuf =
                self.host.locate(&written.text, &definition.names.folder).components().collect();
            if path.iter().any(|part| part == "..") || layout::would_be_covered_by(&path) {
                let message = format!("{:?} cannot be shown to a step", written.text);
                return Err(
                    written.diagnostic(message, "name the one folder that it needs, without `..`")
                );
            }
            if let (Err(error), None) = (path.metadata(), &pool) {
                return Err(written.diagnostic(
                    format!("cannot read the host's {}: {error}", path.display()),
                    "install it, or correct the path",
                ));
            }
            host_paths.push(path);
        }
        if spec.run.contains(expression::OPEN) {
            self.warnings.insert(format!(
                "`{}` has ${{{{ }}}} in its script, where it is not expanded; pass the value through `env`",
                name.text
            ));
        }
        let salt = self.locking_of(name).salt(&name.text).filter(|_| spec.network);
        let kind = match imported {
            Some(result) => StepKind::Imported(result),
            None if spec.has_script => StepKind::Script,
            None => StepKind::Passthrough,
        };
        Ok(Step { kind, spec, view, host_paths, salt, pool, tool_ids, ..Step::default() })
    }
}
