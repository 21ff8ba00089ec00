//! Building a tree from a stream of entries, as an archive or git gives them. Contents go to
//! numbered files and names only to memory, so no entry can write outside the tree.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use rayon::prelude::*;

use super::Store;
use super::snapshot::{check_depth, name_of};
use crate::format::tree::{Blob, EPOCH, File, Meta, Name, Node, Symlink};
use crate::{Cancel, Checkout, Error, FileId, Result, Scratch, Tree, TreeId, content, fsutil};

/// A CUDA toolkit has some 20,000 entries and 10 GiB.
const MAX_ENTRIES: u64 = 4_000_000;
const MAX_BYTES: u64 = 256 << 30;
/// It leaves room for the store's own path within the kernel's limit.
const MAX_PATH: usize = 3500;

#[derive(Default)]
struct Folder(BTreeMap<Name, Entry>);

enum Entry {
    Folder(Folder),
    Leaf(Node),
}

enum Content {
    /// In scratch space, from where it can be moved.
    Owned(PathBuf),
    Borrowed(PathBuf),
}

pub struct Import<'a> {
    store: &'a Store,
    cancel: &'a Cancel,
    scratch: Scratch,
    root: Folder,
    contents: HashMap<Blob, Content>,
    buffer: Vec<u8>,
    entries: u64,
    bytes: u64,
}

fn refuse(path: &Path, why: impl Into<String>) -> Error {
    Error::Unstorable {
        path: path.to_string_lossy().chars().take(200).collect::<String>().into(),
        why: why.into(),
    }
}

/// The names in a path. Like tar, this takes an absolute path as a relative one.
fn names(path: &Path) -> Result<Vec<Name>> {
    if path.as_os_str().len() > MAX_PATH {
        return Err(refuse(path, format!("its path is longer than {MAX_PATH} bytes")));
    }
    let name = |component| match component {
        Component::Normal(name) => Some(name_of(Path::new(name))),
        Component::ParentDir => Some(Err(refuse(path, "its path leads out of the tree"))),
        _ => None,
    };
    let names: Vec<_> = path.components().filter_map(name).collect::<Result<_>>()?;
    check_depth(path, names.len())?;
    Ok(names)
}

impl<'a> Import<'a> {
    pub fn new(store: &'a Store, cancel: &'a Cancel) -> Result<Self> {
        let (root, contents) = Default::default();
        let buffer = vec![0; content::BLOCK as usize];
        Ok(Self {
            store,
            cancel,
            scratch: store.scratch()?,
            root,
            contents,
            buffer,
            entries: 0,
            bytes: 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.root.0.is_empty()
    }

    pub fn folder(&mut self, path: &Path) -> Result<()> {
        self.reach(path, &names(path)?).map(drop)
    }

    /// Reads exactly `size` bytes.
    pub fn file(
        &mut self,
        path: &Path,
        mode: u32,
        size: u64,
        content: &mut dyn Read,
    ) -> Result<()> {
        self.charge(path, size)?;
        let temporary = self.scratch.path().join(self.contents.len().to_string());
        let mut file = fs::File::create(&temporary)?;
        let mut hasher = blake3::Hasher::new();
        while hasher.count() < size {
            self.cancel.check()?;
            let block = &mut self.buffer[..content::BLOCK.min(size - hasher.count()) as usize];
            content.read_exact(block)?;
            file.write_all(block)?;
            fsutil::start_writeback(&file, hasher.count(), block.len());
            hasher.update(block);
        }
        let blob = Blob { id: FileId(hasher.finalize().into()), size };
        self.contents.entry(blob).or_insert(Content::Owned(temporary));
        self.leaf(path, Node::File(File::plain(blob, mode, EPOCH)))
    }

    /// Takes a file on the store's filesystem, and may move it.
    pub fn take_file(&mut self, path: &Path, mode: u32, from: &Path) -> Result<()> {
        self.file_at(path, mode, from, Content::Owned)
    }

    /// Takes a file that must stay where it is.
    pub fn copy_file(&mut self, path: &Path, mode: u32, from: &Path) -> Result<()> {
        self.file_at(path, mode, from, Content::Borrowed)
    }

    fn file_at(
        &mut self,
        path: &Path,
        mode: u32,
        from: &Path,
        held: fn(PathBuf) -> Content,
    ) -> Result<()> {
        let blob = content::hash_blob(from, fs::metadata(from)?.len())?;
        self.charge(path, blob.size)?;
        self.contents.entry(blob).or_insert_with(|| held(from.to_owned()));
        self.leaf(path, Node::File(File::plain(blob, mode, EPOCH)))
    }

    pub fn symlink(&mut self, path: &Path, target: &Path) -> Result<()> {
        let bytes = target.as_os_str().as_bytes();
        if bytes.is_empty() || bytes.len() > MAX_PATH || bytes.contains(&0) {
            return Err(refuse(path, "it is a symlink with an impossible target"));
        }
        self.leaf(path, Node::Symlink(Symlink::plain(target, EPOCH)))
    }

    /// Adds a copy of an earlier entry.
    pub fn hard_link(&mut self, path: &Path, original: &Path) -> Result<()> {
        let mut folder = Some(&self.root);
        let mut found = None;
        for name in names(original)? {
            found = folder.and_then(|folder| folder.0.get(&name));
            folder = match found {
                Some(Entry::Folder(inner)) => Some(inner),
                _ => None,
            };
        }
        let Some(Entry::Leaf(node)) = found else {
            return Err(refuse(path, "it is a hard link to something that is not in the tree"));
        };
        let node = node.clone();
        if let Node::File(file) = &node {
            self.charge(path, file.blob.size)?;
        }
        self.leaf(path, node)
    }

    pub fn finish(self, similar: &[TreeId]) -> Result<Checkout> {
        self.store.assemble(&self.root.into_tree(), similar, |gaps| {
            gaps.blobs.par_iter().try_for_each(|(path, blob)| match &self.contents[blob] {
                Content::Owned(from) => Ok(fs::rename(from, gaps.root.join(path))?),
                Content::Borrowed(from) => {
                    content::copy_verified(from, &gaps.root.join(path), *blob)
                }
            })
        })
    }

    /// Comes before the bytes are read, so that a huge entry is refused at once.
    fn charge(&mut self, path: &Path, size: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(size);
        if self.bytes > MAX_BYTES {
            return Err(refuse(path, format!("a source may hold {} GiB at most", MAX_BYTES >> 30)));
        }
        Ok(())
    }

    /// A later entry replaces an earlier one, as in tar.
    fn leaf(&mut self, path: &Path, node: Node) -> Result<()> {
        let mut names = names(path)?;
        let name = names.pop().ok_or_else(|| refuse(path, "it has no name"))?;
        self.reach(path, &names)?.0.insert(name, Entry::Leaf(node));
        Ok(())
    }

    /// Finds a folder, and makes those on the way to it.
    fn reach(&mut self, path: &Path, names: &[Name]) -> Result<&mut Folder> {
        self.cancel.check()?;
        self.entries += 1;
        let mut folder = &mut self.root;
        for name in names {
            let entry = folder.0.entry(name.clone()).or_insert_with(|| {
                self.entries += 1;
                Entry::Folder(Folder::default())
            });
            folder = match entry {
                Entry::Folder(inner) => inner,
                Entry::Leaf(_) => {
                    return Err(refuse(path, "its path leads through a symlink or a file"));
                }
            };
        }
        if self.entries > MAX_ENTRIES {
            return Err(refuse(path, format!("a source may hold {MAX_ENTRIES} entries at most")));
        }
        Ok(folder)
    }
}

impl Folder {
    fn into_tree(self) -> Arc<Tree> {
        let node = |entry| match entry {
            Entry::Folder(folder) => Node::Folder(folder.into_tree()),
            Entry::Leaf(node) => node,
        };
        Tree::new(
            Meta::plain(0o755, EPOCH),
            self.0.into_iter().map(|(name, entry)| (name, node(entry))).collect(),
        )
    }
}
