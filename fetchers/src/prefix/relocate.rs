//! Replacing the path of a prefix in files: that in which a conda package was built, or that from which
//! an environment is moved.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use fs_err as fs;
use memchr::memmem;

use super::scripts;
use crate::archive::invalid;

const BLOCK: usize = 1 << 20;
/// The limit on a string in a binary that holds the prefix, and on the part of a line that is read at once.
const MAX_STRING: usize = 1 << 20;

pub(super) fn contains(path: &Path, bytes: &[u8]) -> io::Result<bool> {
    let (mut file, mut window) = (fs::File::open(path)?, Vec::new());
    while (&mut file).take(BLOCK as u64).read_to_end(&mut window)? > 0 {
        if memmem::find(&window, bytes).is_some() {
            return Ok(true);
        }
        window.drain(..window.len().saturating_sub(bytes.len()));
    }
    Ok(false)
}

fn is_in_name(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"._-".contains(byte)
}

/// Whether a path between these two texts is no part of another, as `/env` is in `/usr/bin/env`. It
/// may follow an option such as `-I`, or `file://`.
fn stands_alone(before: &[u8], after: &[u8]) -> bool {
    let start = before.iter().rposition(|it| !is_in_name(it) && !b"/})".contains(it));
    let is_start = match &before[start.map_or(0, |at| at + 1)..] {
        [] | b"//" => true,
        [b'-', option @ ..] => option.iter().all(u8::is_ascii_alphabetic),
        _ => false,
    };
    is_start && !after.first().is_some_and(is_in_name)
}

pub(super) struct Move<'a> {
    pub(super) old: &'a [u8],
    pub(super) new: &'a [u8],
    /// The old path is too long and odd to stand anywhere by chance.
    pub(super) is_placeholder: bool,
}

impl Move<'_> {
    fn applied(&self, text: &[u8]) -> Vec<u8> {
        let (mut result, mut rest) = (Vec::with_capacity(text.len()), 0);
        for at in memmem::find_iter(text, self.old) {
            let end = at + self.old.len();
            if self.is_placeholder || stands_alone(&text[..at], &text[end..]) {
                result.extend([&text[rest..at], self.new].concat());
                rest = end;
            }
        }
        [&result, &text[rest..]].concat()
    }

    pub(super) fn text(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.copy_lines(BufReader::new(fs::File::open(from)?), fs::File::create(to)?)
    }

    /// Like `text`, and a `#!` line still works if the new path is long or has a space.
    pub(super) fn script(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (mut input, mut output) =
            (BufReader::new(fs::File::open(from)?), fs::File::create(to)?);
        let first = input.fill_buf()?.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let command = first.strip_prefix(b"#!").map(<[u8]>::trim_ascii);
        let inside = command.and_then(|it| str::from_utf8(it.strip_prefix(self.old)?).ok());
        if let Some(inside) = inside.filter(|it| it.starts_with('/')) {
            let line = scripts::shebang_in(&String::from_utf8_lossy(self.new), inside);
            output.write_all(line.as_bytes())?;
            input.skip_until(b'\n')?;
        }
        self.copy_lines(input, output)
    }

    fn copy_lines(&self, mut input: impl BufRead, output: impl Write) -> io::Result<()> {
        let (mut output, mut pending) = (BufWriter::new(output), Vec::new());
        while input.by_ref().take(MAX_STRING as u64).read_until(b'\n', &mut pending)? > 0 {
            // The end of a very long line may be the start of the prefix, and so waits for the rest.
            let whole = memmem::rfind(&pending, self.old).map_or(0, |at| at + self.old.len());
            let done = match pending.ends_with(b"\n") {
                true => pending.len(),
                false => whole.max(pending.len().saturating_sub(self.old.len())),
            };
            output.write_all(&self.applied(&pending[..done]))?;
            pending.drain(..done);
        }
        output.write_all(&pending)?;
        output.flush()
    }

    /// No offset changes. A string that gets shorter is padded with NULs, and one that gets longer
    /// takes back such padding.
    pub(super) fn binary(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (mut input, mut output) = (std::fs::File::open(from)?, std::fs::File::create_new(to)?);
        io::copy(&mut input, &mut output)?;
        let (mut block, mut offset, mut next) = (vec![0; BLOCK + MAX_STRING], 0, 0);
        loop {
            let len = input.read_at(&mut block, offset)?;
            let window = &block[..len];
            while let Some(at) =
                memmem::find(&window[next..], self.old).map(|at| next + at).filter(|at| *at < BLOCK)
            {
                next = memchr::memchr(0, &window[at..]).map_or(len, |end| at + end);
                let start = window[..at].iter().rposition(|byte| *byte == 0).map_or(0, |it| it + 1);
                let mut string = self.applied(&window[start..next]);
                let end = start + string.len();
                let is_padding = |bytes: &[u8]| bytes.iter().all(|byte| *byte == 0);
                let may_grow =
                    !self.is_placeholder && window.get(next..=end).is_some_and(is_padding);
                if end > next && !may_grow {
                    return Err(invalid("it has no room for so long a path"));
                }
                string.resize(end.max(next) - start, 0);
                output.write_all_at(&string, offset + start as u64)?;
            }
            if len <= BLOCK {
                return Ok(());
            }
            (offset, next) = (offset + BLOCK as u64, next.saturating_sub(BLOCK));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Relocate = fn(&Move<'static>, &Path, &Path) -> io::Result<()>;

    fn moved(relocate: Relocate, change: &Move<'static>, content: &[u8]) -> io::Result<Vec<u8>> {
        let folder = tempfile::tempdir()?;
        let [from, to] = ["from", "to"].map(|name| folder.path().join(name));
        fs::write(&from, content)?;
        relocate(change, &from, &to).and_then(|()| fs::read(&to))
    }

    #[test]
    fn a_placeholder_is_replaced_wherever_it_lies() {
        let change = Move { old: b"/old", new: b"/e", is_placeholder: true };
        let cases: [(Relocate, &[u8]); 2] =
            [(Move::text, b"/e/a:/e/b\0end"), (Move::binary, b"/e/a:/e/b\0\0\0\0\0end")];
        for (relocate, expected) in cases {
            for start in [0, BLOCK - 2, BLOCK - 7, BLOCK] {
                let content = [&vec![b'x'; start][..], b"/old/a:/old/b\0end"].concat();
                assert_eq!(
                    &moved(relocate, &change, &content).unwrap()[start..],
                    expected,
                    "{start}"
                );
            }
        }
    }

    #[test]
    fn an_ordinary_path_is_replaced_only_where_it_stands_alone() {
        let change = Move { old: b"/env", new: b"/my env", is_placeholder: false };
        let script =
            |text: &str| String::from_utf8(moved(Move::script, &change, text.as_bytes()).unwrap());
        let same = "#!/usr/bin/env sh\n/env2 /x/env ${A}/env\n";
        assert_eq!(script(same).unwrap(), same);
        assert_eq!(
            script("-I/env/a '/env' file:///env\n").unwrap(),
            "-I/my env/a '/my env' file:///my env\n"
        );
        assert!(
            script("#!/env/bin/python\n")
                .unwrap()
                .starts_with("#!/bin/sh\n'''exec' '/my env/bin/python'")
        );
        assert_eq!(moved(Move::binary, &change, b"/env/a\0\0\0\0b").unwrap(), b"/my env/a\0b");
        assert!(moved(Move::binary, &change, b"/env/a\0\0\0b").is_err());
    }
}
