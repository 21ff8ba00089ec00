//! Exclusive locks between threads and processes. The kernel releases them when a process dies.

use std::fs::TryLockError;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use tracing::{Span, debug, debug_span};

use crate::fsutil::{self, if_found};

#[derive(Debug)]
pub struct Lock {
    file: fs::File,
    /// Closes when the lock is released, so the log shows how long it was held.
    _span: Span,
}

impl Lock {
    /// Takes the lock, and blocks while another has it.
    pub(crate) fn acquire(path: PathBuf) -> io::Result<Self> {
        Self::poll(path.clone(), || {
            let file = open(&path)?;
            // This only waits. A child that was forked meanwhile must not keep the file locked.
            file.lock().and_then(|()| file.unlock())
        })
    }

    /// Takes the lock, and calls `wait` each time that another has it. An error from that gives up.
    pub(crate) fn poll<E: From<io::Error>>(
        path: PathBuf,
        wait: impl Fn() -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut waiting = None;
        loop {
            if let Some(lock) = Self::attempt(&path)? {
                return Ok(lock);
            }
            waiting.get_or_insert_with(|| {
                debug!(path = %path.display(), "waiting for a lock");
                debug_span!("lock_wait", path = %path.display()).entered()
            });
            wait()?;
        }
    }

    /// Takes the lock, unless another has it.
    pub(crate) fn try_acquire(path: PathBuf) -> io::Result<Option<Self>> {
        let lock = Self::attempt(&path)?;
        if lock.is_none() {
            debug!(path = %path.display(), "a lock is busy");
        }
        Ok(lock)
    }

    fn attempt(path: &Path) -> io::Result<Option<Self>> {
        loop {
            let file = open(path)?;
            match file.file().try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
                Ok(()) if is_current(&file)? => {
                    debug!(path = %path.display(), "took a lock");
                    let _span = debug_span!(parent: None, "lock", path = %path.display());
                    return Ok(Some(Self { file, _span }));
                }
                Ok(()) => {}
            }
        }
    }
}

fn open(path: &Path) -> io::Result<fs::File> {
    fsutil::with_parent(path, || fs::File::create(path))
}

/// Whether the file still has its name. A holder unlinks it, and a lock on it then excludes nobody.
fn is_current(file: &fs::File) -> io::Result<bool> {
    let ours = file.metadata()?.ino();
    Ok(if_found(fs::metadata(file.path()))?.is_some_and(|named| named.ino() == ours))
}

impl Drop for Lock {
    fn drop(&mut self) {
        // If this fails, the next holder reuses the file.
        let _ = fs::remove_file(self.file.path());
    }
}
