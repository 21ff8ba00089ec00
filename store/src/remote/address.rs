//! Parsing the address of a remote.

use std::path::{Component, Path, PathBuf};

use crate::cloud::Bucket;
use crate::{Error, Result, redact};

#[derive(Clone, Debug)]
pub(super) enum Address {
    Folder(PathBuf),
    Bucket(String),
    /// A web server, which is read-only.
    Web(url::Url),
}

impl Address {
    /// Parses a folder or a URL. A relative folder is taken from `base`.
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
            // Only the scheme is quoted, since the rest of the address may hold a password.
            (Some(scheme), _) => refuse(&format!(
                "this {scheme}:// address cannot be a remote; name a folder, or an s3://, gs:// or https:// URL"
            )),
        }
    }

    /// Normalises a folder's path. An absolute one without `..` is not accessed: a dead mount would
    /// hang.
    fn folder(path: PathBuf) -> Result<Self> {
        let is_plain =
            path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        let path = if is_plain { path.components().collect() } else { crate::resolve(&path)? };
        Ok(Self::Folder(path))
    }

    pub(super) fn whole(&self) -> String {
        match self {
            Self::Web(url) => url.to_string(),
            other => other.name(),
        }
    }

    /// The address for messages, without credentials.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Bucket(address) => address.clone(),
            Self::Web(url) => redact(url.as_str().trim_end_matches('/')),
        }
    }
}
