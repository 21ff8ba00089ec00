//! Examines the machine that mlb runs on: its tools, GPUs, system folders and network settings.

mod finder;
pub(crate) mod gpus;
pub(crate) mod image_settings;
pub(crate) mod info;
mod inode;
pub(crate) mod installation;
mod linkage;
pub(crate) mod loader_cache;
pub(crate) mod machine;
mod modules;
pub(crate) mod names;
pub(crate) mod network;
pub(crate) mod owners;
pub(crate) mod probe;
pub(crate) mod program;
mod route;
mod shims;
mod siblings;
pub(crate) mod system;
mod tool;
pub(crate) mod tool_env;
pub(crate) mod tools;
pub(crate) mod usage;
mod visible;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use mlb_store::cloud::Variables;

use crate::sandbox::programs;
pub(crate) use crate::sandbox::programs::{ask, is_program};

/// What core needs from the process that calls it. Core reads no variable by itself.
#[derive(Debug, Default)]
pub struct Host {
    pub env: Variables,
    /// A program that calls [`crate::sandbox_main`] when it is given [`crate::SANDBOX_ARGUMENT`].
    pub executable: PathBuf,
    /// The canonical paths of the signing key and the remotes' credentials, which steps must not see.
    pub secret_files: Vec<PathBuf>,
}

impl Host {
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(name)
    }

    pub(crate) fn home(&self) -> Option<&Path> {
        self.variable("HOME").map(Path::new)
    }

    /// Resolves a path from a recipe, which may be relative or begin with `~/`.
    pub(crate) fn locate(&self, path: &str, project: &Path) -> PathBuf {
        match (path.strip_prefix("~/").or((path == "~").then_some("")), self.home()) {
            (Some(inside), Some(home)) => home.join(inside),
            _ => project.join(path),
        }
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.env.command(program)
    }

    /// Every program of that name on the caller's `PATH`, in order.
    pub(crate) fn on_path(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        programs::on_path(&self.env, name)
    }
}

/// Quotes `text` as one word for a shell.
pub(crate) fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Whether `list`, of names separated by white space, has this one. A `*` at either end of a name
/// stands for any text.
pub(crate) fn is_listed(name: &str, list: &str) -> bool {
    list.split_whitespace().any(|entry| match (entry.strip_suffix('*'), entry.strip_prefix('*')) {
        (Some(start), _) => name.starts_with(start),
        (_, Some(end)) => name.ends_with(end),
        _ => name == entry,
    })
}

/// The paths in a folder, or none if it cannot be read.
fn paths_in(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(crate) fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The value on the first line of `text` that reads `name`, `separator`, value.
fn field<'a>(text: &'a str, name: &str, separator: char) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(separator));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}
