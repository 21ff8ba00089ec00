//! Where the user's sources have the files that a wheel has installed.
//!
//! Each build backend has its own settings for that. So none is read, and files are matched by content.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_store::{Blob, Tree};

/// A project's files in `site-packages`, by their paths from there.
pub(super) type InstalledFiles = BTreeMap<PathBuf, Blob>;

pub(super) fn is_python(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "py")
}

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The user's files, by their absolute paths.
#[derive(Default)]
pub(super) struct Sources {
    paths: HashSet<PathBuf>,
    modules: HashMap<Blob, Vec<PathBuf>>,
}

impl Sources {
    /// A path that a `.pth` file cannot hold is left out.
    pub(super) fn of(trees: &[(PathBuf, Arc<Tree>)]) -> Self {
        let files = trees.iter().flat_map(|(folder, tree)| {
            tree.files().into_iter().map(move |(path, file)| (folder.join(path), file.blob))
        });
        let is_plain = |path: &Path| path.to_str().is_some_and(|it| !it.contains(char::is_control));
        files.filter(|(path, _)| is_plain(path)).collect()
    }

    pub(super) fn has(&self, path: &Path) -> bool {
        self.paths.contains(path)
    }

    /// The files that an installed module may be a copy of. An empty one tells nothing but by its path.
    fn origins<'s>(&'s self, path: &'s Path, blob: Blob) -> impl Iterator<Item = &'s PathBuf> {
        let ending =
            if blob.size == 0 { path } else { path.file_name().unwrap_or_default().as_ref() };
        self.modules.get(&blob).into_iter().flatten().filter(move |it| it.ends_with(ending))
    }

    /// The folder that has most of a package's modules. Of two, that nearer the top is no build's leftover.
    fn folder_with(&self, package: &Path, files: &InstalledFiles) -> Option<PathBuf> {
        let mut votes = BTreeMap::<&Path, usize>::new();
        for (path, blob) in files.range(package.to_owned()..) {
            let Ok(inside) = path.strip_prefix(package) else { break };
            for origin in self.origins(path, *blob).filter(|it| it.ends_with(inside)) {
                let folder = origin.ancestors().nth(inside.iter().count()).unwrap_or(origin);
                *votes.entry(folder).or_default() += 1;
            }
        }
        let rank = |(folder, count): &(&Path, usize)| {
            (Reverse(*count), folder.file_name() != package.file_name(), folder.iter().count())
        };
        votes.into_iter().min_by_key(rank).map(|(folder, _)| folder.into())
    }
}

impl FromIterator<(PathBuf, Blob)> for Sources {
    fn from_iter<I: IntoIterator<Item = (PathBuf, Blob)>>(files: I) -> Self {
        let mut sources = Self::default();
        for (path, blob) in files {
            if is_python(&path) {
                sources.modules.entry(blob).or_default().push(path.clone());
            }
            sources.paths.insert(path);
        }
        sources
    }
}

/// For each installed file or folder that the sources have too: its path among them.
#[derive(Default)]
pub(super) struct Layout {
    pub(super) folders: BTreeMap<PathBuf, PathBuf>,
    pub(super) files: BTreeMap<PathBuf, PathBuf>,
}

/// The folders that hold any of these files, each before those in it.
pub(super) fn folders_of(files: &InstalledFiles) -> BTreeSet<&Path> {
    let around = files.keys().flat_map(|path| path.ancestors().skip(1));
    around.filter(|folder| !folder.as_os_str().is_empty()).collect()
}

impl Layout {
    pub(super) fn of(files: &InstalledFiles, sources: &Sources) -> Self {
        let mut modules = HashMap::<&Path, Vec<&Path>>::new();
        for path in files.keys().filter(|path| is_python(path)) {
            modules.entry(parent(path)).or_default().extend(path.file_name().map(Path::new));
        }
        let mut layout = Self::default();
        for folder in folders_of(files) {
            let implied = layout.implied(folder);
            let fits = |implied: &PathBuf| {
                let has_one =
                    |names: &Vec<_>| names.iter().any(|it| sources.has(&implied.join(it)));
                modules.get(folder).is_none_or(has_one)
            };
            let found = implied.clone().filter(fits).or_else(|| sources.folder_with(folder, files));
            layout.folders.extend(found.or(implied).map(|it| (folder.into(), it)));
        }
        for (path, blob) in files {
            let elsewhere =
                || sources.origins(path, *blob).min_by_key(|it| it.iter().count()).cloned();
            let found = layout.implied(path).filter(|it| sources.has(it)).or_else(elsewhere);
            layout.files.extend(found.map(|it| (path.clone(), it)));
        }
        layout
    }

    /// Where an entry would be if it lay in the source of its folder.
    pub(super) fn implied(&self, path: &Path) -> Option<PathBuf> {
        Some(self.folders.get(parent(path))?.join(path.file_name()?))
    }
}

#[cfg(test)]
mod tests {
    use mlb_store::FileId;

    use super::*;

    /// Each word is `PATH=CONTENT`.
    fn files<C: FromIterator<(PathBuf, Blob)>>(words: &str) -> C {
        let file = |(path, text): (&str, &str)| {
            (path.into(), Blob { id: FileId::of(text.as_bytes()), size: text.len() as u64 })
        };
        words.split_whitespace().filter_map(|word| word.split_once('=')).map(file).collect()
    }

    #[test]
    fn installed_files_are_traced_to_their_sources() {
        for (installed, sources, expected) in [
            (
                "p/__init__.py= p/x.so=b",
                "/t/__init__.py= /src/p/__init__.py=",
                "/src/p/__init__.py",
            ),
            ("p/a.py=a", "/build/lib/p/a.py=a /src/p/a.py=a", "/src/p/a.py"),
            (
                "p/a.py=a p/v.py=new p/d/t.txt=t",
                "/lib/a.py=a /lib/v.py=old /lib/d/t.txt=t",
                "/lib/a.py /lib/d/t.txt /lib/v.py",
            ),
            (
                "p/a.py=a p/s/b.py=b p/c.py=c",
                "/p/a.py=a /other/b.py=b /tools/c.py=c",
                "/p/a.py /tools/c.py /other/b.py",
            ),
            ("n/p/a.py=a top.py=t", "/lib/a.py=a /top.py=t", "/lib/a.py /top.py"),
            ("p/__init__.py= p/a.py=a", "/tests/__init__.py= /a.py=other", ""),
        ] {
            let layout = Layout::of(&files(installed), &files(sources));
            let found = Vec::from_iter(layout.files.values().map(|it| it.to_str().unwrap()));
            assert_eq!(found.join(" "), expected, "{installed}");
        }
    }
}
