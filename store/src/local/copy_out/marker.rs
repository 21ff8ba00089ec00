//! The file in an `-o` folder that says which of its entries mlb wrote.
//!
//! It is text: a sentence for whoever opens it, two lines that name the folder, and then a line of
//! JSON for each entry. Release 1 wrote no entries.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use percent_encoding::{CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

use crate::{FileId, crash_point, fsutil};

pub(in crate::local) const MARKER: &str = ".mlb-output";
/// A file is written under a name that starts like this, and is then renamed.
pub(super) const TEMPORARY: &str = ".mlb-output.";
const SENTENCE: &str = "mlb wrote the entries below, and replaces those that nobody has changed.";
/// This word stands before each line that names the folder. Release 1 wrote none, and does not take such a
/// line for its own, so it refuses the folder and does not empty it.
const LISTED: &str = "listed ";

/// What an entry is, apart from its mode and time.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Content {
    Folder,
    File(FileId),
    /// A symlink is known by the digest of its target.
    Symlink(FileId),
    Fifo,
}

/// A file's inode, size, mtime and ctime. A file that still has the stamp that mlb noted need not be read.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp(u64, u64, i64, i64);

impl Stamp {
    pub(super) fn of(found: &Metadata) -> Self {
        let modified = fsutil::nanos(found.mtime(), found.mtime_nsec());
        Self(found.ino(), found.len(), modified, fsutil::nanos(found.ctime(), found.ctime_nsec()))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Written {
    pub(super) content: Content,
    pub(super) stamp: Option<Stamp>,
    /// A file's execute bit as it was found after the copy, since some filesystems force it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) is_executable: Option<bool>,
}

/// While a copy is under way, a path is listed with its old content and its new one.
pub(super) type Listing = HashMap<PathBuf, Vec<Written>>;

pub(super) enum Marker {
    /// The folder has no marker, or one that was copied from another folder.
    Absent,
    /// Release 1 wrote the marker, so it names no entries.
    WithoutListing,
    Listed(Listing),
}

/// The lines that name a folder by inode and by path. A copy of an output is the user's own, such as
/// a backup or vendored code, so the marker that was copied along must not give it to mlb.
fn identities(folder: &Path) -> io::Result<[String; 2]> {
    let path = FileId::of(fs::canonicalize(folder)?.as_os_str().as_bytes());
    Ok([format!("inode {}", fs::metadata(folder)?.ino()), format!("path {path}")])
}

/// Opens the folder's own marker, and gives whether it has a listing and the listing's lines.
fn open(folder: &Path) -> Option<(bool, impl Iterator<Item = String>)> {
    let file = fs::File::open(folder.join(MARKER)).ok()?;
    let (mut lines, own) = (BufReader::new(file).lines().map_while(Result::ok), identities(folder));
    let (header, own): (Vec<_>, _) = (lines.by_ref().take(3).collect(), own.ok()?);
    let names_it = |line: &&String| own.iter().any(|own| own == line.trim_start_matches(LISTED));
    header.iter().find(names_it).map(|line| (line.starts_with(LISTED), lines))
}

pub(in crate::local) fn is_marked(folder: &Path) -> bool {
    open(folder).is_some()
}

impl Marker {
    /// An entry whose line is damaged counts as the user's.
    pub(super) fn read(folder: &Path) -> Self {
        let lines = match open(folder) {
            None => return Self::Absent,
            Some((false, _)) => return Self::WithoutListing,
            Some((true, lines)) => lines,
        };
        let mut listing = Listing::new();
        for (path, written) in
            lines.filter_map(|line| serde_json::from_str::<(String, Written)>(&line).ok())
        {
            let path: Vec<u8> = percent_decode_str(&path).collect();
            listing.entry(OsStr::from_bytes(&path).into()).or_default().push(written);
        }
        Self::Listed(listing)
    }

    pub(super) fn write<'a>(
        folder: &Path,
        entries: impl Iterator<Item = (&'a Path, Written)>,
    ) -> io::Result<()> {
        const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%');
        let temporary = folder.join(format!("{TEMPORARY}marker"));
        fsutil::remove_all(&temporary)?;
        let mut file = io::BufWriter::new(fs::File::create_new(&temporary)?);
        crash_point("copy marker opened");
        let [inode, path] = identities(folder)?;
        writeln!(file, "{SENTENCE}\n{LISTED}{inode}\n{LISTED}{path}")?;
        for (path, written) in entries {
            let path = percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string();
            serde_json::to_writer(&mut file, &(path, written))?;
            writeln!(file)?;
        }
        file.into_inner()?.sync_all()?;
        fs::rename(temporary, folder.join(MARKER))?;
        fsutil::sync_path(folder)
    }
}
