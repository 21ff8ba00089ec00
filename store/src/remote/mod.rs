//! Remotes: results, manifests and packs in an object store that many machines share.
//!
//! A push writes packs, then the manifest, then the result, so whoever finds a result finds its
//! content. A pull believes nothing: each file is checked against the digest in its tree.

mod backend;
mod download;
mod inspect;
mod known;
mod layout;
mod local_chunks;
mod packer;
mod publish;
mod upload;

use std::path::Path;

pub use self::backend::Traffic;
use self::backend::{Backend, MAX_RECORD};
pub(crate) use self::layout::MARKER;
pub use self::publish::Pushed;
use crate::format::codec::{Decoded, Malformed, Record};
use crate::format::manifest::{CompressedManifest, MAX_MANIFEST, Manifest};
use crate::format::pack::{Pack, PackIndex};
use crate::{BuildResult, Error, Key, Result, Sealed, Store, TreeId, workers};

/// How many small requests are in flight at once.
const LOOKUPS: usize = 16;
const MISSING: Malformed = Malformed("is missing");

pub struct Remote {
    backend: Backend,
    writable: bool,
}

impl Remote {
    /// Checks the address and touches nothing. A relative folder is taken from `base`.
    pub fn new(address: &str, base: &Path, writable: bool) -> Result<Self> {
        Ok(Self { backend: Backend::new(address, base, writable)?, writable })
    }

    pub fn name(&self) -> String {
        self.backend.name()
    }

    pub fn folder(&self) -> &Path {
        self.backend.folder()
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    pub fn traffic(&self) -> Traffic {
        self.backend.traffic()
    }

    pub fn result(&self, key: Key) -> Result<Option<Sealed<BuildResult>>> {
        self.read(&layout::result(key), MAX_RECORD, |bytes| Sealed::decode_for(key, bytes))
    }

    /// Whether the remote has all of a tree, as far as can be told without downloading it.
    pub fn holds(&self, store: &Store, tree: TreeId) -> Result<bool> {
        let Some(manifest) = unless_damaged(self.manifest(tree))? else {
            return Ok(false);
        };
        Ok(self.unsound_packs(store, &manifest.packs())?.is_empty())
    }

    fn read<T>(
        &self,
        object: &str,
        limit: u64,
        decode: impl FnOnce(&[u8]) -> Decoded<T>,
    ) -> Result<Option<T>> {
        let bytes = self.backend.get(object, limit)?;
        bytes
            .map(|bytes| decode(&bytes).map_err(|why| self.backend.damaged(object, why)))
            .transpose()
    }

    fn manifest(&self, tree: TreeId) -> Result<Option<Manifest>> {
        self.read(&layout::manifest(tree), MAX_MANIFEST, |bytes| {
            Sealed::<CompressedManifest>::decode(bytes)?.record.open(tree)
        })
    }

    fn pack_index(&self, store: &Store, pack: &Pack) -> Result<PackIndex> {
        let object = layout::pack(pack.id);
        let bytes = self.backend.get_range(&object, pack.index_range(), pack.size())?;
        pack.decode_index(&bytes).map_err(|why| self.blame(store, pack, why))
    }

    /// Those of `packs` that are missing, cut, or known to be damaged.
    fn unsound_packs(&self, store: &Store, packs: &[Pack]) -> Result<Vec<Pack>> {
        let unsound = workers::in_parallel(LOOKUPS, packs, |(): &mut (), pack| -> Result<_> {
            let sound = !store.knows_pack_is_damaged(pack.id)
                && self.backend.size(&layout::pack(pack.id))? == Some(pack.size());
            Ok((!sound).then_some(*pack))
        })?;
        Ok(unsound.into_iter().flatten().collect())
    }

    /// Reports damage inside a pack, and remembers it for the next push.
    fn blame(&self, store: &Store, pack: &Pack, why: Malformed) -> Error {
        match store.note_damaged_pack(pack.id) {
            Ok(()) => self.backend.damaged(&layout::pack(pack.id), why),
            Err(error) => error,
        }
    }
}

/// To a push, a damaged object is an absent one.
fn unless_damaged<T>(result: Result<Option<T>>) -> Result<Option<T>> {
    match result {
        Err(Error::Damaged { .. }) => Ok(None),
        other => other,
    }
}

#[cfg(test)]
mod tests;
