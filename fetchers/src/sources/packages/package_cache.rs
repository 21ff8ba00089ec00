//! Gathering package files. The store remembers where it has each sha256, so none is downloaded twice.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fs_err as fs;
use md5::{Digest, Md5};
use mlb_store::{Checkout, Import, Scratch, Store, TreeId, redact};

use super::choice::Located;
use crate::error::Result;
use crate::http::Access;
use crate::http::download::{Download, DownloadRequest};
use crate::pin::Package;
use crate::sources::pointers::{recall, remember_tree};
use crate::{Error, Fetcher, Sha256, sha256};

pub(super) const DOWNLOADS: usize = 6;

fn name_of_file(sha256: &Sha256) -> String {
    format!("sha256-{sha256}")
}

fn name_of_tree(sha256: &Sha256) -> String {
    format!("unpacked-{sha256}")
}

/// Notes that `checkout` has the files of these packages.
pub(crate) fn remember<'p>(
    store: &Store,
    packages: impl IntoIterator<Item = &'p Package>,
    checkout: &Checkout,
) -> Result<()> {
    let mut held =
        packages.into_iter().filter(|it| checkout.tree.child(it.file.as_ref()).is_some());
    held.try_for_each(|it| {
        remember_tree(store, &name_of_file(&it.sha256), checkout, it.file.as_ref())
    })
}

/// A file that this run has downloaded, or that the store has.
fn file_at_hand(fetcher: &Fetcher, sha256: &Sha256) -> Result<Option<PathBuf>> {
    let kept = fetcher.run_folder()?.join(name_of_file(sha256));
    if kept.exists() {
        return Ok(Some(kept));
    }
    let stored = fetcher.store.upstream_path(&name_of_file(sha256))?.canonicalize().ok();
    Ok(stored.filter(|path| {
        let tree = path.parent().and_then(|it| it.file_name()?.to_str()?.parse().ok());
        tree.is_some_and(|tree| fetcher.store.lease(tree).is_ok())
            && Sha256::of_file(path).is_ok_and(|found| found == *sha256)
    }))
}

/// Whether a package can be unpacked without a download.
pub(super) fn is_at_hand(fetcher: &Fetcher, sha256: &Sha256) -> Result<bool> {
    Ok(recall(fetcher.store, &name_of_tree(sha256))?.is_some()
        || file_at_hand(fetcher, sha256)?.is_some())
}

fn download(fetcher: &Fetcher, located: &Located, access: &Access) -> Result<Download> {
    let (mirrors, sha256) = (std::slice::from_ref(&located.url), located.sha256.as_ref());
    let download = fetcher.download(&DownloadRequest {
        mirrors,
        sha256,
        access: Some(access),
        ..Default::default()
    })?;
    check_md5(located, &download.path).map(|()| download)
}

/// A package's files. Its archive is downloaded only if the store has neither that nor them.
pub(super) fn unpacked(fetcher: &Fetcher, located: &Located, access: &Access) -> Result<Checkout> {
    if let Some(sha256) = &located.sha256 {
        if let Some(checkout) = recall(fetcher.store, &name_of_tree(sha256))? {
            return Ok(checkout);
        }
        if let Some(path) = file_at_hand(fetcher, sha256)? {
            return unpack(fetcher, &located.file, &path, sha256);
        }
    }
    let download = download(fetcher, located, access)?;
    unpack(fetcher, &located.file, &download.path, &download.sha256)
}

fn unpack(fetcher: &Fetcher, name: &str, path: &Path, sha256: &Sha256) -> Result<Checkout> {
    let checkout = fetcher.unpack_package(name, path)?;
    remember_tree(fetcher.store, &name_of_tree(sha256), &checkout, Path::new("")).map(|()| checkout)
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
        if !self.files.contains_key(sha256) {
            self.files
                .extend(file_at_hand(self.fetcher, sha256)?.map(|path| (sha256.clone(), path)));
        }
        Ok(self.files.get(sha256).map(PathBuf::as_path))
    }

    pub(super) fn missing<'p>(&mut self, packages: &[&'p Package]) -> Result<Vec<&'p Package>> {
        let mut missing = Vec::new();
        for package in packages {
            if self.find(&package.sha256)?.is_none() {
                missing.push(*package);
            }
        }
        Ok(missing)
    }

    /// Lets the rest of this run use what has been downloaded here.
    pub(super) fn keep_for_run(&self) -> Result<()> {
        for (sha256, path) in
            self.files.iter().filter(|(_, path)| path.starts_with(self.scratch.path()))
        {
            // Another thread may have kept the same file.
            let _ = fs::hard_link(path, self.fetcher.run_folder()?.join(name_of_file(sha256)));
        }
        Ok(())
    }

    /// Downloads those of `files` that are not here yet, and gives the name and digest of all.
    pub(super) fn download(&mut self, files: &[Located], access: &Access) -> Result<Vec<Package>> {
        let mut lacking = Vec::new();
        for located in files {
            if located.sha256.as_ref().map(|it| self.find(it)).transpose()?.flatten().is_none() {
                lacking.push(located);
            }
        }
        let fetcher = self.fetcher;
        let downloads = mlb_store::in_parallel(DOWNLOADS, &lacking, |(): &mut (), it| {
            download(fetcher, it, access)
        })?;
        let mut digests = BTreeMap::new();
        for (located, Download { path, sha256, .. }) in lacking.into_iter().zip(&downloads) {
            let kept = self.scratch.path().join(sha256.to_string());
            fs::rename(path, &kept)?;
            self.files.insert(sha256.clone(), kept);
            digests.insert(&located.url, sha256);
        }
        let pin = |located: &Located| {
            let sha256 = located.sha256.as_ref().or(digests.get(&located.url).copied())?.clone();
            Some(Package { file: located.file.clone(), sha256, url: None, build: None })
        };
        Ok(files.iter().filter_map(pin).collect())
    }

    /// The name and digest of each file. It is downloaded only if its sha256 is not known otherwise,
    /// as from the `earlier` pin's file with the same md5.
    pub(super) fn digests(
        &mut self,
        files: &[Located],
        earlier: &[Package],
        access: &Access,
    ) -> Result<Vec<Package>> {
        let mut files = files.to_vec();
        for located in &mut files {
            if let Some(expected) = &located.sha256 {
                self.fetcher.check_local_file(&located.url, expected)?;
            } else if let Some(package) =
                earlier.iter().find(|package| package.file == located.file)
                && located.md5.is_some()
                && self.find(&package.sha256)?.is_some_and(|path| check_md5(located, path).is_ok())
            {
                located.sha256 = Some(package.sha256.clone());
            }
        }
        let unknown = Vec::from_iter(files.iter().filter(|it| it.sha256.is_none()).cloned());
        let mut downloaded = self.download(&unknown, access)?.into_iter();
        self.keep_for_run()?;
        let pin = |Located { file, url, sha256, .. }| {
            let sha256 = sha256.or_else(|| Some(downloaded.next()?.sha256))?;
            self.fetcher.addresses.lock().insert(sha256.clone(), url);
            Some(Package { file, sha256, url: None, build: None })
        };
        Ok(files.into_iter().filter_map(pin).collect())
    }

    pub(super) fn into_tree(
        self,
        explicit: Option<String>,
        packages: &[&Package],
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
        remember(self.fetcher.store, packages.iter().copied(), &checkout)?;
        Ok(checkout)
    }
}

pub(super) fn gone(package: &Package) -> Error {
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
