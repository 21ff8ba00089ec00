//! All that a remote holds, and what refers to what. Only this costs more as the remote grows.

use std::collections::{HashMap, HashSet};

use crate::format::gc::Unfinished;
use crate::format::pack::{Frame, Pack};
use crate::format::root::Root;
use crate::remote::backend::Object;
use crate::remote::{Remote, layout};
use crate::trust::Slot;
use crate::{Cancel, Error, Isolation, Key, Result, TreeId, workers};

const READERS: usize = 32;
/// Manifests may be large.
const MANIFEST_READERS: usize = 8;

pub(super) struct ResultEntry {
    pub(super) object: Object,
    pub(super) key: Key,
    pub(super) tree: TreeId,
    pub(super) is_pinned_source: bool,
    /// The `path` sources that it was built from.
    pub(super) sources: Vec<TreeId>,
}

pub(super) struct ManifestEntry {
    pub(super) object: Object,
    pub(super) tree: TreeId,
    pub(super) slot: Slot,
    pub(super) frames: Vec<Frame>,
    /// What the tree would take in frames of its own. Those that it shares also hold other versions.
    pub(super) own_size: u64,
}

pub(super) struct Push {
    pub(super) object: Object,
    pub(super) tree: TreeId,
    pub(super) packs: Vec<Pack>,
}

#[derive(Default)]
pub(super) struct Inventory {
    pub(super) objects: Vec<Object>,
    pub(super) results: Vec<ResultEntry>,
    pub(super) manifests: Vec<ManifestEntry>,
    pub(super) pushes: Vec<Push>,
    pub(super) pinned: HashSet<Key>,
    /// Each object that cannot be read, and why.
    pub(super) damaged: Vec<(Object, String)>,
}

impl Inventory {
    pub(super) fn under<'a>(&'a self, folder: &'a str) -> impl Iterator<Item = &'a Object> {
        self.objects.iter().filter(move |object| object.name.starts_with(folder))
    }

    pub(super) fn manifests_by_tree(&self) -> HashMap<TreeId, Vec<&ManifestEntry>> {
        let mut by_tree: HashMap<_, Vec<_>> = HashMap::new();
        self.manifests
            .iter()
            .for_each(|manifest| by_tree.entry(manifest.tree).or_default().push(manifest));
        by_tree
    }
}

impl Remote {
    /// Reads only the objects that have changed since the `earlier` census.
    pub(super) fn inventory(&self, earlier: Inventory, cancel: &Cancel) -> Result<Inventory> {
        let mut inventory =
            Inventory { objects: self.backend.list(layout::VERSION)?, ..Inventory::default() };
        let mut damaged = Vec::new();
        inventory.results = self.read_all(
            &inventory,
            layout::RESULTS,
            READERS,
            (earlier.results, |entry| &entry.object),
            &mut damaged,
            |object, slot| {
                cancel.check()?;
                let Some(key) = layout::id_of(&object.name) else { return Ok(None) };
                Ok(self.result_in(key, slot)?.map(|sealed| ResultEntry {
                    object: object.clone(),
                    key,
                    tree: sealed.record.output.own.tree,
                    is_pinned_source: sealed.record.isolation == Isolation::Fetched,
                    sources: sealed.record.provenance.local_sources().collect(),
                }))
            },
        )?;
        inventory.manifests = self.read_all(
            &inventory,
            layout::MANIFESTS,
            MANIFEST_READERS,
            (earlier.manifests, |entry| &entry.object),
            &mut damaged,
            |object, slot| {
                cancel.check()?;
                let Some(tree) = layout::id_of(&object.name) else { return Ok(None) };
                Ok(self.manifest(tree, slot)?.map(|manifest| ManifestEntry {
                    object: object.clone(),
                    tree,
                    slot,
                    own_size: manifest.own_size(),
                    frames: manifest.frames,
                }))
            },
        )?;
        inventory.pushes = self.read_all(
            &inventory,
            layout::UNFINISHED,
            READERS,
            (earlier.pushes, |push| &push.object),
            &mut Vec::new(),
            |object, slot| {
                let found = layout::id_of(&object.name)
                    .zip(self.read_in::<Unfinished>(&object.name, slot)?);
                Ok(found.map(|(tree, unfinished)| Push {
                    object: object.clone(),
                    tree,
                    packs: unfinished.packs,
                }))
            },
        )?;
        let roots = self.read_all(
            &inventory,
            layout::ROOTS,
            READERS,
            (Vec::new(), |(object, _): &(Object, Root)| object),
            &mut damaged,
            |object, slot| {
                Ok(self.read_in::<Root>(&object.name, slot)?.map(|root| (object.clone(), root)))
            },
        )?;
        inventory.pinned = roots.into_iter().flat_map(|(_, root)| root.keys).collect();
        inventory.damaged = damaged;
        // What could not be read may refer to anything.
        self.read_denial().map_or(Ok(inventory), Err)
    }

    fn read_all<T: Send>(
        &self,
        inventory: &Inventory,
        folder: &str,
        threads: usize,
        (earlier, object_of): (Vec<T>, fn(&T) -> &Object),
        damaged: &mut Vec<(Object, String)>,
        read: impl Fn(&Object, Slot) -> Result<Option<T>> + Sync,
    ) -> Result<Vec<T>> {
        let mut unread: HashMap<&str, &Object> =
            inventory.under(folder).map(|object| (object.name.as_str(), object)).collect();
        let is_unchanged = |entry: &T, unread: &HashMap<&str, &Object>| {
            unread.get(object_of(entry).name.as_str()) == Some(&object_of(entry))
        };
        let mut entries: Vec<T> =
            earlier.into_iter().filter(|entry| is_unchanged(entry, &unread)).collect();
        entries.iter().for_each(|entry| _ = unread.remove(object_of(entry).name.as_str()));
        let unread: Vec<_> = unread
            .into_values()
            .filter_map(|object| Some((object, layout::slot_of(&object.name)?)))
            .collect();
        let answers = workers::in_parallel(threads, &unread, |(): &mut (), (object, slot)| {
            match read(object, *slot) {
                Err(Error::Damaged { why, .. }) => Ok(Err(((*object).clone(), why.to_string()))),
                answer => answer.map(Ok),
            }
        })?;
        for answer in answers {
            match answer {
                Ok(entry) => entries.extend(entry),
                Err(damage) => damaged.push(damage),
            }
        }
        Ok(entries)
    }
}
