//! Runs a command in Linux namespaces of its own, without root and without a daemon. Where those are
//! denied, it runs "unconfined", on private copies of what would have been mounted.
//!
//! mlb starts itself again as a helper process and sends it a [`Request`] on stdin, so no secret is
//! in an argument or on disk. That socket then stays open as a lifeline: when it closes, because mlb
//! wants the step stopped or has died, the command and all that it started are killed.

mod chroot;
mod command;
mod copy;
pub(crate) mod emulation;
mod helper;
pub(crate) mod ids;
mod launch;
pub(crate) mod layout;
mod mirror;
mod mount_points;
pub(crate) mod mount_table;
mod mounts;
mod namespaces;
mod network_use;
mod overlay;
mod owners;
mod places;
pub(crate) mod programs;
mod protocol;
mod read_only;
mod recorder;
mod seccomp;
mod supervisor;
mod sys;
mod tracker;
mod unconfined;
pub(crate) mod watch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mlb_store::Ownership;
use serde::{Deserialize, Serialize};

pub use self::helper::sandbox_main;
use self::ids::Ids;
pub(crate) use self::launch::{Ending, Launcher, PreforkedHelper};
pub use self::launch::{Signal, UserStreams};
pub(crate) use self::network_use::NO_NETWORK_NOTE;

/// The first argument that makes the binary act as the helper.
pub const SANDBOX_ARGUMENT: &str = "__sandbox";

/// Without namespaces, `mlb run` lists the paths that it has locked in this variable. An mlb inside
/// it then fails, and does not wait for them for ever.
pub(crate) const HELD_PLACES: &str = "MLB_HELD_PLACES";

/// The folder in a request's scratch space that holds what the step wrote.
pub(crate) const OUTPUT: &str = "out";

/// The file in which the helper saves a scratch folder's owners and modes after a step in an image.
pub(crate) fn metadata_table_of(folder: &Path) -> PathBuf {
    folder.with_extension("wardrobe")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Confinement {
    #[default]
    Namespaces,
    None,
}

/// All that the helper needs to run one command.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) confinement: Confinement,
    /// A private folder in the store, for this run only.
    pub(crate) scratch: PathBuf,
    /// The root filesystem. Without an image it is an empty folder, or unconfined the host's root.
    pub(crate) image: Option<Image>,
    /// The mounts, in any order. Of two at one target, the later wins.
    pub(crate) mounts: Vec<Mount>,
    /// Folders in `scratch` that hold caches, and that stay however the command ends.
    pub(crate) kept: Vec<PathBuf>,
    /// Modification times to give to files before the command starts.
    pub(crate) times: BTreeMap<PathBuf, i64>,
    pub(crate) network: bool,
    /// A port on the step's own loopback that mlb serves.
    pub(crate) served_port: Option<u16>,
    pub(crate) watch: Option<Watch>,
    pub(crate) workdir: PathBuf,
    pub(crate) env: BTreeMap<String, String>,
    /// The program and its arguments. If this is empty, the sandbox is only set up.
    pub(crate) command: Vec<String>,
    /// If the command fails, all that it wrote stays in `scratch`.
    pub(crate) keeps_failed_build: bool,
    pub(crate) interactive: Option<InteractiveMode>,
    /// The command stays in the caller's process group, and shares its terminal and signals.
    pub(crate) joins_caller: bool,
}

/// Asks for the command's system calls to be watched.
#[derive(Serialize, Deserialize)]
pub(crate) struct Watch {
    /// An existing file, to which each new [`watch::Sighting`] is added before the call goes on.
    pub(crate) journal: PathBuf,
    /// Whether every path is followed. Otherwise only the programs that start are looked at.
    pub(crate) follows_paths: bool,
}

/// Where an interactive command runs. It gets the user's streams, and each byte on the lifeline is a
/// signal for it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum InteractiveMode {
    /// In the sandbox of a step, in place of its script.
    InStep,
    /// In a step whose `scratch` holds what a failed command wrote.
    InFailedBuild,
    /// On the host as it is, with trees added.
    OnHost,
    /// In an image, with trees and some of the caller's folders added.
    InImage,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Image {
    /// The image's files. No mount point may have a symlink on its way. In an overlay, each must exist.
    pub(crate) root: Layers,
    pub(crate) user: User,
    pub(crate) ids: Ids,
    /// Every process is in truth root, and only seems to have its user.
    pub(crate) emulates_users: bool,
    pub(crate) emulates_proc: bool,
    /// Without namespaces: the folder of the copy that the step enters. `root.upper` then gets only
    /// the changes, as with an overlay.
    pub(crate) working_copy: Option<PathBuf>,
    /// Scratch folders of earlier runs to remove. That needs the ids that only a helper has.
    pub(crate) stale_scratch: Vec<PathBuf>,
    /// The [`Source::Writable`] files that have an owner and mode of their own, and not the step's user's.
    pub(crate) accesses: BTreeMap<PathBuf, Access>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// The supplementary groups. `None` keeps the caller's, which a GPU's device may need.
    pub(crate) groups: Option<Vec<u32>>,
}

/// The folders of an overlay, through which a step can write to a tree without changing the store.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layers {
    /// There is no overlay, and `upper` gets a copy of the whole tree.
    pub(crate) is_copy: bool,
    /// The lowest comes first. A copy has only folders.
    pub(crate) lower: Vec<Lower>,
    /// A saved `MetadataLayer`, which lies over those. For a copy, it lists the whole tree.
    pub(crate) metadata_layer: Option<PathBuf>,
    /// An empty folder that gets the changes.
    pub(crate) upper: PathBuf,
    /// A path from which the helper derives the names of its own folders, by adding extensions.
    pub(crate) spare: PathBuf,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Lower {
    Folder(PathBuf),
    /// The folder of a `KeptMetadata`. `to_write` has its saved entries and the folder of their files, if it is new.
    Metadata {
        folder: PathBuf,
        to_write: Option<(PathBuf, PathBuf)>,
    },
    /// A FUSE filesystem, which mlb serves under this number.
    Served(u32),
}

impl Layers {
    /// The folders from which a copy takes its files.
    fn folders(&self) -> Vec<PathBuf> {
        let folder = |lower: &Lower| match lower {
            Lower::Folder(folder) => Some(folder.clone()),
            _ => None,
        };
        self.lower.iter().filter_map(folder).collect()
    }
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

/// What a mount shows. Paths on the host are canonical.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Source {
    /// A file, folder or device of the host, read-only.
    Host(PathBuf),
    /// A folder or file in scratch space. In an image, the step's user becomes its owner.
    Writable(PathBuf),
    /// A folder of the host's that the step may change.
    Shared(PathBuf),
    Tree(Layers),
    /// An empty folder in memory, with this mode.
    Empty(u32),
    File(Vec<u8>, Access),
    Symlink(PathBuf),
}

impl Image {
    fn ownership(&self) -> Ownership {
        if self.emulates_users && self.ids == Ids::One {
            Ownership::Marked
        } else {
            Ownership::Real
        }
    }

    /// The owner of what is made for the step's user. With one id and no emulation, that is root.
    fn owner(&self) -> (u32, u32) {
        if self.ids == Ids::One && !self.emulates_users {
            (0, 0)
        } else {
            (self.user.uid, self.user.gid)
        }
    }
}

impl Access {
    /// The mode, with root as the owner.
    pub(crate) const fn owned_by_root(mode: u32) -> Self {
        Self { mode, uid: 0, gid: 0 }
    }
}

impl Source {
    pub(crate) fn is_folder(&self) -> bool {
        match self {
            Self::Host(path) | Self::Writable(path) => path.is_dir(),
            Self::Shared(_) | Self::Tree(_) | Self::Empty(_) => true,
            Self::File(..) | Self::Symlink(_) => false,
        }
    }

    /// The path in scratch space that receives what a step writes to this mount.
    pub(crate) fn write_target(&self) -> Option<&PathBuf> {
        match self {
            Self::Writable(path) | Self::Tree(Layers { upper: path, .. }) => Some(path),
            _ => None,
        }
    }
}

impl Request {
    /// The folders in `scratch` that get the command's writes, other than caches.
    pub(crate) fn written_folders(&self) -> Vec<PathBuf> {
        let mounted = self.mounts.iter().filter_map(|mount| mount.source.write_target());
        let all = mounted.chain(self.image.as_ref().map(|image| &image.root.upper));
        all.filter(|path| path.parent() == Some(&self.scratch) && path.is_dir()).cloned().collect()
    }

    /// The layers of every mounted tree, and of the image.
    fn trees(&self) -> impl Iterator<Item = &Layers> {
        let mounted = self.mounts.iter().filter_map(|mount| match &mount.source {
            Source::Tree(layers) => Some(layers),
            _ => None,
        });
        mounted.chain(self.image.as_ref().map(|image| &image.root))
    }

    /// Where the step finds something of mlb's, and not the host's own entry.
    pub(crate) fn own_mount_points(&self) -> Vec<PathBuf> {
        let is_own = |mount: &&Mount| mount.source != Source::Host(mount.target.clone());
        let points = self.mounts.iter().filter(is_own).map(|mount| mount.target.clone());
        points
            .chain(layout::KERNEL_FOLDERS.into_iter().chain([layout::PLACES]).map(PathBuf::from))
            .collect()
    }

    /// Hides the `secrets` in every mounted folder of the host. Also hides the `tiers` (the store and
    /// the remotes that are folders) in each mounted folder that the step can write to.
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

    /// Whether the helper may take long to set up, and writes only to a folder that mlb then removes.
    fn may_be_copying(&self) -> bool {
        self.confinement == Confinement::Namespaces
            && self.interactive.is_none()
            && self.trees().any(|layers| layers.is_copy)
    }

    fn ownership(&self) -> Ownership {
        self.image.as_ref().map_or(Ownership::Real, Image::ownership)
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

    /// Applies `times`, after the mounts. A file that a mount has hidden is skipped.
    fn set_times(&self) -> std::io::Result<()> {
        use std::io::ErrorKind::{NotADirectory, NotFound, ReadOnlyFilesystem};
        self.times.iter().try_for_each(|(path, time)| {
            match self.ownership().set_mtime(path, *time) {
                Err(error)
                    if matches!(error.kind(), NotFound | NotADirectory | ReadOnlyFilesystem) =>
                {
                    Ok(())
                }
                outcome => outcome,
            }
        })
    }

    /// The mounts, each before those inside it.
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

    /// Mounts a canonical path of the host at that same path.
    pub(crate) fn host(path: impl AsRef<Path>) -> Self {
        Self::new(path.as_ref(), Source::Host(path.as_ref().to_owned()))
    }

    /// Mounts a path of the host and the `real` one that its symlinks lead to. Paths in the system's
    /// folders are left out, since a step sees those anyway.
    pub(crate) fn host_by_both_names(path: &Path, real: PathBuf) -> impl Iterator<Item = Self> {
        let both = [Self::new(path, Source::Host(real.clone())), Self::host(real)];
        both.into_iter().filter(|mount| !layout::is_system(&mount.target))
    }

    pub(crate) fn file(target: impl Into<PathBuf>, content: impl Into<Vec<u8>>) -> Self {
        Self::new(target, Source::File(content.into(), Access::owned_by_root(0o444)))
    }

    pub(crate) fn program(target: impl Into<PathBuf>, script: String) -> Self {
        Self::new(target, Source::File(script.into(), Access::owned_by_root(0o555)))
    }

    pub(crate) fn empty(target: impl Into<PathBuf>) -> Self {
        Self::new(target, Source::Empty(0o755))
    }
}
