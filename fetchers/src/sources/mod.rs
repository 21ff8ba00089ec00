//! The kinds of source that are pinned, one module each, and what can be done with any of them.
//!
//! A new kind implements [`Source`] and gets a variant in [`Declared`].

mod freshness;
mod git;
mod hub;
mod image;
mod interface;
pub(crate) mod packages;
mod pointers;
mod url;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use mlb_store::{Checkout, TreeId};

pub use self::freshness::Freshness;
pub use self::git::GitSource;
pub use self::hub::{HubKind, HubSource};
pub use self::image::ImageSource;
use self::interface::Source;
use self::packages::{Form, PackageSource};
pub use self::url::{Shape, UrlSource};
use crate::error::Result;
use crate::prefix::system_config;
use crate::{Error, Fetcher, Identity, ImageConfig, LayerKind, Package, Pin, Spec};

/// A source as the recipe declares it, before any file that it names is read.
#[derive(Clone, Debug)]
pub enum Declared {
    Url(UrlSource),
    Git(GitSource),
    Packages(PackageSource),
    Image(ImageSource),
    Hub(Box<HubSource>),
}

impl Declared {
    /// The spec, without the digests of any files that the source names.
    pub fn spec(&self) -> Spec {
        match self {
            Self::Url(source) => source.spec(),
            Self::Git(source) => source.spec(),
            Self::Packages(source) => source.spec(),
            Self::Image(source) => source.spec(),
            Self::Hub(source) => source.spec(),
        }
    }

    /// Whether one pin always gives one tree. Two versions of git may pack a history differently.
    pub fn is_reproducible(&self) -> bool {
        !matches!(self, Self::Git(source) if source.keep_git)
    }

    /// Whether its tree is a root filesystem.
    pub fn is_image(&self) -> bool {
        matches!(self, Self::Image(_)) || self.is_system()
    }

    pub fn is_system(&self) -> bool {
        matches!(self, Self::Packages(source) if source.form == Form::System)
    }

    /// Whether its tree only lists packages, for a step that installs them.
    pub fn is_list(&self) -> bool {
        matches!(self, Self::Packages(PackageSource { form: Form::List { .. }, .. }))
    }

    pub fn image_config(&self, pinned: &Identity) -> Option<ImageConfig> {
        let of_system = || system_config(pinned.packages().iter().map(|it| it.file.as_str()));
        pinned.image_config().cloned().or_else(|| self.is_system().then(of_system))
    }

    /// For an image: where its own layers are.
    pub fn origin(&self, pinned: &Identity) -> Option<LayerKind> {
        let (Self::Image(source), Identity::Image { digest, .. }) = (self, pinned) else {
            return None;
        };
        Some(LayerKind::Image { address: source.address.clone(), digest: digest.clone() })
    }

    pub fn has_sha256(&self) -> bool {
        matches!(self, Self::Url(source) if source.sha256.is_some())
    }

    /// Reads the files that the source names, from `folder`. If that is `untrusted`, as a fetched tree is,
    /// no file outside it is read.
    pub fn load(&self, folder: &Path, untrusted: bool) -> Result<Upstream> {
        Ok(Upstream(match self {
            Self::Url(source) => Box::new(source.clone()),
            Self::Git(source) => Box::new(source.clone()),
            Self::Image(source) => Box::new(source.clone()),
            Self::Hub(source) => source.clone(),
            Self::Packages(source) => Box::new(source.load(folder, untrusted)?),
        }))
    }
}

/// A source whose files have been read, so that it can be resolved and fetched.
#[derive(Debug)]
pub struct Upstream(pub(crate) Box<dyn Source>);

impl Upstream {
    /// The spec, or `None` if it needs the digest of a local wheel, or the lock. Then use [`Fetcher::spec`].
    pub fn spec(&self) -> Option<Spec> {
        self.0.loaded_spec()
    }

    /// Whether it is a git source with `keep_git`, whose pin does not list the tags and branches.
    pub fn lacks_refs(&self, pin: &Pin) -> bool {
        self.0.is_incomplete(&pin.identity)
    }

    /// The error for a conda source whose file also lists Python packages, unless another source takes those.
    pub fn python_packages_left_out(&self) -> Option<Error> {
        self.0.python_packages_left_out()
    }
}

impl Fetcher<'_> {
    /// The local files and folders that can make a pin stale. A local git repository is not among
    /// them, since its pinned commit cannot change.
    pub fn local_paths(&self, upstream: &Upstream) -> Vec<PathBuf> {
        upstream.0.local_paths(self)
    }

    /// Compares a pin with the local files that it was made from. If it is current, it also gets
    /// the digests of any folder that it had not recorded.
    pub fn examine(&self, upstream: &Upstream, pin: &mut Pin) -> Result<Freshness> {
        if upstream.lacks_refs(pin) {
            return Ok(Freshness::Unverified);
        }
        if upstream.0.has_changed(self, &pin.identity)? {
            return Ok(Freshness::Changed);
        }
        let observations = upstream.0.observe(self, &pin.identity)?;
        let differences = observations.iter().flat_map(|observation| observation.differences(pin));
        if let Some(worst) = differences.map(|(_, verdict)| verdict).max() {
            return Ok(worst);
        }
        observations.into_iter().for_each(|observation| observation.record_in(pin));
        Ok(Freshness::Current)
    }

    /// What the source resolves to now, if that can be learnt without fetching it.
    pub fn identify(&self, upstream: &Upstream) -> Result<Option<Identity>> {
        upstream.0.identify(self)
    }

    /// Fetches what the source is now, and pins it. Packages keep the versions of `earlier` where
    /// they can, and a repository keeps its commit. `similar` are trees that it gave before.
    pub fn resolve(
        &self,
        upstream: &Upstream,
        earlier: Option<&Pin>,
        similar: &[TreeId],
    ) -> Result<(Pin, Checkout)> {
        let started = SystemTime::now();
        let (identity, checkout) = upstream.0.resolve(self, earlier, similar)?;
        let mut pin = Pin::new(identity, checkout.tree.id());
        for observation in upstream.0.observe(self, &pin.identity)? {
            // A file that changed during the fetch may not have been seen by it, so it is not recorded.
            if !observation.changed_at.is_some_and(|at| (started..SystemTime::now()).contains(&at))
            {
                observation.record_in(&mut pin);
            }
        }
        Ok((pin, checkout))
    }

    /// Fetches exactly what was pinned.
    pub fn fetch(
        &self,
        upstream: &Upstream,
        identity: &Identity,
        similar: &[TreeId],
    ) -> Result<Checkout> {
        upstream.0.fetch(self, identity, similar)
    }

    /// For packages that a step installs: the tree that lists them, with local projects as they are now.
    pub fn list(&self, upstream: &Upstream, identity: &Identity) -> Result<Checkout> {
        upstream.0.list(self, identity)
    }

    /// The files of each `wanted` package among those that are `pinned`, or that their builds need.
    pub fn unpack(
        &self,
        upstream: &Upstream,
        pinned: &[Package],
        wanted: &[&Package],
    ) -> Result<Vec<Checkout>> {
        upstream.0.unpack(self, pinned, wanted)
    }

    /// Notes the packages or model files in a tree that came from a remote, so that no fetch downloads them again.
    pub fn remember(&self, identity: &Identity, checkout: &Checkout) -> Result<()> {
        match identity {
            Identity::Hub { files, .. } => hub::remember(self.store, files, checkout),
            _ => packages::remember(self.store, identity.packages(), checkout),
        }
    }
}
