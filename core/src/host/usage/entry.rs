//! The state of one file, link or folder of the host, in a few words.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mlb_store::DigestCache;

use super::dependency::{LINK, escaped};

/// The state of what could not be examined. No result records it, so it never holds.
pub(crate) const UNKNOWN: &str = "unknown";
pub(super) const UNREADABLE: &str = "unreadable";

/// The state of something that exists, with a file's content if there are `digests`.
pub(super) fn state_of(path: &Path, found: &Metadata, digests: Option<&DigestCache>) -> String {
    let kind = if found.mode() & 0o111 == 0 { "file" } else { "program" };
    match digests {
        _ if found.is_dir() => "folder".into(),
        _ if found.is_symlink() => {
            path.read_link().map_or(UNKNOWN.into(), |target| format!("{LINK}{}", escaped(&target)))
        }
        _ if !found.is_file() => "special".into(),
        None => kind.into(),
        Some(digests) => match digests.digest(path, found) {
            Ok(digest) => format!("{kind} {digest:.32}"),
            // A program can be run without being readable.
            Err(_) if is_denied(path) => {
                format!("{UNREADABLE} {kind} {} {}", found.len(), found.mtime())
            }
            Err(_) => UNKNOWN.into(),
        },
    }
}

fn is_denied(path: &Path) -> bool {
    rustix::fs::access(path, rustix::fs::Access::READ_OK) == Err(rustix::io::Errno::ACCESS)
}
