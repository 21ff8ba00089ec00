//! Laying out a tree for a step: the overlay's lower layers, or what a copy is made from.

use std::sync::Arc;

use mlb_store::{
    Checkout, Draft, EPOCH, File, Files, KeptMetadata, Layer, Meta, MetadataLayer, Node, Owners,
    Tree,
};

use super::attempt_dir::AttemptDir;
use super::build::Build;
use super::lazy::LazyMount;
use super::tree_mode::TreeMode;
use crate::error::Failure;
use crate::sandbox::{Layers, Lower, Mount, Source};

/// A tree as a step is to see it.
pub(super) struct Shown<'a> {
    pub(super) checkout: &'a Checkout,
    pub(super) place: &'a str,
    pub(super) owners: Owners,
    /// What is mounted inside it, if it is the root.
    pub(super) mounts: Option<&'a [Mount]>,
}

impl<'a> Shown<'a> {
    pub(super) fn at(place: &'a str, checkout: &'a Checkout, owners: Owners) -> Self {
        Self { checkout, place, owners, mounts: None }
    }
}

impl Build<'_> {
    /// The layers that let a step write over a tree. What it writes goes to the folder `name`.
    pub(super) fn layers(
        &self,
        attempt_dir: &AttemptDir,
        name: &str,
        Shown { checkout, place, owners, mounts }: Shown,
    ) -> Result<Layers, Failure> {
        if attempt_dir.tree_mode != TreeMode::Overlay {
            let folders = self.store.downloaded(checkout)?.folders();
            let mut tree = owners.given_to(&checkout.tree);
            if owners != Owners::AsStored {
                tree = attempt_dir.tree_mode.shown(tree);
            }
            let lower = folders.into_iter().map(Lower::Folder).collect();
            return Ok(attempt_dir.layers(name, lower, Some(MetadataLayer::whole(&tree)))?);
        }
        let (mut lower, mut in_plain_folders) = (Vec::new(), Vec::new());
        for (number, Layer { tree, files }) in checkout.layers().iter().enumerate() {
            let folder = match files {
                Files::Folder(folder) => folder,
                Files::Lazy(files) => {
                    let reader = (self.runner.tiers, &self.spec.subject.label);
                    let mount = LazyMount::new(reader, self.ids(), (tree, files), place, owners)?;
                    lower.push(Lower::Served(self.lazy_mounts.add(mount)));
                    continue;
                }
            };
            lower.push(Lower::Folder(folder.clone()));
            if owners == Owners::AsStored {
                continue;
            }
            let ids = format!("{:?} {}", self.ids(), self.has_one_id());
            let Some(mut kept) = self.store.kept_metadata((tree, folder), owners, &ids)? else {
                continue;
            };
            if !KeptMetadata::has_true_folders() {
                in_plain_folders.push(kept.entries.clone());
            }
            let to_write = (!kept.is_written).then(|| {
                if !KeptMetadata::has_true_folders() {
                    kept.entries = kept.entries.in_plain_folders();
                }
                let file = attempt_dir.spare(name).with_extension(format!("entries{number}"));
                kept.entries.save(&file).map(|()| (file, folder.clone()))
            });
            lower.push(Lower::Metadata { folder: kept.folder, to_write: to_write.transpose()? });
        }
        let wanted = match mounts {
            Some(mounts) => with_mount_points(&checkout.tree, mounts)?,
            None => checkout.tree.clone(),
        };
        let top = MetadataLayer::on_top(checkout, &wanted, owners, &in_plain_folders);
        Ok(attempt_dir.layers(name, lower, Some(top))?)
    }
}

/// An image's tree with the files and folders that `mounts` need to be mounted on. They lie in a
/// lower layer of the overlay, and so stay out of the output.
pub(super) fn with_mount_points(tree: &Tree, mounts: &[Mount]) -> Result<Arc<Tree>, Failure> {
    let (mut draft, made) = (Draft::of(tree), Meta::plain(0o755, EPOCH));
    let kernels = ["/dev", "/proc", "/sys"].map(Mount::empty);
    let in_image = mounts.iter().filter(|mount| !mount.target.starts_with("/dev"));
    for Mount { target, source, .. } in kernels.iter().chain(in_image) {
        if let Source::Symlink(to) = source {
            draft.put(target, Node::Symlink(mlb_store::Symlink::plain(to, EPOCH)), &made)?;
            continue;
        }
        let is_folder = source.is_folder();
        if is_folder && !draft.is_folder(target) {
            draft.remove(target)?;
            draft.folder(target, &made)?;
        } else if !is_folder && !matches!(draft.leaf(target), Some(Node::File(_))) {
            let blob = mlb_store::Blob { id: mlb_store::FileId::of(b""), size: 0 };
            draft.put(target, Node::File(File::plain(blob, 0o644, EPOCH)), &made)?;
        }
    }
    Ok(draft.finish())
}
