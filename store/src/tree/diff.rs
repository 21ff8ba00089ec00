//! The paths in which two trees differ.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::{Meta, Node, Tree};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    Added,
    Removed,
    /// The entry's content or kind differs.
    Changed,
    /// The entry's mode, owner or xattrs differ.
    Mode,
    /// Only the entry's modification time differs.
    Time,
}

impl Difference {
    pub fn name(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Removed => "removed",
            Self::Changed => "changed",
            Self::Mode => "mode",
            Self::Time => "time",
        }
    }
}

impl Tree {
    /// Lists what differs from `before`, sorted by path. A folder's new time is left out if a
    /// change inside the folder explains it.
    pub fn differences(&self, before: &Self) -> Vec<(PathBuf, Difference)> {
        let mut found = Vec::new();
        folders(Path::new(""), before, self, &mut found);
        found
    }
}

type Found = Vec<(PathBuf, Difference)>;

fn of_meta(old: &Meta, new: &Meta) -> Option<Difference> {
    let is_only_time = *old == Meta { mtime: old.mtime, ..new.clone() };
    (old != new).then_some(if is_only_time { Difference::Time } else { Difference::Mode })
}

fn folders(path: &Path, old: &Tree, new: &Tree, found: &mut Found) {
    if old == new {
        return;
    }
    let start = found.len();
    let names: BTreeSet<_> = old.children().chain(new.children()).map(|(name, _)| name).collect();
    for name in names {
        entries(path.join(name), old.child(name), new.child(name), found);
    }
    let own = of_meta(old.meta(), new.meta());
    if let Some(own) = own.filter(|own| *own == Difference::Mode || found.len() == start) {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        found.insert(start, (path.to_owned(), own));
    }
}

fn entries(path: PathBuf, old: Option<&Node>, new: Option<&Node>, found: &mut Found) {
    let difference = match (old, new) {
        (Some(Node::Folder(old)), Some(Node::Folder(new))) => {
            return folders(&path, old, new, found);
        }
        (Some(old), Some(new)) if old == new => return,
        (Some(old), Some(new)) => {
            let is_same_content = match (old, new) {
                (Node::File(old), Node::File(new)) => old.blob == new.blob,
                (Node::Symlink(old), Node::Symlink(new)) => old.target == new.target,
                _ => false,
            };
            match is_same_content {
                true => of_meta(old.meta(), new.meta()).unwrap_or(Difference::Mode),
                false => Difference::Changed,
            }
        }
        (Some(Node::Folder(only)), None) | (None, Some(Node::Folder(only)))
            if !only.entries().is_empty() =>
        {
            return only.children().for_each(|(name, node)| {
                entries(path.join(name), old.and(Some(node)), new.and(Some(node)), found);
            });
        }
        (Some(_), None) => Difference::Removed,
        (None, _) => Difference::Added,
    };
    found.push((path, difference));
}
