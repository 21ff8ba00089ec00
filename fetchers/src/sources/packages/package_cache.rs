//! Gathering package files. The store remembers where it has each sha256, so none is downloaded twice.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fs_err as fs;
use md5::{Digest, Md5};
use mlb_store::{Checkout, Import, Scratch, Store, TreeId, redact};

use crate::error::Result;
use crate::http::download::DownloadRequest;
use crate::pin::{Package, is_file_name};
use crate::{Error, Fetcher, Sha256, sha256};

const DOWNLOADS: usize = 6;

/// A package file and where it can be had.
#[derive(Clone, Debug)]
pub(super) struct Located {
    pub(super) file: String,
    pub(super) url: String,
    pub(super) sha256: Option<Sha256>,
    pub(super) md5: Option<String>,
}

impl Located {
    pub(super) fn at(url: &str) -> Result<Self> {
        let file = crate::http::file_name(url).ok().flatten().filter(|name| is_file_name(name));
        let file = file.ok_or_else(|| {
            Error::new(format!("{url} is not the URL of a package file"), "correct it")
        })?;
        Ok(Self { file, url: url.into(), sha256: None, md5: None })
    }

    /// The file's line in the text that the spec has a digest of. Its URL counts only if it has no digest.
    pub(super) fn describe(&self) -> String {
        let digest = self.sha256.as_ref().map(Sha256::to_string).or(self.md5.clone());
        format!("{} {}\n", self.file, digest.as_ref().unwrap_or(&self.url))
    }
}

fn pointer(store: &Store, sha256: &Sha256) -> Result<PathBuf> {
    Ok(store.upstream_path(&format!("sha256-{sha256}"))?)
}

/// Leaves a symlink in the store for each package, named by its sha256, that leads to the file in
/// `checkout`.
pub(crate) fn remember(store: &Store, packages: &[Package], checkout: &Checkout) -> Result<()> {
    for package in packages {
        let pointer = pointer(store, &package.sha256)?;
        let inside_store = checkout.path.strip_prefix(store.root()).unwrap_or(&checkout.path);
        // A pointer is only a hint, and another process may be writing the same one.
        let _ = fs::remove_file(&pointer);
        let target = Path::new("..").join(inside_store).join(&package.file);
        let _ = fs::os::unix::fs::symlink(target, &pointer);
    }
    Ok(())
}

pub(super) struct PackageCache<'a> {
    pub(super) fetcher: &'a Fetcher<'a>,
    scratch: Scratch,
    /// Files whose digests have been checked.
    files: BTreeMap<Sha256, PathBuf>,
}

impl<'a> PackageCache<'a> {
    pub(super) fn new(fetcher: &'a Fetcher) -> Result<Self> {
        Ok(Self { fetcher, scratch: fetcher.store.scratch()?, files: BTreeMap::new() })
    }

    /// Where the file is, if it is here or in the store.
    pub(super) fn find(&mut self, sha256: &Sha256) -> Result<Option<&Path>> {
        if !self.files.contains_key(sha256)
            && let Ok(path) = pointer(self.fetcher.store, sha256)?.canonicalize()
            && let Some(tree) =
                path.parent().and_then(Path::file_name).and_then(|name| name.to_str()?.parse().ok())
            && self.fetcher.store.lease(tree).is_ok()
            && Sha256::of_file(&path).is_ok_and(|found| found == *sha256)
        {
            self.files.insert(sha256.clone(), path);
        }
        Ok(self.files.get(sha256).map(PathBuf::as_path))
    }

    pub(super) fn missing<'p>(&mut self, packages: &'p [Package]) -> Result<Vec<&'p Package>> {
        let mut missing = Vec::new();
        for package in packages {
            if self.find(&package.sha256)?.is_none() {
                missing.push(package);
            }
        }
        Ok(missing)
    }

    /// Moves a downloaded file into the cache.
    pub(super) fn add(&mut self, from: &Path, sha256: Sha256) -> Result<()> {
        let path = self.scratch.path().join(sha256.to_string());
        fs::rename(from, &path)?;
        self.files.insert(sha256, path);
        Ok(())
    }

    /// Downloads those of `files` that are not here yet, and gives the name and digest of all.
    pub(super) fn download(
        &mut self,
        files: &[Located],
        logins: &[String],
    ) -> Result<Vec<Package>> {
        let mut lacking = Vec::new();
        for located in files {
            if let Some(expected) = &located.sha256 {
                self.fetcher.check_local_file(&located.url, expected)?;
                if self.find(expected)?.is_some() {
                    continue;
                }
            }
            lacking.push(located);
        }
        let fetcher = self.fetcher;
        let downloads = mlb_store::in_parallel(DOWNLOADS, &lacking, |(): &mut (), located| {
            let download = fetcher.download(&DownloadRequest {
                authorization: None,
                mirrors: std::slice::from_ref(&located.url),
                sha256: located.sha256.as_ref(),
                logins,
            })?;
            check_md5(located, &download.path).map(|()| download)
        })?;
        let mut digests = BTreeMap::new();
        for (located, download) in lacking.into_iter().zip(downloads) {
            self.add(&download.path, download.sha256.clone())?;
            digests.insert(&located.url, download.sha256);
        }
        let pin = |located: &Located| {
            let sha256 = located.sha256.as_ref().or(digests.get(&located.url))?.clone();
            Some(Package { file: located.file.clone(), sha256 })
        };
        Ok(files.iter().filter_map(pin).collect())
    }

    /// Fills in the sha256 of files that are listed with only an md5, where the `earlier` pin's file has
    /// that md5.
    pub(super) fn with_known_digests(
        &mut self,
        files: &[Located],
        earlier: &[Package],
    ) -> Result<Vec<Located>> {
        let mut files = files.to_vec();
        for located in
            files.iter_mut().filter(|located| located.sha256.is_none() && located.md5.is_some())
        {
            if let Some(package) = earlier.iter().find(|package| package.file == located.file)
                && self.find(&package.sha256)?.is_some_and(|path| check_md5(located, path).is_ok())
            {
                located.sha256 = Some(package.sha256.clone());
            }
        }
        Ok(files)
    }

    /// Downloads `packages` from where `offered` says that files of those names are.
    pub(super) fn download_pinned(
        &mut self,
        packages: &[&Package],
        offered: &[Located],
        logins: &[String],
    ) -> Result<()> {
        let locate = |package: &&Package| {
            let located = offered.iter().find(|located| located.file == package.file);
            let located = located.ok_or_else(|| gone(package))?;
            Ok(Located { sha256: Some(package.sha256.clone()), ..located.clone() })
        };
        self.download(&packages.iter().map(locate).collect::<Result<Vec<_>>>()?, logins).map(drop)
    }

    pub(super) fn into_tree(
        self,
        explicit: Option<String>,
        packages: &[Package],
        similar: &[TreeId],
    ) -> Result<Checkout> {
        let mut import = Import::new(self.fetcher.store, self.fetcher.cancel)?;
        for package in packages {
            let name = Path::new(&package.file);
            let from = self.files.get(&package.sha256).ok_or_else(|| gone(package))?;
            if from.starts_with(self.scratch.path()) {
                import.take_file(name, 0o644, from)
            } else {
                import.copy_file(name, 0o644, from)
            }?;
        }
        if let Some(text) = explicit {
            let name = Path::new("explicit.txt");
            import.file(name, 0o644, text.len() as u64, &mut text.as_bytes())?;
        }
        let checkout = import.finish(similar)?;
        remember(self.fetcher.store, packages, &checkout)?;
        Ok(checkout)
    }
}

fn gone(package: &Package) -> Error {
    Error::new(
        format!("your index or channels no longer offer {}", package.file),
        "use a remote that has this source, or update its pin",
    )
}

fn check_md5(located: &Located, path: &Path) -> Result<()> {
    let Some(expected) = located.md5.as_ref().filter(|_| located.sha256.is_none()) else {
        return Ok(());
    };
    let mut hasher = Md5::new();
    sha256::each_block(path, |block| hasher.update(block))?;
    let found = sha256::hex(&hasher.finalize());
    if found.eq_ignore_ascii_case(expected) {
        return Ok(());
    }
    Err(Error::new(
        format!("{} has the md5 {found}, and not {expected}", redact(&located.url)),
        "correct the file that lists it",
    ))
}
