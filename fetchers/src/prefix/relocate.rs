//! A conda package's files name the prefix that they were built in. That is replaced by the real one.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use fs_err as fs;
use memchr::memmem;

use crate::archive::invalid;

const BLOCK: usize = 1 << 20;
/// The limit on a string in a binary that holds the prefix, and on the part of a line that is read at once.
const MAX_STRING: usize = 1 << 20;

fn replaced(text: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let (mut result, mut rest) = (Vec::with_capacity(text.len()), 0);
    for at in memmem::find_iter(text, old) {
        result.extend([&text[rest..at], new].concat());
        rest = at + old.len();
    }
    [&result, &text[rest..]].concat()
}

pub(super) fn text(from: &Path, to: &Path, old: &[u8], new: &[u8]) -> io::Result<()> {
    let mut input = BufReader::new(fs::File::open(from)?);
    let (mut output, mut pending) = (BufWriter::new(fs::File::create(to)?), Vec::new());
    while input.by_ref().take(MAX_STRING as u64).read_until(b'\n', &mut pending)? > 0 {
        // The end of a very long line may be the start of the prefix, and so waits for the rest.
        let whole = memmem::rfind(&pending, old).map_or(0, |at| at + old.len());
        let done = match pending.ends_with(b"\n") {
            true => pending.len(),
            false => whole.max(pending.len().saturating_sub(old.len())),
        };
        output.write_all(&replaced(&pending[..done], old, new))?;
        pending.drain(..done);
    }
    output.write_all(&pending)?;
    output.flush()
}

/// Each string keeps its length, by more NULs at its end.
pub(super) fn binary(from: &Path, to: &Path, old: &[u8], new: &[u8]) -> io::Result<()> {
    if new.len() > old.len() {
        return Err(invalid(&format!("it fits a place of at most {} bytes", old.len())));
    }
    let mut options = std::fs::File::options();
    let mut file = options.read(true).write(true).create_new(true).open(to)?;
    io::copy(&mut std::fs::File::open(from)?, &mut file)?;
    let (mut block, mut offset) = (vec![0; BLOCK + MAX_STRING], 0);
    loop {
        let len = file.read_at(&mut block, offset)?;
        let (window, mut next) = (&block[..len], 0);
        while let Some(at) =
            memmem::find(&window[next..], old).map(|at| next + at).filter(|at| *at < BLOCK)
        {
            next = memchr::memchr(0, &window[at..]).map_or(len, |end| at + end);
            let mut string = replaced(&window[at..next], old, new);
            string.resize(next - at, 0);
            file.write_all_at(&string, offset + at as u64)?;
        }
        if len <= BLOCK {
            return Ok(());
        }
        offset += BLOCK as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_replaced_wherever_it_lies() {
        type Relocate = fn(&Path, &Path, &[u8], &[u8]) -> io::Result<()>;
        let folder = tempfile::tempdir().unwrap();
        let cases: [(Relocate, &[u8]); 2] =
            [(text, b"/e/a:/e/b\0end"), (binary, b"/e/a:/e/b\0\0\0\0\0end")];
        for (relocate, expected) in cases {
            for start in [0, BLOCK - 2, BLOCK - 7, BLOCK] {
                let [from, to] = ["from", "to"].map(|name| folder.path().join(name));
                let _ = fs::remove_file(&to);
                fs::write(&from, [&vec![b'x'; start][..], b"/old/a:/old/b\0end"].concat()).unwrap();
                relocate(&from, &to, b"/old", b"/e").unwrap();
                assert_eq!(&fs::read(&to).unwrap()[start..], expected, "{start}");
            }
        }
    }
}
