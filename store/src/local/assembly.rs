//! The one way in which a tree enters the store: link what is already here, have the caller fill
//! the gaps, sync, rename, sync.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use fs_err as fs;
use rayon::prelude::*;

use super::checkout::{self, Scrutiny};
use super::{Area, Durability, Store, skeleton};
use crate::format::codec::Record;
use crate::format::tree::{Blob, File};
use crate::{Checkout, Result, Tree, TreeId, fsutil};

/// Up to this many files are synced one by one, which spares waiting for what others wrote.
const SYNC_SINGLY: usize = 32;

/// The contents that the store lacks. The caller writes each to `root/path`, and checks its digest.
pub(crate) struct Gaps<'a> {
    pub(crate) root: &'a Path,
    pub(crate) blobs: Vec<(&'a Path, Blob)>,
    /// A path under `root` for each content that is already there.
    pub(crate) present: &'a HashMap<Blob, &'a Path>,
}

type Entry<'a> = (PathBuf, &'a File);

impl Store {
    /// Puts `tree` into the store. The checkouts of `similar` trees give files without hashing.
    pub(crate) fn assemble(
        &self,
        tree: &Arc<Tree>,
        similar: &[TreeId],
        fill: impl FnOnce(&Gaps) -> Result<()>,
    ) -> Result<Checkout> {
        let id = tree.id();
        self.lease(id)?;
        let _lock = self.lock_tree(id)?;
        if self.listing(id)?.is_some() && self.audit(tree, Scrutiny::TrustSeal)?.is_clean() {
            return Ok(self.checkout_of(tree));
        }
        let scratch = self.scratch()?;
        let root = scratch.path().join("new");
        fs::create_dir(&root)?;
        skeleton::create(tree, &root)?;

        let files = skeleton::Files::of(tree);
        let linked = self.link_known(&files.distinct, &[&[id], similar].concat(), &root)?;
        let (mut present, mut new) = (HashMap::new(), Vec::new());
        for (entry, linked) in files.distinct.iter().zip(linked) {
            if linked {
                present.insert(entry.1.blob, entry.0.as_path());
            } else {
                new.push(entry);
            }
        }
        write_new(&new, &present, &root, fill)?;
        files.link(&root)?;
        skeleton::finish(tree, &root)?;
        sync_new(&new, &root)?;
        new.par_iter().try_for_each(|(path, file)| self.add_object(&root.join(path), file))?;

        let checkout = self.checkout_of(tree);
        if fs::exists(&checkout.path)? {
            fsutil::set_mode(&checkout.path, 0o755)?;
            fs::rename(&checkout.path, scratch.path().join("old"))?;
        }
        fsutil::with_parent(&checkout.path, || fs::rename(&root, &checkout.path))?;
        fsutil::sync_path(&self.area(Area::Checkouts))?;
        // Unlinking an old checkout moves change times, so that comes before the seal.
        drop(scratch);
        let listing = tree.encode();
        self.note_growth(
            listing.len() as u64 + new.iter().map(|(_, file)| file.blob.size).sum::<u64>(),
        );
        self.write_file(&self.path(Area::Listings, id), &listing, Durability::Synced)?;
        self.seal(id, SystemTime::now());
        Ok(checkout)
    }

    /// Links each file that the store already has, and says which those were. No inode is linked
    /// twice into one checkout, or tools would take two equal files for the same one.
    fn link_known(&self, files: &[Entry], donors: &[TreeId], root: &Path) -> Result<Vec<bool>> {
        let mut offers: HashMap<File, Vec<PathBuf>> =
            files.iter().map(|(_, file)| ((*file).clone(), Vec::new())).collect();
        let mut clean_donors = Vec::new();
        let mut seen = HashSet::new();
        for &donor in donors.iter().filter(|donor| seen.insert(**donor)) {
            if self.collect_offers(donor, &mut offers)? {
                clean_donors.push(donor);
            }
        }

        enum Source {
            Donor(PathBuf),
            Object,
            Nowhere,
        }
        let mut taken = HashSet::new();
        let mut source_of =
            |file| match (taken.insert(file), offers.get_mut(file).and_then(Vec::pop)) {
                (_, Some(path)) => Source::Donor(path),
                (true, None) => Source::Object,
                (false, None) => Source::Nowhere,
            };
        let sources: Vec<_> = files.iter().map(|(_, file)| source_of(*file)).collect();
        let linked = files.par_iter().zip(sources).map(|((path, file), source)| {
            let from = match source {
                Source::Donor(path) => Some(path),
                Source::Object => self.verified_object(file),
                Source::Nowhere => None,
            };
            // A link fails at the filesystem's limit, or if the donor has just gone.
            from.is_some_and(|from| std::fs::hard_link(from, root.join(path)).is_ok())
        });
        let linked = linked.collect();
        // Linking moved the donors' change times, which would make their next audit hash them.
        for donor in clean_donors {
            self.seal(donor, SystemTime::now());
        }
        Ok(linked)
    }

    /// Offers the donor's copies of files that have no offer yet. Says if it was audited as clean.
    fn collect_offers(
        &self,
        donor: TreeId,
        offers: &mut HashMap<File, Vec<PathBuf>>,
    ) -> Result<bool> {
        let Some(tree) = self.listing(donor)? else {
            return Ok(false);
        };
        let mut shared = tree.files();
        shared.retain(|(_, file)| offers.contains_key(*file));
        if shared.is_empty() {
            return Ok(false);
        }
        let audit = self.audit(&tree, Scrutiny::TrustSeal)?;
        shared.retain(|(path, file)| offers[*file].is_empty() && audit.vouches_for(path));
        let root = self.checkout_path(donor);
        for (path, file) in &shared {
            if let Some(paths) = offers.get_mut(*file) {
                paths.push(root.join(path));
            }
        }
        Ok(audit.is_clean())
    }

    /// No seal covers an object, so it is hashed.
    fn verified_object(&self, file: &File) -> Option<PathBuf> {
        let path = self.object_path(file);
        let found = std::fs::symlink_metadata(&path).ok()?;
        if checkout::looks_like(&found, file) && checkout::has_content(&path, file) {
            return Some(path);
        }
        // The right bytes are about to take its name.
        let _ = fs::remove_file(&path);
        None
    }

    fn add_object(&self, path: &Path, file: &File) -> Result<()> {
        let object = self.object_path(file);
        match fsutil::with_parent(&object, || fs::hard_link(path, &object)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Has `fill` supply each missing content once, and copies it to its other paths.
fn write_new(
    new: &[&Entry],
    present: &HashMap<Blob, &Path>,
    root: &Path,
    fill: impl FnOnce(&Gaps) -> Result<()>,
) -> Result<()> {
    let mut gaps = Gaps { root, blobs: Vec::new(), present };
    let mut filled: HashMap<Blob, &Path> = HashMap::new();
    let mut copies = Vec::new();
    for (path, file) in new {
        if let Some(original) = present.get(&file.blob).or(filled.get(&file.blob)) {
            copies.push((*original, path));
        } else {
            filled.insert(file.blob, path);
            gaps.blobs.push((path, file.blob));
        }
    }
    if !gaps.blobs.is_empty() {
        fill(&gaps)?;
    }
    copies
        .par_iter()
        .try_for_each(|(from, to)| fs::copy(root.join(from), root.join(to)).map(drop))?;
    new.par_iter().try_for_each(|(path, file)| skeleton::apply(&file.meta, &root.join(path)))
}

/// File contents must be on disk before a seal vouches for them. Names need less care: an audit
/// notices one that a power cut lost.
fn sync_new(new: &[&Entry], root: &Path) -> io::Result<()> {
    if new.len() <= SYNC_SINGLY {
        return new.par_iter().try_for_each(|(path, _)| fsutil::sync_path(&root.join(path)));
    }
    rustix::fs::syncfs(fs::File::open(root)?).map_err(fsutil::at(root))
}
