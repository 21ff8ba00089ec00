//! The URLs that mlb can download.

use std::path::{Path, PathBuf};

use mlb_store::cloud::Bucket;
use percent_encoding::percent_decode_str;
use url::Url;

/// No message quotes the address: what is not a URL cannot be redacted.
#[derive(Debug, thiserror::Error)]
pub enum BadUrl {
    #[error("this is not a URL: {0}")]
    Syntax(#[from] url::ParseError),
    #[error("a file:// URL needs an absolute path")]
    RelativePath,
    #[error("mlb cannot download {0}:// URLs")]
    Scheme(String),
    #[error(transparent)]
    Bucket(#[from] mlb_store::Error),
}

pub(super) fn is_bucket(address: &str) -> bool {
    address.starts_with("s3://") || address.starts_with("gs://")
}

pub(super) fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

pub(super) fn parse(address: &str) -> Result<Url, BadUrl> {
    let url = Url::parse(address)?;
    match url.scheme() {
        "file" if url.to_file_path().is_err() => Err(BadUrl::RelativePath),
        "http" | "https" | "file" => Ok(url),
        other => Err(BadUrl::Scheme(other.into())),
    }
}

/// Checks an address, and gives the name of its file if it ends in one.
pub(crate) fn file_name(address: &str) -> Result<Option<String>, BadUrl> {
    let name = if is_bucket(address) {
        Bucket::parse(address)?.2.filename().map(str::to_owned)
    } else {
        parse(address)?.path_segments().and_then(Iterator::last).map(decoded)
    };
    Ok(name.filter(|name| !name.is_empty() && !name.contains(['/', '\0'])))
}

/// The path in a `file:` URL.
pub(crate) fn local_path(address: &str) -> Option<PathBuf> {
    Url::parse(address).ok().filter(|url| url.scheme() == "file")?.to_file_path().ok()
}

pub(crate) fn file_url(path: &Path) -> String {
    Url::from_file_path(path).map(String::from).unwrap_or_default()
}
