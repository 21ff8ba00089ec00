//! Resolves a step's paths as the kernel does, and notes each of the host's entries on the way.
//!
//! A path may be the host's or the step's own, and symlinks lead from either to the other. The host's
//! entries that exist are remembered, as mlb checks afterwards that they have not changed. The step's
//! own may change at any time, and are looked up again for every call.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use rustix::fs::{Access, CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use super::{Journal, Look, Sighting, Stamp, native};
use crate::sandbox::layout::{self, MAX_SYMLINKS};
use crate::sandbox::seccomp::PausedCall;
use crate::sandbox::{Confinement, Request, Source};

/// Whose files lie under a path.
#[derive(Clone, PartialEq)]
enum Area {
    /// The host's, which has them under this path.
    Host(PathBuf),
    /// mlb's or the step's.
    Own,
    /// The same, and read-only.
    Fixed,
}

#[derive(Clone)]
enum Kind {
    Folder,
    Symlink(PathBuf),
    Other,
}

/// What it takes to answer the same call again.
enum Repeat {
    Nothing,
    /// Checking that the host still lacks this entry.
    Absence(PathBuf),
}

pub(super) struct Resolver {
    pub(super) journal: Journal,
    pub(super) is_confined: bool,
    /// The mount points, and without a sandbox also what the step has made among the host's files.
    areas: RwLock<HashMap<OsString, Area>>,
    /// The host's entries that were found, by the step's path.
    found: RwLock<HashMap<OsString, (Kind, Stamp)>>,
    /// The calls that went only through entries which the step cannot change.
    answered: RwLock<HashMap<(Look, bool), HashMap<OsString, Repeat>>>,
    listed: RwLock<HashSet<PathBuf>>,
    /// Some process of the step has mounts of its own.
    has_other_views: AtomicBool,
}

/// The path with the symlinks among its folders resolved, as far as they exist.
fn in_real_folder(path: &Path) -> PathBuf {
    let real = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    real().unwrap_or_else(|| path.into())
}

impl Resolver {
    pub(super) fn new(request: &Request, journal: Journal) -> Self {
        let is_confined = request.confinement == Confinement::Namespaces;
        let root = match (is_confined, &request.image) {
            (false, _) => Area::Host(layout::ROOT.into()),
            (true, None) => Area::Fixed,
            (true, Some(_)) => Area::Own,
        };
        let mut areas = HashMap::from([(layout::ROOT.into(), root)]);
        let kernels = layout::KERNEL_FOLDERS.into_iter();
        let own = kernels.chain((!is_confined).then_some(layout::PLACES));
        areas.extend(own.map(|folder| (folder.into(), Area::Own)));
        let shared_memory =
            (layout::SHARED_MEMORY.into(), Area::Host(layout::SHARED_MEMORY.into()));
        areas.extend((!is_confined).then_some(shared_memory));
        let follows_paths = request.watch.as_ref().is_some_and(|watch| watch.follows_paths);
        for mount in request.mounts_in_order().into_iter().filter(|_| follows_paths) {
            let area = match &mount.source {
                Source::Host(real) if !is_confined && !layout::is_of_kernel(real) => continue,
                Source::Host(real) => Area::Host(real.clone()),
                // Without a sandbox, the mount is a symlink to this folder.
                Source::Shared(real) if !is_confined => {
                    areas.insert(real.into(), Area::Own);
                    Area::Own
                }
                Source::Symlink(_) | Source::File(..) if is_confined && request.image.is_none() => {
                    Area::Fixed
                }
                _ => Area::Own,
            };
            areas.insert(in_real_folder(&mount.target).into(), area);
        }
        // One of these may be a copy of the host's symlink, or be missing as on the host.
        for folder in layout::SYSTEM_FOLDERS.iter().filter(|_| request.image.is_none()) {
            areas.insert(folder.into(), Area::Host(folder.into()));
        }
        let (found, answered, listed, has_other_views) = Default::default();
        Self { journal, is_confined, areas: areas.into(), found, answered, listed, has_other_views }
    }

    /// The area of a path without symlinks or dots. That of the host holds the host's own path for it.
    fn area_of(&self, path: &Path) -> Area {
        let (areas, mut top) = (self.areas.read(), path.as_os_str().as_bytes());
        loop {
            match areas.get(OsStr::from_bytes(top)) {
                Some(Area::Host(real)) => {
                    let inside =
                        Path::new(OsStr::from_bytes(&path.as_os_str().as_bytes()[top.len()..]));
                    return Area::Host(
                        real.iter().chain(inside.iter().filter(|it| *it != "/")).collect(),
                    );
                }
                Some(area) => return area.clone(),
                None => match memchr::memrchr(b'/', top) {
                    Some(slash) => top = &top[..slash.max(1)],
                    None => return Area::Own,
                },
            }
        }
    }

    /// A path that leads the watcher where `path` leads the caller.
    pub(super) fn as_seen_by<'p>(&self, held: &PausedCall, path: &'p Path) -> Cow<'p, Path> {
        match path.strip_prefix("/proc/self") {
            Ok(inside) => held.process().join(inside).into(),
            _ if self.has_other_views.load(Ordering::Relaxed) => {
                layout::under(held.process().join("root"), path).into()
            }
            _ => path.into(),
        }
    }

    pub(super) fn note_mount(&self) {
        self.has_other_views.store(true, Ordering::Relaxed);
    }

    /// Whether none of the host's files lies at a path, or below it.
    pub(super) fn is_all_own(&self, held: &PausedCall, path: &Path) -> bool {
        let real = self.walk(held, path, Look::Entry, true).0;
        let holds_host = |(top, area): (&OsString, &Area)| {
            matches!(area, Area::Host(real) if !real.starts_with("/dev"))
                && Path::new(top).starts_with(&real)
        };
        !matches!(self.area_of(&real), Area::Host(_)) && !self.areas.read().iter().any(holds_host)
    }

    /// Notes what a look at an absolute path uses. `follows` applies to a final symlink.
    pub(super) fn look_at(&self, held: &PausedCall, path: &Path, look: Look, follows: bool) {
        let text = path.as_os_str();
        match self.answered.read().get(&(look, follows)).and_then(|calls| calls.get(text)) {
            Some(Repeat::Nothing) => return,
            Some(Repeat::Absence(entry)) if entry.symlink_metadata().is_err() => return,
            _ => {}
        }
        if self.stays_among_own(path, follows) {
            return;
        }
        // A final slash makes the kernel follow a symlink.
        let ends_in_folder = text.as_bytes().ends_with(b"/") || text.as_bytes().ends_with(b"/.");
        let (real, repeat) = self.walk(held, path, look, follows || ends_in_folder);
        // A sandbox's own `/dev` has only the GPUs that the step declares.
        let is_hidden =
            self.is_confined && real.starts_with("/dev") && self.area_of(&real) == Area::Own;
        if let Some(asked) = native::asked_at(real.as_os_str().as_bytes()).filter(|_| !is_hidden) {
            self.journal.note(asked);
        }
        if let Some(repeat) = repeat {
            self.answered.write().entry((look, follows)).or_default().insert(text.into(), repeat);
        }
    }

    /// Most of the step's own paths have no symlink, which the kernel can tell in one call.
    fn stays_among_own(&self, path: &Path, follows: bool) -> bool {
        let mut plain = PathBuf::with_capacity(path.as_os_str().len());
        for part in path.components() {
            match part {
                Component::ParentDir if self.area_of(&plain) != Area::Own => return false,
                Component::ParentDir => _ = plain.pop(),
                _ => plain.push(part),
            }
        }
        let last = if follows { OFlags::empty() } else { OFlags::NOFOLLOW };
        let flags = OFlags::PATH | OFlags::CLOEXEC | last;
        self.area_of(&plain) == Area::Own
            && !self.has_other_views.load(Ordering::Relaxed)
            && native::asked_at(plain.as_os_str().as_bytes()).is_none()
            && matches!(
                openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS),
                Ok(_) | Err(Errno::NOENT | Errno::NOTDIR)
            )
    }

    /// Goes through a path name by name, and gives where it ends.
    fn walk(
        &self,
        held: &PausedCall,
        path: &Path,
        look: Look,
        follows: bool,
    ) -> (PathBuf, Option<Repeat>) {
        let backwards = |path: &Path| {
            let names = path.iter().rev().filter(|name| *name != "/" && *name != ".");
            Vec::from_iter(names.map(OsStr::to_owned))
        };
        let (mut at, mut rest) = (PathBuf::from(layout::ROOT), backwards(path));
        let (mut symlinks, mut is_stable) = (0, true);
        while let Some(name) = rest.pop() {
            if name == ".." {
                self.note(held, &at, Look::Entry);
                at.pop();
                continue;
            }
            if at == Path::new("/proc") && (name == "self" || name == "thread-self") {
                at = held.process();
                continue;
            }
            at.push(name);
            let area = self.area_of(&at);
            is_stable &= area != Area::Own;
            match self.entry(held, &at, &area).map(|(kind, _)| kind) {
                Some(Kind::Symlink(target))
                    if (follows || !rest.is_empty()) && symlinks < MAX_SYMLINKS =>
                {
                    self.note(held, &at, Look::Entry);
                    symlinks += 1;
                    at.pop();
                    if target.is_absolute() {
                        at = layout::ROOT.into();
                    }
                    rest.extend(backwards(&target));
                }
                Some(Kind::Folder) => {}
                Some(_) if rest.is_empty() => {}
                Some(_) => {
                    self.note(held, &at, Look::Entry);
                    return (at, is_stable.then_some(Repeat::Nothing));
                }
                // The whole path is noted, as a new folder on the way does not make it exist.
                None => {
                    let missing = at.clone();
                    at.extend(rest.iter().rev().take_while(|name| *name != ".."));
                    if let Area::Host(real) = self.area_of(&at) {
                        self.journal.note(Sighting::Looked(Look::Entry, real, Stamp::of(None)));
                    }
                    return (at, is_stable.then_some(Repeat::Absence(missing)));
                }
            }
        }
        self.note(held, &at, look);
        (at, is_stable.then_some(Repeat::Nothing))
    }

    fn entry(&self, held: &PausedCall, path: &Path, area: &Area) -> Option<(Kind, Stamp)> {
        let is_own = *area == Area::Own;
        if let Some(known) = self.found.read().get(path.as_os_str()).filter(|_| !is_own) {
            return Some(known.clone());
        }
        let seen = if is_own { self.as_seen_by(held, path) } else { path.into() };
        let found = seen.symlink_metadata().ok()?;
        let kind = match found.file_type() {
            kind if kind.is_dir() => Kind::Folder,
            kind if kind.is_symlink() => Kind::Symlink(seen.read_link().ok()?),
            _ => Kind::Other,
        };
        let entry = (kind, Stamp::of(Some(&found)));
        if !is_own {
            self.found.write().insert(path.into(), entry.clone());
        }
        Some(entry)
    }

    fn note(&self, held: &PausedCall, path: &Path, look: Look) {
        let area = self.area_of(path);
        if let Area::Host(real) = &area {
            let stamp = self.entry(held, path, &area).map_or(Stamp::of(None), |(_, stamp)| stamp);
            self.journal.note(Sighting::Looked(look, real.clone(), stamp));
        }
    }

    pub(super) fn list(&self, folder: &Path) {
        let Area::Host(real) = self.area_of(folder) else { return };
        if !self.listed.read().contains(folder) {
            let is_own =
                |name: &OsStr| self.area_of(&folder.join(name)) != Area::Host(real.join(name));
            let stamp = Stamp::of_listing(folder, is_own);
            self.journal.note(Sighting::Looked(Look::Listing, real.clone(), stamp));
            self.listed.write().insert(folder.into());
        }
    }

    /// Without a sandbox, the step is about to make, empty or remove an entry. If it may, whatever
    /// it later finds there is its own work.
    pub(super) fn note_replacement(&self, path: &Path) {
        // A folder with entries can be neither removed nor replaced.
        if !path.is_symlink() && path.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            return self.list(path);
        }
        let may_write = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
        let is_hosts = matches!(self.area_of(path), Area::Host(_));
        if is_hosts && (may_write(path) || path.parent().is_some_and(may_write)) {
            self.journal.note(Sighting::Replaced(path.into()));
            self.areas.write().insert(path.into(), Area::Own);
            if self.found.write().remove(path.as_os_str()).is_some() {
                self.answered.write().clear();
            }
        }
    }

    pub(super) fn note_edit(&self, path: &Path) {
        let is_hosts = matches!(self.area_of(path), Area::Host(_));
        if is_hosts && rustix::fs::access(path, Access::WRITE_OK).is_ok() {
            self.journal.note(Sighting::Edited(path.into()));
        }
    }
}
