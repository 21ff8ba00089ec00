//! Blocking requests to an `object_store`, counted, and given up on after the first failure.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path as ObjectPath;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use tokio::runtime::Runtime;

use super::MISSING;
use super::layout::{FORMAT, MARKER};
use crate::format::codec::Malformed;
use crate::{Error, Result};

/// The limit on results, hints, roots and logs.
pub(super) const MAX_RECORD: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub bytes_down: u64,
    pub bytes_up: u64,
    pub requests: u64,
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |total, part| Self {
            bytes_down: total.bytes_down + part.bytes_down,
            bytes_up: total.bytes_up + part.bytes_up,
            requests: total.requests + part.requests,
        })
    }
}

struct Connection {
    objects: Box<dyn ObjectStore>,
    runtime: Runtime,
    is_marked: bool,
}

#[derive(Clone, Copy)]
enum Access {
    Read,
    Write,
}

pub(super) struct Backend {
    folder: PathBuf,
    may_create: bool,
    connection: OnceLock<Result<Connection, String>>,
    /// The first failure for each kind of access: a remote that refuses writes may still be read.
    failures: [OnceLock<String>; 2],
    marker_written: OnceLock<()>,
    traffic: Mutex<Traffic>,
}

fn parse_address(address: &str, base: &Path) -> Result<PathBuf> {
    let refuse = |why: String| Err(Error::BadRemote(why));
    match address.split_once("://") {
        None if address.is_empty() => refuse("a remote's address is empty; name a folder".into()),
        None => Ok(crate::resolve(&base.join(address))?),
        Some(("file", _)) => match url::Url::parse(address).map(|url| url.to_file_path()) {
            Ok(Ok(path)) => Ok(path),
            _ => refuse("a file:// remote needs an absolute path, as in file:///mnt/cache".into()),
        },
        // The rest of the address may hold a password.
        Some((scheme, _)) => refuse(format!(
            "this version of mlb has no {scheme}:// remotes; name a folder or a file:// URL"
        )),
    }
}

impl Backend {
    pub(super) fn new(address: &str, base: &Path, may_create: bool) -> Result<Self> {
        Ok(Self {
            folder: parse_address(address, base)?,
            may_create,
            connection: OnceLock::new(),
            failures: Default::default(),
            marker_written: OnceLock::new(),
            traffic: Mutex::default(),
        })
    }

    pub(super) fn name(&self) -> String {
        self.folder.display().to_string()
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn traffic(&self) -> Traffic {
        *self.traffic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn damaged(&self, object: &str, why: Malformed) -> Error {
        Error::Damaged { remote: self.name(), object: object.into(), why }
    }

    pub(super) fn get(&self, object: &str, limit: u64) -> Result<Option<Bytes>> {
        let found = self.request(Access::Read, async |objects| {
            let response = objects.get(&object.into()).await?;
            if response.meta.size > limit {
                return Ok(Err(Malformed("is larger than any valid one")));
            }
            response.bytes().await.map(Ok)
        })?;
        let bytes = found.transpose().map_err(|why| self.damaged(object, why))?;
        self.count(|traffic| traffic.bytes_down += bytes.as_ref().map_or(0, Bytes::len) as u64);
        Ok(bytes)
    }

    /// Reads part of an object that should have `size` bytes.
    pub(super) fn get_range(&self, object: &str, range: Range<u64>, size: u64) -> Result<Bytes> {
        let found = self.request(Access::Read, async |objects| {
            let path = ObjectPath::from(object);
            let options = GetOptions::new().with_range(Some(range.clone()));
            match objects.get_opts(&path, options).await {
                Ok(response) if response.meta.size == size => response.bytes().await.map(Some),
                // A range past the end is an error like any other, but says nothing of the remote.
                Err(error) if objects.head(&path).await?.size == size => Err(error),
                _ => Ok(None),
            }
        })?;
        let bytes = found.ok_or_else(|| self.damaged(object, MISSING))?;
        let bytes = bytes.filter(|bytes| bytes.len() as u64 == range.end - range.start);
        let bytes = bytes.ok_or_else(|| self.damaged(object, Malformed("has the wrong size")))?;
        self.count(|traffic| traffic.bytes_down += bytes.len() as u64);
        Ok(bytes)
    }

    pub(super) fn size(&self, object: &str) -> Result<Option<u64>> {
        self.request(Access::Read, async |objects| Ok(objects.head(&object.into()).await?.size))
    }

    /// The name and size of each object under a prefix, sorted.
    pub(super) fn list(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        let listed = self.request(Access::Read, async |objects| {
            let listing = objects.list(Some(&prefix.into()));
            listing
                .map_ok(|meta| (meta.location.to_string(), meta.size))
                .try_collect::<Vec<_>>()
                .await
        })?;
        let mut listed = listed.unwrap_or_default();
        listed.sort();
        Ok(listed)
    }

    pub(super) fn put(&self, object: &str, payload: impl Into<PutPayload>) -> Result<()> {
        self.mark()?;
        self.write(object, payload.into(), PutMode::Overwrite).map(drop)
    }

    /// Writes an object unless it exists, and says if it did.
    pub(super) fn create(&self, object: &str, payload: impl Into<PutPayload>) -> Result<bool> {
        self.mark()?;
        self.write(object, payload.into(), PutMode::Create)
    }

    fn mark(&self) -> Result<()> {
        if !self.connection(Access::Write)?.is_marked && self.marker_written.get().is_none() {
            self.write(MARKER, FORMAT.into(), PutMode::Overwrite)?;
            self.marker_written.get_or_init(|| ());
        }
        Ok(())
    }

    fn write(&self, object: &str, payload: PutPayload, mode: PutMode) -> Result<bool> {
        let len = payload.content_length() as u64;
        let written = self.request(Access::Write, async |objects| {
            let path = ObjectPath::from(object);
            let exclusive = mode == PutMode::Create;
            match objects.put_opts(&path, payload.clone(), mode.into()).await {
                Ok(_) => Ok(true),
                Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
                // Creating exclusively takes a hard link, which SMB and FUSE mounts may lack. Two
                // valid results are then both right, whichever stays.
                Err(_) if exclusive => objects.put(&path, payload).await.map(|_| true),
                Err(error) => Err(error),
            }
        })?;
        self.count(|traffic| traffic.bytes_up += len);
        written.ok_or_else(|| self.give_up(Access::Write, "its folder has gone"))
    }

    /// Gives `None` where the object does not exist.
    fn request<T>(
        &self,
        access: Access,
        send: impl AsyncFnOnce(&dyn ObjectStore) -> object_store::Result<T>,
    ) -> Result<Option<T>> {
        let connection = self.connection(access)?;
        self.count(|traffic| traffic.requests += 1);
        match connection.runtime.block_on(send(&*connection.objects)) {
            Ok(value) => Ok(Some(value)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.give_up(access, &error.to_string())),
        }
    }

    fn connection(&self, access: Access) -> Result<&Connection> {
        if let Some(cause) = self.failures[access as usize].get() {
            return Err(self.give_up(access, cause));
        }
        let connection =
            self.connection.get_or_init(|| self.connect().map_err(|error| error.to_string()));
        connection.as_ref().map_err(|cause| self.give_up(Access::Read, cause))
    }

    fn connect(&self) -> Result<Connection> {
        if self.may_create {
            fs_err::create_dir_all(&self.folder)?;
        } else if !fs_err::exists(&self.folder)? {
            return Err(io::Error::other("there is no such folder; a push creates it").into());
        }
        let objects = LocalFileSystem::new_with_prefix(&self.folder)
            .map_err(io::Error::other)?
            .with_fsync(true);
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build()?;
        self.count(|traffic| traffic.requests += 1);
        let marker =
            match runtime.block_on(async { objects.get(&MARKER.into()).await?.bytes().await }) {
                Ok(marker) => marker,
                Err(object_store::Error::NotFound { .. }) => Bytes::new(),
                Err(error) => return Err(io::Error::other(error).into()),
            };
        // A marker that was cut short is written again, like a missing one.
        if !FORMAT.as_bytes().starts_with(&marker) {
            let found = String::from_utf8_lossy(&marker).trim().chars().take(40).collect();
            return Err(Error::UnknownFormat { place: "it".into(), found });
        }
        Ok(Connection { objects: Box::new(objects), runtime, is_marked: marker == FORMAT })
    }

    /// Every later request of this kind fails at once, with the same words.
    fn give_up(&self, access: Access, cause: &str) -> Error {
        Error::Unreachable {
            remote: self.name(),
            access: match access {
                Access::Read => "read",
                Access::Write => "written",
            },
            cause: self.failures[access as usize].get_or_init(|| cause.into()).clone(),
        }
    }

    fn count(&self, update: impl FnOnce(&mut Traffic)) {
        update(&mut self.traffic.lock().unwrap_or_else(PoisonError::into_inner));
    }
}
