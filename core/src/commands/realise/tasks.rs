//! What the thread of each kind of task does.

use std::collections::HashMap;

use mlb_store::{Cancel, Checkout, Output, TreeId};

use super::claims::{Claims, Timing};
use super::converge::converge;
use super::prefetch::Prefetcher;
use super::reasons::Explainer;
use crate::caches;
use crate::cluster::dispatch::Dispatcher;
use crate::error::Failure;
use crate::install::Installer;
use crate::key::{KeyResolver, KeyedStep, Query};
use crate::plan::{NodeId, Plan, Work};
use crate::report::{BuildNotes, Event, Reporter, Status};
use crate::runner::{BuildSpec, CacheEffects, Checkouts, StepRunner, check_reads};
use crate::scheduler::{Ancestor, BuildTask, Outcome};
use crate::sources::SourceResolver;
use crate::tiers::{Binding, CacheTiers, Content, Reach, Upload};

/// The parts that do a run's work.
pub(super) struct Workers<'a> {
    pub(super) plan: &'a Plan,
    pub(super) tiers: &'a CacheTiers<'a>,
    pub(super) prefetcher: Prefetcher<'a>,
    pub(super) claims: Claims<'a>,
    pub(super) sources: &'a SourceResolver<'a>,
    pub(super) runner: &'a StepRunner<'a>,
    pub(super) dispatcher: Option<Dispatcher<'a>>,
    pub(super) keys: KeyResolver<'a>,
    pub(super) explainer: Explainer<'a>,
    pub(super) reporter: &'a Reporter<'a>,
}

type Attempt = Result<Outcome, Failure>;

pub(super) struct TaskResult {
    pub(super) outcome: Attempt,
    /// Only a build has notes and by-products.
    pub(super) notes: Option<BuildNotes>,
    pub(super) by_products: Vec<Upload>,
}

impl From<Attempt> for TaskResult {
    fn from(outcome: Attempt) -> Self {
        Self { outcome, notes: None, by_products: Vec::new() }
    }
}

impl Workers<'_> {
    pub(super) fn snapshot(&self, id: NodeId) -> Attempt {
        let Work::Path(source) = &self.plan.nodes[id].work else {
            unreachable!("only a path has a snapshot")
        };
        self.sources.snapshot(id, source).map(Outcome::Bound)
    }

    fn query(&self, id: NodeId, keyed: &KeyedStep) -> Query<'_> {
        self.keys.query(self.plan.nodes[id].step().expect("only steps have keys"), keyed)
    }

    /// With `in_store`, the store has not been asked yet.
    pub(super) fn look_up(
        &self,
        id: NodeId,
        keyed: &KeyedStep,
        in_store: bool,
        ancestors: &[Ancestor],
    ) -> Attempt {
        let query = &self.query(id, keyed);
        if in_store && let Some(result) = self.tiers.stored_result(query)? {
            return Ok(Outcome::Bound(Binding::of_result(result, Status::Local)));
        }
        if let Some((result, remote)) =
            self.tiers.look_up(query, self.prefetcher.expectation(id))?
        {
            self.prefetcher.after_hit(id, &result.record, remote);
            return Ok(Outcome::Bound(Binding::of_result(result, Status::Remote)));
        }
        let adoptions = converge(self.tiers, self.keys, id, ancestors)?;
        Ok(if adoptions.is_empty() { Outcome::NotFound } else { Outcome::Converges(adoptions) })
    }

    /// `base` is the tree that the step extends.
    pub(super) fn fetch(
        &self,
        id: NodeId,
        (keyed, bound): (Option<&KeyedStep>, &Binding),
        base: Option<TreeId>,
        mut need: Reach,
    ) -> Attempt {
        let (node, tree) = (&self.plan.nodes[id], bound.tree());
        let store = self.tiers.store;
        let is_stored =
            || store.unchecked_path(store.lowest_layer_of(tree).unwrap_or(tree)).is_some();
        if need == Reach::Readable && (is_stored() || !self.runner.sandboxes.can_read_lazily()) {
            need = Reach::Here;
        }
        let download = need > Reach::Anywhere;
        let content = match (&node.work, keyed) {
            (Work::Path(source), _) => {
                Content::Here(self.sources.check_snapshot(id, source, tree)?)
            }
            (Work::Step(_), Some(keyed)) => {
                let private = self.dispatcher.as_ref().map(|dispatcher| &dispatcher.slurm.private);
                if let Some(private) =
                    private.filter(|private| download && private.get(tree).is_some())
                {
                    private.obtain(self.tiers, &node.into(), tree)?;
                }
                match self.tiers.fetch(&node.into(), bound, base, need)? {
                    Content::Missing if download => self.tiers.fetch_other_output(
                        &node.into(),
                        (&self.query(id, keyed), bound),
                        base,
                    )?,
                    content => content,
                }
            }
            _ => self.sources.fetch(id, bound, need)?,
        };
        Ok(match content {
            Content::Here(mut binding) => {
                // A source may have the very tree that some step has left as layers.
                if let Some(checkout) = binding.checkout.as_mut().filter(|it| !need.is_met_by(it)) {
                    *checkout = store.flattened(checkout)?;
                }
                Outcome::Bound(binding)
            }
            Content::OnRemote => Outcome::OnRemote,
            Content::Missing => Outcome::NotFound,
        })
    }

    pub(super) fn acquire(&self, id: NodeId, trees: &[Checkout], lost: Option<Binding>) -> Attempt {
        let source = self.plan.nodes[id].pinned().expect("only a pinned source is acquired");
        let binding = self.sources.acquire(id, source, trees, lost.as_ref())?;
        Ok(binding.map_or(Outcome::NotFound, Outcome::Bound))
    }

    pub(super) fn push(&self, id: NodeId, upload: &Upload) -> Attempt {
        let winner = self.tiers.push(&(&self.plan.nodes[id]).into(), upload);
        if let Upload::Result { result, .. } = upload {
            self.claims.finish(result.record.derivation.declared().key());
        }
        Ok(winner.map_or(Outcome::OnRemote, |winner| Outcome::Displaced(winner.into())))
    }

    /// Waits for the runner that has claimed the step, and takes its result if there is one.
    pub(super) fn wait(&self, id: NodeId, keyed: &KeyedStep, interrupt: &Cancel) -> Attempt {
        let (title, reason) = (&self.plan.nodes[id].title, "another runner is building it");
        let announce = || self.reporter.send(Event::Waiting { title, reason });
        let query = &self.query(id, keyed);
        if !self.claims.wait(query, interrupt, announce)? {
            return Ok(Outcome::LeftToOthers);
        }
        self.tiers.has_new_result(query)?;
        let result = self.tiers.remote_result(query)?;
        Ok(result
            .map_or(Outcome::NotFound, |it| Outcome::Bound(Binding::of_result(it, Status::Remote))))
    }

    /// The caller holds the lock of the step's key. `here` has the inputs that are in this store.
    pub(super) fn build(
        &self,
        id: NodeId,
        mut spec: BuildSpec,
        inputs: (&HashMap<NodeId, Output>, &Checkouts),
        task: &BuildTask,
        interrupt: &Cancel,
    ) -> TaskResult {
        let query = &self.query(id, &spec.keyed);
        if let Some(outcome) = self.instead_of_building(query, task).transpose() {
            return outcome.into();
        }
        let timing = match task.may_reuse && !self.tiers.remotes.is_empty() {
            true => Timing::of(&spec.step, self.prefetcher.expectation(id).worth),
            false => Timing::Never,
        };
        let step = self.plan.nodes[id].step().expect("only steps are built");
        let isolation = || self.runner.isolation_of(step);
        spec.interrupt = Some(interrupt.clone());
        let build = || self.build_here_or_in_job(id, spec, inputs, task);
        let mut built = match self.claims.build((query, &isolation), timing, interrupt, build) {
            Ok(Some(built)) => built,
            Ok(None) => return Ok(Outcome::LeftToOthers).into(),
            Err(failure) => return Err(failure).into(),
        };
        match &built.outcome {
            Err(failure) if failure.cancelled => {
                self.claims.abandon(query.key);
                if interrupt.is_cancelled() && !self.tiers.cancel.is_cancelled() {
                    // The log would pass for that of the other runner's result.
                    failure.log.iter().for_each(|log| _ = std::fs::remove_file(log));
                    (built.outcome, built.notes) = (Ok(Outcome::LeftToOthers), None);
                }
            }
            Err(_) | Ok(Outcome::Delivered(_)) => self.claims.finish(query.key),
            // The claim holds until the result has been pushed.
            Ok(_) => {}
        }
        built
    }

    fn build_here_or_in_job(
        &self,
        id: NodeId,
        mut spec: BuildSpec,
        (outputs, here): (&HashMap<NodeId, Output>, &Checkouts),
        task: &BuildTask,
    ) -> TaskResult {
        spec.provenance = self.explainer.with_reason(id, &spec.keyed, spec.provenance);
        let reason = spec.provenance.reason.clone();
        self.reporter
            .send(Event::Started { title: &spec.subject.title, reason: reason.as_deref() });
        let (mut notes, mut effects) =
            (BuildNotes { reason, ..BuildNotes::default() }, CacheEffects::default());
        let outcome = match self.dispatcher.as_ref().filter(|_| spec.step.pool.is_some()) {
            Some(dispatcher) => {
                dispatcher.build(&spec, here, task.may_reuse, &mut notes).map(Outcome::Delivered)
            }
            None if let Some(installation) = spec.step.installation() => {
                let Self { plan, tiers, sources, runner, keys, reporter, .. } = *self;
                let installer = Installer {
                    plan,
                    tiers,
                    sources,
                    runner,
                    keys,
                    reporter,
                    spec: &spec,
                    installation,
                    outputs,
                    here,
                    share: task.share,
                };
                let installed = installer.install(&mut effects);
                check_reads(here).and(installed).map(|(binding, packages)| {
                    notes.packages = Some(packages);
                    Outcome::Bound(binding)
                })
            }
            None => self.runner.run(&spec, here, task.share, &mut effects).map(Outcome::Bound),
        };
        notes.caches.extend(effects.uses);
        let outcome = outcome.map_err(|failure| self.sources.with_omission(id, failure));
        TaskResult { outcome, notes: Some(notes), by_products: effects.by_products }
    }

    /// Another process may have built the key meanwhile, a remote that has it may have recovered, or
    /// an earlier `RUN` may have to run first.
    fn instead_of_building(
        &self,
        query: &Query,
        task: &BuildTask,
    ) -> Result<Option<Outcome>, Failure> {
        if task.may_reuse
            && let Some(binding) = self.tiers.whole_result(query)?
        {
            return Ok(Some(Outcome::Bound(binding)));
        }
        if task.may_reuse
            && let Some(result) = self.tiers.look_up_again(query)?
        {
            return Ok(Some(Outcome::Bound(Binding::of_result(result, Status::Remote))));
        }
        for (name, writer) in task.cache_writers.iter().filter(|(_, writer)| writer.can_run_again) {
            if !self.tiers.has_snapshot(&caches::left_by(name, writer.key))? {
                return Ok(Some(Outcome::Awaits(writer.id)));
            }
        }
        Ok(None)
    }
}
