//! The digests of single files outside the store, kept so that a file is read again only after it has
//! changed.

use std::collections::HashMap;
use std::fs::Metadata;
use std::path::Path;

use parking_lot::Mutex;

use super::Store;
use super::stat_cache::{Fingerprint, Seen, StatCache};
use crate::{FileId, Result, content, fsutil};

/// Past this many files, those that the present run has not hashed are forgotten.
const MAX_FILES: usize = 1_000_000;

pub struct DigestCache {
    name: FileId,
    known: HashMap<Fingerprint, FileId>,
    added: Mutex<HashMap<Fingerprint, FileId>>,
}

impl Store {
    pub fn digest_cache(&self, name: &Path) -> DigestCache {
        let name = FileId::of(&[b"digests\0", name.as_os_str().as_encoded_bytes()].concat());
        let known = StatCache::load(self, name).by_fingerprint();
        DigestCache { name, known, added: Mutex::default() }
    }
}

impl DigestCache {
    /// `found` is what `stat` has just given for the file.
    pub fn digest(&self, path: &Path, found: &Metadata) -> Result<FileId> {
        let fingerprint = Fingerprint::of(path, found);
        let known = self.known.get(&fingerprint).copied();
        if let Some(digest) = known.or_else(|| self.added.lock().get(&fingerprint).copied()) {
            return Ok(digest);
        }
        let started = fsutil::now_nanos();
        let digest = content::hash_blob(path, found.len())?.id;
        if fingerprint.had_settled_by(started) {
            self.added.lock().insert(fingerprint, digest);
        }
        Ok(digest)
    }

    pub fn save(mut self, store: &Store) {
        let added = std::mem::take(self.added.get_mut());
        if added.is_empty() {
            return;
        }
        let is_full = self.known.len() + added.len() > MAX_FILES;
        let all = self.known.drain().filter(|_| !is_full).chain(added);
        // Of two states of one file, the later stays.
        let by_path: HashMap<_, _> = all
            .map(|(fingerprint, content)| (fingerprint.path_hash, Seen { fingerprint, content }))
            .collect();
        // Without the cache, the next run only takes longer.
        let _ =
            StatCache { tree: None, files: by_path.into_values().collect() }.save(store, self.name);
    }
}
