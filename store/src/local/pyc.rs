//! Python trusts a `.pyc` whose header has the time and size of its source (PEP 552). Storing or
//! copying a tree changes those times, and must neither spoil a valid `.pyc` nor revive a stale one.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use fs_err as fs;

const HEADER: usize = 16;
const TIME: std::ops::Range<usize> = 8..12;
const SIZE: std::ops::Range<usize> = 12..16;

/// Gives `name.py` for `name.cpython-311.pyc` and its variants.
pub(super) fn source_name(pyc: &Path) -> Option<OsString> {
    let stem = pyc.file_name()?.as_bytes().strip_suffix(b".pyc")?;
    let module = stem.split(|byte| *byte == b'.').next()?;
    Some(OsString::from_vec([module, b".py"].concat()))
}

pub(super) struct Source {
    pub(super) size: u64,
    pub(super) mtime_before: i64,
    pub(super) mtime_after: i64,
}

/// Rewrites a `.pyc`'s header so that it matches the source's new time only if it matched the old.
pub(super) fn correct(path: &Path, source: &Source) -> io::Result<()> {
    let mut file = fs::File::open(path)?;
    let mut header = Vec::new();
    (&mut file).take(HEADER as u64).read_to_end(&mut header)?;
    let by_time = header.len() == HEADER && header[2..8] == *b"\r\n\0\0\0\0";
    // Python keeps only the low 32 bits of both.
    let low_bits = |number: i64| (number as u32).to_le_bytes();
    if !by_time || header[SIZE] != low_bits(source.size as i64) {
        return Ok(());
    }
    let was_valid = header[TIME] == low_bits(source.mtime_before);
    if was_valid == (header[TIME] == low_bits(source.mtime_after)) {
        return Ok(());
    }
    header[TIME].copy_from_slice(&low_bits(if was_valid { source.mtime_after } else { 0 }));
    // The old file may be a hard link, so it is replaced and not edited.
    fs::remove_file(path)?;
    let mut corrected = fs::File::create(path)?;
    corrected.write_all(&header)?;
    io::copy(&mut file, &mut corrected)?;
    Ok(())
}
