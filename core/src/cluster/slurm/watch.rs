//! What is known of all the run's jobs. Whichever thread finds it out of date asks again for all, and
//! holds no lock meanwhile: a busy controller or remote must not hold up a cancellation.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mlb_store::cloud::Variables;
use parking_lot::{Mutex, MutexGuard};

use super::commands::{self, Entry};
use crate::Failure;
use crate::cluster::channel::MessageChannel;

#[derive(Clone)]
pub(super) struct Watch(Arc<Mutex<Known>>);

struct Known {
    /// The jobs that are submitted, and not known to have ended.
    live: HashSet<String>,
    last_submitted: Instant,
    queue: HashMap<String, Entry>,
    /// When the squeue was started whose answer is in `queue`.
    queue_dates_from: Instant,
    queue_failure: Option<Failure>,
    /// The names of the run's messages on the remote.
    messages: HashSet<String>,
    /// When each kind of poll was last answered. It is `None` while one is under way.
    queue_answered: Option<Instant>,
    messages_answered: Option<Instant>,
}

pub(super) enum JobState {
    Unknown,
    Listed(Entry),
    Forgotten,
}

impl Default for Watch {
    fn default() -> Self {
        let ((live, queue, queue_failure, messages), now) = (Default::default(), Instant::now());
        let (queue_answered, messages_answered) = (Some(now), Some(now));
        Self(Arc::new(Mutex::new(Known {
            live,
            last_submitted: now,
            queue,
            queue_dates_from: now,
            queue_failure,
            messages,
            queue_answered,
            messages_answered,
        })))
    }
}

impl Watch {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock()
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

    /// Polls less often as jobs get older, so that waiting adds about a twentieth to a job's time.
    pub(super) fn poll_messages(&self, channel: &MessageChannel) -> Result<(), Failure> {
        let pause = (self.known().last_submitted.elapsed() / 20)
            .clamp(Duration::from_millis(250), Duration::from_secs(5));
        if self.known().messages_answered.take_if(|at| at.elapsed() >= pause).is_none() {
            return Ok(());
        }
        let listed = channel.list();
        let mut known = self.known();
        known.messages_answered = Some(Instant::now());
        listed.map(|messages| known.messages = messages)
    }

    pub(super) fn has_message(&self, name: &str) -> bool {
        self.known().messages.contains(name)
    }

    /// Starts an squeue if it is time. It does not wait for it, so an error is that of an earlier one.
    pub(super) fn poll_queue(&self, env: &Variables, pause: Duration) -> Result<(), Failure> {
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

    pub(super) fn state(&self, id: &str, submitted: Instant) -> JobState {
        let known = self.known();
        match known.queue.get(id) {
            _ if known.queue_dates_from < submitted => JobState::Unknown,
            Some(entry) => JobState::Listed(entry.clone()),
            None => JobState::Forgotten,
        }
    }
}
