//! What a job has to tell its driver, gathered into status updates.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mlb_store::{Cancel, FileId};
use parking_lot::{Mutex, MutexGuard};

use super::channel::MessageChannel;
use super::protocol::{StatusUpdate, Verdict};
use crate::error::Failure;
use crate::report::Event;

/// If a step prints more than this between two updates, only the end is sent.
const MAX_PRINTED: usize = 4 << 20;
const GAP: &[u8] = b"\nmlb: some output is left out here\n";

/// Tries for half a minute, since a job can do nothing without its remote.
pub(super) fn keep_trying<T>(attempt: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
    for seconds in [1, 2, 4, 8, 16] {
        match attempt() {
            Err(failure) if !failure.cancelled => std::thread::sleep(Duration::from_secs(seconds)),
            done => return done,
        }
    }
    attempt()
}

/// The output and the warnings that have not been sent yet.
#[derive(Default)]
pub(super) struct Outbox(Mutex<(Vec<u8>, Vec<String>)>);

impl Outbox {
    fn pending(&self) -> MutexGuard<'_, (Vec<u8>, Vec<String>)> {
        self.0.lock()
    }

    pub(super) fn note(&self, event: Event) {
        let (printed, warnings) = &mut *self.pending();
        match event {
            Event::Printed { bytes, .. } => {
                printed.extend(bytes);
                if printed.len() > MAX_PRINTED {
                    printed.splice(..MAX_PRINTED / 2, GAP.iter().copied());
                }
            }
            Event::Warning(warning) => warnings.push(warning.into()),
            _ => {}
        }
    }

    fn take(&self) -> StatusUpdate {
        let (printed, warnings) = std::mem::take(&mut *self.pending());
        StatusUpdate {
            printed: BASE64_STANDARD.encode(printed),
            warnings,
            ..StatusUpdate::default()
        }
    }

    /// Sends updates while `work` runs, less often as time goes by, and then its verdict.
    pub(super) fn during(
        &self,
        channel: &MessageChannel,
        job: FileId,
        node: &str,
        work: impl FnOnce() -> Verdict,
    ) -> Result<bool, Failure> {
        let send =
            |number: u32, update: &StatusUpdate| channel.send(&channel.name(job, number), update);
        let (started, done) = (Instant::now(), Cancel::default());
        let stream = || {
            // An update whose sending failed is sent again unchanged, as the driver may have got it after all.
            let (mut number, mut unsent) =
                (1, Some(StatusUpdate { node: Some(node.into()), ..StatusUpdate::default() }));
            loop {
                if unsent.take_if(|update| send(number, update).is_ok()).is_some() {
                    number += 1;
                }
                let pause =
                    (started.elapsed() / 20).clamp(Duration::from_secs(1), Duration::from_secs(10));
                if done.sleep(pause).is_err() {
                    return (number, unsent);
                }
                unsent = unsent.or_else(|| {
                    Some(self.take())
                        .filter(|update| !update.printed.is_empty() || !update.warnings.is_empty())
                });
            }
        };
        let (verdict, (first, unsent)) = std::thread::scope(|scope| {
            let streaming = scope.spawn(stream);
            let verdict = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            done.cancel();
            let joined = verdict.and_then(|verdict| Ok((verdict, streaming.join()?)));
            joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let has_succeeded = verdict.is_success();
        for (number, update) in (first..)
            .zip(unsent.into_iter().chain([StatusUpdate { verdict: Some(verdict), ..self.take() }]))
        {
            keep_trying(|| send(number, &update))?;
        }
        Ok(has_succeeded)
    }
}
