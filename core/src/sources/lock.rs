//! Writing `mlb.lock`. A build adds each pin at once, since results come to depend on it; `mlb lock`
//! writes once at the end, and only if everything was resolved.

use mlb_fetchers::{Entry, Lock, Pin, Spec};
use mlb_store::TreeId;

use super::SourceResolver;
use crate::error::Failure;
use crate::options::Mode;
use crate::plan::locking::Locking;
use crate::plan::{NodeId, PlannedRecipe};

impl SourceResolver<'_> {
    /// The failure of a source whose pin --locked may not add or replace.
    pub(super) fn refuse_to_pin(&self, id: NodeId, has_pin: bool) -> Failure {
        let node = &self.plan.nodes[id];
        let name = self.locking_of(id).name_of(&node.definition);
        self.findings.lock().stale_pins.insert(format!("{}{name}", self.plan.recipe_of(id).prefix));
        let diagnostic = crate::plan::locking::unpinned(node);
        let stale = "mlb.lock is stale: local files have changed since they were pinned, and --locked keeps the pin";
        let cause = if has_pin { stale } else { &diagnostic.message };
        Failure::new(format!("{cause}; {}", diagnostic.remedy))
    }

    /// Whether another run has written this entry since this one read the lock. An older pin has
    /// been examined already, and gives way to the one that this run makes.
    fn is_by_another_run(&self, id: NodeId, entry: &Entry) -> bool {
        let mut older = self.locking_of(id).lock.entries.iter();
        !older.any(|old| old.spec == entry.spec && old.pin == entry.pin)
    }

    pub(super) fn is_locked(&self, id: NodeId) -> bool {
        self.plan.nodes[id].pinned().is_some_and(|source| source.is_locked)
    }

    fn writes_at_once(&self) -> bool {
        matches!(self.options.mode, Mode::Build | Mode::NoBuild)
            && !self.plan.recipes[0].locking.is_frozen
    }

    fn write_lock<T>(&self, locking: &Locking, change: impl FnOnce(&mut Lock) -> T) -> Option<T> {
        let written = locking.file.update(change);
        written
            .inspect_err(|error| {
                self.reporter.warn(format!(
                    "mlb.lock is not updated, so another run may get other sources: {error}"
                ))
            })
            .ok()
    }

    pub(crate) fn write_salts(&self) {
        for PlannedRecipe { locking, .. } in &self.plan.recipes {
            if self.writes_at_once() && !locking.new_salts.is_empty() {
                self.write_lock(locking, |lock| lock.salts.extend(locking.new_salts.clone()));
            }
        }
    }

    /// The pins that this run has made or confirmed for the sources of one recipe.
    fn pins_of(&self, recipe: usize) -> Vec<(NodeId, Entry)> {
        let findings = self.findings.lock();
        findings
            .pins
            .iter()
            .filter(|(id, _)| self.plan.nodes[*id].recipe == recipe)
            .cloned()
            .collect()
    }

    /// The pin that another entry of the matrix, or another process, has made since the run began.
    pub(super) fn pinned_meanwhile(&self, id: NodeId, spec: &Spec) -> Option<Pin> {
        let (locking, node) = (self.locking_of(id), &self.plan.nodes[id]);
        let name = locking.name_of(&node.definition);
        let is_ours = |entry: &Entry| entry.name == name && entry.spec == *spec;
        let in_run = self.pins_of(node.recipe).into_iter().map(|(_, entry)| entry).find(is_ours);
        let may_read = self.is_locked(id) && !locking.updates(&node.definition);
        let on_disk = || {
            let entries = locking.file.read().ok().filter(|_| may_read)?.entries;
            entries.into_iter().find(|entry| is_ours(entry) && self.is_by_another_run(id, entry))
        };
        Some(in_run.or_else(on_disk)?.pin)
    }

    /// Notes a pin and adds it to the lock. If another run has pinned the source first, that pin is
    /// given back in its place.
    pub(super) fn keep_pin(
        &self,
        id: NodeId,
        spec: &Spec,
        pin: Pin,
        read_from: Option<TreeId>,
    ) -> Pin {
        let name = self.locking_of(id).name_of(&self.plan.nodes[id].definition);
        let mut entry = Entry { name, spec: spec.clone(), pin, read_from };
        if self.is_locked(id)
            && self.writes_at_once()
            && !self.locking_of(id).lock.entries.contains(&entry)
        {
            entry.pin = self
                .write_lock(self.locking_of(id), |lock| self.merge(id, entry.clone(), lock))
                .unwrap_or(entry.pin);
        }
        self.findings.lock().pins.push((id, entry.clone()));
        entry.pin
    }

    fn merge(&self, id: NodeId, mut entry: Entry, lock: &mut Lock) -> Pin {
        let node = &self.plan.nodes[id];
        if let Some(first) = lock.find(&entry.name, &entry.spec).filter(|first| {
            !self.locking_of(id).updates(&node.definition) && self.is_by_another_run(id, first)
        }) {
            entry.pin = first.pin.clone();
        }
        if node.is_fixed {
            lock.keep_only(&entry.name, &[&entry.spec]);
        }
        lock.put(entry.clone());
        entry.pin
    }

    /// For `mlb lock`: writes every pin and salt, and drops those that nothing can ask for any more.
    /// Under --locked it only notes what would change.
    pub(crate) fn write_whole_lock(&self) -> Result<(), mlb_fetchers::Error> {
        (0..self.plan.recipes.len()).try_for_each(|recipe| self.write_lock_of(recipe))
    }

    fn write_lock_of(&self, recipe: usize) -> Result<(), mlb_fetchers::Error> {
        let PlannedRecipe { locking, prefix, .. } = &self.plan.recipes[recipe];
        let mut entries = self.pins_of(recipe);
        entries.retain(|(id, _)| self.is_locked(*id));
        let change = |lock: &mut Lock| {
            for (id, entry) in &entries {
                self.merge(*id, entry.clone(), lock);
            }
            lock.salts.extend(locking.new_salts.clone());
            locking.prune(lock, &Vec::from_iter(entries.iter().map(|(_, entry)| entry)));
        };
        if !locking.is_frozen {
            for name in locking.lock.disputed() {
                self.reporter.warn(format!(
                    "both sides of a merge had changed the pin of `{name}`, so neither is kept"
                ));
            }
            return locking.file.update(change);
        }
        let mut changed = locking.lock.clone();
        change(&mut changed);
        let stale = changed.differences(&locking.lock);
        self.findings.lock().stale_pins.extend(stale.iter().map(|name| format!("{prefix}{name}")));
        Ok(())
    }
}
