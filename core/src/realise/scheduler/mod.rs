//! The loop that moves each node on. It owns all state, and threads only report back.
//!
//! Results resolve the graph, and content is fetched only for targets and for the inputs of steps
//! that really run. If that content turns out to be lost, its step is built again; and if the new
//! output differs, all that depends on it is resolved again.

mod builds;
mod cache_mounts;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use mlb_store::{Output, Provenance, TreeId};

use super::context::{Attempt, Context, Outcome};
use super::converge::{Adoptions, Ancestor};
use super::slots::Slots;
use super::state::{Binding, Phase, Resolved, State};
use super::tiers::Upload;
use super::{Activity, Event, Mode, Report, Span, Status};
use crate::Failure;
use crate::plan::{Node, NodeId, Step, Work};
use crate::recipe::step::ImportedResult;

/// How often to try for a key that another process is building.
const POLL: Duration = Duration::from_millis(50);

impl Activity {
    /// How many run at once. Transfers use every core, so more would only take memory; and pushes
    /// go in order, so that a layer finds its base already there.
    fn limit(self) -> usize {
        match self {
            Self::Snapshot => 4,
            Self::LookUp => 16,
            Self::Fetch => 2,
            Self::Acquire => 8,
            Self::Build => usize::MAX,
            Self::Push => 1,
        }
    }
}

struct Finished {
    id: NodeId,
    attempt: thread::Result<Attempt>,
    span: Span,
}

pub(super) struct Scheduler<'scope, 'a> {
    context: &'a Context<'a>,
    nodes: &'a [Node],
    threads: &'scope thread::Scope<'scope, 'a>,
    states: Vec<State<'a>>,
    /// Made when the first step has to run.
    slots: Option<Slots>,
    running: Vec<Activity>,
    uploads: VecDeque<(NodeId, Upload)>,
    reports: (Sender<Finished>, Receiver<Finished>),
    began: Instant,
    has_failure: bool,
    is_warm: bool,
    /// The steps that are with a cluster.
    submitted: usize,
    is_waiting_for_key: bool,
}

impl<'scope, 'a> Scheduler<'scope, 'a> {
    pub(super) fn new(
        context: &'a Context<'a>,
        threads: &'scope thread::Scope<'scope, 'a>,
    ) -> Self {
        let nodes = &context.plan.nodes;
        let mut states: Vec<_> = nodes.iter().map(|_| State::default()).collect();
        context.plan.passed_over.iter().for_each(|id| states[*id].phase = Phase::Ended);
        Self {
            began: Instant::now(),
            context,
            nodes,
            threads,
            states,
            slots: None,
            running: Vec::new(),
            uploads: VecDeque::new(),
            reports: mpsc::channel(),
            has_failure: false,
            is_warm: false,
            submitted: 0,
            is_waiting_for_key: false,
        }
    }

    pub(super) fn run(mut self) -> Report {
        let Context { options, remotes, store, plan, .. } = self.context;
        if options.mode == Mode::Build && remotes.is_empty() && !store.has_had_results() {
            plan.targets.iter().for_each(|target| self.warm_up_for(*target));
        }
        loop {
            self.is_waiting_for_key = false;
            if !self.is_stopping() {
                (0..self.nodes.len()).for_each(|id| self.resolve(id));
                self.start_fetches();
                (0..self.nodes.len()).for_each(|id| self.start_acquiring(id));
                (0..self.nodes.len()).for_each(|id| self.start_build(id));
            }
            self.start_push();
            let finished = match (self.is_waiting_for_key, self.running.is_empty()) {
                (true, _) => self.reports.1.recv_timeout(POLL).ok(),
                (false, false) => self.reports.1.recv().ok(),
                (false, true) => return self.context.conclude(&self.states),
            };
            finished.into_iter().for_each(|finished| self.finish(finished));
        }
    }

    /// After a failure, running steps may finish: their work is kept.
    fn is_stopping(&self) -> bool {
        self.context.cancel.is_cancelled() || (self.has_failure && !self.context.options.keep_going)
    }

    fn has_room_for(&self, task: Activity) -> bool {
        self.running.iter().filter(|running| **running == task).count() < task.limit()
    }

    fn spawn(
        &mut self,
        id: NodeId,
        task: Activity,
        work: impl FnOnce(&'a Context<'a>) -> Attempt + Send + 'scope,
    ) {
        self.running.push(task);
        self.states[id].busy |= task != Activity::Push;
        let (context, reports, began) = (self.context, self.reports.0.clone(), self.began);
        self.threads.spawn(move || {
            let start = began.elapsed();
            let attempt = catch_unwind(AssertUnwindSafe(|| work(context)));
            let span = Span { activity: task, start, end: began.elapsed() };
            let _ = reports.send(Finished { id, attempt, span });
        });
    }

    fn must_rebuild(&self, id: NodeId) -> bool {
        // A Dockerfile is a target with all its instructions.
        let is_it = |target: &NodeId| self.nodes[*target].definition == self.nodes[id].definition;
        self.context.options.rebuild
            && self.imported(id).is_none()
            && self.context.plan.targets.iter().any(is_it)
    }

    fn resolve(&mut self, id: NodeId) {
        let (node, state) = (&self.nodes[id], &self.states[id]);
        let needed: Vec<_> = match state.phase {
            _ if state.busy => return,
            Phase::Bound | Phase::Ended => return,
            Phase::Unresolved => {
                node.dependencies().filter(|id| !self.states[*id].has_output()).collect()
            }
            Phase::ToLookUp => Vec::new(),
            Phase::ToBuild => node.materials().collect(),
        };
        if let Some(ending) = needed.iter().find_map(|needed| self.states[*needed].ending) {
            return self.end(id, if ending == Status::Missing { ending } else { Status::Skipped });
        }
        match &node.work {
            _ if state.phase != Phase::Unresolved || !needed.is_empty() => {}
            Work::Path(source) if self.has_room_for(Activity::Snapshot) => {
                self.spawn(id, Activity::Snapshot, move |context| context.snapshot(id, source));
            }
            Work::Path(_) => {}
            Work::Pinned(_) => self.find_pin(id),
            Work::Step(step) => self.derive(id, step),
        }
        if let (Phase::ToLookUp, Some(key)) = (self.states[id].phase, self.states[id].key())
            && self.has_room_for(Activity::LookUp)
        {
            let ancestors = self.ancestors_to_reconsider(id);
            self.spawn(id, Activity::LookUp, move |context| context.look_up(id, key, &ancestors));
        }
    }

    fn find_pin(&mut self, id: NodeId) {
        let (context, node) = (self.context, &self.nodes[id]);
        let container = node.container().map(|container| self.output_of(container).own.tree);
        self.states[id].binding = None;
        let Some(entry) = context.known_pin(node, container) else {
            self.states[id].phase = Phase::ToBuild;
            return;
        };
        let pin = context.keep_pin(id, &entry.spec, entry.pin.clone(), entry.read_from);
        match context.bind_pin(id, &entry.spec, pin) {
            Ok(binding) => self.bind(id, binding),
            Err(failure) => self.fail(id, failure),
        }
    }

    fn output_of(&self, id: NodeId) -> &Output {
        &self.states[id]
            .binding
            .as_ref()
            .expect("a node is bound before its dependents are resolved")
            .output
    }

    /// Where the step's usual key cannot be built here, that is looked for first, unless the store
    /// has only this machine's own.
    fn resolve_step(&self, id: NodeId, step: &Step) -> Result<Resolved<'a>, Failure> {
        let resolve =
            |has_one_id| self.context.resolve_step(step, |id| self.output_of(id), has_one_id);
        let usual = resolve(false)?;
        if usual.can_be_built {
            return Ok(usual);
        }
        let (own, store) = (resolve(true)?, self.context.store);
        let is_own = self.states[id].out_of_reach == Some(usual.key)
            || (store.result(usual.key)?.is_none() && store.result(own.key)?.is_some());
        Ok(if is_own { own } else { usual })
    }

    fn derive(&mut self, id: NodeId, step: &'a Step) {
        let context = self.context;
        let resolved = match self.resolve_step(id, step) {
            Ok(resolved) => resolved,
            Err(failure) => return self.fail(id, failure),
        };
        let key = resolved.key;
        let state = &mut self.states[id];
        let is_unchanged = state.resolved.as_ref().is_some_and(|before| before.key == key);
        state.resolved = Some(Arc::new(resolved));
        if is_unchanged
            && state.binding.as_ref().is_some_and(|binding| binding.status == Status::Built)
        {
            state.phase = Phase::Bound;
            return;
        }
        (state.binding, state.reason) = (None, None);
        (state.is_elsewhere, state.is_delivered) = (false, false);
        if !step.spec.cache && !context.options.mode.follows_last_effects() {
            state.reason = Some("it is never cached".into());
            return self.miss(id);
        }
        let ignores_store = context.options.ignore_store && step.spec.cache;
        match if ignores_store { Ok(None) } else { context.store.result(key) } {
            Ok(Some(result)) => {
                let binding = Binding::of_result(result, Status::Local);
                self.hit(
                    id,
                    Binding { result: binding.result.filter(|_| step.spec.cache), ..binding },
                );
            }
            Ok(None) if context.remotes.is_empty() || !step.spec.cache => self.miss(id),
            Ok(None) => state.phase = Phase::ToLookUp,
            Err(error) => self.fail(id, error.into()),
        }
    }

    fn imported(&self, id: NodeId) -> Option<&'a ImportedResult> {
        self.nodes[id].step()?.spec.imported.as_ref()
    }

    fn hit(&mut self, id: NodeId, binding: Binding) {
        if self
            .imported(id)
            .is_some_and(|imported| imported.output != binding.output.id().to_string())
        {
            let title = self.nodes[id].title();
            self.context.warn(format!("`{title}` has the key that --from lists, but another job's output: that was pushed first"));
        }
        if self.must_rebuild(id) {
            self.states[id].binding = Some(binding);
            self.miss(id);
        } else {
            self.bind(id, binding);
        }
    }

    fn miss(&mut self, id: NodeId) {
        if self.imported(id).is_some() && self.context.options.mode == Mode::Build {
            let remedy =
                "give the job that built it --push, and this one the same remote and trusted keys";
            return self.fail(
                id,
                Failure::new(format!(
                    "--from lists it, and neither the store nor a remote has it; {remedy}"
                )),
            );
        }
        let state = &mut self.states[id];
        if let Some(resolved) = state.resolved.as_ref().filter(|resolved| !resolved.can_be_built) {
            (state.out_of_reach, state.phase) = (Some(resolved.key), Phase::Unresolved);
            self.unresolve_dependents(id);
            return self.resolve(id);
        }
        let (context, mode) = (self.context, self.context.options.mode);
        if self.must_rebuild(id) && self.nodes[id].step().is_some() {
            self.states[id].reason = Some(Provenance::REBUILD.into());
        }
        let state = &mut self.states[id];
        if mode == Mode::Build || (mode.may_fetch() && self.nodes[id].step().is_none()) {
            state.phase = Phase::ToBuild;
            self.warm_up_for(id);
            return;
        }
        if let Some(resolved) = state.resolved.clone() {
            let known = state.reason.take();
            let provenance = context.provenance(id, &resolved, |id| self.states[id].supply());
            self.states[id].reason = context.with_reason(id, &resolved, provenance, known).reason;
        }
        self.end(id, Status::Missing);
    }

    fn bind(&mut self, id: NodeId, binding: Binding) {
        let state = &mut self.states[id];
        let was_bound = state.phase == Phase::Bound;
        let before = state.binding.replace(binding.clone());
        state.phase = Phase::Bound;
        let differs = before.as_ref().map(|before| before.output != binding.output);
        if binding.status == Status::Built && binding.pin.is_none() && !was_bound {
            state.differs = differs;
            state.replaced = before.as_ref().map(|before| before.output.own.tree);
        }
        if differs == Some(true) {
            self.unresolve_dependents(id);
        }
        let had_no_result = before.is_some_and(|before| before.result.is_none());
        let is_news = !was_bound || differs == Some(true);
        if is_news && (self.nodes[id].step().is_some() || binding.status == Status::Built) {
            (self.context.on_event)(Event::Settled(
                &self.context.step_report(id, &self.states[id]),
            ));
        }
        // What came from the only remote is on it. With others, it may be needed there too.
        let has_other_remotes = self.context.remotes.len() > 1;
        let may_be_lacking = match binding.status {
            Status::Remote => has_other_remotes,
            _ => is_news || had_no_result,
        };
        let upload = match (binding.result, binding.pin) {
            (Some(result), _) if may_be_lacking => {
                Upload::Result { result, similar: self.pushed_inputs(id) }
            }
            (None, Some(pinning)) if is_news && has_other_remotes => {
                Upload::FromAnotherRemote(pinning.key)
            }
            _ => return,
        };
        self.uploads.push_back((id, upload));
    }

    /// The trees of a node's dependencies that a remote may hold.
    fn pushed_inputs(&self, id: NodeId) -> Vec<TreeId> {
        let bound = self.nodes[id].dependencies().filter_map(|id| self.states[id].bound());
        bound.filter(|bound| bound.result.is_some()).map(|bound| bound.output.own.tree).collect()
    }

    /// All that a step depends on, if an earlier run in this store built any of it.
    fn ancestors_to_reconsider(&self, id: NodeId) -> Vec<Ancestor> {
        let is_own = |state: &State| {
            state.bound().is_some_and(|bound| {
                bound.status == Status::Local
                    && bound.result.as_ref().is_some_and(|result| {
                        result.is_built_here() && !result.record.provenance.is_rebuild()
                    })
            })
        };
        let ancestors = self.context.plan.ancestors(id);
        if self.must_rebuild(id)
            || !ancestors
                .iter()
                .any(|id| is_own(&self.states[*id]) && self.nodes[*id].step().is_some())
        {
            return Vec::new();
        }
        let describe = |id: NodeId| Ancestor {
            id,
            output: self.output_of(id).clone(),
            key: self.states[id].key(),
            is_own: is_own(&self.states[id]),
        };
        ancestors.into_iter().map(describe).collect()
    }

    /// Nothing is adopted that would throw away what this run has built.
    fn adopt(&mut self, missing: NodeId, adoptions: Adoptions) {
        let has_work = |state: &State| {
            state.status() == Status::Built || (state.busy && state.phase == Phase::ToBuild)
        };
        let is_free = |id: NodeId| {
            self.states[id].bound().is_some()
                && !self.context.plan.dependents(id).iter().any(|id| has_work(&self.states[*id]))
        };
        if !adoptions.iter().all(|(id, _)| is_free(*id)) {
            return self.miss(missing);
        }
        for (id, result) in adoptions {
            if let Err(error) = self.context.adopt(&result) {
                return self.fail(missing, error.into());
            }
            self.states[id].stale = self.states[id].busy;
            self.bind(id, Binding::of_result(result, Status::Remote));
        }
    }

    fn unresolve_dependents(&mut self, changed: NodeId) {
        for id in self.context.plan.dependents(changed) {
            let state = &mut self.states[id];
            if state.phase != Phase::Ended {
                state.phase = Phase::Unresolved;
                state.stale = state.busy;
            }
        }
    }

    fn end(&mut self, id: NodeId, status: Status) {
        (self.states[id].phase, self.states[id].ending) = (Phase::Ended, Some(status));
        (self.context.on_event)(Event::Settled(&self.context.step_report(id, &self.states[id])));
    }

    fn fail(&mut self, id: NodeId, failure: Failure) {
        self.has_failure = true;
        if !self.context.options.keep_going && !failure.cancelled {
            self.context.plan.executor.wind_down();
        }
        let status = if failure.cancelled { Status::Skipped } else { Status::Failed };
        self.states[id].failure = Some(failure);
        self.end(id, status);
    }

    /// For each node whose content matters: whether it must be here, or only somewhere.
    fn wanted_content(&self) -> Vec<Option<bool>> {
        let (options, plan) = (self.context.options, self.context.plan);
        let may_download = options.mode != Mode::DryRun;
        let mut wanted = vec![(options.mode == Mode::Pull).then_some(true); self.nodes.len()];
        if !matches!(options.mode, Mode::Push | Mode::Lock | Mode::Inspect) {
            (plan.targets.iter().chain(&plan.also_wanted))
                .for_each(|target| wanted[*target] = Some(options.download && may_download));
        }
        for (node, _) in
            self.nodes.iter().zip(&self.states).filter(|(_, state)| state.phase == Phase::ToBuild)
        {
            let is_local = node.step().is_none_or(|step| step.pool.is_none());
            for needed in node.materials() {
                wanted[needed] = Some((may_download && is_local) || wanted[needed] == Some(true));
            }
        }
        wanted
    }

    fn start_fetches(&mut self) {
        for (id, download) in self.wanted_content().into_iter().enumerate() {
            let state = &self.states[id];
            let (Some(download), Some(bound)) = (download, state.bound()) else { continue };
            let is_done = bound.checkout.is_some() || (state.is_elsewhere && !download);
            if state.busy || is_done || !self.has_room_for(Activity::Fetch) {
                continue;
            }
            let (node, bound, key) = (&self.nodes[id], bound.clone(), state.key());
            let base = node.base().map(|base| self.output_of(base).own.tree);
            self.spawn(id, Activity::Fetch, move |context| match (&node.work, key) {
                (Work::Path(source), _) => {
                    context.check_snapshot(id, source, bound.output.own.tree)
                }
                (Work::Step(_), Some(key)) => context.fetch_step(id, key, &bound, base, download),
                _ => context.fetch_pinned(id, &bound, download),
            });
        }
    }

    fn start_acquiring(&mut self, id: NodeId) {
        let (Work::Pinned(source), state) = (&self.nodes[id].work, &self.states[id]) else {
            return;
        };
        let container = source.container().map(|container| &self.states[container]);
        // A dry run leaves a container where it is, and then finds this source missing.
        let is_out_of_reach =
            |state: &State| state.is_elsewhere && self.context.options.mode == Mode::DryRun;
        let is_ready =
            container.is_none_or(|state| state.checkout().is_some() || is_out_of_reach(state));
        if state.is_idle_in(Phase::ToBuild) && is_ready && self.has_room_for(Activity::Acquire) {
            let (container, lost) =
                (container.and_then(State::checkout).cloned(), state.binding.clone());
            self.spawn(id, Activity::Acquire, move |context| {
                context.acquire(id, source, container.as_ref(), lost.as_ref())
            });
        }
    }

    fn start_push(&mut self) {
        let context = self.context;
        if !context.options.mode.leaves_traces()
            || !context.remotes.iter().any(|remote| remote.is_writable())
        {
            self.uploads.clear();
        } else if self.has_room_for(Activity::Push)
            && let Some((id, upload)) = self.uploads.pop_front()
        {
            self.spawn(id, Activity::Push, move |context| {
                context.push(id, &upload);
                Ok(Outcome::Elsewhere)
            });
        }
    }

    fn finish(&mut self, Finished { id, attempt, span }: Finished) {
        let (task, time) = (span.activity, span.end - span.start);
        self.states[id].spans.push(span);
        let attempt = attempt.unwrap_or_else(|panic| {
            self.context.cancel.cancel();
            resume_unwind(panic)
        });
        if let Some(position) = self.running.iter().position(|running| *running == task) {
            self.running.swap_remove(position);
        }
        let share = self.states[id].share;
        match (task, self.nodes[id].step()) {
            (Activity::Push, _) => return,
            (Activity::Build, Some(step)) if step.pool.is_some() => self.submitted -= 1,
            (Activity::Build, Some(step)) => {
                self.slots().give_back(&step.spec, share);
                let snapshots = &self.context.unpushed_snapshots;
                let snapshots =
                    std::mem::take(&mut *snapshots.lock().unwrap_or_else(PoisonError::into_inner));
                self.uploads
                    .extend(snapshots.into_iter().map(|snapshot| (id, Upload::Snapshot(snapshot))));
            }
            _ => {}
        }
        if matches!(task, Activity::Build | Activity::Acquire) {
            (self.context.on_event)(Event::Idle { title: &self.nodes[id].title() });
        }
        let state = &mut self.states[id];
        state.busy = false;
        state.time = if task == Activity::Build { time } else { state.time + time };
        let is_stale = std::mem::take(&mut state.stale);
        match attempt {
            Err(failure) => {
                if let (Activity::Build, Some(resolved), Some(step)) =
                    (task, &state.resolved, self.nodes[id].step())
                    && step.spec.cache
                    && step.pool.is_none()
                {
                    self.uploads.push_back((id, Upload::LogOfFailure(resolved.key)));
                }
                self.fail(id, failure);
            }
            Ok(Outcome::Bound(binding)) if task == Activity::LookUp && !is_stale => {
                self.hit(id, binding)
            }
            Ok(Outcome::Bound(binding)) if task == Activity::Build && is_stale => {
                // It is right for the key that it was built for, which may well stay its key.
                self.bind(id, binding);
                self.states[id].phase = Phase::Unresolved;
            }
            Ok(Outcome::Delivered(binding)) => {
                (state.is_elsewhere, state.is_delivered) = (true, true);
                // The job has pushed it.
                let queued = self.uploads.len();
                self.bind(id, binding);
                self.uploads.truncate(queued);
                if is_stale {
                    self.states[id].phase = Phase::Unresolved;
                }
            }
            Ok(_) if is_stale => {}
            Ok(Outcome::Bound(binding)) => self.bind(id, binding),
            Ok(Outcome::Awaits(writer)) => self.run_again(writer),
            Ok(Outcome::Converges(adoptions)) => self.adopt(id, adoptions),
            Ok(Outcome::Elsewhere) => {
                state.is_elsewhere = true;
                state.binding.iter_mut().for_each(|binding| binding.status = Status::Remote);
            }
            // Another job would find it whole as well.
            Ok(Outcome::NotFound) if task == Activity::Fetch && state.is_delivered => {
                let why = "its job's output cannot be read from the remote; run `mlb cache verify --repair --remote URL`, and then this again";
                self.fail(id, Failure::new(why));
            }
            Ok(Outcome::NotFound) if task == Activity::Acquire => self.end(id, Status::Missing),
            Ok(Outcome::NotFound) => {
                if task == Activity::Fetch {
                    state.reason =
                        Some("its content is neither in the store nor on a remote".into());
                }
                self.miss(id);
            }
        }
    }
}
