//! The first Ctrl-C stops the run in good order, and a second ends the process at once.

use std::io;
use std::sync::{Arc, OnceLock};

use mlb_store::Cancel;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::{Handle, Signals};

use super::terminal;

type Heir = Box<dyn Fn(i32) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Interruption {
    pub(crate) cancel: Cancel,
    signal: Arc<OnceLock<i32>>,
    /// Once it is set, it gets every signal.
    heir: Arc<OnceLock<Heir>>,
    watched: Handle,
}

impl Interruption {
    pub(crate) fn watch() -> io::Result<Self> {
        // Under nohup, a closed terminal is no reason to stop.
        let wanted = [SIGINT, SIGTERM, SIGHUP]
            .into_iter()
            .filter(|signal| *signal != SIGHUP || !is_ignored(SIGHUP));
        let mut signals = Signals::new(wanted)?;
        let this = Self {
            cancel: Cancel::default(),
            signal: Arc::default(),
            heir: Arc::default(),
            watched: signals.handle(),
        };
        let (cancel, first, heir) = (this.cancel.clone(), this.signal.clone(), this.heir.clone());
        std::thread::spawn(move || {
            for signal in signals.forever() {
                if let Some(heir) = heir.get() {
                    if signal == SIGINT {
                        first.get_or_init(|| signal);
                    }
                    heir(signal);
                    continue;
                }
                match first.set(signal) {
                    // Sandboxes end with this process, and the store is safe at every moment.
                    Err(SIGINT) => std::process::exit(128 + signal),
                    // Supervisors send SIGTERM to both the process and its group.
                    Err(_) => {}
                    Ok(()) => {
                        terminal::say("stopping; press Ctrl-C again to quit at once");
                        cancel.cancel();
                    }
                }
            }
        });
        Ok(this)
    }

    pub(crate) fn signal(&self) -> Option<i32> {
        self.signal.get().copied()
    }

    /// The usual signals and these `further` ones no longer stop anything.
    pub(crate) fn pass_on(
        &self,
        further: &[i32],
        heir: impl Fn(i32) + Send + Sync + 'static,
    ) -> io::Result<()> {
        self.heir.get_or_init(|| Box::new(heir));
        further.iter().try_for_each(|signal| self.watched.add_signal(*signal))
    }

    /// Gives the signal that stopped the run, if one did. From here on, Ctrl-C ends the process.
    pub(crate) fn end(self) -> Option<i32> {
        self.signal.set(SIGINT).err().and(self.signal())
    }
}

fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}
