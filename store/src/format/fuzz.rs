//! Checks that no input makes a decoder panic or take much memory, and that encodings are unique.

use std::sync::Arc;

use mlb_testkit::Fuzzer;

use super::codec::{Field, Record, read_whole};
use super::entries::{Entry, EntryIndex, Piece};
use super::gc::{Condemned, Unfinished};
use super::id::PackId;
use super::manifest::Manifest;
use super::pack::{FrameReader, Pack, PackIndex};
use super::root::Root;
use super::tests::{body, index, manifest, result, root_filesystem, signed};
use crate::*;

const ROUNDS: (usize, usize) = (3000, 500_000);

/// Fuzzes values without their envelope, whose checksum would reject every mutation early.
fn fuzz<T: Field>(seeds: &[T], rounds: (usize, usize), use_it: impl Fn(T)) {
    Fuzzer { seeds: seeds.iter().map(body).collect(), words: &[], rounds }.run(|bytes| {
        let Ok(value) = read_whole::<T>(bytes) else { return false };
        assert_eq!(body(&value), bytes);
        use_it(value);
        true
    });
}

#[test]
fn trees() {
    fuzz(&[root_filesystem()], ROUNDS, |tree: Arc<Tree>| {
        assert_eq!(Draft::of(&tree).finish(), tree);
        assert!(tree.next_time() > tree.meta().mtime.min(EPOCH));
        for (name, _) in tree.children() {
            assert_eq!(name.file_name(), Some(name.as_os_str()));
            assert!(tree.follow(name).is_none_or(|(real, _)| real.is_relative()));
        }
    });
}

#[test]
fn results() {
    fuzz(&[result()], ROUNDS, |result: BuildResult| {
        let (key, sealed) = (result.derivation.key(), Sealed::unsigned(result));
        assert_eq!(Sealed::decode_for(key, &sealed.encode()), Ok(sealed));
    });
}

#[test]
fn envelopes() {
    let seeds = [signed(result()), Sealed::unsigned(result())];
    fuzz(&seeds, (500, 20_000), |sealed| assert_eq!(sealed.record, result()));
}

#[test]
fn manifests() {
    let inline = Some(b"hello"[..].into());
    let small = Manifest { inline, frames: Vec::new(), extents: Vec::new(), ..manifest() };
    fuzz(&[manifest(), small], ROUNDS, |manifest: Manifest| {
        if let Ok(opened) = manifest.compress().unwrap().open(manifest.tree.id()) {
            assert!(opened.frames.iter().all(|frame| frame.range().end < frame.pack.size()));
        }
    });
}

#[test]
fn pack_indexes() {
    let (pack, _) = index().close(PackId([9; 32]));
    fuzz(&[index()], ROUNDS, |index: PackIndex| {
        let bytes = index.encode();
        let pack = Pack { index_digest: FileId::of(&bytes), ..pack };
        if let Ok(index) = pack.decode_index(&bytes) {
            assert!(
                index.frames(pack).all(|(frame, _)| frame.range().end <= pack.frames_len.into())
            );
        }
    });
}

#[test]
fn frames() {
    let raw = [crate::testing::noise(1, 100), b"abc".repeat(300)].concat();
    let (seeds, mut reader) =
        (vec![zstd::bulk::compress(&raw, 2).unwrap()], FrameReader::default());
    Fuzzer { seeds, words: &[], rounds: ROUNDS }
        .run(|stored| reader.read(stored, 1000).inspect(|raw| assert_eq!(raw.len(), 1000)).is_ok());
}

#[test]
fn small_records() {
    let (result, batch) = (result(), PackId([9; 32]));
    let (key, id) = (result.derivation.key(), FileId::of(b""));
    let mut history = History::default();
    history.record(&result.label, key, Some(result.output.own.tree));
    fuzz(&[history], ROUNDS, |mut history: History| {
        history.record(&result.label, key, None);
        assert_eq!(history.last_key(&result.label), Some(key));
    });
    let pieces = vec![Piece { batch, offset: 0, len: 9 }];
    let entry = Entry { name: id, content: Blob { id, size: 0 }, written: 1, pieces };
    fuzz(&[EntryIndex { scope: id, entries: vec![entry] }], ROUNDS, drop);
    fuzz(&[Root { name: "v1".into(), keys: vec![key] }], ROUNDS, drop);
    fuzz(&[Condemned { since: [("a".into(), 1), ("b".into(), -1)].into() }], ROUNDS, drop);
    fuzz(&[Unfinished { packs: manifest().packs() }], ROUNDS, drop);
}
