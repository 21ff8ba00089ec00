//! Planning a step with `install`: the lists of packages that it takes, and how it builds packages.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use mlb_fetchers::package_name;

use super::{Draft, Planner, Values};
use crate::error::Result;
use crate::plan::scope::Scope;
use crate::plan::source::{Content, Destination, Pinned};
use crate::plan::{Installation, NodeId, PackageBuild, Step, StepKind};
use crate::recipe::source::{Ecosystem, Origin, PackagesSpec, PypiSpec, SourceSpec};
use crate::recipe::step::{InstallSpec, StepSpec};
use crate::recipe::value::Text;
use crate::recipe::variable::Variable;
use crate::sandbox::layout;

/// A `pypi` or `conda` source. It gets a node for each kind of environment that installs it.
pub(super) struct Source<'a> {
    pub(super) name: &'a Text,
    pub(super) packages: PackagesSpec,
    pub(super) lock: bool,
    pub(super) values: Values,
}

type Ids<'n> = HashMap<&'n str, NodeId>;
/// The definitions above a step: those that have a node, and those that it could install.
type Known<'k> = (&'k Ids<'k>, &'k HashMap<&'k str, Source<'k>>);

fn is_conda(packages: &PackagesSpec) -> bool {
    matches!(packages.ecosystem, Ecosystem::Conda { .. })
}

impl Planner<'_> {
    /// `used` are the variables in the step's definition.
    pub(super) fn install(
        &mut self,
        scope: &Scope,
        name: &Text,
        mut spec: StepSpec,
        known: Known,
        used: &BTreeSet<Variable>,
    ) -> Result<Step> {
        let InstallSpec { sources, build, packages } =
            *spec.install.take().expect("the step has `install`");
        let mut step = Step { pool: None, ..self.step(name, spec, None, known.0)? };
        let base = step.spec.extends.clone();
        if let Some(image) = base.as_ref().filter(|_| step.view.is_image()) {
            let remedy = "make it the step's `root`; only a venv or a conda prefix can be extended";
            return Err(image
                .diagnostic(format!("`{}` is an image, and no environment", image.text), remedy));
        }
        let sources = self.lists(scope, (name, &step), &sources, known)?;

        let mut plan_build = |mut spec: StepSpec, needs: &[Text]| -> Result<PackageBuild> {
            spec.inputs.retain(|input| base.as_ref().is_none_or(|base| base.text != input.text));
            spec.inputs.splice(0..0, base.clone());
            spec.cache = true;
            spec.place = Some(name.with(layout::PACKAGE_OUTPUT));
            let own = self.step(name, spec, None, known.0)?;
            let secret_values = scope.secrets_of(&name.text, used);
            Ok(PackageBuild {
                step: Step { kind: StepKind::Script, pool: None, secret_values, ..own },
                needs: needs.iter().map(|need| package_name(&need.text)).collect(),
            })
        };
        let plain =
            StepSpec { root: build.root.clone(), host_packages: true, ..StepSpec::default() };
        let (plain, default) = (plan_build(plain, &[])?.step, plan_build(build, &[])?);
        let mut own_builds = BTreeMap::new();
        for package in packages {
            let build = plan_build(package.build, &package.needs)?;
            if own_builds.insert(package_name(&package.name.text), build).is_some() {
                return Err(package
                    .name
                    .diagnostic("this package has another table", "join the two"));
            }
        }
        own_builds.values().for_each(|build| step.take_in(&build.step));
        step.add_inputs(sources.iter().copied());
        step.kind = StepKind::Install(
            Installation { sources, plain, default, packages: own_builds }.into(),
        );
        Ok(step)
    }

    /// The nodes for the `names` in a step's `install`. conda's come first, as they bring the Python.
    fn lists(
        &mut self,
        scope: &Scope,
        step: (&Text, &Step),
        names: &[Text],
        known: Known,
    ) -> Result<Vec<NodeId>> {
        let (ids, installable) = known;
        let source_of = |name: &Text| installable.get(&*name.text);
        let of_conda =
            Vec::from_iter(names.iter().filter_map(source_of).filter(|it| is_conda(&it.packages)));
        let mut conda = Vec::new();
        for source in &of_conda {
            conda.push(self.list(
                scope,
                source,
                source.packages.clone(),
                Destination::default(),
                ids,
            )?);
        }
        let mut others = Vec::new();
        for name in names {
            match source_of(name) {
                Some(source) if is_conda(&source.packages) => {}
                Some(source) => {
                    let destination = self.destination(step, &conda, &source.packages)?;
                    others.push(self.list(
                        scope,
                        source,
                        source.packages.clone(),
                        destination,
                        ids,
                    )?);
                }
                None if self.plan.nodes[ids[&*name.text]].is_image() => {
                    return Err(name.diagnostic(
                        format!("`{}` is an image", name.text),
                        "make it the step's `root`",
                    ));
                }
                None => others.push(ids[&*name.text]),
            }
        }
        // As with `conda env create`, a file's Python packages come along.
        let mut along = Vec::new();
        for (source, id) in of_conda.into_iter().zip(&conda) {
            if self.leaves_python_packages(*id, &others) {
                let packages = PackagesSpec {
                    ecosystem: Ecosystem::Pypi(PypiSpec::default()),
                    ..source.packages.clone()
                };
                let destination = self.destination(step, &conda, &packages)?;
                along.push(self.list(scope, source, packages, destination, ids)?);
            }
        }
        Ok([conda, along, others].concat())
    }

    /// Whether the file of a conda source has Python packages that none of the `others` takes.
    fn leaves_python_packages(&self, conda: NodeId, others: &[NodeId]) -> bool {
        let source = |id: &NodeId| self.plan.nodes[*id].pinned();
        let Some(own @ Pinned { content: Content::Loaded(upstream), .. }) = source(&conda) else {
            return false;
        };
        upstream.python_packages_left_out().is_some()
            && !others.iter().filter_map(source).any(|other| other.takes_pip_list_of(own))
    }

    fn list(
        &mut self,
        scope: &Scope,
        source: &Source,
        packages: PackagesSpec,
        destination: Destination,
        ids: &Ids,
    ) -> Result<NodeId> {
        let definition = source.name.text.clone();
        let is_own_kind = is_conda(&packages) == is_conda(&source.packages);
        let name = if is_own_kind { definition.clone() } else { format!("{definition}:pip") };
        let spec = SourceSpec {
            name: source.name.clone(),
            origin: Origin::Packages(packages),
            lock: source.lock,
        };
        let work = self.source(spec, Some(destination), ids)?;
        self.add_node(
            scope,
            Draft { label: name.clone(), name, definition, values: source.values.clone(), work },
        )
    }

    /// Where a step puts Python packages. The lists of conda packages tell its Python without any
    /// download, so a base is looked into only if a script has made it.
    fn destination(
        &self,
        (name, step): (&Text, &Step),
        conda: &[NodeId],
        packages: &PackagesSpec,
    ) -> Result<Destination> {
        let nodes = &self.plan.nodes;
        let bases = Vec::from_iter(std::iter::successors(step.view.base, |id| nodes[*id].base()));
        let installation = |id: &NodeId| nodes[*id].step()?.installation();
        let names_python =
            matches!(&packages.ecosystem, Ecosystem::Pypi(it) if it.python.is_some());
        let is_scripted =
            !names_python && bases.last().is_some_and(|first| installation(first).is_none());
        let scripted = bases.iter().find(|id| is_scripted && installation(id).is_none());
        let below = bases.iter().rev().filter_map(installation).flat_map(|it| &it.sources);
        let below = below.filter(|id| nodes[**id].pinned().is_some_and(Pinned::is_of_conda));
        let onto = Vec::from_iter(scripted.into_iter().chain(below).chain(conda).copied());
        if onto.is_empty() && bases.is_empty() {
            return Err(name.diagnostic(
                format!("`{}` installs Python packages, and has no Python", name.text),
                "add a source such as conda = [\"python=3.12\"] to `install`, or make the step extend a venv",
            ));
        }
        Ok(Destination {
            name: Vec::from_iter(onto.iter().map(|id| step.view.name_of(&nodes[*id]))).join(" "),
            has_python_of_host: scripted.is_some_and(|id| self.plan.image_under(*id).is_none()),
            onto,
        })
    }
}

impl Step {
    fn add_inputs(&mut self, inputs: impl Iterator<Item = NodeId>) {
        for id in inputs.filter(|id| Some(*id) != self.view.base) {
            for list in [&mut self.view.inputs, &mut self.view.mounted] {
                list.extend((!list.contains(&id)).then_some(id));
            }
        }
    }

    /// A package's build runs within the step, which therefore needs and sees all that the build does.
    fn take_in(&mut self, build: &Step) {
        self.add_inputs(build.view.dependencies());
        self.host_paths.extend(build.host_paths.iter().cloned());
        self.tool_ids.extend(build.tool_ids.clone());
        let (own, theirs) = (&mut self.spec, &build.spec);
        own.tools.extend(theirs.tools.iter().cloned());
        own.secrets.extend(theirs.secrets.iter().cloned());
        own.host_packages |= theirs.host_packages;
        own.network |= theirs.network;
        own.cpus = own.cpus.max(theirs.cpus);
        own.memory = own.memory.max(theirs.memory);
        own.gpus = own.gpus.max(theirs.gpus);
    }
}
