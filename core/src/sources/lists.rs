//! Reading a source's list of packages, and fetching single packages for the steps that install them.

use std::sync::Arc;

use mlb_fetchers::{Declared, Error, InstalledOnto, Package, PackageList, Pin, Upstream};
use mlb_store::{Checkout, Presence};

use super::SourceResolver;
use crate::error::Failure;
use crate::plan::NodeId;
use crate::plan::source::{Content, Pinned};
use crate::report::Status;
use crate::tiers::Binding;

impl SourceResolver<'_> {
    /// Reads the files that a source names. `trees` are those of its dependencies, in their order.
    pub(super) fn load(
        &self,
        id: NodeId,
        source: &Pinned,
        trees: &[Checkout],
    ) -> Result<Arc<Upstream>, Error> {
        let (folder, onto) = match &source.content {
            Content::Loaded(upstream) => return Ok(upstream.clone()),
            Content::InProject => (self.plan.recipe_of(id).folder.clone(), trees),
            Content::InSource(_) => (self.store.folder_of(&trees[0])?, &trees[1..]),
        };
        let declared = match source.packages() {
            Some(packages) => Declared::Packages(
                packages.installed_onto(InstalledOnto::of(&Vec::from_iter(onto))?),
            ),
            None => source.declared.clone(),
        };
        declared.load(&folder, source.container().is_some()).map(Arc::new)
    }

    /// Fails if the Python packages in a conda source's file would be lost. A recipe whose scripts
    /// take a `pypi` source may have them there, and gets a warning.
    pub(super) fn check_whole(
        &self,
        id: NodeId,
        source: &Pinned,
        upstream: &Upstream,
    ) -> Result<(), Error> {
        let mut others = self.plan.nodes.iter().filter_map(|node| node.pinned());
        let error = upstream.python_packages_left_out();
        match error.filter(|_| !others.any(|other| other.takes_pip_list_of(source))) {
            Some(error)
                if self.plan.recipe_of(id).has_pypi_source && !source.declared.is_list() =>
            {
                let name = &self.plan.nodes[id].name;
                self.reporter.warn(format!("`{name}`: {error}"));
                Ok(())
            }
            error => error.map_or(Ok(()), Err),
        }
    }

    /// Like a `path` source, a list is quickly made from the project, and so has no result to push.
    pub(super) fn bind_list(
        &self,
        id: NodeId,
        upstream: &Arc<Upstream>,
        pin: &Pin,
    ) -> Result<Binding, Failure> {
        let pinned = pin.identity.packages();
        // Local projects are taken as they are now, and a merge of two locks may have left another tree.
        let is_current = |checkout: &Checkout| {
            pinned.iter().all(|package| package.local_path().is_none())
                && PackageList::read(checkout).is_ok_and(|list| list.packages == pinned)
        };
        let checkout = match self.store.checkout(pin.tree)? {
            Presence::Whole(checkout) if is_current(&checkout) => checkout,
            _ => self.fetcher_of(id).list(upstream, &pin.identity)?,
        };
        self.findings.lock().lists.insert(id, upstream.clone());
        let binding = Binding::new(self.output(id, checkout.tree.id(), None), Status::Local);
        Ok(binding.with_checkout(checkout, Status::Local))
    }

    /// The files of each `wanted` package, from the store or upstream. `pinned` is the whole list of the source `id`.
    pub(crate) fn unpack(
        &self,
        id: NodeId,
        pinned: &[Package],
        wanted: &[&Package],
    ) -> Result<Vec<Checkout>, Failure> {
        let upstream = self.findings.lock().lists[&id].clone();
        self.fetcher_of(id)
            .unpack(&upstream, pinned, wanted)
            .map_err(|error| self.explain(id, error, true))
    }
}
