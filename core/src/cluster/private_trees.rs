//! Trees that pass between a driver and its jobs but are not published: `path` sources, and the
//! outputs of uncached steps. They travel encrypted like any other message, and only for one run.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use mlb_store::{Cancel, Checkout, Direction, FileId, Meter, Presence, TreeId};
use parking_lot::Mutex;

use super::channel::MessageChannel;
use super::protocol::EncryptedTree;
use crate::error::Failure;
use crate::tiers::{CacheTiers, Subject};

/// The encrypted trees that this process knows of.
pub(crate) struct PrivateTrees {
    pub(super) channel: MessageChannel,
    trees: Mutex<HashMap<TreeId, EncryptedTree>>,
    /// The remote may hold parts from this run, even of a tree that was never announced.
    pub(super) needs_cleanup: AtomicBool,
}

impl PrivateTrees {
    pub(super) fn new(channel: MessageChannel) -> Self {
        Self { channel, trees: Mutex::default(), needs_cleanup: AtomicBool::default() }
    }

    pub(super) fn send(
        &self,
        checkout: &Checkout,
        base: Option<&Checkout>,
        meter: &Meter,
        cancel: &Cancel,
    ) -> mlb_store::Result<EncryptedTree> {
        let (channel, name) = (&self.channel, FileId::of(&mlb_store::random()?));
        let sent = checkout.send_parts(base, meter, |number, bytes| {
            channel.send_bytes(&channel.part_name(name, number), bytes)?;
            cancel.check()
        });
        // A job that is cancelled may outlive its driver, which then cannot remove the parts.
        let listing_parts = sent.inspect_err(|_| channel.discard_parts(Some(name)))?;
        let base = base.map(|base| base.tree.id());
        Ok(EncryptedTree { id: checkout.tree.id(), base, name, listing_parts })
    }

    /// Gives a tree from the store, or else downloads it in whichever form a remote has it.
    pub(crate) fn obtain(
        &self,
        tiers: &CacheTiers,
        subject: &Subject,
        id: TreeId,
    ) -> Result<Option<Checkout>, Failure> {
        if let Presence::Whole(checkout) = tiers.store.checkout(id)? {
            return Ok(Some(checkout));
        }
        let Some(tree) = self.get(id) else { return tiers.pull(subject, id, None) };
        let base = match tree.base.map(|base| self.obtain(tiers, subject, base)).transpose()? {
            Some(None) => return Ok(None),
            base => base.flatten(),
        };
        let read_part = |number| {
            tiers.cancel.check()?;
            let name = self.channel.part_name(tree.name, number);
            let missing = || {
                io::Error::other(format!(
                    "the letter {name} was removed from the remote during the run; run it again"
                ))
            };
            Ok(self.channel.read_bytes(&name)?.ok_or_else(missing)?)
        };
        let meter = tiers.meter(Direction::Down, &subject.title);
        let received =
            tiers.store.receive_parts(id, tree.listing_parts, base.as_ref(), &meter, read_part);
        tiers.or_miss(received.map(Some))
    }

    /// The driver calls this before it or a job sends a tree.
    pub(crate) fn expect_parts(&self) {
        self.needs_cleanup.store(true, Ordering::SeqCst);
    }

    /// A tree that is already known, even as a base, is not added again, so bases form no cycle.
    pub(crate) fn add(&self, tree: EncryptedTree) {
        let mut trees = self.trees.lock();
        let mut bases = std::iter::successors(tree.base, |base| trees.get(base)?.base);
        if !bases.any(|base| base == tree.id) {
            trees.entry(tree.id).or_insert(tree);
        }
    }

    pub(crate) fn get(&self, id: TreeId) -> Option<EncryptedTree> {
        self.trees.lock().get(&id).copied()
    }

    /// The encrypted trees among `ids`, with their bases.
    pub(crate) fn needed_for(&self, ids: &[TreeId]) -> Vec<EncryptedTree> {
        let chain = |id: &TreeId| std::iter::successors(self.get(*id), |tree| self.get(tree.base?));
        ids.iter().flat_map(chain).collect()
    }
}
