//! Publishing results, with their logs.

use std::io::{Read, Seek, SeekFrom, Write};
use std::time::{Duration, Instant};

use fs_err as fs;

use crate::remote::backend::MAX_RECORD;

use crate::format::codec::{self, Malformed, Record};
use crate::format::gc::CondemnedPacks;
use crate::format::pack::Pack;
use crate::remote::{Remote, first_of, layout, unless_damaged, unless_newer};
use crate::trust::Slot;
use crate::{
    BuildResult, Cancel, Error, Key, Meter, Presence, Result, Sealed, StepLabel, Store, TreeId,
    fsutil,
};

/// Only this much of the end of a log travels.
const MAX_LOG: u64 = 8 << 20;
/// How often to send a tree whose packs the garbage collector takes meanwhile.
const ATTEMPTS: u32 = 3;
/// What a push has written less than this ago is never deleted, so a quick one need not check.
pub(crate) const LEAST_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
pub enum Pushed {
    Sent,
    AlreadyThere,
    /// The remote has this other result for the key, which the store believes, and keeps it.
    Lost(Box<Sealed<BuildResult>>),
    /// Neither the remote nor the store has the output's content.
    NoContent,
}

/// What a tree on a remote rests on.
pub(crate) struct PackRefs {
    pub(super) packs: Vec<Pack>,
    /// This push wrote all of it, under names that were free.
    pub(super) is_new: bool,
}

fn supersedes(ours: &BuildResult, theirs: &BuildResult) -> bool {
    let is_later_rebuild = theirs.provenance.is_rebuild() && theirs.built_at > ours.built_at;
    ours.provenance.is_rebuild() && !is_later_rebuild && ours.output != theirs.output
}

impl Remote {
    /// Makes the remote hold a whole result for the key. `similar` names trees, such as the
    /// step's base and inputs, whose chunks the remote may already have.
    pub fn push(
        &self,
        store: &Store,
        result: &Sealed<BuildResult>,
        label: &StepLabel,
        similar: &[TreeId],
        meter: &Meter,
        cancel: &Cancel,
    ) -> Result<Pushed> {
        // Only what was built here is signed. Any other result travels as it came.
        let sealed = || Sealed { is_own: true, ..store.trust.seal(result.record.clone()) };
        let result = &if result.is_own { sealed() } else { result.clone() };
        let (key, tree) = (result.record.derivation.key(), result.record.output.own.tree);
        let _span = tracing::debug_span!("push", %key).entered();
        if self.condemned.lock().is_none() {
            self.read_condemned()?;
        }
        if let Some(settled) = self.defer_to_existing(store, result, Slot::of(result))? {
            self.note_use(key);
            return Ok(settled);
        }
        let is_anothers = |slot: &Slot| ![Slot::Any, Slot::of(result)].contains(slot);
        for slot in store.trust.result_slots().into_iter().filter(is_anothers) {
            if let Some(lost @ Pushed::Lost(_)) =
                unless_newer(self.defer_to_existing(store, result, slot))?
            {
                return Ok(lost);
            }
        }

        let mut history = self.history(store, label)?;
        let similar = [history.similar_trees(label).as_slice(), similar].concat();
        for attempt in 1.. {
            let started = Instant::now();
            let Some(pack_refs) = self.send_tree(store, tree, &similar, meter, cancel)? else {
                return Ok(Pushed::NoContent);
            };
            if let Some(lost) = self.write_result(store, result)? {
                return Ok(lost);
            }
            if (pack_refs.is_new && started.elapsed() < LEAST_GRACE)
                || self.stands_firm(store, tree, &pack_refs)?
            {
                break;
            }
            tracing::debug!(attempt, "the garbage collector took part of the tree during the push");
            if attempt == ATTEMPTS {
                return Err(self.backend.unreadable(
                    &layout::manifest(tree, store.trust.own_slot()),
                    Malformed("or one of its packs was collected at once"),
                ));
            }
        }
        self.push_log(store, key)?;
        history.record(label, key, Some(tree));
        self.put_history(store, label, history)?;
        self.put_listings(store, &result.record)?;
        Ok(Pushed::Sent)
    }

    /// Sends a tree that has no result, and so lasts only for the garbage collector's grace period.
    pub fn push_tree(
        &self,
        store: &Store,
        tree: TreeId,
        similar: &[TreeId],
        meter: &Meter,
        cancel: &Cancel,
    ) -> Result<()> {
        self.read_condemned()?;
        self.send_tree(store, tree, similar, meter, cancel)?
            .map(drop)
            .ok_or(Error::ContentLost(tree))
    }

    /// Says if a garbage collector has ever run.
    fn read_condemned(&self) -> Result<bool> {
        let found = self.read_in::<CondemnedPacks>(layout::CONDEMNED_PACKS, Slot::Any);
        let has_run = !matches!(found, Ok(None));
        let condemned = unless_damaged(found)?.unwrap_or_default();
        *self.condemned.lock() = Some(condemned.packs.into_iter().collect());
        Ok(has_run)
    }

    /// The collector announces a pack, looks for results again, and then deletes. So if a pack is there
    /// and not announced now that the result is written, it stays.
    fn stands_firm(&self, store: &Store, tree: TreeId, pack_refs: &PackRefs) -> Result<bool> {
        if !self.read_condemned()? {
            return Ok(true);
        }
        let manifest = first_of(&store.trust.push_slots(), |slot| {
            self.backend.head(&layout::manifest(tree, slot))
        })?;
        Ok(manifest.is_some() && self.unsound_packs(store, &pack_refs.packs)?.is_empty())
    }

    /// Gives `None` if nobody has the tree's content.
    fn send_tree(
        &self,
        store: &Store,
        tree: TreeId,
        similar: &[TreeId],
        meter: &Meter,
        cancel: &Cancel,
    ) -> Result<Option<PackRefs>> {
        let existing =
            unless_damaged(first_of(&store.trust.push_slots(), |slot| self.manifest(tree, slot)))?;
        let packs = existing.map(|manifest| manifest.packs());
        let old_refs = |packs| PackRefs { packs, is_new: false };
        // A manifest without packs is written again, which takes it off the collector's list.
        if let Some(old) = packs.as_ref().filter(|packs| !packs.is_empty())
            && self.unsound_packs(store, old)?.is_empty()
        {
            return Ok(packs.map(old_refs));
        }
        match store.checkout(tree)? {
            // The tree's own manifest, if only some of its packs are lost, spares the rest.
            Presence::Whole(checkout) => {
                let own = packs.map(|_| tree);
                let similar = [own.as_slice(), similar].concat();
                let pack_refs = self.upload(store, &checkout, &similar, meter, cancel)?;
                Ok(Some(PackRefs { is_new: pack_refs.is_new && own.is_none(), ..pack_refs }))
            }
            Presence::Absent => Ok(packs.filter(Vec::is_empty).map(old_refs)),
            Presence::Edited => Err(Error::ContentLost(tree)),
        }
    }

    /// Says so if another result came first.
    fn write_result(&self, store: &Store, result: &Sealed<BuildResult>) -> Result<Option<Pushed>> {
        let key = result.record.derivation.key();
        for slot in Slot::of(result).and_any() {
            if !self.backend.create(&layout::result(key, slot), result.encode())? {
                match self.defer_to_existing(store, result, slot) {
                    // A signer's own slot is written, and only the spare copy has no place.
                    Err(Error::Newer { .. }) if slot != Slot::of(result) => {}
                    Err(error) => return Err(error),
                    Ok(Some(lost @ Pushed::Lost(_))) => return Ok(Some(lost)),
                    Ok(Some(_)) => self.note_use(key),
                    Ok(None) => self.backend.put(&layout::result(key, slot), result.encode())?,
                }
            }
        }
        Ok(None)
    }

    /// The first whole result in a slot wins, so that machines converge on one output for each key.
    /// Of a cache, the last snapshot wins, and so does the last rebuild of a step.
    fn defer_to_existing(
        &self,
        store: &Store,
        ours: &Sealed<BuildResult>,
        slot: Slot,
    ) -> Result<Option<Pushed>> {
        let Some(theirs) = unless_damaged(self.result_in(ours.record.derivation.key(), slot))?
        else {
            return Ok(None);
        };
        let slots = if slot == Slot::Any { vec![slot] } else { store.trust.push_slots() };
        // Otherwise those who require the sandbox could never share this key.
        let gives_way = ours.record.derivation.cache_name().is_some()
            || !store.trust.is_confined_enough(&theirs.record)
            || (ours.is_own && supersedes(&ours.record, &theirs.record));
        if gives_way || !self.holds_in(store, theirs.record.output.own.tree, &slots)? {
            return Ok(None);
        }
        let is_rival = theirs.record.output != ours.record.output && store.trust.believes(&theirs);
        Ok(Some(if is_rival { Pushed::Lost(Box::new(theirs)) } else { Pushed::AlreadyThere }))
    }

    /// The log of a result that the remote has must stay that result's.
    pub fn push_log_of_failure(&self, store: &Store, key: Key) -> Result<()> {
        match unless_damaged(self.result_in(key, Slot::Any)) {
            Ok(None) => self.push_log(store, key),
            found => unless_newer(found).map(drop),
        }
    }

    /// Sends the key's log, if the store has one that says anything.
    fn push_log(&self, store: &Store, key: Key) -> Result<()> {
        let Some(mut log) = fsutil::if_found(fs::File::open(store.log_path(key)))? else {
            return Ok(());
        };
        let len = log.metadata()?.len();
        if len == 0 {
            return Ok(());
        }
        log.seek(SeekFrom::Start(len.saturating_sub(MAX_LOG)))?;
        self.backend.put(&layout::log(key), zstd::encode_all(log.take(MAX_LOG), 3)?)
    }

    /// Copies the key's log into the store, and says if the remote had one.
    pub fn pull_log(&self, store: &Store, key: Key) -> Result<bool> {
        let log =
            self.read(&layout::log(key), MAX_RECORD, |bytes| codec::decompress(bytes, MAX_LOG))?;
        if let Some(log) = &log {
            let mut file = store.create_log(key)?;
            file.write_all(log)?;
            store.keep_log(key, file.path())?;
        }
        Ok(log.is_some())
    }
}
