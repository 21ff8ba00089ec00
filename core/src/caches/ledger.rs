//! `make`, `ninja` and `cargo` go by file times, and every input has an old one. So a folder cache
//! keeps a ledger of the inputs that it has seen: a tree in which each file's time says when it
//! last changed. An input then keeps that time in all later runs, since one that failed or built
//! another target may have left an object behind it.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_store::{Draft, File, FileId, Meta, Node, Tree};

/// In a ledger, the time of a file that has never changed.
const NEVER: i64 = 0;
/// Each file that gets a time is copied. Beyond these, it is cheaper to let the cache look old.
const MAX_FILES: usize = 5000;
const MAX_BYTES: u64 = 128 << 20;
/// What these unpack to has times of its own.
const ARCHIVES: [&str; 9] = ["tar", "gz", "tgz", "xz", "bz2", "zst", "zip", "whl", "crate"];

/// An installer knows these by name and version.
const PACKAGES: [&str; 6] = [".whl", ".conda", ".tar.bz2", ".tar.gz", ".zip", ".deb"];
/// No object depends on these, though they hold its flags; and CMake keeps an option's first value.
const BUILD_FILES: [&str; 9] = [
    "Makefile",
    "makefile",
    ".mk",
    "CMakeLists.txt",
    ".cmake",
    "configure",
    "Makefile.in",
    "meson.build",
    "meson_options.txt",
];
const HEADERS: [&str; 7] = [".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl"];

fn ends_in(name: &Path, endings: &[&str]) -> bool {
    endings.iter().any(|ending| name.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes()))
}

pub(crate) struct Ledger(pub(crate) Arc<Tree>);

impl Ledger {
    /// For a cache that is empty.
    pub(crate) fn begin(inputs: &Tree) -> Self {
        Self(inputs.with_meta(&|meta| meta.mtime = NEVER))
    }

    /// For a cache of packages, it notes every package that was ever among the inputs. Gives `None`
    /// if one has other bytes now, since the cache would serve the old ones.
    pub(crate) fn add_packages(&self, inputs: &Tree) -> Option<Self> {
        let mut ledger = Draft::of(&self.0);
        for (path, file) in inputs.files().into_iter().filter(|(path, _)| ends_in(path, &PACKAGES))
        {
            let name = PathBuf::from(FileId::of(path.as_os_str().as_encoded_bytes()).to_string());
            let package = Node::File(File::plain(file.blob, 0, NEVER));
            if self.0.child(&name).is_some_and(|known| *known != package) {
                return None;
            }
            ledger.put(&name, package, inputs.meta()).ok()?;
        }
        Some(Self(ledger.finish()))
    }

    /// Gives changed and new files the time `now`. Also says if that is enough, or the cache must
    /// look older than every input, as when one is gone. Gives `None` if the cache is beyond saving.
    pub(crate) fn advance(&self, inputs: &Tree, now: i64) -> Option<(Self, bool)> {
        let files = self.0.files().into_iter().filter(|(path, _)| ends_in(path, &HEADERS));
        let headers = &files.filter_map(|(path, _)| path.file_name().map(Into::into)).collect();
        [true, false].into_iter().find_map(|times_all| {
            let mut pass = Pass { now, headers, times_all, is_enough: times_all };
            let ledger = Self(pass.folder(Some(&self.0), inputs)?);
            let changed = ledger.changed();
            let bytes: u64 = changed.iter().map(|(_, file)| file.blob.size).sum();
            let is_feasible = changed.len() <= MAX_FILES
                && bytes <= MAX_BYTES
                && changed.iter().all(|(path, _)| path.to_str().is_some());
            is_feasible.then_some((ledger, pass.is_enough))
        })
    }

    fn changed(&self) -> Vec<(PathBuf, &File)> {
        self.0.files().into_iter().filter(|(_, file)| file.meta.mtime != NEVER).collect()
    }

    /// The files that need a time, by their paths in the step.
    pub(crate) fn times(&self) -> impl Iterator<Item = (PathBuf, i64)> {
        self.changed().into_iter().map(|(path, file)| (Path::new("/").join(path), file.meta.mtime))
    }
}

struct Pass<'a> {
    now: i64,
    /// A new one of such a name may hide the old one, which is all that objects depend on.
    headers: &'a HashSet<OsString>,
    /// Otherwise only files that kept their size get a time: Python and rsync take a file with the
    /// same size and time for the same, however old the cache looks.
    times_all: bool,
    is_enough: bool,
}

impl Pass<'_> {
    fn folder(&mut self, before: Option<&Tree>, inputs: &Tree) -> Option<Arc<Tree>> {
        self.is_enough &= before
            .is_none_or(|before| before.children().all(|(name, _)| inputs.child(name).is_some()));
        let mut ledger = Draft::default();
        for (name, input) in inputs.children() {
            let at = |mtime| input.with_meta(&|meta: &mut Meta| meta.mtime = mtime);
            let node = match (before.and_then(|before| before.child(name)), input) {
                (old, Node::Folder(new)) => {
                    self.is_enough &= old.is_none_or(|old| old.as_folder().is_some());
                    Node::Folder(self.folder(old.and_then(Node::as_folder).map(Arc::as_ref), new)?)
                }
                (Some(Node::File(old)), Node::File(new))
                    if (old.blob, old.meta.mode) == (new.blob, new.meta.mode) =>
                {
                    Node::File(old.clone())
                }
                (Some(_), Node::File(_)) if ends_in(name, &BUILD_FILES) => return None,
                (old, Node::File(new)) => {
                    self.is_enough &= old.is_some() || !self.headers.contains(name.as_os_str());
                    self.is_enough &= !name
                        .extension()
                        .is_some_and(|ending| ARCHIVES.iter().any(|known| ending == *known));
                    let has_same_size =
                        matches!(old, Some(Node::File(old)) if old.blob.size == new.blob.size);
                    at(if self.times_all || has_same_size { self.now } else { NEVER })
                }
                (old, other) => {
                    // A tool sees the time of what a symlink leads to.
                    self.is_enough &= old.map(Node::digest) == Some(at(NEVER).digest())
                        || !matches!(other, Node::Symlink(_));
                    at(NEVER)
                }
            };
            ledger.put(name, node, inputs.meta()).ok()?;
        }
        Some(ledger.finish())
    }
}
