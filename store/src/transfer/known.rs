//! Finding which chunks a remote already holds, from the manifests of a few similar trees. The cost
//! does not depend on how much else is on the remote.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::format::chunker::{self, Chunk};
use crate::format::manifest::{Extent, MAX_SIMILAR, Manifest};
use crate::format::pack::{Frame, Pack};
use crate::format::tree::Blob;
use crate::remote::{LOOKUPS, Remote, first_of, unless_unreadable};
use crate::{Result, Store, Tree, TreeId, workers};

/// Sending fewer bytes than this is cheaper than asking whether the remote has them.
const WORTH_ASKING: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Known {
    /// The `frame` of every extent here is a position in this list.
    pub(super) frames: Vec<Frame>,
    positions: HashMap<Frame, usize>,
    pub(super) files: HashMap<Blob, Vec<Extent>>,
    pub(super) chunks: HashMap<Chunk, Extent>,
    /// The packs of each similar tree.
    pub(super) trees: Vec<(TreeId, Vec<Pack>)>,
}

impl Known {
    pub(super) fn learn(
        remote: &Remote,
        store: &Store,
        wanted: &[Blob],
        similar: &[TreeId],
        unfinished: Vec<Pack>,
    ) -> Result<Self> {
        let mut known = Self::default();
        let slots = store.trust.push_slots();
        let mut seen = HashSet::new();
        let mut wanted: HashSet<Blob> = wanted.iter().copied().collect();
        let bytes = |blobs: &HashSet<Blob>| blobs.iter().map(|blob| blob.size).sum::<u64>();
        for (position, &tree) in similar.iter().filter(|tree| seen.insert(**tree)).enumerate() {
            if bytes(&wanted) < WORTH_ASKING {
                break;
            }
            // An environment is like each of its packages. Only those that help are asked for.
            let shared = |listing: Arc<Tree>| {
                let blobs = listing.blobs().into_iter().filter(|(_, blob)| wanted.contains(blob));
                blobs.map(|(_, blob)| blob.size).sum::<u64>()
            };
            if position >= MAX_SIMILAR && store.listing(tree)?.map_or(0, shared) < WORTH_ASKING {
                continue;
            }
            if let Some(manifest) =
                unless_unreadable(first_of(&slots, |slot| remote.manifest(tree, slot)))?
            {
                let mut packs = manifest.packs();
                let unsound = remote.unsound_packs(store, &packs)?;
                packs.retain(|pack| !unsound.contains(pack));
                known.take_files(&manifest, &unsound, &mut wanted);
                known.trees.push((tree, packs));
            }
        }
        known.take_chunks(remote, store, unfinished, bytes(&wanted))?;
        Ok(known)
    }

    fn position(&mut self, frame: Frame) -> usize {
        *self.positions.entry(frame).or_insert_with(|| {
            self.frames.push(frame);
            self.frames.len() - 1
        })
    }

    fn take_files(&mut self, manifest: &Manifest, unsound: &[Pack], wanted: &mut HashSet<Blob>) {
        for ((_, blob), extents) in manifest.tree.blobs().into_iter().zip(&manifest.extents) {
            let sound = |extent: &Extent| !unsound.contains(&manifest.frames[extent.frame].pack);
            if extents.iter().all(sound) && wanted.remove(&blob) {
                let renumber = |extent: &Extent| Extent {
                    frame: self.position(manifest.frames[extent.frame]),
                    ..*extent
                };
                let extents = extents.iter().map(renumber).collect();
                self.files.insert(blob, extents);
            }
        }
    }

    /// Reads chunk indexes, as long as they are much smaller than the bytes that they could save.
    fn take_chunks(
        &mut self,
        remote: &Remote,
        store: &Store,
        mut packs: Vec<Pack>,
        unplaced: u64,
    ) -> Result<()> {
        let mut budget = if unplaced < WORTH_ASKING { 0 } else { unplaced / 2 };
        let mut seen = HashSet::new();
        packs.extend(self.trees.iter().flat_map(|(_, packs)| packs));
        packs.retain(|pack| {
            let affordable = seen.insert(*pack) && u64::from(pack.index_len) <= budget;
            budget -= if affordable { pack.index_len.into() } else { 0 };
            affordable
        });
        let indexes = workers::in_parallel(LOOKUPS, &packs, |(): &mut (), pack| {
            unless_unreadable(remote.pack_index(store, pack).map(Some))
        })?;
        for (pack, index) in packs.into_iter().zip(indexes) {
            for (frame, chunks) in index.iter().flat_map(|index| index.frames(pack)) {
                let frame = self.position(frame);
                for (offset, chunk) in chunker::with_offsets(chunks, 0) {
                    let extent = Extent { frame, offset: offset as u32, len: chunk.len };
                    self.chunks.entry(chunk).or_insert(extent);
                }
            }
        }
        Ok(())
    }
}
