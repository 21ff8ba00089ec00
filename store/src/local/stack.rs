//! Storing a small change to a large tree at the cost of the change.
//!
//! Such a tree has no folder until one is asked for. It has a *stack*: a record that names other trees
//! of the store as its layers, and what it lacks of them. Each layer is kept and checked like any tree.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use fs_err as fs;
use rayon::prelude::*;

use super::layers::{Checkout, Layer, merged};
use super::{Area, Durability, Gaps, Store};
use crate::format::codec::Record;
use crate::format::patch::{Patch, should_merge};
use crate::format::stack::Stack;
use crate::format::tree::{FAR_FUTURE, File, Node};
use crate::fsutil::if_found;
use crate::{Error, Presence, Result, Tree, TreeId, content, crash_point};

/// Linking a tree with fewer entries takes no longer than starting a sandbox, so it gets a folder at once.
const LEAST_STACKED: u64 = 1000;

impl Store {
    pub(super) fn stack_of(&self, id: TreeId) -> Result<Option<Stack>> {
        let bytes = if_found(fs::read(self.path(Area::Stacks, id)))?;
        Ok(bytes.and_then(|bytes| Stack::decode(&bytes).ok()).filter(|it| !it.layers.is_empty()))
    }

    /// The trees that hold a tree's files in this store, lowest first: itself if it has a folder, or else its layers.
    pub fn layers_of(&self, id: TreeId) -> Vec<TreeId> {
        let stack = self.stack_of(id).ok().flatten().filter(|_| self.unchecked_path(id).is_none());
        stack.map_or(vec![id], |stack| stack.layers)
    }

    /// The tree that a stack lies over. A tree that has a folder of its own has none.
    pub fn lowest_layer_of(&self, id: TreeId) -> Option<TreeId> {
        Some(self.layers_of(id)[0]).filter(|lowest| *lowest != id)
    }

    /// Whether the store has a tree's listing or stack. Nothing is checked.
    pub fn has_record_of(&self, id: TreeId) -> bool {
        [Area::Listings, Area::Stacks].into_iter().any(|area| self.path(area, id).exists())
    }

    /// A tree's listing, whether it has a folder or a stack. Its files are not checked.
    pub fn tree(&self, id: TreeId) -> Result<Option<Arc<Tree>>> {
        if let Some(tree) = self.listing(id)? {
            return Ok(Some(tree));
        }
        let Some(stack) = self.stack_of(id)? else { return Ok(None) };
        Ok(self.listing_of(&stack)?.filter(|tree| tree.id() == id))
    }

    /// What a stack's layers come to, if all their listings are here.
    pub(super) fn listing_of(&self, stack: &Stack) -> Result<Option<Arc<Tree>>> {
        let listing = |id: &TreeId| Ok(self.listing(*id)?.or(self.lazy(*id).map(|it| it.tree)));
        let layers: Option<Vec<_>> = stack.layers.iter().map(listing).collect::<Result<_>>()?;
        let merged =
            layers.and_then(|it| it.into_iter().reduce(|lower, upper| lower.under(&upper)));
        Ok(merged.map(|tree| tree.without(&stack.removed)))
    }

    /// The trees that have a listing, a stack, or what is left of a folder.
    pub(super) fn stored_trees(&self) -> Result<BTreeSet<TreeId>> {
        let areas = [Area::Listings, Area::Stacks, Area::Checkouts].map(|area| self.ids_in(area));
        Ok(areas.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// Checks each layer of a tree's stack.
    pub(super) fn stacked_checkout(&self, id: TreeId) -> Result<Presence> {
        let Some(stack) = self.stack_of(id)? else { return Ok(Presence::Absent) };
        let mut layers = Vec::new();
        for layer in stack.layers {
            match self.unstacked_checkout(layer)? {
                Presence::Whole(checkout) => layers.extend_from_slice(checkout.layers()),
                lost => return Ok(lost),
            }
        }
        let tree = merged(&layers).without(&stack.removed);
        if tree.id() != id {
            return Ok(Presence::Absent);
        }
        let checkout = Checkout { tree, layers: layers.into() };
        // A stack that was made over a lazy tree may share inodes with that, now that it is here.
        let shares_inodes = |top: usize| {
            let layers = checkout.layers();
            has_twins(&layers[top].tree, &layers[0].tree, &merged(&layers[..=top]))
        };
        let is_unfit =
            checkout.lazy_files().is_none() && (1..checkout.layers.len()).any(shares_inodes);
        Ok(Presence::Whole(if is_unfit { self.flattened(&checkout)? } else { checkout }))
    }

    /// Puts `tree` into the store, as a layer over `base` if the two differ little. See [`Self::assemble`].
    pub(super) fn assemble_over(
        &self,
        base: &Checkout,
        tree: &Arc<Tree>,
        similar: &[TreeId],
        fill: impl FnOnce(&Gaps) -> Result<()>,
    ) -> Result<Checkout> {
        if *tree == base.tree {
            return Ok(base.clone());
        }
        let similar = similar.iter().flat_map(|id| self.layers_of(*id));
        let Some((below, patch)) = split(base, tree) else {
            let mut donors = Vec::from_iter(self.downloaded(base)?.layer_ids().chain(similar));
            // The first donor should have most of the files.
            if base.tree.entries_count() < tree.entries_count() / 2 {
                donors.rotate_left(base.layers().len());
            }
            return self.assemble(tree, &donors, fill);
        };
        tree.check_limits().map_err(Error::TooLarge)?;
        self.lease(tree.id())?;
        let donors = Vec::from_iter(base.layer_ids().skip(below.len()).chain(similar));
        let top = self.assemble(&patch.changed, &donors, fill)?;
        let checkout =
            Checkout { tree: tree.clone(), layers: [below, top.layers()].concat().into() };
        self.raise_format()?;
        crash_point("layer stored");
        let stack =
            Stack { layers: checkout.layer_ids().collect(), removed: patch.removed }.encode();
        self.note_growth(stack.len() as u64);
        self.write_file(&self.path(Area::Stacks, tree.id()), &stack, Durability::Synced)?;
        Ok(checkout)
    }

    /// The same tree, with nothing left on a remote.
    pub fn downloaded(&self, checkout: &Checkout) -> Result<Checkout> {
        let Some(lazy) = checkout.lazy_files() else { return Ok(checkout.clone()) };
        let whole = lazy.download(self)?;
        let mut layers = checkout.layers().to_vec();
        layers[0] = match whole.tree == layers[0].tree {
            true => whole.layers()[0].clone(),
            // The layer is a folder inside that tree.
            false => {
                let own = Checkout::new(layers[0].tree.clone(), layers[0].files.clone());
                self.flatten(&own.tree, &[whole.tree.id()], &own)?.layers()[0].clone()
            }
        };
        Ok(Checkout { tree: checkout.tree.clone(), layers: layers.into() })
    }

    /// The same tree as one folder.
    pub fn flattened(&self, checkout: &Checkout) -> Result<Checkout> {
        let checkout = self.downloaded(checkout)?;
        if checkout.folder().is_some() {
            return Ok(checkout);
        }
        self.flatten(&checkout.tree, &Vec::from_iter(checkout.layer_ids()), &checkout)
    }

    /// A folder that holds just the checkout's tree.
    pub fn folder_of(&self, checkout: &Checkout) -> Result<PathBuf> {
        let flat = self.flattened(checkout)?;
        Ok(flat.folder().map_or_else(|| self.checkout_path(flat.tree.id()), Into::into))
    }

    fn flatten(&self, tree: &Arc<Tree>, donors: &[TreeId], source: &Checkout) -> Result<Checkout> {
        self.assemble(tree, donors, |gaps| {
            gaps.blobs.par_iter().try_for_each(|(path, blob)| {
                content::copy_verified(&source.locate(path)?, &gaps.root.join(path), *blob)
            })
        })
    }
}

/// The layers of `base` that stay below a new one, and what that has to add to them. There are none
/// if the tree is better kept as one folder.
fn split<'a>(base: &'a Checkout, tree: &Tree) -> Option<(&'a [Layer], Patch)> {
    let is_lazy = base.lazy_files().is_some();
    if !is_lazy && base.tree.entries_count() < LEAST_STACKED {
        return None;
    }
    let mut below = base.layers();
    loop {
        let (top, lower) = below.split_last()?;
        let shown = merged(below);
        let patch = Patch::between(&shown, tree);
        let mut has_devices = false;
        // A device is never on disk, and so would hide nothing.
        patch.changed.each_leaf(&mut |node| has_devices |= node.is_device());
        // To merge with a lazy layer would mean to download it.
        let stays = (is_lazy && lower.is_empty())
            || !(should_merge(patch.entries_count(), top.tree.entries_count())
                || has_twins(&patch.changed, &shown, tree));
        // What a layer hides would take space for as long as the tree is kept.
        let hides_most = !is_lazy && tree.size() < shown.size() / 2;
        if stays && !has_devices && !hides_most {
            return Some((below, patch));
        }
        below = lower;
    }
}

/// Whether the `whole` tree has a file of its top `layer` in a layer `below` too. The two would share
/// an inode, and `cp` would take them for one.
fn has_twins(layer: &Tree, below: &Tree, whole: &Tree) -> bool {
    let (mut counts, later) = (HashMap::<&File, i64>::new(), below.next_time()..FAR_FUTURE);
    layer.each_leaf(&mut |node| match node {
        Node::File(file) if !later.contains(&file.meta.mtime) => {
            *counts.entry(file).or_default() += 1
        }
        _ => {}
    });
    if !counts.is_empty() {
        whole.each_leaf(&mut |node| {
            if let Node::File(file) = node {
                counts.get_mut(file).into_iter().for_each(|count| *count -= 1);
            }
        });
    }
    counts.values().any(|count| *count != 0)
}
