//! Copying a folder of the user's into the store as a tree.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::scratch::Scratch;
use super::stat_cache::{Fingerprint, Seen, StatCache};
use super::{Store, checkout, copy_out};
use crate::format::tree::{Blob, EPOCH, File, LONG_AGO, Meta, Name, Node, Symlink};
use crate::format::{REMOTE_MARKER, STORE_MARKER};
use crate::tree::draft::{check_depth, name_of};
use crate::{Cancel, Checkout, Error, FileId, Result, Tree, TreeId, content, fsutil};

/// How often to start over when files change under the scan.
const ATTEMPTS: u32 = 3;
/// A file of this size or more is copied while it is hashed, so that writing starts early.
const WORTH_STAGING: u64 = 1 << 20;

/// The copies that were made while hashing, by their content.
type Staged = HashMap<Blob, PathBuf>;

/// How a file or symlink gets into a snapshot.
#[derive(Clone, Copy, PartialEq)]
pub enum Entry {
    Taken,
    /// The symlink is replaced by the file that it points to.
    Followed,
    /// The file gets the time `LONG_AGO`, so that it looks older than all others.
    Outdated,
}

/// Says which entries of one folder belong to a snapshot. Paths are relative to the snapshot's
/// root. The first selection is for the root's parent, so `inside` is called for the root too.
pub trait Selection: Sized + Sync {
    /// Whether a folder is worth listing.
    fn may_enter(&self, folder: &Path) -> bool;
    /// The selection for the entries of a folder, or `None` to leave the folder out.
    fn inside(&self, folder: &Path, names: &[&OsStr]) -> io::Result<Option<Self>>;
    /// How to take a file or symlink, or `None` to leave it out.
    fn entry(&self, path: &Path, is_symlink: bool) -> Option<Entry>;
    /// Whether to take the selection's own folder, if that is empty.
    fn takes_empty(&self, folder: &Path) -> bool;
    /// Whether to keep exact modes, and also the folders in which nothing is selected.
    fn is_exact(&self) -> bool;
}

impl Store {
    /// Snapshots the selected part of `root`, reading only the files that changed since the last
    /// snapshot of that root under the same `name`. A tree that the store has is not checked.
    pub fn snapshot(
        &self,
        root: &Path,
        name: &str,
        selection: &impl Selection,
        cancel: &Cancel,
    ) -> Result<TreeId> {
        self.scan(root, name, selection, cancel, |tree, previous, staged| {
            self.lease(tree.id())?;
            if self.unchecked_path(tree.id()).is_none() {
                self.copy_in(root, tree, previous, staged, cancel)?;
            }
            Ok(tree.id())
        })
    }

    /// Like `snapshot`, but also checks the tree, and mends it from the user's files.
    pub fn snapshot_checked(
        &self,
        root: &Path,
        name: &str,
        selection: &impl Selection,
        cancel: &Cancel,
    ) -> Result<Checkout> {
        self.scan(root, name, selection, cancel, |tree, previous, staged| {
            self.copy_in(root, tree, previous, staged, cancel)
        })
    }

    fn scan<T>(
        &self,
        root: &Path,
        name: &str,
        selection: &impl Selection,
        cancel: &Cancel,
        take: impl Fn(&Arc<Tree>, Option<TreeId>, &Staged) -> Result<T>,
    ) -> Result<T> {
        let _span = tracing::debug_span!("snapshot", name).entered();
        let source = FileId::of(&[root.as_os_str().as_bytes(), b"\0", name.as_bytes()].concat());
        let cache = StatCache::load(self, source);
        let mut known = cache.by_fingerprint();
        let mut attempt = 1;
        loop {
            let scanner = Scanner {
                root,
                known: &known,
                started: fsutil::now_nanos(),
                seen: Mutex::default(),
                // Only a first snapshot stages copies. Later, the store has most of the content.
                staging: cache.tree.is_none().then(|| self.scratch()).transpose()?,
                staged: Mutex::default(),
                cancel,
            };
            let taken = scanner.folder(Path::new(""), selection, 0).and_then(|entries| {
                let tree = Tree::new(Meta::plain(0o755, EPOCH), entries.unwrap_or_default());
                let staged = scanner.staged.lock();
                Ok((take(&tree, cache.tree, &staged)?, tree.id()))
            });
            match taken {
                Ok((taken, tree)) => {
                    let files = scanner.seen.into_inner();
                    if cache.tree != Some(tree)
                        || files.iter().any(|seen| !known.contains_key(&seen.fingerprint))
                    {
                        StatCache { tree: Some(tree), files }.save(self, source)?;
                    }
                    return Ok(taken);
                }
                Err(error) if attempt < ATTEMPTS && is_race(&error) => {
                    tracing::debug!(attempt, %error, "files changed during the snapshot; retrying");
                    known.clear();
                }
                Err(error) => return Err(error),
            }
            attempt += 1;
        }
    }

    fn copy_in(
        &self,
        root: &Path,
        tree: &Arc<Tree>,
        previous: Option<TreeId>,
        staged: &Staged,
        cancel: &Cancel,
    ) -> Result<Checkout> {
        self.assemble(tree, previous.as_slice(), |gaps| {
            gaps.blobs.par_iter().try_for_each(|(path, blob)| {
                cancel.check()?;
                match staged.get(blob) {
                    Some(copy) => Ok(fs::rename(copy, gaps.root.join(path))?),
                    None => content::copy_verified(&root.join(path), &gaps.root.join(path), *blob),
                }
            })
        })
    }
}

fn is_race(error: &Error) -> bool {
    match error {
        Error::Io(error) => error.kind() == io::ErrorKind::NotFound,
        other => matches!(other, Error::Changed(_)),
    }
}

/// Whether a name marks a store, a remote or an `-o` folder. Those change with every build, so they
/// are left out of snapshots.
fn marks_mlb_folder(name: &OsStr, folder: &Path) -> bool {
    name == STORE_MARKER
        || name == REMOTE_MARKER
        || (name == copy_out::MARKER && copy_out::is_marked(folder))
}

struct Scanner<'a> {
    root: &'a Path,
    known: &'a HashMap<Fingerprint, FileId>,
    started: i64,
    seen: Mutex<Vec<Seen>>,
    staging: Option<Scratch>,
    staged: Mutex<Staged>,
    cancel: &'a Cancel,
}

impl Scanner<'_> {
    /// Scans a folder. One with nothing selected gives `None`, since whether it exists varies
    /// between clones of one git commit.
    fn folder(
        &self,
        relative: &Path,
        around: &impl Selection,
        depth: usize,
    ) -> Result<Option<BTreeMap<Name, Node>>> {
        self.cancel.check()?;
        check_depth(relative, depth)?;
        let folder = self.root.join(relative);
        let (_, listed) = checkout::list(&folder)?;
        let names: Vec<_> = listed.iter().map(|(name, _)| &**name).collect();
        if depth > 0 && names.iter().any(|name| marks_mlb_folder(name, &folder)) {
            return Ok(None);
        }
        let Some(selection) = &around.inside(relative, &names)? else { return Ok(None) };
        let entries = listed.par_iter().map(|(name, metadata)| {
            let path = relative.join(name);
            let node = self.entry(&path, metadata, selection, depth)?;
            node.map(|node| Ok((name_of(&path)?, node))).transpose()
        });
        let entries: BTreeMap<_, _> =
            entries.filter_map(Result::transpose).collect::<Result<_>>()?;
        let may_be_empty = listed.is_empty() || selection.is_exact();
        let is_kept = !entries.is_empty() || (may_be_empty && selection.takes_empty(relative));
        Ok(is_kept.then_some(entries))
    }

    fn entry(
        &self,
        path: &Path,
        metadata: &Metadata,
        selection: &impl Selection,
        depth: usize,
    ) -> Result<Option<Node>> {
        let exact = |metadata: &Metadata| {
            selection.is_exact().then(|| Meta::plain(metadata.mode() & 0o7777, EPOCH))
        };
        if metadata.is_dir() {
            if !selection.may_enter(path) {
                return Ok(None);
            }
            let entries = self.folder(path, selection, depth + 1)?;
            let meta = exact(metadata).unwrap_or(Meta::plain(0o755, EPOCH));
            return Ok(entries.map(|entries| Node::Folder(Tree::new(meta, entries))));
        }
        let Some(entry) = selection.entry(path, metadata.is_symlink()) else { return Ok(None) };
        let followed =
            (entry == Entry::Followed).then(|| fs::metadata(self.root.join(path))).transpose()?;
        let metadata = followed.as_ref().unwrap_or(metadata);
        Ok(if metadata.is_file() {
            let file = File::plain(self.content(path, metadata)?, metadata.mode(), EPOCH);
            let mtime = if entry == Entry::Outdated { LONG_AGO } else { EPOCH };
            let meta = Meta { mtime, ..exact(metadata).unwrap_or(file.meta) };
            Some(Node::File(File { meta, ..file }))
        } else if metadata.is_symlink() {
            Some(Node::Symlink(Symlink::plain(&fs::read_link(self.root.join(path))?, EPOCH)))
        } else {
            // Sockets, FIFOs and devices belong to running programs.
            None
        })
    }

    fn read(&self, path: &Path, metadata: &Metadata) -> Result<FileId> {
        let (from, size) = (self.root.join(path), metadata.len());
        let Some(staging) = self.staging.as_ref().filter(|_| size >= WORTH_STAGING) else {
            return Ok(content::hash_blob(&from, size)?.id);
        };
        let copy = staging.path().join(FileId::of(path.as_os_str().as_bytes()).to_string());
        let blob = content::copy(&from, &copy, size)?;
        // If the file was written during the copy, the copy may be torn.
        if Fingerprint::of(path, &fs::metadata(&from)?) != Fingerprint::of(path, metadata) {
            return Err(Error::Changed(from));
        }
        self.staged.lock().insert(blob, copy);
        Ok(blob.id)
    }

    fn content(&self, path: &Path, metadata: &Metadata) -> Result<Blob> {
        let (fingerprint, size) = (Fingerprint::of(path, metadata), metadata.len());
        let id = match self.known.get(&fingerprint) {
            Some(id) => *id,
            None => {
                self.cancel.check()?;
                self.read(path, metadata)?
            }
        };
        if fingerprint.had_settled_by(self.started) {
            let mut seen = self.seen.lock();
            seen.push(Seen { fingerprint, content: id });
        }
        Ok(Blob { id, size })
    }
}
