//! Runs a command in namespaces of its own, without root and without a daemon; or, where those are
//! denied, on private copies.
//!
//! mlb starts itself again as a helper and sends it a [`Request`] on stdin, so no secret is in an
//! argument or on disk. That socket then stays open as a lifeline: when it closes, because mlb wants
//! the step stopped or has died, the command's parent exits, and all that it started is killed.

mod chroot;
mod command;
mod copy;
mod helper;
pub(crate) mod ids;
mod launch;
pub(crate) mod layout;
mod mirror;
mod mounts;
mod namespaces;
mod owners;
mod places;
pub(crate) mod programs;
mod protocol;
mod recorder;
mod seccomp;
mod sys;
mod tracker;
mod unconfined;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::helper::sandbox_main;
use self::ids::Ids;
pub(crate) use self::launch::{Ending, Launcher, PreforkedHelper};
pub use self::launch::{Signal, UserStreams};

/// The first argument that makes the binary act as the helper.
pub const SANDBOX_ARGUMENT: &str = "__sandbox";

/// Without namespaces, `mlb run` lists in this variable the places that it holds.
pub(crate) const HELD_PLACES: &str = "MLB_HELD_PLACES";

/// The folder in a request's scratch space that holds what the step wrote.
pub(crate) const OUTPUT: &str = "out";

/// After a step in an image, this file has the metadata that a folder of its scratch space had.
pub(crate) fn metadata_table_of(folder: &Path) -> PathBuf {
    folder.with_extension("wardrobe")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Confinement {
    #[default]
    Namespaces,
    None,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) confinement: Confinement,
    pub(crate) scratch: PathBuf,
    /// Without one, the root is an empty folder; unconfined, it is the host's.
    pub(crate) image: Option<Image>,
    /// In any order; of two at one target, the later wins.
    pub(crate) mounts: Vec<Mount>,
    /// Folders in `scratch` that hold caches, and that stay however the command ends.
    pub(crate) kept: Vec<PathBuf>,
    /// Files that get these times before the command starts.
    pub(crate) times: BTreeMap<PathBuf, i64>,
    pub(crate) network: bool,
    /// On the step's own loopback, mlb serves this port.
    pub(crate) served_port: Option<u16>,
    pub(crate) workdir: PathBuf,
    pub(crate) env: BTreeMap<String, String>,
    /// Without one, the sandbox is only set up.
    pub(crate) command: Vec<String>,
    /// If the command fails, all that it wrote stays in `scratch`.
    pub(crate) keeps_failed_build: bool,
    pub(crate) interactive: Option<InteractiveMode>,
    /// The visitor stays in the caller's job, and so shares its terminal and what that signals.
    pub(crate) joins_caller: bool,
}

/// A command that gets the user's streams, and each byte on the lifeline as a signal.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum InteractiveMode {
    InStep,
    /// `scratch` holds what a failed command wrote.
    InFailedBuild,
    /// It sees the host as it is, and the trees.
    OnHost,
    /// It sees an image, the trees, and some of the caller's folders.
    InImage,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Image {
    /// It has every mount point, and no target passes through a symlink in it.
    pub(crate) root: Layers,
    pub(crate) user: User,
    pub(crate) ids: Ids,
    /// Where dressed files are kept for later steps.
    pub(crate) pool: PathBuf,
    /// Files that must not be hard links into the store.
    pub(crate) unshared: Vec<PathBuf>,
    /// Folders of earlier runs that only this helper can remove.
    pub(crate) litter: Vec<PathBuf>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// `None` keeps the caller's, which may be what opens a GPU's device.
    pub(crate) groups: Option<Vec<u32>>,
}

/// A tree that can be written to without changing its checkout.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layers {
    pub(crate) checkout: PathBuf,
    /// The file of a `MetadataLayer`. Unconfined, that is the whole tree.
    pub(crate) metadata_layer: Option<PathBuf>,
    /// An empty folder that gets the changes.
    pub(crate) upper: PathBuf,
    /// The helper makes further folders by adding endings to this.
    pub(crate) spare: PathBuf,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mount {
    pub(crate) target: PathBuf,
    pub(crate) source: Source,
    pub(crate) is_read_only: bool,
}

/// The mode and owner of something that the sandbox makes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Access {
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

/// Paths on the host are canonical.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Source {
    /// A file, folder or device, read-only.
    Host(PathBuf),
    /// A folder or file in scratch space. In an image, it becomes the user's.
    Writable(PathBuf),
    /// A folder of the host's that the step may change.
    Shared(PathBuf),
    Tree(Layers),
    /// An empty folder in memory, with this mode.
    Empty(u32),
    File(Vec<u8>, Access),
    Symlink(PathBuf),
}

impl Access {
    pub(crate) const fn roots(mode: u32) -> Self {
        Self { mode, uid: 0, gid: 0 }
    }
}

impl Source {
    /// Where that which a step writes to it goes.
    pub(crate) fn behind(&self) -> Option<&PathBuf> {
        match self {
            Self::Writable(path) | Self::Tree(Layers { upper: path, .. }) => Some(path),
            _ => None,
        }
    }
}

impl Request {
    /// Those in `scratch` that get the command's writes, but for caches.
    pub(crate) fn written_folders(&self) -> Vec<PathBuf> {
        let mounted = self.mounts.iter().filter_map(|mount| mount.source.behind());
        let all = mounted.chain(self.image.as_ref().map(|image| &image.root.upper));
        all.filter(|path| path.parent() == Some(&self.scratch) && path.is_dir()).cloned().collect()
    }

    /// Hides the `secrets` in every folder of the host's that is shown, and the `tiers` in those that can be changed.
    pub(crate) fn cover(&mut self, secrets: &[PathBuf], tiers: &[PathBuf]) -> std::io::Result<()> {
        let mut covers = Vec::new();
        for mount in &self.mounts {
            let (folder, tiers) = match &mount.source {
                Source::Host(folder) => (folder, &[][..]),
                Source::Shared(folder) => (folder, tiers),
                _ => continue,
            };
            if let Some(tier) = tiers.iter().find(|tier| folder.starts_with(tier)) {
                return Err(std::io::Error::other(format!(
                    "a cache's `path` lies in {}, which no step may change; name another folder",
                    tier.display()
                )));
            }
            for path in secrets.iter().chain(tiers) {
                let Ok(inside) = path.strip_prefix(folder) else { continue };
                let target: PathBuf = mount.target.iter().chain(inside).collect();
                let cover =
                    if path.is_dir() { Mount::empty(target) } else { Mount::file(target, "") };
                covers.push(cover);
            }
        }
        self.mounts.extend(covers);
        Ok(())
    }

    fn has_failed_build(&self) -> bool {
        self.interactive == Some(InteractiveMode::InFailedBuild)
    }

    fn leaves_failed_build(&self, status: i32) -> bool {
        self.has_failed_build()
            || (status != 0 && self.keeps_failed_build && self.interactive.is_none())
    }

    fn has_caches(&self) -> bool {
        !self.kept.is_empty() || self.shares_a_folder()
    }

    pub(crate) fn shares_a_folder(&self) -> bool {
        self.mounts.iter().any(|mount| matches!(mount.source, Source::Shared(_)))
    }

    /// It comes after the mounts, some of which may cover such a file.
    fn set_times(&self) -> std::io::Result<()> {
        use std::io::ErrorKind::{NotADirectory, NotFound, ReadOnlyFilesystem};
        self.times.iter().try_for_each(|(path, time)| match mlb_store::set_mtime(path, *time) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | ReadOnlyFilesystem) => {
                Ok(())
            }
            outcome => outcome,
        })
    }

    /// Those around others come first.
    fn mounts_in_order(&self) -> Vec<&Mount> {
        let mut mounts: Vec<_> = self.mounts.iter().collect();
        mounts.sort_by_key(|mount| mount.target.components().count());
        mounts
    }
}

impl Mount {
    pub(crate) fn new(target: impl Into<PathBuf>, source: Source) -> Self {
        Self { target: target.into(), source, is_read_only: false }
    }

    /// Shows a canonical path of the host at that same path.
    pub(crate) fn host(path: impl AsRef<Path>) -> Self {
        Self::new(path.as_ref(), Source::Host(path.as_ref().to_owned()))
    }

    /// Shows a path of the host, and the `real` one that its symlinks lead to. In the system's
    /// folders there is nothing to do.
    pub(crate) fn host_by_both_names(path: &Path, real: PathBuf) -> impl Iterator<Item = Self> {
        let both = [Self::new(path, Source::Host(real.clone())), Self::host(real)];
        both.into_iter().filter(|mount| !layout::is_system(&mount.target))
    }

    pub(crate) fn file(target: impl Into<PathBuf>, content: impl Into<Vec<u8>>) -> Self {
        Self::new(target, Source::File(content.into(), Access::roots(0o444)))
    }

    pub(crate) fn program(target: impl Into<PathBuf>, script: String) -> Self {
        Self::new(target, Source::File(script.into(), Access::roots(0o555)))
    }

    pub(crate) fn empty(target: impl Into<PathBuf>) -> Self {
        Self::new(target, Source::Empty(0o755))
    }
}
