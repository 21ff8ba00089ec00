//! Counting and checking all that a remote holds.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;

use super::inventory::{Inventory, ManifestEntry};
use crate::format::chunker::{self, Chunk};
use crate::format::codec::Malformed;
use crate::format::pack::{FrameReader, Pack, PackIndex};
use crate::remote::{MISSING, Remote, layout};
use crate::trust::Slot;
use crate::{Cancel, Error, Result, Stats, Store, Verdict, workers};

/// Each holds a whole pack in memory.
const PACK_READERS: usize = 4;

impl Remote {
    pub fn stats(&self) -> Result<Stats> {
        let inventory =
            Inventory { objects: self.backend.list(layout::VERSION)?, ..Inventory::default() };
        // A signed object stands in two slots.
        let distinct = |folder| {
            inventory
                .under(folder)
                .filter_map(|object| object.name.split('.').next())
                .collect::<HashSet<_>>()
                .len() as u64
        };
        Ok(Stats {
            results: distinct(layout::RESULTS),
            trees: distinct(layout::MANIFESTS),
            pins: distinct(layout::ROOTS),
            bytes: inventory.objects.iter().map(|object| object.size).sum(),
            steps: Vec::new(),
        })
    }

    /// Reads every record, and every chunk of the packs that results lead to. With `repair`, it
    /// deletes what is damaged and the results that rest on it, which the next push sends again.
    pub fn verify(&self, store: &Store, repair: bool) -> Result<Verdict> {
        let inventory = self.inventory(Inventory::default(), &Cancel::default())?;
        let mut problems: HashMap<String, String> = inventory
            .damaged
            .iter()
            .map(|(object, why)| (object.name.clone(), why.clone()))
            .collect();
        let manifests = inventory.manifests_by_tree();
        let trees: HashSet<_> = inventory.results.iter().map(|result| result.tree).collect();
        let frames = trees
            .iter()
            .filter_map(|tree| manifests.get(tree))
            .flatten()
            .flat_map(|manifest| &manifest.frames);
        let packs: Vec<Pack> =
            frames.map(|frame| frame.pack).collect::<HashSet<_>>().into_iter().collect();
        let findings = workers::in_parallel(PACK_READERS, &packs, |reader, pack| {
            match self.read_pack(store, pack, reader) {
                Err(Error::Damaged { object, why, .. }) => Ok(Some((object, why.to_string()))),
                checked => checked.map(|_| None),
            }
        })?;
        problems.extend(findings.into_iter().flatten());

        let damaged: Vec<_> = problems.keys().cloned().collect();
        let mut lost = Vec::new();
        for result in &inventory.results {
            let is_whole = |manifest: &&ManifestEntry| {
                manifest
                    .frames
                    .iter()
                    .all(|frame| !problems.contains_key(&layout::pack(frame.pack.id)))
            };
            let listed = manifests.get(&result.tree).map_or(&[][..], Vec::as_slice);
            let slots = layout::slot_of(&result.object.name).unwrap_or(Slot::Any).and_any();
            // A listing is no snapshot: a push may have written the manifest just after it was passed.
            if listed.iter().any(is_whole) || self.holds_in(store, result.tree, &slots)? {
                continue;
            }
            if listed.is_empty() {
                problems
                    .entry(layout::manifest(result.tree, slots[0]))
                    .or_insert(MISSING.to_string());
            }
            lost.push(result.object.name.clone());
        }
        if repair {
            self.backend.delete(&lost)?;
            // A manifest that names a deleted pack stays useful to the push that repairs it.
            self.backend.delete(&damaged)?;
        }
        let mut problems: Vec<_> =
            problems.into_iter().map(|(object, why)| format!("{object} {why}")).collect();
        problems.sort();
        let keys: HashSet<_> = inventory.results.iter().map(|result| result.key).collect();
        Ok(Verdict { results: keys.len() as u64, trees: trees.len() as u64, problems })
    }

    /// A pack's index and frames, with every chunk checked.
    pub(super) fn read_pack(
        &self,
        store: &Store,
        pack: &Pack,
        reader: &mut FrameReader,
    ) -> Result<(PackIndex, Bytes)> {
        let index = self.pack_index(store, pack)?;
        let bytes = self.backend.get_range(
            &layout::pack(pack.id),
            0..pack.frames_len.into(),
            pack.size(),
        )?;
        for (frame, chunks) in index.frames(*pack) {
            let stored = &bytes[frame.offset as usize..][..frame.stored_len as usize];
            let raw = reader
                .read(stored, frame.raw_len.into())
                .map_err(|why| self.blame(store, pack, why))?;
            let is_right = |(offset, chunk): (u64, Chunk)| {
                Chunk::of(&raw[offset as usize..][..chunk.len as usize]) == chunk
            };
            if !chunker::with_offsets(chunks, 0).all(is_right) {
                return Err(self.blame(store, pack, Malformed("holds an altered chunk")));
            }
        }
        Ok((index, bytes))
    }
}
