//! Remotes: results, manifests and packs in an object store that many machines share.
//!
//! A push writes packs, then the manifest, then the result, so whoever finds a result finds its
//! content. A pull believes nothing: each file is checked against the digest in its tree.

mod address;
pub(crate) mod backend;
pub(crate) mod folder;
mod hints;
pub(crate) mod layout;
mod link;
mod messages;
mod roots;
mod stall_budget;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use parking_lot::Mutex;

use self::address::Address;
use self::backend::{Backend, MAX_RECORD};
use self::layout::MARKER;
use self::link::Link;
pub use self::link::Traffic;

use crate::cloud::Variables;
use crate::format::codec::{Decoded, Malformed, Record, ensure};
use crate::format::id::PackId;
use crate::format::manifest::{CompressedManifest, MAX_MANIFEST, Manifest};
use crate::format::pack::{Pack, PackIndex};
use crate::trust::Slot;
use crate::{BuildResult, Error, Key, Result, Sealed, Store, TreeId, workers};

/// How many small requests are in flight at once.
pub(crate) const LOOKUPS: usize = 16;
pub(crate) const MISSING: Malformed = Malformed("is missing");

/// What a command may do to a remote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Nothing,
    /// Tell its garbage collector which results were used.
    MarkUse,
    Push,
}

pub struct Remote {
    pub(crate) backend: Backend,
    permission: Permission,
    /// As last read by a push.
    pub(crate) condemned: Mutex<Option<HashSet<PackId>>>,
    used: Mutex<BTreeSet<Key>>,
    hints: Mutex<hints::Hints>,
}

impl Remote {
    /// Checks the address and sends nothing. A relative folder is taken from `base`.
    pub fn new(
        address: &str,
        base: &Path,
        permission: Permission,
        variables: &Variables,
    ) -> Result<Self> {
        let address = Address::parse(address, base)?;
        let permission =
            if matches!(address, Address::Web(_)) { Permission::Nothing } else { permission };
        let backend = Backend::new(Link::new(address, variables), permission == Permission::Push);
        let (condemned, used, hints) = Default::default();
        Ok(Self { backend, permission, condemned, used, hints })
    }

    pub fn name(&self) -> String {
        self.backend.link.address.name()
    }

    pub fn folder(&self) -> Option<&Path> {
        self.backend.folder()
    }

    pub(crate) fn can_list(&self) -> bool {
        !matches!(self.backend.link.address, Address::Web(_))
    }

    pub fn is_writable(&self) -> bool {
        self.permission == Permission::Push
    }

    pub fn traffic(&self) -> Traffic {
        self.backend.link.traffic()
    }

    /// A denied read counts as a miss. This is the first, for the user to hear of.
    pub fn read_denial(&self) -> Option<Error> {
        self.backend.link.read_denial()
    }

    /// Says if anything was ever pushed to it.
    pub fn try_reading(&self) -> Result<bool> {
        let is_marked = self.backend.is_marked()?;
        self.read_denial().map_or(Ok(is_marked), Err)
    }

    /// Writes a use marker that names no result, unless nothing may be written.
    pub fn try_writing(&self) -> Option<Result<()>> {
        (self.permission != Permission::Nothing).then(|| {
            if let Some(folder) = self.folder().filter(|folder| !folder.join(MARKER).exists()) {
                return Ok(tempfile::tempfile_in(folder).map(drop)?);
            }
            let marker = layout::use_marker(&[Key([0; 32])]);
            self.backend.write(&marker, Vec::new().into(), Default::default())?;
            // Most jobs may not delete, and then the garbage collector does.
            let _ = self.backend.delete(&[marker]);
            Ok(())
        })
    }

    /// A result that the store believes. Reading it is neither a hit nor a use.
    pub fn past_result(&self, store: &Store, key: Key) -> Result<Option<Sealed<BuildResult>>> {
        first_of(&store.trust.result_slots(), |slot| {
            let result = self.result_in(key, slot)?;
            Ok(result.filter(|result| store.trust.is_confined_enough(&result.record)))
        })
    }

    /// A result that the store believes.
    pub fn result(&self, store: &Store, key: Key) -> Result<Option<Sealed<BuildResult>>> {
        let found = self.past_result(store, key)?;
        self.backend.link.count(|traffic| {
            *(if found.is_some() { &mut traffic.hits } else { &mut traffic.misses }) += 1
        });
        found.iter().for_each(|_| self.note_use(key));
        Ok(found)
    }

    /// Whether the remote has all of a tree, as far as can be told without downloading it.
    pub fn holds(&self, store: &Store, tree: TreeId) -> Result<bool> {
        self.holds_in(store, tree, &store.trust.pull_slots())
    }

    pub(crate) fn holds_in(&self, store: &Store, tree: TreeId, slots: &[Slot]) -> Result<bool> {
        for &slot in slots {
            if let Some(manifest) = unless_damaged(self.manifest(tree, slot))?
                && self.unsound_packs(store, &manifest.packs())?.is_empty()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(crate) fn read<T>(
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

    /// Reads a record that must be signed by the owner of its slot.
    pub(crate) fn read_in<T: Record>(&self, object: &str, slot: Slot) -> Result<Option<T>> {
        self.read(object, MAX_MANIFEST, |bytes| Ok(admitted(Sealed::decode(bytes)?, slot)?.record))
    }

    pub(crate) fn result_in(&self, key: Key, slot: Slot) -> Result<Option<Sealed<BuildResult>>> {
        self.read(&layout::result(key, slot), MAX_RECORD, |bytes| {
            admitted(Sealed::decode_for(key, bytes)?, slot)
        })
    }

    pub(crate) fn manifest(&self, tree: TreeId, slot: Slot) -> Result<Option<Manifest>> {
        let object = layout::manifest(tree, slot);
        let stored = self.read_in::<CompressedManifest>(&object, slot)?;
        stored
            .map(|stored| stored.open(tree).map_err(|why| self.backend.damaged(&object, why)))
            .transpose()
    }

    pub(crate) fn pack_index(&self, store: &Store, pack: &Pack) -> Result<PackIndex> {
        let object = layout::pack(pack.id);
        let bytes = self.backend.get_range(&object, pack.index_range(), pack.size())?;
        pack.decode_index(&bytes).map_err(|why| self.blame(store, pack, why))
    }

    /// Those of `packs` that are missing, cut, known to be damaged or, during a push, condemned.
    pub(crate) fn unsound_packs(&self, store: &Store, packs: &[Pack]) -> Result<Vec<Pack>> {
        let is_condemned = |pack: &Pack| {
            let condemned = self.condemned.lock();
            condemned.as_ref().is_some_and(|condemned| condemned.contains(&pack.id))
        };
        let unsound = workers::in_parallel(LOOKUPS, packs, |(): &mut (), pack| -> Result<_> {
            let sound = !store.knows_pack_is_damaged(pack.id)
                && !is_condemned(pack)
                && self
                    .backend
                    .head(&layout::pack(pack.id))?
                    .is_some_and(|object| object.size == pack.size());
            Ok((!sound).then_some(*pack))
        })?;
        Ok(unsound.into_iter().flatten().collect())
    }

    /// Reports damage inside a pack, and remembers it for the next push.
    pub(crate) fn blame(&self, store: &Store, pack: &Pack, why: Malformed) -> Error {
        match store.note_damaged_pack(pack.id) {
            Ok(()) => self.backend.damaged(&layout::pack(pack.id), why),
            Err(error) => error,
        }
    }
}

fn admitted<T>(sealed: Sealed<T>, slot: Slot) -> Decoded<Sealed<T>> {
    ensure(slot.admits(&sealed), "lacks the signature that its name promises").map(|()| sealed)
}

/// What the first slot has. Damage in one is reported only if no later one makes up for it.
pub(crate) fn first_of<T>(
    slots: &[Slot],
    read: impl Fn(Slot) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut damage = None;
    for &slot in slots {
        match read(slot) {
            Ok(None) => {}
            Err(error @ Error::Damaged { .. }) => damage = damage.or(Some(error)),
            found => return found,
        }
    }
    damage.map_or(Ok(None), Err)
}

/// To a push, a damaged object is an absent one.
pub(crate) fn unless_damaged<T>(result: Result<Option<T>>) -> Result<Option<T>> {
    match result {
        Err(Error::Damaged { .. }) => Ok(None),
        other => other,
    }
}
