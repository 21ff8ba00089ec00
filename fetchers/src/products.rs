//! Telling what a build made from what it was made of.
//!
//! `make`, `ninja`, `cargo` and setuptools take a product for up to date unless its source is newer. mlb gives
//! files fixed times, so wherever a product lies beside its source, it must know which is which.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const MAKEFILES: [&str; 3] = ["GNUmakefile", "makefile", "Makefile"];
const PYTHON_PROJECT_FILES: [&str; 3] = ["setup.py", "setup.cfg", "pyproject.toml"];
const OTHER_BUILD_FILES: [&str; 4] = ["CMakeLists.txt", "build.ninja", "meson.build", "Cargo.toml"];
/// What CMake, Meson and cargo put at the top of a build folder.
const BUILD_FOLDER_MARKS: [&str; 3] = ["CMakeCache.txt", "meson-private", ".rustc_info.json"];
const STATE_FILES: [&str; 4] = ["CMakeCache.txt", "CMakeFiles", ".ninja_log", ".ninja_deps"];
/// Installed packages bring build files along, which nobody runs.
const INSTALLATIONS: [&str; 5] =
    ["site-packages", "dist-packages", "node_modules", "share", "pkgs"];
const COMPILED_LANGUAGES: [&str; 12] =
    ["c", "cc", "cpp", "cxx", "C", "cu", "hip", "f", "f90", "s", "S", "pyx"];
const MAX_MAKEFILE: u64 = 1 << 20;

/// Whether a file tells a tool that goes by times what to build.
pub fn is_build_file(name: &OsStr) -> bool {
    MAKEFILES
        .iter()
        .chain(&PYTHON_PROJECT_FILES)
        .chain(&OTHER_BUILD_FILES)
        .any(|file| name == *file)
}

/// Whether a compiler makes an object of a file with this name.
pub fn is_compiled_language(path: &Path) -> bool {
    path.extension().is_some_and(|ending| COMPILED_LANGUAGES.iter().any(|known| ending == *known))
}

/// Gives where on disk a relative path lies.
pub type Locate<'a> = dyn Fn(&Path) -> PathBuf + 'a;

pub enum Product {
    Compiled,
    /// A makefile has a rule for it, with these prerequisites. People also write such files by hand.
    Target(Vec<PathBuf>),
}

/// A rule of a makefile, as far as it can be read without expanding variables.
struct MakeRule {
    /// A file's name, perhaps with a `%`.
    target: String,
    prerequisites: Vec<PathBuf>,
}

/// What is known of builds in one folder, from its entries and from the folders around it.
#[derive(Clone, Default)]
pub struct BuildContext {
    /// It or a folder around it has a build file.
    pub is_in_project: bool,
    /// All that is in it is a product.
    pub is_built: bool,
    is_installation: bool,
    is_python_project: bool,
    /// It is the `build` of a Python project, which may also hold the project's own scripts.
    is_setuptools_build: bool,
    /// The names of its sources in compiled languages.
    sources: BTreeSet<PathBuf>,
    rules: Option<Arc<Vec<MakeRule>>>,
}

fn start_of(file: &Path, len: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    // Opening a FIFO would hang.
    let file = file.is_file().then(|| std::fs::File::open(file).ok()).flatten();
    file.into_iter().for_each(|file| _ = file.take(len).read_to_end(&mut bytes));
    bytes
}

fn rules_in(makefile: &str, folder: &Path) -> Vec<MakeRule> {
    let text = makefile.replace("\\\n", " ");
    let mut rules = Vec::new();
    for (line, next) in text.lines().zip(text.lines().skip(1).chain([""])) {
        let (line, recipe) =
            line.split_once(';').unwrap_or((line, next.strip_prefix('\t').unwrap_or("")));
        let Some((targets, prerequisites)) = line.split_once(':') else { continue };
        if recipe.is_empty() || line.starts_with(['\t', '#']) || line.contains('=') {
            continue;
        }
        let names = targets.split_whitespace().filter_map(|target| target.rsplit('/').next());
        rules.extend(names.filter(|name| *name != "%").map(|name| MakeRule {
            target: name.into(),
            prerequisites: prerequisites.split_whitespace().map(|file| folder.join(file)).collect(),
        }));
    }
    rules
}

impl MakeRule {
    fn prerequisites_of(&self, name: &str) -> Option<Vec<PathBuf>> {
        let stem = match self.target.split_once('%') {
            Some((start, end)) => name.strip_prefix(start)?.strip_suffix(end)?,
            None => (self.target == name).then_some("%")?,
        };
        let filled = |file: &PathBuf| file.to_string_lossy().replace('%', stem).into();
        Some(self.prerequisites.iter().map(filled).collect())
    }
}

impl BuildContext {
    /// The context of a folder that lies in this one and has these entries. The top folder lies in
    /// the default context.
    pub fn inside(&self, folder: &Path, names: &[&OsStr], locate: &Locate) -> Self {
        let has = |files: &[&str]| names.iter().any(|name| files.iter().any(|file| name == file));
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let is_installed = INSTALLATIONS.contains(&&*name) || name.starts_with("config-3");
        if self.is_installation || (is_installed && !self.is_in_project) {
            return Self { is_installation: true, ..Self::default() };
        }
        let is_of_setuptools = name == "lib"
            || ["lib.", "temp.", "bdist.", "scripts-"].iter().any(|start| name.starts_with(start));
        let is_built = self.is_built
            || (self.is_setuptools_build && is_of_setuptools)
            || (has(&BUILD_FOLDER_MARKS) && !has(&["CMakeLists.txt"]) && !name.is_empty())
            || name == "CMakeFiles";
        let makefile = MAKEFILES.iter().find(|file| !is_built && has(&[file]));
        let rules = makefile.map(|file| {
            let text = start_of(&locate(&folder.join(file)), MAX_MAKEFILE);
            Arc::new(rules_in(&String::from_utf8_lossy(&text), folder))
        });
        let sources = names.iter().map(Path::new).filter(|name| is_compiled_language(name));
        Self {
            is_in_project: self.is_in_project || names.iter().any(|name| is_build_file(name)),
            is_built,
            is_installation: false,
            is_python_project: has(&PYTHON_PROJECT_FILES),
            is_setuptools_build: self.is_python_project && name == "build",
            sources: sources.map(Path::to_owned).collect(),
            rules: rules.or(self.rules.clone()),
        }
    }

    /// What kind of product a file in this folder is, if it is one.
    pub fn product(&self, path: &Path, locate: &Locate) -> Option<Product> {
        if !self.is_in_project {
            return self.is_built.then_some(Product::Compiled);
        }
        let name = path.file_name()?.to_str()?;
        let (stem, ending) = (name.split('.').next()?, path.extension().unwrap_or_default());
        if self.is_built || ending == "o" || STATE_FILES.contains(&name) {
            return Some(Product::Compiled);
        }
        let starts_with = |marks: &[&[u8]]| {
            let start = start_of(&locate(path), 32);
            marks.iter().any(|mark| start.starts_with(mark))
        };
        let has_source = || self.sources.iter().any(|file| file.file_stem() == Some(stem.as_ref()));
        if is_compiled_language(path) && self.is_translated(path) {
            return starts_with(&[b"/* Generated by Cython"]).then_some(Product::Compiled);
        }
        let mut rules = self.rules.iter().flat_map(|rules| rules.iter());
        let prerequisites = rules.find_map(|rule| rule.prerequisites_of(name));
        let may_be_linked = (ending.is_empty() || ending == "so") && has_source();
        if (prerequisites.is_some() || may_be_linked) && starts_with(&[b"\x7fELF", b"!<arch>\n"]) {
            return Some(Product::Compiled);
        }
        prerequisites.map(Product::Target)
    }

    fn is_translated(&self, path: &Path) -> bool {
        let cython = path.with_extension("pyx");
        cython != path && self.sources.contains(Path::new(cython.file_name().unwrap_or_default()))
    }
}
