//! Reading, writing, listing and deleting a remote's objects, alike on every kind of remote.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use object_store::Error::{AlreadyExists, Generic, NotFound, NotSupported, Precondition};
use object_store::path::Path as ObjectPath;
use object_store::{
    GetOptions, GetResult, GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode,
    PutPayload,
};
use parking_lot::Mutex;
use tracing::Span;

use super::address::Address;
use super::health::Access;
use super::layout::{FORMAT, FORMAT_1, MARKER};
use super::link::Link;
use super::policy::RetryPolicy;
use super::prefetched::Prefetched;
use super::{MISSING, folder, trouble};
use crate::cloud::Exchange;
use crate::format::codec::{DecodeError, Decoded, Malformed, Newer};
use crate::{Error, Result, crash_point};

/// The limit on the size of results, listings, logs and messages.
pub(crate) const MAX_RECORD: u64 = 16 << 20;
/// Each object that is listed or deleted counts as this many bytes of progress.
const BYTES_PER_NAME: usize = 4000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Object {
    pub(crate) name: String,
    pub(crate) size: u64,
    /// When the object was written, in nanoseconds since 1970 by the remote's clock.
    pub(crate) modified: i64,
}

impl From<ObjectMeta> for Object {
    fn from(meta: ObjectMeta) -> Self {
        Self {
            name: meta.location.to_string(),
            size: meta.size,
            modified: meta.last_modified.timestamp_nanos_opt().unwrap_or(0),
        }
    }
}

/// An object's bytes, unless there are too many, and when it was written.
type Dated = (Decoded<Bytes>, i64);

/// Is given each part of a body as it arrives, with its offset in the object. A retry gives parts again.
type OnPart<'a> = &'a dyn Fn(u64, &[u8]);

#[derive(Clone, Copy, Default, PartialEq)]
enum Marker {
    #[default]
    Unread,
    Absent,
    Format1,
    /// It is of format 1, and an attempt to raise it has failed.
    StuckAtFormat1,
    Format2,
}

/// What all handles to a remote know of it.
#[derive(Default)]
struct Shared {
    marker: Mutex<Marker>,
    /// Old servers refuse conditional writes, and are then sent no more of them.
    refuses_conditions: AtomicBool,
    prefetched: Mutex<Prefetched>,
}

#[derive(Clone)]
pub(crate) struct Backend {
    pub(super) link: Arc<Link>,
    pub(super) policy: RetryPolicy,
    pub(super) uses_prefetched: bool,
    may_create: bool,
    shared: Arc<Shared>,
}

/// Runs a file operation where a dead mount cannot hang the caller.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> object_store::Result<T> {
    let failed = |error: io::Error| Generic { store: "folder", source: error.into() };
    tokio::task::spawn_blocking(work).await?.map_err(failed)
}

impl Backend {
    pub(super) fn new(link: Link, may_create: bool) -> Self {
        let (policy, shared) = Default::default();
        Self { link: link.into(), policy, uses_prefetched: false, may_create, shared }
    }

    fn send<T>(
        &self,
        method: &str,
        object: &str,
        allowance: Duration,
        request: impl AsyncFn(&dyn ObjectStore) -> object_store::Result<T>,
    ) -> Result<Option<T>> {
        self.link.send(&self.policy, (method, object), allowance, request)
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        match &self.link.address {
            Address::Folder(folder) => Some(folder),
            _ => None,
        }
    }

    /// The error for an object that cannot be decoded. One from a newer mlb is not counted as damage.
    pub(crate) fn unreadable(&self, object: &str, why: DecodeError) -> Error {
        if why == Newer {
            tracing::debug!(object, "an object is from a newer mlb");
            return Error::Newer { remote: self.link.address.name(), object: object.into() };
        }
        self.link.count(|traffic| traffic.errors += u64::from(!self.policy.is_optional));
        Error::Damaged { remote: self.link.address.name(), object: object.into(), why }
    }

    /// How much longer than usual a request may be silent. A folder reports no progress and may have
    /// to sync. An upload counts as sent while up to 4 MiB of it are still in the kernel's buffer.
    fn allowance(&self, access: Access, bytes: u64) -> Duration {
        match (self.folder(), access) {
            (None, Access::Read) => Duration::ZERO,
            (None, Access::Write) => 5 * Duration::from_micros(bytes.min(4 << 20)),
            (Some(_), Access::Read) => Duration::from_micros(bytes),
            (Some(_), Access::Write) => Duration::from_micros(bytes) + Duration::from_secs(60),
        }
    }

    async fn body(&self, response: GetResult, on_part: OnPart<'_>) -> object_store::Result<Bytes> {
        let start = response.range.start;
        let len = (response.range.end - start) as usize;
        Span::current().record("bytes", len);
        if matches!(response.payload, GetResultPayload::File(..)) {
            return response.bytes().await.inspect(|bytes| on_part(start, bytes));
        }
        let (mut bytes, mut parts) = (Vec::with_capacity(len), response.into_stream());
        while let Some(part) = parts.try_next().await?.filter(|_| bytes.len() <= len) {
            Exchange::current().note_bytes(part.len());
            on_part(start + bytes.len() as u64, &part);
            bytes.extend_from_slice(&part);
        }
        Ok(bytes.into())
    }

    pub(crate) fn get(&self, object: &str, limit: u64) -> Result<Option<Bytes>> {
        self.check_format()?;
        if !self.uses_prefetched {
            return self.get_unchecked(object, limit);
        }
        if let Some(content) = self.shared.prefetched.lock().get(object) {
            return Ok(content);
        }
        let content = self.get_unchecked(object, limit)?;
        self.shared.prefetched.lock().insert(object, content.clone());
        Ok(content)
    }

    /// Reads an object, with the time at which it was written.
    pub(super) fn get_dated(&self, object: &str, limit: u64) -> Result<Option<Dated>> {
        self.check_format()?;
        self.get_dated_unchecked(object, limit)
    }

    fn get_unchecked(&self, object: &str, limit: u64) -> Result<Option<Bytes>> {
        let found = self.get_dated_unchecked(object, limit)?.map(|(bytes, _)| bytes);
        found.transpose().map_err(|why| self.unreadable(object, why))
    }

    fn get_dated_unchecked(&self, object: &str, limit: u64) -> Result<Option<Dated>> {
        self.send("GET", object, Duration::ZERO, async |objects| {
            let response = objects.get(&object.into()).await?;
            let Object { size, modified, .. } = response.meta.clone().into();
            if size > limit {
                return Ok((Err(Malformed("is larger than any valid one")), modified));
            }
            let bytes = self.body(response, &|_, _| {}).await?;
            self.link.count(|traffic| traffic.bytes_down += bytes.len() as u64);
            Ok((Ok(bytes), modified))
        })
    }

    /// Reads part of an object that should have `size` bytes.
    pub(crate) fn get_range(&self, object: &str, range: Range<u64>, size: u64) -> Result<Bytes> {
        self.get_range_in_parts(object, range, size, &|_, _| {})
    }

    pub(crate) fn get_range_in_parts(
        &self,
        object: &str,
        range: Range<u64>,
        size: u64,
        on_part: OnPart,
    ) -> Result<Bytes> {
        let allowance = self.allowance(Access::Read, range.end - range.start);
        let found = self.send("GET", object, allowance, async |objects| {
            let path = ObjectPath::from(object);
            let options = GetOptions::new().with_range(Some(range.clone()));
            let response = match objects.get_opts(&path, options).await {
                // Some web servers ignore ranges.
                Err(NotSupported { .. }) => objects.get(&path).await?,
                // A range past the end fails like an outage, but only means that the object is cut.
                Err(Generic { .. })
                    if !trouble::last_status().is_some_and(trouble::is_temporary)
                        && objects.head(&path).await?.size != size =>
                {
                    return Ok(None);
                }
                response => response?,
            };
            if response.meta.size != size {
                return Ok(None);
            }
            Ok(Some((response.range.start, self.body(response, on_part).await?)))
        })?;
        let wrong_size = || self.unreadable(object, Malformed("has the wrong size"));
        let (start, bytes) =
            found.ok_or_else(|| self.unreadable(object, MISSING))?.ok_or_else(wrong_size)?;
        self.link.count(|traffic| traffic.bytes_down += bytes.len() as u64);
        if start > range.start || start + (bytes.len() as u64) < range.end {
            return Err(wrong_size());
        }
        Ok(bytes.slice((range.start - start) as usize..(range.end - start) as usize))
    }

    pub(crate) fn head(&self, object: &str) -> Result<Option<Object>> {
        self.send("HEAD", object, Duration::ZERO, async |objects| {
            Ok(objects.head(&object.into()).await?.into())
        })
    }

    /// Every object in a folder of the layout, by name.
    pub(crate) fn list(&self, prefix: &str) -> Result<Vec<Object>> {
        if matches!(self.link.address, Address::Web(_)) {
            return Err(Error::BadRemote(
                "a web server cannot be listed; name the bucket or folder behind it".into(),
            ));
        }
        self.check_format()?;
        let listed = self.send("LIST", prefix, Duration::from_secs(20), async |objects| {
            let listing = objects
                .list(Some(&prefix.into()))
                .inspect(|_| Exchange::current().note_bytes(BYTES_PER_NAME));
            listing.map_ok(Object::from).try_collect::<Vec<_>>().await
        })?;
        let mut listed =
            listed.map_or_else(|| self.link.read_denial().map_or(Ok(Vec::new()), Err), Ok)?;
        listed.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(listed)
    }

    /// The names of the folders at the top of the remote.
    pub(crate) fn top_folders(&self) -> Result<Vec<String>> {
        let list = async |objects: &dyn ObjectStore| objects.list_with_delimiter(None).await;
        let listed = self.send("LIST", "", Duration::from_secs(20), list)?;
        Ok(listed.iter().flat_map(|top| &top.common_prefixes).map(ToString::to_string).collect())
    }

    pub(crate) fn delete(&self, names: &[String]) -> Result<()> {
        for batch in names.chunks(500) {
            self.send(
                "DELETE",
                &batch.join(" "),
                // A bucket deletes a batch before it says anything.
                self.allowance(Access::Write, 0) + Duration::from_millis(40) * batch.len() as u32,
                async |objects| {
                    let paths: Vec<_> =
                        batch.iter().map(|name| Ok(ObjectPath::from(name.as_str()))).collect();
                    let mut deleted = objects.delete_stream(stream::iter(paths).boxed());
                    while let Some(outcome) = deleted.next().await {
                        Exchange::current().note_bytes(BYTES_PER_NAME);
                        if !matches!(outcome, Err(NotFound { .. })) {
                            outcome?;
                        }
                    }
                    Ok(())
                },
            )?;
            crash_point("remote objects deleted");
        }
        Ok(())
    }

    pub(crate) fn put(&self, object: &str, payload: impl Into<PutPayload>) -> Result<()> {
        self.mark()?;
        self.write(object, payload.into(), PutMode::Overwrite).map(drop)
    }

    /// Writes an object unless it exists, and says whether it did. Some servers overwrite anyway.
    /// It also gives `false` if it was an earlier attempt of this very call that wrote the object.
    pub(crate) fn create(&self, object: &str, payload: impl Into<PutPayload>) -> Result<bool> {
        self.mark()?;
        self.write(object, payload.into(), PutMode::Create)
    }

    /// Writes an object whose name is random. The write is conditional all the same, since a bucket's
    /// policy may demand that, to keep anyone from replacing such objects.
    pub(crate) fn add(&self, object: &str, payload: impl Into<PutPayload>) -> Result<()> {
        self.create(object, payload).map(drop)
    }

    /// Replaces an object with what `change` makes of it, unless that gives `None`, and says whether it
    /// did. Each attempt reads the object anew, so one that was throttled undoes no other's write.
    pub(crate) fn update(
        &self,
        object: &str,
        change: impl Fn(Option<&[u8]>) -> Result<Option<Vec<u8>>>,
    ) -> Result<bool> {
        self.mark()?;
        let written =
            self.send("PUT", object, self.allowance(Access::Write, 0), async |objects| {
                let old = match objects.get(&object.into()).await {
                    Ok(response) if response.meta.size <= MAX_RECORD => {
                        Some(self.body(response, &|_, _| {}).await?)
                    }
                    Err(error)
                        if !matches!(error, NotFound { .. }) && !trouble::is_denial(&error) =>
                    {
                        return Err(error);
                    }
                    _ => None,
                };
                self.link.count(|traffic| {
                    traffic.bytes_down += old.as_ref().map_or(0, Bytes::len) as u64
                });
                match change(old.as_deref()) {
                    Ok(Some(new)) => {
                        self.link.count(|traffic| traffic.requests += 1);
                        self.write_once(objects, object, &new.into(), false).await.map(Ok)
                    }
                    unchanged => Ok(unchanged.map(|_| false)),
                }
            })?;
        crash_point("remote object written");
        written.ok_or_else(|| self.no_bucket())?
    }

    pub(crate) fn write(&self, object: &str, payload: PutPayload, mode: PutMode) -> Result<bool> {
        let allowance = self.allowance(Access::Write, payload.content_length() as u64);
        let (only_if_absent, was_throttled) = (mode == PutMode::Create, AtomicBool::new(false));
        let written = self.send("PUT", object, allowance, async |objects| {
            // Where a name takes one write a second, those who lost a race need not queue to learn it.
            if only_if_absent && was_throttled.load(Relaxed) {
                self.link.count(|traffic| traffic.requests += 1);
                if objects.head(&object.into()).await.is_ok() {
                    return Ok(false);
                }
            }
            let written = self.write_once(objects, object, &payload, only_if_absent).await;
            was_throttled
                .store(trouble::last_status() == Some(StatusCode::TOO_MANY_REQUESTS), Relaxed);
            written
        })?;
        crash_point("remote object written");
        written.ok_or_else(|| self.no_bucket())
    }

    fn no_bucket(&self) -> Error {
        self.link.fail(Access::Write, "there is no such bucket; create it")
    }

    async fn write_once(
        &self,
        objects: &dyn ObjectStore,
        object: &str,
        payload: &PutPayload,
        only_if_absent: bool,
    ) -> object_store::Result<bool> {
        let len = payload.content_length() as u64;
        Span::current().record("bytes", len);
        let in_folder = || self.folder().map(|root| (root.to_owned(), object.to_owned()));
        if let Some((root, object)) = in_folder() {
            off_thread(move || folder::prepare(&root, &object)).await?;
        }
        crash_point("remote folder made");
        let is_conditional = only_if_absent && !self.shared.refuses_conditions.load(Relaxed);
        let mode = if is_conditional { PutMode::Create } else { PutMode::Overwrite };
        let path = ObjectPath::from(object);
        let answer = objects.put_opts(&path, payload.clone(), mode.into()).await;
        let is_written = match (answer, trouble::last_status()) {
            // S3 says this of two writes at once, neither of which need have succeeded.
            (Err(error), Some(StatusCode::CONFLICT)) => {
                return Err(Generic { store: "bucket", source: error.into() });
            }
            (Err(AlreadyExists { .. } | Precondition { .. }), _) if is_conditional => false,
            (Err(_), Some(StatusCode::NOT_IMPLEMENTED)) if is_conditional => {
                self.shared.refuses_conditions.store(true, Relaxed);
                objects.put(&path, payload.clone()).await.map(|_| true)?
            }
            // SMB and FUSE mounts may lack the hard links that a conditional write takes.
            (Err(_), _) if is_conditional && self.folder().is_some() => {
                objects.put(&path, payload.clone()).await.map(|_| true)?
            }
            (answer, _) => answer.map(|_| true)?,
        };
        if let Some((root, object)) = in_folder().filter(|_| is_written) {
            tokio::task::spawn_blocking(move || folder::share(&root, &object)).await?;
        }
        self.link.count(|traffic| traffic.bytes_up += len);
        Ok(is_written)
    }

    /// Reads the remote's format marker, once, and fails if it names an unknown format.
    fn check_format(&self) -> Result<Marker> {
        let mut marker = self.shared.marker.lock();
        if *marker == Marker::Unread {
            *marker = self.read_marker()?;
        }
        Ok(*marker)
    }

    fn read_marker(&self) -> Result<Marker> {
        let found = super::unless_damaged(self.get_unchecked(MARKER, 1 << 10))?.unwrap_or_default();
        let lacks_folder = || self.folder().is_some_and(|root| !root.exists());
        match &*String::from_utf8_lossy(&found) {
            FORMAT => Ok(Marker::Format2),
            FORMAT_1 => Ok(Marker::Format1),
            found if found.starts_with("mlb remote ") && found.ends_with('\n') => {
                let unknown =
                    Error::UnknownFormat { place: "it".into(), found: found.trim().into() };
                Err(self.link.fail(Access::Read, &unknown.to_string()))
            }
            "" if !self.may_create && lacks_folder() => {
                Err(self.link.fail(Access::Read, "there is no such folder; a push creates it"))
            }
            // A marker that is damaged, and not of another format, is written again like a missing one.
            _ => Ok(Marker::Absent),
        }
    }

    pub(crate) fn is_marked(&self) -> Result<bool> {
        Ok(self.check_format()? != Marker::Absent)
    }

    fn mark(&self) -> Result<()> {
        if self.check_format()? != Marker::Absent {
            return Ok(());
        }
        if let Some(root) = self.folder() {
            folder::create(root).map_err(|error| self.link.fail_io(Access::Write, &error))?;
        }
        let is_created = self.write(MARKER, FORMAT.into(), PutMode::Create)?;
        let mut marker = if is_created { Marker::Format2 } else { self.read_marker()? };
        // Only a damaged one is replaced, as a bucket's policy may forbid that.
        if marker == Marker::Absent {
            self.write(MARKER, FORMAT.into(), PutMode::Overwrite)?;
            marker = Marker::Format2;
        }
        *self.shared.marker.lock() = marker;
        Ok(())
    }

    /// Raises the marker to format 2, which release 1 refuses, and says whether it is. Not all who
    /// push may write it, so a failure is no error.
    pub(super) fn raise_marker(&self) -> Result<bool> {
        self.mark()?;
        let mut optional = self.clone();
        optional.policy.is_optional = true;
        if self.check_format()? == Marker::Format1 {
            // Another machine may have raised it since it was read, perhaps further.
            let raised = match self.read_marker()? {
                Marker::Format2 => Ok(true),
                _ => optional.write(MARKER, FORMAT.into(), PutMode::Overwrite),
            };
            *self.shared.marker.lock() = match raised {
                Err(Error::Unreachable { .. }) => Marker::StuckAtFormat1,
                raised => raised.map(|_| Marker::Format2)?,
            };
        }
        Ok(self.check_format()? == Marker::Format2)
    }
}
