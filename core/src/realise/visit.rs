//! Running the user's own command among a plan's trees: `mlb run` and `mlb shell`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mlb_store::{Cancel, Checkout, FailedBuild, Isolation, Output, Presence, Remote, Store};

use super::context::Context;
use super::slots::Slots;
use super::state::Resolved;
use super::{Event, Options, StepReport};
use crate::build::{InteractiveCommand, ResolvedInputs, Share};
use crate::error::{Diagnostic, Result};
use crate::host::gpus::Gpus;
use crate::plan::view::View;
use crate::plan::{NodeId, Step, Work};
use crate::recipe::step::StepSpec;
use crate::recipe::value::Text;
use crate::sandbox::{Confinement, UserStreams, layout};
use crate::{Failure, Host, Plan};

enum Purpose {
    /// Use a target from the caller's folder.
    Use(PathBuf),
    /// Be where a step's script would start.
    Start,
    /// Be where it ended.
    FailedBuild(FailedBuild, PathBuf),
}

pub struct InteractiveRun {
    node: NodeId,
    purpose: Purpose,
}

/// What the caller brings along.
pub struct Call<'a> {
    /// If it is empty, a shell.
    pub command: &'a [String],
    pub user_streams: &'a UserStreams,
    pub on_event: &'a (dyn Fn(Event) + Sync),
}

impl Plan {
    /// One may want to look around without them.
    fn drop_absent_secrets(&mut self, id: NodeId, host: &Host) {
        if let Work::Step(step) = &mut self.nodes[id].work {
            step.spec.secrets.retain(|secret| secret.is_there(host, &self.project));
        }
    }

    /// The steps with a command that `name` stands for: one instruction, or a whole definition.
    fn commands_of(&self, name: &str) -> impl DoubleEndedIterator<Item = NodeId> {
        (0..self.nodes.len()).filter(move |id| {
            let node = &self.nodes[*id];
            node.step().is_some_and(Step::runs_a_command)
                && (name == node.name || name == node.definition)
        })
    }
}

impl InteractiveRun {
    /// Makes a run of the plan bring in its target, with all that this needs.
    pub fn of_target(plan: &mut Plan, host: &Host, folder: PathBuf) -> Result<Self> {
        let node = plan.sole_target()?;
        plan.also_wanted = plan.layers(node, false);
        if plan.image_under(node).is_some() {
            plan.gpus = Gpus::examine(host)?;
        }
        Ok(Self { node, purpose: Purpose::Use(folder) })
    }

    /// Makes a run of the plan bring in what a step sees, and not run that step.
    pub fn of_step(plan: &mut Plan, host: &Host, name: &str) -> Result<Self> {
        let node = plan.commands_of(name).next_back().ok_or_else(|| {
            Diagnostic::new(
                format!("`{name}` is neither a step with a script nor a RUN"),
                "name one; or look into an output with `mlb run TARGET -- sh`",
            )
        })?;
        plan.targets = plan.nodes[node].materials().collect();
        plan.drop_absent_secrets(node, host);
        let ancestors = plan.ancestors(node);
        plan.passed_over = (0..plan.nodes.len()).filter(|id| !ancestors.contains(id)).collect();
        Ok(Self { node, purpose: Purpose::Start })
    }

    /// Of the step that failed last, among those that `name` stands for. It needs no run.
    pub fn of_failure(plan: &mut Plan, host: &Host, store: &Store, name: &str) -> Option<Self> {
        store.failed_builds().ok()?.into_iter().find_map(|(failed_build, folder)| {
            let node =
                plan.commands_of(name).find(|id| plan.local_label(*id) == failed_build.label)?;
            plan.drop_absent_secrets(node, host);
            Some(Self { node, purpose: Purpose::FailedBuild(failed_build, folder) })
        })
    }

    /// Whether the command cannot see the host's processes, and so not the caller's job.
    pub fn has_own_processes(&self, plan: &Plan) -> bool {
        !matches!(self.purpose, Purpose::Use(_)) || plan.image_under(self.node).is_some()
    }

    pub fn title(&self, plan: &Plan) -> String {
        plan.nodes[self.node].title()
    }

    /// Gives the command's exit status. `steps` are from the plan's run, if it needed one.
    pub fn enter(
        &self,
        (plan, steps): (&Plan, &[StepReport]),
        (store, remotes): (&Store, &[Remote]),
        host: &Host,
        options: &Options,
        call: &Call,
    ) -> Result<i32, Failure> {
        let cancel = Cancel::default();
        let context = Context::new(plan, store, remotes, host, options, &cancel, call.on_event);
        let found = steps.iter().enumerate();
        let mut trees = Trees {
            outputs: found
                .clone()
                .filter_map(|(id, step)| Some((id, step.whole_output.clone()?)))
                .collect(),
            checkouts: found.filter_map(|(id, step)| Some((id, step.checkout.clone()?))).collect(),
        };
        let guest = InteractiveCommand { command: call.command, user_streams: call.user_streams };
        match (&self.purpose, plan.nodes[self.node].step()) {
            (Purpose::Use(folder), _) => context.use_target(self.node, &trees, folder, &guest),
            (Purpose::Start, Some(step)) => {
                context.enter_step(self.node, step, &trees, context.confinement()?, None, &guest)
            }
            (Purpose::FailedBuild(failed_build, folder), Some(step)) => context.enter_failed_build(
                self.node,
                step,
                (failed_build, folder),
                &mut trees,
                &guest,
            ),
            (_, None) => unreachable!("only steps have commands"),
        }
    }
}

struct Trees {
    outputs: BTreeMap<NodeId, Output>,
    checkouts: BTreeMap<NodeId, Checkout>,
}

impl Trees {
    fn materials(&self, plan: &Plan, step: &Step) -> Result<ResolvedInputs, Failure> {
        let checkout_of = |id| self.checkouts.get(&id).cloned();
        let gathered =
            ResolvedInputs::gather(step, &plan.nodes, |id| &self.outputs[&id], checkout_of);
        gathered.ok_or_else(|| {
            Failure::new("a tree that it needs is no longer in the store; run the step again")
        })
    }
}

impl Context<'_> {
    fn use_target(
        &self,
        id: NodeId,
        trees: &Trees,
        folder: &Path,
        guest: &InteractiveCommand,
    ) -> Result<i32, Failure> {
        let (plan, image) = (self.plan, self.plan.image_under(id));
        let mut placed = plan.layers(id, false);
        placed.retain(|layer| Some(*layer) != image);
        placed.reverse();
        // It is a step that extends the image, if there is one, and whose output nobody takes.
        let view = View {
            place: layout::ROOT.into(),
            base: image,
            inputs: placed.clone(),
            mounted: placed,
            ..View::default()
        };
        let gpus = &plan.gpus;
        let user = Some(Text { text: "0:0".into(), span: 0..0 });
        let spec = StepSpec { network: true, user, gpus: gpus.count(), ..StepSpec::default() };
        let share = Slots::new(None, gpus.count()).take(&spec);
        let step = Step {
            spec,
            view,
            host_paths: Vec::new(),
            is_keyed_by_cpu: false,
            secret_values: Default::default(),
            salt: None,
            part: None,
            pool: None,
            used: Default::default(),
        };
        let mut materials = trees.materials(plan, &step)?;
        if let Some(own) = mlb_fetchers::ImageConfig::of(&trees.outputs[&id].own) {
            materials.config = own;
        }
        let (derivation, action, tools) = <(mlb_store::Derivation, _, _)>::default();
        let resolved =
            Resolved { key: derivation.key(), derivation, action, tools, can_be_built: true };
        self.with_job(id, &step, &resolved, &materials, (share, self.confinement()?), |job| {
            job.host_guest(folder, guest)
        })
    }

    fn enter_step(
        &self,
        id: NodeId,
        step: &Step,
        trees: &Trees,
        confinement: Confinement,
        failed_build: Option<&Path>,
        guest: &InteractiveCommand,
    ) -> Result<i32, Failure> {
        let materials = trees.materials(self.plan, step)?;
        let resolved = self.resolve_step(step, |id| &trees.outputs[&id], false)?;
        let share: Share = Slots::new(None, self.plan.gpus.count()).take(&step.spec);
        self.with_job(id, step, &resolved, &materials, (share, confinement), |job| {
            job.admit_guest(failed_build, guest)
        })
    }

    /// With the inputs that it had then, whatever has been edited since.
    fn enter_failed_build(
        &self,
        id: NodeId,
        step: &Step,
        (failed_build, folder): (&FailedBuild, &Path),
        trees: &mut Trees,
        guest: &InteractiveCommand,
    ) -> Result<i32, Failure> {
        let nodes = &self.plan.nodes;
        let busy = || Failure::new("another shell is in what it left; use that one, or end it");
        let (written, _claim) =
            self.store.claim_failed_build(failed_build, folder)?.ok_or_else(busy)?;
        for input in step.keyed_by() {
            let changed = || Failure::new("it has other inputs than when it failed; run it again");
            let output = failed_build.inputs.get(&nodes[input].label.step).ok_or_else(changed)?;
            if let Presence::Whole(checkout) = self.store.checkout(output.own.tree)? {
                trees.checkouts.insert(input, checkout);
            }
            trees.outputs.insert(input, output.clone());
        }
        let confinement = match failed_build.isolation {
            Isolation::Unconfined => Confinement::None,
            _ => Confinement::Namespaces,
        };
        self.enter_step(id, step, trees, confinement, Some(&written), guest)
    }
}
