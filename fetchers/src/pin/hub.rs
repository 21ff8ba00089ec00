//! The pin of one file in a Hugging Face repository.

use std::fmt;
use std::io;
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use serde::Deserialize;

use crate::Sha256;
use crate::sha256::{each_block, hex};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HubFile {
    pub(crate) path: String,
    pub(crate) size: u64,
    pub(crate) digest: HubDigest,
}

/// What the hub calls a file's content, which is also its name in the user's hub cache.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum HubDigest {
    /// For a file in Git LFS or Xet.
    Sha256(Sha256),
    /// The id of a small file's blob in git.
    Blob(String),
}

impl TryFrom<String> for HubDigest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            true => Ok(Self::Blob(text.to_ascii_lowercase())),
            false => {
                Sha256::parse(&text).map(Self::Sha256).ok_or("a digest has 40 or 64 hex digits")
            }
        }
    }
}

impl fmt::Display for HubDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sha256(sha256) => sha256.fmt(f),
            Self::Blob(id) => id.fmt(f),
        }
    }
}

impl HubFile {
    /// Its path ends up in a URL and a tree, and anyone may have written it.
    pub(crate) fn is_valid(&self) -> bool {
        self.path.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains('\0'))
    }

    pub(crate) fn sha256(&self) -> Option<&Sha256> {
        if let HubDigest::Sha256(sha256) = &self.digest { Some(sha256) } else { None }
    }

    /// Whether a local file has this one's content.
    pub(crate) fn is_at(&self, path: &Path) -> io::Result<bool> {
        if !path.metadata().is_ok_and(|found| found.is_file() && found.len() == self.size) {
            return Ok(false);
        }
        Ok(match &self.digest {
            HubDigest::Sha256(expected) => Sha256::of_file(path)? == *expected,
            HubDigest::Blob(expected) => {
                let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hasher.update(format!("blob {}\0", self.size).as_bytes());
                each_block(path, |block| hasher.update(block))?;
                hex(hasher.finish().as_ref()) == *expected
            }
        })
    }
}
