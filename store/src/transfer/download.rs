//! Downloading a tree. Each frame (a compressed run of chunks) is read once and written to every
//! file that needs part of it, so memory holds only a few frames however files share them.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Write};
use std::path::Path;

use fs_err as fs;
use rayon::prelude::*;

use super::lazy::frames;
use super::local_chunks::{self, LocalFrame, LocalFrames, LocalSearch, Piece};
use super::resume::PullProgress;
use crate::format::codec::Malformed;
use crate::format::manifest::{self, Extent, Manifest};
use crate::format::pack::{Frame, FrameReader};
use crate::format::tree::Blob;
use crate::local::Gaps;
use crate::remote::{Remote, first_of, layout, unless_newer};
use crate::tree::piece_hasher::PieceHasher;
use crate::{
    Cancel, Checkout, Error, FileId, Meter, Result, Store, TreeId, content, crash_point, fsutil,
    sparse, workers,
};

/// Neighbouring frames are read in one request of up to this size.
const MAX_REQUEST: u64 = 16 << 20;
/// A request ends once it serves this many pieces of files. Writing those takes far longer than another
/// request, and a tree of so many files needs the memory for its listing.
const MAX_PIECES: usize = 8_000;
/// Up to this many unwanted bytes between two frames cost less than another request.
const MAX_GAP: u64 = 256 << 10;
/// Threads beyond the cores, which keep requests in flight while others decompress.
const WAITING_THREADS: usize = 3;
const MAX_THREADS: usize = 16;

/// A hasher may hold a kilobyte or two for each extent. Files beyond this many are read back instead.
const MAX_HASHED_EXTENTS: usize = 1 << 15;

/// A file that is to be written.
struct Wanted<'a> {
    blob: &'a Blob,
    extents: &'a [Extent],
    /// Hashes a file of several extents as they arrive.
    hasher: Option<Box<PieceHasher>>,
}

struct Plan<'a> {
    wanted: Vec<Wanted<'a>>,
    /// What the files still need of each frame.
    pieces: BTreeMap<usize, Vec<Piece>>,
    local: LocalFrames,
}

enum Job<'a> {
    /// One request for neighbouring frames of a pack, given by their positions in the manifest.
    Download(Vec<usize>),
    Reuse(usize, &'a LocalFrame),
}

#[derive(Default)]
struct Buffers {
    reader: FrameReader,
    raw: Vec<u8>,
}

impl Remote {
    /// Puts a tree into the store, taking what it can from `similar` trees that are already there.
    /// Gives `None` if the remote has no manifest for it.
    pub fn pull(
        &self,
        store: &Store,
        tree: TreeId,
        similar: &[TreeId],
        meter: &Meter,
        cancel: &Cancel,
    ) -> Result<Option<Checkout>> {
        let remote = &self.until(cancel);
        let pull = |manifest: &Manifest| {
            let similar = [similar, &manifest.similar].concat();
            let download =
                Download { remote, store, manifest, meter, cancel, takes_local_parts: true };
            store.assemble(&manifest.tree, &similar, |gaps| download.fill(gaps, &similar))
        };
        let _span = tracing::debug_span!("pull", %tree).entered();
        unless_newer(first_of(&store.trust.pull_slots(), |slot| {
            let Some(manifest) = remote.manifest(tree, slot)? else { return Ok(None) };
            match pull(&manifest) {
                // The garbage collector may have moved its frames meanwhile.
                Err(damage @ Error::Damaged { .. }) => {
                    tracing::debug!(%damage, "retrying the pull if its manifest has changed");
                    let current =
                        remote.manifest(tree, slot)?.filter(|current| *current != manifest);
                    pull(&current.ok_or(damage)?)
                }
                pulled => pulled,
            }
            .map(Some)
        }))
    }
}

#[derive(Clone, Copy)]
struct Download<'a> {
    remote: &'a Remote,
    store: &'a Store,
    manifest: &'a Manifest,
    meter: &'a Meter,
    takes_local_parts: bool,
    cancel: &'a Cancel,
}

impl Download<'_> {
    fn fill(&self, gaps: &Gaps, similar: &[TreeId]) -> Result<()> {
        if let Some(mut rest) = self.manifest.inline.as_deref() {
            let next =
                |blob: Blob| (blob, rest.split_off(..blob.size as usize).unwrap_or_default());
            let contents: HashMap<_, _> =
                self.manifest.tree.blobs().into_iter().map(next).collect();
            // Where names ignore case, a symlink may have taken this one.
            return Ok(gaps.blobs.iter().try_for_each(|(path, blob)| {
                fs::File::create_new(gaps.root.join(path))?.write_all(contents[blob])
            })?);
        }
        let progress = PullProgress::open(self.store, self.manifest.tree.id())?;
        match self.fetch(gaps, similar, &progress) {
            Ok(()) => {
                gaps.blobs.par_iter().try_for_each(|(path, blob)| {
                    crash_point("download checked");
                    fs::rename(progress.path_of(*blob), gaps.root.join(path))
                })?;
                frames::remove_kept(self.store, &self.manifest.frames);
                progress.discard()
            }
            Err(Error::Changed(_)) if progress.is_resumed() || self.takes_local_parts => {
                // What an earlier attempt left is suspected first, and then the local files.
                let takes_local_parts = self.takes_local_parts && progress.is_resumed();
                tracing::debug!(takes_local_parts, "a file came out wrong; retrying the download");
                progress.discard()?;
                Self { takes_local_parts, ..*self }.fill(gaps, similar)
            }
            Err(error @ (Error::Damaged { .. } | Error::Newer { .. })) => {
                progress.discard().and(Err(error))
            }
            Err(Error::Io(full)) if full.kind() == io::ErrorKind::StorageFull => {
                progress.discard().and(Err(full.into()))
            }
            Err(error) => Err(error),
        }
    }

    fn plan<'p>(
        &'p self,
        gaps: &'p Gaps,
        similar: &[TreeId],
        progress: &PullProgress,
    ) -> Result<Plan<'p>> {
        let Self { remote, store, manifest, cancel, takes_local_parts, .. } = *self;
        let extents_of = |blob: &Blob| manifest.extents_of(*blob);
        let missing: LazyCell<HashSet<_>, _> =
            LazyCell::new(|| gaps.blobs.iter().map(|(_, blob)| blob).collect());
        let is_present =
            |blob: &Blob| !missing.contains(blob) && manifest.blobs.get(*blob).is_some();
        let similar = if takes_local_parts { similar } else { &[] };
        let spare = local_chunks::spare_files(store, similar, gaps, is_present)?;

        // A local file with another mode or time could not be hard-linked, but can be copied.
        let originals: HashMap<&Blob, &Path> =
            spare.iter().map(|(path, blob)| (blob, path.as_path())).collect();
        let copy = |blob: &Blob| -> io::Result<bool> {
            let Some(from) = originals.get(blob) else { return Ok(false) };
            let to = progress.path_of(*blob);
            let copied = content::copy_verified(from, &to, *blob);
            // A wrong copy would show through the holes of the download.
            copied.map(|()| true).or_else(|_| fsutil::remove_all(&to).map(|()| false))
        };
        let copied: Vec<_> =
            gaps.blobs.par_iter().map(|(_, blob)| copy(blob)).collect::<io::Result<_>>()?;
        let mut wanted: Vec<Wanted> = (gaps.blobs.iter().zip(copied))
            .filter(|(_, is_copied)| !is_copied)
            .map(|((_, blob), _)| Wanted { blob, extents: extents_of(blob), hasher: None })
            .collect();

        let mut pieces: BTreeMap<usize, Vec<Piece>> = BTreeMap::new();
        let mut hashed_extents = 0;
        for (file, wanted) in wanted.iter_mut().enumerate() {
            match wanted.extents.len() {
                0 => drop(fs::File::create(progress.path_of(*wanted.blob))?),
                count if count > 1 && hashed_extents + count <= MAX_HASHED_EXTENTS => {
                    hashed_extents += count;
                    let hasher = PieceHasher::new(wanted.blob.size).map(Box::new);
                    wanted.hasher = hasher.filter(|_| !progress.is_resumed());
                }
                _ => {}
            }
            for (offset, extent) in manifest::with_file_offsets(wanted.extents) {
                pieces.entry(extent.frame).or_default().push(Piece { extent, file, offset });
            }
        }
        pieces.retain(|frame, _| !progress.has(&manifest.frames[*frame]));

        let shares_a_frame = |blob: &Blob| {
            takes_local_parts
                && is_present(blob)
                && extents_of(blob).iter().any(|extent| pieces.contains_key(&extent.frame))
        };
        let kept: Vec<_> = (gaps.present(shares_a_frame).iter())
            .map(|(blob, path)| (gaps.root.join(path), extents_of(blob)))
            .collect();
        let search = LocalSearch { remote, store, manifest, cancel };
        let wanted_bytes = wanted.iter().map(|file| file.blob.size).sum();
        let mut local = search.local_frames(&pieces, wanted_bytes, spare, &kept)?;
        for &position in pieces.keys().filter(|_| takes_local_parts) {
            let frame = &manifest.frames[position];
            local.add_if_kept(position, frames::path_of(store, frame), frame.raw_len);
        }
        Ok(Plan { wanted, pieces, local })
    }

    fn fetch(&self, gaps: &Gaps, similar: &[TreeId], progress: &PullProgress) -> Result<()> {
        let Plan { wanted, pieces, local } = self.plan(gaps, similar, progress)?;
        if wanted.len() > MAX_PIECES {
            crate::release_freed_memory();
        }
        let path_of = |file: &Wanted| progress.path_of(*file.blob);
        let missing: Vec<_> =
            pieces.keys().copied().filter(|frame| !local.frames.contains_key(frame)).collect();
        let sizes = missing.iter().map(|frame| u64::from(self.manifest.frames[*frame].stored_len));
        self.meter.begin(Some(sizes.sum()));
        let mut jobs = self.requests(missing, |frame| pieces[&frame].len());
        jobs.extend(local.frames.iter().map(|(frame, parts)| Job::Reuse(*frame, parts)));
        // A wrong file that used local bytes may be wrong because of those, so no pack is blamed.
        let is_local = |extent: &Extent| local.frames.contains_key(&extent.frame);
        let check = |file: &Wanted, found| match file.extents.iter().any(is_local) {
            true if found != file.blob.id => Err(Error::Changed(path_of(file))),
            _ => self.check(file, found),
        };
        let threads = (workers::cores() + WAITING_THREADS).min(MAX_THREADS);
        workers::in_parallel(threads, &jobs, |buffers: &mut Buffers, job| {
            self.cancel.check()?;
            match job {
                Job::Download(frames) => {
                    self.download(frames, &mut buffers.reader, |frame, raw| {
                        scatter(raw, &pieces[&frame], &wanted, progress, check)?;
                        crash_point("frame written");
                        progress.note(&self.manifest.frames[frame])
                    })
                }
                Job::Reuse(frame, parts) => {
                    local
                        .read(parts, &mut buffers.raw)
                        .map_err(|_| Error::Changed(gaps.root.into()))?;
                    scatter(&buffers.raw, &pieces[frame], &wanted, progress, check)
                }
            }
        })?;

        if progress.is_resumed() {
            // A wrong file may be left from the last attempt, so no pack is blamed.
            let is_right = |file: &Wanted| {
                content::hash_blob(&path_of(file), file.blob.size)
                    .is_ok_and(|blob| blob == *file.blob)
            };
            let wrong = wanted.par_iter().find_any(|file| !is_right(file));
            return wrong.map_or(Ok(()), |file| Err(Error::Changed(path_of(file))));
        }
        // Files with a single extent were checked as they were written.
        wanted.par_iter().filter(|file| file.extents.len() != 1).try_for_each(|file| {
            self.cancel.check()?;
            match file.hasher.as_ref().and_then(|hasher| hasher.finish()) {
                Some(found) => check(file, found),
                None => check(file, content::hash_blob(&path_of(file), file.blob.size)?.id),
            }
        })
    }

    fn requests<'j>(
        &self,
        mut wanted: Vec<usize>,
        pieces_in: impl Fn(usize) -> usize,
    ) -> Vec<Job<'j>> {
        let frames = &self.manifest.frames;
        wanted.sort_by_key(|&frame| (frames[frame].pack.id, frames[frame].offset));
        let mut requests: Vec<Vec<usize>> = Vec::new();
        let mut pieces = 0;
        for position in wanted {
            let next = &frames[position];
            let joins = |request: &[usize]| {
                let (first, last) = (&frames[request[0]], &frames[request[request.len() - 1]]);
                let gap = next.range().start.checked_sub(last.range().end);
                last.pack == next.pack
                    && gap.is_some_and(|gap| gap <= MAX_GAP)
                    && next.range().end - first.range().start <= MAX_REQUEST
                    && pieces < MAX_PIECES
            };
            match requests.last_mut() {
                Some(request) if joins(request) => request.push(position),
                _ => {
                    requests.push(vec![position]);
                    pieces = 0;
                }
            }
            pieces += pieces_in(position);
        }
        // In the order of first use, files are written nearly front to back.
        requests.sort_by_key(|request| request[0]);
        requests.into_iter().map(Job::Download).collect()
    }

    fn download(
        &self,
        positions: &[usize],
        reader: &mut FrameReader,
        take: impl Fn(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let frame = |position: usize| -> &Frame { &self.manifest.frames[position] };
        let (first, last) = (frame(positions[0]), frame(positions[positions.len() - 1]));
        let range = first.range().start..last.range().end;
        let (object, size) = (layout::pack(first.pack.id), first.pack.size());
        let on_part = |_, part: &[u8]| self.meter.advance(part.len() as u64);
        let bytes = self.remote.backend.get_range_in_parts(&object, range, size, &on_part)?;
        for &position in positions {
            let Frame { pack, offset, stored_len, raw_len } = *frame(position);
            let stored = &bytes[(offset - first.offset) as usize..][..stored_len as usize];
            let raw = reader.read(stored, raw_len.into());
            take(position, raw.map_err(|why| self.remote.blame(self.store, &pack, why))?)?;
        }
        Ok(())
    }

    fn check(&self, file: &Wanted, found: FileId) -> Result<()> {
        if found == file.blob.id {
            return Ok(());
        }
        Err(self.remote.blame_for_file(self.store, self.manifest, file.extents.iter()))
    }
}

impl Remote {
    /// The error for a file that has come out wrong from these extents.
    pub(super) fn blame_for_file<'a>(
        &self,
        store: &Store,
        manifest: &Manifest,
        extents: impl Iterator<Item = &'a Extent>,
    ) -> Error {
        let why = Malformed("does not give the bytes that were pushed");
        // Any of the file's packs may be at fault, so each is noted.
        let mut packs = Vec::from_iter(extents.map(|extent| manifest.frames[extent.frame].pack));
        packs.dedup();
        let blamed = Vec::from_iter(packs.iter().map(|pack| self.blame(store, pack, why)));
        let object = format!("the manifest of {}", manifest.tree.id());
        blamed.into_iter().next().unwrap_or_else(|| self.backend.unreadable(&object, why))
    }
}

fn scatter(
    raw: &[u8],
    pieces: &[Piece],
    wanted: &[Wanted],
    progress: &PullProgress,
    check: impl Fn(&Wanted, FileId) -> Result<()>,
) -> Result<()> {
    for pieces in pieces.chunk_by(|a, b| a.file == b.file) {
        let target = &wanted[pieces[0].file];
        let file =
            fs::OpenOptions::new().write(true).create(true).open(progress.path_of(*target.blob))?;
        for Piece { extent, offset, .. } in pieces {
            let bytes = &raw[extent.offset as usize..][..extent.len as usize];
            if target.extents.len() == 1 {
                check(target, FileId::of(bytes))?;
            }
            target.hasher.iter().for_each(|hasher| hasher.add(*offset, bytes));
            sparse::write_at(&file, bytes, *offset, target.blob.size)?;
        }
    }
    Ok(())
}
