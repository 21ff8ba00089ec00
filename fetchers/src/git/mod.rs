//! `git` sources, through the user's git.

mod checkout;
mod history;
mod mirror;

use std::num::NonZeroU32;
use std::path::Path;

use mlb_store::{Checkout, Import, TreeId};

use self::mirror::{Mirror, Origin};
use crate::error::Result;
use crate::pin::Tag;
use crate::{Error, Fetcher, Identity, Spec};

const MAX_NESTING: usize = 16;

#[derive(Clone, Debug)]
pub struct GitSource {
    /// Anything that git takes. A relative path starts at the project.
    pub url: String,
    /// Without one, the default branch.
    pub reference: Option<String>,
    pub submodules: bool,
    pub lfs: bool,
    pub keep_git: bool,
    /// How many commits a kept history has; without it, all.
    pub depth: Option<NonZeroU32>,
}

pub(crate) fn is_commit_id(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Stricter than git, so that a name can be neither an option nor a refspec.
pub fn is_ref_name(text: &str) -> bool {
    let is_special = |c: char| c.is_whitespace() || c.is_control() || "~^:?*[\\".contains(c);
    !(text.is_empty()
        || text.starts_with(['-', '+', '/'])
        || text.contains("..")
        || text.contains(is_special))
}

impl GitSource {
    pub(crate) fn spec(&self) -> Spec {
        (Spec::default().with("git", &self.url).with_some("ref", self.reference.as_ref()))
            .with_flag("submodules", self.submodules)
            .with_some("lfs", (!self.lfs).then_some(false))
            .with_flag("keep_git", self.keep_git)
            .with_some("depth", self.depth.filter(|_| self.keep_git))
    }

    fn reference(&self) -> &str {
        self.reference.as_deref().unwrap_or("HEAD")
    }

    /// A checkout alone needs one commit.
    fn depth(&self) -> Option<NonZeroU32> {
        if self.keep_git { self.depth } else { Some(NonZeroU32::MIN) }
    }

    /// With `keep_git` the pin also names a tag, which only the history can tell.
    pub(crate) fn identify(&self, fetcher: &Fetcher) -> Result<Option<Identity>> {
        if self.keep_git {
            return Ok(None);
        }
        let commit = Origin::of_source(&self.url, fetcher.project, fetcher.variables.get("HOME"))
            .look_up(fetcher, self.reference())?;
        Ok(commit.map(|commit| Identity::Commit { commit, tag: None }))
    }

    pub(crate) fn fetch(
        &self,
        fetcher: &Fetcher,
        pinned: Option<(&str, Option<&Tag>)>,
        similar: &[TreeId],
    ) -> Result<(Identity, Checkout)> {
        let origin = Origin::of_source(&self.url, fetcher.project, fetcher.variables.get("HOME"));
        let mut import = Import::new(fetcher.store, fetcher.cancel)?;
        let mirror = Mirror::open(fetcher, &origin, self.depth())?;
        let (commit, tag) = match pinned {
            Some((commit, tag)) => (mirror.fetch(commit)?, tag.cloned()),
            None => {
                // A commit that the mirror has is not fetched, and so would not get its tags back.
                if self.keep_git && !is_commit_id(self.reference()) {
                    mirror.forget_tags()?;
                }
                let commit = mirror.fetch(self.reference())?;
                let tag = if self.keep_git { mirror.nearest_tag(&commit)? } else { None };
                (commit, tag)
            }
        };
        let mut pending = self.import(mirror, &commit, tag.as_ref(), Path::new(""), &mut import)?;
        // One mirror is locked at a time, so repositories that share submodules cannot deadlock.
        for _ in 0..MAX_NESTING {
            for submodule in std::mem::take(&mut pending) {
                let mirror = Mirror::open(fetcher, &submodule.origin, self.depth())?;
                mirror.fetch(&submodule.commit)?;
                pending.extend(self.import(
                    mirror,
                    &submodule.commit,
                    None,
                    &submodule.path,
                    &mut import,
                )?);
            }
        }
        if !pending.is_empty() {
            return Err(Error::new(
                format!("its submodules nest over {MAX_NESTING} deep"),
                "drop `submodules`",
            ));
        }
        Ok((Identity::Commit { commit, tag }, import.finish(similar)?))
    }

    /// Adds one repository's files at `folder`, and gives the submodules that are still to come.
    fn import(
        &self,
        mirror: Mirror,
        commit: &str,
        tag: Option<&Tag>,
        folder: &Path,
        import: &mut Import,
    ) -> Result<Vec<checkout::Submodule>> {
        let links = mirror.import_files(commit, folder, self.lfs, import)?;
        if self.keep_git {
            mirror.import_history(commit, tag, &folder.join(".git"), import)?;
        }
        if self.submodules { mirror.submodules(commit, folder, links) } else { Ok(Vec::new()) }
    }
}
