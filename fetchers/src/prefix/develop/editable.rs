//! Making an installed project editable: its copies of the user's files give way to those files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use mlb_store::{Checkout, Node};
use serde_json::{Value, json};
use url::Url;

use super::imports::{Imports, Project, module_name, top_of};
use super::layout::{InstalledFiles, Layout, Sources, folders_of, is_python};
use super::{Installed, LocalProject};
use crate::error::Result;
use crate::prefix::wheel::{digest_and_size, dist_of, name_in_record, parse_record};
use crate::prefix::{Prefix, read_in, relocate};

const DIRECT_URL: &str = "direct_url.json";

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

    /// Whether a file is a module that works without the others of its package beside it. A library has
    /// the same ending as an extension, but not the function that Python calls.
    fn is_lone_module(&self, path: &Path) -> Result<bool> {
        let has = |text: &str| {
            relocate::contains(&self.environment.locate(&self.site.join(path))?, text.as_bytes())
        };
        Ok(match module_name(path).filter(|_| path.extension().is_some_and(|it| it == "so")) {
            Some(name) => has(&format!("PyInit_{}", name.rsplit('.').next().unwrap_or(&name)))?,
            None => is_python(path) && !has("__file__")?,
        })
    }
}

/// The folder of the project whose files these are.
fn home_of(local: &LocalProject, layout: &Layout, sources: &Sources) -> Option<PathBuf> {
    let of_modules =
        layout.files.values().filter(|it| is_python(it)).take(1).flat_map(|it| it.ancestors());
    let others = local.folder.iter().chain(local.sources.iter().map(|(folder, _)| folder));
    let mut folders = of_modules.chain(others.map(PathBuf::as_path));
    let fallback = || local.folder.clone().or(Some(layout.folders.values().next()?.clone()));
    folders.find(|folder| sources.is_project(folder)).map(Into::into).or_else(fallback)
}

impl Prefix<'_> {
    /// Gives the name and folder of each project that has become editable.
    pub(super) fn make_editable(
        &mut self,
        projects: &[LocalProject],
        environment: &Checkout,
        warnings: &mut Vec<String>,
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
                editable.extend(
                    self.link_to_sources(&dist, local, warnings)?.map(|it| (dist.project, it)),
                );
            }
        }
        Ok(editable)
    }

    fn link_to_sources(
        &mut self,
        dist: &Dist,
        local: &LocalProject,
        warnings: &mut Vec<String>,
    ) -> Result<Option<PathBuf>> {
        let (record, site, sources) =
            (dist.read("RECORD")?, dist.site, Sources::of(&local.sources));
        let files = dist.files(&record);
        let layout = Layout::of(&files, &sources);
        let Some(home) = home_of(local, &layout, &sources) else { return Ok(None) };
        warnings.extend(layout.doubts.iter().map(|(chosen, other)| {
            let [chosen, other] = [chosen, other].map(|it| it.display());
            format!("{} takes {chosen}, and not its copy {other}; `exclude` from the source whichever is not meant", dist.project)
        }));
        if layout.files.is_empty() && files.keys().any(|path| is_python(path)) {
            warnings.push(format!(
                "the build of {} changes all its modules, so an edit needs `mlb develop`",
                dist.project
            ));
        }
        let mut built_modules = BTreeSet::new();
        for path in files.keys().filter(|path| !layout.files.contains_key(*path)) {
            built_modules.extend(dist.is_lone_module(path)?.then_some(&**path));
        }
        let (files, sources, layout) = (&files, &sources, &layout);
        let imports = Imports::of(&Project {
            files,
            sources,
            layout,
            built_modules,
            site: Path::new(&self.place).join(site),
        });

        self.remove_all(layout.files.keys().map(|path| site.join(path)))?;
        for (path, source) in &layout.files {
            if imports.linked.contains(top_of(path)) {
                self.import.symlink(&site.join(path), source)?;
            }
        }
        // A namespace package that no source folder stands for is found by its folder here.
        for folder in folders_of(files).into_iter().filter(|it| !layout.folders.contains_key(*it)) {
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
