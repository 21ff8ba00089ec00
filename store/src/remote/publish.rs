//! Publishing results, with their logs and the hints that the next push starts from.

use std::io::{Read, Seek, SeekFrom, Write};

use fs_err as fs;

use super::backend::MAX_RECORD;
use super::{Remote, layout, unless_damaged};
use crate::format::codec::{Malformed, Record};
use crate::{
    BuildResult, Cancel, Error, History, Key, Presence, Result, Sealed, StepLabel, Store, TreeId,
    fsutil,
};

/// Only this much of the end of a log travels.
const MAX_LOG: u64 = 8 << 20;

#[derive(Debug, PartialEq, Eq)]
pub enum Pushed {
    Sent,
    AlreadyThere,
    /// The remote has this other valid result for the key, and keeps it.
    Lost(Box<Sealed<BuildResult>>),
    /// Neither the remote nor the store has the output's content.
    NoContent,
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
        cancel: &Cancel,
    ) -> Result<Pushed> {
        let (key, tree) = (result.record.derivation.key(), result.record.output.own.tree);
        if let Some(settled) = self.defer_to_existing(store, result)? {
            return Ok(settled);
        }
        let hint = layout::history(label);
        let history = unless_damaged(self.read(&hint, MAX_RECORD, Sealed::<History>::decode))?;
        let mut history = history.map(|sealed| sealed.record).unwrap_or_default();
        if !self.holds(store, tree)? {
            let checkout = match store.checkout(tree)? {
                Presence::Whole(checkout) => checkout,
                Presence::Absent => return Ok(Pushed::NoContent),
                Presence::Edited => return Err(Error::ContentLost(tree)),
            };
            // The tree's own manifest, if only some of its packs are lost, spares the rest.
            let similar = [&[tree], history.similar_trees(label).as_slice(), similar].concat();
            self.upload(store, &checkout, &similar, cancel)?;
        }
        if !self.backend.create(&layout::result(key), result.encode())? {
            match self.defer_to_existing(store, result)? {
                Some(lost @ Pushed::Lost(_)) => return Ok(lost),
                Some(_) => {}
                None => self.backend.put(&layout::result(key), result.encode())?,
            }
        }
        self.push_log(store, key)?;
        history.record(label, key, Some(tree));
        self.backend.put(&hint, Sealed::unsigned(history).encode())?;
        Ok(Pushed::Sent)
    }

    /// The first valid result wins, so that machines converge on one output for each key.
    fn defer_to_existing(
        &self,
        store: &Store,
        ours: &Sealed<BuildResult>,
    ) -> Result<Option<Pushed>> {
        let Some(theirs) = unless_damaged(self.result(ours.record.derivation.key()))? else {
            return Ok(None);
        };
        if !self.holds(store, theirs.record.output.own.tree)? {
            return Ok(None);
        }
        if theirs.record.output == ours.record.output {
            return Ok(Some(Pushed::AlreadyThere));
        }
        Ok(Some(Pushed::Lost(Box::new(theirs))))
    }

    /// Sends the key's log, if the store has one that says anything.
    pub fn push_log(&self, store: &Store, key: Key) -> Result<()> {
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
        let log = self.read(&layout::log(key), MAX_RECORD, |bytes| {
            let mut log = Vec::new();
            let read = zstd::Decoder::new(bytes)
                .and_then(|decoder| decoder.take(MAX_LOG).read_to_end(&mut log));
            read.map(|_| log).map_err(|_| Malformed("does not decompress"))
        })?;
        if let Some(log) = &log {
            let mut file = store.create_log(key)?;
            file.write_all(log)?;
            store.keep_log(key, file.path())?;
        }
        Ok(log.is_some())
    }
}
