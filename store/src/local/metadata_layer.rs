//! Owners, special modes and xattrs on disk.
//!
//! A stored tree's files belong to the user, so they lack this metadata. Before a step runs, a
//! process that is root in the sandbox recreates the affected entries in a [`MetadataLayer`].
//! Afterwards it records the metadata of what the step wrote in a [`MetadataTable`], and gives
//! those files back to the user. That process has yet to fork, so neither starts a thread.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use rayon::prelude::*;
use rustix::fs::{CWD, FileType, Mode, XattrFlags};

use super::{checkout, layers};
use crate::format::codec::{Record, fields, record};
use crate::format::patch::{Patch, whiteout};
use crate::format::tree::{File, Meta, Node, Xattrs};
use crate::{Checkout, Ownership, Tree, fsutil};

/// Which metadata a step sees a tree with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owners {
    /// That of its files in the store: all is root's, without xattrs and special modes.
    AsStored,
    AsListed,
    /// As listed, but all belongs to this user and group.
    All(u32, u32),
}

impl Owners {
    pub fn of(self, node: &Node) -> Meta {
        let meta = node.meta();
        match (self, node) {
            (Self::AsStored, Node::Folder(_)) => Meta::plain(meta.folder_mode(), meta.mtime),
            (Self::AsStored, Node::Symlink(_)) => Meta::plain(meta.mode, meta.mtime),
            (Self::AsStored, _) => Meta::plain(meta.file_mode(), meta.mtime),
            (Self::AsListed, _) => meta.clone(),
            (Self::All(uid, gid), _) => Meta { uid, gid, ..meta.clone() },
        }
    }

    /// A copy of the tree with this metadata. Devices are left as they are.
    pub fn given_to(self, tree: &Arc<Tree>) -> Arc<Tree> {
        if self == Self::AsListed {
            return tree.clone();
        }
        let given = |node: &Node| match node {
            Node::Folder(folder) => Node::Folder(self.given_to(folder)),
            leaf if leaf.is_device() => leaf.clone(),
            leaf => leaf.with_meta(&|meta| *meta = self.of(leaf)),
        };
        let entries = tree.entries().iter().map(|(name, node)| (name.clone(), given(node)));
        Tree::new(self.of(&Node::Folder(tree.clone())), entries.collect())
    }
}

/// Entries that are to be created with their full metadata.
#[derive(Clone)]
pub struct MetadataLayer(Arc<Tree>);

impl MetadataLayer {
    /// A layer with a whole tree, for making a private copy of it.
    pub fn whole(wanted: &Arc<Tree>) -> Self {
        Self(wanted.clone())
    }

    /// The entries of a tree whose stored copies lack the metadata that a step is to see. Unless
    /// those are known to be plain, their `folder` is looked at.
    pub(super) fn hidden_in(
        tree: &Arc<Tree>,
        folder: Option<&Path>,
        owners: Owners,
    ) -> io::Result<Self> {
        not_shown(folder, tree, owners).map(Self)
    }

    /// The same entries, in folders that the user owns and can empty.
    pub fn in_plain_folders(&self) -> Self {
        fn plain(tree: &Tree) -> Arc<Tree> {
            let entries = tree.entries().iter().map(|(name, node)| {
                (name.clone(), node.as_folder().map_or(node.clone(), |it| Node::Folder(plain(it))))
            });
            Tree::new(Meta::plain(0o755, tree.meta().mtime), entries.collect())
        }
        Self(plain(&self.0))
    }

    /// The overlay layer that one step needs over all others, to see a checkout as `wanted`. That is
    /// the checkout's tree, perhaps with further empty entries. The layer has those, a whiteout for
    /// all that is to be hidden, and the true metadata for the folders of the `plain` layers.
    pub fn on_top(checkout: &Checkout, wanted: &Tree, owners: Owners, plain: &[Self]) -> Self {
        let folders = folders_among(wanted, &Vec::from_iter(plain.iter().map(|it| &*it.0)));
        let hidden = Patch::between(&layers::merged(checkout.layers()), wanted).removed;
        let added = Patch::between(&checkout.tree, wanted).changed;
        Self(owners.given_to(&folders.under(&hidden).under(&added)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.entries().is_empty()
    }

    pub fn save(&self, file: &Path) -> io::Result<()> {
        fs::write(file, self.0.encode())
    }

    pub fn load(file: &Path) -> io::Result<Self> {
        Ok(Self(Record::decode(&fs::read(file)?).map_err(io::Error::other)?))
    }

    /// Creates the entries in the existing `folder`. Each file is copied from the last of the `layers`
    /// that has it. Without any, this makes a layer of an overlay, whose files are empty and which has whiteouts.
    pub fn fill(&self, folder: &Path, layers: &[PathBuf], ownership: Ownership) -> io::Result<()> {
        LayerWriter::new(folder, layers, ownership).folder(&self.0, Path::new(""))
    }

    /// Gives a folder the metadata of the tree's root folder.
    pub fn apply_to_top(&self, folder: &Path, ownership: Ownership) -> io::Result<()> {
        apply_metadata(folder, self.0.meta(), false, ownership)
    }

    pub fn tree(&self) -> &Arc<Tree> {
        &self.0
    }
}

impl Tree {
    /// The tree without xattrs, and with all in it open to its owner.
    pub fn opened(&self) -> Arc<Self> {
        let entries = self.entries().iter().map(|(name, node)| match node {
            Node::Folder(folder) => (name.clone(), Node::Folder(folder.opened())),
            leaf => (name.clone(), leaf.with_meta(&|meta| *meta = opened(meta, false))),
        });
        Self::new(opened(self.meta(), true), entries.collect())
    }
}

fn opened(meta: &Meta, is_folder: bool) -> Meta {
    let mode = meta.mode | if is_folder { 0o700 } else { 0o600 };
    Meta { mode, xattrs: Xattrs::default(), ..meta.clone() }
}

fn not_shown(folder: Option<&Path>, tree: &Arc<Tree>, owners: Owners) -> io::Result<Arc<Tree>> {
    let (listed, user) = (folder.map(checkout::list).transpose()?, checkout::own_ids());
    let mut foreign = listed.map_or(Vec::new(), |(_, listed)| listed);
    foreign.retain(|(_, found)| !checkout::is_plain(found, user));
    let foreign: HashSet<_> = foreign.iter().map(|(name, _)| Path::new(name)).collect();
    let entries = tree.entries().par_iter().map(|(name, node)| {
        let meta = owners.of(node);
        let is_shown = node.checkout_shows(&meta) && !foreign.contains(name.as_ref());
        let node = match node {
            Node::Folder(tree) => {
                let inner = not_shown(folder.map(|it| it.join(name)).as_deref(), tree, owners)?;
                (!is_shown || !inner.entries().is_empty()).then_some(Node::Folder(inner))
            }
            leaf if is_shown || leaf.is_device() => None,
            leaf => Some(leaf.with_meta(&|own| *own = meta.clone())),
        };
        Ok(node.map(|node| (name.clone(), node)))
    });
    let entries = entries.filter_map(io::Result::transpose).collect::<io::Result<_>>()?;
    Ok(Tree::new(owners.of(&Node::Folder(tree.clone())), entries))
}

/// The folders of `tree` that any of the `others` has too, with nothing else in them.
fn folders_among(tree: &Tree, others: &[&Tree]) -> Arc<Tree> {
    let all = others.iter().flat_map(|other| other.entries());
    let names: BTreeSet<_> =
        all.filter_map(|(name, node)| node.as_folder().and(Some(name))).collect();
    let folders = names.into_iter().filter_map(|name| {
        let inside = others.iter().filter_map(|it| Some(&**it.entries().get(name)?.as_folder()?));
        let own = tree.entries().get(name)?.as_folder()?;
        Some((name.clone(), Node::Folder(folders_among(own, &Vec::from_iter(inside)))))
    });
    Tree::new(tree.meta().clone(), folders.collect())
}

pub(super) struct LayerWriter<'a> {
    top: &'a Path,
    layers: &'a [PathBuf],
    ownership: Ownership,
    /// The first name of each file that has several.
    linked: HashMap<&'a File, PathBuf>,
}

impl<'a> LayerWriter<'a> {
    pub(super) fn new(top: &'a Path, layers: &'a [PathBuf], ownership: Ownership) -> Self {
        Self { top, layers, ownership, linked: HashMap::new() }
    }

    /// Says where a file is already, so that its other names are linked to it.
    pub(super) fn note_link(&mut self, file: &'a File, path: PathBuf) {
        self.linked.insert(file, path);
    }

    fn folder(&mut self, tree: &'a Tree, relative: &Path) -> io::Result<()> {
        tree.children().try_for_each(|(name, node)| self.entry(node, &relative.join(name)))?;
        apply_metadata(&self.top.join(relative), tree.meta(), false, self.ownership)
    }

    pub(super) fn entry(&mut self, node: &'a Node, relative: &Path) -> io::Result<()> {
        let path = self.top.join(relative);
        match node {
            Node::Folder(folder) => {
                fs::create_dir(&path).and_then(|()| self.folder(folder, relative))
            }
            Node::File(file) => self.file(file, relative, &path),
            Node::Symlink(link) => {
                fs::os::unix::fs::symlink(link.target(), &path)?;
                apply_metadata(&path, &link.meta, true, self.ownership)
            }
            Node::Fifo(meta) => {
                rustix::fs::mkfifoat(CWD, &path, Mode::empty()).map_err(fsutil::at(&path))?;
                apply_metadata(&path, meta, false, self.ownership)
            }
            _ if self.layers.is_empty() && *node == whiteout() => {
                rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), 0)
                    .map_err(fsutil::at(&path))
            }
            Node::CharDevice(_) | Node::BlockDevice(_) => Ok(()),
        }
    }

    fn file(&mut self, file: &'a File, relative: &Path, path: &Path) -> io::Result<()> {
        if let Some(first) = self.linked.get(file) {
            return fs::hard_link(first, path);
        }
        if file.link_label.is_some() {
            self.note_link(file, path.to_owned());
        }
        let mut sources = self.layers.iter().rev().map(|layer| layer.join(relative)).peekable();
        // The lowest layer is not asked first, so that the error for a lost file names it.
        let source = std::iter::from_fn(|| Some((sources.next()?, sources.peek().is_none())))
            .find(|(source, is_lowest)| *is_lowest || source.exists());
        match source.filter(|_| file.blob.size > 0) {
            // This is a reflink where the filesystem has them.
            Some((source, _)) => crate::copy_file(&source, path)?,
            None => drop(fs::File::create(path)?),
        }
        apply_metadata(path, &file.meta, false, self.ownership)
    }
}

/// Sets an entry's metadata. A new entry already counts as root's, so the owner 0:0 is not set.
fn apply_metadata(
    path: &Path,
    meta: &Meta,
    is_symlink: bool,
    ownership: Ownership,
) -> io::Result<()> {
    let Meta { uid, gid, .. } = *meta;
    if (uid, gid) != (0, 0) {
        ownership.set(path, uid, gid).map_err(|error| {
            let name = path.file_name().unwrap_or_default().display();
            crate::reworded(error, |error| {
                format!(
                    "cannot give {name} its owner {uid}:{gid} ({}); an ordinary user needs that \
                     many ids in /etc/subuid and /etc/subgid",
                    error.kind()
                )
            })
        })?;
    }
    if !is_symlink {
        // Changing the owner clears setuid bits and capabilities, so they come after it.
        fsutil::set_mode(path, meta.mode & 0o7777)?;
        for (name, value) in meta.xattrs.iter().filter(|(name, _)| Meta::keeps_xattr(name)) {
            rustix::fs::lsetxattr(path, OsStr::from_bytes(name), value, XattrFlags::empty())
                .map_err(fsutil::at(path))?;
        }
    }
    ownership.set_mtime(path, meta.mtime)
}

/// Gives a folder exactly this metadata, whatever it had.
pub(super) fn replace_metadata(folder: &Path, meta: &Meta, ownership: Ownership) -> io::Result<()> {
    let is_set_by_steps =
        |name: &Vec<u8>| Meta::keeps_xattr(name) || name.starts_with(b"system.posix_acl");
    for name in xattr_names(folder)?.into_iter().filter(is_set_by_steps) {
        rustix::fs::lremovexattr(folder, name).map_err(fsutil::at(folder))?;
    }
    ownership.set(folder, 0, 0)?;
    apply_metadata(folder, meta, false, ownership)
}

#[derive(Clone)]
pub(super) struct FileMetadata {
    pub(super) meta: Meta,
    pub(super) link_label: Option<Box<[u8]>>,
}
fields!(FileMetadata { meta, link_label });

/// The metadata that each path under a folder had before `take_owners` reset it.
#[derive(Default)]
pub struct MetadataTable {
    by_path: BTreeMap<Box<[u8]>, FileMetadata>,
}
record!("mlb wardrobe 1\n", MetadataTable { by_path });

impl MetadataTable {
    /// Records the metadata of all under `folder`, and makes it root's, readable and removable.
    pub fn take_owners(folder: &Path, ownership: Ownership) -> io::Result<Self> {
        let mut table = Self::default();
        let mut linked: HashMap<u64, FileMetadata> = HashMap::new();
        walk(folder, &mut |relative, path, found| {
            let key: Box<[u8]> = relative.as_os_str().as_bytes().into();
            let has_links = found.is_file() && found.nlink() > 1;
            let saved = match linked.get(&found.ino()).filter(|_| has_links) {
                Some(first) => first.clone(),
                None => FileMetadata {
                    meta: reset_metadata(path, found, ownership)?,
                    link_label: has_links.then(|| key.clone()),
                },
            };
            linked.extend(has_links.then(|| (found.ino(), saved.clone())));
            table.by_path.insert(key, saved);
            Ok(())
        })?;
        Ok(table)
    }

    /// Undoes `take_owners`, for the paths that are still there.
    pub fn restore_owners(&self, folder: &Path, ownership: Ownership) -> io::Result<()> {
        let mut listed = Vec::new();
        walk(folder, &mut |relative, path, found| {
            let entry = |saved| (path.to_owned(), saved, found.is_symlink());
            listed.extend(self.of(relative).map(entry));
            Ok(())
        })?;
        listed.iter().rev().try_for_each(|(path, saved, is_symlink)| {
            apply_metadata(path, &saved.meta, *is_symlink, ownership)
        })
    }

    /// For a folder that began as [`Tree::opened`] of `base`: gives the true mode and xattrs back to
    /// each entry that still has those which it began with.
    pub fn undo_opening(&mut self, base: &Arc<Tree>) {
        for (path, FileMetadata { meta, .. }) in &mut self.by_path {
            let is_as_opened = |old: &Node| {
                let opened = opened(old.meta(), old.as_folder().is_some());
                (opened.mode, &opened.xattrs) == (meta.mode, &meta.xattrs)
            };
            if let Some(old) = base.at(Path::new(OsStr::from_bytes(path))).filter(is_as_opened) {
                (meta.mode, meta.xattrs) = (old.meta().mode, old.meta().xattrs.clone());
            }
        }
    }

    /// The labels of those files with several names whose names were not all one file in `base`.
    pub(super) fn new_links(&self, base: &Arc<Tree>) -> HashSet<&[u8]> {
        let old_label = |path: &[u8]| match base.at(Path::new(OsStr::from_bytes(path)))? {
            Node::File(file) => file.link_label,
            _ => None,
        };
        // A label is the file's first name.
        let labelled = self.by_path.iter().filter_map(|(path, saved)| {
            let (label, old) = (saved.link_label.as_deref()?, old_label(path));
            (old.is_none() || old != old_label(label)).then_some(label)
        });
        labelled.collect()
    }

    pub(super) fn of(&self, relative: &Path) -> Option<&FileMetadata> {
        self.by_path.get(relative.as_os_str().as_bytes())
    }

    pub fn save(&self, file: &Path) -> io::Result<()> {
        fs::write(file, self.encode())
    }

    pub fn load(file: &Path) -> io::Result<Self> {
        Self::decode(&fs::read(file)?).map_err(io::Error::other)
    }
}

type Visitor<'a> = dyn FnMut(&Path, &Path, &Metadata) -> io::Result<()> + 'a;

/// Calls `visit` with each entry's relative path, full path and metadata, in a fixed order.
fn walk(top: &Path, visit: &mut Visitor) -> io::Result<()> {
    let mut pending = vec![(PathBuf::new(), fs::symlink_metadata(top)?)];
    while let Some((relative, found)) = pending.pop() {
        let path = top.join(&relative);
        visit(&relative, &path, &found)?;
        if found.is_dir() {
            let (_, mut listed) = checkout::list(&path)?;
            listed.sort_unstable_by(|a, b| b.0.cmp(&a.0));
            pending.extend(listed.into_iter().map(|(name, found)| (relative.join(name), found)));
        }
    }
    Ok(())
}

/// `found` is what `lstat` gave for the path.
pub(super) fn metadata_of(path: &Path, found: &Metadata, ownership: Ownership) -> io::Result<Meta> {
    let (uid, gid) = ownership.of(found);
    Ok(Meta { mode: found.mode() & 0o7777, uid, gid, mtime: found.mtime(), xattrs: xattrs(path)? })
}

fn reset_metadata(path: &Path, found: &Metadata, ownership: Ownership) -> io::Result<Meta> {
    let meta @ Meta { mode, uid, gid, .. } = metadata_of(path, found, ownership)?;
    if (uid, gid) != (0, 0) {
        ownership.set(path, 0, 0)?;
    }
    let harmless = (mode & 0o777) | if found.is_dir() { 0o700 } else { 0o400 };
    if mode != harmless && !found.is_symlink() {
        fsutil::set_mode(path, harmless)?;
    }
    Ok(meta)
}

/// The kernel limits both the list of names and each value to this size.
const MAX_XATTR: usize = 64 << 10;

fn xattr_names(path: &Path) -> io::Result<Vec<Vec<u8>>> {
    let mut buffer = [0; MAX_XATTR];
    let len = match rustix::fs::llistxattr(path, &mut buffer) {
        Err(rustix::io::Errno::NOTSUP) => 0,
        len => len.map_err(fsutil::at(path))?,
    };
    Ok(buffer[..len].split(|byte| *byte == 0).map(Vec::from).collect())
}

fn xattrs(path: &Path) -> io::Result<Xattrs> {
    let kept = xattr_names(path)?.into_iter().filter(|name| Meta::keeps_xattr(name));
    kept.map(|name| {
        let mut buffer = [0; MAX_XATTR];
        let len = rustix::fs::lgetxattr(path, OsStr::from_bytes(&name), &mut buffer);
        Ok((name.into(), buffer[..len.map_err(fsutil::at(path))?].into()))
    })
    .collect()
}
