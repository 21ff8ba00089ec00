//! What is known of all the run's jobs. Whichever thread finds it out of date asks again for all, and
//! holds no lock meanwhile: a busy controller or remote must not hold up a cancellation.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mlb_store::cloud::Variables;

use super::commands::{self, Entry};
use crate::Failure;
use crate::executor::mail::MessageChannel;

#[derive(Clone)]
pub(super) struct Watch(Arc<Mutex<Known>>);

struct Known {
    /// Submitted, and not known to have ended.
    live: HashSet<String>,
    last_submitted: Instant,
    queue: HashMap<String, Entry>,
    /// When the question was put that `queue` answers.
    queue_dates_from: Instant,
    queue_failure: Option<Failure>,
    letters: HashSet<String>,
    /// When the last answer came; `None` while a question is open.
    queue_answered: Option<Instant>,
    letters_answered: Option<Instant>,
}

pub(super) enum Standing {
    Unknown,
    Listed(Entry),
    Forgotten,
}

impl Default for Watch {
    fn default() -> Self {
        let ((live, queue, queue_failure, letters), now) = (Default::default(), Instant::now());
        let (queue_answered, letters_answered) = (Some(now), Some(now));
        Self(Arc::new(Mutex::new(Known {
            live,
            last_submitted: now,
            queue,
            queue_dates_from: now,
            queue_failure,
            letters,
            queue_answered,
            letters_answered,
        })))
    }
}

impl Watch {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, id: &str) {
        let mut known = self.known();
        known.live.insert(id.into());
        known.last_submitted = Instant::now();
    }

    pub(super) fn remove(&self, id: &str) {
        self.known().live.remove(id);
    }

    pub(super) fn live(&self) -> Vec<String> {
        self.known().live.iter().cloned().collect()
    }

    pub(super) fn take_live(&self) -> Vec<String> {
        self.known().live.drain().collect()
    }

    /// Waiting for the next look then adds about a twentieth to a job's time.
    pub(super) fn look_for_letters(&self, mailbox: &MessageChannel) -> Result<(), Failure> {
        let pause = (self.known().last_submitted.elapsed() / 20)
            .clamp(Duration::from_millis(250), Duration::from_secs(5));
        if self.known().letters_answered.take_if(|at| at.elapsed() >= pause).is_none() {
            return Ok(());
        }
        let listed = mailbox.list();
        let mut known = self.known();
        known.letters_answered = Some(Instant::now());
        listed.map(|letters| known.letters = letters)
    }

    pub(super) fn has_letter(&self, name: &str) -> bool {
        self.known().letters.contains(name)
    }

    /// It does not wait for the answer, and so gives the failure of an earlier look.
    pub(super) fn look_at_queue(&self, env: &Variables, pause: Duration) -> Result<(), Failure> {
        if self.known().queue_answered.take_if(|at| at.elapsed() >= pause).is_some() {
            let (watch, env) = (self.clone(), env.clone());
            std::thread::spawn(move || {
                let (asked, answer) = (Instant::now(), commands::queue(&env));
                let mut known = watch.known();
                known.queue_answered = Some(Instant::now());
                match answer {
                    Ok(queue) => (known.queue, known.queue_dates_from) = (queue, asked),
                    Err(failure) => known.queue_failure = Some(failure),
                }
            });
        }
        self.known().queue_failure.take().map_or(Ok(()), Err)
    }

    pub(super) fn standing(&self, id: &str, submitted: Instant) -> Standing {
        let known = self.known();
        match known.queue.get(id) {
            _ if known.queue_dates_from < submitted => Standing::Unknown,
            Some(entry) => Standing::Listed(entry.clone()),
            None => Standing::Forgotten,
        }
    }
}
