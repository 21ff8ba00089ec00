//! One job, from its submission to its end.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use mlb_store::FileId;

use super::commands::{self, Refusal};
use super::watch::Standing;
use super::{Slurm, random_id};
use crate::Failure;
use crate::executor::mail::ORDER;
use crate::executor::order::{JOB_TOKEN, JobSpec, JobToken, Progress, StatusUpdate, Verdict};

const POLL: Duration = Duration::from_secs(10);
/// For a job that is about to end, where only Slurm knows whether that is the step's fault.
const EAGER_POLL: Duration = Duration::from_secs(2);
/// How long a job that has ended waits for a remote that cannot be read.
const PATIENCE: Duration = Duration::from_secs(300);
/// Every listing would carry them along.
const MAX_READ_LETTERS: usize = 8;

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

pub(super) struct Job<'a> {
    slurm: &'a Slurm,
    tell: &'a mut dyn FnMut(Progress),
    name: FileId,
    letters_read: u32,
    /// The letters that are no longer needed once it has begun.
    litter: Vec<String>,
    said: Option<Verdict>,
}

impl<'a> Job<'a> {
    pub(super) fn run(
        slurm: &'a Slurm,
        options: &[String],
        spec: &JobSpec,
        tell: &'a mut dyn FnMut(Progress),
    ) -> Result<Verdict, Failure> {
        let name = random_id()?;
        let litter = vec![slurm.mailbox.name(name, ORDER)];
        let mut job = Self { slurm, tell, name, letters_read: 0, litter, said: None };
        let verdict = match job.submit(options, spec)? {
            Ok(id) => {
                let verdict = job.follow(&id);
                if verdict.is_err() {
                    job.cancel_all();
                }
                slurm.watch.remove(&id);
                verdict
            }
            Err(verdict) => Ok(verdict),
        };
        // A job that was submitted unknown to the driver then finds no order.
        slurm.mailbox.discard(&job.litter);
        verdict
    }

    fn submit(
        &mut self,
        options: &[String],
        spec: &JobSpec,
    ) -> Result<Result<String, Verdict>, Failure> {
        let slurm = self.slurm;
        let token = serde_json::to_string(&JobToken { job: self.name, ..slurm.token.clone() });
        let mut env = slurm.sbatch_env.clone();
        env.0.insert(JOB_TOKEN.into(), token.map_err(std::io::Error::from)?);
        let later = |why: String| {
            slurm
                .cancel
                .sleep(self.poll())
                .map(|()| Err(Verdict::Lost(format!("a job was not submitted: {why}"))))
        };
        if let Err(failure) = slurm.mailbox.send(&self.litter[0], spec) {
            return Ok(later(failure.message)?);
        }
        let _turn = slurm.submitting.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            if slurm.cancel.is_cancelled() || slurm.is_winding_down.load(Ordering::SeqCst) {
                return Ok(Err(Verdict::Failed(mlb_store::Error::Cancelled.into())));
            }
            match commands::submit(&env, &slurm.mlb, options) {
                Ok(id) => {
                    slurm.watch.add(&id);
                    return Ok(Ok(id));
                }
                Err(Refusal::TooMany(_)) if !slurm.watch.live().is_empty() => {
                    _ = slurm.cancel.sleep(self.poll())
                }
                Err(Refusal::TooMany(why) | Refusal::Busy(why)) => return Ok(later(why)?),
                Err(Refusal::Final(why)) => return Ok(Err(Verdict::Failed(Failure::new(why)))),
            }
        }
    }

    fn poll(&self) -> Duration {
        self.slurm.settings.poll.unwrap_or(POLL)
    }

    /// The first job to notice an interruption does it for all, in one call.
    fn cancel_all(&mut self) {
        let ids = self.slurm.watch.take_live();
        if !ids.is_empty()
            && let Err(failure) = commands::cancel(&self.slurm.env, &ids)
        {
            (self.tell)(Progress::Warning(format!(
                "{}; run `scancel {}`",
                failure.message,
                ids.join(" ")
            )));
        }
    }

    /// It fails only if it is interrupted.
    fn follow(&mut self, id: &str) -> Result<Verdict, Failure> {
        let Slurm { watch, mailbox, env, cancel, is_winding_down, .. } = self.slurm;
        let (submitted, mut shown_reason, mut last_heard) =
            (Instant::now(), String::new(), Instant::now());
        (self.tell)(Progress::Queued { job: id, reason: "submitted" });
        loop {
            cancel.sleep(Duration::from_millis(50))?;
            let is_withdrawn = self.letters_read == 0 && is_winding_down.load(Ordering::SeqCst);
            let pause = if self.said.is_some() || is_withdrawn {
                self.poll().min(EAGER_POLL)
            } else {
                self.poll()
            };
            for failure in [watch.look_at_queue(env, pause), watch.look_for_letters(mailbox)]
                .into_iter()
                .filter_map(Result::err)
            {
                (self.tell)(Progress::Warning(format!(
                    "{}; still waiting for the jobs",
                    failure.message
                )));
            }
            let standing = watch.standing(id, submitted);
            match &standing {
                Standing::Listed(entry) if is_withdrawn && entry.state == "CANCELLED" => {
                    return Ok(Verdict::Failed(mlb_store::Error::Cancelled.into()));
                }
                Standing::Listed(entry)
                    if entry.state == "PENDING"
                        && !["None", &shown_reason].contains(&&*entry.reason) =>
                {
                    shown_reason.clone_from(&entry.reason);
                    self.show_wait(id, &entry.reason);
                }
                _ => {}
            }
            // The last listing may be older than the job's end.
            let read = self.read_letters(id, outcome(id, &standing, &mut None).is_some());
            if let Err(failure) = &read {
                (self.tell)(Progress::Warning(failure.message.clone()));
                cancel.sleep(EAGER_POLL)?;
            } else {
                last_heard = Instant::now();
            }
            if let Some(success) = self.said.take_if(|said| said.is_success()) {
                return Ok(success);
            }
            if (read.is_ok() || last_heard.elapsed() > PATIENCE)
                && let Some(verdict) = outcome(id, &standing, &mut self.said)
            {
                return Ok(verdict);
            }
        }
    }

    fn show_wait(&mut self, job: &str, reason: &str) {
        (self.tell)(match reason {
            "PartitionTimeLimit"
            | "QOSMaxWallDurationPerJobLimit"
            | "AssocMaxWallDurationPerJobLimit" => Progress::Warning(format!(
                "job {job} cannot start ({reason}), as it asks for its step's `timeout` and 15 minutes; lower that, or give the step a --time of its own"
            )),
            _ => Progress::Queued { job, reason },
        });
    }

    fn read_letters(&mut self, job: &str, has_ended: bool) -> Result<(), Failure> {
        let Slurm { watch, mailbox, .. } = self.slurm;
        while self.said.is_none() {
            let name = mailbox.name(self.name, self.letters_read + 1);
            let news =
                (has_ended || watch.has_letter(&name)).then(|| mailbox.read::<StatusUpdate>(&name));
            let Some(news) = news.transpose()?.flatten() else { break };
            (self.tell)(Progress::Update { job, news: &news });
            (self.letters_read, self.said) = (self.letters_read + 1, news.verdict);
            self.litter.push(name);
            if self.litter.len() >= MAX_READ_LETTERS {
                mailbox.discard(&std::mem::take(&mut self.litter));
            }
        }
        Ok(())
    }
}
