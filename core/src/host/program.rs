//! One executable file of a tool, and how a step comes to run it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use mlb_store::FileId;

use super::inode::Inode;
use super::installation::Installation;
use super::siblings::Siblings;
use super::{file_name, names, quoted};
use crate::sandbox::layout::TOOLS;
use crate::sandbox::{Mount, Source};

#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Program {
    /// The name that the program was found by.
    pub(crate) name: String,
    /// The path that a step runs the program from.
    pub(crate) path: PathBuf,
    /// The digest of a program that is mounted alone. Any other is keyed when a step uses it.
    pub(crate) content: Option<FileId>,
    pub(crate) installation: Installation,
    /// The other names that a compiler or Python has in its own folder. They go on `PATH` too.
    pub(crate) aliases: BTreeSet<String>,
    /// The host's path by which the program was found, before any symlink is followed.
    pub(super) found: PathBuf,
    pub(super) real: PathBuf,
    pub(super) inode: Option<Inode>,
    /// Whether steps find the program on their `PATH`.
    pub(super) is_on_path: bool,
    /// Whether the system's `PATH` leads to it by itself.
    pub(super) is_on_system_path: bool,
}

impl Program {
    pub(super) fn show_needs(&self, siblings: &mut Siblings) {
        let is_system = self.installation == Installation::System;
        if !self.is_on_path {
            siblings.show_links_of(&self.found);
        }
        // A name on `PATH` that stands for a program of the system is that program, wherever it lies.
        if !(is_system && self.is_on_path) {
            siblings.show_prefix_of_link(&self.found);
        }
        if !is_system {
            siblings.show(&self.installation);
            siblings.follow_program(&self.real);
            self.installation.folders().iter().for_each(|prefix| siblings.follow_helpers(prefix));
        }
    }

    /// Whether mlb must add the program to `PATH`. With `has_system_path`, that is the system's own.
    pub(crate) fn needs_launcher(&self, has_system_path: bool) -> bool {
        self.is_on_path && !(has_system_path && self.is_on_system_path)
    }

    /// The mounts of a single file, and of the program's name on `PATH`.
    pub(crate) fn mounts(&self, has_system_path: bool) -> Vec<Mount> {
        let mut mounts = Vec::new();
        if self.installation == Installation::SingleFile {
            mounts.push(Mount::new(&self.path, Source::Host(self.real.clone())));
        }
        let at = Path::new(TOOLS).join(&self.name);
        if self.needs_launcher(has_system_path) && at != self.path {
            mounts.push(self.launcher(at));
        }
        mounts
    }

    pub(crate) fn alias_mounts(&self) -> impl Iterator<Item = Mount> {
        let mount =
            |name| launch_script(Path::new(TOOLS).join(name), &self.path.with_file_name(name));
        self.aliases.iter().map(mount)
    }

    /// Python and nvcc look for their files beside the path that they were started by, so a script
    /// starts them by that path. A program that acts by its name gets a symlink.
    pub(super) fn launcher(&self, at: PathBuf) -> Mount {
        if file_name(&self.path) == self.name || names::is_python(&self.name) {
            launch_script(at, &self.path)
        } else {
            Mount::new(at, Source::Symlink(self.path.clone()))
        }
    }
}

fn launch_script(at: PathBuf, program: &Path) -> Mount {
    Mount::program(at, format!("#!/bin/sh\nexec {} \"$@\"\n", quoted(&program.to_string_lossy())))
}
