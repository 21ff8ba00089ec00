//! Steps as Slurm jobs.

mod commands;
mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mlb_store::cloud::Variables;
use mlb_store::{Cancel, FileId, Remote, Traffic};

use self::watch::{Standing, Watch};
use super::facts::{Facts, Questions};
use super::mail::{Mailbox, ORDER};
use super::order::{self, News, Order, Progress, TICKET, Ticket, Verdict};
use super::{Executor, Pool};
use crate::realise::{Attempt, Context, Task};
use crate::recipe::step::StepSpec;
use crate::{Event, Failure, Host, SlurmSettings};

const STORE: &str = "/var/tmp/mlb-%u";
const POLL: Duration = Duration::from_secs(10);
/// A job has said that it failed, and only Slurm knows whether that was the step's fault.
const EAGER_POLL: Duration = Duration::from_secs(2);
/// What a job gets beyond its step's `timeout`, to pull and push.
const FOR_TRANSFERS: Duration = Duration::from_secs(15 * 60);

pub struct Slurm {
    settings: SlurmSettings,
    mlb: String,
    env: Variables,
    ticket: Ticket,
    mailbox: Mailbox,
    watch: Mutex<Watch>,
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

/// What a job's standing means, given its last word if it had one. `None` while it lives.
fn outcome(id: &str, standing: &Standing, said: &mut Option<Verdict>) -> Option<Verdict> {
    let (state, complaint) = match standing {
        Standing::Unknown => return None,
        Standing::Listed(entry) => (entry.state.as_str(), entry.complaint.as_ref()),
        Standing::Forgotten => ("COMPLETED", None),
    };
    let failed = |why: &str| Verdict::Failed(Failure::new(format!("job {id} {why}")));
    Some(match state {
        "NODE_FAIL" | "BOOT_FAIL" => Verdict::Lost(format!("job {id} lost its node")),
        "PREEMPTED" => Verdict::Lost(format!("job {id} was pre-empted")),
        "CANCELLED" => failed("was cancelled from outside; run it again"),
        "TIMEOUT" | "DEADLINE" => failed("reached its time limit; raise the step's `timeout`"),
        "OUT_OF_MEMORY" => failed("ran out of memory; raise the step's `memory`"),
        "COMPLETED" | "FAILED" => match (said.take(), complaint) {
            (Some(Verdict::Lost(why)), _) => Verdict::Lost(format!("job {id} {why}")),
            (Some(verdict), _) => verdict,
            (None, Some(complaint)) => failed(&format!(
                "could not work: {complaint}; a node needs mlb at `slurm.mlb`, room at `slurm.store`, and the remote"
            )),
            (None, None) => Verdict::Lost(format!("job {id} ended without a word")),
        },
        _ => return None,
    })
}

impl Slurm {
    /// Jobs get the variables of `host`, and the `further` ones.
    pub fn new(
        settings: SlurmSettings,
        remotes: &[Remote],
        host: &Host,
        further: Vec<(String, String)>,
        cancel: Cancel,
        on_event: fn(Event),
    ) -> Result<Self, Failure> {
        let ticket = Ticket {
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
        let mut env = host.env.clone();
        env.0.extend(further);
        Ok(Self {
            mailbox: Mailbox::new(remotes, &ticket)?,
            settings,
            mlb,
            env,
            ticket,
            watch: Mutex::default(),
            cancel,
            on_event,
        })
    }

    /// Of the letters.
    pub fn traffic(&self) -> Traffic {
        self.mailbox.traffic()
    }

    fn watch(&self) -> MutexGuard<'_, Watch> {
        self.watch.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Submits one job, and waits for its end.
    fn attempt(
        &self,
        options: &[String],
        order: &Order,
        tell: &mut dyn FnMut(Progress),
    ) -> Result<Verdict, Failure> {
        self.cancel.check()?;
        let ticket = Ticket { job: random_id()?, ..self.ticket.clone() };
        let mut env = self.env.clone();
        env.0.insert(TICKET.into(), serde_json::to_string(&ticket).map_err(std::io::Error::from)?);
        let mut letters = vec![self.mailbox.name(ticket.job, ORDER)];
        self.mailbox.send(&letters[0], order)?;
        let verdict = commands::submit(&env, &self.mlb, options).and_then(|id| {
            self.watch().add(&id);
            let verdict = self.follow(&id, ticket.job, &mut letters, tell);
            // The first to notice an interruption cancels all jobs in one call.
            let doomed = if verdict.is_err() { self.watch().take_live() } else { Vec::new() };
            self.watch().remove(&id);
            if !doomed.is_empty()
                && let Err(failure) = commands::cancel(&self.env, &doomed)
            {
                tell(Progress::Trouble(format!(
                    "{}; run `scancel {}`",
                    failure.message,
                    doomed.join(" ")
                )));
            }
            verdict
        });
        self.mailbox.discard(&letters);
        verdict
    }

    /// It fails only if it is interrupted. The names of the job's letters are added to `letters`.
    fn follow(
        &self,
        id: &str,
        job: FileId,
        letters: &mut Vec<String>,
        tell: &mut dyn FnMut(Progress),
    ) -> Result<Verdict, Failure> {
        /// How long a job that has ended waits for a remote that cannot be read.
        const PATIENCE: Duration = Duration::from_secs(300);
        let (submitted, poll) = (Instant::now(), self.settings.poll.unwrap_or(POLL));
        let (mut said, mut shown_reason, mut last_heard) = (None, String::new(), Instant::now());
        tell(Progress::Queued { job: id, reason: "submitted" });
        loop {
            self.cancel.sleep(Duration::from_millis(50))?;
            let mut watch = self.watch();
            let pause = if said.is_some() { poll.min(EAGER_POLL) } else { poll };
            let looks =
                [watch.look_at_queue(&self.env, pause), watch.look_for_letters(&self.mailbox)];
            let standing = watch.standing(id, submitted);
            drop(watch);
            for failure in looks.into_iter().filter_map(Result::err) {
                tell(Progress::Trouble(format!("{}; still waiting for the jobs", failure.message)));
            }
            if let Standing::Listed(entry) = &standing
                && entry.state == "PENDING"
                && entry.reason != "None"
                && entry.reason != shown_reason
            {
                shown_reason.clone_from(&entry.reason);
                tell(Progress::Queued { job: id, reason: &entry.reason });
            }

            // The last listing may be older than the job's end.
            let has_ended = outcome(id, &standing, &mut None).is_some();
            let mut is_up_to_date = true;
            while said.is_none() {
                let name = self.mailbox.name(job, letters.len());
                if !has_ended && !self.watch().has_letter(&name) {
                    break;
                }
                match self.mailbox.read::<News>(&name) {
                    Ok(Some(news)) => {
                        tell(Progress::News { job: id, news: &news });
                        letters.push(name);
                        said = news.verdict;
                    }
                    Ok(None) => break,
                    Err(failure) => {
                        tell(Progress::Trouble(failure.message));
                        is_up_to_date = false;
                        self.cancel.sleep(EAGER_POLL)?;
                        break;
                    }
                }
            }
            if is_up_to_date {
                last_heard = Instant::now();
            }
            if let Some(success) =
                said.take_if(|said| matches!(said, Verdict::Surveyed(_) | Verdict::Delivered(_)))
            {
                return Ok(success);
            }
            if (is_up_to_date || last_heard.elapsed() > PATIENCE)
                && let Some(verdict) = outcome(id, &standing, &mut said)
            {
                return Ok(verdict);
            }
        }
    }
}

impl Executor for Slurm {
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

    fn survey(&self, pool: &Pool, questions: &Questions, _: &Host) -> Result<Facts, Failure> {
        let gpu = Vec::from_iter(pool.has_gpus.then(|| "--gres=gpu:1".to_owned()));
        // A short job fits into the gaps of a schedule.
        let short = ["--job-name=mlb-survey", "--time=5"].map(String::from);
        let (options, order) = (
            [&pool.general, &gpu, &pool.own, &short[..]].concat(),
            Order::Survey(questions.clone()),
        );
        let mut tell = |progress: Progress| match progress {
            Progress::Queued { job, reason } => (self.on_event)(Event::Waiting {
                title: "the nodes' facts",
                reason: &format!("job {job}: {reason}"),
            }),
            Progress::Trouble(trouble) => (self.on_event)(Event::Warning(&trouble)),
            Progress::News { .. } => {}
        };
        match order::with_retries(
            || self.attempt(&options, &order, &mut tell),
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
        context.dispatch(task, &|order, tell| self.attempt(&options, order, tell))
    }
}
