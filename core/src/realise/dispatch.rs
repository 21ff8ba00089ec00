//! The driver's side of a job on a cluster: put its inputs on the remote, order it, and take its result.

use std::io::Write;
use std::sync::{Arc, PoisonError};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mlb_store::{Direction, Sealed, TreeId};

use super::context::{Attempt, Context, Outcome};
use super::state::Binding;
use super::{Event, JobReport, Status, Task};
use crate::executor::facts::Questions;
use crate::executor::order::{self, BuildOrder, Delivery, Order, Progress, Verdict};
use crate::plan::NodeId;
use crate::recipe::template::Variable;
use crate::{Failure, caches, derive};

/// Submits one job, and waits for its end.
type Submit<'a> = dyn Fn(&Order, &mut dyn FnMut(Progress)) -> Result<Verdict, Failure> + 'a;

impl Context<'_> {
    pub(crate) fn name_of(&self, id: NodeId) -> &str {
        &self.plan.nodes[id].name
    }

    fn order_for(&self, task: &Task) -> BuildOrder {
        let (node, resolved) = (&self.plan.nodes[task.id], task.resolved);
        let site = self.plan.site_of(task.step).expect("only steps in a pool are dispatched");
        let tools: Vec<_> = resolved.tools.iter().map(|tool| tool.declared.clone()).collect();
        let (mut probes, asks_cpu) = (site.probes.clone(), task.step.used.contains(&Variable::Cpu));
        probes.retain(|name, _| task.step.used.contains(&Variable::Probe(name.clone())));
        let questions = Questions {
            project: self.plan.project.clone(),
            probes,
            tools: tools.iter().cloned().collect(),
            has_gpus: task.step.spec.gpus > 0,
        };
        let mut step = task.step.clone();
        step.spec.secrets.iter_mut().for_each(|secret| secret.pack(self.host, &self.plan.project));
        BuildOrder {
            name: node.name.clone(),
            label: node.label.clone(),
            answers: derive::of_node(&step, &resolved.tools, &site.facts, &questions, asks_cpu),
            step,
            derivation: resolved.derivation.clone(),
            action: resolved.action.clone(),
            materials: task.materials.clone(),
            provenance: task.provenance.clone(),
            tools,
            questions,
            asks_cpu,
            caches: self.plan.caches.clone(),
            confinement: self.options.confinement,
            may_reuse: task.may_reuse,
        }
    }

    /// Sends the inputs that may be only here: `path` sources, and the outputs of uncached steps.
    fn supply(&self, task: &Task, is_retry: bool) -> Result<(), Failure> {
        let Some(remote) = self.remotes.iter().find(|remote| remote.is_writable()) else {
            return Ok(());
        };
        // The lock is held throughout, so that a tree that many jobs need is sent once.
        let mut supplied = self.supplied.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted: Vec<_> =
            task.checkouts.keys().filter(|tree| is_retry || !supplied.contains(*tree)).collect();
        let before = task
            .provenance
            .predecessor
            .filter(|_| !wanted.is_empty())
            .and_then(|key| self.past_result(key));
        let similar: Vec<TreeId> =
            before.iter().flat_map(|(result, _)| result.provenance.local_sources()).collect();
        for tree in wanted {
            let meter = self.options.meters.add(Direction::Up, &self.plan.nodes[task.id].title());
            remote.push_tree(self.store, *tree, &similar, &meter, self.cancel)?;
            supplied.insert(*tree);
        }
        Ok(())
    }

    pub(crate) fn dispatch(&self, task: Task, submit: &Submit) -> Attempt {
        let (title, key) = (&self.plan.nodes[task.id].title(), task.resolved.key);
        let (order, mut report) =
            (Order::Build(Box::new(self.order_for(&task))), JobReport::default());
        let mut log = self.store.create_log(key)?;
        let attempt = || {
            self.supply(&task, report.attempts > 0)?;
            report.attempts += 1;
            submit(&order, &mut |progress| match progress {
                Progress::Queued { job, reason } => {
                    report.id = job.into();
                    (self.on_event)(Event::Waiting {
                        title,
                        reason: &format!("job {job}: {reason}"),
                    });
                }
                Progress::Trouble(trouble) => self.warn(trouble),
                Progress::News { job, news } => {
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

        let Delivery { result, is_own, caches, requests } = *delivery;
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
