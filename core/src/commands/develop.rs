//! `mlb develop`: from a run's environment to one that runs outside mlb.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_fetchers::{
    Developed, Development, Fetcher, Installed, LocalProject, PackageList, package_name,
};
use mlb_store::{Cancel, FileId, Store, Tree};

use crate::error::{Diagnostic, Failure, Result};
use crate::host::Host;
use crate::plan::{NodeId, Plan, Step, Work};
use crate::report::Report;

pub struct Develop {
    target: NodeId,
    /// The canonical path at which the environment is to run.
    folder: String,
}

impl Plan {
    /// The steps that have made an environment, from the bottom.
    fn steps_of(&self, target: NodeId) -> impl Iterator<Item = &Step> {
        self.chain(target).into_iter().filter_map(|id| self.nodes[id].step())
    }

    /// The `path` sources that a node is made from.
    fn paths_below(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.ancestors(id).into_iter().filter(|id| matches!(self.nodes[*id].work, Work::Path(_)))
    }

    /// The lists of packages that an environment has taken, and the steps that may have given it a wheel
    /// of the user's.
    fn suppliers(&self, target: NodeId) -> impl Iterator<Item = NodeId> {
        let taken = self.steps_of(target).flat_map(|step| match step.installation() {
            Some(installation) => &installation.sources,
            None => &step.view.inputs,
        });
        taken.copied().filter(|id| {
            let node = &self.nodes[*id];
            node.is_list() || (node.step().is_some() && self.paths_below(*id).next().is_some())
        })
    }

    /// The user's folder that holds a `path` source's tree.
    fn folder_of(&self, id: NodeId) -> Option<&Path> {
        let Work::Path(source) = &self.nodes[id].work else { return None };
        if source.path.is_dir() { Some(&source.path) } else { source.path.parent() }
    }

    /// The user's folder in which a step starts.
    fn start_of(&self, step: &Step) -> Option<PathBuf> {
        step.view.mounted.iter().find_map(|id| {
            let inside =
                Path::new(&step.view.workdir).strip_prefix(step.view.place_of(*id, &self.nodes));
            Some(self.folder_of(*id)?.join(inside.ok()?).components().collect())
        })
    }
}

impl Develop {
    /// Makes a run of the plan bring in all that it takes to develop its target in a canonical `folder`.
    pub fn new(plan: &mut Plan, folder: &Path) -> Result<Self> {
        let target = plan.sole_target()?;
        if plan.nodes[target].is_image() {
            let message = format!("`{}` is an image, and no environment", plan.nodes[target].name);
            return Err(Diagnostic::new(message, "name a step with `install`, or use `mlb run`"));
        }
        let usable = folder.to_str().filter(|it| Development::is_usable_folder(it));
        let usable = usable.ok_or_else(|| {
            Diagnostic::new(
                format!("an environment cannot run in {}", folder.display()),
                "name a path without quotes, `\\`, `$` and `:` with --to",
            )
        })?;
        plan.also_wanted = plan.suppliers(target).collect();
        plan.leave_out(folder);
        Ok(Self { target, folder: usable.into() })
    }

    /// A digest of all that the environment follows from, if the run has found all that.
    pub fn digest(&self, plan: &Plan, report: &Report) -> Option<FileId> {
        let mut text = format!("{} {}\n", env!("CARGO_PKG_VERSION"), self.folder);
        for (id, (node, step)) in plan.nodes.iter().zip(&report.steps).enumerate() {
            node.step().is_none_or(|step| step.spec.cache).then_some(())?;
            let folder = plan.folder_of(id).unwrap_or(&plan.recipe_of(id).folder);
            // A pinned source counts by the keys of the steps that take it.
            let output =
                if step.is_pinned && id != self.target { None } else { Some(step.output?) };
            text += &format!("{output:?} {}\n", folder.display());
        }
        Some(FileId::of(text.as_bytes()))
    }

    /// `report` is that of a run which has succeeded.
    pub fn make(
        &self,
        (plan, report): (&Plan, &Report),
        (store, host): (&Store, &Host),
        cancel: &Cancel,
    ) -> Result<Developed, Failure> {
        let node = &plan.nodes[self.target];
        let environment = report.steps[self.target].checkout.as_ref();
        let others = Vec::from_iter(node.runtime().iter().map(|id| &plan.nodes[*id]));
        let is_hosts = |path: &Path| {
            plan.image_under(self.target).is_none()
                && path.exists()
                && !others.iter().any(|other| path.starts_with(&other.place))
        };
        let development = Development {
            environment: environment.expect("a run brings in its target"),
            place: &node.place,
            folder: &self.folder,
            is_hosts: &is_hosts,
            projects: &self.local_projects(plan, report, store)?,
        };
        let made = development.make(&Fetcher::new(store, &host.env, &plan.project, true, cancel));
        let context = format!("`{}` cannot run outside mlb", node.name);
        let mut developed = made.map_err(|error| Failure::from(error).within(context))?;
        developed.warnings.extend(others.iter().map(|other| {
            format!(
                "`{}` is not at {} outside mlb; `mlb run` has it there",
                other.name, other.place
            )
        }));
        Ok(developed)
    }

    /// Of two projects with one name, the later is the one that is installed.
    fn local_projects(
        &self,
        plan: &Plan,
        report: &Report,
        store: &Store,
    ) -> Result<Vec<LocalProject>, Failure> {
        let files_of = |id: NodeId| -> Result<Option<(PathBuf, Arc<Tree>)>, Failure> {
            let tree = report.steps[id].whole_output.as_ref().map(|it| store.listing(it.own.tree));
            Ok(plan.folder_of(id).map(Path::to_owned).zip(tree.transpose()?.flatten()))
        };
        let mut projects = Vec::new();
        for step in plan.steps_of(self.target).filter(|step| step.runs_a_command()) {
            for &id in &step.view.mounted {
                projects.extend(files_of(id)?.map(|(folder, tree)| LocalProject {
                    installed: Installed::From(step.view.place_of(id, &plan.nodes)),
                    folder: Some(folder.clone()),
                    sources: vec![(folder, tree)],
                }));
            }
        }
        for id in plan.suppliers(self.target) {
            let Some(checkout) = &report.steps[id].checkout else { continue };
            let Some(step) = plan.nodes[id].step() else {
                let list = PackageList::read(checkout)?;
                for package in &list.packages {
                    let Some((path, files)) = package.local_path().zip(list.folder_of(package))
                    else {
                        continue;
                    };
                    let folder = fs_err::canonicalize(plan.recipe_of(id).folder.join(path))?;
                    let (installed, sources) =
                        (Installed::Named(package.project()), vec![(folder.clone(), files.tree)]);
                    projects.push(LocalProject { installed, folder: Some(folder), sources });
                }
                continue;
            };
            let sources = plan.paths_below(id).filter_map(|id| files_of(id).transpose());
            let sources: Vec<_> = sources.collect::<Result<_, _>>()?;
            for (path, _) in checkout.tree.files() {
                let wheel = path.file_name().and_then(|it| it.to_str()?.strip_suffix(".whl"));
                projects.extend(wheel.and_then(|it| it.split('-').next()).map(|name| {
                    LocalProject {
                        installed: Installed::Named(package_name(name)),
                        folder: plan.start_of(step),
                        sources: sources.clone(),
                    }
                }));
            }
        }
        Ok(projects)
    }
}
