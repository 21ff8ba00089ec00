//! Where the user's sources have the files that a wheel has installed.
//!
//! Each build backend has its own settings for that. So none is read, and files are matched by content.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_store::{Blob, Node, Tree};

/// A project's files in `site-packages`, by their paths from there.
pub(super) type InstalledFiles = BTreeMap<PathBuf, Blob>;

pub(super) fn is_python(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "py")
}

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The user's files, by their absolute paths.
pub(super) struct Sources<'a> {
    trees: &'a [(PathBuf, Arc<Tree>)],
    by_content: HashMap<Blob, Vec<PathBuf>>,
}

impl<'a> Sources<'a> {
    pub(super) fn of(trees: &'a [(PathBuf, Arc<Tree>)]) -> Self {
        let mut by_content = HashMap::<_, Vec<_>>::new();
        for (folder, tree) in trees {
            for (path, file) in tree.files() {
                let path = folder.join(path);
                // A `.pth` file cannot hold any other path.
                if path.to_str().is_some_and(|it| !it.contains(char::is_control)) {
                    by_content.entry(file.blob).or_default().push(path);
                }
            }
        }
        Self { trees, by_content }
    }

    /// The content at a path. Symlinks are followed, as a build follows them.
    pub(super) fn at(&self, path: &Path) -> Option<Blob> {
        self.trees.iter().find_map(|(folder, tree)| {
            match tree.follow(path.strip_prefix(folder).ok()?)? {
                (_, Node::File(file)) => Some(file.blob),
                _ => None,
            }
        })
    }

    pub(super) fn is_project(&self, folder: &Path) -> bool {
        ["pyproject.toml", "setup.py"].iter().any(|file| self.at(&folder.join(file)).is_some())
    }

    /// The files that an installed one may be a copy of. An empty one tells nothing but by its path.
    fn origins<'s>(&'s self, path: &'s Path, blob: Blob) -> impl Iterator<Item = &'s Path> {
        let name = path.file_name().unwrap_or_default().as_ref();
        let ending = if blob.size == 0 { path } else { name };
        let found = self.by_content.get(&blob).into_iter().flatten().map(PathBuf::as_path);
        found.filter(move |it| it.ends_with(ending))
    }

    /// Like `origins`. But if none has the file's name, the build may have renamed one of its kind.
    fn copies<'s>(&'s self, path: &'s Path, blob: Blob) -> Vec<&'s Path> {
        let named = Vec::from_iter(self.origins(path, blob));
        if !named.is_empty() || blob.size == 0 {
            return named;
        }
        let found = self.by_content.get(&blob).into_iter().flatten().map(PathBuf::as_path);
        found.filter(|it| it.extension() == path.extension()).collect()
    }

    /// The folders that have most of a package's modules, and its name if any of those has.
    fn folders_with<'s>(&'s self, package: &'s Path, files: &'s InstalledFiles) -> Vec<&'s Path> {
        let mut votes = BTreeMap::<&Path, BTreeSet<&Path>>::new();
        for (path, blob) in files.range(package.to_owned()..).filter(|(it, _)| is_python(it)) {
            let Ok(inside) = path.strip_prefix(package) else { break };
            for origin in self.origins(path, *blob).filter(|it| it.ends_with(inside)) {
                let folder = origin.ancestors().nth(inside.iter().count()).unwrap_or(origin);
                votes.entry(folder).or_default().insert(inside);
            }
        }
        let rank = |folder: &Path| (votes[folder].len(), folder.file_name() == package.file_name());
        let best = votes.keys().map(|folder| rank(folder)).max();
        votes.keys().copied().filter(|folder| Some(rank(folder)) == best).collect()
    }

    /// Of equal copies, the one where build backends look by themselves, and then the one nearest the top.
    fn likeliest<'p>(&self, installed: &Path, copies: &[&'p Path]) -> Option<&'p Path> {
        copies.iter().copied().min_by_key(|copy| {
            let root = copy.ancestors().nth(installed.iter().count()).unwrap_or(copy);
            let home = if root.ends_with("src") { parent(root) } else { root };
            (!self.is_project(home), home.iter().count())
        })
    }
}

/// For each installed file or folder that the sources have too: its path among them.
#[derive(Default)]
pub(super) struct Layout {
    pub(super) folders: BTreeMap<PathBuf, PathBuf>,
    pub(super) files: BTreeMap<PathBuf, PathBuf>,
    /// Each source that was chosen though it has an equal copy, with that copy.
    pub(super) doubts: Vec<(PathBuf, PathBuf)>,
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
                let has = |name: &&Path| sources.at(&implied.join(name)).is_some();
                modules.get(folder).is_none_or(|names| names.iter().any(has))
            };
            let found = (implied.clone().filter(fits))
                .or_else(|| layout.choose(sources, folder, &sources.folders_with(folder, files)));
            layout.folders.extend(found.or(implied).map(|it| (folder.into(), it)));
        }
        for (path, blob) in files {
            let found = (layout.implied(path).filter(|it| sources.at(it) == Some(*blob)))
                .or_else(|| layout.choose(sources, path, &sources.copies(path, *blob)));
            layout.files.extend(found.map(|it| (path.clone(), it)));
        }
        layout
    }

    fn choose(&mut self, sources: &Sources, installed: &Path, copies: &[&Path]) -> Option<PathBuf> {
        let chosen = sources.likeliest(installed, copies)?;
        let other = copies.iter().find(|copy| **copy != chosen);
        self.doubts.extend(other.map(|other| (chosen.into(), other.into())));
        Some(chosen.into())
    }

    /// Where an entry would be if it lay in the source of its folder.
    pub(super) fn implied(&self, path: &Path) -> Option<PathBuf> {
        Some(self.folders.get(parent(path))?.join(path.file_name()?))
    }
}

#[cfg(test)]
mod tests {
    use mlb_store::{Draft, EPOCH, File, FileId, Meta};

    use super::*;

    /// Each word is `PATH=CONTENT`.
    fn files(words: &str) -> InstalledFiles {
        let file = |(path, text): (&str, &str)| {
            (path.into(), Blob { id: FileId::of(text.as_bytes()), size: text.len() as u64 })
        };
        words.split_whitespace().filter_map(|word| word.split_once('=')).map(file).collect()
    }

    #[test]
    fn installed_files_are_traced_to_their_sources() {
        for (installed, sources, expected) in [
            (
                "p/__init__.py= p/x.so=new",
                "t/__init__.py= src/p/__init__.py= src/p/x.so=old",
                "/src/p/__init__.py",
            ),
            ("p/a.py=a", "setup.py=s runs/p/a.py=a src/p/a.py=a", "/src/p/a.py or /runs/p"),
            (
                "top.py=t",
                "setup.py=s old/setup.py=s old/top.py=t src/top.py=t",
                "/src/top.py or /old/top.py",
            ),
            (
                "p/a.py=a p/v.py=new p/d/t.txt=t",
                "lib/a.py=a lib/v.py=old lib/d/t.txt=t",
                "/lib/a.py /lib/d/t.txt",
            ),
            (
                "p/a.py=a p/s/b.py=b p/c.yml=c",
                "p/a.py=a other/b.py=b c.yml=c",
                "/p/a.py /c.yml /other/b.py",
            ),
            (
                "p/a.py=a p/b.py=b p/c.yml=c p/v.py=v",
                "p/a.py=a cpu.py=b default.yml=c v.py.in=v",
                "/p/a.py /cpu.py /default.yml",
            ),
            ("n/p/a.py=a top.py=t", "lib/a.py=a top.py=t", "/lib/a.py /top.py"),
            ("p/__init__.py= p/a.py=a", "tests/__init__.py= a.py=other", ""),
        ] {
            let mut draft = Draft::default();
            for (path, blob) in files(sources) {
                let file = Node::File(File::plain(blob, 0o644, EPOCH));
                draft.put(&path, file, &Meta::plain(0o755, EPOCH)).unwrap();
            }
            let layout =
                Layout::of(&files(installed), &Sources::of(&[("/".into(), draft.finish())]));
            let doubts = layout.doubts.iter().flat_map(|(_, other)| [Path::new("or"), other]);
            let found = layout.files.values().map(PathBuf::as_path).chain(doubts);
            assert_eq!(Vec::from_iter(found.map(|it| it.to_str().unwrap())).join(" "), expected);
        }
    }
}
