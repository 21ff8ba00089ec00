//! `path` sources: which of the user's own files belong to the tree.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};

use fs_err as fs;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use mlb_store::{Cancel, Checkout, Result, Selection, Store, TreeId};

use crate::context::{Context, ContextRules};
use crate::globs::{self, Globs};

/// They change without the source changing.
const NEVER_TAKEN: [&str; 3] = [".git", "mlb.toml", "mlb.lock"];
/// How the name of a lock file starts until it is whole.
pub(crate) const LOCK_IN_THE_MAKING: &str = ".mlb.lock.";

/// All paths are canonical, but for a single file's own name.
#[derive(Debug)]
pub struct PathSource {
    /// Tells apart the sources that share a folder.
    pub name: String,
    /// A folder, or one file.
    pub path: PathBuf,
    /// The recipe's folder. No `.gitignore` above it counts, so the project can lie anywhere.
    pub project: PathBuf,
    pub rules: Rules,
    /// What mlb itself reads and writes in this run.
    pub leave_out: Vec<PathBuf>,
}

#[derive(Debug)]
pub enum Rules {
    Path(Box<PathRules>),
    /// For a Dockerfile's context.
    Docker(ContextRules),
}

#[derive(Debug)]
pub struct PathRules {
    pub include: Globs,
    pub exclude: Globs,
    pub gitignore: bool,
}

impl PathSource {
    pub fn snapshot(&self, store: &Store, cancel: &Cancel) -> Result<TreeId> {
        let ((root, _), name, leave_out) = (self.root(), &self.name, &self.left_out());
        match &self.rules {
            Rules::Path(rules) => {
                store.snapshot(root, name, &Walk::new(self, rules).top()?, cancel)
            }
            Rules::Docker(rules) => {
                store.snapshot(root, name, &Context { rules, leave_out }, cancel)
            }
        }
    }

    pub fn snapshot_checked(&self, store: &Store, cancel: &Cancel) -> Result<Checkout> {
        let ((root, _), name, leave_out) = (self.root(), &self.name, &self.left_out());
        match &self.rules {
            Rules::Path(rules) => {
                store.snapshot_checked(root, name, &Walk::new(self, rules).top()?, cancel)
            }
            Rules::Docker(rules) => {
                store.snapshot_checked(root, name, &Context { rules, leave_out }, cancel)
            }
        }
    }

    /// Whether a file at this canonical path belongs to it.
    pub fn takes(&self, file: &Path) -> bool {
        fn selects(top: impl Selection, file: &Path) -> Option<bool> {
            let folders: Vec<_> = file.ancestors().skip(1).collect();
            let mut below_top = folders.into_iter().rev().skip(1);
            Some(
                below_top
                    .try_fold(top, |rules, folder| rules.enter(folder).ok()?)?
                    .takes(file, false),
            )
        }
        let is_taken = file.strip_prefix(self.root().0).ok().and_then(|file| match &self.rules {
            Rules::Path(rules) => selects(Walk::new(self, rules).top().ok()?, file),
            Rules::Docker(rules) => selects(Context { rules, leave_out: &self.left_out() }, file),
        });
        is_taken == Some(true)
    }

    /// The folder to read, and the only file to take from it if the source is one.
    fn root(&self) -> (&Path, Option<&Path>) {
        match (self.path.parent(), self.path.file_name()) {
            (Some(parent), Some(name)) if !self.path.is_dir() => (parent, Some(Path::new(name))),
            _ => (&self.path, None),
        }
    }

    fn left_out(&self) -> Vec<&Path> {
        let (root, _) = self.root();
        self.leave_out.iter().filter_map(|path| path.strip_prefix(root).ok()).collect()
    }
}

struct Walk<'a> {
    project: &'a Path,
    rules: &'a PathRules,
    root: &'a Path,
    only_file: Option<&'a Path>,
    leave_out: Vec<&'a Path>,
    /// Sorted. Git is asked only once something is found to be ignored.
    tracked: OnceLock<Vec<PathBuf>>,
}

impl<'a> Walk<'a> {
    fn new(source: &'a PathSource, rules: &'a PathRules) -> Self {
        let ((root, only_file), leave_out) = (source.root(), source.left_out());
        Self {
            project: &source.project,
            rules,
            root,
            only_file,
            leave_out,
            tracked: OnceLock::new(),
        }
    }

    fn top(&self) -> io::Result<Folder<'_>> {
        let mut top = Folder {
            walk: self,
            ignore_files: Vec::new(),
            ignored: false,
            included: self.rules.include.is_empty(),
        };
        let above = self.root.ancestors().skip(1).filter(|folder| folder.starts_with(self.project));
        for folder in above.collect::<Vec<_>>().into_iter().rev().chain([self.root]) {
            top.read_ignore_file(folder)?;
        }
        Ok(top)
    }

    /// Whether git tracks the path, or anything under it.
    fn is_tracked(&self, path: &Path) -> bool {
        let tracked = self.tracked.get_or_init(|| tracked_files(self.root));
        let first = tracked.partition_point(|file| file.as_path() < path);
        tracked.get(first).is_some_and(|file| file.starts_with(path))
    }
}

/// Empty outside a repository, and without git.
fn tracked_files(root: &Path) -> Vec<PathBuf> {
    if !root.ancestors().any(|folder| folder.join(".git").exists()) {
        return Vec::new();
    }
    // CI containers often see a checkout that another user owns. Listing it is safe once the one
    // setting that would make git run a program is off.
    let listing = Command::new("git")
        .args(["-c", "safe.directory=*", "-c", "core.fsmonitor=false"])
        .args(["ls-files", "-z", "--recurse-submodules"])
        .current_dir(root)
        .stdin(Stdio::null())
        .output();
    let listing = listing.map(|output| output.stdout).unwrap_or_default();
    let names = listing.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    let mut files: Vec<PathBuf> = names.map(|name| OsStr::from_bytes(name).into()).collect();
    files.sort_unstable();
    files
}

/// The rules in force inside one folder.
#[derive(Clone)]
struct Folder<'a> {
    walk: &'a Walk<'a>,
    /// Outermost first.
    ignore_files: Vec<Arc<Gitignore>>,
    /// The folder is ignored, and was entered only for its tracked files.
    ignored: bool,
    included: bool,
}

impl Folder<'_> {
    fn read_ignore_file(&mut self, folder: &Path) -> io::Result<()> {
        let file = folder.join(".gitignore");
        if !self.walk.rules.gitignore || self.walk.only_file.is_some() || !file.is_file() {
            return Ok(());
        }
        let mut builder = GitignoreBuilder::new(folder);
        for line in String::from_utf8_lossy(&fs::read(file)?).trim_start_matches('\u{feff}').lines()
        {
            // Like git, pass over a pattern that is not valid.
            let _ = builder.add_line(None, line);
        }
        self.ignore_files.push(Arc::new(builder.build().map_err(io::Error::other)?));
        Ok(())
    }

    fn is_excluded(&self, path: &Path, is_folder: bool) -> bool {
        if let Some(only) = self.walk.only_file {
            return path != only;
        }
        let name = path.file_name().unwrap_or_default();
        NEVER_TAKEN.iter().any(|never| name == *never)
            || name.as_bytes().starts_with(LOCK_IN_THE_MAKING.as_bytes())
            || self.walk.leave_out.contains(&path)
            || self.walk.rules.exclude.matches(path, is_folder)
    }

    fn is_ignored(&self, path: &Path, is_folder: bool) -> bool {
        if self.ignored || self.ignore_files.is_empty() {
            return self.ignored;
        }
        let path = self.walk.root.join(path);
        let mut verdicts = self
            .ignore_files
            .iter()
            .rev()
            .filter_map(|file| globs::verdict(file, &path, is_folder));
        verdicts.next().unwrap_or(false)
    }

    fn is_included(&self, path: &Path, is_folder: bool) -> bool {
        self.walk.rules.include.verdict(path, is_folder).unwrap_or(self.included)
    }
}

impl Selection for Folder<'_> {
    fn enter(&self, folder: &Path) -> io::Result<Option<Self>> {
        let ignored = self.is_ignored(folder, true);
        if self.is_excluded(folder, true) || (ignored && !self.walk.is_tracked(folder)) {
            return Ok(None);
        }
        let mut inner = Self { ignored, included: self.is_included(folder, true), ..self.clone() };
        inner.read_ignore_file(&self.walk.root.join(folder))?;
        Ok(Some(inner))
    }

    fn follows_links(&self) -> bool {
        self.walk.only_file.is_some()
    }

    fn is_exact(&self) -> bool {
        false
    }

    fn takes(&self, path: &Path, is_folder: bool) -> bool {
        if is_folder {
            // An empty folder on the way to `-o a/b` was made by mlb.
            return self.included && !self.walk.leave_out.iter().any(|left| left.starts_with(path));
        }
        !self.is_excluded(path, false)
            && self.is_included(path, false)
            && (!self.is_ignored(path, false) || self.walk.is_tracked(path))
    }
}
