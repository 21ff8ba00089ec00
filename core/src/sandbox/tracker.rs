//! Without namespaces, a place outside `/mlb` is a folder in which the user may save files too. This
//! keeps track of which entries there mlb has placed or the step has written, so that only those are
//! taken into a result or removed.
//!
//! The step's system calls say what it is about to do. inotify says what was done, but not by whom, so
//! an event that no call of the step's accounts for is someone else's.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::io::Errno;

use super::seccomp::Change;
use super::{copy, sys};

const MORE_INOTIFY: &str = "raise the sysctls under fs.inotify, or use a `place` under /mlb";

/// A device and an inode.
type FileId = (u64, u64);
/// A folder and a name in it. Unlike a path, it stays true when a folder above is renamed.
type EntryId = (FileId, OsString);
/// A file's identity, size and time.
type Stamp = (FileId, u64, i64, i64);

fn id_of(found: &Metadata) -> FileId {
    (found.dev(), found.ino())
}

fn stamp_of(found: &Metadata) -> Stamp {
    (id_of(found), found.len(), found.mtime(), found.mtime_nsec())
}

fn entry_id(path: &Path) -> Option<EntryId> {
    Some((id_of(&path.parent()?.metadata().ok()?), path.file_name()?.to_owned()))
}

fn look_up(path: &Path) -> Option<(EntryId, Metadata)> {
    entry_id(path).zip(path.symlink_metadata().ok())
}

fn mount_around(path: &Path) -> Option<u64> {
    let found = rustix::fs::statx(CWD, path.parent()?, AtFlags::empty(), StatxFlags::MNT_ID);
    found.ok().map(|found| found.stx_mnt_id)
}

fn names_in(folder: &Path) -> Vec<OsString> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name()).collect()
}

/// A name that mlb or the step has used.
#[derive(Default)]
struct Entry {
    /// For messages.
    path: PathBuf,
    /// Of a file that mlb has placed, until the step touches it.
    placed: Option<Stamp>,
    /// How many events of each kind the step's calls still account for.
    closes: u32,
    arrivals: u32,
    removals: u32,
    is_changed_by_others: bool,
}

impl Entry {
    fn is_intact(&self, found: &Metadata) -> bool {
        !self.is_changed_by_others && self.placed.is_none_or(|stamp| stamp == stamp_of(found))
    }
}

/// What others have done in the places.
#[derive(Default)]
pub(super) struct Findings {
    /// They are no part of the step's trees.
    pub(super) added: Vec<PathBuf>,
    /// Both the step and someone else had a use for these, so its trees are not what it alone would make.
    pub(super) contested: Vec<PathBuf>,
    /// Why some of the step's calls could not be read. What looks like another's may then be its own.
    pub(super) unread: Option<String>,
}

/// What becomes of the entries that are taken out of the places.
pub(super) struct Clearing<'a> {
    /// Where a path goes, if it is still needed.
    pub(super) destination: &'a dyn Fn(&Path) -> Option<PathBuf>,
    pub(super) keeps_folder: &'a dyn Fn(&Path) -> bool,
}

pub(super) struct WriteTracker {
    /// The folders around them are canonical.
    places: Vec<PathBuf>,
    entries: HashMap<EntryId, Entry>,
    inotify: OwnedFd,
    watched: HashMap<i32, FileId>,
    pub(super) findings: Findings,
    /// Why some events were missed. What looks like the step's own may then be another's.
    missed: Option<Errno>,
}

impl WriteTracker {
    pub(super) fn new(places: Vec<PathBuf>) -> io::Result<Self> {
        let inotify =
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(|errno| {
                io::Error::other(format!("cannot watch its places ({errno}); {MORE_INOTIFY}"))
            })?;
        let (entries, watched, findings, missed) = Default::default();
        Ok(Self { places, entries, inotify, watched, findings, missed })
    }

    fn covers(&self, path: &Path) -> bool {
        self.places.iter().any(|place| path.starts_with(place))
    }

    /// mlb has made `path` and the folders on the way to it, as a copy of `original` if there is one.
    /// Copying takes time, so what the original lacks is not taken for mlb's.
    pub(super) fn note_placed(&mut self, path: &Path, original: Option<&Path>) {
        let covered: Vec<_> = path.ancestors().skip(1).filter(|path| self.covers(path)).collect();
        covered.into_iter().for_each(|folder| self.note_copy(folder, None));
        if self.covers(path) {
            self.note_copy(path, original);
        }
    }

    fn note_copy(&mut self, path: &Path, original: Option<&Path>) {
        let Some((id, found)) = look_up(path) else { return };
        // A write under one name of a file would look like another's under the rest.
        let placed = (!found.is_dir() && found.nlink() == 1).then(|| stamp_of(&found));
        self.entries.insert(id, Entry { path: path.into(), placed, ..Entry::default() });
        if let Some(original) = original.filter(|_| found.is_dir()) {
            for name in names_in(original) {
                self.note_copy(&path.join(&name), Some(&original.join(name)));
            }
        }
    }

    /// Notes what the step is about to do. Gives the path of someone else's that this would harm, if any.
    pub(super) fn admit(&mut self, change: &Change) -> Result<(), PathBuf> {
        match change {
            Change::Open { path, flags } => {
                let found = path.symlink_metadata();
                let exclusive = libc::O_CREAT | libc::O_EXCL;
                let opens_a_file = match found {
                    Ok(found) => !found.is_dir() && flags & exclusive != exclusive,
                    Err(_) => flags & libc::O_CREAT != 0,
                };
                if opens_a_file {
                    self.check(path)?;
                    let writes = flags & libc::O_ACCMODE != libc::O_RDONLY;
                    self.touch(path, |entry| {
                        entry.closes = entry.closes.saturating_add(writes.into())
                    });
                }
            }
            // As `mkdir -p` does: the step would have made this folder itself.
            Change::Create(path) if path.is_dir() && !path.is_symlink() => self.touch(path, |_| ()),
            Change::Create(path) => self.check(path).map(|()| self.touch(path, |_| ()))?,
            Change::Modify(path) | Change::Remove(path) if path.symlink_metadata().is_err() => {}
            Change::Modify(path) => self.check(path).map(|()| self.touch(path, |_| ()))?,
            Change::Remove(path) => {
                self.check(path).map(|()| self.touch(path, |entry| entry.removals += 1))?
            }
            // It will fail, and so must account for no event.
            Change::Rename { from, to } if mount_around(from) != mount_around(to) => {}
            Change::Rename { from, to } => {
                let Ok(found) = from.symlink_metadata() else { return Ok(()) };
                self.check(to)?;
                let mut closes = 0;
                self.visit_moved(from, self.covers(to))?;
                self.touch(from, |entry| {
                    (entry.removals, closes) = (entry.removals + 1, entry.closes)
                });
                // A file that is still open is closed under its new name.
                if self.covers(to) && !self.covers(from) {
                    closes = pending_closes(from, &found);
                }
                self.touch(to, |entry| {
                    entry.arrivals += 1;
                    entry.closes = entry.closes.saturating_add(closes);
                });
            }
        }
        Ok(())
    }

    fn check(&self, path: &Path) -> Result<(), PathBuf> {
        if !self.covers(path) || self.findings.unread.is_some() {
            return Ok(());
        }
        let Ok(found) = path.symlink_metadata() else { return Ok(()) };
        let entry = entry_id(path).and_then(|id| self.entries.get(&id));
        if entry.is_some_and(|entry| entry.is_intact(&found)) { Ok(()) } else { Err(path.into()) }
    }

    /// All that is in a folder moves with it. What comes from outside becomes the step's.
    fn visit_moved(&mut self, path: &Path, ends_inside: bool) -> Result<(), PathBuf> {
        self.check(path)?;
        let is_inside = self.covers(path);
        if !(is_inside || ends_inside) || !path.symlink_metadata().is_ok_and(|found| found.is_dir())
        {
            return Ok(());
        }
        for name in names_in(path) {
            let path = path.join(name);
            self.visit_moved(&path, ends_inside)?;
            let Some((id, found)) = look_up(&path) else {
                continue;
            };
            let closes = if is_inside { 0 } else { pending_closes(&path, &found) };
            let entry = self.claim(id, &path);
            entry.closes = entry.closes.max(closes);
        }
        Ok(())
    }

    /// An entry in a folder that has left the places is still kept up, as that folder is still watched.
    fn touch(&mut self, path: &Path, note: impl FnOnce(&mut Entry)) {
        let Some(id) = entry_id(path) else { return };
        if self.covers(path) || self.entries.contains_key(&id) {
            note(self.claim(id, path));
        }
    }

    /// From now on the step may change the entry, so events and not its stamp show what others do to it.
    fn claim(&mut self, id: EntryId, path: &Path) -> &mut Entry {
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::MOVE | WatchFlags::DELETE;
        match inotify::add_watch(&self.inotify, path.parent().unwrap_or(path), events) {
            Ok(watch) => _ = self.watched.insert(watch, id.0),
            Err(errno @ (Errno::NOSPC | Errno::NOMEM)) => self.missed = Some(errno),
            // The folder is gone, or closed to this user.
            Err(_) => {}
        }
        let entry = self.entries.entry(id).or_default();
        (entry.path, entry.placed) = (path.into(), None);
        entry
    }

    /// It is readable when there are events.
    pub(super) fn events(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }

    /// It must come before each `admit`, so that no call accounts for an event that came before it.
    pub(super) fn read_events(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            let kind = event.events();
            if kind.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.missed = Some(Errno::OVERFLOW);
            }
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
            let id = self.watched.get(&event.wd()).copied().zip(name);
            let Some(entry) = id.and_then(|id| self.entries.get_mut(&id)) else { continue };
            let accounted = match kind {
                _ if kind.contains(ReadFlags::CLOSE_WRITE) => &mut entry.closes,
                _ if kind.contains(ReadFlags::MOVED_TO) => &mut entry.arrivals,
                _ => &mut entry.removals,
            };
            entry.is_changed_by_others |= *accounted == 0;
            *accounted = accounted.saturating_sub(1);
        }
    }

    /// Takes all that is mlb's or the step's out of the places, one entry at a time, so that a file
    /// which is saved meanwhile stays too.
    pub(super) fn clear(mut self, plan: &Clearing) -> io::Result<Findings> {
        self.read_events();
        if let Some(errno) = self.missed {
            return Err(io::Error::other(format!(
                "mlb lost track of who wrote to its places ({errno}), and has left all that is in them; {MORE_INOTIFY}"
            )));
        }
        let places = self.places.clone();
        let taken: Vec<_> = places.iter().map(|place| self.take(place, plan)).collect();
        let is_missed = |entry: &Entry| entry.is_changed_by_others || entry.placed.is_some();
        let removed = self.entries.into_values().filter(is_missed).map(|entry| entry.path);
        self.findings.contested.extend(removed);
        taken.into_iter().collect::<io::Result<()>>().map(|()| self.findings)
    }

    /// After an error it goes on, so that a full disk does not leave the place in use.
    fn take(&mut self, path: &Path, plan: &Clearing) -> io::Result<()> {
        let Some((id, found)) = look_up(path) else { return Ok(()) };
        let entry = self.entries.remove(&id);
        let is_own = entry.as_ref().is_some_and(|entry| entry.is_intact(&found));
        let reported = self.findings.added.len();
        match entry {
            None => self.findings.added.push(path.into()),
            Some(_) if !is_own => self.findings.contested.push(path.into()),
            Some(_) => {}
        }
        let to = (plan.destination)(path);
        let make_parent = |to: &Path| fs::create_dir_all(to.parent().unwrap_or(to));
        if !found.is_dir() {
            return match to {
                _ if !is_own => Ok(()),
                Some(to) if make_parent(&to).and_then(|()| fs::rename(path, &to)).is_ok() => Ok(()),
                // It lies on another filesystem.
                Some(to) => copy::copy_all(path, &to, true).and(fs::remove_file(path)),
                None => fs::remove_file(path),
            };
        }
        if is_own && found.mode() & 0o700 != 0o700 {
            // The step has closed it, or it is another user's and open to all.
            let _ = fs::set_permissions(path, PermissionsExt::from_mode(found.mode() | 0o700));
        }
        let mut outcome = Ok(());
        for name in names_in(path) {
            outcome = outcome.and(self.take(&path.join(name), plan));
        }
        if !is_own {
            // The folder's name stands for all that is in it.
            self.findings.added.truncate(reported + 1);
        } else if !(plan.keeps_folder)(path) {
            // This fails if it holds something of another's.
            let _ = fs::remove_dir(path);
        }
        if let Some(to) = to.filter(|_| is_own) {
            fs::create_dir_all(&to)?;
            fs::File::open(&to)?.file().set_modified(found.modified()?)?;
            fs::set_permissions(&to, found.permissions())?;
        }
        outcome
    }
}

/// How often a file from outside the places may yet be closed after writing. Only the kernel knows.
fn pending_closes(path: &Path, found: &Metadata) -> u32 {
    if found.is_file() && sys::may_be_open_for_writing(path) { u32::MAX } else { 0 }
}
