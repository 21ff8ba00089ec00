//! Independent copies of trees, in a folder that the user names and may also work in. mlb replaces
//! or removes there only what it wrote and nobody has changed, and enters no mount.

mod changes;
mod marker;
mod path_map;
mod update;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use fs_err as fs;

use self::changes::{Changes, content_of, is_bytecode};
use self::marker::Marker;
pub(super) use self::marker::{MARKER, is_marked};
use self::update::Update;
use crate::fsutil::resolve;
use crate::{Checkout, Error, Result, Store};

/// A folder that mlb may fill: new, empty, or written by mlb before.
pub struct OutputFolder(PathBuf);

impl OutputFolder {
    /// None of the canonical paths in `keep` may lie in the folder.
    pub fn claim<'a>(
        path: &Path,
        store: &'a Store,
        keep: impl Iterator<Item = &'a Path>,
    ) -> Result<Self> {
        let folder = Self(path.to_owned());
        folder.check()?;
        let real = resolve(path)?;
        if keep.chain([store.root()]).any(|kept| kept.starts_with(&real))
            || real.starts_with(store.root())
        {
            return Err(
                folder.refuse("it overlaps the store, or holds the recipe, a source or a remote; name another folder")
            );
        }
        Ok(folder)
    }

    fn refuse(&self, why: impl Into<String>) -> Error {
        Error::NotAnOutputFolder { path: self.0.clone(), why: why.into() }
    }

    fn check(&self) -> Result<()> {
        // A killed run may have left its marker unwritten.
        let is_marker = |entry: std::io::Result<fs::DirEntry>| {
            entry.is_ok_and(|entry| {
                entry.file_name().as_encoded_bytes().starts_with(MARKER.as_bytes())
            })
        };
        match fs::read_dir(&self.0).map(|mut entries| entries.all(is_marker)) {
            Ok(empty) if empty || is_marked(&self.0) => Ok(()),
            Ok(_) => {
                Err(self
                    .refuse("it holds files that mlb did not write; name a new or empty folder"))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) if error.kind() == ErrorKind::NotADirectory => {
                Err(self.refuse("it is not a folder; name a new or empty folder"))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Those of these files in the folder that are there, but not as an earlier copy wrote them.
    pub fn not_as_written(&self, mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
        if let Marker::Listed(listing) = Marker::read(&self.0) {
            paths.retain(|path| {
                let (whole, mut written) =
                    (self.0.join(path), listing.get(path).into_iter().flatten());
                let found =
                    whole.symlink_metadata().ok().and_then(|it| content_of(&whole, &it).ok()?);
                found.is_some_and(|found| written.all(|it| it.content != found))
            });
        }
        paths
    }

    /// Makes the folder hold these trees, each in its subfolder (`""` for none). It works in place, as
    /// the folder may be a mount point or lie where its user cannot write.
    ///
    /// Gives the files that an earlier copy may have left, and that stay as they may be the user's.
    pub fn fill(&self, trees: &[(String, &Checkout)], store: &Store) -> Result<Vec<PathBuf>> {
        let names = || trees.iter().map(|(subfolder, _)| subfolder);
        for inner in names() {
            if let Some(outer) = names().find(|it| *it != inner && Path::new(inner).starts_with(it))
            {
                return Err(self.refuse(format!(
                    "`{inner}` would lie inside `{outer}`; copy each to a folder of its own"
                )));
            }
        }
        fs::create_dir_all(&self.0)?;
        // Parallel runs take turns, where the filesystem can lock a folder.
        let turn = fs::File::open(&self.0)?;
        let _ =
            tracing::debug_span!("lock_wait", path = %self.0.display()).in_scope(|| turn.lock());
        self.check()?;
        let marker = Marker::read(&self.0);
        let changes = Changes::find(&self.0, &marker, trees, store)?;
        if let clashes @ [_, ..] = &*changes.clashes() {
            return Err(Error::WouldReplace {
                path: self.0.clone(),
                entries: crate::some_paths(clashes),
            });
        }
        Update::new(&self.0, &changes).run()?;
        let may_be_old_copy = |path: &Path| match &marker {
            Marker::Listed(listing) => listing.contains_key(path),
            _ => !is_bytecode(path),
        };
        let left = changes.present.iter().filter(|(path, present)| {
            !present.is_mlbs && !changes.wanted.contains_key(path) && may_be_old_copy(path)
        });
        Ok(left.map(|(path, _)| path.to_owned()).collect())
    }
}
