//! This module compares an `-o` folder with the trees that it is to hold, before anything in it is touched.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use rayon::prelude::*;
use rustix::fs::{Access, access};

use super::marker::{Content, Listing, MARKER, Marker, Stamp, TEMPORARY};
use super::path_map::PathMap;
use crate::format::tree::{Blob, File, Meta, Node};
use crate::local::pyc;
use crate::{Checkout, FileId, Result, Store, Tree, content, fsutil};

/// An entry that the folder is to have.
pub(super) struct Wanted<'a> {
    pub(super) content: Content,
    pub(super) meta: &'a Meta,
    /// The entry's node in its tree. The subfolder that is made to hold a whole tree has none.
    pub(super) node: Option<&'a Node>,
    /// The tree that has it, and the subfolder that this is copied to.
    pub(super) origin: &'a (String, &'a Checkout),
}

/// An entry that the folder has.
pub(super) struct Present {
    pub(super) metadata: Metadata,
    /// The content is read only for an entry that mlb may have written, or is about to write.
    pub(super) content: Option<Content>,
    /// mlb wrote it, and nobody has changed it.
    pub(super) is_mlbs: bool,
}

/// What the folder is to have, and what it has.
pub(super) struct Changes<'a> {
    pub(super) wanted: PathMap<Wanted<'a>>,
    pub(super) present: PathMap<Present>,
}

pub(super) fn is_bytecode(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "pyc")
        && path.parent().is_some_and(|folder| folder.ends_with("__pycache__"))
}

/// The `.py` file that a file in `__pycache__` was compiled from.
pub(super) fn source_of_bytecode(path: &Path) -> Option<PathBuf> {
    let name = pyc::source_name(path).filter(|_| is_bytecode(path))?;
    Some(path.parent()?.with_file_name(name))
}

fn link_content(target: &Path) -> Content {
    Content::Symlink(FileId::of(target.as_os_str().as_bytes()))
}

fn add_wanted<'a>(
    tree: &'a Tree,
    (folder, origin): (&Path, &'a (String, &'a Checkout)),
    wanted: &mut Vec<(PathBuf, Wanted<'a>)>,
) {
    for (name, node) in tree.children().filter(|(name, _)| folder.join(name) != Path::new(MARKER)) {
        let path = folder.join(name);
        let content = match node {
            Node::Folder(inner) => {
                add_wanted(inner, (&path, origin), wanted);
                Content::Folder
            }
            Node::File(file) => Content::File(file.blob.id),
            Node::Symlink(link) => link_content(link.target()),
            Node::Fifo(_) => Content::Fifo,
            Node::CharDevice(_) | Node::BlockDevice(_) => continue,
        };
        wanted.push((path, Wanted { content, meta: node.meta(), node: Some(node), origin }));
    }
}

impl<'a> Changes<'a> {
    pub(super) fn find(
        root: &Path,
        marker: &Marker,
        trees: &'a [(String, &'a Checkout)],
        store: &Store,
    ) -> Result<Self> {
        let mut wanted = Vec::new();
        for origin @ (subfolder, checkout) in trees {
            add_wanted(&checkout.tree, (subfolder.as_ref(), origin), &mut wanted);
            let (content, meta) = (Content::Folder, checkout.tree.meta());
            let folders = Path::new(subfolder).ancestors().filter(|it| !it.as_os_str().is_empty());
            wanted.extend(
                folders.map(|it| (it.into(), Wanted { content, meta, node: None, origin })),
            );
        }
        let wanted = PathMap::from_iter(wanted);
        let scan = Scan { root, marker, wanted: &wanted, store };
        let present = scan.folder(Path::new(""))?.into_iter().collect();
        let mut changes = Self { wanted, present };
        if let Marker::Listed(listing) = marker {
            changes.claim_orphaned_bytecode(listing);
        }
        Ok(changes)
    }

    /// Python writes bytecode when it imports a module. If that outlived its source, the package's
    /// folder would stay and could still be imported. So bytecode goes when mlb removes its source.
    fn claim_orphaned_bytecode(&mut self, listing: &Listing) {
        let is_removed = |source: PathBuf| {
            !self.wanted.contains_key(&source)
                && listing.contains_key(&source)
                && self.present.get(&source).is_none_or(|present| present.is_mlbs)
        };
        let orphans = self.present.iter().filter(|(path, present)| {
            present.metadata.is_file() && source_of_bytecode(path).is_some_and(is_removed)
        });
        // The `__pycache__` is claimed too, and is removed only if it ends up empty.
        let claimed = orphans.flat_map(|(path, _)| path.ancestors().take(2).map(Path::to_owned));
        for path in Vec::from_iter(claimed) {
            self.present.get_mut(&path).into_iter().for_each(|present| present.is_mlbs = true);
        }
    }

    /// Whether the folder has this entry as it is wanted, whoever put it there.
    pub(super) fn is_in_place(&self, path: &Path) -> bool {
        let pair = self.wanted.get(path).zip(self.present.get(path));
        pair.is_some_and(|(wanted, present)| present.content == Some(wanted.content))
    }

    /// Whether a file is as it is wanted but for an execute bit that the user chose. It stays theirs.
    pub(super) fn has_users_mode(&self, path: &Path) -> bool {
        self.wanted.get(path).zip(self.present.get(path)).is_some_and(|(wanted, present)| {
            present.metadata.is_file()
                && !present.is_mlbs
                && is_executable(present.metadata.mode()) != is_executable(wanted.meta.mode)
        })
    }

    /// The user's entries that are in the way.
    pub(super) fn clashes(&self) -> Vec<&Path> {
        let must_go = |path: &Path| self.wanted.contains_key(path) && !self.is_in_place(path);
        let users = self.present.iter().filter(|(_, present)| !present.is_mlbs);
        users.map(|(path, _)| path).filter(|path| path.ancestors().any(must_go)).collect()
    }
}

struct Scan<'a> {
    root: &'a Path,
    marker: &'a Marker,
    wanted: &'a PathMap<Wanted<'a>>,
    store: &'a Store,
}

impl Scan<'_> {
    fn folder(&self, relative: &Path) -> Result<Vec<(PathBuf, Present)>> {
        let names = fs::read_dir(self.root.join(relative))?.map(|entry| Ok(entry?.file_name()));
        let names = names.collect::<Result<Vec<_>>>()?;
        let paths = names.par_iter().map(|name| relative.join(name));
        let entries = paths.filter(|path| path != Path::new(MARKER)).map(|path| {
            let present = self.entry(&path)?;
            // A folder that mlb never filled is not entered: it may be large or unreadable.
            let is_entered = present.content == Some(Content::Folder);
            let mut entries = if is_entered { self.folder(&path)? } else { Vec::new() };
            entries.push((path, present));
            Ok(entries)
        });
        Ok(entries.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    fn entry(&self, relative: &Path) -> Result<Present> {
        let path = self.root.join(relative);
        let (metadata, wanted) = (fs::symlink_metadata(&path)?, self.wanted.get(relative));
        let known = |content, is_mlbs| Ok(Present { metadata: metadata.clone(), content, is_mlbs });
        if fsutil::is_mount_point(&path)? {
            return known(None, false);
        }
        let name = relative.file_name().map_or(&[][..], OsStr::as_bytes);
        if name.starts_with(TEMPORARY.as_bytes()) && !metadata.is_dir() {
            return known(None, true);
        }
        let listed = match self.marker {
            Marker::Listed(listing) => listing.get(relative).map_or(&[][..], Vec::as_slice),
            _ => &[],
        };
        let stamp = Some(Stamp::of(&metadata));
        if let Some(same) = listed.iter().find(|written| written.stamp == stamp) {
            return known(Some(same.content), true);
        }
        // Python rewrites bytecode by itself, so a changed `.pyc` is no edit of the user's.
        if metadata.is_file() && is_bytecode(relative) && (wanted.is_some() || !listed.is_empty()) {
            return known(None, true);
        }
        if listed.is_empty() && wanted.is_none() {
            // A `__pycache__` that Python made is entered, unless it is another user's.
            let may_hold_orphans = metadata.is_dir()
                && relative.ends_with("__pycache__")
                && access(&path, Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK).is_ok();
            return known(may_hold_orphans.then_some(Content::Folder), false);
        }
        let content = content_of(&path, &metadata)?;
        let is_listed = listed.iter().any(|written| {
            Some(written.content) == content
                && written.is_executable.is_none_or(|was| was == is_executable(metadata.mode()))
        });
        let is_unlisted = matches!(self.marker, Marker::WithoutListing);
        known(content, is_listed || (is_unlisted && self.is_from_store(content, &metadata)))
    }

    /// Release 1 wrote no list of its files, so a file counts as mlb's if the store has the same. The
    /// user may have made such a copy too, so it may be overwritten by the new output, but never deleted.
    fn is_from_store(&self, content: Option<Content>, found: &Metadata) -> bool {
        match content {
            Some(Content::File(id)) => {
                let file = File::plain(Blob { id, size: found.len() }, found.mode(), found.mtime());
                self.store.object_path(&file).exists()
            }
            Some(Content::Folder) | None => false,
            Some(_) => has_tree_time(found),
        }
    }
}

pub(super) fn is_executable(mode: u32) -> bool {
    mode & 0o100 != 0
}

/// Release 1 gave a copy the times of its tree, which outside images lie in 1980.
fn has_tree_time(found: &Metadata) -> bool {
    const YEAR: i64 = 365 * 24 * 60 * 60;
    (crate::EPOCH..crate::EPOCH + YEAR).contains(&found.mtime())
}

pub(super) fn content_of(path: &Path, found: &Metadata) -> Result<Option<Content>> {
    Ok(if found.is_dir() {
        Some(Content::Folder)
    } else if found.is_file() {
        Some(Content::File(content::hash_blob(path, found.len())?.id))
    } else if found.is_symlink() {
        Some(link_content(&fs::read_link(path)?))
    } else {
        found.file_type().is_fifo().then_some(Content::Fifo)
    })
}
