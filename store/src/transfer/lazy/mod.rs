//! Reading a tree's files from a remote before the tree is downloaded.
//!
//! No byte is given out unchecked. A file's digest is the root of a BLAKE3 tree, and its manifest has the
//! hashes of that tree's blocks. Once those are found to join to the digest, each block can be checked
//! alone. A file without them is fetched whole to work them out.

mod arrival;
pub(super) mod frames;

use crate::util::sparse;
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use fs_err as fs;
use parking_lot::Mutex;

use self::frames::Frames;
use crate::content::{self, hash_block};
use crate::format::extents::{BlockHash, HASHED_BLOCK as BLOCK};
use crate::format::pack::FRAME_SIZE;
use crate::format::tree::{Blob, File};
use crate::remote::{MISSING, Remote, first_of, layout, unless_newer};
use crate::{Cancel, Checkout, Error, FileId, Files, LazyFiles, Meter, Result, Store, TreeId};

/// A tree of up to this size takes no more requests to pull than to read lazily.
const LEAST_LAZY: u64 = 2 * FRAME_SIZE as u64;
/// The kernel reads less than a block at a time, so the last few are kept.
const RECENT_BLOCKS: usize = 32;

type Block = Arc<Vec<u8>>;
/// Gives a range of one file, unchecked.
type Unchecked<'a> = dyn Fn(Range<u64>) -> Result<Vec<u8>> + 'a;

struct LazyTree {
    id: TreeId,
    /// A handle of its own, since the threads that read may outlive the caller's.
    store: Arc<Store>,
    remotes: Vec<Remote>,
    frames: Mutex<Arc<Frames>>,
    /// The block hashes that have been found right.
    hashes: Mutex<HashMap<Blob, Arc<[BlockHash]>>>,
    recent: Mutex<VecDeque<((Blob, u64), Block)>>,
    /// What each folder of the store's `objects/` had when it was first looked into.
    objects: Mutex<HashMap<u8, HashMap<FileId, PathBuf>>>,
    /// A folder of this process's, which also holds the whole copies of files.
    scratch: PathBuf,
    cancel: Cancel,
    failure: OnceLock<String>,
}

impl std::fmt::Debug for LazyTree {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "lazy tree {}", self.id)
    }
}

impl Remote {
    /// Makes a tree readable without downloading it, if this remote has all of it and that is worth it.
    /// What it later fails to give is asked of the `others`.
    pub fn open_lazily(
        &self,
        store: &Store,
        tree: TreeId,
        others: &[Remote],
        cancel: &Cancel,
    ) -> Result<Option<Checkout>> {
        let scratch = store.temporary_path()?;
        fs::create_dir(&scratch)?;
        let own = Arc::new(Store::open(store.root(), store.trust.clone())?);
        let Some(frames) = self.until(cancel).frames_of(&own, &scratch, tree)? else {
            return Ok(None);
        };
        let (listing, packs) = (frames.manifest.tree.clone(), frames.manifest.packs());
        if listing.size() <= LEAST_LAZY
            || !self.until(cancel).unsound_packs(store, &packs)?.is_empty()
        {
            return Ok(None);
        }
        let (hashes, recent, objects, failure) = Default::default();
        let lazy = LazyTree {
            id: tree,
            store: own,
            remotes: [self].into_iter().chain(others).cloned().collect(),
            frames: frames.into(),
            hashes,
            recent,
            objects,
            scratch,
            cancel: cancel.clone(),
            failure,
        };
        let checkout = Checkout::new(listing, Files::Lazy(Arc::new(lazy)));
        store.add_lazy(&checkout);
        Ok(Some(checkout))
    }

    fn frames_of(
        &self,
        store: &Arc<Store>,
        scratch: &Path,
        tree: TreeId,
    ) -> Result<Option<Arc<Frames>>> {
        let manifest = first_of(&store.trust.pull_slots(), |slot| self.manifest(tree, slot));
        Ok(unless_newer(manifest)?
            .map(|it| Frames::new(store.clone(), scratch.into(), self.clone(), it)))
    }
}

fn range_of_block(blob: Blob, number: u64) -> Range<u64> {
    number * BLOCK..blob.size.min((number + 1) * BLOCK)
}

impl LazyTree {
    fn frames(&self) -> Arc<Frames> {
        self.frames.lock().clone()
    }

    /// A file with the same content that the store has from another tree.
    fn in_store(&self, file: &File) -> Option<PathBuf> {
        let (id, mut objects) = (file.blob.id, self.objects.lock());
        let near = objects.entry(id.0[0]).or_insert_with(|| self.store.objects_near(id));
        near.get(&id)
            .cloned()
            .or_else(|| Some(self.store.object_path(file)).filter(|it| it.exists()))
    }

    /// Offers a `range` of a file to `take` until that finds it right. First comes a copy in the store,
    /// then the frames. Those are fetched again from each remote, and by its present manifest, since the
    /// garbage collector may have moved them.
    fn checked<T>(
        &self,
        (file, range): (&File, Range<u64>),
        cancel: &Cancel,
        take: impl Fn(&Unchecked) -> Result<Option<T>>,
    ) -> Result<T> {
        if let Some(Ok(object)) = self.in_store(file).map(fs::File::open) {
            let read = |range: Range<u64>| {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                content::read_exact_at(&object, &mut bytes, range.start).map(|()| bytes)
            };
            if let Ok(Some(value)) = take(&read) {
                return Ok(value);
            }
        }
        let from = |frames: &Arc<Frames>| {
            let taken = take(&|range| frames.read(file.blob, range, cancel))?;
            if taken.is_none() {
                frames.discard(file.blob, range.clone());
            }
            Ok::<_, Error>(taken)
        };
        match from(&self.frames()) {
            Ok(Some(value)) => return Ok(value),
            Err(error @ (Error::Cancelled | Error::Io(_))) => return Err(error),
            outcome => tracing::debug!(error = ?outcome.err(), "retrying a lazy read"),
        }
        let mut first_error = None;
        for remote in &self.remotes {
            remote.try_again();
            let attempt = remote
                .until(cancel)
                .frames_of(&self.store, &self.scratch, self.id)
                .and_then(|frames| {
                    let object = layout::manifest(self.id, self.store.trust.own_slot());
                    let frames =
                        frames.ok_or_else(|| remote.backend.unreadable(&object, MISSING))?;
                    let value =
                        from(&frames)?.ok_or_else(|| frames.blame(file.blob, range.clone()))?;
                    *self.frames.lock() = frames;
                    Ok(value)
                });
            match attempt {
                Ok(value) => return Ok(value),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or(Error::Cancelled))
    }

    /// The hashes of the blocks of a file that has several.
    fn hashes_of(&self, file: &File, cancel: &Cancel) -> Result<Arc<[BlockHash]>> {
        let blob = file.blob;
        if let Some(known) = self.hashes.lock().get(&blob) {
            return Ok(known.clone());
        }
        let count = blob.size.div_ceil(BLOCK);
        let are_right = |hashes: &Vec<BlockHash>| content::blocks_join_to(hashes, blob);
        let work_out = |read: &Unchecked| {
            let ranges = (0..count).map(|number| range_of_block(blob, number));
            let hashes = ranges.map(|range| Ok(hash_block(range.start, &read(range.clone())?)));
            Ok(Some(hashes.collect::<Result<_>>()?).filter(are_right))
        };
        let listed =
            self.frames().manifest.blobs.get(blob).and_then(|it| Some(it.block_hashes?.to_vec()));
        let hashes: Arc<[_]> = match listed.filter(are_right) {
            Some(listed) => listed.into(),
            None => {
                self.fetch_range_ahead(file, 0..blob.size);
                self.checked((file, 0..blob.size), cancel, work_out)?.into()
            }
        };
        self.hashes.lock().insert(blob, hashes.clone());
        Ok(hashes)
    }

    fn block(&self, file: &File, number: u64, cancel: &Cancel) -> Result<Block> {
        let (blob, range) = (file.blob, range_of_block(file.blob, number));
        if let Some((_, block)) = self.recent.lock().iter().find(|(it, _)| *it == (blob, number)) {
            return Ok(block.clone());
        }
        let hashes = (blob.size > BLOCK).then(|| self.hashes_of(file, cancel)).transpose()?;
        let is_right = |bytes: &Vec<u8>| match &hashes {
            Some(hashes) => hash_block(range.start, bytes) == hashes[number as usize],
            None => FileId::of(bytes) == blob.id,
        };
        let take = |read: &Unchecked| Ok(Some(read(range.clone())?).filter(is_right));
        let block = Arc::new(self.checked((file, range.clone()), cancel, take)?);
        let mut recent = self.recent.lock();
        recent.truncate(RECENT_BLOCKS - 1);
        recent.push_front(((blob, number), block.clone()));
        Ok(block)
    }

    fn fetch_range_ahead(&self, file: &File, range: Range<u64>) {
        if self.in_store(file).is_none() {
            let frames = self.frames();
            frames.fetch_ahead(frames.extents(file.blob, range).iter().map(|(_, it)| it.frame));
        }
    }

    fn write_copy(&self, file: &File) -> Result<PathBuf> {
        let path = self.scratch.join(self.store.object_path(file).file_name().unwrap_or_default());
        if path.exists() {
            return Ok(path);
        }
        self.fetch_range_ahead(file, 0..file.blob.size);
        let copy = tempfile::NamedTempFile::new_in(&self.scratch)?;
        let open = fs::File::options().write(true).open(copy.path())?;
        for number in 0..file.blob.size.div_ceil(BLOCK) {
            sparse::write_at(
                &open,
                &self.block(file, number, &self.cancel)?,
                number * BLOCK,
                file.blob.size,
            )?;
        }
        crate::local::give_metadata(&file.meta, copy.path())?;
        copy.persist(&path).map_err(|failed| failed.error)?;
        Ok(path)
    }
}

impl LazyFiles for LazyTree {
    fn read(&self, file: &File, offset: u64, len: u64, cancel: &Cancel) -> Result<Vec<u8>> {
        let (mut bytes, end) = (Vec::new(), file.blob.size.min(offset.saturating_add(len)));
        for number in (offset / BLOCK..end.div_ceil(BLOCK)).filter(|_| offset < end) {
            let (block, start) = (self.block(file, number, cancel)?, number * BLOCK);
            let part =
                offset.saturating_sub(start) as usize..block.len().min((end - start) as usize);
            bytes.extend_from_slice(&block[part]);
        }
        Ok(bytes)
    }

    fn copy_of(&self, file: &File, path: &Path) -> Result<PathBuf> {
        let note = |error: &Error| _ = self.failure.set(format!("{}: {error}", path.display()));
        self.write_copy(file).inspect_err(note)
    }

    fn fetch_ahead(&self, reads: &[(File, Range<u64>)]) {
        reads.iter().for_each(|(file, range)| self.fetch_range_ahead(file, range.clone()));
    }

    fn download(&self, store: &Store) -> Result<Checkout> {
        let mut first_error = None;
        for remote in &self.remotes {
            match remote.pull(store, self.id, &[], &Meter::default(), &self.cancel) {
                Ok(Some(checkout)) => return Ok(checkout),
                Ok(None) => {}
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        let object = layout::manifest(self.id, store.trust.own_slot());
        Err(first_error.unwrap_or_else(|| self.remotes[0].backend.unreadable(&object, MISSING)))
    }

    fn failure(&self) -> Option<String> {
        self.failure.get().cloned()
    }
}
