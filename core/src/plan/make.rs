//! Making a plan, and checking that the machines have the tools and GPUs that its steps declare.

use std::collections::BTreeSet;

use super::machines::Cluster;
use super::planner::Planner;
use super::sites::Sites;
use super::{Node, Plan, Request, Step, secrets};
use crate::error::{Diagnostic, Result};
use crate::host::Host;
use crate::host::gpus::Gpus;
use crate::host::tools::Toolbox;
use crate::recipe::Recipe;
use crate::recipe::sharing::Sharing;
use crate::recipe::value::Text;

impl Plan {
    /// Runs the probes that the targets need, and examines their tools. With a `cluster`, it waits
    /// for the jobs that do so on the nodes.
    pub fn new(
        recipe: &Recipe,
        request: &Request,
        host: &Host,
        cluster: Option<&dyn Cluster>,
    ) -> Result<Self> {
        Self::make(recipe, request, host, cluster).map_err(|diagnostic| recipe.settle(diagnostic))
    }

    /// The recipe's remotes and trusted keys. Planning for a cluster needs them beforehand.
    pub fn sharing_of(recipe: &Recipe, request: &Request, host: &Host) -> Result<Sharing> {
        let sites = Sites::new(recipe, host, None);
        let sharing =
            Planner::new(recipe, request, host, &sites).and_then(|mut it| it.sharing(request));
        sharing.map_err(|diagnostic| recipe.settle(diagnostic))
    }

    fn make(
        recipe: &Recipe,
        request: &Request,
        host: &Host,
        cluster: Option<&dyn Cluster>,
    ) -> Result<Self> {
        let sites = Sites::new(recipe, host, cluster);
        let mut planner = Planner::new(recipe, request, host, &sites)?;
        if request.all_sources {
            planner.add_all_sources(request)?;
        } else {
            let position = |name: &String| match recipe.position(name) {
                Err(_) if recipe.is_dockerfile => Err(Diagnostic::new(
                    format!("`{name}` is no target, since a Dockerfile has only one"),
                    "name a context with --context DIR, and a stage with --target NAME",
                )),
                found => found,
            };
            let named: Vec<_> = request.targets.iter().map(position).collect::<Result<_>>()?;
            planner.add_matrix(&request.params, &request.matrix, &named)?;
        }
        let Planner { mut plan, mut warnings, .. } = planner;
        for (position, own) in plan.recipes.iter().enumerate() {
            own.locking
                .check(&Vec::from_iter(plan.nodes.iter().filter(|it| it.recipe == position)))?;
        }

        let tools: BTreeSet<_> = plan.declared_tools().map(|(id, _)| id.to_owned()).collect();
        plan.sites = sites.finish(&plan.nodes, &tools)?;
        let has_local_steps = plan.buildable().any(|(_, step)| step.pool.is_none());
        let local_tools = tools.iter().filter(|_| has_local_steps).map(String::as_str);
        plan.toolbox = Toolbox::examine(local_tools, host, recipe.folder());
        plan.check_machines()?;
        plan.gpus = plan.local_gpus(host)?;
        warnings.extend(plan.toolbox.warnings());
        plan.warnings = warnings.into_iter().collect();

        let cache_folders = plan.recipes.iter().flat_map(|it| it.caches.values());
        let cache_folders = cache_folders.filter_map(|cache| cache.path.as_ref());
        let mut private = secrets::files(recipe, &plan.nodes, host)?;
        private.extend(cache_folders.filter_map(|folder| mlb_store::resolve(folder).ok()));
        private.iter().for_each(|path| plan.leave_out(path));
        Ok(plan)
    }

    fn buildable(&self) -> impl Iterator<Item = (&Node, &Step)> {
        let nodes = self.nodes.iter().enumerate().filter(|(id, _)| !self.passed_over.contains(id));
        let steps = nodes.filter_map(|(_, node)| Some((node, node.step()?)));
        steps.filter(|(_, step)| step.imported().is_none())
    }

    /// An imported step's tools are those that its tree links to, so they count only where a step on
    /// the host sees that tree.
    fn declared_tools(&self) -> impl Iterator<Item = (&str, &Text)> {
        let steps = || self.buildable().map(|(_, step)| step);
        let on_host = steps().filter(|step| step.view.image().is_none());
        let seen = on_host.flat_map(|step| step.view.visible());
        steps()
            .chain(seen.filter_map(|id| self.nodes[id].step()))
            .flat_map(|step| step.spec.tools.iter().map(|tool| (step.tool_id(&tool.text), tool)))
    }

    fn check_machines(&self) -> Result<()> {
        if self.sites.is_empty() {
            return self
                .declared_tools()
                .try_for_each(|(id, tool)| self.toolbox.require(id, &tool.span, ""));
        }
        for (node, step) in self.buildable() {
            let facts = self.site_of(step).map(|site| &site.facts);
            let (toolbox, place) = match facts {
                None => (&self.toolbox, ""),
                Some(facts) if facts.sees_project => (&facts.toolbox, " on the nodes"),
                Some(facts) => (&facts.toolbox, " on the nodes, which do not see the checkout"),
            };
            step.spec.tools.iter().try_for_each(|tool| {
                toolbox.require(step.tool_id(&tool.text), &tool.span, place)
            })?;
            if step.spec.gpus > 0 && facts.is_some_and(|facts| facts.gpu.is_none()) {
                let name = &node.definition;
                return Err(Diagnostic::new(
                    format!("`{name}` has gpus, and a job that asked for one found none"),
                    "check `[slurm.gpu]`, and the nodes' driver",
                ));
            }
        }
        Ok(())
    }

    fn local_gpus(&self, host: &Host) -> Result<Gpus> {
        let local = self.buildable().filter(|(_, step)| step.pool.is_none());
        let wanted = local.map(|(node, step)| (step.spec.gpus, &node.definition));
        let Some((most @ 1.., name)) = wanted.max() else { return Ok(Gpus::default()) };
        let gpus = Gpus::examine(host)?;
        if gpus.count() < most {
            return Err(Diagnostic::new(
                format!("`{name}` has gpus = {most}, and this machine offers {}", gpus.count()),
                "run it on another, or check the driver and CUDA_VISIBLE_DEVICES",
            ));
        }
        Ok(gpus)
    }
}
