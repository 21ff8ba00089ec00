//! Running the user's own command among a plan's trees: `mlb run` and `mlb shell`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use mlb_store::{Cancel, Checkout, Isolation, Output, Presence, Remote, Scratch, Store};

use super::context::Context;
use super::slots::Slots;
use super::state::Resolved;
use super::{Event, Options, StepReport};
use crate::build::{Guest, Materials, Share};
use crate::host::gpus::Gpus;
use crate::mistake::{Checked, Mistake};
use crate::plan::view::View;
use crate::plan::{NodeId, Step};
use crate::recipe::step::StepSpec;
use crate::recipe::value::Text;
use crate::sandbox::{Attendance, Confinement, layout};
use crate::{Failure, Host, Plan};

enum Purpose {
    /// Use a target from the caller's folder.
    Use(PathBuf),
    /// Be where a step's script would start.
    Start,
    /// Be where it ended.
    Remains,
}

pub struct Visit {
    node: NodeId,
    purpose: Purpose,
}

/// What the caller brings along.
pub struct Call<'a> {
    /// If it is empty, a shell.
    pub command: &'a [String],
    pub attendance: &'a Attendance,
    pub on_event: &'a (dyn Fn(Event) + Sync),
}

impl Plan {
    /// The steps with a command that `name` stands for: one instruction, or a whole definition.
    fn commands_of(&self, name: Option<&str>) -> impl DoubleEndedIterator<Item = NodeId> {
        (0..self.nodes.len()).filter(move |id| {
            let node = &self.nodes[*id];
            node.step().is_some_and(Step::runs_a_command)
                && name.is_none_or(|name| name == node.name || name == node.definition)
        })
    }
}

impl Visit {
    /// Makes a run of the plan bring in its target, with all that this needs.
    pub fn of_target(plan: &mut Plan, host: &Host, folder: PathBuf) -> Checked<Self> {
        let node = plan.sole_target()?;
        plan.also_wanted = plan.layers(node, false);
        if plan.image_under(node).is_some() {
            plan.gpus = Gpus::examine(host)
                .map_err(|why| Mistake::new(why, "correct or remove that file"))?;
        }
        Ok(Self { node, purpose: Purpose::Use(folder) })
    }

    /// Makes a run of the plan bring in what a step sees, and not run that step.
    pub fn of_step(plan: &mut Plan, name: &str) -> Checked<Self> {
        let node = plan.commands_of(Some(name)).next_back().ok_or_else(|| {
            Mistake::new(
                format!("`{name}` is neither a step with a script nor a RUN"),
                "name one; or look into an output with `mlb run TARGET -- sh`",
            )
        })?;
        plan.targets = plan.nodes[node].materials().collect();
        let ancestors = plan.ancestors(node);
        plan.passed_over = (0..plan.nodes.len()).filter(|id| !ancestors.contains(id)).collect();
        Ok(Self { node, purpose: Purpose::Start })
    }

    /// Of the step that failed last, among those that `name` or else the plan has. It needs no run.
    pub fn of_failure(plan: &Plan, store: &Store, name: Option<&str>) -> Option<Self> {
        let kept_at = |id| Some((store.remains(&plan.local_label(id))?.1, id));
        let (_, node) = plan.commands_of(name).filter_map(kept_at).max()?;
        Some(Self { node, purpose: Purpose::Remains })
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
        let guest = Guest { command: call.command, attendance: call.attendance };
        match (&self.purpose, plan.nodes[self.node].step()) {
            (Purpose::Use(folder), _) => context.use_target(self.node, &trees, folder, &guest),
            (Purpose::Start, Some(step)) => {
                context.enter_step(self.node, step, &trees, context.confinement()?, None, &guest)
            }
            (Purpose::Remains, Some(step)) => {
                context.enter_remains(self.node, step, &mut trees, &guest)
            }
            (_, None) => unreachable!("only steps have commands"),
        }
    }
}

struct Trees {
    outputs: BTreeMap<NodeId, Output>,
    checkouts: BTreeMap<NodeId, Checkout>,
}

impl Trees {
    fn materials(&self, plan: &Plan, step: &Step) -> Result<Materials, Failure> {
        let checkout_of = |id| self.checkouts.get(&id).cloned();
        let gathered = Materials::gather(step, &plan.nodes, |id| &self.outputs[&id], checkout_of);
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
        folder: &std::path::Path,
        guest: &Guest,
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
            salt: None,
            part: None,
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
        remains: Option<&Scratch>,
        guest: &Guest,
    ) -> Result<i32, Failure> {
        let materials = trees.materials(self.plan, step)?;
        let resolved = self.resolve_step(step, |id| &trees.outputs[&id], false)?;
        let share: Share = Slots::new(None, self.plan.gpus.count()).take(&step.spec);
        self.with_job(id, step, &resolved, &materials, (share, confinement), |job| {
            job.admit_guest(remains, guest)
        })
    }

    /// With the inputs that it had then, whatever has been edited since.
    fn enter_remains(
        &self,
        id: NodeId,
        step: &Step,
        trees: &mut Trees,
        guest: &Guest,
    ) -> Result<i32, Failure> {
        let (nodes, label) = (&self.plan.nodes, self.plan.local_label(id));
        let gone = || Failure::new("what it left is gone, or another shell is in it");
        let (remains, _) = self.store.remains(&label).ok_or_else(gone)?;
        for input in step.keyed_by() {
            let changed =
                || Failure::new("its inputs are named otherwise than when it failed; run it again");
            let output = remains.inputs.get(&nodes[input].name).ok_or_else(changed)?;
            if let Presence::Whole(checkout) = self.store.checkout(output.own.tree)? {
                trees.checkouts.insert(input, checkout);
            }
            trees.outputs.insert(input, output.clone());
        }
        let confinement = match remains.isolation {
            Isolation::Unconfined => Confinement::None,
            _ => Confinement::Namespaces,
        };
        let folder = self.store.take_remains(&label)?.ok_or_else(gone)?;
        let status = self.enter_step(id, step, trees, confinement, Some(&folder), guest);
        self.store.keep_remains(&label, &remains, folder)?;
        status
    }
}
