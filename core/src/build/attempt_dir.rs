//! The scratch folders of one attempt at a step, and the mounts of its trees.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use mlb_store::{Checkout, MetadataLayer, Tree};

use super::Job;
use crate::sandbox::{Confinement, Layers, Mount, OUTPUT, Source};

pub(super) struct AttemptDir<'a> {
    pub(super) path: &'a Path,
    pub(super) confinement: Confinement,
}

impl AttemptDir<'_> {
    pub(super) fn folder(&self, name: &str, mode: u32) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        // Among a failed step's remains, it is there.
        if path.is_dir() {
            return Ok(path);
        }
        fs::create_dir(&path)?;
        // The caller's umask must not reach the step.
        fs::set_permissions(&path, PermissionsExt::from_mode(mode))?;
        Ok(path)
    }

    pub(super) fn empty(&self, name: &str, mode: u32, target: &str) -> io::Result<Mount> {
        Ok(Mount::new(target, Source::Writable(self.folder(name, mode)?)))
    }

    /// The step sees `wanted`, or without that, the checkout as it is.
    pub(super) fn layers(
        &self,
        name: &str,
        checkout: &Checkout,
        wanted: Option<Arc<Tree>>,
    ) -> io::Result<Layers> {
        let metadata_layer = match (self.confinement, wanted) {
            (Confinement::Namespaces, wanted) => {
                wanted.map(|wanted| MetadataLayer::over(&checkout.path, &wanted)).transpose()?
            }
            (Confinement::None, Some(wanted)) => Some(MetadataLayer::whole(&wanted)),
            (Confinement::None, None) => Some(MetadataLayer::as_checked_out(&checkout.tree)),
        };
        let spare = self.path.join(name.replace('/', "-"));
        let file = spare.with_extension("dressing");
        let metadata_layer = metadata_layer
            .map(|metadata_layer| metadata_layer.save(&file).map(|()| file))
            .transpose()?;
        Ok(Layers {
            checkout: checkout.path.clone(),
            metadata_layer,
            upper: self.folder(name, 0o755)?,
            spare,
        })
    }
}

impl Job<'_> {
    /// `$out`, unless that is the root; then the inputs, and their other names.
    pub(super) fn tree_mounts(
        &self,
        attempt_dir: &AttemptDir,
        wanted: impl Fn(&Arc<Tree>) -> Option<Arc<Tree>>,
    ) -> io::Result<Vec<Mount>> {
        let view = &self.step.view;
        let mount = |name: &str, place: &str, checkout: &Checkout| {
            io::Result::Ok(Mount::new(
                place,
                Source::Tree(attempt_dir.layers(name, checkout, wanted(&checkout.tree))?),
            ))
        };
        let mut mounts = Vec::new();
        match &self.materials.base {
            _ if view.is_image() => {}
            Some(base) => mounts.push(mount(OUTPUT, &view.place, base)?),
            None => mounts.push(attempt_dir.empty(OUTPUT, 0o755, &view.place)?),
        }
        for input in &self.materials.inputs {
            let name = format!("input-{:.16}", mlb_store::FileId::of(input.place.as_bytes()));
            mounts.push(mount(&name, &input.place, &input.checkout)?);
        }
        let aliases = view.aliases.iter();
        mounts
            .extend(aliases.map(|(alias, place)| Mount::new(alias, Source::Symlink(place.into()))));
        Ok(mounts)
    }
}
