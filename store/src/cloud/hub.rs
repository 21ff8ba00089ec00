//! Where the client of the Hugging Face Hub keeps the user's token and downloads.

use std::path::PathBuf;

use super::variables::Variables;

impl Variables {
    fn hub_home(&self) -> Option<PathBuf> {
        let usual = || Some(self.file("XDG_CACHE_HOME", ".cache")?.join("huggingface"));
        self.get("HF_HOME").map(|folder| self.path(folder)).or_else(usual)
    }

    pub fn hub_token_file(&self) -> Option<PathBuf> {
        let usual = || Some(self.hub_home()?.join("token"));
        self.get("HF_TOKEN_PATH").map(|file| self.path(file)).or_else(usual)
    }

    pub fn hub_cache(&self) -> Option<PathBuf> {
        let named = self.first(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]);
        named.map(|folder| self.path(folder)).or_else(|| Some(self.hub_home()?.join("hub")))
    }
}

pub(super) fn login_files(variables: &Variables) -> Vec<PathBuf> {
    let token = variables.hub_token_file().into_iter();
    token.flat_map(|file| [file.with_file_name("stored_tokens"), file]).collect()
}
