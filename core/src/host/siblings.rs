//! Finds the other prefixes that a tool needs, as Spack, EasyBuild and Nix give each package its own.
//! It follows what the kernel and the dynamic loader would follow, and runs nothing.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, FileType};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::installation::{CODE_FOLDERS, Installation, Private};
use super::linkage::{Linkage, search_folders};
use super::loader_cache::{self, LoaderCache};
use super::route::Route;
use super::visible::Visible;
use super::{is_program, shims};
use crate::sandbox::layout::is_system;

/// How many programs and libraries, and how many entries of folders, one search may look at.
const MAX_FILES: usize = 4000;
const MAX_ENTRIES: usize = 200_000;
/// GCC's helpers lie in `libexec/gcc/TARGET/VERSION`.
const HELPER_DEPTH: usize = 4;
const VIEW_DEPTH: usize = 8;

/// Where the loader looks for a library, beside the folders that a file names.
pub(super) struct Loader<'a> {
    library_path: &'a str,
    cache: OnceLock<Option<LoaderCache>>,
}

impl<'a> Loader<'a> {
    pub(super) fn new(library_path: Option<&'a str>) -> Self {
        Self { library_path: library_path.unwrap_or_default(), cache: OnceLock::new() }
    }

    fn cached(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let read = || LoaderCache::parse(&fs::read(loader_cache::PATH).ok()?);
        let libraries = self.cache.get_or_init(read).iter().flat_map(|cache| cache.get(name));
        libraries.map(|library| library.path.clone())
    }
}

#[derive(Clone)]
pub(super) struct Siblings<'a> {
    private: Private<'a>,
    loader: &'a Loader<'a>,
    pub(super) visible: Visible,
    /// The folders in which libraries were found, as the search paths spell them.
    pub(super) library_folders: HashSet<PathBuf>,
    /// Whether a limit ended the search early.
    pub(super) is_cut_short: bool,
    /// The visible folders whose symlinks have yet to be followed.
    unscanned: VecDeque<PathBuf>,
    followed: HashSet<PathBuf>,
    entries: usize,
}

impl<'a> Siblings<'a> {
    pub(super) fn new(private: Private<'a>, loader: &'a Loader<'a>) -> Self {
        Self {
            private,
            loader,
            visible: Visible::default(),
            library_folders: HashSet::new(),
            is_cut_short: false,
            unscanned: VecDeque::new(),
            followed: HashSet::new(),
            entries: 0,
        }
    }

    /// Starts a new search from what this one has found, with the limits unspent.
    pub(super) fn branch(&self) -> Self {
        Self { followed: HashSet::new(), entries: 0, ..self.clone() }
    }

    pub(super) fn show(&mut self, installation: &Installation) {
        for route in installation.folders().iter().filter_map(|folder| Route::of(folder)) {
            self.visible.links.extend(route.links);
            let is_new = !self.visible.in_folders(&route.real) && !is_system(&route.real);
            if is_new && !self.private.is_shared(&route.real) {
                self.visible.folders.insert(route.real.clone());
                self.unscanned.push_back(route.real);
            }
        }
    }

    /// Shows the installation that `rule` gives for a folder, and says whether a step then sees it.
    pub(super) fn show_folder(
        &mut self,
        folder: &Path,
        rule: impl Fn(&Path, Private) -> Installation,
    ) -> bool {
        let Some(Route { real, links }) = Route::of(folder) else { return false };
        if !self.sees(&real) && real.is_dir() {
            self.show(&rule(&real, self.private));
        }
        let is_seen = self.sees(&real);
        self.visible.links.extend(links.into_iter().filter(|_| is_seen));
        is_seen
    }

    /// Makes a path lead where it does on the host.
    pub(super) fn show_links_of(&mut self, path: &Path) {
        self.visible.links.extend(Route::of(path).into_iter().flat_map(|route| route.links));
    }

    /// Shows the prefix in which a symlink to a program or library lies, such as a view or a venv.
    pub(super) fn show_prefix_of_link(&mut self, path: &Path) {
        // The links in `~/.local/bin` lead to programs that have nothing to do with each other.
        let rule = |folder: &Path, private: Private| match folder.parent() {
            Some(prefix) if !private.is_dot_local(prefix) => Installation::around(folder, private),
            _ => Installation::SingleFile,
        };
        if let Some(folder) = path.parent().filter(|_| path.is_symlink()) {
            self.show_folder(folder, rule);
        }
    }

    /// Shows what a program needs in order to start.
    pub(super) fn follow_program(&mut self, real: &Path) {
        if !self.may_follow(real) {
            return;
        }
        let linkage = Linkage::of(real);
        let interpreter = match &linkage {
            Some(linkage) => linkage.interpreter.clone(),
            None => shims::script_text(real)
                .and_then(|script| Some(script[2..].split_whitespace().next()?.into())),
        };
        let interpreter = interpreter.and_then(|path| self.show_file(&path));
        if let Some(interpreter) = interpreter.filter(|real| !is_system(real)) {
            self.follow_program(&interpreter);
        }
        if let Some(linkage) = linkage {
            self.follow_libraries(real, linkage);
        }
    }

    /// Shows what the programs in a prefix's `libexec` need, since its tools run those.
    pub(super) fn follow_helpers(&mut self, prefix: &Path) {
        self.follow_programs_in(&prefix.join("libexec"), HELPER_DEPTH);
    }

    pub(super) fn follow_programs_in(&mut self, folder: &Path, depth: usize) {
        for (path, _) in self.entries_in(folder, depth) {
            let real = is_program(&path).then(|| path.canonicalize().ok()).flatten();
            if let Some(real) = real.filter(|real| !is_system(real)) {
                self.follow_program(&real);
            }
        }
    }

    /// Shows the prefixes into which the visible ones have symlinks.
    pub(super) fn follow_views(&mut self) {
        while let Some(prefix) = self.unscanned.pop_front() {
            // Only a prefix whose first entries lead elsewhere is worth reading to the end.
            let mut first = self.entries_in(&prefix, 1);
            for name in CODE_FOLDERS {
                first.extend(self.entries_in(&prefix.join(name), 1));
            }
            if self.follow_links(&prefix, first) {
                let all = self.entries_in(&prefix, VIEW_DEPTH);
                self.follow_links(&prefix, all);
            }
        }
    }

    /// Says whether any of the entries is a symlink into another prefix.
    fn follow_links(&mut self, view: &Path, entries: Vec<(PathBuf, FileType)>) -> bool {
        let mut is_view = false;
        for (link, _) in entries.into_iter().filter(|(_, kind)| kind.is_symlink()) {
            let Ok(target) = link.read_link() else { continue };
            // Most links lead to a file beside them, or into a prefix that an earlier one has shown.
            let is_plain = !target.iter().any(|name| name == "..");
            if is_plain && (target.is_relative() || self.visible.in_folders(&target)) {
                is_view |= target.is_absolute() && !target.starts_with(view);
                continue;
            }
            let Some(Route { real, links }) = Route::of(&link) else { continue };
            if !self.sees(&real) {
                let inside = link.strip_prefix(view).unwrap_or(&link);
                let prefix = real.ancestors().nth(inside.iter().count());
                self.show(&match prefix.filter(|_| real.ends_with(inside)) {
                    Some(prefix) => Installation::of_prefix(prefix, self.private),
                    None if real.is_dir() => Installation::named_by(&real, self.private),
                    None => Installation::around(real.parent().unwrap_or(&real), self.private),
                });
            }
            if self.sees(&real) {
                is_view |= !real.starts_with(view) && !is_system(&real);
                self.visible.links.extend(links);
            }
        }
        is_view
    }

    /// Goes breadth first, as the loader does, which takes one file for each name.
    fn follow_libraries(&mut self, program: &Path, linkage: Linkage) {
        let origin_of = |path: &Path| path.parent().unwrap_or(path).to_owned();
        let of_caller = search_folders(self.loader.library_path, &origin_of(program));
        let mut loaded = HashSet::new();
        let mut queue = VecDeque::from([(origin_of(program), linkage, Vec::new())]);
        while let Some((origin, linkage, inherited)) = queue.pop_front() {
            let rpath = search_folders(&linkage.rpath, &origin);
            let runpath = search_folders(linkage.runpath.as_deref().unwrap_or_default(), &origin);
            // A folder that holds no needed library may hold one for `dlopen`.
            for folder in rpath.iter().chain(&runpath) {
                self.show_folder(folder, Installation::of_folder);
            }
            let rpath = [rpath, inherited].concat();
            let first = if linkage.runpath.is_none() { &*rpath } else { &[] };
            for name in linkage.needed.iter().filter(|name| loaded.insert(name.to_string())) {
                let loader = self.loader;
                let folders = first.iter().chain(&of_caller).chain(&runpath);
                let by_path = name.contains('/').then(|| search_folders(name, &origin));
                let mut candidates = (by_path.into_iter().flatten())
                    .chain(folders.map(|folder| folder.join(name)))
                    .chain(loader.cached(name));
                let found = candidates.find_map(|path| {
                    Some((Linkage::of(&path).filter(|it| it.machine == linkage.machine)?, path))
                });
                let Some((library, path)) = found else { continue };
                self.library_folders.insert(origin_of(&path));
                if self.show_file(&path).is_some_and(|real| self.may_follow(&real)) {
                    queue.push_back((origin_of(&path), library, rpath.clone()));
                }
            }
        }
    }

    /// Shows a file with its prefix, or else alone. Gives its real path.
    fn show_file(&mut self, path: &Path) -> Option<PathBuf> {
        let Route { real, links } = Route::of(path).filter(|route| route.real.is_file())?;
        self.visible.links.extend(links);
        self.show_prefix_of_link(path);
        if !self.sees(&real) {
            self.show(&Installation::of_program(&real, self.private));
        }
        if !self.sees(&real) && !self.visible.files.contains_key(&real) {
            self.visible.files.insert(real.clone(), mlb_store::hash_file(&real).ok()?);
        }
        Some(real)
    }

    fn sees(&self, real: &Path) -> bool {
        is_system(real) || self.visible.in_folders(real)
    }

    fn may_follow(&mut self, real: &Path) -> bool {
        let has_room = self.followed.len() < MAX_FILES;
        self.is_cut_short |= !has_room;
        has_room && self.followed.insert(real.to_owned())
    }

    /// All but the folders, down to a depth. They are sorted, so that a limit cuts alike everywhere.
    fn entries_in(&mut self, folder: &Path, depth: usize) -> Vec<(PathBuf, FileType)> {
        let mut found = Vec::new();
        let mut folders = VecDeque::from([(folder.to_owned(), depth)]);
        while let Some((folder, depth)) = folders.pop_front() {
            if self.entries >= MAX_ENTRIES {
                self.is_cut_short = true;
                break;
            }
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let mut entries: Vec<_> =
                entries.filter_map(|entry| Some((entry.path(), entry.file_type().ok()?))).collect();
            entries.sort_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
            self.entries += entries.len();
            for (path, kind) in entries {
                if !kind.is_dir() {
                    found.push((path, kind));
                } else if depth > 1 {
                    folders.push_back((path, depth - 1));
                }
            }
        }
        found
    }
}
