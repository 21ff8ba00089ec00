//! What a step uses by starting a program, beyond the program's own file.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::file::{Elf32_Ehdr, FileHeader, parse_ident};
use elf::segment::SegmentTable;

use super::{Look, Watcher, hard_links, native};
use crate::sandbox::seccomp::PausedCall;

/// How many interpreters the kernel starts for one program.
const MAX_INTERPRETERS: usize = 6;
/// A program's first line and segment headers lie within this many bytes.
const HEAD: u64 = 4096;
const MAX_RESPONSE_FILE: u64 = 16 << 20;

impl Watcher {
    /// `path` is absolute if the caller's folder is known. `arguments` is the address of `argv`.
    pub(super) fn observe_start(
        &self,
        held: &PausedCall,
        path: &Path,
        arguments: u64,
    ) -> io::Result<()> {
        if self.follows_paths && path.is_absolute() {
            self.follow_interpreters(held, path)?;
        }
        // A search of `PATH` tries many paths that do not exist.
        if path.is_absolute() && !self.resolver.as_seen_by(held, path).exists() {
            return Ok(());
        }
        let (arguments, folder) = (texts_at(held, arguments)?, held.process().join("cwd"));
        let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
        let mut text = arguments.join(OsStr::new(" ")).into_encoded_bytes();
        // Compilers take further arguments from a file that is named after an `@`.
        for file in arguments.iter().filter_map(|argument| argument.as_bytes().strip_prefix(b"@")) {
            let file = Some(folder.join(OsStr::from_bytes(file))).filter(|file| file.is_file());
            if let Some(Ok(file)) = file.map(File::open) {
                file.take(MAX_RESPONSE_FILE).read_to_end(&mut text)?;
            }
        }
        let asked = native::asked_in(&text).into_iter().chain(native::asked_by(name));
        asked.for_each(|sighting| self.journal().note(sighting));
        if self.resolver.is_confined {
            hard_links::prepare_for(name, &arguments, &folder);
        }
        Ok(())
    }

    /// The kernel opens a program's interpreter by itself, without a call that could be paused.
    fn follow_interpreters(&self, held: &PausedCall, program: &Path) -> io::Result<()> {
        let mut next = Some(program.to_owned());
        for _ in 0..MAX_INTERPRETERS {
            let Some(program) = next else { break };
            self.resolver.look_at(held, &program, Look::Content, true);
            let seen = self.resolver.as_seen_by(held, &program);
            let interpreter = if seen.is_file() { interpreter_of(&seen) } else { None };
            next = interpreter
                .map(|it| self.absolute(held, libc::AT_FDCWD, it))
                .transpose()?
                .flatten();
        }
        Ok(())
    }
}

/// The texts in a list of pointers that ends with a null.
fn texts_at(held: &PausedCall, list: u64) -> io::Result<Vec<OsString>> {
    let mut texts = Vec::new();
    while let Some(address @ 1..) = held.word(list.wrapping_add(8 * texts.len() as u64))? {
        texts.push(held.text(address)?);
    }
    Ok(texts)
}

/// The program after a script's `#!`, or a binary's dynamic loader.
fn interpreter_of(program: &Path) -> Option<PathBuf> {
    let (file, mut head) = (File::open(program).ok()?, Vec::with_capacity(HEAD as usize));
    (&file).take(HEAD).read_to_end(&mut head).ok()?;
    let path = |bytes: &[u8], ends: fn(&u8) -> bool| {
        Some(OsStr::from_bytes(bytes.split(ends).next().filter(|it| !it.is_empty())?).into())
    };
    if let Some(line) = head.strip_prefix(b"#!") {
        let start = line.iter().position(|byte| !b" \t".contains(byte))?;
        return path(&line[start..], |byte| b" \t\n\0".contains(byte));
    }
    let (ident, rest) = head.get(..size_of::<Elf32_Ehdr>()).and(head.split_at_checked(16))?;
    let header = FileHeader::<AnyEndian>::parse_tail(parse_ident(ident).ok()?, rest).ok()?;
    // patchelf moves the segment headers to the end of the file.
    let mut table = vec![0; usize::from(header.e_phnum) * usize::from(header.e_phentsize.min(64))];
    file.read_exact_at(&mut table, header.e_phoff).ok()?;
    let segments = SegmentTable::new(header.endianness, header.class, &table);
    let segment = segments.iter().find(|segment| segment.p_type == elf::abi::PT_INTERP)?;
    let mut name = vec![0; segment.p_filesz.min(HEAD) as usize];
    file.read_exact_at(&mut name, segment.p_offset).ok()?;
    path(&name, |byte| *byte == 0)
}
