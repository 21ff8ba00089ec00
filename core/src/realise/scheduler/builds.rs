//! Starting the steps that have to run.

use mlb_fetchers::ImageConfig;

use super::{Scheduler, Task};
use crate::build::{Input, Materials};
use crate::plan::view::place_as_input;
use crate::plan::{NodeId, Step};
use crate::realise::Event;
use crate::realise::context::Outcome;
use crate::realise::slots::Slots;
use crate::realise::state::Phase;

impl Scheduler<'_, '_> {
    fn materials(&self, step: &Step) -> Option<Materials> {
        let view = &step.view;
        let checkout = |id: NodeId| self.states[id].checkout().cloned();
        let optional = |id: Option<NodeId>| id.map_or(Some(None), |id| checkout(id).map(Some));
        let input = |&id: &NodeId| {
            let (node, checkout) = (&self.nodes[id], checkout(id)?);
            Some(Input { id, place: place_as_input(node), is_image: node.is_image(), checkout })
        };
        let needed = |id: &NodeId| (self.nodes[*id].name.clone(), self.output_of(*id).own.clone());
        let config_of = |id: NodeId| ImageConfig::of(&self.output_of(id).own);
        Some(Materials {
            base: optional(view.base)?,
            root: optional(view.root)?,
            inputs: view.mounted.iter().map(input).collect::<Option<_>>()?,
            runtime: view.runtime.iter().map(needed).collect(),
            base_config: view.base.and_then(config_of),
            config: view.image().and_then(config_of).unwrap_or_default(),
        })
    }

    /// Where no script can run in an image, that is said before any other script has run in vain.
    fn refuse_images(&mut self, about_to_run: NodeId) {
        let Some(refusal) = self.context.refusal_of_images() else { return };
        let due = (0..self.nodes.len()).filter(|id| self.states[*id].phase == Phase::ToBuild);
        let is_doomed = |id: &NodeId| {
            self.states[*id].phase != Phase::Ended
                && self.nodes[*id].step().is_some_and(Step::runs_in_image)
        };
        if let Some(doomed) = due.chain(self.context.plan.dependents(about_to_run)).find(is_doomed)
        {
            self.fail(doomed, refusal);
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
        if step.runs_a_command() {
            self.refuse_images(id);
        }
        if self.is_stopping()
            || self.states[id].phase == Phase::Ended
            || !self.slots().have_room_for(&step.spec)
        {
            return;
        }
        let Some(materials) = self.materials(step) else { return };
        let lock = match context.store.try_lock_key(resolved.key) {
            Ok(Some(lock)) => lock,
            Ok(None) => {
                self.is_waiting_for_key = true;
                if !std::mem::replace(&mut self.states[id].was_seen_waiting, true) {
                    (context.on_event)(Event::Waiting { title: &node.title() });
                }
                return;
            }
            Err(error) => return self.fail(id, error.into()),
        };
        let share = self.slots().take(&step.spec);
        self.states[id].share = share;
        let may_reuse = step.spec.cache && !self.must_rebuild(id);
        let reason = self.states[id].reason.clone();
        self.spawn(id, Task::Build, move |context| {
            let _lock = lock;
            if may_reuse && let Some(binding) = context.built_meanwhile(resolved.key)? {
                return Ok(Outcome::Bound(binding));
            }
            (context.on_event)(Event::Started { title: &node.title(), reason: reason.as_deref() });
            context.build(id, step, &resolved, materials, share)
        });
    }

    pub(super) fn slots(&mut self) -> &mut Slots {
        self.slots.get_or_insert_with(|| {
            Slots::new(self.context.options.jobs, self.context.plan.gpus.count())
        })
    }
}
