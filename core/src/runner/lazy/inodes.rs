//! Inode numbers for a tree's entries. A folder's entries get theirs when it is first looked into.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_store::{File, Node, Tree};

const ROOT: u64 = 1;
/// overlayfs sets the top bit of a number, and Node.js and awk then round it to a multiple of 2,048.
/// Numbers this far apart stay different, so that no program takes two files for one.
const SPACING: u64 = 4096;

fn number_at(position: usize) -> u64 {
    ROOT + position as u64 * SPACING
}

fn position_of(number: u64) -> usize {
    (number / SPACING) as usize
}

pub(super) struct Inode {
    pub(super) node: Node,
    pub(super) parent: u64,
    pub(super) name: Box<OsStr>,
    /// The positions of a folder's entries, which are in the order of their names.
    entries: Option<Range<usize>>,
}

pub(super) struct Inodes {
    all: Vec<Inode>,
    /// For each file with several names: how many it has, and the number that they share.
    linked: HashMap<File, (u32, Option<u64>)>,
}

impl Inodes {
    pub(super) fn of(tree: &Arc<Tree>) -> Self {
        let mut linked = HashMap::<File, (u32, _)>::new();
        tree.each_leaf(&mut |node| {
            if let Node::File(file @ File { link_label: Some(_), .. }) = node {
                linked.entry(file.clone()).or_default().0 += 1;
            }
        });
        let (node, name) = (Node::Folder(tree.clone()), Box::default());
        Self { all: vec![Inode { node, parent: ROOT, name, entries: None }], linked }
    }

    pub(super) fn get(&self, number: u64) -> &Inode {
        &self.all[position_of(number)]
    }

    pub(super) fn path_of(&self, number: u64) -> PathBuf {
        let Inode { parent, name, .. } = self.get(number);
        if number == ROOT { PathBuf::new() } else { self.path_of(*parent).join(&**name) }
    }

    /// The numbers of a folder's entries. Devices are left out, as they are in the store.
    pub(super) fn entries(&mut self, parent: u64) -> impl Iterator<Item = u64> + use<> {
        self.positions_in(parent).map(number_at)
    }

    fn positions_in(&mut self, parent: u64) -> Range<usize> {
        if let Some(known) = &self.get(parent).entries {
            return known.clone();
        }
        let (folder, first) = (self.get(parent).node.as_folder().cloned(), self.all.len());
        let entries = folder.iter().flat_map(|folder| folder.children());
        self.all.extend(entries.filter(|(_, node)| !node.is_device()).map(|(name, node)| Inode {
            node: node.clone(),
            parent,
            name: name.as_os_str().into(),
            entries: None,
        }));
        let positions = first..self.all.len();
        self.all[position_of(parent)].entries.insert(positions).clone()
    }

    pub(super) fn look_up(&mut self, parent: u64, name: &Path) -> Option<u64> {
        let positions = self.positions_in(parent);
        let entries = &self.all[positions.clone()];
        let found = entries.binary_search_by(|entry| (*entry.name).cmp(name.as_os_str()));
        Some(number_at(positions.start + found.ok()?))
    }

    /// The number that the kernel knows an entry by, and how many names that has.
    pub(super) fn identity(&mut self, number: u64) -> (u64, u32) {
        let linked = match &self.all[position_of(number)].node {
            Node::File(file) => self.linked.get_mut(file),
            _ => None,
        };
        linked.map_or((number, 1), |(count, first)| (*first.get_or_insert(number), *count))
    }
}
