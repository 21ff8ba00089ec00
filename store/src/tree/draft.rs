//! A tree that is being edited in memory. Only the folders on the way to an edit are copied.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::format::tree::{EPOCH, MAX_DEPTH, Meta, Name, Node};

use crate::{Error, Result, Tree};

/// The longest path in a tree. It leaves room for the store's own path within the kernel's limit.
pub(crate) const MAX_PATH: usize = 3500;
/// How many symlinks one path may lead through, as in Linux.
const MAX_LINKS: u32 = 40;

#[derive(Clone)]
pub struct Draft {
    pub meta: Meta,
    entries: BTreeMap<Name, Entry>,
}

#[derive(Clone)]
enum Entry {
    Open(Draft),
    Closed(Node),
}

#[derive(Clone, Copy)]
pub enum Found<'a> {
    Folder,
    Leaf(&'a Node),
}

/// Whether to follow a symlink that is a path's last component.
#[derive(Clone, Copy, PartialEq)]
pub enum Last {
    Follow,
    Keep,
}

pub(crate) fn refuse(path: &Path, why: impl Into<String>) -> Error {
    let start: String = path.to_string_lossy().chars().take(200).collect();
    Error::Unstorable { path: start.into(), why: why.into() }
}

pub(crate) fn check_depth(path: &Path, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        let why = format!("folders may nest {MAX_DEPTH} deep at most; exclude it");
        return Err(Error::Unstorable { path: path.iter().take(4).collect(), why });
    }
    Ok(())
}

pub(crate) fn name_of(path: &Path) -> Result<Name> {
    Name::new(path.file_name().unwrap_or_default()).map_err(|_| Error::Unstorable {
        path: path.to_owned(),
        why: "its name is longer than 255 bytes; rename or exclude it".into(),
    })
}

fn parts(path: &Path) -> impl Iterator<Item = &OsStr> {
    let is_name = |part: &Component| !matches!(part, Component::RootDir | Component::CurDir);
    path.components().filter(is_name).map(Component::as_os_str)
}

fn check_length(path: &Path) -> Result<()> {
    if path.as_os_str().len() > MAX_PATH {
        return Err(refuse(path, format!("its path is longer than {MAX_PATH} bytes")));
    }
    check_depth(path, parts(path).count())
}

/// The names in a path. Like tar, this takes an absolute path as a relative one.
fn names(path: &Path) -> Result<Vec<Name>> {
    check_length(path)?;
    let name = |part: &OsStr| match part == ".." {
        true => Err(refuse(path, "its path leads out of the tree")),
        false => name_of(Path::new(part)),
    };
    parts(path).map(name).collect()
}

/// Follows symlinks as the kernel would with the tree as `/`. Missing components are kept.
fn resolve<'a>(
    path: &Path,
    last: Last,
    leaf_at: impl Fn(&Path) -> Option<&'a Node>,
) -> Result<PathBuf> {
    let stacked = |path: &Path| -> Vec<OsString> {
        parts(path).map(OsStr::to_owned).collect::<Vec<_>>().into_iter().rev().collect()
    };
    let (mut real, mut pending, mut links) = (PathBuf::new(), stacked(path), 0);
    while let Some(part) = pending.pop() {
        if part == ".." {
            real.pop();
            continue;
        }
        real.push(part);
        check_length(&real)?;
        let is_kept = pending.is_empty() && last == Last::Keep;
        if let (Some(Node::Symlink(link)), false) = (leaf_at(&real), is_kept) {
            links += 1;
            if links > MAX_LINKS {
                return Err(refuse(path, "its symlinks form a loop"));
            }
            real.pop();
            if link.target().is_absolute() {
                real.clear();
            }
            pending.extend(stacked(link.target()));
        }
    }
    Ok(real)
}

impl Tree {
    /// The entry at a path, with no symlink followed. The empty path gives `None`.
    fn entry(&self, path: &Path) -> Option<&Node> {
        let mut parts = parts(path);
        let first = self.entries().get(parts.next()?)?;
        parts.try_fold(first, |node, part| node.as_folder()?.entries().get(part))
    }

    /// The entry at a path, with no symlink followed. The empty path gives the tree itself.
    pub fn at(self: &Arc<Self>, path: &Path) -> Option<Node> {
        match parts(path).next() {
            None => Some(Node::Folder(self.clone())),
            Some(_) => self.entry(path).cloned(),
        }
    }

    /// The relative path without symlinks that a path leads to. It never leads out of the tree.
    pub fn resolve(&self, path: &Path, last: Last) -> Result<PathBuf> {
        resolve(path, last, |path| self.entry(path))
    }

    /// Follows symlinks, and gives the real path and the entry there.
    pub fn follow(self: &Arc<Self>, path: &Path) -> Option<(PathBuf, Node)> {
        let real = self.resolve(path, Last::Follow).ok()?;
        self.at(&real).map(|node| (real, node))
    }
}

impl Default for Draft {
    fn default() -> Self {
        Self { meta: Meta::plain(0o755, EPOCH), entries: BTreeMap::new() }
    }
}

impl Draft {
    pub fn of(tree: &Tree) -> Self {
        let closed = |(name, node): (&Name, &Node)| (name.clone(), Entry::Closed(node.clone()));
        Self { meta: tree.meta().clone(), entries: tree.entries().iter().map(closed).collect() }
    }

    pub fn names(&self) -> impl Iterator<Item = &Path> {
        self.entries.keys().map(Name::as_ref)
    }

    /// What is at a path, with no symlink followed.
    pub fn get(&self, path: &Path) -> Option<Found<'_>> {
        let (mut folder, mut parts) = (self, parts(path));
        while let Some(part) = parts.next() {
            match folder.entries.get(part)? {
                Entry::Open(inner) => folder = inner,
                Entry::Closed(node) => {
                    let node =
                        parts.try_fold(node, |node, part| node.as_folder()?.entries().get(part))?;
                    return Some(node.as_folder().map_or(Found::Leaf(node), |_| Found::Folder));
                }
            }
        }
        Some(Found::Folder)
    }

    pub fn is_folder(&self, path: &Path) -> bool {
        matches!(self.get(path), Some(Found::Folder))
    }

    pub fn leaf(&self, path: &Path) -> Option<&Node> {
        match self.get(path)? {
            Found::Leaf(node) => Some(node),
            Found::Folder => None,
        }
    }

    /// See [`Tree::resolve`].
    pub fn resolve(&self, path: &Path, last: Last) -> Result<PathBuf> {
        resolve(path, last, |path| self.leaf(path))
    }

    /// Opens a folder for editing. Missing folders on the way are created with the metadata `made`.
    pub fn folder(&mut self, path: &Path, made: &Meta) -> Result<&mut Self> {
        self.reach(path, &names(path)?, made)
    }

    /// Puts an entry at a path, in place of any other. Missing parents get the metadata `made`.
    pub fn put(&mut self, path: &Path, node: Node, made: &Meta) -> Result<()> {
        let mut names = names(path)?;
        let name = names.pop().ok_or_else(|| refuse(path, "it has no name"))?;
        check_depth(path, names.len() + node.as_folder().map_or(0, |tree| tree.depth() + 1))?;
        self.reach(path, &names, made)?.entries.insert(name, Entry::Closed(node));
        Ok(())
    }

    pub fn remove(&mut self, path: &Path) -> Result<()> {
        if let (Some(_), Some(parent), Some(name)) =
            (self.get(path), path.parent(), path.file_name())
        {
            self.folder(parent, &Meta::plain(0o755, EPOCH))?.entries.remove(name);
        }
        Ok(())
    }

    pub fn finish(self) -> Arc<Tree> {
        let node = |entry| match entry {
            Entry::Open(folder) => Node::Folder(folder.finish()),
            Entry::Closed(node) => node,
        };
        let entries = self.entries.into_iter().map(|(name, entry)| (name, node(entry)));
        Tree::new(self.meta, entries.collect())
    }

    fn reach(&mut self, path: &Path, names: &[Name], made: &Meta) -> Result<&mut Self> {
        let mut folder = self;
        for name in names {
            let new = || Entry::Open(Self { meta: made.clone(), entries: BTreeMap::new() });
            let entry = folder.entries.entry(name.clone()).or_insert_with(new);
            if let Entry::Closed(Node::Folder(tree)) = entry {
                *entry = Entry::Open(Self::of(tree));
            }
            folder = match entry {
                Entry::Open(inner) => inner,
                Entry::Closed(_) => {
                    return Err(refuse(path, "its path leads through a symlink or a file"));
                }
            };
        }
        Ok(folder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::tree::Symlink;

    #[test]
    fn symlinks_never_lead_out_of_the_tree() {
        let (mut draft, plain) = (Draft::default(), Meta::plain(0o755, EPOCH));
        for (path, target) in
            [("a/up", "../../.."), ("a/abs", "/b/c"), ("b/c", "d"), ("loop", "loop")]
        {
            let link = Node::Symlink(Symlink::plain(Path::new(target), EPOCH));
            draft.put(Path::new(path), link, &plain).unwrap();
        }
        let tree = draft.finish();
        let real = |path, last| tree.resolve(Path::new(path), last).ok();
        assert_eq!(real("/a/up/etc/passwd", Last::Keep), Some("etc/passwd".into()));
        assert_eq!(real("a/abs", Last::Follow), Some("b/d".into()));
        assert_eq!(real("a/abs", Last::Keep), Some("a/abs".into()));
        assert_eq!(real("a/abs/../x", Last::Keep), Some("b/x".into()));
        assert_eq!(real("loop/x", Last::Keep), None);
    }
}
