//! The frames that lazy reads have fetched. Each is kept as a file, decompressed, until a full pull
//! takes it. Nothing there is synced or trusted: each reader checks what it takes.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use fs_err as fs;
use parking_lot::Mutex;

use super::arrival::{Arrival, POLL};
use crate::format::manifest::{self, Extent, Manifest};
use crate::format::pack::{Frame, FrameReader};
use crate::format::tree::Blob;
use crate::remote::{Remote, layout};
use crate::{Cancel, Error, Result, Store, content, fsutil};

/// So many frames are fetched ahead at once. That fills a link, and leaves room for a read that waits.
const FETCHERS: usize = 4;
/// A program that reads frame after frame gets up to this many ahead.
const MAX_READ_AHEAD: usize = 16;
/// One that reads two frames at most this far apart is likely to want those beside them too.
const NEAR: usize = 4;

pub(in crate::transfer) fn path_of(store: &Store, frame: &Frame) -> PathBuf {
    store.upstream_name(&format!("frames-{}", frame.pack.id)).join(frame.offset.to_string())
}

/// Removes frames whose files the store now has whole.
pub(in crate::transfer) fn remove_kept(store: &Store, frames: &[Frame]) {
    for path in frames.iter().map(|frame| path_of(store, frame)) {
        // The folder goes with its last frame.
        let _ =
            std::fs::remove_file(&path).and_then(|()| std::fs::remove_dir(path.with_file_name("")));
    }
}

/// An extent with its offset in its file.
type Placed = (u64, Extent);

/// The frames of one manifest on one remote.
pub(super) struct Frames {
    store: Arc<Store>,
    /// Where a frame is written first. The folder that keeps it may be removed at any moment.
    scratch: PathBuf,
    pub(super) remote: Remote,
    pub(super) manifest: Manifest,
    /// Each file's extents, once it has been read.
    placed: Mutex<HashMap<Blob, Arc<[Placed]>>>,
    /// One for each frame. It is held while that is fetched.
    turns: Vec<Mutex<()>>,
    ahead: Mutex<Ahead>,
    /// The frames that other threads are fetching.
    arriving: Mutex<HashMap<usize, Arc<Arrival>>>,
}

#[derive(Default)]
struct Ahead {
    /// The frames that a program has waited for or read.
    used: HashSet<usize>,
    ever_queued: HashSet<usize>,
    queue: VecDeque<usize>,
    fetchers: usize,
}

impl Frames {
    pub(super) fn new(
        store: Arc<Store>,
        scratch: PathBuf,
        remote: Remote,
        manifest: Manifest,
    ) -> Arc<Self> {
        let turns = manifest.frames.iter().map(|_| Mutex::default()).collect();
        let (placed, ahead, arriving) = Default::default();
        Arc::new(Self { store, scratch, remote, manifest, placed, turns, ahead, arriving })
    }

    /// The extents that hold a range of a file.
    pub(super) fn extents(&self, blob: Blob, range: Range<u64>) -> Vec<Placed> {
        let place = || manifest::with_file_offsets(self.manifest.extents_of(blob)).collect();
        let all = self.placed.lock().entry(blob).or_insert_with(place).clone();
        let first = all.partition_point(|(at, it)| at + u64::from(it.len) <= range.start);
        all[first..].iter().copied().take_while(|(at, _)| *at < range.end).collect()
    }

    /// A range of a file as the remote has it, unchecked.
    pub(super) fn read(
        self: &Arc<Self>,
        blob: Blob,
        range: Range<u64>,
        cancel: &Cancel,
    ) -> Result<Vec<u8>> {
        let extents = self.extents(blob, range.clone());
        self.note_use(&extents);
        let mut bytes = vec![0; (range.end - range.start) as usize];
        for extents in extents.chunk_by(|a, b| a.1.frame == b.1.frame) {
            // For each extent: where its bytes are in the frame, and where they go.
            let parts = extents.iter().map(|(at, extent)| {
                let (from, to) = (range.start.max(*at), range.end.min(at + u64::from(extent.len)));
                let within = (from - range.start) as usize..(to - range.start) as usize;
                (extent.offset as usize + (from - at) as usize, within)
            });
            let (position, parts) = (extents[0].1.frame, Vec::from_iter(parts));
            let end = parts.iter().map(|(offset, within)| offset + within.len()).max().unwrap_or(0);
            if let Some(start) = self.arrival(position).and_then(|it| it.start(end, cancel)) {
                for (offset, within) in parts {
                    bytes[within.clone()].copy_from_slice(&start[offset..][..within.len()]);
                }
                continue;
            }
            let frame = self.open(position, cancel)?;
            for (offset, within) in parts {
                content::read_exact_at(&frame, &mut bytes[within], offset as u64)?;
            }
        }
        Ok(bytes)
    }

    /// Starts on the other frames of a read, and on those around it where earlier reads point there.
    fn note_use(self: &Arc<Self>, extents: &[Placed]) {
        let mut wanted = Vec::from_iter(extents.iter().skip(1).map(|(_, it)| it.frame));
        let mut ahead = self.ahead.lock();
        for frame in extents.iter().map(|(_, it)| it.frame) {
            if ahead.used.insert(frame) {
                let run = (0..frame).rev().take_while(|earlier| ahead.used.contains(earlier));
                let count = run.take(2 * MAX_READ_AHEAD).count() / 2;
                wanted.extend((frame + 1..self.turns.len()).take(count));
                let mut near = frame.saturating_sub(NEAR)..=frame + NEAR;
                if near.any(|other| other != frame && ahead.used.contains(&other)) {
                    let beside = [frame + 1, frame.wrapping_sub(1)].into_iter();
                    wanted.extend(beside.filter(|it| *it < self.turns.len()));
                }
            }
        }
        drop(ahead);
        self.fetch_ahead(wanted);
    }

    pub(super) fn fetch_ahead(self: &Arc<Self>, frames: impl IntoIterator<Item = usize>) {
        let ahead = &mut *self.ahead.lock();
        ahead.queue.extend(frames.into_iter().filter(|frame| ahead.ever_queued.insert(*frame)));
        while ahead.fetchers < FETCHERS.min(ahead.queue.len()) {
            ahead.fetchers += 1;
            let this = Arc::downgrade(self);
            std::thread::spawn(move || {
                while let Some(this) = this.upgrade()
                    && let Some(frame) = this.next_ahead()
                {
                    this.fetch(frame);
                }
            });
        }
    }

    fn next_ahead(&self) -> Option<usize> {
        let mut ahead = self.ahead.lock();
        let next = ahead.queue.pop_front();
        ahead.fetchers -= usize::from(next.is_none());
        next
    }

    /// The download of a frame that the store lacks, which starts if need be. A folder gives a frame all at once.
    fn arrival(self: &Arc<Self>, position: usize) -> Option<Arc<Arrival>> {
        let frame = &self.manifest.frames[position];
        if self.remote.backend.folder().is_some() || path_of(&self.store, frame).exists() {
            return None;
        }
        let start = || {
            let this = self.clone();
            std::thread::spawn(move || this.fetch(position));
            Arrival::new(frame.range()).into()
        };
        Some(self.arriving.lock().entry(position).or_insert_with(start).clone())
    }

    /// Fetches a frame for another thread. A failure shows when that opens the frame itself.
    fn fetch(&self, position: usize) {
        let new = || Arrival::new(self.manifest.frames[position].range()).into();
        self.arriving.lock().entry(position).or_insert_with(new);
        let _ = self.open(position, &Cancel::default());
        self.arriving.lock().remove(&position).inspect(|arrival| arrival.end());
    }

    /// Opens a frame's file, and fetches it first if need be.
    fn open(&self, position: usize, cancel: &Cancel) -> Result<fs::File> {
        let frame = &self.manifest.frames[position];
        let path = path_of(&self.store, frame);
        let _turn = loop {
            match self.turns[position].try_lock_for(POLL) {
                Some(turn) => break turn,
                None => cancel.check()?,
            }
        };
        if let Ok(kept) = fs::File::open(&path)
            && kept.metadata()?.len() == u64::from(frame.raw_len)
        {
            return Ok(kept);
        }
        // A file that a power cut has left short would be in the way.
        let _ = std::fs::remove_file(&path);
        let (object, remote) = (layout::pack(frame.pack.id), self.remote.until(cancel));
        let arrival = self.arriving.lock().get(&position).cloned();
        let on_part = |offset, part: &[u8]| arrival.iter().for_each(|it| it.add(offset, part));
        let (range, size) = (frame.range(), frame.pack.size());
        let stored = remote.backend.get_range_in_parts(&object, range, size, &on_part)?;
        let mut reader = FrameReader::default();
        let raw = reader.read(&stored, frame.raw_len.into());
        let raw = raw.map_err(|why| remote.blame(&self.store, &frame.pack, why))?;
        let mut file = tempfile::NamedTempFile::new_in(&self.scratch)?;
        file.write_all(raw)?;
        crate::crash_point("lazy frame written");
        self.store.note_growth(raw.len() as u64);
        // If it cannot be kept, the open file serves all the same.
        let _ = fsutil::with_parent(&path, || fs::hard_link(file.path(), &path));
        let file = file.into_file();
        Ok(fs::File::from_parts(file, path))
    }

    /// Removes the frames that hold a range of a file, which has come out wrong.
    pub(super) fn discard(&self, blob: Blob, range: Range<u64>) {
        for (_, extent) in self.extents(blob, range) {
            let _ = std::fs::remove_file(path_of(&self.store, &self.manifest.frames[extent.frame]));
        }
    }

    /// The error for a range of a file that is wrong even when it is fetched anew.
    pub(super) fn blame(&self, blob: Blob, range: Range<u64>) -> Error {
        let extents = self.extents(blob, range);
        self.remote.blame_for_file(&self.store, &self.manifest, extents.iter().map(|(_, it)| it))
    }
}
