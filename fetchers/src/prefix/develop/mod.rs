//! Turning an environment into one that runs outside mlb: in a folder of the user's, with `activate`, and
//! with the user's own projects installed as editable.

mod editable;
mod imports;
mod layout;
mod moving;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_store::{Checkout, Node, Tree};

use super::{Prefix, conda, relocate};
use crate::error::Result;
use crate::python::target::PythonVersion;
use crate::{Error, Fetcher};

const SETTINGS: &str = "pyvenv.cfg";
/// Holds symlinks back into a conda prefix, and stands for the installation that a venv is made from.
const BASE: &str = ".base";
const ACTIVATE: [(&str, &str); 3] = [
    ("bin/activate", include_str!("activate.sh")),
    ("bin/activate.fish", include_str!("activate.fish")),
    ("bin/activate.csh", include_str!("activate.csh")),
];
const MAX_LINKS: usize = 40;

/// How a project of the user's is recognised among the installed ones.
pub enum Installed {
    /// By its name, as [`package_name`](crate::package_name) gives it.
    Named(String),
    /// A script has had pip install it from somewhere in this folder of the sandbox.
    From(String),
}

/// A project that was built from the user's own files.
pub struct LocalProject {
    pub installed: Installed,
    /// The user's folder in which its build started, if that is known.
    pub folder: Option<PathBuf>,
    /// The user's folders that its build saw, each with the files that it had.
    pub sources: Vec<(PathBuf, Arc<Tree>)>,
}

pub struct Development<'a> {
    pub environment: &'a Checkout,
    /// The path at which the environment was made.
    pub place: &'a str,
    /// The canonical path at which it is to run.
    pub folder: &'a str,
    /// Whether a path outside the environment meant the same to its steps as on this machine.
    pub is_hosts: &'a dyn Fn(&Path) -> bool,
    pub projects: &'a [LocalProject],
}

pub struct Developed {
    pub checkout: Checkout,
    /// The name and folder of each project that is editable.
    pub editable: Vec<(String, PathBuf)>,
    pub warnings: Vec<String>,
}

/// Whether a tree is a venv or a conda prefix.
pub fn is_environment(tree: &Tree) -> bool {
    [SETTINGS, conda::RECORDS].iter().any(|mark| tree.child(mark.as_ref()).is_some())
}

/// Whether a tree is seen to work only at the path at which it was made, as an environment does.
pub fn needs_place(checkout: &Checkout, place: &str) -> std::io::Result<bool> {
    let tree = &checkout.tree;
    if is_environment(tree) || tree.absolute_link_targets().iter().any(|it| it.starts_with(place)) {
        return Ok(true);
    }
    let programs = tree.child("bin".as_ref()).and_then(Node::as_folder);
    for (path, _) in programs.iter().flat_map(|folder| folder.files()) {
        let program = checkout.locate(&Path::new("bin").join(path))?;
        if relocate::contains(&program, place.as_bytes())? {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Development<'_> {
    /// The path goes into other programs' scripts and settings, each of which quotes in its own way.
    pub fn is_usable_folder(folder: &str) -> bool {
        !folder.contains(|c: char| c.is_control() || "'\"\\$`:".contains(c))
    }

    /// The program that `bin/python` leads to, if that lies outside the environment.
    fn outer_python(&self) -> Option<PathBuf> {
        let mut path = PathBuf::from("bin/python");
        for _ in 0..MAX_LINKS {
            let Node::Symlink(link) = self.environment.tree.at(&path)? else { return None };
            path = match link.target().strip_prefix(self.place) {
                Ok(inside) => inside.into(),
                Err(_) if link.target().is_absolute() => return Some(link.target().into()),
                Err(_) => path.with_file_name(link.target()),
            };
        }
        None
    }

    pub fn make(&self, fetcher: &Fetcher) -> Result<Developed> {
        if !is_environment(&self.environment.tree) {
            let remedy = "name a step with `install`, or one that makes a venv or a conda prefix";
            return Err(Error::new("it is no environment", remedy));
        }
        if let Some(python) = self.outer_python().filter(|it| !(self.is_hosts)(it)) {
            return Err(Error::new(
                format!("its Python is {}, which exists only in mlb's sandbox", python.display()),
                "install onto a source such as conda = [\"python=3.12\"], or onto a venv of this machine's Python",
            ));
        }
        let mut prefix = Prefix::new(fetcher, self.folder, Some(self.environment))?;
        let mut warnings = prefix.move_from(self.place, self.environment)?;
        let editable = prefix.make_editable(self.projects, self.environment, &mut warnings)?;
        if let Some(python) = prefix.python.filter(|_| !prefix.has_entry(SETTINGS)) {
            prefix.pass_for_venv(python)?;
        }
        for (path, script) in ACTIVATE {
            prefix.write(path.as_ref(), &script.replace("@FOLDER@", self.folder))?;
        }
        prefix.write(".gitignore".as_ref(), "*\n")?;
        Ok(Developed { checkout: prefix.finish(&[])?, editable, warnings })
    }
}

impl Prefix<'_> {
    fn has_entry(&self, path: &str) -> bool {
        self.import.draft.get(path.as_ref()).is_some()
    }

    fn write(&mut self, path: &Path, text: &str) -> Result<()> {
        let node = self.written(0o644, text.as_bytes())?;
        Ok(self.import.put(path, node)?)
    }

    /// Editors, pip and uv know a venv by its `pyvenv.cfg`, and by a base prefix other than its own. Python
    /// then also leaves out the packages in the user's home folder.
    fn pass_for_venv(&mut self, python: PythonVersion) -> Result<()> {
        for folder in ["bin", "include", "lib", "share"] {
            if self.has_entry(folder) {
                self.import
                    .symlink(&Path::new(BASE).join(folder), &Path::new("..").join(folder))?;
            }
        }
        let home = format!("{}/{BASE}/bin", self.place);
        let settings =
            format!("home = {home}\ninclude-system-site-packages = false\nversion = {python}\n");
        self.write(SETTINGS.as_ref(), &settings)
    }
}
