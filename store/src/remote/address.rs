//! Where a remote is.

use std::path::{Component, Path, PathBuf};

use crate::cloud::Bucket;
use crate::{Error, Result, redact};

#[derive(Clone, Debug)]
pub(super) enum Address {
    Folder(PathBuf),
    Bucket(String),
    /// Read-only.
    Web(url::Url),
}

impl Address {
    /// A relative folder is taken from `base`.
    pub(super) fn parse(address: &str, base: &Path) -> Result<Self> {
        let refuse = |why: &str| Err(Error::BadRemote(why.into()));
        match (address.split_once("://").map(|(scheme, _)| scheme), url::Url::parse(address)) {
            (None, _) if address.is_empty() => {
                refuse("a remote's address is empty; name a folder or a URL")
            }
            (None, _) => Self::folder(base.join(address)),
            (Some("s3" | "gs"), _) => {
                Bucket::parse(address).map(|_| Self::Bucket(address.trim_end_matches('/').into()))
            }
            (Some("http" | "https"), Ok(url)) => Ok(Self::Web(url)),
            (Some("file"), Ok(url)) if let Ok(path) = url.to_file_path() => Self::folder(path),
            (Some("file"), _) => {
                refuse("a file:// remote needs an absolute path, as in file:///mnt/cache")
            }
            // The rest of the address may hold a password.
            (Some(scheme), _) => refuse(&format!(
                "this {scheme}:// address cannot be a remote; name a folder, or an s3://, gs:// or https:// URL"
            )),
        }
    }

    /// A plain absolute path is not looked at, since a dead mount would hang the look.
    fn folder(path: PathBuf) -> Result<Self> {
        let is_plain =
            path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        Ok(Self::Folder(if is_plain {
            path.components().collect()
        } else {
            crate::resolve(&path)?
        }))
    }

    pub(super) fn whole(&self) -> String {
        match self {
            Self::Web(url) => url.to_string(),
            other => other.name(),
        }
    }

    /// Without credentials.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Bucket(address) => address.clone(),
            Self::Web(url) => redact(url.as_str().trim_end_matches('/')),
        }
    }
}
