//! Reading the text files that a list of packages consists of.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::error::Result;

const MAX_FILE: u64 = 64 << 20;

#[derive(Debug)]
pub(super) struct Files {
    /// If this is set, a file outside this folder is refused.
    pub(super) root: Option<PathBuf>,
}

impl Files {
    /// Gives the real path of a file or folder that may be read.
    pub(super) fn check(&self, path: &Path) -> Result<PathBuf> {
        let context = format!("cannot read {}", path.display());
        let real =
            path.canonicalize().map_err(|why| Error::wrap(&context, why, "correct its path"))?;
        match self.root.as_ref().is_some_and(|root| !real.starts_with(root)) {
            true => Err(Error::new(
                format!("{context}: it lies outside its source"),
                "name a file inside it",
            )),
            false => Ok(real),
        }
    }

    /// As with pip, a comment may be in any encoding.
    pub(super) fn read(&self, path: &Path) -> Result<String> {
        let context = format!("cannot read {}", path.display());
        match mlb_store::read_text_lossily(&self.check(path)?, MAX_FILE) {
            Ok(text) => Ok(text.replace('\r', "\n")),
            Err(why) if why.kind() == ErrorKind::FileTooLarge => Err(Error::new(
                format!("{context}: it is larger than 64 MiB"),
                "name a list of packages",
            )),
            Err(why) => Err(Error::wrap(&context, why, "name a text file")),
        }
    }
}
