//! Ties each entry of a compile cache to what its writer had used of the host. Bazel does not look at
//! the compiler, and ccache not at the assembler, so an entry may serve only where all that holds.
//!
//! An entry begins with a random label. Before entries are pushed, a note under their label lists
//! what the step has used so far, and later entries get a new label. One without a note serves nobody.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use mlb_store::{CacheUse, EntryCache, EntryReader, FileId, HostUse};
use parking_lot::Mutex;

const MAX_NOTE: u64 = 64 << 20;

type Label = [u8; 32];

/// The step that a cache is served to.
pub(crate) trait StepHost: Sync {
    /// All that it has used so far, itself or through caches.
    fn used(&self) -> io::Result<HostUse>;
    fn admits(&self, used: &HostUse) -> bool;
    fn inherit(&self, used: HostUse);
}

/// A build outside mlb, of which nothing is known. Its `--scope` stands for its toolchain.
pub(crate) struct Outside;

impl StepHost for Outside {
    fn used(&self) -> io::Result<HostUse> {
        Ok(HostUse::new())
    }

    fn admits(&self, _: &HostUse) -> bool {
        true
    }

    fn inherit(&self, _: HostUse) {}
}

#[derive(Clone)]
enum Verdict {
    Refused,
    /// The entries may serve, and the step takes on these dependencies when the first one does.
    Admitted(Arc<HostUse>),
    Inherited,
}

pub(crate) struct Entries<'a> {
    cache: EntryCache<'a>,
    host: &'a dyn StepHost,
    /// The label of the entries that have no note yet.
    open: Mutex<Option<Label>>,
    verdicts: Mutex<HashMap<Label, Verdict>>,
}

fn name_of_note(label: &Label) -> String {
    // A tool's names have no space, as they come from a URL.
    format!("host {}", FileId::of(label))
}

impl<'a> Entries<'a> {
    pub(crate) fn new(cache: EntryCache<'a>, host: &'a dyn StepHost) -> Self {
        Self { cache, host, open: Mutex::default(), verdicts: Mutex::default() }
    }

    fn judge(&self, label: &Label) -> Verdict {
        let note = self.cache.find(&name_of_note(label), &|_| true);
        let used = note
            .and_then(|note| serde_json::from_reader(io::BufReader::new(note.take(MAX_NOTE))).ok());
        used.filter(|used| self.host.admits(used))
            .map_or(Verdict::Refused, |it| Verdict::Admitted(it.into()))
    }

    /// Reads an entry's label, and says whether the entry may serve.
    fn accepts(&self, name: &str, entry: &mut EntryReader, will_serve: bool) -> bool {
        let mut label = Label::default();
        if entry.read_exact(&mut label).is_err() {
            return false;
        }
        // Bazel names these by their content, and reaches them only through other entries.
        if name.starts_with("cas/") {
            return true;
        }
        let mut verdicts = self.verdicts.lock();
        let verdict = verdicts.entry(label).or_insert_with(|| self.judge(&label));
        if let (Verdict::Admitted(used), true) = (&*verdict, will_serve) {
            self.host.inherit(HostUse::clone(used));
            *verdict = Verdict::Inherited;
        }
        !matches!(verdict, Verdict::Refused)
    }

    pub(crate) fn get(&self, name: &str) -> Option<EntryReader> {
        self.cache.get(name, &|entry| self.accepts(name, entry, true))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.cache.has(name, &|entry| self.accepts(name, entry, false))
    }

    pub(crate) fn put(
        &self,
        name: &str,
        size: u64,
        content: &mut dyn Read,
        veto: &dyn Fn(&Path) -> io::Result<Option<String>>,
    ) -> mlb_store::Result<()> {
        let fresh = mlb_store::random()?;
        let label = *self.open.lock().get_or_insert(fresh);
        self.verdicts.lock().insert(label, Verdict::Inherited);
        self.cache.put(name, size + label.len() as u64, &mut label.as_slice().chain(content), veto)
    }

    pub(crate) fn remove(&self, name: &str) {
        self.cache.remove(name)
    }

    pub(crate) fn has_full_batch(&self) -> bool {
        self.cache.has_full_batch()
    }

    /// The label is taken first, so that the note covers all that went into its entries.
    fn write_note(&self) -> mlb_store::Result<()> {
        let Some(label) = self.open.lock().take() else { return Ok(()) };
        let used = serde_json::to_vec(&self.host.used()?).map_err(io::Error::from)?;
        self.cache.put_note(&name_of_note(&label), &used)
    }

    pub(crate) fn push(&self) -> mlb_store::Result<()> {
        let noted = self.write_note();
        self.cache.push();
        self.cache.trim();
        noted
    }

    pub(crate) fn close(&self) -> (mlb_store::Result<()>, CacheUse) {
        (self.write_note(), self.cache.close())
    }
}
