//! `git` sources, through the user's git.

mod checkout;
mod history;
mod index;
mod mirror;
mod refs;

use std::num::NonZeroU32;
use std::path::Path;

use mlb_store::{Checkout, Import, TreeId};

use self::mirror::{Mirror, Origin};
pub(crate) use self::refs::{Ref, Refs};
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

/// The refs that stand for a pin of release 1, which has only the nearest tag.
pub(crate) fn refs_of_tag(tag: Option<&Tag>) -> Refs {
    let annotated = |Tag { name, commit }: &Tag| Ref {
        tagged: Some(0),
        ..Ref::plain(format!("{}{name}", refs::TAGS), commit)
    };
    Refs { refs: tag.into_iter().map(annotated).collect(), ..Refs::default() }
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

    /// With `keep_git` the pin also names refs, which only the history can tell.
    pub(crate) fn identify(&self, fetcher: &Fetcher) -> Result<Option<Identity>> {
        if self.keep_git {
            return Ok(None);
        }
        let commit = Origin::of_source(&self.url, fetcher.project, fetcher.variables.get("HOME"))
            .look_up(fetcher, self.reference())?;
        Ok(commit.map(|commit| Identity::Commit { commit, tag: None, refs: Vec::new() }))
    }

    /// Upstream is asked for the `commit` and the `refs` where they are not pinned.
    pub(crate) fn fetch(
        &self,
        fetcher: &Fetcher,
        commit: Option<&str>,
        refs: Option<&[Refs]>,
        similar: &[TreeId],
    ) -> Result<(Identity, Checkout)> {
        let origin = Origin::of_source(&self.url, fetcher.project, fetcher.variables.get("HOME"));
        let mut import = Import::new(fetcher.store, fetcher.cancel)?;
        let mut kept_refs = Vec::new();
        // Adds one repository's files at `folder`, and gives the submodules that are still to come.
        let mut add = |mirror: Mirror, commit: &str, reference: &str, folder: &Path| {
            let files = mirror.import_files(commit, folder, self, &mut import)?;
            if self.keep_git {
                let submodule =
                    Some(folder.to_string_lossy().into_owned()).filter(|it| !it.is_empty());
                let refs = match refs.map(|all| all.iter().find(|it| it.submodule == submodule)) {
                    None => Refs { submodule, ..mirror.resolve_refs(commit, reference)? },
                    Some(pinned) => mirror.fetch_pinned_refs(pinned.unwrap_or(&Refs::default()))?,
                };
                mirror.import_history(commit, &refs, &files, folder, &mut import)?;
                kept_refs.push(refs);
            }
            if self.submodules {
                mirror.submodules(commit, folder, files.listed)
            } else {
                Ok(Vec::new())
            }
        };
        let mirror = Mirror::open(fetcher, &origin, self.depth())?;
        let commit = mirror.fetch(commit.unwrap_or(self.reference()))?;
        let mut pending = add(mirror, &commit, self.reference(), Path::new(""))?;
        // One mirror is locked at a time, so repositories that share submodules cannot deadlock.
        for _ in 0..MAX_NESTING {
            for submodule in std::mem::take(&mut pending) {
                let mirror = Mirror::open(fetcher, &submodule.origin, self.depth())?;
                let commit = mirror.fetch(&submodule.commit)?;
                pending.extend(add(mirror, &commit, &commit, &submodule.path)?);
            }
        }
        if !pending.is_empty() {
            return Err(Error::new(
                format!("its submodules nest over {MAX_NESTING} deep"),
                "drop `submodules`",
            ));
        }
        Ok((Identity::Commit { commit, tag: None, refs: kept_refs }, import.finish(similar)?))
    }
}
