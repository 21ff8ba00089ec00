//! Decides which of the host's folders a step must see for a tool to work, and no more.

use std::path::{Path, PathBuf};

use crate::sandbox::layout::is_system;

/// A folder with `bin` and one of these is the prefix of an installation.
const PREFIX_MARKS: [&str; 7] =
    ["lib", "lib64", "libexec", "include", "share", "conda-meta", "pyvenv.cfg"];
const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Installation {
    /// The program is in the system's folders, which every step sees.
    System,
    /// The program needs these folders, which are mounted at their own paths.
    Folders(Vec<PathBuf>),
    /// Only the program is mounted: it stands alone, or among things that a step must not see.
    SingleFile,
}

impl Installation {
    /// `real` is the program's canonical path; `home` and `project` are canonical too.
    pub(crate) fn of(real: &Path, home: Option<&Path>, project: &Path) -> Self {
        if is_system(real) {
            return Self::System;
        }
        let is_shared = |folder: &Path| {
            let shared = ["/tmp", "/var/tmp", "/opt", "/mnt", "/srv", "/home"].map(Path::new);
            shared.into_iter().chain([project]).chain(home).any(|path| path.starts_with(folder))
        };
        let is_in_home = |folder: &Path| folder.parent() == home;
        let Some(folder) = real.parent() else {
            return Self::SingleFile;
        };
        if let Some(prefix) =
            folder.parent().filter(|_| folder.ends_with("bin") || folder.ends_with("sbin"))
        {
            let mut marks = PREFIX_MARKS.map(|mark| prefix.join(mark)).to_vec();
            marks.retain(|mark| mark.exists());
            // Inside the project, a step may see a venv or conda environment, but no source files.
            let is_environment = marks
                .iter()
                .any(|mark| mark.ends_with("conda-meta") || mark.ends_with("pyvenv.cfg"));
            let is_checkout =
                prefix.starts_with(project) && home != Some(project) && !is_environment;
            // `~/.local/share` holds keyrings, so it is left out. `~/.cargo` holds tokens, but has no mark.
            return if is_in_home(prefix) && prefix.ends_with(".local") {
                let libraries = marks.into_iter().filter(|mark| !mark.ends_with("share"));
                Self::Folders(libraries.chain([folder.to_owned()]).collect())
            } else if is_shared(prefix) || is_checkout || marks.is_empty() {
                Self::SingleFile
            } else {
                Self::Folders(vec![prefix.to_owned()])
            };
        }
        let is_temporary = folder.starts_with("/tmp");
        if is_shared(folder) || is_in_home(folder) || is_temporary || folder.starts_with(project) {
            return Self::SingleFile;
        }
        Self::Folders(vec![folder.to_owned()])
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
