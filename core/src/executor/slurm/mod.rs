//! Steps as Slurm jobs.

mod commands;
mod job;
mod watch;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mlb_store::cloud::Variables;
use mlb_store::{Cancel, FileId, Remote, Traffic};

use self::job::Job;
use self::watch::Watch;
use super::environment::JobEnvironment;
use super::facts::{Facts, ProbeRequest};
use super::mail::MessageChannel;
use super::order::{self, JobKind, JobSpec, JobToken, Progress, Verdict};
use super::private_trees::{PrivateTrees, SentTrees};
use super::{Executor, Pool};
use crate::realise::{Attempt, Context, Task};
use crate::recipe::step::StepSpec;
use crate::{Event, Failure, Host, SlurmSettings};

const STORE: &str = "/var/tmp/mlb-%u";
/// What a job gets beyond its step's `timeout`, to pull and push.
const FOR_TRANSFERS: Duration = Duration::from_secs(15 * 60);

pub struct Slurm {
    settings: SlurmSettings,
    mlb: String,
    /// For squeue and scancel, which store none of it.
    env: Variables,
    /// sbatch passes all of it on to the job.
    sbatch_env: Variables,
    environment: JobEnvironment,
    signing_key: Option<String>,
    sent_trees: SentTrees,
    token: JobToken,
    mailbox: MessageChannel,
    watch: Watch,
    /// The controller gets one submission at a time.
    submitting: Mutex<()>,
    is_winding_down: AtomicBool,
    cancel: Cancel,
    /// For surveys, which come before the run.
    on_event: fn(Event),
}

fn random_id() -> std::io::Result<FileId> {
    mlb_store::random().map(|bytes| FileId::of(&bytes))
}

fn resources(spec: &StepSpec) -> Vec<String> {
    let attempts = spec.retries.saturating_add(1);
    let time =
        spec.timeout.map(|timeout| timeout.saturating_mul(attempts).saturating_add(FOR_TRANSFERS));
    let options = [
        spec.cpus.map(|cpus| format!("--cpus-per-task={cpus}")),
        spec.memory.map(|bytes| format!("--mem={}M", bytes.div_ceil(1 << 20))),
        (spec.gpus > 0).then(|| format!("--gres=gpu:{}", spec.gpus)),
        time.map(|time| format!("--time={}", time.as_secs().div_ceil(60))),
    ];
    options.into_iter().flatten().collect()
}

/// mlb's own settings, for nodes that have none of the driver's files.
pub struct JobSettings {
    /// None of them is a secret.
    pub variables: Vec<(String, String)>,
    pub signing_key: Option<String>,
}

fn is_sbatch_setting(name: &str) -> bool {
    let starts_with = |prefixes: [&str; 2]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    // A driver may itself be a job, whose size must not pass for that of its own.
    starts_with(["SLURM_", "SBATCH_"]) && !starts_with(["SLURM_MEM_", "SLURM_CPUS_"])
}

impl Slurm {
    pub fn new(
        settings: SlurmSettings,
        remotes: &[Remote],
        host: &Host,
        for_jobs: JobSettings,
        cancel: Cancel,
        on_event: fn(Event),
    ) -> Result<Self, Failure> {
        let token = JobToken {
            version: order::VERSION.into(),
            remotes: remotes
                .iter()
                .map(|remote| (remote.address(), remote.is_writable()))
                .collect(),
            store: settings.store.clone().unwrap_or(STORE.into()),
            secret_files: host.secret_files.clone(),
            run: random_id()?,
            job: random_id()?,
            key: mlb_store::random()?,
        };
        let mlb = match &settings.mlb {
            Some(path) => path.clone(),
            None => fs_err::canonicalize(&host.executable)?.to_string_lossy().into_owned(),
        };
        let environment = JobEnvironment::new(&host.env, remotes);
        let mut sbatch_env = environment.common.clone();
        sbatch_env
            .0
            .extend(host.env.0.clone().into_iter().filter(|(name, _)| is_sbatch_setting(name)));
        sbatch_env.0.extend(for_jobs.variables);
        Ok(Self {
            mailbox: MessageChannel::new(remotes, &token)?,
            settings,
            mlb,
            env: host.env.clone(),
            sbatch_env,
            environment,
            signing_key: for_jobs.signing_key,
            sent_trees: SentTrees::default(),
            token,
            watch: Watch::default(),
            submitting: Mutex::default(),
            is_winding_down: AtomicBool::default(),
            cancel,
            on_event,
        })
    }

    /// Of the letters.
    pub fn traffic(&self) -> Traffic {
        self.mailbox.traffic()
    }
}

/// However the run ends. A driver that is killed leaves the trees, which its jobs still need.
impl Drop for Slurm {
    fn drop(&mut self) {
        if *self.sent_trees.needs_cleanup.get_mut() {
            self.mailbox.discard_parts(None);
        }
    }
}

impl Executor for Slurm {
    fn private_trees(&self) -> Option<PrivateTrees<'_>> {
        Some(PrivateTrees { mailbox: &self.mailbox, sent: &self.sent_trees })
    }

    fn pool_of(&self, step: Option<&str>, gpus: u32) -> Option<Pool> {
        let SlurmSettings { general, gpu, steps, .. } = &self.settings;
        let own = step.and_then(|step| steps.get(step)).cloned().unwrap_or_default();
        let general = general.iter().chain(gpu.iter().filter(|_| gpus > 0)).cloned().collect();
        (own.is_local != Some(true)).then_some(Pool {
            general,
            own: own.options,
            has_gpus: gpus > 0,
        })
    }

    fn is_local_probe(&self, name: &str) -> bool {
        self.settings.local_probes.iter().any(|local| local == name)
    }

    fn wind_down(&self) {
        let ids = self.watch.live();
        if !self.is_winding_down.swap(true, Ordering::SeqCst) && !ids.is_empty() {
            // If this fails, they only run.
            let _ = commands::cancel(&self.env, &[vec!["--state=PENDING".into()], ids].concat());
        }
    }

    fn survey(&self, pool: &Pool, questions: &ProbeRequest, _: &Host) -> Result<Facts, Failure> {
        let gpu = Vec::from_iter(pool.has_gpus.then(|| "--gres=gpu:1".to_owned()));
        // A short job fits into the gaps of a schedule.
        let short = ["--job-name=mlb-survey", "--time=5"].map(String::from);
        let options = [&pool.general, &gpu, &pool.own, &short[..]].concat();
        let spec = JobSpec {
            order: JobKind::Survey(questions.clone()),
            variables: self.environment.for_order(questions, None),
            signing_key: None,
        };
        let mut tell = |progress: Progress| match progress {
            Progress::Queued { job, reason } => (self.on_event)(Event::Waiting {
                title: "the nodes' facts",
                reason: &format!("job {job}: {reason}"),
            }),
            Progress::Warning(trouble) => (self.on_event)(Event::Warning(&trouble)),
            Progress::Update { .. } => {}
        };
        match order::with_retries(
            || Job::run(self, &options, &spec, &mut tell),
            |why| (self.on_event)(Event::Warning(&why)),
        )? {
            Verdict::Surveyed(facts) => Ok(*facts),
            _ => Err(Failure::new("a job answered another order")),
        }
    }

    fn build(&self, context: &Context, task: Task) -> Attempt {
        let Some(pool) = &task.step.pool else { return context.build(task) };
        // A job that an earlier driver left for this key goes first, and this one then finds its result.
        let named = [
            format!("--job-name=mlb-{}-{:.12}", context.name_of(task.id), task.resolved.key),
            "--dependency=singleton".into(),
        ];
        let options = [&named[..], &pool.general, &resources(&task.step.spec), &pool.own].concat();
        context.dispatch(task, &|order, tell| {
            let spec = JobSpec {
                variables: self.environment.for_order(&order.questions, Some(&order.step)),
                signing_key: self.signing_key.clone(),
                order: JobKind::Build(order.into()),
            };
            Job::run(self, &options, &spec, tell)
        })
    }
}
