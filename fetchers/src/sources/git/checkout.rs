//! A commit's files, read from git's objects. No setting of the user's (line endings, filters) can
//! change them on the way.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use fs_err as fs;
use mlb_store::{Blob, EPOCH, File, Import, Node};

use super::GitSource;
use super::mirror::Mirror;
use super::origin::{Origin, run};
use crate::error::Result;
use crate::{Error, Sha256, tool};

const SYMLINK: u32 = 0o120000;
const SUBMODULE: u32 = 0o160000;
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\n";
/// Symlinks' targets and LFS pointers are no longer than this.
const SMALL: u64 = 4096;

pub(super) struct Listed {
    pub(super) mode: u32,
    pub(super) object: String,
    pub(super) path: PathBuf,
}

/// What was imported of one commit.
pub(super) struct Files {
    /// The commit's entries, including submodules, which are still empty folders.
    pub(super) listed: Vec<Listed>,
    /// Whether the bytes of any file came from Git LFS.
    pub(super) has_lfs: bool,
}

pub(super) struct Submodule {
    pub(super) origin: Origin,
    pub(super) commit: String,
    pub(super) path: PathBuf,
}

fn unexpected() -> io::Error {
    io::Error::other("git gave an answer that mlb cannot read")
}

/// Parses a line of `git ls-tree`: `MODE TYPE OBJECT<tab>PATH`.
fn parse_listed(line: &[u8]) -> Option<Listed> {
    let (details, path) = line.split_at(line.iter().position(|byte| *byte == b'\t')?);
    let mut details = str::from_utf8(details).ok()?.split(' ');
    let mode = u32::from_str_radix(details.next()?, 8).ok()?;
    let object = details.nth(1)?.into();
    Some(Listed { mode, object, path: OsStr::from_bytes(&path[1..]).into() })
}

fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|record| !record.is_empty())
}

impl Mirror<'_> {
    pub(super) fn import_files(
        &self,
        commit: &str,
        folder: &Path,
        source: &GitSource,
        import: &mut Import,
    ) -> Result<Files> {
        let listing = self.ask(self.git().args(["ls-tree", "-r", "-z", "--full-tree", commit]))?;
        let listed: Option<Vec<_>> = records(&listing.stdout).map(parse_listed).collect();
        let listed = listed.ok_or_else(unexpected)?;
        if let Some(bad) = listed.iter().find(|entry| entry.path.iter().any(|name| name == ".git"))
        {
            let cause =
                format!("the commit holds {}, which git itself refuses", bad.path.display());
            return Err(Error::new(cause, "use another commit"));
        }
        let (links, files): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|entry| entry.mode == SUBMODULE);
        links.iter().try_for_each(|link| import.folder(&folder.join(&link.path)).map(drop))?;

        let wanted: String = files.iter().map(|file| format!("{}\n", file.object)).collect();
        let mut git = self.git();
        git.args(["cat-file", "--batch", "--buffer"]).stdin(tool::input(wanted.as_bytes())?);
        let span = tool::span(&git, "cat-file");
        let mut reader = git.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        // If the import fails, the pipe closes, and that ends git.
        let pointers =
            reader.stdout.take().map(|objects| import_blobs(&files, objects, folder, import));
        reader.wait()?;
        drop(span);
        // `git status` rereads every file that is not older than the index. LFS files are large, so they
        // are dated just before it.
        let time = if source.keep_git { EPOCH - 2 } else { EPOCH };
        let mut has_lfs = false;
        for (file, pointer) in pointers.ok_or_else(unexpected)??.into_iter().filter(|_| source.lfs)
        {
            let path = folder.join(&file.path);
            if let Some(blob) = self.lfs_content(commit, file, &pointer, &path, import)? {
                import.put(&path, Node::File(File::plain(blob, file.mode, time)))?;
                has_lfs = true;
            }
        }
        Ok(Files { listed: files.into_iter().chain(links).collect(), has_lfs })
    }

    /// Downloads the file that an LFS `pointer` stands for. Gives `None` if `.gitattributes` does not put
    /// it in LFS.
    fn lfs_content(
        &self,
        commit: &str,
        file: &Listed,
        pointer: &[u8],
        in_tree: &Path,
        import: &mut Import,
    ) -> Result<Option<Blob>> {
        let scratch = self.fetcher.store.scratch()?;
        let index = scratch.path().join("index");
        self.ask(self.git().env("GIT_INDEX_FILE", &index).args(["read-tree", commit]))?;
        let mut git = self.git();
        git.env("GIT_INDEX_FILE", &index).args(["check-attr", "--cached", "filter", "--"]);
        if !self.ask(git.arg(&file.path))?.text().ends_with(": lfs") {
            return Ok(None);
        }
        self.fetcher.go_online("Git LFS")?;
        let path = scratch.path().join("content");
        let mut git = self.git();
        git.env_remove("GIT_LFS_SKIP_SMUDGE").stdin(tool::input(pointer)?);
        git.args(["-c", "remote.lfsdefault=mlb", "lfs", "smudge", "--"]).arg(&file.path);
        let answer =
            self.fetcher.run_into("lfs", &mut git, fs::File::create(&path)?.into_file())?;
        // The logs of git-lfs quote the origin's URL, with any password.
        let _ = fs::remove_dir_all(self.folder.join("lfs/logs"));
        let expected = String::from_utf8_lossy(pointer)
            .lines()
            .find_map(|line| Sha256::parse(line.strip_prefix("oid ")?));
        if !answer.succeeded || expected != Some(Sha256::of_file(&path)?) {
            let (file, said) = (file.path.display(), tool::quoted(&answer.stderr));
            return Err(Error::new(
                format!("{file} is stored in Git LFS, and git-lfs did not give its bytes: {said}"),
                "install git-lfs and check that it can reach the server, or set `lfs = false` to keep the pointer files",
            ));
        }
        let size = fs::metadata(&path)?.len();
        Ok(Some(import.content(in_tree, size, &mut fs::File::open(path)?)?))
    }

    pub(super) fn submodules(
        &self,
        commit: &str,
        folder: &Path,
        listed: Vec<Listed>,
    ) -> Result<Vec<Submodule>> {
        let blob = format!("{commit}:.gitmodules");
        let config =
            run(self.fetcher, self.git().args(["config", "--list", "-z", "--blob", &blob]))?;
        let settings: HashMap<_, _> = records(&config.stdout)
            .filter_map(|record| str::from_utf8(record).ok()?.split_once('\n'))
            .collect();
        let submodule = |link: Listed| {
            let is_its_path = |value: &str| Path::new(value) == link.path;
            let section = settings.iter().find_map(|(key, value)| {
                key.strip_suffix(".path").filter(|_| is_its_path(value))
            })?;
            let setting = |key| settings.get(format!("{section}.{key}").as_str());
            // Like git, leave out what is not listed or asks not to be updated.
            let url = setting("url").filter(|_| setting("update") != Some(&"none"))?;
            let origin = self.origin.of_submodule(url);
            Some(Submodule { origin, commit: link.object, path: folder.join(link.path) })
        };
        let links = listed.into_iter().filter(|entry| entry.mode == SUBMODULE);
        Ok(links.filter_map(submodule).collect())
    }
}

/// Imports `files` from the output of `git cat-file --batch`, and gives those that look like LFS pointers.
fn import_blobs<'a>(
    files: &'a [Listed],
    objects: impl Read,
    folder: &Path,
    import: &mut Import,
) -> Result<Vec<(&'a Listed, Vec<u8>)>> {
    let mut objects = BufReader::with_capacity(256 << 10, objects);
    let mut pointers = Vec::new();
    for file in files {
        let mut header = String::new();
        objects.read_line(&mut header)?;
        let size = header.trim_end().rsplit(' ').next().and_then(|size| size.parse().ok());
        let size: u64 = size.ok_or_else(unexpected)?;
        let mut start = vec![0; size.min(SMALL) as usize];
        objects.read_exact(&mut start)?;
        let path = folder.join(&file.path);
        if file.mode == SYMLINK {
            import.symlink(&path, Path::new(OsStr::from_bytes(&start)))?;
        } else {
            import.file(&path, file.mode, size, &mut start.as_slice().chain(&mut objects))?;
            if size < SMALL && start.starts_with(LFS_POINTER) {
                pointers.push((file, start));
            }
        }
        objects.read_exact(&mut [0])?;
    }
    Ok(pointers)
}
