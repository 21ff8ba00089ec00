//! Writing `mlb.lock`. A build adds each pin at once, since results come to depend on it; `mlb lock`
//! writes once at the end, and only if everything was resolved.

use std::sync::{Mutex, MutexGuard, PoisonError};

use mlb_fetchers::{Entry, Lock, Pin, Spec};
use mlb_store::TreeId;

use super::Mode;
use super::context::Context;
use crate::plan::{NodeId, Work};

/// The pins that this run has made or confirmed.
#[derive(Default)]
pub(super) struct Pins(Mutex<Vec<(NodeId, Entry)>>);

impl Pins {
    fn entries(&self) -> MutexGuard<'_, Vec<(NodeId, Entry)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Context<'_> {
    pub(super) fn is_locked(&self, id: NodeId) -> bool {
        matches!(&self.plan.nodes[id].work, Work::Pinned(source) if source.is_locked)
    }

    fn writes_at_once(&self) -> bool {
        matches!(self.options.mode, Mode::Build | Mode::NoBuild) && !self.plan.locking.is_frozen
    }

    fn write_lock<T>(&self, change: impl FnOnce(&mut Lock) -> T) -> Option<T> {
        let written = self.plan.locking.file.update(change);
        written
            .inspect_err(|error| {
                self.warn(format!(
                    "mlb.lock is not updated, so another run may get other sources: {error}"
                ))
            })
            .ok()
    }

    pub(super) fn write_salts(&self) {
        let salts = &self.plan.locking.new_salts;
        if self.writes_at_once() && !salts.is_empty() {
            self.write_lock(|lock| lock.salts.extend(salts.clone()));
        }
    }

    /// The pin that another entry of the matrix, or another process, has made since the run began.
    pub(super) fn pinned_meanwhile(&self, id: NodeId, spec: &Spec) -> Option<Pin> {
        let (locking, node) = (&self.plan.locking, &self.plan.nodes[id]);
        let name = locking.name_of(&node.definition);
        let is_ours = |entry: &Entry| entry.name == name && entry.spec == *spec;
        let in_run = self
            .pins
            .entries()
            .iter()
            .map(|(_, entry)| entry)
            .find(|entry| is_ours(entry))
            .cloned();
        let may_read = self.is_locked(id) && !locking.updates(&node.definition);
        let on_disk =
            || locking.file.read().ok().filter(|_| may_read)?.entries.into_iter().find(is_ours);
        Some(in_run.or_else(on_disk)?.pin)
    }

    /// Gives the pin that holds, which is another run's if that came first.
    pub(super) fn keep_pin(
        &self,
        id: NodeId,
        spec: &Spec,
        pin: Pin,
        read_from: Option<TreeId>,
    ) -> Pin {
        let name = self.plan.locking.name_of(&self.plan.nodes[id].definition);
        let mut entry = Entry { name, spec: spec.clone(), pin, read_from };
        if self.is_locked(id)
            && self.writes_at_once()
            && !self.plan.locking.lock.entries.contains(&entry)
        {
            entry.pin =
                self.write_lock(|lock| self.merge(id, entry.clone(), lock)).unwrap_or(entry.pin);
        }
        self.pins.entries().push((id, entry.clone()));
        entry.pin
    }

    fn merge(&self, id: NodeId, mut entry: Entry, lock: &mut Lock) -> Pin {
        let node = &self.plan.nodes[id];
        if let Some(first) = lock
            .find(&entry.name, &entry.spec)
            .filter(|_| !self.plan.locking.updates(&node.definition))
        {
            entry.pin = first.pin.clone();
        }
        if node.is_fixed {
            lock.keep_only(&entry.name, &[&entry.spec]);
        }
        lock.put(entry.clone());
        entry.pin
    }

    /// For `mlb lock`: writes every pin and salt, and drops those that nothing can ask for any more.
    pub(super) fn write_whole_lock(&self) -> Result<(), mlb_fetchers::Error> {
        let locking = &self.plan.locking;
        let mut entries = self.pins.entries().clone();
        entries.retain(|(id, _)| self.is_locked(*id));
        locking.file.update(|lock| {
            for (id, entry) in &entries {
                self.merge(*id, entry.clone(), lock);
            }
            for (_, entry) in entries
                .iter()
                .filter(|(id, _)| locking.is_complete(&self.plan.nodes[*id].definition))
            {
                let in_use = entries
                    .iter()
                    .filter(|(_, other)| other.name == entry.name)
                    .map(|(_, other)| &other.spec);
                lock.keep_only(&entry.name, &in_use.collect::<Vec<_>>());
            }
            lock.entries.retain(|entry| !locking.is_gone(&entry.name));
            lock.salts.extend(locking.new_salts.clone());
            lock.salts.retain(|step, _| !locking.is_gone(step));
        })
    }
}
