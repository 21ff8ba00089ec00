//! The node's side of a job on a cluster: check that the key fits this machine, pull, build and push.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError};

use mlb_store::{BuildResult, Cancel, Meter, Remote, Sealed, Store, TreeId, Use};

use super::context::{Context, Outcome};
use super::outbox::{Outbox, persist};
use super::slots::Slots;
use super::state::{Binding, Resolved};
use super::tiers::Upload;
use super::{Mode, Options, Task};
use crate::executor::facts::Facts;
use crate::executor::mail::{MessageChannel, ORDER};
use crate::executor::order::{BuildSpec, Delivery, JobKind, JobSpec, JobToken, Verdict};
use crate::executor::private_trees::{EncryptedTree, PrivateTrees, SentTrees};
use crate::host::gpus::Gpus;
use crate::{Failure, Host, Plan, derive};

/// A job's plan has one node.
const STEP: usize = 0;

pub struct ClusterJob<'a> {
    pub token: &'a JobToken,
    pub node: &'a str,
    /// What the cluster gave it, where that is known. Memory is in bytes.
    pub cpus: Option<u32>,
    pub memory: Option<u64>,
    /// Opens the node's store, with the signing key from the job's order.
    pub open_store: &'a dyn Fn(Option<&str>) -> Result<&'a Store, String>,
    pub remotes: &'a [Remote],
    pub host: Host,
    pub cancel: &'a Cancel,
}

impl ClusterJob<'_> {
    /// Says if its order succeeded. It fails only if it cannot tell the driver.
    pub fn run(mut self) -> Result<bool, Failure> {
        let (mailbox, outbox) = (MessageChannel::new(self.remotes, self.token)?, Outbox::default());
        let spec = persist(|| mailbox.read(&mailbox.name(self.token.job, ORDER)))?;
        let JobSpec { order, variables, signing_key } =
            spec.ok_or_else(|| Failure::new("this node finds no order on the remote"))?;
        // What the cluster has set for this job comes before what it set for a driver that is one too.
        self.host.env.0 =
            variables.into_iter().chain(std::mem::take(&mut self.host.env.0)).collect();
        let store = (self.open_store)(signing_key.as_deref()).map_err(Failure::new)?;
        outbox.during(&mailbox, self.token.job, self.node, || {
            let verdict = match order {
                JobKind::Survey(questions) => Facts::examine(&questions, &self.host)
                    .map(|facts| Verdict::Surveyed(facts.into())),
                JobKind::Build(order) => self.build(*order, store, &mailbox, &outbox),
            };
            match verdict {
                // The signal may have reached the script first.
                Err(_) if self.cancel.is_cancelled() => Verdict::Lost("was told to stop".into()),
                Err(failure) => Verdict::Failed(Failure {
                    message: format!("on {}, {}", self.node, failure.message),
                    ..failure
                }),
                Ok(verdict) => verdict,
            }
        })
    }

    /// Gives this machine's facts, if they are those that the key was made from.
    fn check(&self, order: &BuildSpec) -> Result<Facts, Failure> {
        let facts = Facts::examine(&order.questions, &self.host)?;
        let tools: Vec<_> = order.tools.iter().filter_map(|name| facts.toolbox.get(name)).collect();
        let own = derive::of_node(&order.step, &tools, &facts, &order.questions, order.asks_cpu);
        let Some(fact) = own.differences(&order.answers).first().map(ToString::to_string) else {
            return Ok(facts);
        };
        let shown =
            |value: Option<&str>| value.map_or("missing".into(), |value| format!("{value:.200}"));
        Err(Failure::new(format!(
            "its key does not fit: `{fact}` is {:?} here, and {:?} on the node that was asked first; give the step a `constraint` or `partition` whose nodes are alike",
            shown(own.get(&fact)),
            shown(order.answers.get(&fact)),
        )))
    }

    fn build(
        &self,
        order: BuildSpec,
        store: &Store,
        mailbox: &MessageChannel,
        outbox: &Outbox,
    ) -> Result<Verdict, Failure> {
        let facts = self.check(&order)?;
        let gpus = if order.questions.has_gpus {
            Gpus::examine(&self.host).map_err(Failure::new)?
        } else {
            Gpus::default()
        };
        let mut slots = Slots::new(None, gpus.count());
        if !slots.have_room_for(&order.step.spec) {
            return Err(Failure::new(format!(
                "the job has {} of its {} GPUs; check the cluster's gres",
                gpus.count(),
                order.step.spec.gpus
            )));
        }
        let mut share = slots.take(&order.step.spec);
        // A node without limits may show a job all that it has.
        share.cpus = self.cpus.filter(|_| order.step.spec.cpus.is_none()).unwrap_or(share.cpus);
        share.memory = self.memory.map_or(share.memory, |memory| memory.min(share.memory));

        let plan = Plan::of_order(&order, facts.toolbox, gpus);
        let options = Options { confinement: order.confinement, ..Options::new(Mode::Build) };
        let on_event = |event: super::Event| outbox.note(event);
        let context =
            Context::new(&plan, store, self.remotes, &self.host, &options, self.cancel, &on_event);
        let BuildSpec {
            step,
            derivation,
            action,
            materials,
            encrypted,
            provenance,
            tools,
            may_reuse,
            ..
        } = order;
        let tools = tools.iter().filter_map(|name| plan.toolbox.get(name)).collect();
        let resolved =
            Resolved { key: derivation.key(), derivation, action, tools, can_be_built: true };
        let task = Task {
            id: STEP,
            step: &step,
            resolved: &resolved,
            materials,
            checkouts: HashMap::new(),
            share,
            provenance,
            may_reuse,
        };
        let sent = SentTrees::default();
        encrypted.into_iter().for_each(|tree| sent.add(tree));
        context.deliver(task, &PrivateTrees { mailbox, sent: &sent })
    }
}

impl Context<'_> {
    fn deliver(&self, mut task: Task, private: &PrivateTrees) -> Result<Verdict, Failure> {
        let (key, is_cached, may_reuse) = (task.resolved.key, task.step.spec.cache, task.may_reuse);
        let _lock = loop {
            match self.store.try_lock_key(key)? {
                Some(lock) => break lock,
                None => self.cancel.sleep(std::time::Duration::from_millis(200))?,
            }
        };
        if may_reuse
            && let Some(theirs) = self.peek_at_remotes(key)?
            && self.is_on_a_remote(theirs.record.output.own.tree)?
        {
            return Ok(self.delivery(&theirs, None));
        }
        // The node's own result is not taken: it may have been removed from the remote on purpose, or
        // have been built for a driver that is not trusted to sign.
        let inputs = task.materials.trees();
        for &tree in &inputs {
            match self.obtain(STEP, tree, private)? {
                Some(checkout) => task.checkouts.insert(tree, checkout),
                None if self.troubles().has_damage => {
                    return Err(Failure::new(
                        "an input is damaged on the remote; run `mlb cache verify --repair --remote URL`, and then this again",
                    ));
                }
                None => return Ok(Verdict::Lost("could not pull an input".into())),
            };
        }
        let base = task.materials.base.map(|base| task.checkouts[&base].clone());
        let built = self.build(task);
        for snapshot in std::mem::take(
            &mut *self.unpushed_snapshots.lock().unwrap_or_else(PoisonError::into_inner),
        ) {
            self.push(STEP, &Upload::Snapshot(snapshot));
        }
        if built.is_err() && is_cached {
            self.push(STEP, &Upload::LogOfFailure(key));
        }
        let Outcome::Bound(Binding { checkout: Some(output), .. }) = built? else {
            return Err(Failure::new("its output has left the node's store"));
        };

        let stored = || {
            self.store
                .result(key)?
                .ok_or_else(|| Failure::new("its result has left the node's store"))
        };
        let mut result = stored()?;
        if is_cached {
            self.push(
                STEP,
                &Upload::Result { result: Arc::new(result.clone()), similar: inputs.clone() },
            );
        }
        // If another machine's output came first, the push has put that into the store.
        if may_reuse {
            result = stored()?;
        }
        let (tree, label) = (result.record.output.own.tree, result.record.label.clone());
        self.store.record_uses(vec![Use {
            label,
            key: Some(key),
            failed: None,
            tree: Some(tree),
        }])?;
        if is_cached {
            return self.confirm_push(&result, &inputs, may_reuse);
        }
        // An output that is an input again needs no sending, and cannot be its own base.
        if private.sent.get(tree).is_some() || inputs.contains(&tree) {
            return Ok(self.delivery(&result, None));
        }
        let (mailbox, meter) = (private.mailbox, &Meter::default());
        let send = || Ok(EncryptedTree::send(mailbox, &output, base.as_ref(), meter, self.cancel)?);
        // It is a failure and not a lost job: an effect that has happened is not repeated.
        let encrypted = persist(send).map_err(|Failure { message, .. }| {
            Failure::new(format!("its script succeeded, but its output was not pushed: {message}"))
        })?;
        Ok(self.delivery(&result, Some(encrypted)))
    }

    /// Elsewhere a push that fails is a warning. A job exists only to put its result on the run's remote.
    fn confirm_push(
        &self,
        result: &Sealed<BuildResult>,
        inputs: &[TreeId],
        may_reuse: bool,
    ) -> Result<Verdict, Failure> {
        let has_trouble = !self.troubles().push.is_empty();
        let remote = self.remotes.iter().find(|remote| remote.is_writable());
        // After a rebuild the driver and the next jobs need this tree, whichever result the remote keeps.
        if let Some(remote) = remote.filter(|_| has_trouble || !may_reuse) {
            let (tree, meter) = (result.record.output.own.tree, &Meter::default());
            let push_tree =
                || Ok(remote.renewed().push_tree(self.store, tree, inputs, meter, self.cancel)?);
            if let Err(Failure { message, .. }) = persist(push_tree) {
                return Ok(Verdict::Lost(format!("could not push: {message}")));
            }
            // The remote has just taken the tree, so another job would fare no better with the result.
            if has_trouble
                && let Err(failure) = self.push_result(STEP, &remote.renewed(), result, inputs)
            {
                return Err(Failure::new(format!(
                    "its script succeeded, but its result was not pushed: {}; let jobs write all of the remote, and run it again",
                    failure.message
                )));
            }
        }
        Ok(self.delivery(result, None))
    }

    fn delivery(&self, result: &Sealed<BuildResult>, encrypted: Option<EncryptedTree>) -> Verdict {
        let caches = self.notes().remove(&STEP).unwrap_or_default().caches;
        Verdict::Delivered(Box::new(Delivery {
            result: result.record.clone(),
            is_own: result.is_built_here(),
            encrypted,
            push_errors: self.troubles().push.iter().cloned().collect(),
            caches: caches.into_iter().map(|(name, used)| (name.into(), used)).collect(),
            requests: self.remotes.iter().map(|remote| remote.traffic().requests).sum(),
        }))
    }
}
