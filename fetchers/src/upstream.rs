//! The one interface to every kind of pinned source.

use std::path::Path;

use mlb_store::{Checkout, TreeId};

use crate::error::Result;
use crate::packages::{self, Request};
use crate::{Fetcher, GitSource, Identity, ImageSource, PackageSource, Spec, UrlSource};

/// A source as the recipe has it.
#[derive(Clone, Debug)]
pub enum Declared {
    Url(UrlSource),
    Git(GitSource),
    Packages(PackageSource),
    Image(ImageSource),
}

impl Declared {
    /// It lacks the digest of a file that has not been read.
    pub fn spec(&self) -> Spec {
        match self {
            Self::Url(source) => source.spec(),
            Self::Git(source) => source.spec(),
            Self::Packages(source) => source.spec(),
            Self::Image(source) => source.spec(),
        }
    }

    /// Whether one pin always gives one tree. Two versions of git may pack a history differently.
    pub fn is_reproducible(&self) -> bool {
        !matches!(self, Self::Git(source) if source.keep_git)
    }

    pub fn has_sha256(&self) -> bool {
        matches!(self, Self::Url(source) if source.sha256.is_some())
    }

    /// Reads the file that it names, if any, from `folder`. A fetched tree is `untrusted`: no file
    /// outside it is read.
    pub fn load(&self, folder: &Path, untrusted: bool) -> Result<Upstream> {
        Ok(Upstream(match self {
            Self::Url(source) => Kind::Url(source.clone()),
            Self::Git(source) => Kind::Git(source.clone()),
            Self::Image(source) => Kind::Image(source.clone()),
            Self::Packages(source) => Kind::Packages(source.load(folder, untrusted)?),
        }))
    }
}

/// A source with all that is needed to resolve it.
#[derive(Debug)]
pub struct Upstream(Kind);

#[derive(Debug)]
enum Kind {
    Url(UrlSource),
    Git(GitSource),
    Packages(Request),
    Image(ImageSource),
}

impl Upstream {
    pub fn spec(&self) -> Spec {
        match &self.0 {
            Kind::Url(source) => source.spec(),
            Kind::Git(source) => source.spec(),
            Kind::Packages(request) => request.spec(),
            Kind::Image(source) => source.spec(),
        }
    }

    pub fn warning(&self) -> Option<&str> {
        match &self.0 {
            Kind::Packages(request) => request.warning(),
            _ => None,
        }
    }
}

impl Fetcher<'_> {
    /// What the source resolves to now, where that can be learnt without fetching it.
    pub fn identify(&self, upstream: &Upstream) -> Result<Option<Identity>> {
        match &upstream.0 {
            Kind::Url(source) => Ok(source.sha256.clone().map(Identity::File)),
            Kind::Git(source) => source.identify(self),
            Kind::Image(source) => source.identify(self).map(Some),
            Kind::Packages(_) => Ok(None),
        }
    }

    /// Fetches what the source is now. Packages keep the versions of `earlier` where they can.
    pub fn resolve(
        &self,
        upstream: &Upstream,
        earlier: Option<&Identity>,
        similar: &[TreeId],
    ) -> Result<(Identity, Checkout)> {
        match &upstream.0 {
            Kind::Url(source) => source.fetch(self, source.sha256.as_ref(), similar),
            Kind::Git(source) => source.fetch(self, None, similar),
            Kind::Image(source) => source.fetch(self, None, similar),
            Kind::Packages(request) => {
                request.resolve(self, earlier.map_or(&[], packages::of), similar)
            }
        }
    }

    /// Fetches exactly what was pinned.
    pub fn fetch(
        &self,
        upstream: &Upstream,
        identity: &Identity,
        similar: &[TreeId],
    ) -> Result<Checkout> {
        match (&upstream.0, identity) {
            (Kind::Url(source), Identity::File(sha256)) => {
                Ok(source.fetch(self, Some(sha256), similar)?.1)
            }
            (Kind::Git(source), Identity::Commit { commit, tag }) => {
                Ok(source.fetch(self, Some((commit, tag.as_ref())), similar)?.1)
            }
            (Kind::Packages(request), Identity::Packages(packages)) => {
                request.fetch(self, packages, similar)
            }
            (Kind::Image(source), Identity::Image { digest, .. }) => {
                match source.fetch(self, Some(digest), similar)? {
                    (found, checkout) if found == *identity => Ok(checkout),
                    _ => Err(crate::Error::new(
                        "its pin has another config than the image",
                        "update it",
                    )),
                }
            }
            _ => Err(crate::Error::new("its pin is of another kind of source", "update it")),
        }
    }

    /// Lets later fetches take packages from a tree that came from a remote.
    pub fn remember(&self, identity: &Identity, checkout: &Checkout) -> Result<()> {
        packages::shelf::remember(self.store, packages::of(identity), checkout)
    }
}
