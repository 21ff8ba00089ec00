//! Counting and checking all that a remote holds. Only this costs more as the remote grows.

use std::collections::HashSet;

use super::backend::MAX_RECORD;
use super::{MISSING, Remote, layout};
use crate::format::chunker::{self, Chunk};
use crate::format::codec::{Malformed, Record};
use crate::format::pack::{FrameReader, Pack};
use crate::format::root::Root;
use crate::{Error, Result, Sealed, Stats, Store, Verdict, workers};

/// Each holds a whole pack in memory.
const MAX_READERS: usize = 8;

impl Remote {
    pub fn stats(&self) -> Result<Stats> {
        let mut stats = Stats::default();
        for (object, size) in self.backend.list(layout::VERSION)? {
            stats.results += u64::from(object.starts_with(layout::RESULTS));
            stats.trees += u64::from(object.starts_with(layout::MANIFESTS));
            stats.bytes += size;
        }
        Ok(stats)
    }

    /// Reads every root and result, and every chunk of the packs that results lead to.
    pub fn verify(&self, store: &Store) -> Result<Verdict> {
        let mut verdict = Verdict::default();
        for (object, _) in self.backend.list(layout::ROOTS)? {
            note(&mut verdict, self.read(&object, MAX_RECORD, Sealed::<Root>::decode))?;
        }
        let (mut trees, mut packs) = (HashSet::new(), HashSet::new());
        for (object, _) in self.backend.list(layout::RESULTS)? {
            let Some(key) = layout::id_of(&object) else { continue };
            verdict.results += 1;
            let result = self.read(&object, MAX_RECORD, |bytes| Sealed::decode_for(key, bytes));
            let tree =
                note(&mut verdict, result)?.flatten().map(|result| result.record.output.own.tree);
            let Some(tree) = tree.filter(|tree| trees.insert(*tree)) else { continue };
            let missing = || self.backend.damaged(&layout::manifest(tree), MISSING);
            let manifest = self.manifest(tree).and_then(|found| found.ok_or_else(missing));
            packs
                .extend(note(&mut verdict, manifest)?.iter().flat_map(|manifest| manifest.packs()));
        }
        verdict.trees = trees.len() as u64;
        let packs: Vec<Pack> = packs.into_iter().collect();
        let readers = workers::cores().min(MAX_READERS);
        for checked in workers::in_parallel(readers, &packs, |reader, pack| {
            Ok::<_, Error>(self.verify_pack(store, pack, reader))
        })? {
            note(&mut verdict, checked)?;
        }
        Ok(verdict)
    }

    fn verify_pack(&self, store: &Store, pack: &Pack, reader: &mut FrameReader) -> Result<()> {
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
        Ok(())
    }
}

/// Damage is a finding; any other error ends the check.
fn note<T>(verdict: &mut Verdict, outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Damaged { object, why, .. }) => {
            verdict.problems.push(format!("{object} {why}"));
            Ok(None)
        }
        other => other.map(Some),
    }
}
