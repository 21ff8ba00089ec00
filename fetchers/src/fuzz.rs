//! Checks that no lock, archive or layer makes its reader panic, take much memory, or write outside the
//! store.

use std::io::{Cursor, Write};
use std::path::Path;

use fs_err as fs;
use mlb_store::{Cancel, Import, Store, Tree, Trust};
use mlb_testkit::Fuzzer;
use tar::EntryType;

use crate::{Layering, Lock, archive};

#[test]
fn locks() {
    let first = include_str!("../../fixtures/format-1/mlb.lock");
    let refs = format!(
        "local.index-1 = {{ 'a.b' = 'c' }}\n[[source.repository]]\nhead = 'refs/tags/v'\nabbrev = 9\n\
         refs = [{{ name = 'refs/tags/v', commit = '{}', tagged = 1, tagged_as = 'w', inner = ['x'] }}]\n",
        "a".repeat(40)
    );
    let later =
        first.replace("\n[[source]]\nname = \"wheels\"", &format!("{refs}[[source]]\nname = 'w'"));
    assert!(Lock::parse(&later).is_ok_and(|lock| lock.render().unwrap().contains("tagged_as")));
    let seeds = vec![first.into(), later.into()];
    let words = &[
        "\"",
        "'",
        "\\",
        "\\u0000",
        "[[source]]\n",
        "spec.",
        "{",
        "}",
        "[",
        "version = 2\n",
        "=",
        "\n",
    ];
    Fuzzer { seeds, words, rounds: (1500, 200_000) }.run(|bytes| {
        let Ok(lock) = Lock::parse(&String::from_utf8_lossy(bytes)) else { return false };
        assert_eq!(Lock::parse(&lock.render().unwrap()), Ok(lock));
        true
    });
}

fn tar(outside: &Path) -> Vec<u8> {
    let (mut builder, long) = (tar::Builder::new(Vec::new()), "long/".repeat(30));
    builder.append_pax_extensions([("SCHILY.xattr.user.a", &b"b"[..]), ("uid", b"7")]).unwrap();
    for (kind, path, link) in [
        (EntryType::Directory, "d/", Path::new("")),
        (EntryType::Regular, "d/f", Path::new("")),
        (EntryType::Symlink, "e", outside),
        (EntryType::Link, "h", Path::new("d/f")),
        (EntryType::Fifo, &long, Path::new("")),
        (EntryType::Regular, "d/.wh..wh..opq", Path::new("")),
        (EntryType::Regular, ".wh.x", Path::new("")),
    ] {
        let mut header = tar::Header::new_gnu();
        let content = if path == "d/f" { &b"text"[..] } else { b"" };
        header.set_entry_type(kind);
        header.set_mode(0o555);
        header.set_size(content.len() as u64);
        header.set_link_name_literal(link.as_os_str().as_encoded_bytes()).unwrap();
        builder.append_data(&mut header, path, content).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Repairs the tar headers' checksums, or nearly every mutation would be rejected for those alone.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for block in bytes.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    bytes
}

fn zip(outside: &Path) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default();
    writer.add_directory("d", options).unwrap();
    writer.add_symlink("e", outside.to_str().unwrap(), options).unwrap();
    writer.start_file("d/f", options.large_file(true)).unwrap();
    writer.write_all(&b"text".repeat(20)).unwrap();
    writer.finish().unwrap().into_inner()
}

fn fuzz_archives(
    seeds: impl Fn(&Path) -> Vec<Vec<u8>>,
    read: impl Fn(&Path, &mut Import) -> mlb_store::Result<()>,
) {
    let (folder, cancel) = (tempfile::tempdir().unwrap(), Cancel::default());
    let [store, outside, file] =
        ["store", "outside", "archive"].map(|name| folder.path().join(name));
    let store = Store::open(&store, Trust::default()).unwrap();
    fs::create_dir(&outside).unwrap();
    let words =
        &["e/", "e/x", "../outside/x", ".wh.", "1", "2", "3", "5", "S", "x", "K", "PK\x06\x06"];
    Fuzzer { seeds: seeds(&outside), words, rounds: (400, 40_000) }.run(|bytes| {
        fs::write(&file, with_checksums(bytes)).unwrap();
        let mut import = Import::new(&store, &cancel).unwrap();
        let is_read = read(&file, &mut import).is_ok();
        if is_read {
            let tree = import.finish(&[]).unwrap().tree;
            assert_eq!(Tree::from_bytes(&tree.to_bytes()), Some(tree));
        }
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
        is_read
    });
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
    assert_eq!(store.verify(false).unwrap().problems, [""; 0]);
}

#[test]
fn archives() {
    fuzz_archives(
        |outside| vec![tar(outside), zip(outside)],
        |file, import| archive::unpack(file, 0, import),
    );
}

#[test]
fn layers() {
    let far_ahead = mlb_store::far_ahead();
    let layering = Layering { at: Path::new(""), has_whiteouts: true, owner: None, far_ahead };
    // The layer is applied twice, so that its symlinks and whiteouts meet existing entries.
    fuzz_archives(
        |outside| vec![tar(outside)],
        |file, import| (0..2).try_for_each(|_| layering.apply_file(file, import)),
    );
}
