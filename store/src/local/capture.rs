//! Storing what a step wrote as a tree. The folder is either the whole output, or the upper layer
//! of an overlay on a base tree, so that only changes are hashed. Files are moved, not copied.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::Metadata as Stat;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::metadata_layer::{FileMetadata, MetadataTable};
use super::{Gaps, Store, checkout, pyc};
use crate::format::tree::{Blob, EPOCH, FAR_FUTURE, File, Meta, Name, Node, Symlink};
use crate::tree::draft::{check_depth, name_of};
use crate::{Checkout, Error, FileId, Result, Tree, TreeId, content, fsutil};

type Exclude<'a> = dyn Fn(&Path, bool) -> bool + Sync + 'a;
type Veto<'a> = dyn Fn(&Path) -> std::io::Result<Option<String>> + Sync + 'a;

/// How much is kept of modes, owners, xattrs and hard links.
#[derive(Clone, Copy)]
pub enum Metadata<'a> {
    /// Only the execute bit is kept.
    Plain,
    /// All is kept, as a root filesystem needs.
    Whole(&'a MetadataTable),
    /// Like `Whole`, but the step had one user id. Old entries keep their owner, and new ones get
    /// this.
    OneOwner(&'a MetadataTable, u32, u32),
}

/// Which modification times new and changed entries get.
#[derive(Clone, Copy)]
pub enum Times<'a> {
    /// Their real times, which the tools that use a cache folder rely on.
    Real,
    /// A time just after the base tree's newest, plus the given seconds for the listed files.
    Fixed(&'a HashMap<PathBuf, i64>),
}

pub struct Capture<'a> {
    /// The folder to store. It must be on the store's filesystem, and its files are moved away.
    pub folder: &'a Path,
    pub base: Option<&'a Checkout>,
    /// Whether the tree may be kept as a layer over the base, and so have no folder of its own.
    pub may_be_a_layer: bool,
    /// Whether the folder holds only what differs from the base.
    pub is_overlay: bool,
    pub metadata: Metadata<'a>,
    pub times: Times<'a>,
    /// Whether to drop a path, given whether it is a folder. It applies to the base too.
    pub exclude: Option<&'a Exclude<'a>>,
    /// A check of each new entry's relative path. If it gives a reason, nothing is stored.
    pub veto: Option<&'a Veto<'a>>,
    /// Trees that probably share files with this one.
    pub similar: &'a [TreeId],
}

impl Store {
    pub fn capture(&self, capture: &Capture) -> Result<Checkout> {
        let base = capture.base.map(|base| &base.tree);
        let walker = Walker {
            capture,
            stamp: base.map_or(EPOCH, |base| base.next_time()),
            far_ahead: fsutil::far_ahead(),
            new_links: match (capture.metadata, base) {
                (Metadata::Whole(table) | Metadata::OneOwner(table, ..), Some(base)) => {
                    table.new_links(base)
                }
                _ => HashSet::new(),
            },
            written: Mutex::default(),
        };
        let tree = walker.folder(Path::new(""), base, &Sources::default(), 0)?;
        let written = walker.written.into_inner();
        let fill = |gaps: &Gaps| {
            gaps.blobs.par_iter().try_for_each(|(path, blob)| {
                let to = gaps.root.join(path);
                let from = written.get(&blob.id).map(|relative| capture.folder.join(relative));
                match (&from, capture.base) {
                    (Some(from), _) if is_ordinary(from)? => Ok(fs::rename(from, to)?),
                    (Some(from), _) => content::copy_verified(from, &to, *blob),
                    (None, Some(base)) => content::copy_verified(&base.locate(path)?, &to, *blob),
                    (None, None) => Err(Error::Changed(path.to_path_buf())),
                }
            })
        };
        match capture.base {
            Some(base) if capture.may_be_a_layer => {
                self.assemble_over(base, &tree, capture.similar, fill)
            }
            _ => {
                let base = base.map(|base| base.id());
                self.assemble(&tree, &[base.as_slice(), capture.similar].concat(), fill)
            }
        }
    }
}

/// Whether a file can be moved into the store: it is the user's, without links, xattrs or ACLs.
fn is_ordinary(path: &Path) -> Result<bool> {
    let mut names = [0; 256];
    let has_xattrs = match rustix::fs::llistxattr(path, &mut names) {
        // SELinux labels every file.
        Ok(len) => !matches!(&names[..len], b"" | b"security.selinux\0"),
        Err(errno) => errno != rustix::io::Errno::NOTSUP,
    };
    let found = fs::symlink_metadata(path)?;
    Ok(!has_xattrs && found.nlink() == 1 && (found.uid(), found.gid()) == checkout::own_ids())
}

/// Whether overlayfs has marked a folder as opaque, because it was removed and made again.
fn hides_base(folder: &Path) -> bool {
    let mut value = [0; 1];
    rustix::fs::lgetxattr(folder, "user.overlay.opaque", &mut value).is_ok() && value == *b"y"
}

/// The files of a `__pycache__` folder's parent, which are the sources of its `.pyc` files.
#[derive(Default)]
struct Sources<'a> {
    stored: Option<&'a BTreeMap<Name, Node>>,
    written: &'a [(OsString, Stat)],
}

impl Sources<'_> {
    fn of(&self, pyc: &Path) -> Option<pyc::Source> {
        let name = pyc::source_name(pyc)?;
        let Node::File(file) = self.stored?.get(name.as_os_str())? else {
            return None;
        };
        let written = self.written.iter().find(|(written, _)| *written == name);
        Some(pyc::Source {
            size: file.blob.size,
            mtime_before: written.map_or(file.meta.mtime, |(_, metadata)| metadata.mtime()),
            mtime_after: file.meta.mtime,
        })
    }
}

struct Walker<'a> {
    capture: &'a Capture<'a>,
    /// The time of whatever is new or changed.
    stamp: i64,
    far_ahead: i64,
    /// The labels of the files to which the step has given a further name.
    new_links: HashSet<&'a [u8]>,
    written: Mutex<HashMap<FileId, Box<Path>>>,
}

impl Walker<'_> {
    fn excludes(&self, path: &Path, is_folder: bool) -> bool {
        self.capture.exclude.is_some_and(|exclude| exclude(path, is_folder))
    }

    fn time_of(&self, relative: &Path, metadata: &Stat) -> i64 {
        match (metadata.mtime(), self.capture.times) {
            (time, _) if time > self.far_ahead => FAR_FUTURE,
            (time, Times::Real) => time,
            (_, Times::Fixed(delays)) => self.stamp + delays.get(relative).unwrap_or(&0),
        }
    }

    /// The true metadata of an entry in a root filesystem.
    fn file_metadata(&self, relative: &Path, old: Option<&Meta>) -> Result<Option<FileMetadata>> {
        let (table, owner) = match self.capture.metadata {
            Metadata::Plain => return Ok(None),
            Metadata::Whole(table) => (table, None),
            Metadata::OneOwner(table, uid, gid) => {
                (table, Some(old.map_or((uid, gid), |old| (old.uid, old.gid))))
            }
        };
        let mut saved = table.of(relative).ok_or_else(|| Error::Changed(relative.into()))?.clone();
        (saved.meta.uid, saved.meta.gid) = owner.unwrap_or((saved.meta.uid, saved.meta.gid));
        Ok(Some(saved))
    }

    fn folder(
        &self,
        relative: &Path,
        base: Option<&Arc<Tree>>,
        around: &Sources,
        depth: usize,
    ) -> Result<Arc<Tree>> {
        check_depth(relative, depth)?;
        let path = self.capture.folder.join(relative);
        fsutil::set_mode(&path, 0o755)?;
        self.check_veto(relative)?;
        let (own, listed) = checkout::list(&path)?;

        let below = base.filter(|_| !hides_base(&path));
        let mut entries = match below {
            Some(below) if self.capture.is_overlay => self.kept(below, relative),
            // Devices are never put on disk, so the step cannot have removed them.
            Some(below) => (below.entries().iter())
                .filter(|(name, node)| {
                    node.is_device() && !self.excludes(&relative.join(name), false)
                })
                .map(|(name, node)| (name.clone(), node.clone()))
                .collect(),
            None => BTreeMap::new(),
        };
        // Bytecode comes last, once its sources' times are known.
        let (bytecode, others): (Vec<_>, Vec<_>) =
            listed.iter().partition(|(name, _)| name == "__pycache__");
        for (group, is_bytecode) in [(others, false), (bytecode, true)] {
            let sources = Sources { stored: is_bytecode.then_some(&entries), written: &listed };
            let nodes = group.par_iter().map(|(name, metadata)| {
                let path = relative.join(name);
                let old = below.and_then(|below| below.entries().get::<OsStr>(name));
                let node = match metadata.is_dir() {
                    is_folder if self.excludes(&path, is_folder) => None,
                    true => {
                        let old = old.and_then(Node::as_folder);
                        Some(Node::Folder(self.folder(&path, old, &sources, depth + 1)?))
                    }
                    false => self.leaf(&path, metadata, old, around)?,
                };
                Ok((name_of(&path)?, node))
            });
            for (name, node) in nodes.collect::<Result<Vec<_>>>()? {
                match node {
                    Some(node) => entries.insert(name, node),
                    None => entries.remove(&name),
                };
            }
        }
        let saved = self.file_metadata(relative, base.map(|base| base.meta()))?;
        let meta = saved.map_or(Meta::plain(0o755, EPOCH), |saved| saved.meta);
        let at = |mtime| Meta { mtime, ..meta.clone() };
        Ok(match base {
            Some(base) if *base.entries() == entries && *base.meta() == at(base.meta().mtime) => {
                base.clone()
            }
            _ => Tree::new(at(self.time_of(relative, &own)), entries),
        })
    }

    /// The entries of a folder of the base that are not excluded.
    fn kept(&self, base: &Tree, relative: &Path) -> BTreeMap<Name, Node> {
        let mut entries = base.entries().clone();
        if self.capture.exclude.is_some() {
            entries.retain(|name, node| {
                let path = relative.join(name);
                if let Node::Folder(folder) = node {
                    *folder = Tree::new(folder.meta().clone(), self.kept(folder, &path));
                }
                !self.excludes(&path, matches!(node, Node::Folder(_)))
            });
        }
        entries
    }

    /// Captures an entry that is not a folder. Devices (overlayfs's deletions) and sockets give
    /// `None`.
    fn leaf(
        &self,
        relative: &Path,
        metadata: &Stat,
        old: Option<&Node>,
        around: &Sources,
    ) -> Result<Option<Node>> {
        let path = self.capture.folder.join(relative);
        let mtime = metadata.mtime();
        let mut found = if metadata.is_file() {
            let blob = self.content(relative, metadata, around)?;
            Node::File(File::plain(blob, metadata.mode(), mtime))
        } else if metadata.is_symlink() {
            self.check_veto(relative)?;
            Node::Symlink(Symlink::plain(&fs::read_link(&path)?, mtime))
        } else if metadata.file_type().is_fifo() {
            Node::Fifo(Meta::plain(0o644, mtime))
        } else {
            return Ok(None);
        };
        if let Some(saved) = self.file_metadata(relative, old.map(Node::meta))? {
            found = found.with_meta(&|meta| *meta = Meta { mtime, ..saved.meta.clone() });
            if let Node::File(file) = &mut found {
                file.link_label = saved.link_label;
            }
        }
        // overlayfs copies a file up when it is opened for writing, even if nothing is written, and
        // that breaks its hard links. So an otherwise equal file counts as unchanged.
        let is_unchanged = |old: &&Node| match (old, &found) {
            (Node::File(old), Node::File(new)) if old.link_label.is_some() => {
                (&old.meta, old.blob) == (&new.meta, new.blob)
                    && new.link_label.as_deref().is_none_or(|it| !self.new_links.contains(it))
            }
            _ => **old == found,
        };
        let changed = || found.with_meta(&|meta| meta.mtime = self.time_of(relative, metadata));
        Ok(Some(old.filter(is_unchanged).cloned().unwrap_or_else(changed)))
    }

    fn content(&self, relative: &Path, metadata: &Stat, around: &Sources) -> Result<Blob> {
        let path = &self.capture.folder.join(relative);
        if metadata.mode() & 0o400 == 0 {
            fsutil::set_mode(path, 0o600)?;
        }
        self.check_veto(relative)?;
        if let Some(source) = around.of(path) {
            pyc::correct(path, &source)?;
        }
        let blob = content::hash_blob(path, metadata.len())?;
        self.written.lock().insert(blob.id, relative.into());
        Ok(blob)
    }

    fn check_veto(&self, relative: &Path) -> Result<()> {
        match self.capture.veto.map(|veto| veto(relative)).transpose()?.flatten() {
            Some(why) => Err(Error::Unstorable { path: relative.to_owned(), why }),
            None => Ok(()),
        }
    }
}
