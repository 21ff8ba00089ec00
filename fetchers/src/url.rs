//! `url` sources.

use std::path::{Path, PathBuf};

use mlb_store::{Checkout, Import, TreeId, redact};

use crate::download::{self, DownloadRequest};
use crate::error::Result;
use crate::freshness::Observation;
use crate::{Error, Fetcher, Freshness, Identity, Sha256, Spec, archive};

#[derive(Clone, Debug)]
pub enum Shape {
    File {
        name: String,
        executable: bool,
    },
    /// Without this many leading folders.
    Unpacked {
        strip: usize,
    },
}

#[derive(Clone, Debug)]
pub struct UrlSource {
    /// At least one.
    pub mirrors: Vec<String>,
    pub sha256: Option<Sha256>,
    pub shape: Shape,
}

impl UrlSource {
    /// Says what is wrong with an address, or else gives the name of its file, if it has one.
    pub fn check_address(address: &str) -> Result<Option<String>, String> {
        download::file_name(address)
    }

    pub(crate) fn spec(&self) -> Spec {
        let spec = Spec::default()
            .with("url", self.mirrors.join("\n"))
            .with_some("sha256", self.sha256.as_ref());
        match &self.shape {
            Shape::File { name, executable } => {
                spec.with("filename", name).with_flag("executable", *executable)
            }
            Shape::Unpacked { strip } => spec
                .with("unpack", true)
                .with_some("strip", Some(strip).filter(|strip| **strip > 0)),
        }
    }

    pub(crate) fn local_paths(&self) -> Vec<PathBuf> {
        self.mirrors.iter().filter_map(|mirror| download::local_path(mirror)).collect()
    }

    /// The recipe's digest, unless only local files could have it and those that are here do not.
    pub(crate) fn identify(&self, fetcher: &Fetcher) -> Result<Option<Identity>> {
        let Some(expected) = &self.sha256 else { return Ok(None) };
        let mut verdict = Ok(());
        for mirror in &self.mirrors {
            if download::local_path(mirror).is_some_and(|path| !path.is_file()) {
                continue;
            }
            verdict = fetcher.check_local_file(mirror, expected);
            if !matches!(verdict, Err(Error::WrongDigest { .. })) {
                break;
            }
        }
        verdict.map(|()| Some(Identity::File(expected.clone())))
    }

    /// Looks at the first mirror that is a file on this machine.
    pub(crate) fn observe(
        &self,
        fetcher: &Fetcher,
        pinned: &Sha256,
    ) -> Result<Option<Observation>> {
        if self.sha256.is_some() {
            return self.identify(fetcher).map(|_| None);
        }
        let mut if_other = Freshness::Changed;
        for (mirror, position) in self.mirrors.iter().zip(1..) {
            let Some(path) = download::local_path(mirror) else {
                // A server comes first, and may still have the pinned bytes.
                if_other = Freshness::Unverified;
                continue;
            };
            if let Some(found) = fetcher.local_sha256(&path)? {
                let key = format!("mirror-{position}");
                return Ok(Some(Observation::of_file(
                    key,
                    "file",
                    fetcher.change_time(&path),
                    [&found, pinned],
                    if_other,
                )));
            }
        }
        Ok(None)
    }

    pub(crate) fn fetch(
        &self,
        fetcher: &Fetcher,
        sha256: Option<&Sha256>,
        similar: &[TreeId],
    ) -> Result<(Identity, Checkout)> {
        let file = fetcher.download(&DownloadRequest {
            mirrors: &self.mirrors,
            sha256,
            logins: &[],
            authorization: None,
        })?;
        let mut import = Import::new(fetcher.store, fetcher.cancel)?;
        match &self.shape {
            Shape::File { name, executable } => import.take_file(
                Path::new(name),
                if *executable { 0o755 } else { 0o644 },
                &file.path,
            )?,
            Shape::Unpacked { strip } => {
                let address = redact(&self.mirrors[0]);
                archive::unpack(&file.path, *strip, &mut import).map_err(|error| match error {
                    mlb_store::Error::Cancelled => error.into(),
                    error => Error::new(
                        format!("cannot unpack {address}: {error}"),
                        "check that it is a whole tar (plain, gz, zst, xz or bz2) or zip archive, or drop `unpack`",
                    ),
                })?;
                if import.is_empty() && *strip > 0 {
                    return Err(Error::new(
                        format!("nothing is left of {address} with `strip = {strip}`"),
                        "lower `strip`",
                    ));
                }
            }
        }
        Ok((Identity::File(file.sha256.clone()), import.finish(similar)?))
    }
}
