//! Content-defined chunks, the unit in which files share bytes. With other parameters, new pushes
//! would share nothing with what remotes already hold.

use super::codec::fields;

/// FastCDC 2020 with these sizes, started afresh at each segment so that cores can share a file.
pub(crate) const CHUNKER: &str = "fastcdc2020 8k 16k 64k segment 32m";
pub(crate) const MIN: usize = 8 << 10;
pub(crate) const AVERAGE: usize = 16 << 10;
pub(crate) const MAX: usize = 64 << 10;

/// A chunk's length and half its digest. That is enough, since whole files are checked later.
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

/// Pairs each chunk with its offset, starting at `start`.
pub(crate) fn with_offsets(chunks: &[Chunk], start: u64) -> impl Iterator<Item = (u64, Chunk)> {
    chunks.iter().scan(start, |next, chunk| {
        let offset = *next;
        *next += u64::from(chunk.len);
        Some((offset, *chunk))
    })
}
