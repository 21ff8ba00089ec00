//! Writing `.git/index` for `keep_git`. One written by git would hold this machine's inodes and times, and
//! one without sizes and times makes `git diff-index` call every file changed.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use mlb_store::{Draft, EPOCH, Node};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::checkout::Listed;

/// The index, in git's format 2, of the `entries` that lie under `folder` in the draft.
pub(super) fn encode(entries: &[Listed], folder: &Path, draft: &Draft) -> Vec<u8> {
    let mut entries: Vec<_> =
        entries.iter().map(|entry| (entry.path.as_os_str().as_bytes(), entry)).collect();
    entries.sort_by_key(|(path, _)| *path);
    let mut bytes = [*b"DIRC", 2u32.to_be_bytes(), (entries.len() as u32).to_be_bytes()].concat();
    for (path, entry) in entries {
        let (time, size) = match draft.leaf(&folder.join(&entry.path)) {
            Some(Node::File(file)) => (file.meta.mtime, file.blob.size),
            Some(Node::Symlink(link)) => (link.meta.mtime, link.target.len() as u64),
            _ => (EPOCH, 0),
        };
        let start = bytes.len();
        // Change time, modification time, device, inode, mode, owner, group and size.
        let stat = [0, 0, time as u32, 0, 0, 0, entry.mode, 0, 0, size as u32];
        bytes.extend(stat.iter().flat_map(|field| field.to_be_bytes()));
        let pairs =
            (0..entry.object.len()).step_by(2).filter_map(|at| entry.object.get(at..at + 2));
        bytes.extend(pairs.filter_map(|pair| u8::from_str_radix(pair, 16).ok()));
        bytes.extend((path.len().min(0xfff) as u16).to_be_bytes());
        bytes.extend(path);
        bytes.resize(start + (bytes.len() + 1 - start).next_multiple_of(8), 0);
    }
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &bytes);
    bytes.extend(checksum.as_ref());
    bytes
}
