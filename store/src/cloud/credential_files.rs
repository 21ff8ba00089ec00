//! The files that hold logins for buckets and the Hugging Face Hub, which no source may take.

use std::path::PathBuf;

use super::variables::Variables;
use super::{aws, google, hub};

impl Variables {
    /// The canonical paths of the files and folders that hold these logins.
    pub fn credential_files(&self) -> Vec<PathBuf> {
        // These folders also hold cached tokens, and files that are replaced while a step runs.
        let folders = [
            self.in_home(".aws"),
            self.in_home(".config/gcloud"),
            self.get("CLOUDSDK_CONFIG").map(|folder| self.path(folder)),
        ];
        let files = [aws::login_files, google::login_files, hub::login_files].map(|of| of(self));
        (files.into_iter().flatten().chain(folders.into_iter().flatten()))
            .filter_map(|path| path.canonicalize().ok())
            .filter(|path| path.is_file() || path.is_dir())
            .collect()
    }
}
