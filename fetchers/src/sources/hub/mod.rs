//! `huggingface` sources: the files of a model or data set, at one commit.

mod api;
mod files;

use std::path::Path;
use std::sync::OnceLock;

use mlb_store::{Checkout, TreeId};

use self::api::Hub;
pub(super) use self::files::remember;
use super::interface::{Fetched, Source, wrong_kind};
use crate::error::Result;
use crate::{Error, Fetcher, Globs, Identity, Pin, Spec};

/// Each file has a line in the lock.
const MAX_FILES: usize = 100_000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum HubKind {
    #[default]
    Model,
    Dataset,
}

impl HubKind {
    pub fn parse(text: &str) -> Option<Self> {
        [Self::Model, Self::Dataset].into_iter().find(|kind| kind.name() == text)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Dataset => "dataset",
        }
    }
}

#[derive(Clone, Debug)]
pub struct HubSource {
    pub repository: String,
    pub kind: HubKind,
    /// Without one, the branch `main` is taken.
    pub reference: Option<String>,
    pub include: Globs,
    pub exclude: Globs,
    /// What the hub has said, so that one run asks it once.
    pub answer: OnceLock<Identity>,
}

impl HubSource {
    /// Whether a text is `OWNER/NAME` or `NAME`, by the hub's own rules.
    pub fn is_repository(text: &str) -> bool {
        let is_name = |name: &str| {
            (1..=96).contains(&name.len())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
                && name.trim_matches(['-', '.']) == name
        };
        text.splitn(2, '/').all(is_name) && !text.contains("--") && !text.contains("..")
    }

    /// As in a `path` source, a pattern that matches a folder stands for all that is in it.
    fn takes(&self, path: &str) -> bool {
        let verdicts = |globs: &Globs| {
            let around = Path::new(path).ancestors().filter(|it| !it.as_os_str().is_empty());
            Vec::from_iter(around.enumerate().filter_map(|(up, it)| globs.verdict(it, up > 0)))
        };
        verdicts(&self.include).first().copied().unwrap_or(self.include.is_empty())
            && !verdicts(&self.exclude).contains(&true)
    }

    fn look_up(&self, fetcher: &Fetcher) -> Result<Identity> {
        if let Some(known) = self.answer.get() {
            return Ok(known.clone());
        }
        let hub = Hub::new(self, fetcher)?;
        let commit = hub.commit_of(self.reference.as_deref().unwrap_or("main"))?;
        let mut files = hub.files(&commit, &|path| self.takes(path), MAX_FILES)?;
        if files.is_empty() {
            let cause = format!("no file of {} is left to take", self.repository);
            return Err(Error::new(cause, "correct `include`, `exclude` or `ref`"));
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(self.answer.get_or_init(|| Identity::Hub { commit, files }).clone())
    }
}

impl Source for HubSource {
    /// The hub's address is left out, so that each machine may use its own mirror.
    fn spec(&self) -> Spec {
        let lines = |globs: &Globs| (!globs.is_empty()).then(|| globs.patterns().join("\n"));
        Spec::default()
            .with("huggingface", &self.repository)
            .with_some("kind", (self.kind != HubKind::Model).then(|| self.kind.name()))
            .with_some("ref", self.reference.as_ref())
            .with_some("include", lines(&self.include))
            .with_some("exclude", lines(&self.exclude))
    }

    fn resolve(&self, fetcher: &Fetcher, _: Option<&Pin>, similar: &[TreeId]) -> Result<Fetched> {
        let identity = self.look_up(fetcher)?;
        let checkout = self.fetch(fetcher, &identity, similar)?;
        Ok((identity, checkout))
    }

    fn fetch(&self, fetcher: &Fetcher, pinned: &Identity, similar: &[TreeId]) -> Result<Checkout> {
        let Identity::Hub { commit, files } = pinned else { return Err(wrong_kind()) };
        files::gather(&Hub::new(self, fetcher)?, commit, files, similar)
    }

    fn identify(&self, fetcher: &Fetcher) -> Result<Option<Identity>> {
        self.look_up(fetcher).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_choose_files_and_whole_folders() {
        let globs =
            |all: &[&str]| Globs::new(all.iter().map(|it| it.to_string()).collect()).unwrap();
        let source = HubSource {
            repository: "a/b".into(),
            kind: HubKind::Model,
            reference: None,
            include: globs(&["*.json", "onnx/*", "!onnx/big.onnx"]),
            exclude: globs(&["logs/"]),
            answer: OnceLock::new(),
        };
        for path in ["config.json", "pooling/config.json", "onnx/a.onnx", "onnx/more/a.onnx"] {
            assert!(source.takes(path), "{path}");
        }
        for path in ["model.bin", "onnx/big.onnx", "logs/run/a.json"] {
            assert!(!source.takes(path), "{path}");
        }
    }

    #[test]
    fn a_repositorys_name_cannot_change_a_url() {
        assert!(["gpt2", "org/name-1.5_B"].into_iter().all(HubSource::is_repository));
        for text in ["", "a/", "a/b/c", "../a", "a/b?c", "a b", "a--b", "https://x/a"] {
            assert!(!HubSource::is_repository(text), "{text}");
        }
    }
}
