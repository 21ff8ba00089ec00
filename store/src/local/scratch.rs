//! Temporary space on the store's filesystem. What a killed process leaves, the next one removes.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use fs_err as fs;

use super::lock::Lock;
use super::{Area, Store};
use crate::{Result, TreeId, fsutil};

/// A folder that is removed when this is dropped.
#[derive(Debug)]
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Whatever cannot be removed now is removed by a later process.
        let _ = fsutil::remove_all(&self.0);
    }
}

/// One process's folder in `tmp/`. The process holds the lock beside it for as long as it lives.
pub(super) struct Workspace {
    /// This field comes first, so that its thread has ended when the folder is removed.
    sweeper: Sweeper,
    folder: Scratch,
    _lock: Lock,
    names_given: u64,
    leased: HashSet<TreeId>,
}

/// A thread that removes scratch folders while the next step runs.
#[derive(Default)]
struct Sweeper(Option<(SyncSender<Scratch>, JoinHandle<()>)>);

impl Drop for Sweeper {
    fn drop(&mut self) {
        if let Some((queue, thread)) = self.0.take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}

/// The file in a workspace that lists the trees which its process uses, one to a line.
const LEASES: &str = "leases";

/// A name that is unique among the processes that share a store, and that sorts by time.
pub(super) fn unique_name() -> String {
    format!("{:016x}-{:x}", fsutil::now_nanos(), std::process::id())
}

impl Store {
    pub fn scratch(&self) -> Result<Scratch> {
        let path = self.temporary_path()?;
        fs::create_dir(&path)?;
        Ok(Scratch(path))
    }

    /// Makes a folder for the user's own files, which the garbage collector never removes.
    pub fn folder_to_keep(&self) -> Result<PathBuf> {
        let path = self.path(Area::Saved, unique_name());
        fsutil::with_parent(&path, || fs::create_dir(&path))?;
        make_private(&path).map(|()| path)
    }

    /// Removes a scratch folder in the background. It blocks only while a backlog is being removed.
    pub fn discard(&self, scratch: Scratch) {
        let queue = self.with_workspace(|workspace| {
            let (queue, _) = workspace.sweeper.0.get_or_insert_with(|| {
                let (queue, discarded) = mpsc::sync_channel(1);
                (queue, thread::spawn(move || discarded.into_iter().for_each(drop)))
            });
            Ok(queue.clone())
        });
        let _ = queue.map(|queue| queue.send(scratch));
    }

    /// Protects a tree from garbage collection until this process ends. Call it before using one.
    pub fn lease(&self, tree: TreeId) -> Result<()> {
        self.with_workspace(|workspace| {
            if workspace.leased.insert(tree) {
                let path = workspace.folder.0.join(LEASES);
                let mut leases = fs::File::options().append(true).create(true).open(path)?;
                leases.write_all(format!("{tree}\n").as_bytes())?;
            }
            Ok(())
        })?;
        // A collector that missed the lease holds this lock until it is done with the tree.
        self.lock_tree(tree).map(drop)
    }

    /// Gives up this process's leases, so that it can itself remove the trees that it has looked
    /// at.
    pub fn end_leases(&self) -> Result<()> {
        self.with_workspace(|workspace| {
            workspace.leased.clear();
            Ok(fsutil::remove_all(&workspace.folder.0.join(LEASES))?)
        })
    }

    /// The trees that running processes have leased.
    pub(super) fn leased(&self) -> Result<HashSet<TreeId>> {
        let mut trees = HashSet::new();
        for workspace in self.paths_in(Area::Tmp)?.into_iter().filter(|path| path.is_dir()) {
            if Lock::try_acquire(workspace.with_extension("lock"))?.is_none() {
                let leases = fsutil::if_found(fs::read_to_string(workspace.join(LEASES)))?
                    .unwrap_or_default();
                trees.extend(leases.lines().filter_map(|line| line.parse::<TreeId>().ok()));
            }
        }
        Ok(trees)
    }

    /// Dead processes' folders that could not be removed, as subordinate user ids own files in
    /// them.
    pub fn stuck_scratch(&self) -> Result<Vec<PathBuf>> {
        let is_abandoned = |path: &PathBuf| {
            path.is_dir() && matches!(Lock::try_acquire(path.with_extension("lock")), Ok(Some(_)))
        };
        Ok(self.paths_in(Area::Tmp)?.into_iter().filter(is_abandoned).collect())
    }

    pub fn temporary_path(&self) -> Result<PathBuf> {
        self.with_workspace(|workspace| {
            workspace.names_given += 1;
            Ok(workspace.folder.0.join(workspace.names_given.to_string()))
        })
    }

    fn with_workspace<T>(&self, work: impl FnOnce(&mut Workspace) -> Result<T>) -> Result<T> {
        let mut guard = self.workspace.lock();
        let workspace = match &mut *guard {
            Some(workspace) => workspace,
            empty => empty.insert(self.new_workspace()?),
        };
        work(workspace)
    }

    fn new_workspace(&self) -> Result<Workspace> {
        for name in self.names_in(Area::Tmp)? {
            let abandoned = self.path(Area::Tmp, name).with_extension("");
            if let Ok(Some(_lock)) = Lock::try_acquire(abandoned.with_extension("lock")) {
                drop(Scratch(abandoned));
            }
        }
        let path = self.path(Area::Tmp, unique_name());
        let lock = Lock::acquire(path.with_extension("lock"))?;
        fs::create_dir(&path)?;
        make_private(&path)?;
        let (sweeper, names_given, leased) = Default::default();
        Ok(Workspace { sweeper, folder: Scratch(path), _lock: lock, names_given, leased })
    }
}

/// Closes a folder to others. What is written in it then inherits no setgid bit or default ACL.
fn make_private(folder: &Path) -> Result<()> {
    let _ = rustix::fs::removexattr(folder, "system.posix_acl_default");
    Ok(fsutil::set_mode(folder, 0o700)?)
}
