//! Symlinks in the store that lead from an upstream digest to a tree with that content.

use std::path::Path;

use fs_err as fs;
use mlb_store::{Checkout, Presence, Store};

use crate::error::Result;

/// Leaves a symlink with this `name` in the store, which leads to a path `inside` a checkout.
pub(super) fn remember_tree(
    store: &Store,
    name: &str,
    checkout: &Checkout,
    inside: &Path,
) -> Result<()> {
    let pointer = store.upstream_path(name)?;
    // A tree that is read lazily has no files here to find again.
    let Some(folder) = checkout.folder() else { return Ok(()) };
    let in_store = folder.strip_prefix(store.root()).unwrap_or(folder);
    // A pointer is only a hint, and another process may be writing the same one.
    let _ = fs::remove_file(&pointer);
    let _ = fs::os::unix::fs::symlink(Path::new("..").join(in_store).join(inside), &pointer);
    Ok(())
}

/// The checkout that a pointer leads to, if it is whole.
pub(super) fn recall(store: &Store, name: &str) -> Result<Option<Checkout>> {
    let target = store.upstream_path(name)?.read_link().unwrap_or_default();
    let Some(tree) = target.file_name().and_then(|it| it.to_str()?.parse().ok()) else {
        return Ok(None);
    };
    Ok(if let Presence::Whole(checkout) = store.checkout(tree)? { Some(checkout) } else { None })
}
