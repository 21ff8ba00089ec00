//! Exclusive locks between threads and processes. The kernel releases them when a process dies.

use std::fs::TryLockError;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;

use crate::fsutil::{self, if_found};

#[derive(Debug)]
pub struct Lock {
    file: fs::File,
}

impl Lock {
    pub(crate) fn acquire(path: PathBuf) -> io::Result<Self> {
        loop {
            let file = open(&path)?;
            file.lock()?;
            if is_current(&file)? {
                return Ok(Self { file });
            }
        }
    }

    pub(crate) fn try_acquire(path: PathBuf) -> io::Result<Option<Self>> {
        loop {
            let file = open(&path)?;
            match file.file().try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
                Ok(()) if is_current(&file)? => return Ok(Some(Self { file })),
                Ok(()) => {}
            }
        }
    }
}

fn open(path: &Path) -> io::Result<fs::File> {
    fsutil::with_parent(path, || fs::File::create(path))
}

/// The last holder unlinks the file, and a lock on an unlinked file excludes nobody.
fn is_current(file: &fs::File) -> io::Result<bool> {
    let ours = file.metadata()?.ino();
    Ok(if_found(fs::metadata(file.path()))?.is_some_and(|named| named.ino() == ours))
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A file that stays behind is only reused by the next holder.
        let _ = fs::remove_file(self.file.path());
    }
}
