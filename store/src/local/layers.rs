//! Where the files of a tree are. Mostly they are one folder in the store. But a small change to a
//! large tree is only a layer over that tree's folder, and with `--lazy` the lowest layer may still be
//! on a remote.

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Store;
use crate::format::tree::{File, Node};
use crate::{Cancel, Result, Tree, TreeId};

/// The files of a tree on a remote, which are fetched when they are read.
pub trait LazyFiles: Debug + Send + Sync {
    /// Up to `len` bytes of a file, checked against its digest.
    fn read(&self, file: &File, offset: u64, len: u64, cancel: &Cancel) -> Result<Vec<u8>>;

    /// A checked copy of a file, which lasts as long as this process. An error names its `path`.
    fn copy_of(&self, file: &File, path: &Path) -> Result<PathBuf>;

    /// Starts to fetch these ranges of files, in this order.
    fn fetch_ahead(&self, reads: &[(File, Range<u64>)]);

    /// Puts the whole tree into the store.
    fn download(&self, store: &Store) -> Result<Checkout>;

    /// Why a copy could not be made, if so. Whatever asked for it may have taken the file for absent.
    fn failure(&self) -> Option<String>;
}

#[derive(Clone, Debug)]
pub enum Files {
    Folder(PathBuf),
    Lazy(Arc<dyn LazyFiles>),
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub tree: Arc<Tree>,
    pub files: Files,
}

/// A tree whose files can be read.
#[derive(Clone, Debug)]
pub struct Checkout {
    pub tree: Arc<Tree>,
    /// The lowest comes first. Merged as by overlayfs, they have all of the tree, and perhaps more.
    pub(super) layers: Arc<[Layer]>,
}

/// What overlayfs shows for these layers, of which there must be one at least.
pub(super) fn merged(layers: &[Layer]) -> Arc<Tree> {
    layers[1..].iter().fold(layers[0].tree.clone(), |lower, upper| lower.under(&upper.tree))
}

impl Checkout {
    pub fn new(tree: Arc<Tree>, files: Files) -> Self {
        Self { layers: [Layer { tree: tree.clone(), files }].into(), tree }
    }

    pub fn in_folder(tree: Arc<Tree>, folder: PathBuf) -> Self {
        Self::new(tree, Files::Folder(folder))
    }

    /// The lowest comes first.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The folder that holds just this tree, if there is one. [`Store::folder_of`] makes one.
    pub fn folder(&self) -> Option<&Path> {
        match &*self.layers {
            [Layer { tree, files: Files::Folder(folder) }] if *tree == self.tree => Some(folder),
            _ => None,
        }
    }

    /// The folders of the layers that are here, lowest first.
    pub fn folders(&self) -> Vec<PathBuf> {
        let folder = |layer: &Layer| match &layer.files {
            Files::Folder(folder) => Some(folder.clone()),
            Files::Lazy(_) => None,
        };
        self.layers.iter().filter_map(folder).collect()
    }

    pub fn lazy_files(&self) -> Option<&Arc<dyn LazyFiles>> {
        match &self.layers[0].files {
            Files::Lazy(files) => Some(files),
            Files::Folder(_) => None,
        }
    }

    /// The ids of its layers' trees, from which a similar tree can link files.
    pub fn layer_ids(&self) -> impl Iterator<Item = TreeId> {
        self.layers.iter().map(|layer| layer.tree.id())
    }

    /// A path at which a file of the tree can be read.
    pub fn locate(&self, path: &Path) -> io::Result<PathBuf> {
        if let Some(folder) = self.folder() {
            return Ok(folder.join(path));
        }
        let absent =
            || io::Error::new(io::ErrorKind::NotFound, format!("{} is not a file", path.display()));
        let Some((real, Node::File(file))) = self.tree.follow(path) else { return Err(absent()) };
        let layer = self.layers.iter().rfind(|layer| layer.tree.at(&real).is_some());
        match &layer.ok_or_else(absent)?.files {
            Files::Folder(folder) => Ok(folder.join(real)),
            Files::Lazy(files) => Ok(files.copy_of(&file, path)?),
        }
    }

    /// Says that these files are about to be read whole.
    pub(super) fn fetch_ahead(&self, files: &[(PathBuf, &File)]) {
        if let Some(lazy) = self.lazy_files() {
            let is_lazy = |(path, file): &&(PathBuf, &File)| {
                self.layers[0].tree.at(path) == Some(Node::File((*file).clone()))
            };
            let whole = |(_, file): &(_, &File)| ((*file).clone(), 0..file.blob.size);
            lazy.fetch_ahead(&Vec::from_iter(files.iter().filter(is_lazy).map(whole)));
        }
    }

    /// The folder at a path in the tree. Symlinks are followed.
    pub fn subfolder(&self, path: &Path) -> Option<Self> {
        let (real, Node::Folder(tree)) = self.tree.follow(path)? else { return None };
        let mut layers = Vec::new();
        for layer in self.layers.iter() {
            match real.ancestors().find_map(|path| Some((path == real, layer.tree.at(path)?)))? {
                (true, Node::Folder(tree)) => {
                    let files = match &layer.files {
                        Files::Folder(folder) => Files::Folder(folder.join(&real)),
                        lazy => lazy.clone(),
                    };
                    layers.push(Layer { tree, files });
                }
                (false, Node::Folder(_)) => {}
                // What is no folder hides all that is below it.
                _ => layers.clear(),
            }
        }
        Some(Self { tree, layers: layers.into() })
    }
}
