//! Running the user's own command among a plan's trees: `mlb run` and `mlb shell`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use mlb_fetchers::ImageConfig;
use mlb_store::{Cancel, Derivation, FailedBuild, Isolation, Output, Remote, Store};

use crate::error::{Diagnostic, Failure, Result};
use crate::host::Host;
use crate::host::gpus::Gpus;
use crate::host::info::HostInfo;
use crate::key::{KeyResolver, KeyedStep};
use crate::options::Options;
use crate::plan::view::View;
use crate::plan::{NodeId, Plan, Step, StepKind, Work};
use crate::recipe::step::StepSpec;
use crate::recipe::value::Text;
use crate::report::{Event, Reporter, Status, StepReport};
use crate::runner::{
    Build, BuildSpec, Checkouts, Command, InteractiveCommand, ResolvedInputs, Share, Slots,
    StepRunner,
};
use crate::sandbox::{Confinement, UserStreams};
use crate::tiers::{Binding, CacheTiers, Content, Reach};

enum Purpose {
    /// `mlb run`: use a target, from this folder of the caller's.
    Use(PathBuf),
    /// `mlb shell`: be where a step's script would start.
    Start,
    /// `mlb shell --failed`: be where the script ended. The path is that of the kept folder.
    FailedBuild(FailedBuild, PathBuf),
}

pub struct InteractiveRun {
    node: NodeId,
    purpose: Purpose,
}

/// The user's command and terminal.
pub struct Call<'a> {
    /// If this is empty, a shell is started.
    pub command: &'a [String],
    pub user_streams: &'a UserStreams,
    pub on_event: &'a (dyn Fn(Event) + Sync),
}

impl Plan {
    /// A user may want to look around in a step without having its secrets.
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
        plan.targets = plan.nodes[node].content_inputs().collect();
        plan.drop_absent_secrets(node, host);
        let ancestors = plan.ancestors(node);
        plan.passed_over = (0..plan.nodes.len()).filter(|id| !ancestors.contains(id)).collect();
        Ok(Self { node, purpose: Purpose::Start })
    }

    /// Enters the step that failed last, among those that `name` stands for. The plan need not be run.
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
        plan.nodes[self.node].title.clone()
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
        let (cancel, reporter, info) =
            (Cancel::default(), Reporter::new(call.on_event), HostInfo::new(host));
        let node = &plan.nodes[self.node];
        let tiers = CacheTiers::new(
            (store, remotes),
            vec![node.label.clone()],
            options,
            &reporter,
            &cancel,
        );
        let runner = StepRunner::new(
            &tiers,
            (&info, &plan.toolbox, &plan.gpus),
            &plan.project,
            options,
            &reporter,
        );
        let found = steps
            .iter()
            .enumerate()
            .filter_map(|(id, step)| Some((id, step.whole_output.clone()?)));
        let mut outputs: BTreeMap<_, _> = found.collect();
        let here = steps.iter().filter_map(|step| step.checkout.clone());
        let mut checkouts: Checkouts =
            here.map(|checkout| (checkout.tree.id(), checkout)).collect();

        let step = match (&self.purpose, node.step()) {
            (Purpose::Start | Purpose::FailedBuild(..), Some(step)) => step.clone(),
            _ => step_that_uses(plan, self.node),
        };
        let (confinement, claim) = match &self.purpose {
            Purpose::FailedBuild(record, folder) => {
                let busy =
                    || Failure::new("another shell is in what it left; use that one, or end it");
                let claim = store.claim_failed_build(record, folder)?.ok_or_else(busy)?;
                let is_lazy = options.lazy && runner.sandboxes.can_read_lazily();
                let reach = if is_lazy { Reach::Readable } else { Reach::Here };
                restore_inputs(
                    (plan, &step),
                    record,
                    (&tiers, reach),
                    &mut outputs,
                    &mut checkouts,
                )?;
                let is_unconfined = record.isolation == Isolation::Unconfined;
                (
                    if is_unconfined { Confinement::None } else { Confinement::Namespaces },
                    Some(claim),
                )
            }
            _ => (runner.sandboxes.confinement()?, None),
        };
        let mut inputs = ResolvedInputs::gather(&step, plan, |id| &outputs[&id]);
        if !inputs.trees().iter().all(|tree| checkouts.contains_key(tree)) {
            return Err(Failure::new(
                "a tree that it needs is no longer in the store; run the step again",
            ));
        }
        let keyed = if let Purpose::Use(_) = self.purpose {
            inputs.config = ImageConfig::of(&outputs[&self.node].own).unwrap_or(inputs.config);
            KeyedStep::bare(Derivation::default().key())
        } else {
            let (machine, states) = (&runner, &runner.states);
            KeyResolver {
                plan,
                host: &info,
                store,
                machine,
                states,
                cluster: None,
                confinement: options.confinement,
            }
            .resolve(&step, |id| &outputs[&id], false)?
        };
        let share =
            Slots::new(Share::of_this_machine(plan.gpus.count()), None).take((&step.spec).into());
        let spec = BuildSpec::new((plan, self.node), step, keyed, inputs, options);
        let mut build = Build::new(&runner, &spec, &checkouts, share, confinement);
        build.is_callers_command = matches!(self.purpose, Purpose::Use(_));
        let call = InteractiveCommand { command: call.command, user_streams: call.user_streams };
        match &self.purpose {
            Purpose::Use(folder) => Command::new(&build)?.run_as_caller(folder, &call),
            _ => Command::new(&build)?
                .run_in_place_of_script(claim.as_ref().map(|(kept, _)| &**kept), &call),
        }
    }
}

/// `mlb run` works like a step that has the target's layers as inputs and extends its image, if it has
/// one. Nobody takes that step's output.
fn step_that_uses(plan: &Plan, target: NodeId) -> Step {
    let (base, mut inputs) = (plan.image_under(target), plan.layers(target, false));
    inputs.retain(|layer| Some(*layer) != base);
    inputs.reverse();
    let view = View::of_command(base, inputs);
    let user = Some(Text { text: "0:0".into(), span: 0..0 });
    let spec =
        StepSpec { network: base.is_some(), user, gpus: plan.gpus.count(), ..StepSpec::default() };
    Step { kind: StepKind::Passthrough, spec, view, ..Step::default() }
}

/// A failed build is entered with the inputs that it had, whatever has been edited since.
fn restore_inputs(
    (plan, step): (&Plan, &Step),
    record: &FailedBuild,
    (tiers, reach): (&CacheTiers, Reach),
    outputs: &mut BTreeMap<NodeId, Output>,
    checkouts: &mut Checkouts,
) -> Result<(), Failure> {
    for id in step.keyed_by() {
        let changed = || Failure::new("it has other inputs than when it failed; run it again");
        let output = record.inputs.get(&plan.qualified_label(id)).ok_or_else(changed)?;
        // An input that the step read lazily is on a remote.
        let bound = Binding::new(output.clone(), Status::Local);
        let is_read = step
            .view
            .base
            .iter()
            .chain(&step.view.root)
            .chain(&step.view.mounted)
            .any(|it| *it == id);
        if is_read
            && let Content::Here(found) =
                tiers.fetch(&(&plan.nodes[id]).into(), &bound, None, reach)?
        {
            checkouts.extend(found.checkout.map(|checkout| (output.own.tree, checkout)));
        }
        outputs.insert(id, output.clone());
    }
    Ok(())
}
