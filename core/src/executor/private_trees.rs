//! Trees that pass between a driver and its jobs but are not published: `path` sources, and the
//! outputs of uncached steps. They travel encrypted like any other message, and only for one run.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use mlb_store::{Cancel, Checkout, FileId, Meter, Store, TreeId};
use serde::{Deserialize, Serialize};

use super::mail::MessageChannel;

/// Where a tree's encrypted parts are on the remote.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct EncryptedTree {
    pub(crate) id: TreeId,
    /// The receiver needs this tree too, as the parts leave out its files.
    pub(crate) base: Option<TreeId>,
    /// Random, so that it says nothing of the content.
    name: FileId,
    listing_parts: u64,
}

impl EncryptedTree {
    pub(crate) fn send(
        mailbox: &MessageChannel,
        checkout: &Checkout,
        base: Option<&Checkout>,
        meter: &Meter,
        cancel: &Cancel,
    ) -> mlb_store::Result<Self> {
        let name = FileId::of(&mlb_store::random()?);
        let sent = checkout.send_parts(base, meter, |number, bytes| {
            mailbox.send_bytes(&mailbox.part_name(name, number), bytes)?;
            cancel.check()
        });
        // A job that is cancelled may outlive its driver, which then cannot remove these.
        let listing_parts = sent.inspect_err(|_| mailbox.discard_parts(Some(name)))?;
        let base = base.map(|base| base.tree.id());
        Ok(Self { id: checkout.tree.id(), base, name, listing_parts })
    }

    pub(crate) fn receive(
        &self,
        mailbox: &MessageChannel,
        store: &Store,
        base: Option<&Checkout>,
        meter: &Meter,
        cancel: &Cancel,
    ) -> mlb_store::Result<Checkout> {
        store.receive_parts(self.id, self.listing_parts, base, meter, |number| {
            cancel.check()?;
            let name = mailbox.part_name(self.name, number);
            let missing = || {
                io::Error::other(format!(
                    "the letter {name} was removed from the remote during the run; run it again"
                ))
            };
            Ok(mailbox.read_bytes(&name)?.ok_or_else(missing)?)
        })
    }
}

/// The encrypted trees that one process of a run knows of.
pub(crate) struct PrivateTrees<'a> {
    pub(crate) mailbox: &'a MessageChannel,
    pub(crate) sent: &'a SentTrees,
}

#[derive(Default)]
pub(crate) struct SentTrees {
    trees: Mutex<HashMap<TreeId, EncryptedTree>>,
    /// The remote may hold parts of this run's, also of a tree that was never announced.
    pub(super) needs_cleanup: AtomicBool,
}

impl SentTrees {
    fn trees(&self) -> MutexGuard<'_, HashMap<TreeId, EncryptedTree>> {
        self.trees.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It comes before the driver or a job sends one.
    pub(crate) fn expect_parts(&self) {
        self.needs_cleanup.store(true, Ordering::SeqCst);
    }

    /// A tree that is known, if only as a base, can be had already. So no chain of bases is a cycle.
    pub(crate) fn add(&self, tree: EncryptedTree) {
        let mut trees = self.trees();
        let mut bases = std::iter::successors(tree.base, |base| trees.get(base)?.base);
        if !bases.any(|base| base == tree.id) {
            trees.entry(tree.id).or_insert(tree);
        }
    }

    pub(crate) fn get(&self, id: TreeId) -> Option<EncryptedTree> {
        self.trees().get(&id).copied()
    }

    /// Those among `ids` and their bases.
    pub(crate) fn needed_for(&self, ids: &[TreeId]) -> Vec<EncryptedTree> {
        let chain = |id: &TreeId| std::iter::successors(self.get(*id), |tree| self.get(tree.base?));
        ids.iter().flat_map(chain).collect()
    }
}
