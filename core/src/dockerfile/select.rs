//! Finds the files in a tree that the source of a `COPY` matches.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_fetchers::PathPattern;
use mlb_store::{Last, Node, Tree};

pub(crate) struct Selected {
    /// The path that matched the pattern.
    pub(crate) path: PathBuf,
    /// The same path with its symlinks resolved.
    pub(crate) real: PathBuf,
    pub(crate) node: Node,
}

/// Follows symlinks inside the tree. A dangling symlink is selected as the link itself.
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
