//! Merging unpacked packages into an environment. Listings are joined, and no process runs. Only
//! scripts, records and the files in which conda writes the prefix depend on where it lies.

mod conda;
mod develop;
mod relocate;
mod scripts;
mod system;
mod unpack;
mod wheel;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use mlb_store::{Checkout, Draft, EPOCH, Found, Import, Last, Meta, Node, Tree, TreeId, read_text};

pub(crate) use self::conda::{is_conda_package, parts as conda_parts};
pub use self::develop::{
    Developed, Development, Installed, LocalProject, is_environment, needs_place,
};
pub(crate) use self::system::{BASE_PACKAGES, system_config};
use crate::error::Result;
use crate::python::target::PythonVersion;
use crate::{Error, Fetcher, Sha256};

/// The limit on a package's list of files, and on its other metadata.
const MAX_METADATA: u64 = 256 << 20;

/// A wheel or a conda package, as trees.
#[derive(Clone)]
pub struct Unpacked {
    pub file: String,
    pub sha256: Option<Sha256>,
    pub files: Checkout,
    /// The bytecode for `sources`, at its paths in `files`.
    pub bytecode: Option<Checkout>,
    /// The text of `direct_url.json`, for a wheel that comes from a URL or a repository.
    pub direct_url: Option<String>,
}

impl Unpacked {
    pub fn new(file: &str, sha256: Option<Sha256>, files: Checkout) -> Self {
        Self { file: file.into(), sha256, files, bytecode: None, direct_url: None }
    }

    /// The Python files that will be importable, and for which the package has no bytecode.
    pub fn sources(&self, python: PythonVersion) -> Vec<PathBuf> {
        let is_module = |path: &Path| match is_conda_package(&self.file) {
            true => path.starts_with("site-packages") || path.starts_with(python.library()),
            false => wheel::is_importable(path),
        };
        let paths = self.files.tree.files().into_iter().map(|(path, _)| path);
        paths
            .filter(|path| path.extension().is_some_and(|it| it == "py") && is_module(path))
            .filter(|path| self.files.tree.at(&python.bytecode_of(path)).is_none())
            .collect()
    }

    fn read(&self, path: impl AsRef<Path>) -> Result<Option<String>> {
        read_in(&self.files, path.as_ref())
    }

    /// Every entry but the folders, with the bytecode.
    fn entries(&self) -> Vec<(PathBuf, &Node)> {
        let mut entries = Vec::new();
        for checkout in [&self.files].into_iter().chain(&self.bytecode) {
            leaves(&checkout.tree, Path::new(""), &mut entries);
        }
        entries
    }

    fn invalid(&self, why: impl std::fmt::Display) -> Error {
        let cause = format!("cannot install {}: {why}", self.file);
        Error::new(cause, "use another version of it, or tell its authors")
    }
}

fn leaves<'t>(tree: &'t Tree, folder: &Path, found: &mut Vec<(PathBuf, &'t Node)>) {
    for (name, node) in tree.children() {
        match node.as_folder() {
            Some(inner) => leaves(inner, &folder.join(name), found),
            None => found.push((folder.join(name), node)),
        }
    }
}

/// The text of a regular file in a tree. No symlink is followed, since one may lead to the host.
fn read_in(checkout: &Checkout, path: &Path) -> Result<Option<String>> {
    let is_file = matches!(checkout.tree.at(path), Some(Node::File(_)));
    let read = || read_text(&checkout.locate(path)?, MAX_METADATA);
    Ok(is_file.then(read).transpose()?)
}

/// The version of the Python in a venv or a conda prefix.
pub(crate) fn python_in(environment: &Checkout) -> Option<PythonVersion> {
    let of_venv = || {
        let settings = read_in(environment, Path::new("pyvenv.cfg")).ok()??;
        let mut settings = settings.lines().filter_map(|line| line.split_once('='));
        let (_, version) = settings.find(|(name, _)| name.starts_with("version"))?;
        PythonVersion::starting(version.trim())
    };
    of_venv().or_else(|| python_among(conda_packages_in(environment).iter().map(String::as_str)))
}

/// The version of the Python among the file names of conda packages.
pub(crate) fn python_among<'a>(files: impl Iterator<Item = &'a str>) -> Option<PythonVersion> {
    let [_, version, _] = files.map(conda_parts).find(|[name, ..]| *name == "python")?;
    PythonVersion::starting(version)
}

/// The packages of a conda prefix, each as `NAME-VERSION-BUILD`.
pub(crate) fn conda_packages_in(environment: &Checkout) -> Vec<String> {
    let records = environment.tree.child(Path::new(conda::RECORDS)).and_then(Node::as_folder);
    let names = records.into_iter().flat_map(|records| records.children());
    names.filter_map(|(name, _)| Some(name.to_str()?.strip_suffix(".json")?.into())).collect()
}

/// An environment that is being put together.
pub struct Prefix<'a> {
    import: Import<'a>,
    /// The absolute path at which it will be used.
    place: String,
    base: Option<Checkout>,
    python: Option<PythonVersion>,
    /// For each `.dist-info` folder that a conda package has brought: the package's files, and its path there.
    conda_dists: HashMap<PathBuf, (Checkout, PathBuf)>,
    /// The paths that each conda package has got.
    conda_files: Vec<Vec<PathBuf>>,
    /// For each package, the files of others that it has replaced.
    clashes: BTreeMap<String, Vec<PathBuf>>,
}

impl<'a> Prefix<'a> {
    pub fn new(fetcher: &Fetcher<'a>, place: &str, base: Option<&Checkout>) -> Result<Self> {
        let mut import = Import::new(fetcher.store, fetcher.cancel)?;
        if let Some(base) = base {
            import.draft = Draft::of(&base.tree);
            import.borrow(base);
        }
        let (python, base) = (base.and_then(python_in), base.cloned());
        let (conda_dists, conda_files, clashes) = Default::default();
        Ok(Self { import, place: place.into(), base, python, conda_dists, conda_files, clashes })
    }

    pub fn python(&self) -> Option<PythonVersion> {
        self.python
    }

    fn python_for(&self, package: &Unpacked) -> Result<PythonVersion> {
        self.python.ok_or_else(|| {
            Error::new(
                format!("{} needs a Python, and the environment has none", package.file),
                "add a `conda` source with python to `install`, or make the step extend a venv",
            )
        })
    }

    fn borrow(&mut self, package: &Unpacked) {
        [&package.files].into_iter().chain(&package.bytecode).for_each(|it| self.import.borrow(it));
    }

    /// Adds a package's entries. As with pip and conda, the later of two packages wins a path.
    fn put_all(&mut self, package: &Unpacked, entries: &[(PathBuf, Node)]) -> Result<()> {
        let (draft, made) = (&mut self.import.draft, &Meta::plain(0o755, EPOCH));
        for siblings in entries.chunk_by(|a, b| a.0.parent() == b.0.parent()) {
            let parent =
                draft.resolve(siblings[0].0.parent().unwrap_or("".as_ref()), Last::Follow)?;
            let folder = draft.folder(&parent, made)?;
            for (path, node) in siblings {
                let name = Path::new(path.file_name().unwrap_or_default());
                let is_clash = match folder.get(name) {
                    Some(Found::Leaf(old)) => {
                        old.with_meta(&|it| it.mtime = 0) != node.with_meta(&|it| it.mtime = 0)
                    }
                    other => other.is_some(),
                };
                if is_clash && name.extension().is_none_or(|it| it != "pyc") {
                    self.clashes.entry(package.file.clone()).or_default().push(parent.join(name));
                }
                folder.put(name, node.clone(), made)?;
            }
        }
        Ok(())
    }

    fn put(&mut self, package: &Unpacked, path: &Path, node: Node) -> Result<()> {
        self.put_all(package, &[(path.into(), node)])
    }

    /// Stores a file that mlb has written, without giving it a path.
    fn written(&mut self, mode: u32, content: &[u8]) -> Result<Node> {
        let blob = self.import.content(Path::new(""), content.len() as u64, &mut &*content)?;
        Ok(Node::File(mlb_store::File::plain(blob, mode, EPOCH)))
    }

    /// Removes a package's files, their bytecode, and the folders that this leaves empty.
    fn remove_all(&mut self, paths: impl IntoIterator<Item = PathBuf>) -> Result<()> {
        for path in paths {
            let bytecode = self.python.map(|python| python.bytecode_of(&path));
            let draft = &mut self.import.draft;
            for path in bytecode
                .filter(|_| path.extension().is_some_and(|it| it == "py"))
                .iter()
                .chain([&path])
            {
                if draft.leaf(path).is_none() {
                    continue;
                }
                draft.remove(path)?;
                for folder in path.ancestors().skip(1).take_while(|it| it.iter().count() > 1) {
                    if draft.folder(folder, &Meta::plain(0o755, EPOCH))?.names().next().is_some() {
                        break;
                    }
                    draft.remove(folder)?;
                }
            }
        }
        Ok(())
    }

    /// Drops each file or folder for which `is_excluded`, given its path and whether it is a folder.
    pub fn exclude(&mut self, is_excluded: &dyn Fn(&Path, bool) -> bool) -> Result<()> {
        let tree = std::mem::take(&mut self.import.draft).finish();
        self.import.draft = Draft::of(&tree);
        let mut folders = vec![(PathBuf::new(), &*tree)];
        while let Some((folder, tree)) = folders.pop() {
            for (name, node) in tree.children() {
                let path = folder.join(name);
                match node.as_folder() {
                    inner if is_excluded(&path, inner.is_some()) => {
                        self.import.draft.remove(&path)?
                    }
                    inner => folders.extend(inner.map(|inner| (path, &**inner))),
                }
            }
        }
        Ok(())
    }

    /// What the user should know of the merge so far.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.clashes.iter().map(|(package, paths)| {
            format!("{package} replaces files of another package: {}", mlb_store::some_paths(paths))
        })
    }

    /// `earlier` are other versions of the environment, from which most files can be linked at once.
    pub fn finish(self, earlier: &[TreeId]) -> Result<Checkout> {
        Ok(match &self.base {
            Some(base) => self.import.finish_over(base, earlier)?,
            None => self.import.finish_like(earlier)?,
        })
    }
}
