//! Decides which of the host's folders a step must see for a tool to work, and no more.

use std::path::{Path, PathBuf};

use super::file_name;
use super::route::MAX_LINKS;
use crate::sandbox::layout::{self, is_system};

/// A folder with one of these is the prefix of an installation.
const PREFIX_MARKS: [&str; 7] =
    ["lib", "lib64", "libexec", "include", "share", "conda-meta", "pyvenv.cfg"];
/// The folders of a prefix that hold its code.
pub(super) const CODE_FOLDERS: [&str; 6] = ["bin", "sbin", "lib", "lib64", "libexec", "include"];
const SHARED_FOLDERS: [&str; 8] =
    ["/tmp", "/var/tmp", "/var/lib", "/opt", "/mnt", "/srv", "/home", "/nix/store"];

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Installation {
    /// The program is in the system's folders, which every step sees.
    System,
    /// The program needs these folders, which are mounted at their own paths.
    Folders(Vec<PathBuf>),
    /// Only the program is mounted: it stands alone, or among things that a step must not see.
    SingleFile,
}

/// The user's folders, which no tool may bring into a step. All paths here are canonical.
#[derive(Clone, Copy)]
pub(super) struct Private<'a> {
    pub(super) home: Option<&'a Path>,
    pub(super) project: &'a Path,
}

impl Private<'_> {
    /// Whether the folder holds more than one installation's files.
    pub(super) fn is_shared(self, folder: &Path) -> bool {
        let shared = SHARED_FOLDERS.map(Path::new).into_iter().chain([self.project]);
        shared.chain(self.home).any(|path| path.starts_with(folder))
            || layout::would_be_covered_by(folder)
            || ["/dev", "/sys"].iter().any(|kernel| folder.starts_with(kernel))
    }

    pub(super) fn is_dot_local(self, prefix: &Path) -> bool {
        prefix.parent() == self.home && prefix.ends_with(".local")
    }
}

impl Installation {
    pub(super) fn of_program(real: &Path, private: Private) -> Self {
        let folder = real.parent().unwrap_or(real);
        match folder.parent() {
            _ if is_system(real) => Self::System,
            Some(prefix) if folder.ends_with("bin") || folder.ends_with("sbin") => {
                Self::of_prefix(prefix, private)
            }
            _ => Self::of_folder(folder, private),
        }
    }

    /// The prefix that `folder` lies in, as `PREFIX/lib/pkgconfig` does, or else that folder alone.
    pub(super) fn of_folder(folder: &Path, private: Private) -> Self {
        if let around @ (Self::System | Self::Folders(_)) = Self::around(folder, private) {
            return around;
        }
        let in_home = private.home.and_then(|home| folder.strip_prefix(home).ok());
        let is_private = folder.starts_with(private.project)
            || in_home.is_some_and(|path| path.iter().count() == 1 || path == ".local/share");
        if private.is_shared(folder) || is_private || folder.starts_with("/tmp") {
            return Self::SingleFile;
        }
        Self::Folders(vec![folder.to_owned()])
    }

    /// The prefix that `folder` lies in. It is `SingleFile` if there is none that a step may see.
    pub(super) fn around(folder: &Path, private: Private) -> Self {
        let code = folder.ancestors().find(|folder| CODE_FOLDERS.contains(&file_name(folder)));
        // A `lib` further up may be a site's place for all its software, with nothing beside it.
        let is_likely = |prefix: &&Path| {
            code == Some(folder)
                || CODE_FOLDERS.iter().filter(|name| prefix.join(name).exists()).count() > 1
        };
        match code.and_then(Path::parent).filter(is_likely) {
            _ if is_system(folder) => Self::System,
            Some(prefix) => Self::of_prefix(prefix, private),
            None => Self::SingleFile,
        }
    }

    /// The prefix that `folder` is or lies in.
    pub(super) fn named_by(folder: &Path, private: Private) -> Self {
        match Self::of_prefix(folder, private) {
            Self::Folders(folders) if !CODE_FOLDERS.contains(&file_name(folder)) => {
                Self::Folders(folders)
            }
            _ => Self::around(folder, private),
        }
    }

    /// It is `SingleFile` if `prefix` is no prefix, or one that a step may not see.
    pub(super) fn of_prefix(prefix: &Path, private: Private) -> Self {
        if is_system(prefix) {
            return Self::System;
        }
        let has = |name: &&str| prefix.join(name).exists();
        // Inside the project, a step may see a venv or conda environment, but no source files.
        let is_checkout = prefix.starts_with(private.project)
            && private.home != Some(private.project)
            && !["conda-meta", "pyvenv.cfg"].iter().any(has);
        // `~/.local/share` holds keyrings, so it is left out. `~/.cargo` holds tokens, but has no mark.
        if private.is_dot_local(prefix) {
            let names = CODE_FOLDERS.into_iter().filter(has);
            Self::Folders(names.map(|name| prefix.join(name)).collect())
        } else if private.is_shared(prefix) || is_checkout || !PREFIX_MARKS.iter().any(has) {
            Self::SingleFile
        } else {
            Self::Folders(vec![prefix.to_owned()])
        }
    }

    pub(crate) fn folders(&self) -> &[PathBuf] {
        match self {
            Self::Folders(folders) => folders,
            _ => &[],
        }
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        self.folders().iter().any(|folder| path.starts_with(folder))
    }

    /// The first path in the chain of symlinks from `found` that works inside a step. The name
    /// matters: `clang++` is a link to `clang`, and acts by the name that it was called with.
    pub(crate) fn entry_point(&self, found: &Path) -> Option<PathBuf> {
        let in_real_folder =
            |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        let follow = |path: &PathBuf| in_real_folder(&path.parent()?.join(path.read_link().ok()?));
        let hops: Vec<_> =
            std::iter::successors(in_real_folder(found), follow).take(MAX_LINKS).collect();
        let is_inside = |hop: &PathBuf| match self {
            Self::System => is_system(hop),
            _ => self.contains(hop),
        };
        hops.into_iter().rev().take_while(is_inside).last()
    }
}
