//! How Python is to find the modules of an editable project.
//!
//! A `.pth` file puts the source folders on `sys.path`, which is also what editors read. What the build
//! has made stays in `site-packages`, where `finder.py` finds it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use mlb_store::FileId;
use serde::Serialize;
use serde_json::json;

use super::layout::{InstalledFiles, Layout, Sources, folders_of, is_python, parent};
use crate::Sha256;

const FINDER: &str = include_str!("finder.py");
const INIT: &str = "__init__.py";
/// The endings of files that builds leave beside a module, and that no running program looks for.
const FOR_TOOLS: [&str; 4] = ["pyi", "typed", "c", "cpp"];

/// The dotted name of a package's folder or a module's file, if it can be imported.
pub(super) fn module_name(path: &Path) -> Option<String> {
    let parts = Vec::from_iter(path.to_str()?.split('/'));
    let (last, folders) = parts.split_last()?;
    let is_plain = folders.iter().all(|folder| !folder.contains('.'));
    is_plain.then(|| [folders, &[last.split('.').next().unwrap_or(last)]].concat().join("."))
}

pub(super) fn top_of(path: &Path) -> &Path {
    path.iter().next().map_or(path, Path::new)
}

/// An installed project, as far as it has been examined.
pub(super) struct Project<'a> {
    pub(super) files: &'a InstalledFiles,
    pub(super) sources: &'a Sources<'a>,
    pub(super) layout: &'a Layout,
    /// The modules that the build has made, and that need no file beside them.
    pub(super) built_modules: BTreeSet<&'a Path>,
    /// The absolute path of `site-packages`.
    pub(super) site: PathBuf,
}

/// An entry of the finder's table. An empty text stands for none.
#[derive(Default, Serialize)]
struct Module {
    file: PathBuf,
    /// For a package: where its modules are.
    folders: Vec<PathBuf>,
    /// The Python file that the build has made `file` from. Once that is edited, it is taken itself.
    source: PathBuf,
    sha256: String,
}

#[derive(Default)]
pub(super) struct Imports {
    /// The folders to add to `sys.path`.
    roots: BTreeSet<PathBuf>,
    /// The modules that those do not give.
    modules: BTreeMap<String, Module>,
    /// The top packages whose code may look beside itself for a file that its source folder lacks, such
    /// as a library. They stay in `site-packages`, as symlinks to their sources.
    pub(super) linked: BTreeSet<PathBuf>,
}

impl Project<'_> {
    /// Whether a file has to lie beside the others of its package, and does not among the sources.
    fn is_astray(&self, path: &Path) -> bool {
        let is_for_tools =
            path.extension().is_some_and(|own| FOR_TOOLS.iter().any(|it| own == *it));
        match self.layout.files.get(path) {
            _ if is_for_tools => false,
            Some(_) if is_python(path) && path == top_of(path) => false,
            Some(source) => self.layout.implied(path).as_ref() != Some(source),
            None => !self.built_modules.contains(path) || path.ends_with(INIT),
        }
    }

    fn module(&self, path: &Path, is_linked: bool) -> Module {
        let own = Module { file: self.site.join(path), ..Module::default() };
        if let Some(source) = self.layout.files.get(path) {
            return if is_linked { own } else { Module { file: source.clone(), ..own } };
        }
        let stem =
            path.file_name().and_then(|it| it.to_str()?.split('.').next()).unwrap_or_default();
        let source = self.layout.implied(&path.with_file_name(format!("{stem}.py")));
        let Some((blob, source)) = source.and_then(|it| Some((self.sources.at(&it)?, it))) else {
            return own;
        };
        // It may have been edited during the build.
        let text = std::fs::read(&source).ok().filter(|text| FileId::of(text) == blob.id);
        Module {
            source,
            sha256: text.map(|it| Sha256::of(&it).to_string()).unwrap_or_default(),
            ..own
        }
    }
}

impl Imports {
    pub(super) fn of(project: &Project) -> Self {
        let Project { files, layout, site, .. } = project;
        let edited = BTreeSet::from_iter(layout.files.keys().map(|path| top_of(path)));
        let own = Vec::from_iter(files.keys().filter(|path| edited.contains(top_of(path))));
        let astray = own.iter().filter(|path| project.is_astray(path));
        let mut imports =
            Self { linked: astray.map(|it| top_of(it).into()).collect(), ..Self::default() };

        let is_module = |path: &Path| is_python(path) || project.built_modules.contains(path);
        for path in own.iter().filter(|path| is_module(path) && !path.ends_with(INIT)) {
            if layout.files.get(*path).is_none_or(|source| !imports.reaches(layout, path, source)) {
                let module = project.module(path, imports.linked.contains(top_of(path)));
                imports.modules.extend(module_name(path).map(|name| (name, module)));
            }
        }
        let built = Vec::from_iter(own.iter().filter(|path| !layout.files.contains_key(**path)));
        for folder in folders_of(files).into_iter().filter(|it| edited.contains(top_of(it))) {
            let (source, init) = (layout.folders.get(folder), folder.join(INIT));
            let is_renamed = source.is_some_and(|source| !imports.reaches(layout, folder, source));
            let is_linked = imports.linked.contains(top_of(folder));
            let has_built = built.iter().any(|path| path.starts_with(folder));
            // A namespace package may have parts of other projects, which Python must go on finding.
            let is_whole = folder.ancestors().any(|it| files.contains_key(&it.join(INIT)));
            if is_renamed || (is_whole && (has_built || is_linked)) {
                let module = files.contains_key(&init).then(|| project.module(&init, is_linked));
                let mut folders = Vec::from_iter(source.cloned());
                folders.insert(if is_linked { 0 } else { folders.len() }, site.join(folder));
                let name = module_name(folder).filter(|_| folder.extension().is_none());
                imports
                    .modules
                    .extend(name.map(|it| (it, Module { folders, ..module.unwrap_or_default() })));
            }
        }
        imports
    }

    /// Whether Python finds an entry's source by itself. If it takes a root for that, this adds one.
    fn reaches(&mut self, layout: &Layout, path: &Path, source: &Path) -> bool {
        let is_root = path == top_of(path) && source.ends_with(path);
        self.roots.extend(is_root.then(|| parent(source).into()));
        is_root || layout.implied(path).is_some_and(|it| it == source)
    }

    /// The files that bring this about, each by its name in `site-packages`.
    pub(super) fn files(&self, project: &str) -> Vec<(String, String)> {
        let finder = format!("_mlb_editable_{project}");
        let mut lines =
            String::from_iter(self.roots.iter().map(|it| format!("{}\n", it.display())));
        let mut files = Vec::new();
        if !self.modules.is_empty() || !self.linked.is_empty() {
            lines += &format!("import {finder}\n");
            let call = format!("\n\ninstall({:#}, {})\n", json!(self.modules), json!(self.linked));
            files.push((format!("{finder}.py"), format!("{FINDER}{call}")));
        }
        files.extend((!lines.is_empty()).then(|| (format!("{finder}.pth"), lines)));
        files
    }
}
