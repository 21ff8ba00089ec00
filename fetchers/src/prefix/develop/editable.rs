//! Making an installed project editable: its copies of the user's files give way to those files.
//!
//! A `.pth` file puts the source folders on `sys.path`, which is also what editors read. What the build
//! has made stays in `site-packages`, where `finder.py` finds it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use mlb_store::{Checkout, Node};
use serde_json::{Value, json};
use url::Url;

use super::layout::{InstalledFiles, Layout, Sources, folders_of, is_python, parent};
use super::{Installed, LocalProject};
use crate::error::Result;
use crate::prefix::wheel::{digest_and_size, dist_of, name_in_record, parse_record};
use crate::prefix::{Prefix, read_in, relocate};

const FINDER: &str = include_str!("finder.py");
const INIT: &str = "__init__.py";
const DIRECT_URL: &str = "direct_url.json";
/// The endings of files that builds leave beside a module, and that no running program looks for.
const FOR_TOOLS: [&str; 4] = ["pyi", "typed", "c", "cpp"];

/// The dotted name of a package's folder or a module's file, if it can be imported.
fn module_name(path: &Path) -> Option<String> {
    let parts = Vec::from_iter(path.to_str()?.split('/'));
    let (last, folders) = parts.split_last()?;
    let is_plain = folders.iter().all(|folder| !folder.contains('.'));
    is_plain.then(|| [folders, &[last.split('.').next().unwrap_or(last)]].concat().join("."))
}

fn top_of(path: &Path) -> &Path {
    path.iter().next().map_or(path, Path::new)
}

/// How Python is to find a project's modules.
#[derive(Default)]
struct Imports {
    /// The folders to add to `sys.path`.
    roots: BTreeSet<PathBuf>,
    /// For each name that those do not give: its file, or an empty path, and for a package its folders.
    modules: BTreeMap<String, Vec<PathBuf>>,
    /// The top packages whose code may look beside itself for a file that the build has made, such as
    /// a library. They stay in `site-packages`, as symlinks to their sources.
    linked: BTreeSet<PathBuf>,
}

impl Imports {
    /// `site` is the absolute path of `site-packages`, and `extensions` are the compiled modules.
    fn of(files: &InstalledFiles, layout: &Layout, extensions: &[&Path], site: &Path) -> Self {
        let mut imports = Self::default();
        let is_module = |path: &Path| is_python(path) || extensions.contains(&path);
        let edited = BTreeSet::from_iter(layout.files.keys().map(|path| top_of(path)));
        let built = files.keys().filter(|path| !layout.files.contains_key(*path));
        let built = Vec::from_iter(built.filter(|path| edited.contains(top_of(path))));
        for path in built.iter().filter(|path| !is_module(path)) {
            if !path.extension().is_some_and(|ending| FOR_TOOLS.iter().any(|it| ending == *it)) {
                imports.linked.insert(top_of(path).into());
            }
        }
        let linked = imports.linked.clone();
        let location = |path: &Path| match layout.files.get(path) {
            Some(source) if !linked.contains(top_of(path)) => source.clone(),
            _ => site.join(path),
        };
        // Whether Python finds an entry by itself, once its root is on `sys.path`.
        let mut is_found = |path: &Path, source: &Path| {
            let is_root = path == top_of(path) && source.ends_with(path);
            imports.roots.extend(is_root.then(|| parent(source).into()));
            is_root || layout.implied(path).is_some_and(|it| it == source)
        };
        let mut modules = BTreeMap::new();
        for path in files.keys().filter(|it| is_module(it) && !it.ends_with(INIT)) {
            let is_lost = match layout.files.get(path) {
                Some(source) => !is_found(path, source),
                None => edited.contains(top_of(path)),
            };
            modules
                .extend(module_name(path).filter(|_| is_lost).map(|it| (it, vec![location(path)])));
        }
        for folder in folders_of(files).into_iter().filter(|it| edited.contains(top_of(it))) {
            let (source, init) = (layout.folders.get(folder), folder.join(INIT));
            let is_moved = source.is_some_and(|source| !is_found(folder, source));
            let is_linked = linked.contains(top_of(folder));
            let has_built = built.iter().any(|path| path.starts_with(folder));
            // A namespace package may have parts of other projects, which Python must go on finding.
            let is_own = folder.ancestors().any(|it| files.contains_key(&it.join(INIT)));
            if is_moved || (is_own && (has_built || is_linked)) {
                let file = if files.contains_key(&init) { location(&init) } else { PathBuf::new() };
                let mut entry = Vec::from_iter([file].into_iter().chain(source.cloned()));
                entry.insert(if is_linked { 1 } else { entry.len() }, site.join(folder));
                let name = module_name(folder).filter(|_| folder.extension().is_none());
                modules.extend(name.map(|name| (name, entry)));
            }
        }
        Self { modules, ..imports }
    }

    /// The files that bring this about, each by its name in `site-packages`.
    fn files(&self, project: &str) -> Vec<(String, String)> {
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

/// A project's metadata folder in the environment.
struct Dist<'a> {
    environment: &'a Checkout,
    site: &'a Path,
    name: &'a Path,
    project: String,
}

impl Dist<'_> {
    fn path_of(&self, file: &str) -> PathBuf {
        self.site.join(self.name).join(file)
    }

    fn read(&self, file: &str) -> Result<String> {
        Ok(read_in(self.environment, &self.path_of(file))?.unwrap_or_default())
    }

    fn is(&self, project: &LocalProject) -> bool {
        let installed_from = || {
            let origin: Value = serde_json::from_str(&self.read(DIRECT_URL).ok()?).ok()?;
            origin.get("dir_info").filter(|it| it["editable"] != true)?;
            Url::parse(origin["url"].as_str()?).ok()?.to_file_path().ok()
        };
        match &project.installed {
            Installed::Named(name) => *name == self.project,
            Installed::From(place) => installed_from().is_some_and(|it| it.starts_with(place)),
        }
    }

    fn files(&self, record: &str) -> InstalledFiles {
        let paths = parse_record(record).map(|(path, _)| path).filter(|path| {
            !path.starts_with(self.name) && path.iter().all(|part| part != "__pycache__")
        });
        let file = |path: PathBuf| match self.environment.tree.at(&self.site.join(&path))? {
            Node::File(file) if path.to_str().is_some() => Some((path, file.blob)),
            _ => None,
        };
        paths.filter_map(file).collect()
    }

    /// A library that is no module has the same ending as one, but not the function that Python calls.
    fn is_extension(&self, path: &Path) -> Result<bool> {
        let name = module_name(path).filter(|_| path.extension().is_some_and(|it| it == "so"));
        let Some(name) = name else { return Ok(false) };
        let function = format!("PyInit_{}", name.rsplit('.').next().unwrap_or(&name));
        let file = self.environment.locate(&self.site.join(path))?;
        Ok(relocate::contains(&file, function.as_bytes())?)
    }
}

/// The folder of the project whose files these are.
fn home_of(layout: &Layout, sources: &Sources) -> Option<PathBuf> {
    let is_project =
        |it: &&Path| ["pyproject.toml", "setup.py"].iter().any(|file| sources.has(&it.join(file)));
    layout.files.values().next()?.ancestors().find(is_project).map(Into::into)
}

impl Prefix<'_> {
    /// Gives the name and folder of each project that has become editable.
    pub(super) fn make_editable(
        &mut self,
        projects: &[LocalProject],
        environment: &Checkout,
    ) -> Result<Vec<(String, PathBuf)>> {
        let site = &self.python.map(|python| python.site_packages()).unwrap_or_default();
        let Some(Node::Folder(installed)) = environment.tree.at(site) else {
            return Ok(Vec::new());
        };
        let mut editable = Vec::new();
        for (name, _) in installed.children() {
            let Some((project, _)) = dist_of(name) else { continue };
            let dist = Dist { environment, site, name, project };
            if let Some(local) = projects.iter().rfind(|project| dist.is(project)) {
                editable.extend(self.link_to_sources(&dist, local)?.map(|it| (dist.project, it)));
            }
        }
        Ok(editable)
    }

    fn link_to_sources(&mut self, dist: &Dist, local: &LocalProject) -> Result<Option<PathBuf>> {
        let (record, site, sources) =
            (dist.read("RECORD")?, dist.site, Sources::of(&local.sources));
        let files = dist.files(&record);
        let layout = Layout::of(&files, &sources);
        let Some(home) = home_of(&layout, &sources).or(local.folder.clone()) else {
            return Ok(None);
        };
        let mut extensions = Vec::new();
        for path in files.keys().filter(|path| !layout.files.contains_key(*path)) {
            extensions.extend(dist.is_extension(path)?.then_some(&**path));
        }
        let imports = Imports::of(&files, &layout, &extensions, &Path::new(&self.place).join(site));

        self.remove_all(layout.files.keys().map(|path| site.join(path)))?;
        for (path, source) in &layout.files {
            if imports.linked.contains(top_of(path)) {
                self.import.symlink(&site.join(path), source)?;
            }
        }
        // A namespace package that no source folder stands for is found by its folder here.
        for folder in folders_of(&files).into_iter().filter(|it| !layout.folders.contains_key(*it))
        {
            self.import.folder(&site.join(folder))?;
        }
        let url = Url::from_file_path(&home).map(String::from).unwrap_or_default();
        let origin = json!({"url": url, "dir_info": {"editable": true}}).to_string();
        let own =
            imports.files(&dist.project).into_iter().map(|(name, text)| (site.join(name), text));
        let own = BTreeMap::from_iter(own.chain([(dist.path_of(DIRECT_URL), origin)]));

        let mut lines = String::new();
        for (path, checks) in parse_record(&record) {
            let (whole, is_replaced) = (site.join(&path), layout.files.contains_key(&path));
            let is_there = path.starts_with("..") || self.import.draft.get(&whole).is_some();
            if is_there && !own.contains_key(&whole) {
                // A script has a new first line.
                let checks = if is_replaced || path.starts_with("..") { ",," } else { checks };
                lines.extend([&name_in_record(&whole, site), checks, "\n"]);
            }
        }
        for (path, text) in &own {
            self.write(path, text)?;
            lines.extend([&name_in_record(path, site), &digest_and_size(text.as_bytes()), "\n"]);
        }
        self.write(&dist.path_of("RECORD"), &lines).map(|()| Some(home))
    }
}
