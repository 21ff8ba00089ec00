//! Downloading one file: mirrors, retries, and going on where an attempt broke off.

mod netrc;
mod transport;

use std::io::{Seek, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use fs_err as fs;
use futures_util::StreamExt;
use mlb_store::{Direction, Lock, Scratch, redact};

use self::transport::Resume;
pub(crate) use self::transport::{FetchError, MAX_REDIRECTS, file_name, local_path};
use crate::error::Result;
use crate::sha256::{self, Hasher};
use crate::{Error, Fetcher, Sha256};

/// Rounds over all mirrors in a row that may bring no new byte.
pub(crate) const MAX_FAILURES: u32 = 4;
const MAX_SIZE: u64 = 256 << 30;

pub(crate) struct DownloadRequest<'a> {
    pub(crate) mirrors: &'a [String],
    pub(crate) sha256: Option<&'a Sha256>,
    /// URLs whose user and password also serve other files on the same host.
    pub(crate) logins: &'a [String],
    /// The header's value, for the mirror's own host and none that it redirects to.
    pub(crate) authorization: Option<&'a str>,
}

pub(crate) struct Download {
    pub(crate) path: PathBuf,
    pub(crate) sha256: Sha256,
    _scratch: Scratch,
}

/// The bytes so far. If their digest is known they outlast the run, and the next one goes on.
struct Partial {
    file: fs::File,
    len: u64,
    hasher: Hasher,
    /// The mirror that they came from, and its name for that version of the file.
    version: Option<(usize, String)>,
    is_pieced_together: bool,
    _lock: Option<Lock>,
}

impl Partial {
    fn open(path: PathBuf, lock: Option<Lock>) -> Result<Self> {
        let file = fs::OpenOptions::new().append(true).create(true).open(&path)?;
        let mut hasher = Hasher::default();
        sha256::each_block(&path, |block| hasher.update(block))?;
        Ok(Self {
            len: file.metadata()?.len(),
            file,
            hasher,
            version: None,
            is_pieced_together: false,
            _lock: lock,
        })
    }

    fn clear(&mut self) -> std::io::Result<()> {
        (self.len, self.hasher, self.is_pieced_together) = (0, Hasher::default(), false);
        self.file.set_len(0)?;
        self.file.rewind()
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if self.len == 0 {
            let _ = fs::remove_file(self.file.path());
        }
    }
}

impl Fetcher<'_> {
    pub(crate) fn download(&self, wish: &DownloadRequest) -> Result<Download> {
        let scratch = self.store.scratch()?;
        let mut partial = match wish.sha256.map(|sha256| format!("partial-{sha256}")) {
            Some(name) => {
                let lock = self.store.lock_upstream(&name, self.cancel)?;
                Partial::open(self.store.upstream_path(&name)?, Some(lock))?
            }
            None => Partial::open(scratch.path().join("partial"), None)?,
        };
        // What each mirror said last, and whether it is worth another attempt.
        let mut verdicts: Vec<(Option<Error>, bool)> =
            wish.mirrors.iter().map(|_| (None, true)).collect();
        let (mut failures, mut furthest) = (0, partial.len);
        loop {
            for (mirror, verdict) in
                verdicts.iter_mut().enumerate().filter(|(_, (_, hopeful))| *hopeful)
            {
                *verdict = match self.attempt(wish, mirror, &mut partial) {
                    Ok(sha256) => {
                        let path = scratch.path().join("file");
                        mlb_store::crash_point("download written");
                        fs::rename(partial.file.path(), &path)?;
                        return Ok(Download { path, sha256, _scratch: scratch });
                    }
                    Err(FetchError::Passing(cause)) => {
                        let cause = format!("cannot download {}: {cause}", wish.mirrors[mirror]);
                        (
                            Some(Error::new(
                                cause,
                                "check the network and any proxy, or add a mirror",
                            )),
                            true,
                        )
                    }
                    Err(FetchError::Lasting(error @ Error::Store(_))) => return Err(error),
                    Err(FetchError::Lasting(error)) => (Some(error), false),
                };
            }
            failures = if partial.len > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(partial.len);
            if failures >= MAX_FAILURES || verdicts.iter().all(|(_, hopeful)| !hopeful) {
                return Err(sum_up(verdicts.into_iter().filter_map(|(error, _)| error).collect()));
            }
            self.back_off(failures)?;
        }
    }

    fn attempt(
        &self,
        wish: &DownloadRequest,
        mirror: usize,
        partial: &mut Partial,
    ) -> Result<Sha256, FetchError> {
        let address = &wish.mirrors[mirror];
        // Without a digest to check the whole, only the same version of the file may be resumed.
        let version =
            partial.version.clone().filter(|(from, _)| *from == mirror).map(|(_, version)| version);
        let may_resume = partial.len > 0 && (version.is_some() || wish.sha256.is_some());
        let resume = may_resume.then_some(Resume { offset: partial.len, version });
        let mut response = self.open(address, resume, wish)?;
        if response.resumed {
            partial.is_pieced_together = true;
        } else {
            partial.clear()?;
        }
        partial.version = response.version.take().map(|version| (mirror, version));
        let name = file_name(address).ok().flatten().unwrap_or_default();
        let meter = self.meters.add(Direction::Down, &name);
        meter.begin(response.len.map(|len| len.saturating_sub(partial.len)));
        while let Some(bytes) = self.wait(response.body.next())?.transpose()? {
            partial.file.write_all(&bytes)?;
            partial.hasher.update(&bytes);
            meter.advance(bytes.len() as u64);
            partial.len += bytes.len() as u64;
            self.bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            if partial.len.max(response.len.unwrap_or(0)) > MAX_SIZE {
                partial.clear()?;
                return Err(Error::new(
                    format!("{address} is larger than {} GiB", MAX_SIZE >> 30),
                    "split it",
                )
                .into());
            }
        }
        let found = partial.hasher.finish();
        match wish.sha256 {
            Some(expected) if *expected != found => {
                let may_be_our_fault = partial.is_pieced_together;
                partial.clear()?;
                if may_be_our_fault {
                    return self.attempt(wish, mirror, partial);
                }
                Err(Error::WrongDigest { what: redact(address), expected: expected.clone(), found }
                    .into())
            }
            _ => Ok(found),
        }
    }
}

/// A wrong digest says the most. Otherwise every mirror's cause is given.
fn sum_up(mut errors: Vec<Error>) -> Error {
    if let Some(position) =
        errors.iter().position(|error| matches!(error, Error::WrongDigest { .. }))
    {
        return errors.swap_remove(position);
    }
    let (causes, remedies): (Vec<_>, Vec<_>) = errors.into_iter().map(Error::into_parts).unzip();
    Error::new(causes.join("; "), remedies.first().map_or("", String::as_str))
}
