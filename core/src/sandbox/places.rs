//! Locks a step's places: the paths at which its inputs and output appear. Without namespaces these
//! are real paths of the host, so only one step on the machine can use each at a time. mlb removes
//! from them only what a step has put there.

use std::collections::BTreeMap;
use std::fs::TryLockError;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::{FileId, remove_all};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::layout;
use super::protocol::{AWAITING_PLACE, PLACES_LOCKED, tell};

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
const TICKS_BEFORE_NOTICE: u64 = 50;

struct Claim {
    /// The place's lock file. It holds the `identity` of what mlb has put there, so that a later step
    /// can recognise what a crash left behind.
    lock: fs::File,
    folder: Option<std::fs::File>,
    /// Whether the place already existed as an empty folder, which must then stay.
    was_there: bool,
}

/// The locks on one step's places. Dropping this clears those under mlb's own folders.
pub(super) struct Claims {
    places: BTreeMap<PathBuf, Claim>,
    _ancestors: Vec<fs::File>,
}

impl Claims {
    /// Waits until it can lock all targets at once, so two steps never deadlock. Returns `None` if
    /// mlb stops the step meanwhile. Each target must come before those inside it.
    pub(super) fn acquire<'a>(targets: impl Iterator<Item = &'a Path>) -> io::Result<Option<Self>> {
        let mut outermost: Vec<&Path> = Vec::new();
        for target in targets {
            if !outermost.iter().any(|outer| target.starts_with(outer)) {
                outermost.push(target);
            }
        }
        outermost.sort();
        let around: Vec<_> = outermost.iter().flat_map(|place| place.ancestors().skip(1)).collect();
        for ticks in 0_u64.. {
            if let Some(around) = lock_all(&around, std::fs::File::try_lock_shared)?
                && let Some(locks) = lock_all(&outermost, std::fs::File::try_lock)?
            {
                tell(PLACES_LOCKED)?;
                let mut claims = Self { places: BTreeMap::new(), _ancestors: around };
                for (place, lock) in outermost.into_iter().zip(locks) {
                    claims.places.insert(place.to_owned(), Claim::new(place, lock)?);
                }
                return Ok(Some(claims));
            }
            if ticks == 0 || ticks == TICKS_BEFORE_NOTICE {
                tell(AWAITING_PLACE)?;
            }
            if poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], Some(&TICK)) == Ok(1) {
                break;
            }
        }
        Ok(None)
    }

    /// Records that a step's file or folder is at a target.
    pub(super) fn record(&mut self, target: &Path) -> io::Result<()> {
        let Some(claim) = self.places.get_mut(target) else { return Ok(()) };
        claim.folder = claim.folder.take().or_else(|| lock_against_copy_out(target));
        claim.mark(&identity(target)?)
    }

    pub(super) fn was_there(&self, place: &Path) -> bool {
        self.places.get(place).is_some_and(|claim| claim.was_there)
    }

    /// The places where a user may keep files too. The caller must clear these itself.
    pub(super) fn shared_with_user(&self) -> Vec<PathBuf> {
        self.places.keys().filter(|place| !belongs_to_mlb(place)).cloned().collect()
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        for (place, claim) in &self.places {
            if !belongs_to_mlb(place) || clear(place, claim.was_there).is_ok() {
                let _ = claim.mark("");
            }
        }
    }
}

impl Claim {
    /// Checks that a locked place is empty. What a crashed step left is removed, but only from mlb's
    /// own folders.
    fn new(place: &Path, mut lock: fs::File) -> io::Result<Self> {
        let mut mark = String::new();
        lock.read_to_string(&mut mark)?;
        let is_left_over = identity(place).is_ok_and(|found| found == mark);
        if is_left_over && belongs_to_mlb(place) {
            remove_all(place)?;
        }
        let (was_there, folder) = (place.symlink_metadata().is_ok(), lock_against_copy_out(place));
        let is_empty = !place.is_symlink()
            && place.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if was_there && !is_empty {
            let holds = match (place.join(".mlb-output").exists(), is_left_over) {
                (true, _) => "a copy that -o wrote; empty it first",
                (_, true) => "what a killed step left; look through it, and empty it",
                _ => "other files; move them away, or change the `place`",
            };
            let place = place.display();
            return Err(io::Error::other(format!(
                "without namespaces it needs {place} for itself, and that holds {holds}"
            )));
        }
        let parent = place.parent().unwrap_or(place);
        let needed = if was_there { place } else { parent };
        make_shared(parent)
            .and_then(|()| Ok(rustix::fs::access(needed, rustix::fs::Access::WRITE_OK)?))
            .map_err(|error| unwritable(needed, error))?;
        Ok(Self { lock, folder, was_there })
    }

    fn mark(&self, identity: &str) -> io::Result<()> {
        let mut lock = &self.lock;
        lock.set_len(0)?;
        lock.rewind()?;
        lock.write_all(identity.as_bytes())
    }
}

/// Whether a place lies in a folder where users keep no files.
fn belongs_to_mlb(place: &Path) -> bool {
    place.starts_with(layout::PLACES) || place.starts_with(layout::SECRETS)
}

/// Locks a folder, so that `mlb realise -o` waits before it copies a result into it.
fn lock_against_copy_out(place: &Path) -> Option<std::fs::File> {
    let folder = (place.is_dir() && !place.is_symlink())
        .then(|| std::fs::File::open(place).ok())
        .flatten()?;
    folder.lock().ok().map(|()| folder)
}

/// Creates a folder. mlb's own folders in `/mlb` are opened to all, since any user may need them next.
fn make_shared(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    if folder.parent() == Some(Path::new(layout::PLACES))
        && folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    {
        let _ = fs::set_permissions(folder, PermissionsExt::from_mode(0o777));
    }
    Ok(())
}

fn unwritable(folder: &Path, error: io::Error) -> io::Error {
    let folder = folder.display();
    mlb_store::reworded(error, |error| {
        format!(
            "without namespaces it needs to write to {folder} ({}). Make that folder for this user, as with \
             `sudo install -d -o $USER {folder}`, or mount a volume there; or else {}",
            error.kind(),
            layout::HOW_TO_ALLOW_NAMESPACES
        )
    })
}

fn lock_all(
    places: &[&Path],
    try_lock: fn(&std::fs::File) -> Result<(), TryLockError>,
) -> io::Result<Option<Vec<fs::File>>> {
    let mut locks = Vec::new();
    for place in places {
        let path = Path::new(layout::LOCKS)
            .join(FileId::of(place.as_os_str().as_encoded_bytes()).to_string());
        let open = |()| fs::File::options().read(true).write(true).create(true).open(&path);
        let lock = make_shared(layout::LOCKS.as_ref()).and_then(open);
        let lock = lock.map_err(|error| unwritable(Path::new(layout::PLACES), error))?;
        let _ = lock.set_permissions(PermissionsExt::from_mode(0o666));
        match try_lock(lock.file()) {
            Ok(()) => locks.push(lock),
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
    Ok(Some(locks))
}

/// Identifies a file by its inode and creation time, as an inode's number alone is soon reused.
fn identity(path: &Path) -> io::Result<String> {
    let found = fs::symlink_metadata(path)?;
    Ok(format!("{} {:?}", found.ino(), found.created().ok()))
}

fn clear(place: &Path, keeps_folder: bool) -> io::Result<()> {
    if !keeps_folder || place.is_symlink() {
        return remove_all(place);
    }
    fs::read_dir(place)?.try_for_each(|entry| remove_all(&entry?.path()))
}
