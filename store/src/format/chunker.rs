//! Content-defined chunks. Other cut points would still be read correctly, but would share nothing
//! with what remotes already hold.

use std::ops::Range;

use fastcdc::v2020::FastCDC;
use fs_err::File;

use super::codec::fields;
use crate::{Result, content};

/// FastCDC 2020 with these sizes, started afresh at each segment so that cores can share a file.
pub(crate) const CHUNKER: &str = "fastcdc2020 8k 16k 64k segment 32m";
const MIN: usize = 8 << 10;
const AVERAGE: usize = 16 << 10;
const MAX: usize = 64 << 10;

/// Half a digest is enough: it only finds bytes, and whole files are checked by their own digests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Chunk {
    pub(crate) len: u32,
    id: [u8; 16],
}
fields!(Chunk { len, id });

impl Chunk {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let mut id = [0; 16];
        id.copy_from_slice(&blake3::hash(bytes).as_bytes()[..16]);
        Self { len: bytes.len() as u32, id }
    }
}

/// Cuts a range of a file into chunks, and shows its bytes to `observe` on the way.
pub(crate) fn cut(
    file: &File,
    range: Range<u64>,
    buffer: &mut Vec<u8>,
    mut observe: impl FnMut(&[u8]),
) -> Result<Vec<Chunk>> {
    buffer.resize(content::BLOCK as usize + MAX, 0);
    let mut chunks = Vec::new();
    let (mut offset, mut held) = (range.start, 0);
    while offset < range.end {
        let wanted = content::BLOCK.min(range.end - offset) as usize;
        let block = &mut buffer[held..held + wanted];
        content::read_exact_at(file, block, offset)?;
        observe(block);
        offset += wanted as u64;
        held += wanted;

        // A cut may depend on up to MAX bytes, so fewer wait for the next block.
        let needed = if offset < range.end { MAX } else { 1 };
        let cutter = FastCDC::new(&buffer[..held], MIN, AVERAGE, MAX);
        let mut start = 0;
        while held - start >= needed {
            let (_, end) = cutter.cut(start, held - start);
            chunks.push(Chunk::of(&buffer[start..end]));
            start = end;
        }
        buffer.copy_within(start..held, 0);
        held -= start;
    }
    Ok(chunks)
}

/// Pairs each chunk with its offset, given the first one's.
pub(crate) fn with_offsets(chunks: &[Chunk], start: u64) -> impl Iterator<Item = (u64, Chunk)> {
    chunks.iter().scan(start, |next, chunk| {
        let offset = *next;
        *next += u64::from(chunk.len);
        Some((offset, *chunk))
    })
}
