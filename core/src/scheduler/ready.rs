//! Finding out what a node can do next, and starting its task once there is room.

use std::collections::BTreeMap;

use super::Scheduler;
use super::messages::{Action, Ancestor, BuildTask, CacheWriter, Task};
use super::state::{NodeState, Phase};
use crate::caches::kind::Kind;
use crate::dockerfile::action::{self, RunMount};
use crate::options::{Mode, Options};
use crate::plan::{NodeId, Work};
use crate::report::{Activity, Status};
use crate::runner::Demand;
use crate::sandbox::Access;
use crate::tiers::Reach;

/// Many clusters limit the jobs that one user may queue.
const MAX_JOBS: usize = 100;

/// The tasks in one queue need the same room, so if the first cannot start, none can.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Queue {
    Snapshot,
    LookUp,
    Wait,
    /// Downloads from a remote.
    Fetch,
    /// Downloads from a source's own server.
    Acquire,
    LocalBuild(Demand),
    ClusterBuild,
    Push,
}

impl Scheduler<'_> {
    pub(super) fn queue_of(&self, id: NodeId, activity: Activity) -> Queue {
        match (activity, self.plan.nodes[id].step()) {
            (Activity::Snapshot, _) => Queue::Snapshot,
            (Activity::LookUp, _) => Queue::LookUp,
            (Activity::Wait, _) => Queue::Wait,
            (Activity::Fetch, _) => Queue::Fetch,
            (Activity::Acquire, _) => Queue::Acquire,
            (Activity::Build, Some(step)) if step.pool.is_none() => {
                Queue::LocalBuild((&step.spec).into())
            }
            (Activity::Build, _) => Queue::ClusterBuild,
            (Activity::Push, _) => Queue::Push,
        }
    }

    fn has_room_in(&self, queue: Queue) -> bool {
        let running = |queue| self.running.get(&queue).copied().unwrap_or(0);
        match queue {
            Queue::Snapshot => running(queue) < 4,
            Queue::LookUp => running(queue) < 16,
            Queue::Wait => running(queue) < 64,
            // A transfer uses every core, so more at once would only take memory.
            Queue::Fetch => running(queue) < 2,
            Queue::Acquire => running(queue) < 8,
            Queue::LocalBuild(demand) => self.slots.have_room_for(demand),
            // Pushes come first, as they may hold the job's inputs.
            Queue::ClusterBuild => {
                let limit = self.options.jobs.map_or(MAX_JOBS, |jobs| jobs.get() as usize);
                running(queue) < limit && self.uploads.is_empty() && running(Queue::Push) == 0
            }
            // Pushes go one by one and in order, so that a layer finds its base on the remote.
            Queue::Push => running(queue) == 0,
        }
    }

    /// Moves a node on as far as that takes no task, or else queues its task.
    pub(super) fn review(&mut self, id: NodeId) {
        if self.is_stopping || self.states[id].is_busy {
            return;
        }
        if let Some(ending) = self.ending_of_input(id) {
            return self.end(id, if ending == Status::Missing { ending } else { Status::Skipped });
        }
        if let Some(activity) = self.next_activity(id) {
            self.ready.entry(self.queue_of(id, activity)).or_default().insert(id);
        } else if self.states[id].phase == Phase::Unresolved && !self.is_blocked(id) {
            let is_step = self.plan.nodes[id].step().is_some();
            self.outbox.push_back((id, if is_step { Action::DeriveKey } else { Action::FindPin }));
        }
    }

    /// How a dependency has ended that the node cannot do without.
    fn ending_of_input(&self, id: NodeId) -> Option<Status> {
        let (node, ending) = (&self.plan.nodes[id], |id| self.input(id).ending);
        match self.states[id].phase {
            _ if !self.states[id].has_ended_input => None,
            Phase::Unresolved => node
                .dependencies()
                .filter(|id| self.input(*id).known_output().is_none())
                .find_map(ending),
            Phase::ToBuild => node.content_inputs().find_map(ending),
            _ => None,
        }
    }

    fn input(&self, id: NodeId) -> &NodeState {
        #[cfg(test)]
        self.looks.set(self.looks.get() + 1);
        &self.states[id]
    }

    /// Whether the node waits for a dependency's output or, to be built, for its files.
    fn is_blocked(&mut self, id: NodeId) -> bool {
        let (node, state) = (&self.plan.nodes[id], &self.states[id]);
        // A job takes its inputs from the remote. A dry run downloads no list of packages, and then
        // finds that list's source missing.
        let remote_will_do =
            node.step().map_or(self.options.mode == Mode::DryRun, |step| step.pool.is_some());
        let blocks = |id: &NodeId| match self.input(*id) {
            input if state.phase == Phase::Unresolved => input.known_output().is_none(),
            input => !input.bound().is_some_and(|bound| {
                bound.checkout.is_some() || (remote_will_do && input.is_on_remote)
            }),
        };
        // Dependencies tend to finish in the plan's order, so the search starts with the last.
        let blocker = state.blocker.filter(blocks).or_else(|| match state.phase {
            Phase::Unresolved => node.dependencies().rfind(blocks),
            _ => node.content_inputs().rfind(blocks),
        });
        self.states[id].blocker = blocker;
        blocker.is_some()
    }

    /// What is needed of a node's files, if they matter.
    fn need_of(&self, id: NodeId) -> Option<Reach> {
        let (state, Options { mode, download, needs_folders, lazy, .. }) =
            (&self.states[id], self.options);
        let to_read = match mode {
            Mode::DryRun => Reach::Anywhere,
            _ if *lazy => Reach::Readable,
            _ => Reach::Here,
        };
        let is_wanted = self.wanted.contains(&id);
        let by_caller = match is_wanted {
            true if !download || *mode == Mode::DryRun => Some(Reach::Anywhere),
            true if *needs_folders && mode.writes() => Some(Reach::Folder),
            true if *needs_folders || self.plan.export.is_some() => Some(Reach::Here),
            true => Some(to_read),
            false => (*mode == Mode::Pull).then_some(Reach::Here),
        };
        let by_local_builds = (state.local_users > 0).then_some(to_read);
        let by_jobs = (state.cluster_users > 0).then_some(Reach::Anywhere);
        by_caller.max(by_local_builds).max(by_jobs)
    }

    /// The task that the node could start now, given room.
    fn next_activity(&mut self, id: NodeId) -> Option<Activity> {
        let (work, state) = (&self.plan.nodes[id].work, &self.states[id]);
        match (state.phase, work) {
            _ if state.is_busy => None,
            (Phase::Unresolved, Work::Path(_)) => Some(Activity::Snapshot),
            (Phase::ToLookUp, _) => Some(Activity::LookUp),
            (Phase::ToWait, _) => Some(Activity::Wait),
            (Phase::Bound, _) => {
                let need = self.need_of(id)?;
                let is_on_remote = state.is_on_remote && need == Reach::Anywhere;
                let is_done = state.checkout().map_or(is_on_remote, |it| need.is_met_by(it));
                (!is_done).then_some(Activity::Fetch)
            }
            (Phase::ToBuild, Work::Step(_)) => (!self.is_blocked(id)).then_some(Activity::Build),
            (Phase::ToBuild, _) => (!self.is_blocked(id)).then_some(Activity::Acquire),
            (Phase::Unresolved | Phase::Ended, _) => None,
        }
    }

    /// Starts the task of the earliest node that has room. Snapshots and look-ups start at once.
    /// Other tasks wait for all reviews, and builds for all checks, as those may show them to be in vain.
    pub(super) fn start_task(&mut self) -> Option<(NodeId, Action)> {
        while !self.is_stopping && !self.must_stop {
            let may_start = |queue: Queue| {
                (queue <= Queue::LookUp || self.to_review.is_empty())
                    && (queue <= Queue::Acquire || self.to_check.is_empty())
                    && self.has_room_in(queue)
            };
            let open = self.ready.iter().filter(|(queue, _)| may_start(**queue));
            let Some((id, queue)) =
                open.filter_map(|(queue, ids)| Some((*ids.first()?, *queue))).min()
            else {
                break;
            };
            self.ready.get_mut(&queue)?.remove(&id);
            // The node may have changed since it was queued, and has then been reviewed again.
            if let Some(activity) =
                self.next_activity(id).filter(|activity| self.queue_of(id, *activity) == queue)
            {
                self.states[id].is_busy = true;
                *self.running.entry(queue).or_default() += 1;
                return Some((id, Action::Start(self.task(id, activity, queue))));
            }
        }
        if !self.has_room_in(Queue::Push) {
            return None;
        }
        let (id, upload) = self.uploads.pop_front()?;
        *self.running.entry(Queue::Push).or_default() += 1;
        Some((id, Action::Start(Task::Push(upload))))
    }

    fn task(&mut self, id: NodeId, activity: Activity, queue: Queue) -> Task {
        if let Queue::LocalBuild(demand) = queue {
            self.states[id].share = self.slots.take(demand);
        }
        let state = &self.states[id];
        match activity {
            Activity::Snapshot => Task::Snapshot,
            Activity::LookUp => Task::LookUp { ancestors: self.ancestors_to_reconsider(id) },
            Activity::Fetch => Task::Fetch(self.need_of(id).unwrap_or(Reach::Here)),
            Activity::Acquire => Task::Acquire,
            Activity::Wait => Task::Wait,
            _ => {
                let is_cached = self.plan.nodes[id].step().is_some_and(|step| step.spec.cache);
                let may_reuse = is_cached && !self.must_rebuild(id) && !state.must_run;
                Task::Build(BuildTask {
                    share: state.share,
                    may_reuse,
                    cache_writers: self.cache_writers(id),
                })
            }
        }
    }

    /// All that a step depends on, if an earlier run in this store built any of it.
    fn ancestors_to_reconsider(&self, id: NodeId) -> Vec<Ancestor> {
        if self.must_rebuild(id) || !self.states[id].has_own_ancestor {
            return Vec::new();
        }
        let describe = |id: NodeId| {
            let state = &self.states[id];
            Ancestor {
                id,
                output: self.output_of(id).clone(),
                key: state.keyed.as_ref().map(|keyed| keyed.key),
                is_own: state.is_own(),
            }
        };
        self.plan.ancestors(id).into_iter().map(describe).collect()
    }

    /// The id and access of each cache mount of a `RUN`, whether that writes to it, and its kind.
    fn cache_mounts(&self, id: NodeId) -> impl Iterator<Item = (&String, Access, bool, Kind)> {
        let mounts = match self.states[id].keyed.as_ref().and_then(|keyed| keyed.action.as_ref()) {
            Some(action::Action::Run(run)) => &run.mounts[..],
            _ => &[],
        };
        mounts.iter().filter_map(|mount| {
            let RunMount::Cache { target, id, access, is_read_only, .. } = mount else {
                return None;
            };
            Some((id, *access, !is_read_only, Kind::of(id, target)))
        })
    }

    /// A `RUN` may take from a cache mount what a `RUN` above it put there. If that one was a hit, and
    /// what it left is gone, it has to run again first.
    fn cache_writers(&self, step: NodeId) -> BTreeMap<String, CacheWriter> {
        let writer = |(name, access, _, kind): (&String, _, _, _)| {
            let writes = |id: &NodeId| {
                self.cache_mounts(*id).any(|it| (it.0, it.1, it.2) == (name, access, true))
            };
            let id = self.plan.ancestors(step).into_iter().rfind(writes)?;
            let state = &self.states[id];
            // What a `RUN` leaves in a cache of downloads is not kept under its key.
            let leaves_own = self.cache_mounts(id).any(|it| it.0 == name && it.3 == Kind::Build);
            let can_run_again = kind == Kind::Build
                && leaves_own
                && state.status() != Status::Built
                && !state.must_run;
            Some((name.clone(), CacheWriter { id, key: state.key()?, can_run_again }))
        };
        self.cache_mounts(step).filter_map(writer).collect()
    }
}
