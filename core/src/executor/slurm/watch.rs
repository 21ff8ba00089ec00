//! What is known of all the run's jobs. Whichever thread finds it out of date asks again for all.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use mlb_store::cloud::Variables;

use super::commands::{self, Entry};
use crate::Failure;
use crate::executor::mail::Mailbox;

pub(super) struct Watch {
    /// Submitted, and not known to have ended.
    live: HashSet<String>,
    last_submitted: Instant,
    queue: HashMap<String, Entry>,
    /// When the question was last put, and when the one was put that `queue` answers.
    queue_asked: Instant,
    queue_known: Instant,
    letters: HashSet<String>,
    letters_asked: Instant,
}

pub(super) enum Standing {
    Unknown,
    Listed(Entry),
    Forgotten,
}

impl Default for Watch {
    fn default() -> Self {
        let ((live, queue, letters), now) = (Default::default(), Instant::now());
        Self {
            live,
            last_submitted: now,
            queue,
            queue_asked: now,
            queue_known: now,
            letters,
            letters_asked: now,
        }
    }
}

impl Watch {
    pub(super) fn add(&mut self, id: &str) {
        self.live.insert(id.into());
        self.last_submitted = Instant::now();
    }

    pub(super) fn remove(&mut self, id: &str) {
        self.live.remove(id);
    }

    pub(super) fn take_live(&mut self) -> Vec<String> {
        self.live.drain().collect()
    }

    /// Waiting for the next look then adds about a twentieth to a job's time.
    pub(super) fn look_for_letters(&mut self, mailbox: &Mailbox) -> Result<(), Failure> {
        let pause = (self.last_submitted.elapsed() / 20)
            .clamp(Duration::from_millis(250), Duration::from_secs(5));
        if self.letters_asked.elapsed() >= pause {
            let listed = mailbox.list();
            self.letters_asked = Instant::now();
            self.letters = listed?;
        }
        Ok(())
    }

    pub(super) fn has_letter(&self, name: &str) -> bool {
        self.letters.contains(name)
    }

    pub(super) fn look_at_queue(
        &mut self,
        env: &Variables,
        pause: Duration,
    ) -> Result<(), Failure> {
        if self.queue_asked.elapsed() >= pause {
            let (started, queue) = (Instant::now(), commands::queue(env));
            self.queue_asked = Instant::now();
            (self.queue, self.queue_known) = (queue?, started);
        }
        Ok(())
    }

    pub(super) fn standing(&self, id: &str, submitted: Instant) -> Standing {
        match self.queue.get(id) {
            _ if self.queue_known < submitted => Standing::Unknown,
            Some(entry) => Standing::Listed(entry.clone()),
            None => Standing::Forgotten,
        }
    }
}
