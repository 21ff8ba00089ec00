//! The one interface to every kind of pinned source.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use mlb_store::{Checkout, FileId, TreeId};

use crate::error::Result;
use crate::freshness::Observation;
use crate::packages::{self, Request};
use crate::{
    Entry, Fetcher, Freshness, GitSource, Identity, ImageSource, Lock, PackageSource, Pin, Spec,
    UrlSource,
};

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
    /// The spec, unless it holds the digest of a local wheel, which takes [`Fetcher::spec`].
    pub fn spec(&self) -> Option<Spec> {
        match &self.0 {
            Kind::Url(source) => Some(source.spec()),
            Kind::Git(source) => Some(source.spec()),
            Kind::Packages(request) => request.spec(|_| None).ok(),
            Kind::Image(source) => Some(source.spec()),
        }
    }

    /// Whether it has `keep_git`, and a pin from before refs were pinned.
    pub fn lacks_refs(&self, pin: &Pin) -> bool {
        matches!((&self.0, &pin.identity),
            (Kind::Git(source), Identity::Commit { refs, .. }) if source.keep_git && refs.is_empty())
    }

    pub fn warning(&self) -> Option<&str> {
        match &self.0 {
            Kind::Packages(request) => request.warning(),
            _ => None,
        }
    }
}

impl Fetcher<'_> {
    pub fn spec(&self, upstream: &Upstream, lock: &Lock) -> Result<Spec> {
        match &upstream.0 {
            Kind::Url(source) => Ok(source.spec()),
            Kind::Git(source) => Ok(source.spec()),
            Kind::Packages(request) => request.spec_on_disk(self, lock),
            Kind::Image(source) => Ok(source.spec()),
        }
    }

    /// The local files and folders that can make a pin stale. A local repository is not among
    /// them: it keeps its commit.
    pub fn local_paths(&self, upstream: &Upstream) -> Vec<PathBuf> {
        match &upstream.0 {
            Kind::Url(source) => source.local_paths(),
            Kind::Git(_) => Vec::new(),
            Kind::Packages(request) => request.local_paths(self),
            Kind::Image(source) => source.local_path(self).into_iter().collect(),
        }
    }

    fn observe(&self, upstream: &Upstream, pin: &Pin) -> Result<Vec<Observation>> {
        match (&upstream.0, &pin.identity) {
            (Kind::Url(source), Identity::File(sha256)) => {
                Ok(source.observe(self, sha256)?.into_iter().collect())
            }
            (Kind::Packages(request), Identity::Packages(packages)) => {
                request.observe(self, packages)
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Compares a pin with what is on this machine. A current one gains the record of any folder
    /// that it lacked.
    pub fn examine(&self, upstream: &Upstream, pin: &mut Pin) -> Result<Freshness> {
        if upstream.lacks_refs(pin) {
            return Ok(Freshness::Unverified);
        }
        if let (Kind::Image(source), Identity::Image { digest, .. }) = (&upstream.0, &pin.identity)
            && source.has_changed(self, digest)?
        {
            return Ok(Freshness::Changed);
        }
        let observations = self.observe(upstream, pin)?;
        let differences = observations.iter().flat_map(|observation| observation.differences(pin));
        if let Some(worst) = differences.map(|(_, verdict)| verdict).max() {
            return Ok(worst);
        }
        observations.into_iter().for_each(|observation| observation.record_in(pin));
        Ok(Freshness::Current)
    }

    /// What the source resolves to now, where that can be learnt without fetching it.
    pub fn identify(&self, upstream: &Upstream) -> Result<Option<Identity>> {
        match &upstream.0 {
            Kind::Url(source) => source.identify(self),
            Kind::Git(source) => source.identify(self),
            Kind::Image(source) => source.identify(self).map(Some),
            Kind::Packages(_) => Ok(None),
        }
    }

    /// Fetches what the source is now. Packages keep the versions of `earlier` where they can, and
    /// a repository keeps its commit.
    pub fn resolve(
        &self,
        upstream: &Upstream,
        earlier: Option<&Pin>,
        similar: &[TreeId],
    ) -> Result<(Pin, Checkout)> {
        let started = SystemTime::now();
        let (identity, checkout) = match &upstream.0 {
            Kind::Url(source) => source.fetch(self, source.sha256.as_ref(), similar),
            Kind::Git(source) => match earlier.map(|pin| &pin.identity) {
                Some(Identity::Commit { commit, .. }) => {
                    source.fetch(self, Some(commit), None, similar)
                }
                _ => source.fetch(self, None, None, similar),
            },
            Kind::Image(source) => source.fetch(self, None, similar),
            Kind::Packages(request) => request.resolve(self, earlier, similar),
        }?;
        let mut pin = Pin::new(identity, checkout.tree.id());
        for observation in self.observe(upstream, &pin)? {
            // The solver may not have seen a file that was written while it ran.
            if !observation.changed_at.is_some_and(|at| (started..SystemTime::now()).contains(&at))
            {
                observation.record_in(&mut pin);
            }
        }
        Ok((pin, checkout))
    }

    fn verified_path(&self, entry: &Entry) -> Result<PathBuf> {
        let name = FileId::of(format!("{:?} {}", entry.spec, entry.pin.tree).as_bytes());
        Ok(self.store.upstream_path(&format!("verified-{name}"))?)
    }

    /// Keeps in the store what upstream made of an unverified pin, for runs that may not write the lock.
    pub fn keep_verified(&self, entry: &Entry, pin: &Pin) -> Result<()> {
        let lock =
            Lock { entries: vec![Entry { pin: pin.clone(), ..entry.clone() }], ..Lock::default() };
        let scratch = self.store.scratch()?;
        let mut file = fs_err::File::create(scratch.path().join("pin"))?;
        file.write_all(lock.render().map_err(std::io::Error::other)?.as_bytes())?;
        file.sync_all()?;
        Ok(fs_err::rename(file.path(), self.verified_path(entry)?)?)
    }

    /// What [`Self::keep_verified`] has kept for this entry.
    pub fn verified(&self, entry: &Entry) -> Option<Pin> {
        let text = fs_err::read_to_string(self.verified_path(entry).ok()?).ok()?;
        Some(Lock::parse(&text).ok()?.entries.pop()?.pin)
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
            (Kind::Git(source), Identity::Commit { commit, tag, refs }) => {
                let of_tag = [crate::git::refs_of_tag(tag.as_ref())];
                let refs = if refs.is_empty() { &of_tag[..] } else { refs };
                Ok(source.fetch(self, Some(commit), Some(refs), similar)?.1)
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
        packages::package_cache::remember(self.store, packages::of(identity), checkout)
    }
}
