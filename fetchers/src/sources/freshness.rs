//! Whether a pin still describes the local files and folders that it was made from.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fs_err as fs;

use crate::error::Result;
use crate::sha256::Hashing;
use crate::{Error, Fetcher, Pin, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Freshness {
    Current,
    /// The pin does not record enough to tell, so only upstream can.
    Unverified,
    Changed,
}

/// What one local file or folder holds now. One that is absent gives no observation, so that a pin
/// made on another machine stands.
#[derive(Default)]
pub(crate) struct Observation {
    /// Its name in [`Pin::local`], if the pin's identity alone does not imply what it holds.
    pub(crate) key: Option<String>,
    /// By project: a digest of the files, and the verdict for a pin that has not recorded one.
    pub(crate) projects: BTreeMap<String, (String, Freshness)>,
    /// The latest change time among the files.
    pub(crate) changed_at: Option<SystemTime>,
}

impl Observation {
    /// The projects whose files are not, or may not be, as they were when the pin was made.
    pub(crate) fn differences<'a>(&'a self, pin: &'a Pin) -> Vec<(&'a str, Freshness)> {
        let Some(recorded) = self.key.as_ref().and_then(|key| pin.local.get(key)) else {
            let verdicts = self.projects.iter().map(|(name, (_, verdict))| (&**name, *verdict));
            return verdicts.filter(|(_, verdict)| *verdict != Freshness::Current).collect();
        };
        let differs = |name: &&String| {
            recorded.get(*name) != self.projects.get(*name).map(|(digest, _)| digest)
        };
        let names = recorded.keys().chain(self.projects.keys());
        names.filter(differs).map(|name| (&**name, Freshness::Changed)).collect()
    }

    pub(crate) fn record_in(self, pin: &mut Pin) {
        let digests = self.projects.into_iter().map(|(name, (digest, _))| (name, digest));
        pin.local.extend(self.key.map(|key| (key, digests.collect())));
    }
}

impl Fetcher<'_> {
    /// A file in the store has none: its bytes stay, and each new link to it moves the time.
    pub(crate) fn change_time(&self, path: &Path) -> Option<SystemTime> {
        let metadata = path.metadata().ok().filter(|_| !path.starts_with(self.store.root()))?;
        let since = Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
        UNIX_EPOCH.checked_add(since)
    }

    /// A value computed from a local file, which is read only if it has changed since the last time.
    /// Gives `None` where this machine or this user does not have the file.
    pub(crate) fn memoized(
        &self,
        path: &Path,
        purpose: &str,
        compute: impl FnOnce() -> Result<String>,
    ) -> Result<Option<String>> {
        if !path.is_file() || rustix::fs::access(path, rustix::fs::Access::READ_OK).is_err() {
            return Ok(None);
        }
        self.store.memoize(path, purpose, compute).map(Some)
    }

    pub(crate) fn local_sha256(&self, path: &Path) -> Result<Option<Sha256>> {
        let digest = self.memoized(path, "sha256", || {
            let mut file = Hashing::new(fs::File::open(path)?);
            while io::copy(&mut file.by_ref().take(16 << 20), &mut io::sink())? > 0 {
                self.cancel.check()?;
            }
            Ok(file.finish().1.to_string())
        })?;
        Ok(digest.as_deref().and_then(Sha256::parse))
    }

    /// Observes one file, if it is here. The verdict is `if_other` unless it has the `pinned` digest.
    pub(crate) fn observe_file(
        &self,
        path: &Path,
        key: String,
        project: &str,
        pinned: &Sha256,
        if_other: Freshness,
    ) -> Result<Option<Observation>> {
        Ok(self.local_sha256(path)?.map(|found| {
            if found == *pinned {
                return Observation::default();
            }
            let projects = [(project.to_owned(), (found.to_string(), if_other))].into();
            Observation { key: Some(key), projects, changed_at: self.change_time(path) }
        }))
    }

    /// Fails if an address is that of a local file with other bytes. The store may have the expected
    /// ones, and taking those would hide that the file was built again.
    pub(crate) fn check_local_file(&self, address: &str, expected: &Sha256) -> Result<()> {
        let path = crate::http::local_path(address);
        match path.map(|path| self.local_sha256(&path)).transpose()?.flatten() {
            Some(found) if found != *expected => Err(Error::WrongDigest {
                what: mlb_store::redact(address),
                expected: expected.clone(),
                found,
            }),
            _ => Ok(()),
        }
    }
}
