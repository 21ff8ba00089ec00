//! What the source of a `COPY` stands for in a tree.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_fetchers::PathPattern;
use mlb_store::{Last, Node, Tree};

pub(crate) struct Selected {
    /// As the pattern names it.
    pub(crate) path: PathBuf,
    /// Where that leads.
    pub(crate) real: PathBuf,
    pub(crate) node: Node,
}

/// Symlinks are followed inside the tree. One that leads nowhere stands for itself.
pub(crate) fn select(tree: &Arc<Tree>, pattern: &PathPattern) -> Vec<Selected> {
    let names_in = |folder: &Path| match tree.follow(folder) {
        Some((_, Node::Folder(folder))) => {
            folder.children().map(|(name, _)| name.to_owned()).collect()
        }
        _ => Vec::new(),
    };
    let found = pattern.expand(names_in).into_iter().filter_map(|path| {
        let (real, node) = tree.follow(&path).or_else(|| {
            let real = tree.resolve(&path, Last::Keep).ok()?;
            tree.at(&real).map(|node| (real, node))
        })?;
        Some(Selected { path, real, node })
    });
    found.collect()
}
