//! Trees: folders named by their Merkle digest.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::codec::{self, Decoded, Field, Malformed, Record, ensure, fields};
use super::id::{FileId, TreeId};

/// 1980-01-02, the time of everything in a new tree. Zip refuses 1970, and the extra day keeps it
/// inside 1980 in every time zone.
pub const EPOCH: i64 = 315_619_200;
/// 2100-01-01, which stands for every time that lies over a year ahead.
pub(crate) const FAR_FUTURE: i64 = 4_102_444_800;
pub(crate) const MAX_DEPTH: usize = 256;

/// One component of a path. It cannot lead out of its folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name(Box<OsStr>);

impl Name {
    pub(crate) fn new(name: &OsStr) -> Decoded<Self> {
        let bytes = name.as_bytes();
        let valid = !matches!(bytes, b"" | b"." | b"..")
            && bytes.len() <= 255
            && !bytes.iter().any(|byte| matches!(byte, b'/' | 0));
        ensure(valid, "holds an invalid file name")?;
        Ok(Self(name.into()))
    }
}

impl std::borrow::Borrow<OsStr> for Name {
    fn borrow(&self) -> &OsStr {
        &self.0
    }
}

impl AsRef<Path> for Name {
    fn as_ref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl Field for Name {
    fn write(&self, out: &mut Vec<u8>) {
        codec::write_bytes(self.0.as_bytes(), out);
    }

    fn read(input: &mut &[u8]) -> Decoded<Self> {
        Self::new(OsStr::from_bytes(codec::read_bytes(input)?))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Meta {
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// Whole seconds since 1970.
    pub(crate) mtime: i64,
    pub(crate) xattrs: BTreeMap<Box<[u8]>, Box<[u8]>>,
}
fields!(Meta { mode, uid, gid, mtime, xattrs });

impl Meta {
    /// Metadata as it is outside root filesystems: one owner and no xattrs.
    pub(crate) fn plain(mode: u32, mtime: i64) -> Self {
        Self { mode, uid: 0, gid: 0, mtime, xattrs: BTreeMap::new() }
    }

    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.mode, 0o644 | 0o755) && *self == Self::plain(self.mode, self.mtime)
    }
}

/// The content of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blob {
    pub(crate) id: FileId,
    pub(crate) size: u64,
}
fields!(Blob { id, size });

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct File {
    pub(crate) meta: Meta,
    pub(crate) blob: Blob,
    /// Equal files with the same label are hard links to one another. Unlike a path to a first
    /// link, a label stays true when a later layer removes that link.
    pub(crate) link_label: Option<Box<[u8]>>,
}
fields!(File { meta, blob, link_label });

impl File {
    /// Keeps only the owner's execute bit of `mode`, so that no umask reaches a digest.
    pub(crate) fn plain(blob: Blob, mode: u32, mtime: i64) -> Self {
        let mode = if mode & 0o100 == 0 { 0o644 } else { 0o755 };
        Self { meta: Meta::plain(mode, mtime), blob, link_label: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Symlink {
    pub(crate) meta: Meta,
    pub(crate) target: Box<[u8]>,
}
fields!(Symlink { meta, target });

impl Symlink {
    pub(crate) fn plain(target: &Path, mtime: i64) -> Self {
        let target = target.as_os_str().as_bytes().into();
        Self { meta: Meta::plain(0o777, mtime), target }
    }

    pub(crate) fn target(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.target))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Device {
    pub(crate) meta: Meta,
    pub(crate) major: u32,
    pub(crate) minor: u32,
}
fields!(Device { meta, major, minor });

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Node {
    Folder(Arc<Tree>),
    File(File),
    Symlink(Symlink),
    Fifo(Meta),
    CharDevice(Device),
    BlockDevice(Device),
}

impl Node {
    pub(crate) fn meta(&self) -> &Meta {
        match self {
            Self::Folder(tree) => &tree.meta,
            Self::File(File { meta, .. })
            | Self::Symlink(Symlink { meta, .. })
            | Self::Fifo(meta) => meta,
            Self::CharDevice(device) | Self::BlockDevice(device) => &device.meta,
        }
    }

    fn write(&self, write_folder: fn(&Tree, &mut Vec<u8>), out: &mut Vec<u8>) {
        fn tagged(tag: u8, value: &impl Field, out: &mut Vec<u8>) {
            out.push(tag);
            value.write(out);
        }
        match self {
            Self::Folder(tree) => {
                out.push(0);
                write_folder(tree, out);
            }
            Self::File(file) => tagged(1, file, out),
            Self::Symlink(link) => tagged(2, link, out),
            Self::Fifo(meta) => tagged(3, meta, out),
            Self::CharDevice(device) => tagged(4, device, out),
            Self::BlockDevice(device) => tagged(5, device, out),
        }
    }

    fn read(input: &mut &[u8], depth: usize) -> Decoded<Self> {
        Ok(match u64::read(input)? {
            0 => Self::Folder(Tree::read_nested(input, depth + 1)?),
            1 => Self::File(Field::read(input)?),
            2 => Self::Symlink(Field::read(input)?),
            3 => Self::Fifo(Field::read(input)?),
            4 => Self::CharDevice(Field::read(input)?),
            5 => Self::BlockDevice(Field::read(input)?),
            _ => return Err(Malformed("holds an unknown kind of entry")),
        })
    }
}

#[derive(Debug, Eq)]
pub struct Tree {
    id: TreeId,
    meta: Meta,
    entries: BTreeMap<Name, Node>,
    size: u64,
    newest: i64,
}

impl TreeId {
    /// Whether it names a new tree with nothing in it.
    pub fn is_empty(self) -> bool {
        self == Tree::new(Meta::plain(0o755, EPOCH), BTreeMap::new()).id
    }
}

impl PartialEq for Tree {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Tree {
    pub(crate) fn new(meta: Meta, entries: BTreeMap<Name, Node>) -> Arc<Self> {
        let counted = |mtime| if mtime < FAR_FUTURE { mtime } else { EPOCH };
        let (mut size, mut newest) = (0_u64, counted(meta.mtime));
        for node in entries.values() {
            let (bytes, mtime) = match node {
                Node::Folder(tree) => (tree.size, tree.newest),
                Node::File(file) => (file.blob.size, file.meta.mtime),
                other => (0, other.meta().mtime),
            };
            size = size.saturating_add(bytes);
            newest = newest.max(counted(mtime));
        }
        let mut tree = Self { id: TreeId([0; 32]), meta, entries, size, newest };
        let mut bytes = Vec::new();
        tree.write_with(|folder, out| folder.id.write(out), &mut bytes);
        tree.id = TreeId(blake3::derive_key("mlb tree 1", &bytes));
        Arc::new(tree)
    }

    pub fn id(&self) -> TreeId {
        self.id
    }

    /// The sum of its files' sizes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The targets of its symlinks that are absolute paths.
    pub fn absolute_link_targets(&self) -> HashSet<&Path> {
        let mut targets = HashSet::new();
        self.visit(&mut PathBuf::new(), &mut |_, node| {
            if let Node::Symlink(link) = node
                && link.target().is_absolute()
            {
                targets.insert(link.target());
            }
        });
        targets
    }

    pub fn has_file(&self, content: FileId) -> bool {
        self.entries.values().any(|node| match node {
            Node::Folder(tree) => tree.has_file(content),
            other => matches!(other, Node::File(file) if file.blob.id == content),
        })
    }

    pub(crate) fn meta(&self) -> &Meta {
        &self.meta
    }

    pub(crate) fn entries(&self) -> &BTreeMap<Name, Node> {
        &self.entries
    }

    /// The latest time in it, leaving out the far future.
    pub(crate) fn newest(&self) -> i64 {
        self.newest
    }

    /// Every file, depth first in the order of names.
    pub(crate) fn files(&self) -> Vec<(PathBuf, &File)> {
        let mut files = Vec::new();
        self.visit(&mut PathBuf::new(), &mut |path, node| {
            if let Node::File(file) = node {
                files.push((path.to_owned(), file));
            }
        });
        files
    }

    /// Each distinct content with the first path that has it, in the order of `files`.
    pub(crate) fn blobs(&self) -> Vec<(PathBuf, Blob)> {
        let mut seen = HashSet::new();
        let blobs = self.files().into_iter().map(|(path, file)| (path, file.blob));
        blobs.filter(|(_, blob)| seen.insert(*blob)).collect()
    }

    fn visit<'a>(&'a self, path: &mut PathBuf, visitor: &mut impl FnMut(&Path, &'a Node)) {
        for (name, node) in &self.entries {
            path.push(name);
            visitor(path, node);
            if let Node::Folder(tree) = node {
                tree.visit(path, visitor);
            }
            path.pop();
        }
    }

    /// The digest covers subfolders by their digests, and a listing spells them out.
    fn write_with(&self, write_folder: fn(&Tree, &mut Vec<u8>), out: &mut Vec<u8>) {
        self.meta.write(out);
        self.entries.len().write(out);
        for (name, node) in &self.entries {
            name.write(out);
            node.write(write_folder, out);
        }
    }

    fn write_nested(&self, out: &mut Vec<u8>) {
        self.write_with(Self::write_nested, out);
    }

    fn read_nested(input: &mut &[u8], depth: usize) -> Decoded<Arc<Self>> {
        ensure(depth <= MAX_DEPTH, "nests its folders too deeply")?;
        let meta = Meta::read(input)?;
        let entries = codec::read_map(input, |input| Node::read(input, depth))?;
        Ok(Self::new(meta, entries))
    }
}

impl Field for Arc<Tree> {
    fn write(&self, out: &mut Vec<u8>) {
        self.write_nested(out);
    }

    fn read(input: &mut &[u8]) -> Decoded<Self> {
        Tree::read_nested(input, 0)
    }
}

impl Record for Arc<Tree> {
    const TAG: &'static str = "mlb listing 1\n";
}
