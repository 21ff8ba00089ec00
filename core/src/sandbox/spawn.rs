//! Starting a helper process, which then waits for its request.

use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::SANDBOX_ARGUMENT;

pub(super) struct Spawned {
    pub(super) helper: Child,
    pub(super) lifeline: UnixStream,
    pub(super) printed: PipeReader,
}

impl Spawned {
    pub(super) fn new(executable: &Path, joins_caller: bool) -> io::Result<Self> {
        let (lifeline_end, lifeline) = UnixStream::pair()?;
        let (printed, printed_end) = io::pipe()?;
        let mut command = Command::new(executable);
        if !joins_caller {
            // Ctrl-C then reaches only mlb, which knows what to keep.
            command.process_group(0);
        }
        let helper = command
            .arg0("mlb")
            .arg(SANDBOX_ARGUMENT)
            .env_clear()
            .stdin(OwnedFd::from(lifeline_end))
            .stdout(printed_end)
            .stderr(Stdio::piped())
            .spawn()?;
        Ok(Self { helper, lifeline, printed })
    }
}

/// A helper that is started ahead of its step. Loading the binary is a tenth of a trivial step's time.
#[derive(Default)]
pub(crate) struct PreforkedHelper(Mutex<Option<Spawned>>);

impl PreforkedHelper {
    fn slot(&self) -> MutexGuard<'_, Option<Spawned>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn fill(&self, executable: &Path) {
        let mut slot = self.slot();
        *slot = slot.take().or_else(|| Spawned::new(executable, false).ok());
    }

    pub(super) fn take(&self) -> Option<Spawned> {
        let mut spawned = self.slot().take()?;
        matches!(spawned.helper.try_wait(), Ok(None)).then_some(spawned)
    }
}

impl Drop for PreforkedHelper {
    fn drop(&mut self) {
        if let Some(mut spawned) = self.take() {
            let _ = spawned.helper.kill().and_then(|()| spawned.helper.wait());
        }
    }
}
