//! The driver's side of a job on a cluster: put its inputs on the remote, order it, and take its result.

use std::io::Write;
use std::sync::{Arc, PoisonError};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mlb_store::{Checkout, Direction, Presence, Sealed, TreeId};

use super::context::{Attempt, Context, Outcome};
use super::state::Binding;
use super::{Event, JobReport, Status, Task};
use crate::dockerfile::action::{Action, RunMount};
use crate::executor::facts::ProbeRequest;
use crate::executor::order::{self, BuildSpec, Delivery, Progress, Verdict};
use crate::executor::private_trees::{EncryptedTree, PrivateTrees};
use crate::plan::instruction::Chain;
use crate::plan::{NodeId, Step, Work};
use crate::recipe::template::Variable;
use crate::{Failure, caches, derive};

/// Submits one job, and waits for its end.
type Submit<'a> = dyn Fn(BuildSpec, &mut dyn FnMut(Progress)) -> Result<Verdict, Failure> + 'a;

/// The step without the secrets that it does not use. Every instruction of a Dockerfile lists them all.
fn without_unused_secrets(step: &Step, action: Option<&Action>) -> Step {
    let mut step = step.clone();
    if !step.runs_a_command() {
        step.spec.secrets.clear();
        step.spec.pass_env.clear();
        // The action has them expanded. Only a command needs them beyond that, to mask its log.
        if let Some(part) = &mut step.part {
            part.chain = Arc::new(Chain { arguments: Arc::default(), ..(*part.chain).clone() });
        }
    } else if let Some(Action::Run(run)) = action {
        step.spec.secrets.retain(|secret| {
            let mounts_it =
                |mount: &_| matches!(mount, RunMount::Secret { id, .. } if *id == secret.id);
            run.mounts.iter().any(mounts_it)
        });
    }
    step
}

/// Each tree that the step sees, with the node that it comes from.
fn material_trees(task: &Task) -> Vec<(NodeId, TreeId)> {
    let (view, materials) = (&task.step.view, &task.materials);
    let inputs = materials.inputs.iter().map(|input| (input.id, input.checkout));
    view.base
        .zip(materials.base)
        .into_iter()
        .chain(view.root.zip(materials.root))
        .chain(inputs)
        .collect()
}

impl Context<'_> {
    pub(crate) fn name_of(&self, id: NodeId) -> &str {
        &self.plan.nodes[id].name
    }

    fn order_for(&self, task: &Task, private: &PrivateTrees) -> BuildSpec {
        let (node, resolved) = (&self.plan.nodes[task.id], task.resolved);
        let site = self.plan.site_of(task.step).expect("only steps in a pool are dispatched");
        let tools: Vec<_> = resolved.tools.iter().map(|tool| tool.declared.clone()).collect();
        let (mut probes, asks_cpu) = (site.probes.clone(), task.step.used.contains(&Variable::Cpu));
        probes.retain(|name, _| task.step.used.contains(&Variable::Probe(name.clone())));
        let questions = ProbeRequest {
            project: self.plan.project.clone(),
            probes,
            tools: tools.iter().cloned().collect(),
            has_gpus: task.step.spec.gpus > 0,
        };
        let mut step = without_unused_secrets(task.step, resolved.action.as_ref());
        step.spec.secrets.iter_mut().for_each(|secret| secret.pack(self.host, &self.plan.project));
        BuildSpec {
            name: node.name.clone(),
            label: node.label.clone(),
            answers: derive::of_node(&step, &resolved.tools, &site.facts, &questions, asks_cpu),
            step,
            derivation: resolved.derivation.clone(),
            action: resolved.action.clone(),
            materials: task.materials.clone(),
            encrypted: private.sent.needed_for(&task.materials.trees()),
            provenance: task.provenance.clone(),
            tools,
            questions,
            asks_cpu,
            caches: self.plan.caches.clone(),
            confinement: self.options.confinement,
            may_reuse: task.may_reuse,
        }
    }

    /// Makes sure that the job can get the inputs that are in this store. Those without a result,
    /// which are `path` sources and the outputs of uncached steps, are sent encrypted.
    fn supply(&self, task: &Task, private: &PrivateTrees, is_retry: bool) -> Result<(), Failure> {
        let Some(remote) = self.remotes.iter().find(|remote| remote.is_writable()) else {
            return Ok(());
        };
        let meter = || self.options.meters.add(Direction::Up, &self.plan.nodes[task.id].title());
        // The lock is held throughout, so that a tree that many jobs need is sent once.
        let mut supplied = self.supplied.lock().unwrap_or_else(PoisonError::into_inner);
        for (id, tree) in material_trees(task) {
            let Some(checkout) = task.checkouts.get(&tree) else { continue };
            let is_published = match &self.plan.nodes[id].work {
                Work::Path(_) => false,
                Work::Pinned(_) => true,
                Work::Step(step) => step.spec.cache,
            };
            if !is_published && private.sent.get(tree).is_none() {
                private.sent.expect_parts();
                let sent =
                    EncryptedTree::send(private.mailbox, checkout, None, &meter(), self.cancel)?;
                private.sent.add(sent);
            } else if is_published && (is_retry || !supplied.contains(&tree)) {
                remote.push_tree(self.store, tree, &[], &meter(), self.cancel)?;
                supplied.insert(tree);
            }
        }
        Ok(())
    }

    /// Gives `None` for a tree that no process of this run has sent encrypted, or whose base is lost.
    pub(super) fn pull_encrypted(
        &self,
        id: NodeId,
        tree: TreeId,
        private: &PrivateTrees,
    ) -> Result<Option<Checkout>, Failure> {
        let Some(encrypted) = private.sent.get(tree) else { return Ok(None) };
        let base = match encrypted.base.map(|base| self.obtain(id, base, private)).transpose()? {
            Some(None) => return Ok(None),
            base => base.flatten(),
        };
        let meter = self.options.meters.add(Direction::Down, &self.plan.nodes[id].title());
        let received =
            encrypted.receive(private.mailbox, self.store, base.as_ref(), &meter, self.cancel);
        self.or_miss(received.map(Some))
    }

    /// From the store, or else in whichever form it is on a remote.
    pub(super) fn obtain(
        &self,
        id: NodeId,
        tree: TreeId,
        private: &PrivateTrees,
    ) -> Result<Option<Checkout>, Failure> {
        match self.store.checkout(tree)? {
            Presence::Whole(checkout) => Ok(Some(checkout)),
            _ if private.sent.get(tree).is_some() => self.pull_encrypted(id, tree, private),
            _ => self.pull(id, tree, None),
        }
    }

    pub(crate) fn dispatch(&self, task: Task, submit: &Submit) -> Attempt {
        let (title, key) = (&self.plan.nodes[task.id].title(), task.resolved.key);
        let private = self.plan.executor.private_trees().expect("only a cluster dispatches");
        if !task.step.spec.cache {
            private.sent.expect_parts();
        }
        let mut report = JobReport::default();
        let mut log = self.store.create_log(key)?;
        let attempt = || {
            self.supply(&task, &private, report.attempts > 0)?;
            report.attempts += 1;
            submit(self.order_for(&task, &private), &mut |progress| match progress {
                Progress::Queued { job, reason } => {
                    report.id = job.into();
                    (self.on_event)(Event::Waiting {
                        title,
                        reason: &format!("job {job}: {reason}"),
                    });
                }
                Progress::Warning(trouble) => self.warn(trouble),
                Progress::Update { job, news } => {
                    if let Some(node) = &news.node {
                        report.node.clone_from(node);
                        (self.on_event)(Event::Placed { title, job, node });
                    }
                    let bytes = &BASE64_STANDARD.decode(&news.printed).unwrap_or_default();
                    // The job pushes the log too.
                    let _ = log.write_all(bytes);
                    (self.on_event)(Event::Printed { title, bytes });
                    news.warnings.iter().for_each(|warning| self.warn(warning.clone()));
                }
            })
        };
        let verdict = order::with_retries(attempt, |why| self.warn(format!("`{title}`: {why}")));
        self.notes().entry(task.id).or_default().job = Some(report.clone());
        let verdict =
            verdict.map_err(|failure| Failure { log: Some(log.path().into()), ..failure })?;
        let Verdict::Delivered(delivery) = verdict else {
            return Err(Failure::new("a job answered another order"));
        };

        let Delivery { result, is_own, encrypted, push_errors, caches, requests } = *delivery;
        encrypted.into_iter().for_each(|tree| private.sent.add(tree));
        self.troubles().push.extend(push_errors);
        let mut notes = self.notes();
        let notes = notes.entry(task.id).or_default();
        let known = |(name, used): (String, _)| Some((caches::Tool::named(&name)?.name(), used));
        notes.caches = caches.into_iter().filter_map(known).collect();
        notes.job = Some(JobReport {
            requests,
            build_seconds: result.build_millis as f64 / 1000.0,
            ..report
        });
        // A job that found it on the remote has printed nothing, and the real log is there.
        if log.metadata()?.len() > 0 {
            self.store.keep_log(key, log.path())?
        } else {
            fs_err::remove_file(log.path())?
        }
        let (output, result) = (result.output.clone(), Sealed::built_here(result));
        if is_own {
            self.store.put_result(&result)?;
        }
        Ok(Outcome::Delivered(Binding {
            output,
            result: (is_own && task.step.spec.cache).then(|| Arc::new(result)),
            pin: None,
            checkout: None,
            status: if is_own { Status::Built } else { Status::Remote },
        }))
    }
}
