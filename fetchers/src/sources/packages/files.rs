//! Reading the text files that a list of packages consists of.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::error::Result;

const MAX_FILE: u64 = 64 << 20;

pub(super) struct Files {
    /// If this is set, a file outside this folder is refused.
    pub(super) root: Option<PathBuf>,
}

impl Files {
    pub(super) fn read(&self, path: &Path) -> Result<String> {
        let context = format!("cannot read {}", path.display());
        let refuse = |why, remedy| Err(Error::new(format!("{context}: {why}"), remedy));
        let real =
            path.canonicalize().map_err(|why| Error::wrap(&context, why, "correct its path"))?;
        if self.root.as_ref().is_some_and(|root| !real.starts_with(root)) {
            return refuse("it lies outside its source", "name a file inside it");
        }
        match mlb_store::read_text(&real, MAX_FILE) {
            Ok(text) => Ok(text.replace('\r', "\n")),
            Err(why) if why.kind() == ErrorKind::FileTooLarge => {
                refuse("it is larger than 64 MiB", "name a list of packages")
            }
            Err(why) => Err(Error::wrap(&context, why, "name a text file that is saved as UTF-8")),
        }
    }
}
