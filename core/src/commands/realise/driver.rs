//! The loop that carries out the scheduler's actions. Each task gets a thread, which only reports back.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use mlb_store::Cancel;

use super::export::{Attempt, Exporter};
use super::look_ahead::LookAhead;
use super::summary::Summary;
use super::tasks::{TaskResult, Workers};
use crate::error::Failure;
use crate::key::KeyedStep;
use crate::options::{Mode, Options};
use crate::plan::{NodeId, Step};
use crate::report::{self, Activity, Span, Status};
use crate::runner::{BuildSpec, ResolvedInputs, Share};
use crate::scheduler::{Action, BuildTask, Event, Resources, Scheduler, Task};
use crate::tiers::Binding;

/// How often to try for a key that another process is building.
const POLL: Duration = Duration::from_millis(50);

struct Driver<'scope, 'a> {
    workers: &'a Workers<'a>,
    options: &'a Options,
    scheduler: Scheduler<'a>,
    threads: &'scope thread::Scope<'scope, 'a>,
    finished: Sender<(NodeId, Span, thread::Result<TaskResult>)>,
    began: Instant,
    /// The steps of which the user has been told that they wait for their key.
    seen_waiting: HashSet<NodeId>,
    /// What stops each node's latest build or wait.
    interrupts: HashMap<NodeId, Cancel>,
    /// It ends once a task starts that may change the host or the store's results.
    look_ahead: Option<LookAhead>,
}

/// Whether even a look into the store may need a job on a cluster, and so has to be a task.
fn waits_for_nodes(step: &Step) -> bool {
    step.pool.is_some() && step.spec.cache
}

/// Gives the scheduler back when nothing is left to do.
pub(super) fn run<'a>(
    workers: &'a Workers<'a>,
    options: &'a Options,
    summary: &mut Summary,
) -> Scheduler<'a> {
    let Workers { plan, tiers, reporter, .. } = workers;
    let resources = Resources {
        machine: Share::of_this_machine(plan.gpus.count()),
        remotes: tiers.remotes.len(),
        has_writable_remote: tiers.remotes.iter().any(|remote| remote.is_writable()),
    };
    let mut scheduler = Scheduler::new(plan, options, resources);
    // With an empty store and no remote, the targets are sure to be built.
    if options.mode == Mode::Build && tiers.remotes.is_empty() && !tiers.store.has_had_results() {
        plan.targets.iter().for_each(|target| scheduler.warm_up_for(*target));
    }
    let (finished, reports) = mpsc::channel();
    thread::scope(|threads| {
        let (began, seen_waiting, interrupts) = (Instant::now(), HashSet::new(), HashMap::new());
        let mut driver = Driver {
            workers,
            options,
            scheduler,
            threads,
            finished,
            began,
            seen_waiting,
            interrupts,
            look_ahead: (!options.ignore_store).then(LookAhead::new),
        };
        loop {
            driver.do_all_that_is_due(summary);
            let early = driver.look_ahead_until(&reports);
            let scheduler = &mut driver.scheduler;
            let report = match scheduler.has_locked_keys() {
                _ if early.is_some() => early,
                true => reports.recv_timeout(POLL).ok(),
                false if scheduler.has_running_tasks() => reports.recv().ok(),
                false if export(workers, scheduler, summary) => continue,
                false => return driver.scheduler,
            };
            scheduler.retry_locked_keys();
            let Some((id, span, result)) = report else { continue };
            let TaskResult { outcome, notes, by_products } = result.unwrap_or_else(|panic| {
                tiers.cancel.cancel();
                resume_unwind(panic)
            });
            if matches!(span.activity, Activity::Build | Activity::Acquire) {
                reporter.send(report::Event::Idle { title: &plan.nodes[id].title });
            }
            summary.notes.extend(notes.map(|notes| (id, notes)));
            by_products.into_iter().for_each(|upload| scheduler.handle(id, Event::ToPush(upload)));
            scheduler.handle(id, Event::Finished(span, outcome));
        }
    })
}

/// Writes the plan's export, if it has one. Gives `true` if the run has to get its layers' files first.
fn export(workers: &Workers, scheduler: &mut Scheduler, summary: &mut Summary) -> bool {
    let Workers { plan, tiers, sources, reporter, .. } = workers;
    let is_retry = summary.exported.take().is_some();
    let export = plan.export.as_ref().filter(|_| !tiers.cancel.is_cancelled());
    let exporter =
        export.and_then(|it| Exporter::new((plan, it), tiers, reporter, scheduler.states()));
    let Some((export, exporter)) = export.zip(exporter) else { return false };
    let (attempt, uses) = exporter.run(&sources.fetcher);
    summary.further_uses.extend(uses);
    let must_fetch = matches!(attempt, Attempt::LacksFiles(_)) && !is_retry;
    summary.exported = Some(match attempt {
        Attempt::Ended(ended) => ended,
        Attempt::LacksFiles(failure) => Err(failure),
    });
    if must_fetch {
        scheduler.want(&export.layers);
    }
    must_fetch
}

impl<'scope, 'a> Driver<'scope, 'a> {
    /// Uses the time in which this thread would wait for a task, and gives that task's report.
    fn look_ahead_until<T>(&mut self, reports: &Receiver<T>) -> Option<T> {
        let look_ahead = self.look_ahead.as_mut().filter(|_| self.scheduler.has_running_tasks())?;
        loop {
            let report = reports.try_recv().ok();
            if report.is_some() || !look_ahead.advance(self.workers, self.scheduler.states()) {
                return report;
            }
        }
    }

    fn do_all_that_is_due(&mut self, summary: &Summary) {
        loop {
            if self.workers.tiers.cancel.is_cancelled() {
                self.scheduler.stop();
            }
            let Some((id, action)) = self.scheduler.next_action() else { return };
            if let Some(event) = self
                .perform(id, action, summary)
                .unwrap_or_else(|failure| Some(Event::Failed(failure)))
            {
                self.scheduler.handle(id, event);
            }
        }
    }

    fn perform(
        &mut self,
        id: NodeId,
        action: Action,
        summary: &Summary,
    ) -> Result<Option<Event>, Failure> {
        let Workers { plan, tiers, sources, runner, explainer, reporter, .. } = self.workers;
        let (node, states) = (&plan.nodes[id], self.scheduler.states());
        let event = match action {
            Action::FindPin => {
                let container = node.container().map(|id| self.scheduler.output_of(id).own.tree);
                Event::Pinned(sources.bind_known_pin(id, container)?)
            }
            Action::DeriveKey => {
                let step = node.step().expect("only steps have keys");
                let keyed = self.key_of(id, step)?;
                let ahead = self.look_ahead.as_mut().and_then(|it| it.take(id, keyed.key));
                let stored = match self.may_use_store(step) && !waits_for_nodes(step) {
                    true if ahead.is_some() => ahead,
                    true => tiers.stored_result(&self.workers.keys.query(step, &keyed))?,
                    false => None,
                };
                tracing::debug!(step = node.title, key = %keyed.key, in_store = stored.is_some(), "derived the key");
                Event::Keyed(
                    keyed.into(),
                    stored.map(|result| Binding::of_result(result, Status::Local)),
                )
            }
            Action::CheckSandbox => {
                return Ok(runner.sandboxes.refusal_of_images().map(Event::ImagesRefused));
            }
            Action::ExplainMiss => {
                let keyed = states[id].keyed.as_ref().expect("a miss has a key");
                let provenance = explainer.provenance(id, keyed, states);
                Event::Missing(explainer.with_reason(id, keyed, provenance).reason)
            }
            Action::Start(task) => return Ok(self.start(id, task)),
            Action::WarmUp => {
                self.threads.spawn(|| {
                    tiers.history(&node.label);
                    runner.warm_up();
                });
                return Ok(None);
            }
            Action::Adopt(adoptions) => {
                adoptions.iter().try_for_each(|(_, result)| tiers.adopt(result))?;
                Event::Adopted(adoptions)
            }
            Action::Report(state) => {
                tracing::debug!(step = node.title, status = ?state.status(), "settled");
                reporter.send(report::Event::Settled(&summary.step_report(id, &state)));
                return Ok(None);
            }
            Action::Warn(warning) => {
                reporter.warn(warning);
                return Ok(None);
            }
            Action::Interrupt => {
                self.interrupts.remove(&id).inspect(|interrupt| interrupt.cancel());
                return Ok(None);
            }
            Action::WindDown => {
                self.workers.dispatcher.iter().for_each(|dispatcher| dispatcher.slurm.wind_down());
                return Ok(None);
            }
        };
        Ok(Some(event))
    }

    fn may_use_store(&self, step: &Step) -> bool {
        let Options { ignore_store, mode, .. } = self.options;
        if step.spec.cache { !ignore_store } else { mode.follows_last_effects() }
    }

    /// A machine with one user id looks for a step's usual key first, unless its store has only the
    /// key that it can build itself.
    fn key_of(&self, id: NodeId, step: &Step) -> Result<KeyedStep, Failure> {
        let resolve = |has_one_id| {
            self.workers.keys.resolve(step, |id| self.scheduler.output_of(id), has_one_id)
        };
        let usual = resolve(false)?;
        let has_missed = self.scheduler.states()[id].unbuildable_key == Some(usual.key);
        // On a cluster the other key may cost a survey, which a hit must not wait for.
        if usual.can_be_built || (step.pool.is_some() && !has_missed) {
            return Ok(usual);
        }
        let (own, Workers { tiers, keys, .. }) = (resolve(true)?, self.workers);
        let is_stored =
            |keyed| tiers.stored_result(&keys.query(step, keyed)).map(|it| it.is_some());
        let is_own = has_missed || (!is_stored(&usual)? && is_stored(&own)?);
        Ok(if is_own { own } else { usual })
    }

    /// Gathers what the task needs of the scheduler's state, as its thread cannot look there.
    fn start(&mut self, id: NodeId, task: Task) -> Option<Event> {
        self.look_ahead.take_if(|_| !matches!(task, Task::Snapshot | Task::Fetch { .. }));
        let (workers, activity) = (self.workers, task.activity());
        let (node, states) = (&workers.plan.nodes[id], self.scheduler.states());
        let (binding, keyed) = (states[id].binding.clone(), states[id].keyed.clone());
        match task {
            Task::Snapshot => self.spawn(id, activity, move || workers.snapshot(id).into()),
            Task::LookUp { ancestors } => {
                let (step, keyed) = node.step().zip(keyed).expect("only a keyed step is looked up");
                let in_store = self.may_use_store(step) && waits_for_nodes(step);
                self.spawn(id, activity, move || {
                    workers.look_up(id, &keyed, in_store, &ancestors).into()
                })
            }
            Task::Fetch(need) => {
                let base = node.base().map(|base| self.scheduler.output_of(base).own.tree);
                let bound = binding.expect("only a bound node is fetched");
                self.spawn(id, activity, move || {
                    workers.fetch(id, (keyed.as_deref(), &bound), base, need).into()
                });
            }
            Task::Acquire => {
                let trees = node.content_inputs().filter_map(|id| states[id].checkout().cloned());
                let trees = Vec::from_iter(trees);
                self.spawn(id, activity, move || workers.acquire(id, &trees, binding).into());
            }
            Task::Wait => {
                let (keyed, interrupt) =
                    (keyed.expect("only a keyed step is claimed"), self.interrupt_for(id));
                self.spawn(id, activity, move || workers.wait(id, &keyed, &interrupt).into());
            }
            Task::Build(task) => return self.start_build(id, task),
            Task::Push(upload) => {
                self.spawn(id, activity, move || workers.push(id, &upload).into())
            }
        }
        None
    }

    fn interrupt_for(&mut self, id: NodeId) -> Cancel {
        let interrupt = self.workers.tiers.cancel.child();
        self.interrupts.insert(id, interrupt.clone());
        interrupt
    }

    fn start_build(&mut self, id: NodeId, task: BuildTask) -> Option<Event> {
        let interrupt = self.interrupt_for(id);
        let (workers, states) = (self.workers, self.scheduler.states());
        let Workers { plan, tiers, explainer, reporter, .. } = workers;
        let node = &plan.nodes[id];
        let (step, keyed) = node
            .step()
            .zip(states[id].keyed.as_deref())
            .expect("a step has a key before it is built");
        let Some(lock) = tiers.store.try_lock_key(keyed.key).transpose() else {
            if self.seen_waiting.insert(id) {
                let reason = "the same key is being built";
                reporter.send(report::Event::Waiting { title: &node.title, reason });
            }
            return Some(Event::KeyLocked);
        };
        let mut inputs = ResolvedInputs::gather(step, plan, |id| self.scheduler.output_of(id));
        inputs.cache_writers =
            task.cache_writers.iter().map(|(name, it)| (name.clone(), it.key)).collect();
        let mut spec =
            BuildSpec::new((plan, id), step.clone(), keyed.clone(), inputs, self.options);
        spec.provenance = explainer.provenance(id, keyed, states);
        if spec.provenance.is_rebuild() {
            spec.provenance.predecessor =
                states[id].binding.as_ref().and_then(|replaced| replaced.key);
        }
        let here = node.content_inputs().filter_map(|id| states[id].checkout());
        let here = here.map(|checkout| (checkout.tree.id(), checkout.clone())).collect();
        let outputs =
            step.keyed_by().map(|id| (id, self.scheduler.output_of(id).clone())).collect();
        self.spawn(id, Activity::Build, move || match lock {
            Ok(_lock) => workers.build(id, spec, (&outputs, &here), &task, &interrupt),
            Err(error) => Err(error.into()).into(),
        });
        None
    }

    fn spawn(
        &self,
        id: NodeId,
        activity: Activity,
        work: impl FnOnce() -> TaskResult + Send + 'scope,
    ) {
        let (finished, began) = (self.finished.clone(), self.began);
        let title = &self.workers.plan.nodes[id].title;
        self.threads.spawn(move || {
            let (log_span, start) =
                (tracing::debug_span!("step", name = title, ?activity), began.elapsed());
            let result = log_span.in_scope(|| catch_unwind(AssertUnwindSafe(work)));
            drop(log_span);
            let _ = finished.send((id, Span { activity, start, end: began.elapsed() }, result));
        });
    }
}
