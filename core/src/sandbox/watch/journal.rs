//! The file in which the watcher tells mlb what it has seen. mlb reads it while the step runs, too.
//!
//! Each record is a letter, a stamp, a tab, a path or a text, and a NUL.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::FileId;
use parking_lot::Mutex;

use crate::sandbox::{Request, command};

const FOLDER: &str = "folder";

/// How a step has looked at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::FromRepr)]
#[repr(u8)]
pub(crate) enum Look {
    /// It asked whether the path exists, or went through it.
    Entry = b'e',
    /// It asked for the size and times, which stand for the content.
    Status = b's',
    Content = b'c',
    Listing = b'l',
    /// The dynamic loader opened its cache, of which it reads only some entries.
    Loader = b'd',
}

/// Identifies the state in which the watcher found a path, so that mlb can tell if it has changed since.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stamp(String);

impl Stamp {
    /// `found` is what `lstat` gave. A folder's times are left out, as they move with every new entry.
    pub(crate) fn of(found: Option<&Metadata>) -> Self {
        Self(match found {
            None => String::new(),
            Some(found) if found.is_dir() => FOLDER.into(),
            Some(it) => format!("{} {} {}.{}", it.ino(), it.len(), it.ctime(), it.ctime_nsec()),
        })
    }

    /// The names in a folder, but for those that are `left_out`.
    pub(crate) fn of_listing(folder: &Path, left_out: impl Fn(&OsStr) -> bool) -> Self {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let names = entries.map(|entry| entry.file_name()).filter(|name| !left_out(name));
        let mut names: Vec<_> = names.filter(|name| name != Self::BYTECODE).collect();
        names.sort_unstable();
        Self(FileId::of(names.join(OsStr::new("/")).as_bytes()).to_string())
    }

    /// The folder that Python adds beside any source that it imports.
    pub(crate) const BYTECODE: &str = "__pycache__";

    pub(crate) fn is_of_folder(&self) -> bool {
        self.0 == FOLDER
    }

    pub(crate) fn is_of_nothing(&self) -> bool {
        self.0.is_empty()
    }
}

/// Paths are the host's own, and no folder in them is a symlink.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sighting {
    /// The filter is in place. Without this record, nothing was watched.
    Watching,
    /// Why the step may have used more than the journal says.
    Missed(String),
    Looked(Look, PathBuf, Stamp),
    /// Without a sandbox: the step has made, emptied or removed this, so what is there is its own.
    Replaced(PathBuf),
    /// Without a sandbox: the step has changed a file that was there before.
    Edited(PathBuf),
    Processor,
    Gpu,
}

impl Sighting {
    fn encode(&self) -> Vec<u8> {
        let (letter, stamp, text) = match self {
            Self::Watching => (b'W', "", OsStr::new("")),
            Self::Missed(why) => (b'M', "", why.as_ref()),
            Self::Looked(look, path, stamp) => (*look as u8, &*stamp.0, path.as_ref()),
            Self::Replaced(path) => (b'R', "", path.as_ref()),
            Self::Edited(path) => (b'E', "", path.as_ref()),
            Self::Processor => (b'P', "", OsStr::new("")),
            Self::Gpu => (b'G', "", OsStr::new("")),
        };
        [&[letter], stamp.as_bytes(), b"\t", text.as_bytes(), b"\0"].concat()
    }

    fn decode(record: &[u8]) -> Option<Self> {
        let (letter, rest) = record.split_first()?;
        let (stamp, text) = rest.split_at(memchr::memchr(b'\t', rest)?);
        let text = OsStr::from_bytes(&text[1..]);
        Some(match letter {
            b'W' => Self::Watching,
            b'M' => Self::Missed(text.to_string_lossy().into()),
            b'R' => Self::Replaced(text.into()),
            b'E' => Self::Edited(text.into()),
            b'P' => Self::Processor,
            b'G' => Self::Gpu,
            _ => {
                let stamp = Stamp(str::from_utf8(stamp).ok()?.into());
                Self::Looked(Look::from_repr(*letter)?, text.into(), stamp)
            }
        })
    }

    /// The records of a journal. The last may be half written, and is then left out.
    pub(crate) fn all_in(journal: &[u8]) -> impl Iterator<Item = Self> {
        let records = journal.split_inclusive(|byte| *byte == 0);
        records.filter_map(|record| record.strip_suffix(b"\0")).map(|record| {
            Self::decode(record).unwrap_or_else(|| Self::Missed("its journal is damaged".into()))
        })
    }
}

/// The watcher's end of the journal, with what it has written there.
pub(in crate::sandbox) struct Journal(Mutex<(fs::File, HashSet<Sighting>)>);

impl Journal {
    /// It must be opened while the host's files are still in reach.
    pub(in crate::sandbox) fn of(request: &Request) -> io::Result<Option<Self>> {
        let Some(watch) = &request.watch else { return Ok(None) };
        let file = fs::File::options().append(true).open(&watch.journal)?;
        Ok(Some(Self(Mutex::new((file, HashSet::new())))))
    }

    /// If the record cannot be written, the step is ended: its result would lack a dependency.
    pub(super) fn note(&self, sighting: Sighting) {
        let (file, noted) = &mut *self.0.lock();
        if !noted.contains(&sighting) {
            if let Err(error) = file.write_all(&sighting.encode()) {
                command::exit_with(Err(error));
            }
            noted.insert(sighting);
        }
    }
}
