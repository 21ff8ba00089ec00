//! The driver's side of a job: put its inputs on the remote, submit it, and take its result.

use std::borrow::Cow;
use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mlb_store::{Direction, Sealed, TreeId};
use parking_lot::Mutex;

use super::protocol::{self, BuildJob, Delivery, Progress, Verdict};
use super::slurm::Slurm;
use crate::caches;
use crate::dockerfile::action::{Action, RunMount};
use crate::error::Failure;
use crate::host::Host;
use crate::key::{self, Fact};
use crate::options::Options;
use crate::plan::instruction::Chain;
use crate::plan::machines::ProbeRequest;
use crate::plan::{Plan, StepKind, Work};
use crate::recipe::variable::Variable;
use crate::report::{BuildNotes, Event, JobReport, Reporter, Status};
use crate::runner::{BuildSpec, Checkouts};
use crate::tiers::{Binding, CacheTiers};

pub(crate) struct Dispatcher<'a> {
    pub(crate) slurm: &'a Slurm,
    pub(crate) plan: &'a Plan,
    pub(crate) tiers: &'a CacheTiers<'a>,
    pub(crate) host: &'a Host,
    pub(crate) options: &'a Options,
    pub(crate) reporter: &'a Reporter<'a>,
    /// The published trees that have been pushed for jobs.
    pub(crate) pushed: Mutex<HashSet<TreeId>>,
}

/// Every instruction of a Dockerfile lists all its secrets, and a job gets only those that it uses.
fn drop_unused_secrets(BuildSpec { step, keyed, .. }: &mut BuildSpec) {
    if !step.runs_a_command() {
        step.spec.secrets.clear();
        step.spec.pass_env.clear();
        // The action has the ARGs expanded. Only a command needs them beyond that, to mask its log.
        if let StepKind::Instruction(part) = &mut step.kind {
            part.chain = Arc::new(Chain { arguments: Arc::default(), ..(*part.chain).clone() });
        }
    } else if let Some(Action::Run(run)) = &keyed.action {
        step.spec.secrets.retain(|secret| {
            let mounts_it =
                |mount: &_| matches!(mount, RunMount::Secret { id, .. } if *id == secret.id);
            run.mounts.iter().any(mounts_it)
        });
    }
}

impl Dispatcher<'_> {
    /// The driver looks for results as if the nodes had its own user ids. Before a step is built, the
    /// nodes are asked, and if they have many ids it gets its usual key.
    fn fitted_to_nodes<'s>(&self, spec: &'s BuildSpec) -> Result<Cow<'s, BuildSpec>, Failure> {
        let mut spec = Cow::Borrowed(spec);
        if spec.keyed.derivation.get(Fact::UserIds.name()) == Some(key::ONE_ID)
            && let Some((nodes, _)) = self.plan.nodes_of(&spec.step, (Some(self.slurm), None))
            && !nodes.has_one_id()?
        {
            let keyed = &mut spec.to_mut().keyed;
            keyed.derivation.set(Fact::UserIds, key::MANY_IDS);
            keyed.key = keyed.derivation.key();
        }
        Ok(spec)
    }

    fn job_for(&self, spec: &BuildSpec, may_reuse: bool) -> BuildJob {
        let (mut spec, step) = (spec.clone(), &spec.step);
        let site = self.plan.site_of(step).expect("only steps in a pool are dispatched");
        let mut probes = site.probes.clone();
        probes.retain(|name, _| step.used.contains(&Variable::Probe(name.clone())));
        let request = ProbeRequest {
            project: spec.project.clone(),
            probes,
            tools: spec.keyed.tools.iter().cloned().collect(),
            has_gpus: step.spec.gpus > 0,
            has_cpu: step.used.contains(&Variable::Cpu),
            ..ProbeRequest::default()
        };
        drop_unused_secrets(&mut spec);
        spec.step
            .spec
            .secrets
            .iter_mut()
            .for_each(|secret| secret.pack(self.host, &request.project));
        BuildJob {
            expected: key::of_node(step, &spec.keyed.tools, &site.facts, &request),
            encrypted: self.slurm.private.needed_for(&spec.inputs.trees()),
            spec,
            request,
            confinement: self.options.confinement,
            may_reuse,
        }
    }

    /// Makes sure that the job can get the inputs that are in this store. Those without a result,
    /// which are `path` sources and the outputs of uncached steps, are sent encrypted.
    fn send_inputs(
        &self,
        spec: &BuildSpec,
        here: &Checkouts,
        is_retry: bool,
    ) -> Result<(), Failure> {
        let (CacheTiers { store, remotes, cancel, .. }, private) =
            (self.tiers, &self.slurm.private);
        let Some(remote) = remotes.iter().find(|remote| remote.is_writable()) else {
            return Ok(());
        };
        let meter = || self.tiers.meter(Direction::Up, &spec.subject.title);
        // The lock is held throughout, so that a tree that many jobs need is sent once.
        let mut pushed = self.pushed.lock();
        for (id, tree) in spec.step.view.visible().zip(spec.inputs.trees()) {
            let Some(checkout) = here.get(&tree) else { continue };
            let is_published = match &self.plan.nodes[id].work {
                Work::Path(_) => false,
                Work::Pinned(_) => true,
                Work::Step(step) => step.spec.cache,
            };
            if !is_published && private.get(tree).is_none() {
                private.expect_parts();
                private.add(private.send(checkout, None, &meter(), cancel)?);
            } else if is_published && (is_retry || !pushed.contains(&tree)) {
                remote.push_tree(store, tree, &[], &meter(), cancel)?;
                pushed.insert(tree);
            }
        }
        Ok(())
    }

    /// Builds a step in a job. `here` has those of its inputs that are in this store. The output's
    /// files stay on the remote.
    pub(crate) fn build(
        &self,
        spec: &BuildSpec,
        here: &Checkouts,
        may_reuse: bool,
        notes: &mut BuildNotes,
    ) -> Result<Binding, Failure> {
        let (title, key, store) = (&spec.subject.title, spec.keyed.key, self.tiers.store);
        let spec = &*self.fitted_to_nodes(spec)?;
        if !spec.step.spec.cache {
            self.slurm.private.expect_parts();
        }
        let (report, reporter) = (notes.job.insert(JobReport::default()), self.reporter);
        let mut log = store.start_log(key)?;
        let attempt = || {
            self.send_inputs(spec, here, report.attempts > 0)?;
            report.attempts += 1;
            self.slurm.build(self.job_for(spec, may_reuse), &mut |progress| match progress {
                Progress::Queued { job, reason } => {
                    report.id = job.into();
                    reporter
                        .send(Event::Waiting { title, reason: &format!("job {job}: {reason}") });
                }
                Progress::Warning(warning) => reporter.warn(warning),
                Progress::Update { job, update } => {
                    if let Some(node) = &update.node {
                        report.node.clone_from(node);
                        reporter.send(Event::Placed { title, job, node });
                    }
                    let bytes = &BASE64_STANDARD.decode(&update.printed).unwrap_or_default();
                    // The job pushes its log too, so an error here loses nothing.
                    let _ = log.write_all(bytes);
                    reporter.send(Event::Printed { title, bytes });
                    update.warnings.iter().for_each(|warning| reporter.warn(warning.clone()));
                }
            })
        };
        let verdict =
            protocol::with_retries(attempt, |why| reporter.warn(format!("`{title}`: {why}")))
                .map_err(|failure| Failure { log: Some(log.path().into()), ..failure })?;
        let Verdict::Delivered(delivery) = verdict else {
            return Err(Failure::new("a job answered another order"));
        };

        let Delivery { result, is_own, encrypted, push_errors, caches, requests } = *delivery;
        encrypted.into_iter().for_each(|tree| self.slurm.private.add(tree));
        self.tiers
            .errors
            .lock()
            .push
            .extend(push_errors.into_iter().map(|it| (it.message.clone(), it)));
        (report.requests, report.build_seconds) = (requests, result.build_millis as f64 / 1000.0);
        let known = |(name, used): (String, _)| Some((caches::Tool::named(&name)?.name(), used));
        notes.caches = caches.into_iter().filter_map(known).collect();
        // A job that found the result on the remote has printed nothing, and the real log is there.
        if !log.is_empty() {
            store.keep_log(result.derivation.key(), log.path())?
        } else {
            fs_err::remove_file(log.path())?
        }
        if !is_own {
            let key = Some(result.derivation.key());
            return Ok(Binding { key, ..Binding::new(result.output, Status::Remote) });
        }
        let result = Sealed::built_here(result);
        store.put_result(&result)?;
        let binding = Binding::of_result(result, Status::Built);
        Ok(Binding { result: binding.result.filter(|_| spec.step.spec.cache), ..binding })
    }
}
