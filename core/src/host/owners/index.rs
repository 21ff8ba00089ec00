//! A table from paths to packages, which takes a whole system's 100,000 paths in a few milliseconds.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Package {
    pub(crate) name: String,
    pub(crate) version: String,
}

/// A package's position in its index.
pub(super) type PackageId = u32;
const BUCKETS: usize = 1024;

/// It keeps only a hash of each path. A collision could at worst put a wrong name in an explanation.
#[derive(Default)]
pub(super) struct Index {
    packages: Vec<Arc<Package>>,
    ids: HashMap<Arc<Package>, PackageId>,
    /// Far more paths are added than looked up. So they are only appended to a bucket, which takes a
    /// fraction of the cache misses of a `HashMap`.
    buckets: Vec<Vec<(u32, PackageId)>>,
    assigned: HashMap<(usize, u32), Option<PackageId>>,
}

impl Index {
    /// A package that is installed for two architectures gets one id.
    pub(super) fn package(&mut self, name: &str, version: &str) -> PackageId {
        let package = Arc::new(Package { name: name.into(), version: version.into() });
        *self.ids.entry(package.clone()).or_insert_with(|| {
            self.packages.push(package);
            self.packages.len() as PackageId - 1
        })
    }

    pub(super) fn add(&mut self, path: &str, package: PackageId) {
        if self.is_empty() {
            self.buckets.resize(BUCKETS, Vec::new());
        }
        let (bucket, tag) = place(path.as_bytes());
        self.buckets[bucket].push((tag, package));
    }

    /// Gives a path to this package or to nobody, whoever else lists it.
    pub(super) fn assign(&mut self, path: &str, package: Option<PackageId>) {
        self.assigned.insert(place(path.as_bytes()), package);
    }

    /// A path that several packages list, as they do their folders, has no owner.
    pub(super) fn owner(&self, path: &Path) -> Option<Arc<Package>> {
        let (bucket, tag) = place(path.as_os_str().as_bytes());
        let mut listers = self.buckets.get(bucket)?.iter().filter(|entry| entry.0 == tag);
        let id = match self.assigned.get(&(bucket, tag)) {
            Some(id) => *id,
            None => listers.next().filter(|first| listers.all(|it| it == *first)).map(|it| it.1),
        };
        Some(self.packages[id? as usize].clone())
    }

    pub(super) fn packages(&self) -> &[Arc<Package>] {
        &self.packages
    }

    pub(super) fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }
}

/// A path's bucket, and what tells it from the others there.
fn place(path: &[u8]) -> (usize, u32) {
    let hash = hash(path);
    ((hash >> 32) as usize % BUCKETS, hash as u32)
}

/// A folded multiplication for each 16 bytes. The standard library's SipHash is several times slower.
fn hash(mut bytes: &[u8]) -> u64 {
    let mix = |state: u64, block: [u8; 16]| {
        let block = u128::from_le_bytes(block);
        let (low, high) = (block as u64 ^ state, (block >> 64) as u64 ^ 0x9e37_79b9_7f4a_7c15);
        let product = low as u128 * high as u128;
        product as u64 ^ (product >> 64) as u64
    };
    let mut state = 0xa076_1d64_78bd_642f;
    while let Some((block, rest)) = bytes.split_first_chunk() {
        (state, bytes) = (mix(state, *block), rest);
    }
    let mut last = [0; 16];
    last[..bytes.len()].copy_from_slice(bytes);
    mix(state, last)
}
