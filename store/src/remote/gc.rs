//! Collecting a remote's garbage, beside pushes and pulls and without a lock.
//!
//! The collector publishes what it condemns, and pushes treat condemned packs as absent. After the
//! grace period it looks at everything again, and deletes only what is still unwanted and what no
//! remaining object refers to: results, then manifests, then packs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::backend::Object;
use super::inventory::{Inventory, ManifestEntry, ResultEntry};
use super::{LOOKUPS, Remote, folder, layout, repack, unless_damaged};
use crate::error::DAMAGED_PIN;
use crate::format::codec::Record;
use crate::format::gc::{Condemned, CondemnedPacks};
use crate::trust::Slot;
use crate::{
    Cancel, Collected, Error, Key, Limits, Result, Sealed, Store, TreeId, fsutil, workers,
};

const HOUR: i64 = 3_600_000_000_000;
/// The log of a failure has no result to go with.
const FAILURE_LOG_LIFE: i64 = 7 * 24 * HOUR;
/// A job may wait long for its turn.
const LETTER_LIFE: i64 = 30 * 24 * HOUR;
/// A shorter grace period is waited out. A longer one is left to a later run.
const WORTH_WAITING: Duration = Duration::from_secs(60);
/// What a push has written less than this ago is never deleted, so a quick one need not check.
pub(super) const LEAST_GRACE: Duration = Duration::from_secs(1);

fn nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// Whether a tree's frames exceed the limit only for what they hold of other versions.
fn is_bloated(manifest: &ManifestEntry, limits: &Limits) -> bool {
    let size: u64 = manifest.frames.iter().map(|frame| u64::from(frame.stored_len)).sum();
    limits.max_size.is_some_and(|limit| (manifest.own_size..size).contains(&limit))
}

/// One look at a remote.
struct Survey<'a> {
    inventory: &'a Inventory,
    /// By the remote's clock, which is the one that dated its objects.
    now: i64,
    /// The newest marker for the first digits of each key.
    marked: HashMap<&'a str, i64>,
}

impl<'a> Survey<'a> {
    fn new(inventory: &'a Inventory, now: i64) -> Self {
        let mut marked: HashMap<&str, i64> = HashMap::new();
        for marker in inventory.under(layout::USED) {
            for key in layout::keys_in_marker(&marker.name) {
                marked
                    .entry(key)
                    .and_modify(|time| *time = marker.modified.max(*time))
                    .or_insert(marker.modified);
            }
        }
        Self { inventory, now, marked }
    }

    /// The batches of compile caches, whose ids are marked as used like keys.
    fn batches(&self) -> impl Iterator<Item = (Key, &'a Object)> {
        let batches = self.inventory.objects.iter().filter(|object| layout::is_batch(&object.name));
        batches.filter_map(|batch| Some((layout::id_of(&batch.name)?, batch)))
    }

    /// Pins and pinned sources, then the most recently used results and batches that fit the limits.
    fn wanted(&self, limits: &Limits) -> HashSet<Key> {
        let mut by_key: HashMap<Key, Vec<&ResultEntry>> = HashMap::new();
        self.inventory
            .results
            .iter()
            .for_each(|result| by_key.entry(result.key).or_default().push(result));
        let batches: HashMap<_, _> = self.batches().collect();
        batches.keys().for_each(|id| _ = by_key.entry(*id).or_default());
        let rank = |(key, results): (Key, Vec<&'a ResultEntry>)| {
            let is_safe = self.inventory.pinned.contains(&key)
                || (!limits.sources && results.iter().any(|result| result.is_pinned_source));
            let objects =
                results.iter().map(|result| &result.object).chain(batches.get(&key).copied());
            let written = objects.map(|object| object.modified).max();
            (
                is_safe,
                written.max(self.marked.get(layout::short(key).as_str()).copied()).unwrap_or(0),
                key,
                results,
            )
        };
        let mut ranked: Vec<_> = by_key.into_iter().map(rank).collect();
        ranked.sort_by_key(|(is_safe, last_used, key, _)| {
            std::cmp::Reverse((*is_safe, *last_used, *key))
        });

        let manifests = self.inventory.manifests_by_tree();
        let logs: HashMap<Key, u64> = self
            .inventory
            .under(layout::LOGS)
            .filter_map(|log| Some((layout::id_of(&log.name)?, log.size)))
            .collect();
        let (mut size, mut trees, mut frames, mut wanted) =
            (0, HashSet::new(), HashSet::new(), HashSet::new());
        for (is_safe, last_used, key, results) in ranked {
            // One that cannot fit by itself must not take all older ones with it.
            let own = results.first().and_then(|result| manifests.get(&result.tree));
            let size_alone = own.into_iter().flatten().map(|manifest| manifest.own_size).max();
            let is_over_limit = |size: u64| limits.max_size.is_some_and(|limit| size > limit);
            if !is_safe && size_alone.is_some_and(is_over_limit) {
                continue;
            }
            // One that fits once its frames hold nothing else is kept, and `compact` sees to that.
            let fits_alone = !is_over_limit(size + size_alone.unwrap_or(0))
                && own.is_some_and(|own| own.iter().any(|manifest| is_bloated(manifest, limits)));
            size += batches.get(&key).map_or(0, |batch| batch.size);
            size += logs.get(&key).unwrap_or(&0)
                + results.iter().map(|result| result.object.size).sum::<u64>();
            for manifest in results
                .iter()
                .filter(|result| trees.insert(result.tree))
                .filter_map(|result| manifests.get(&result.tree))
                .flatten()
            {
                size += manifest.object.size;
                size += manifest
                    .frames
                    .iter()
                    .filter(|frame| frames.insert(*frame))
                    .map(|frame| u64::from(frame.stored_len))
                    .sum::<u64>();
            }
            let is_too_old =
                limits.max_age.is_some_and(|age| self.now.saturating_sub(last_used) > nanos(age));
            if !is_safe && (is_too_old || (is_over_limit(size) && !fits_alone)) {
                break;
            }
            wanted.insert(key);
        }
        wanted
    }

    fn manifests_of(&self, keys: &HashSet<Key>) -> Vec<&'a ManifestEntry> {
        let trees: HashSet<_> = self
            .inventory
            .results
            .iter()
            .filter(|result| keys.contains(&result.key))
            .map(|result| result.tree)
            .collect();
        self.inventory.manifests.iter().filter(|manifest| trees.contains(&manifest.tree)).collect()
    }

    /// The objects that may go: those that `allowed` accepts, and that nothing which stays refers to.
    fn garbage(&self, wanted: &HashSet<Key>, allowed: impl Fn(&Object) -> bool) -> Vec<&'a Object> {
        let inventory = self.inventory;
        let staying =
            |result: &&ResultEntry| wanted.contains(&result.key) || !allowed(&result.object);
        let results: Vec<_> = inventory.results.iter().filter(staying).collect();
        let mut needed: HashSet<String> = results
            .iter()
            .flat_map(|result| [result.object.name.clone(), layout::log(result.key)])
            .collect();
        needed.extend(
            results.iter().flat_map(|result| &result.sources).copied().map(layout::listing),
        );
        let mut trees: HashSet<_> = results.iter().map(|result| result.tree).collect();

        // A push is under way until its manifest is written, or it has been silent for an hour.
        let written: HashMap<_, _> = inventory
            .manifests
            .iter()
            .map(|manifest| {
                (layout::unfinished(manifest.tree, manifest.slot), manifest.object.modified)
            })
            .collect();
        let is_recent = |object: &Object| self.now - object.modified < HOUR;
        let mut any_push = false;
        for push in inventory.pushes.iter().filter(|push| {
            is_recent(&push.object)
                && written.get(&push.object.name).is_none_or(|time| *time < push.object.modified)
        }) {
            any_push = true;
            trees.insert(push.tree);
            needed.extend(
                push.packs
                    .iter()
                    .map(|pack| layout::pack(pack.id))
                    .chain([push.object.name.clone()]),
            );
        }
        for manifest in inventory
            .manifests
            .iter()
            .filter(|manifest| trees.contains(&manifest.tree) || !allowed(&manifest.object))
        {
            needed.extend(
                manifest
                    .frames
                    .iter()
                    .map(|frame| layout::pack(frame.pack.id))
                    .chain([manifest.object.name.clone()]),
            );
        }
        // On Google Cloud Storage, a push announces its packs only once a second.
        let described: HashSet<_> = inventory
            .manifests
            .iter()
            .flat_map(|manifest| &manifest.frames)
            .map(|frame| frame.pack.id)
            .collect();
        let may_be_pushing = |pack: &Object| {
            any_push
                && is_recent(pack)
                && layout::id_of(&pack.name).is_some_and(|id| !described.contains(&id))
        };
        let had_result: HashSet<_> =
            inventory.results.iter().map(|result| layout::log(result.key)).collect();
        let mut short_keys: HashSet<_> =
            results.iter().map(|result| layout::short(result.key)).collect();
        // An index is written after its batches, so it is of no use once all older ones are gone.
        let cache_of = |object: &'a Object| object.name.rsplit_once('/').map(|(folder, _)| folder);
        let mut oldest_batch = HashMap::new();
        for (id, batch) in
            self.batches().filter(|(id, batch)| wanted.contains(id) || !allowed(batch))
        {
            short_keys.insert(layout::short(id));
            needed.insert(batch.name.clone());
            let oldest = oldest_batch.entry(cache_of(batch)).or_insert(batch.modified);
            *oldest = batch.modified.min(*oldest);
        }
        let may_name_a_batch = |object: &'a Object| {
            !layout::is_batch(&object.name)
                && oldest_batch
                    .get(&cache_of(object))
                    .is_some_and(|oldest| *oldest <= object.modified)
        };
        let is_newest_marker = |marker: &Object| {
            layout::keys_in_marker(&marker.name)
                .any(|key| short_keys.contains(key) && self.marked[key] == marker.modified)
        };

        let mut garbage: Vec<&Object> =
            [layout::RESULTS, layout::MANIFESTS, layout::UNFINISHED, layout::LISTINGS]
                .into_iter()
                .flat_map(|folder| inventory.under(folder))
                .collect();
        garbage.extend(inventory.under(layout::PACKS).filter(|pack| !may_be_pushing(pack)));
        garbage.extend(inventory.under(layout::ENTRIES).filter(|object| !may_name_a_batch(object)));
        garbage.extend(inventory.under(layout::LOGS).filter(|log| {
            had_result.contains(&log.name) || self.now - log.modified > FAILURE_LOG_LIFE
        }));
        garbage.extend(
            inventory
                .under(layout::LETTERS)
                .filter(|message| self.now - message.modified > LETTER_LIFE),
        );
        // What mlb did not name is not mlb's to delete.
        garbage.retain(|object| layout::id_of::<Key>(&object.name).is_some());
        garbage.extend(inventory.under(layout::USED).filter(|marker| !is_newest_marker(marker)));
        garbage.retain(|object| !needed.contains(&object.name) && allowed(object));
        garbage
    }
}

/// The number of results among the objects, and their bytes.
fn tally(objects: &[&Object]) -> (u64, u64) {
    let results = objects.iter().filter(|object| object.name.starts_with(layout::RESULTS));
    let keys: HashSet<Key> = results.filter_map(|object| layout::id_of(&object.name)).collect();
    (keys.len() as u64, objects.iter().map(|object| object.size).sum())
}

impl Remote {
    pub fn collect(
        &self,
        store: &Store,
        limits: &Limits,
        grace: Duration,
        cancel: &Cancel,
    ) -> Result<Collected> {
        let grace = grace.max(LEAST_GRACE);
        let mut inventory = self.inventory(Inventory::default(), cancel)?;
        let refuse = |why| Err(Error::NotCollectable { place: self.name(), why });
        if !self.backend.is_marked()? {
            return if inventory.objects.is_empty() {
                Ok(Collected::default())
            } else {
                refuse("it lacks the marker of an mlb remote")
            };
        }
        if inventory.damaged.iter().any(|(object, _)| object.name.starts_with(layout::ROOTS)) {
            return refuse(DAMAGED_PIN);
        }
        if limits.dry_run {
            let survey = Survey::new(&inventory, fsutil::now_nanos());
            let wanted = survey.wanted(limits);
            let (results, bytes) = tally(&survey.garbage(&wanted, |_| true));
            let sparse =
                repack::sparse_packs(&survey.manifests_of(&wanted), store.trust.own_slot());
            let bytes = bytes
                + sparse.iter().map(|(pack, used)| u64::from(pack.frames_len) - used).sum::<u64>();
            let all: u64 = inventory.objects.iter().map(|object| object.size).sum();
            return Ok(Collected {
                results,
                bytes,
                bytes_left: all.saturating_sub(bytes),
                bytes_condemned: 0,
            });
        }

        let mut condemned =
            unless_damaged(self.read_in::<Condemned>(layout::CONDEMNED, Slot::Any))?
                .unwrap_or_default();
        let now = self.publish(&condemned)?;
        let survey = Survey::new(&inventory, now);
        let mut bloated = survey.manifests_of(&survey.wanted(limits));
        bloated.retain(|manifest| is_bloated(manifest, limits));
        if !bloated.is_empty() {
            self.compact(store, &bloated, cancel)?;
            inventory = self.inventory(inventory, cancel)?;
        }
        let survey = Survey::new(&inventory, now);
        let kept = survey.manifests_of(&survey.wanted(limits));
        let sparse = repack::sparse_packs(&kept, store.trust.own_slot());
        if !sparse.is_empty() {
            self.repack(store, &kept, &sparse, cancel)?;
            inventory = self.inventory(inventory, cancel)?;
        }
        let survey = Survey::new(&inventory, now);
        let garbage = survey.garbage(&survey.wanted(limits), |_| true);
        // What was written again since it was condemned starts afresh.
        let since = |object: &Object| {
            condemned.since.get(&object.name).copied().filter(|since| object.modified <= *since)
        };
        let mut sentences: BTreeMap<_, _> = garbage
            .iter()
            .map(|object| (object.name.clone(), since(object).unwrap_or(i64::MAX)))
            .collect();
        let announced = self.publish(&Condemned { since: sentences.clone() })?;
        sentences.values_mut().for_each(|since| *since = announced.min(*since));
        condemned.since = sentences;

        let waited = if grace <= WORTH_WAITING && !condemned.since.is_empty() {
            grace
        } else {
            Duration::ZERO
        };
        cancel.sleep(waited)?;
        let inventory = self.inventory(inventory, cancel)?;
        let survey = Survey::new(&inventory, announced.saturating_add(nanos(waited)));
        // Another collector may have replaced the list that pushes read.
        let published: HashSet<_> = self
            .read_in::<CondemnedPacks>(layout::CONDEMNED_PACKS, Slot::Any)?
            .unwrap_or_default()
            .packs
            .into_iter()
            .map(layout::pack)
            .collect();
        let is_due = |object: &Object| {
            let served = |since: &i64| {
                object.modified <= *since && survey.now.saturating_sub(*since) >= nanos(grace)
            };
            condemned.since.get(&object.name).is_some_and(served)
                && (!object.name.starts_with(layout::PACKS) || published.contains(&object.name))
        };
        let deleted = self.delete_in_order(survey.garbage(&survey.wanted(limits), is_due))?;
        self.remove_latecomers(store, &inventory, &deleted, cancel)?;
        let (results, bytes) = tally(&deleted);
        deleted.iter().for_each(|object| _ = condemned.since.remove(&object.name));
        self.publish(&condemned)?;
        if let Some(root) = self.folder() {
            folder::remove_leftovers(root)?;
        }
        let size = |counts: &dyn Fn(&Object) -> bool| {
            inventory
                .objects
                .iter()
                .filter(|object| counts(object))
                .map(|object| object.size)
                .sum::<u64>()
        };
        Ok(Collected {
            results,
            bytes,
            bytes_left: size(&|_| true) - bytes,
            bytes_condemned: size(&|object| condemned.since.contains_key(&object.name)),
        })
    }

    /// Gives the time by the remote's clock.
    fn publish(&self, condemned: &Condemned) -> Result<i64> {
        let names = condemned.since.keys().filter(|name| name.starts_with(layout::PACKS));
        let packs =
            CondemnedPacks { packs: names.filter_map(|name| layout::id_of(name)).collect() };
        self.backend.put(layout::CONDEMNED_PACKS, Sealed::unsigned(packs).encode())?;
        self.backend.put(
            layout::CONDEMNED,
            Sealed::unsigned(Condemned { since: condemned.since.clone() }).encode(),
        )?;
        // A listing's times are finer than those of a single object's headers.
        let folder = layout::CONDEMNED.rsplit_once('/').map_or("", |(folder, _)| folder);
        Ok(self
            .backend
            .list(folder)?
            .iter()
            .map(|object| object.modified)
            .max()
            .unwrap_or_else(fsutil::now_nanos))
    }

    /// A push checks its content after it has written its result. One that found all in place just
    /// before the deletion has left a result, which this finds.
    fn remove_latecomers(
        &self,
        store: &Store,
        before: &Inventory,
        deleted: &[&Object],
        cancel: &Cancel,
    ) -> Result<()> {
        let manifests = deleted.iter().filter(|object| object.name.starts_with(layout::MANIFESTS));
        let trees: HashSet<TreeId> =
            manifests.filter_map(|object| layout::id_of(&object.name)).collect();
        if trees.is_empty() {
            return Ok(());
        }
        let known: HashSet<_> =
            before.under(layout::RESULTS).map(|object| (&object.name, object.modified)).collect();
        for object in self.backend.list(layout::RESULTS)? {
            cancel.check()?;
            let place = layout::id_of(&object.name).zip(layout::slot_of(&object.name));
            if let Some((key, slot)) =
                place.filter(|_| !known.contains(&(&object.name, object.modified)))
                && let Some(result) = unless_damaged(self.result_in(key, slot))?
                && trees.contains(&result.record.output.own.tree)
                && !self.holds_in(store, result.record.output.own.tree, &slot.and_any())?
            {
                self.backend.delete(&[object.name])?;
            }
        }
        Ok(())
    }

    /// Stops short of content if a push has just written one of the records again.
    fn delete_in_order<'a>(&self, garbage: Vec<&'a Object>) -> Result<Vec<&'a Object>> {
        let mut deleted = Vec::new();
        for folder in [
            layout::RESULTS,
            layout::MANIFESTS,
            layout::PACKS,
            layout::ENTRIES,
            layout::LOGS,
            layout::LISTINGS,
            layout::UNFINISHED,
            layout::USED,
            layout::LETTERS,
        ] {
            let objects: Vec<_> =
                garbage.iter().copied().filter(|object| object.name.starts_with(folder)).collect();
            let is_unchanged = |(): &mut (), object: &&Object| -> Result<bool> {
                let may_be_replaced = [layout::RESULTS, layout::MANIFESTS].contains(&folder);
                Ok(!may_be_replaced
                    || self
                        .backend
                        .head(&object.name)?
                        .is_none_or(|now| now.modified <= object.modified))
            };
            let unchanged = workers::in_parallel(LOOKUPS, &objects, is_unchanged)?;
            let due: Vec<_> = objects
                .iter()
                .zip(&unchanged)
                .filter(|(_, unchanged)| **unchanged)
                .map(|(object, _)| *object)
                .collect();
            self.backend
                .delete(&due.iter().map(|object| object.name.clone()).collect::<Vec<_>>())?;
            deleted.extend(due);
            if unchanged.contains(&false) {
                break;
            }
        }
        Ok(deleted)
    }
}
