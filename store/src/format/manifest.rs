//! Manifests, which describe a tree on a remote: its listing, and where in packs each file lies.

use std::collections::HashSet;

use std::sync::Arc;

use super::codec::{self, Decoded, Field, Malformed, ensure, fields, record};
use super::id::{FileId, TreeId};
use super::pack::{FRAME_SIZE, Frame, Pack};
use super::tree::{Blob, Tree};

/// The limit on a manifest's size before compression.
pub(crate) const MAX_MANIFEST: u64 = 512 << 20;

/// The limit on a manifest's similar trees, since a pull searches all the files of each.
pub(crate) const MAX_SIMILAR: usize = 12;

pub(crate) const MAX_INLINE: u64 = 32 << 10;

/// A run of whole chunks in one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    /// A position in the manifest's `frames`.
    pub(crate) frame: usize,
    /// Where the run starts in the decompressed frame.
    pub(crate) offset: u32,
    pub(crate) len: u32,
}
fields!(Extent { frame, offset, len });

/// Pairs each extent of a file with its offset in that file.
pub(crate) fn with_file_offsets(extents: &[Extent]) -> impl Iterator<Item = (u64, Extent)> {
    extents.iter().scan(0, |next, extent| {
        let offset = *next;
        *next += u64::from(extent.len);
        Some((offset, *extent))
    })
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Manifest {
    pub(crate) tree: Arc<Tree>,
    /// Trees that share chunks with this one. A store that has one need not download those chunks.
    pub(crate) similar: Vec<TreeId>,
    pub(crate) frames: Vec<Frame>,
    /// The extents of each of the tree's `blobs`.
    pub(crate) extents: Vec<Vec<Extent>>,
    /// A small tree's contents, end to end, in place of frames and extents. This saves a request.
    pub(crate) inline: Option<Box<[u8]>>,
}
fields!(Manifest { tree, similar, frames, extents, inline });

impl Manifest {
    pub(crate) fn packs(&self) -> Vec<Pack> {
        let mut seen = HashSet::new();
        let packs = self.frames.iter().map(|frame| frame.pack);
        packs.filter(|pack| seen.insert(*pack)).collect()
    }

    /// The compressed size of the tree's own bytes. Its frames may also hold those of other trees.
    pub(crate) fn own_size(&self) -> u64 {
        let mut used = vec![0; self.frames.len()];
        for extent in self.extents.iter().flatten() {
            used[extent.frame] += u64::from(extent.len);
        }
        let share = |(frame, used): (&Frame, u64)| {
            let raw_len = u64::from(frame.raw_len).max(1);
            u64::from(frame.stored_len) * used.min(raw_len) / raw_len
        };
        self.frames.iter().zip(used).map(share).sum()
    }

    pub(crate) fn compress(&self) -> std::io::Result<CompressedManifest> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        if bytes.len() as u64 > MAX_MANIFEST {
            let why = "the tree has too many files for a remote; split it";
            return Err(std::io::Error::other(why));
        }
        let zstd = zstd::bulk::compress(&bytes, 3)?.into();
        Ok(CompressedManifest { zstd })
    }

    fn is_consistent(&self) -> bool {
        let frame_fits = |frame: &Frame| {
            frame.pack.is_within_limits()
                && frame.stored_len > 0
                && frame.raw_len <= FRAME_SIZE
                && frame.range().end <= frame.pack.frames_len.into()
        };
        let extent_fits = |extent: &Extent| {
            let end = u64::from(extent.offset) + u64::from(extent.len);
            self.frames.get(extent.frame).is_some_and(|frame| end <= frame.raw_len.into())
        };
        let blobs = self.tree.blobs();
        if let Some(mut rest) = self.inline.as_deref() {
            let is_next = |(_, blob): &(_, Blob)| {
                rest.split_off(..blob.size as usize)
                    .is_some_and(|bytes| FileId::of(bytes) == blob.id)
            };
            return blobs.iter().all(is_next) && self.frames.is_empty() && self.extents.is_empty();
        }
        self.frames.iter().all(frame_fits)
            && blobs.len() == self.extents.len()
            && blobs.iter().zip(&self.extents).all(|((_, blob), extents)| {
                let total: u64 = extents.iter().map(|extent| u64::from(extent.len)).sum();
                total == blob.size && extents.iter().all(extent_fits)
            })
    }
}

/// A manifest in the form in which it is stored and signed.
pub(crate) struct CompressedManifest {
    zstd: Box<[u8]>,
}
record!("mlb manifest 1\n", CompressedManifest { zstd });

impl CompressedManifest {
    pub(crate) fn open(&self, tree: TreeId) -> Decoded<Manifest> {
        let size = zstd::zstd_safe::get_frame_content_size(&self.zstd).ok().flatten();
        let size = size
            .filter(|size| *size <= MAX_MANIFEST)
            .ok_or(Malformed("does not decompress to 512 MiB or less"))?;
        let manifest: Manifest = codec::read_whole(&codec::decompress(&self.zstd, size)?)?;
        ensure(manifest.tree.id() == tree, "describes another tree")?;
        ensure(manifest.similar.len() <= MAX_SIMILAR, "names too many similar trees")?;
        ensure(manifest.is_consistent(), "points outside its packs")?;
        Ok(manifest)
    }
}
