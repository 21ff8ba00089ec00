//! Signals: the first Ctrl-C cancels the run cleanly, and a second ends the process at once.

use std::io;
use std::sync::{Arc, OnceLock};

use mlb_store::Cancel;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::{Handle, Signals};

use super::terminal;

type Forwarder = Box<dyn Fn(i32) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Interruption {
    pub(crate) cancel: Cancel,
    signal: Arc<OnceLock<i32>>,
    /// Once this is set, it gets every signal, and nothing is cancelled.
    forwarder: Arc<OnceLock<Forwarder>>,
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
            forwarder: Arc::default(),
            watched: signals.handle(),
        };
        let (cancel, first, forwarder) =
            (this.cancel.clone(), this.signal.clone(), this.forwarder.clone());
        std::thread::spawn(move || {
            for signal in signals.forever() {
                if let Some(forwarder) = forwarder.get() {
                    if signal == SIGINT {
                        first.get_or_init(|| signal);
                    }
                    forwarder(signal);
                    continue;
                }
                match first.set(signal) {
                    // No cleanup is needed: sandboxes die with mlb, and the store survives a crash.
                    Err(SIGINT) => std::process::exit(128 + signal),
                    // Supervisors send SIGTERM twice: to the process, and to its group.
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

    /// Stops cancelling on signals: the watched ones, and these `further` ones, go to `forwarder`.
    pub(crate) fn pass_on(
        &self,
        further: &[i32],
        forwarder: impl Fn(i32) + Send + Sync + 'static,
    ) -> io::Result<()> {
        self.forwarder.get_or_init(|| Box::new(forwarder));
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
