//! Starting the steps that have to run.

use super::Scheduler;
use crate::build::ResolvedInputs;
use crate::caches;
use crate::plan::NodeId;
use crate::realise::context::Outcome;
use crate::realise::slots::Slots;
use crate::realise::state::Phase;
use crate::realise::{Activity, Event, Task};

/// Many clusters limit the jobs that one user may queue.
const MAX_QUEUED: usize = 100;

impl Scheduler<'_, '_> {
    /// Where no script can run in an image, that is said before any other script has run in vain.
    fn refuse_images(&mut self, about_to_run: NodeId) {
        let Some(refusal) = self.context.refusal_of_images() else { return };
        let due = (0..self.nodes.len()).filter(|id| self.states[*id].phase == Phase::ToBuild);
        let is_doomed = |id: &NodeId| {
            self.states[*id].phase != Phase::Ended
                && self.nodes[*id]
                    .step()
                    .is_some_and(|step| step.runs_in_image() && step.pool.is_none())
        };
        if let Some(doomed) = due.chain(self.context.plan.dependents(about_to_run)).find(is_doomed)
        {
            self.fail(doomed, refusal);
        }
    }

    /// A step is going to run. Meanwhile its inputs are taken in, checked or fetched.
    pub(super) fn warm_up_for(&mut self, id: NodeId) {
        let (context, step) = (self.context, self.nodes[id].step());
        let has_script = step.is_some_and(|step| {
            step.runs_a_command() && step.spec.imported.is_none() && step.pool.is_none()
        });
        if has_script && !std::mem::replace(&mut self.is_warm, true) {
            self.threads.spawn(move || context.warm_up(id));
        }
    }

    /// The key is claimed only when the step can start at once, so nobody waits while holding a
    /// key or a slot.
    pub(super) fn start_build(&mut self, id: NodeId) {
        let (node, state) = (&self.nodes[id], &self.states[id]);
        let (Some(step), Some(resolved), true) =
            (node.step(), state.resolved.clone(), state.is_idle_in(Phase::ToBuild))
        else {
            return;
        };
        let context = self.context;
        let is_local = step.pool.is_none();
        if step.runs_a_command() && is_local {
            self.refuse_images(id);
        }
        if self.is_stopping()
            || self.states[id].phase == Phase::Ended
            || !if is_local { self.slots().have_room_for(&step.spec) } else { self.may_submit() }
        {
            return;
        }
        let tree_of = |id: NodeId| {
            let state = &self.states[id];
            let is_within_reach = state.checkout().is_some() || (!is_local && state.is_elsewhere);
            Some(state.bound().filter(|_| is_within_reach)?.output.own.tree)
        };
        let Some(mut materials) =
            ResolvedInputs::gather(step, self.nodes, |id| self.output_of(id), tree_of)
        else {
            return;
        };
        let lock = match context.store.try_lock_key(resolved.key) {
            Ok(Some(lock)) => lock,
            Ok(None) => {
                self.is_waiting_for_key = true;
                if !std::mem::replace(&mut self.states[id].was_seen_waiting, true) {
                    (context.on_event)(Event::Waiting {
                        title: &node.title(),
                        reason: "the same key is being built",
                    });
                }
                return;
            }
            Err(error) => return self.fail(id, error.into()),
        };
        let here = node.materials().filter_map(|id| self.states[id].checkout());
        let checkouts = here.map(|checkout| (checkout.tree.id(), checkout.clone())).collect();
        let share = if is_local { self.slots().take(&step.spec) } else { Default::default() };
        self.submitted += usize::from(!is_local);
        self.states[id].share = share;
        let may_reuse = step.spec.cache && !self.must_rebuild(id) && !self.states[id].must_run;
        let writers = self.cache_writers(id);
        materials.cache_writers =
            writers.iter().map(|(name, writer)| (name.clone(), writer.key)).collect();
        let reason = self.states[id].reason.clone();
        let provenance = context.provenance(id, &resolved, |id| self.states[id].supply());
        self.spawn(id, Activity::Build, move |context| {
            let _lock = lock;
            if may_reuse && let Some(binding) = context.built_meanwhile(resolved.key)? {
                return Ok(Outcome::Bound(binding));
            }
            for (name, writer) in writers.iter().filter(|(_, writer)| writer.can_run_again) {
                if !context.has_snapshot(&caches::left_by(name, writer.key))? {
                    return Ok(Outcome::Awaits(writer.id));
                }
            }
            let provenance = context.with_reason(id, &resolved, provenance, reason);
            context.notes().entry(id).or_default().reason.clone_from(&provenance.reason);
            (context.on_event)(Event::Started {
                title: &node.title(),
                reason: provenance.reason.as_deref(),
            });
            let task = Task {
                id,
                step,
                resolved: &resolved,
                materials,
                checkouts,
                share,
                provenance,
                may_reuse,
            };
            context
                .plan
                .executor
                .build(context, task)
                .map_err(|failure| context.with_omission(id, failure))
        });
    }

    /// Pushes come first, as they may hold the job's inputs.
    fn may_submit(&self) -> bool {
        let limit = self.context.options.jobs.map_or(MAX_QUEUED, |jobs| jobs.get() as usize);
        self.submitted < limit && self.uploads.is_empty() && !self.running.contains(&Activity::Push)
    }

    pub(super) fn slots(&mut self) -> &mut Slots {
        self.slots.get_or_insert_with(|| {
            Slots::new(self.context.options.jobs, self.context.plan.gpus.count())
        })
    }
}
