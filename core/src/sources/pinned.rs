//! Resolving and downloading the sources that `mlb.lock` pins. "Upstream" is a source's own server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mlb_fetchers::{Entry, Error, Freshness, Identity, Pin, Spec, Upstream, origin_memos};
use mlb_store::{
    BuildResult, Checkout, Derivation, InputRef, Isolation, Presence, Provenance, Sealed, TreeId,
    now_seconds,
};

use super::SourceResolver;
use crate::error::Failure;
use crate::key::Fact;
use crate::options::Mode;
use crate::plan::NodeId;
use crate::plan::source::{Content as List, Pinned};
use crate::report::{Event, Status};
use crate::tiers::{Binding, Content, KeyedPin, Reach};

impl SourceResolver<'_> {
    fn fetch_derivation(&self, id: NodeId, spec: &Spec, pin: &Pin) -> Derivation {
        let node = &self.plan.nodes[id];
        let mut derivation = pin.identity.derivation(spec, &node.place);
        // With `keep_git`, one commit can give several trees. Each gets its own result, so none displaces the lock's.
        if node.pinned().is_some_and(|source| !source.declared.is_reproducible()) {
            derivation.set(Fact::Tree, pin.tree);
        }
        derivation
    }

    /// Gives the output that the lock has for a source, unless local files or upstream must be checked
    /// first. That is slow, and left to [`Self::acquire`]. `container` is the tree with its list of packages.
    pub(crate) fn bind_known_pin(
        &self,
        id: NodeId,
        container: Option<TreeId>,
    ) -> Result<Option<Binding>, Failure> {
        let node = &self.plan.nodes[id];
        let Some((entry, source)) =
            self.locking_of(id).known_pin(node, container).zip(node.pinned())
        else {
            return Ok(None);
        };
        let holds = |upstream: &Upstream| {
            self.fetcher_of(id).local_paths(upstream).is_empty()
                && !upstream.lacks_refs(&entry.pin)
                && self.check_whole(id, source, upstream).is_ok()
        };
        let holds = match &source.content {
            _ if node.is_list() => false,
            List::InProject => false,
            List::Loaded(upstream) => holds(upstream),
            List::InSource(_) => {
                container.and_then(|tree| self.store.unchecked_path(tree)).is_none_or(|folder| {
                    source.declared.load(&folder, true).is_ok_and(|it| holds(&it))
                })
            }
        };
        let pin = holds.then(|| self.keep_pin(id, &entry.spec, entry.pin.clone(), entry.read_from));
        pin.map(|pin| self.bind_pin(id, &entry.spec, pin)).transpose()
    }

    /// A pin names its tree, so dependents get their keys with no look-up and no download.
    fn bind_pin(&self, id: NodeId, spec: &Spec, pin: Pin) -> Result<Binding, Failure> {
        let derivation = self.fetch_derivation(id, spec, &pin);
        let config =
            self.plan.nodes[id].pinned().and_then(|it| it.declared.image_config(&pin.identity));
        let (key, output) = (derivation.key(), self.output(id, pin.tree, config.as_ref()));
        let result =
            self.store.result(key)?.filter(|result| result.record.output == output).map(Arc::new);
        let is_here = self.store.unchecked_path(pin.tree).is_some();
        let status = if is_here { Status::Local } else { Status::Skipped };
        let pin = Some(Arc::new(KeyedPin { pin, derivation, key }));
        Ok(Binding { result, pin, ..Binding::new(output, status) })
    }

    /// The memos from which an export can make an image's own layers. They are pushed with the image.
    fn origin_of(&self, pin: &Pin) -> Result<BTreeMap<String, InputRef>, Failure> {
        let (mut parts, Identity::Image { digest, .. }) = (BTreeMap::new(), &pin.identity) else {
            return Ok(BTreeMap::new());
        };
        for (number, memo) in origin_memos(digest).iter().enumerate() {
            let tree = self.store.result(memo.key())?.map(|it| it.record.output.own.tree);
            let part = tree.map(|tree| InputRef { tree, key: Some(memo.key()) });
            parts.extend(part.map(|part| (Fact::Package.of(format!("layers {number}")), part)));
        }
        Ok(parts)
    }

    /// Other runs fetch those memos only if an export needs them. One that copies a cache takes them along.
    fn pull_origin(&self, id: NodeId, pin: &Pin) -> Result<(), Failure> {
        let (Identity::Image { digest, .. }, Mode::Pull | Mode::Push) =
            (&pin.identity, self.options.mode)
        else {
            return Ok(());
        };
        for memo in origin_memos(digest) {
            if let Some(binding) = self.tiers.result_from_any(&memo.key().into())? {
                self.tiers.fetch(&(&self.plan.nodes[id]).into(), &binding, None, Reach::Here)?;
            }
        }
        Ok(())
    }

    /// Gives a pinned source a result once its files are here, so that it is pushed like a step.
    fn record(&self, id: NodeId, binding: Binding, time: Duration) -> Result<Binding, Failure> {
        let (Some(pinned), Some(checkout)) = (&binding.pin, &binding.checkout) else {
            return Ok(binding);
        };
        self.pull_origin(id, &pinned.pin)?;
        let is_from_upstream = binding.status == Status::Built;
        let mut result = binding.result.clone().filter(|_| !is_from_upstream);
        if binding.status == Status::Remote {
            let remembered = self.fetcher_of(id).remember(&pinned.pin.identity, checkout);
            remembered.map_err(|error| self.explain(id, error, true))?;
            if result.is_none() {
                // The remote that gave the files may have a signed result for them.
                let theirs = self.tiers.remote_result(&pinned.key.into())?;
                result =
                    theirs.filter(|theirs| theirs.record.output == binding.output).map(Arc::new);
            }
        }
        if result.is_none() {
            // This machine signs only what it has fetched itself, and not what a lock claims.
            let seal = if is_from_upstream { Sealed::built_here } else { Sealed::unsigned };
            let new = seal(BuildResult {
                derivation: pinned.derivation.clone(),
                output: binding.output.clone(),
                size: checkout.tree.size(),
                isolation: if self.is_locked(id) {
                    Isolation::Fetched
                } else {
                    Isolation::FetchedUnlocked
                },
                label: self.plan.nodes[id].label.clone(),
                built_at: now_seconds(),
                build_millis: time.as_millis() as u64,
                provenance: Provenance {
                    inputs: self.origin_of(&pinned.pin)?,
                    ..Provenance::default()
                },
            });
            self.store.put_result(&new)?;
            result = Some(Arc::new(new));
        }
        Ok(Binding { result, ..binding })
    }

    /// Looks for a pinned source's files in the store and on the remotes.
    pub(crate) fn fetch(
        &self,
        id: NodeId,
        bound: &Binding,
        need: Reach,
    ) -> Result<Content, Failure> {
        match self.tiers.fetch(&(&self.plan.nodes[id]).into(), bound, None, need)? {
            Content::Here(binding) => self.record(id, binding, Duration::ZERO).map(Content::Here),
            other => Ok(other),
        }
    }

    /// Finds a source's pin, or downloads the files of a pin that are `lost`. It gives `None` where
    /// that would take a download which this run may not make. `trees` are those of the source's
    /// dependencies, as far as they are here.
    pub(crate) fn acquire(
        &self,
        id: NodeId,
        source: &Pinned,
        trees: &[Checkout],
        lost: Option<&Binding>,
    ) -> Result<Option<Binding>, Failure> {
        if trees.len() < source.dependencies().count() {
            return Ok(None);
        }
        let (node, locking) = (&self.plan.nodes[id], self.locking_of(id));
        let explain = |error| self.explain(id, error, false);
        let (upstream, container) = (
            &self.load(id, source, trees).map_err(explain)?,
            source.container().and(trees.first()),
        );
        self.check_whole(id, source, upstream).map_err(explain)?;
        let bind = |spec: &Spec, pin: Pin| match node.is_list() {
            true => self.bind_list(id, upstream, &pin),
            false => self.bind_pin(id, spec, pin),
        };
        let lost = lost.filter(|_| !node.is_list());
        let spec = source
            .hidden
            .apply(self.fetcher_of(id).spec(upstream, &locking.lock).map_err(explain)?);
        // The lock may note which tree the list was read from, but only if that tree is pinned too
        // and holds every local file that the list names.
        let folder = container.map(|container| self.store.folder_of(container)).transpose()?;
        let is_all_in = |_: &&Checkout| {
            let is_inside =
                |path: &std::path::PathBuf| folder.as_ref().is_some_and(|it| path.starts_with(it));
            self.fetcher_of(id).local_paths(upstream).iter().all(is_inside)
        };
        let read_from = container
            .filter(|_| {
                !node.is_list()
                    && source.container().is_some_and(|container| self.is_locked(container))
            })
            .filter(is_all_in)
            .map(|container| container.tree.id());
        let entry = locking.pin_for(node, &spec).filter(|_| lost.is_none());
        let mut unverified = None;
        if let Some(entry) = entry {
            let (mut pin, mut freshness) = self.examine(id, upstream, entry).map_err(explain)?;
            if freshness == Freshness::Unverified
                && self.options.offline
                && !self.options.mode.may_fetch()
            {
                pin = self.fall_back_on(id, entry, "this run is offline");
                freshness = Freshness::Current;
            }
            match freshness {
                Freshness::Current => {
                    let pin = self.keep_pin(id, &spec, pin, read_from);
                    return bind(&spec, pin).map(Some);
                }
                Freshness::Unverified => unverified = Some(entry),
                Freshness::Changed => {}
            }
        }
        if lost.is_none() && unverified.is_none() && source.is_locked && locking.is_frozen {
            return Err(self.refuse_to_pin(id, entry.is_some()));
        }
        // Without a pin in the lock, nothing that depends on the source has a key until it is resolved.
        if !self.options.mode.may_fetch() && (source.is_locked || lost.is_some()) {
            return Ok(None);
        }

        // Threads and processes that want the same thing fetch it once.
        let _lock =
            self.store.lock_upstream(&format!("fetch-{}", spec.digest()), self.tiers.cancel)?;
        let started = Instant::now();
        let binding = match lost.and_then(|lost| Some((lost, lost.pin.as_ref()?))) {
            Some((lost, pinning)) => self.fetch_again(id, upstream, &spec, lost, &pinning.pin)?,
            None => {
                let (pin, checkout) = match (self.pinned_meanwhile(id, &spec), unverified) {
                    (Some(pin), _) => (pin, None),
                    (None, Some(entry)) => self.verify(id, upstream, entry)?,
                    (None, None) => self.resolve(id, upstream, &spec)?,
                };
                let pin = self.keep_pin(id, &spec, pin, read_from);
                let binding = bind(&spec, pin)?;
                match checkout.filter(|checkout| checkout.tree.id() == binding.tree()) {
                    Some(checkout) => binding.with_checkout(checkout, Status::Built),
                    None => binding,
                }
            }
        };
        self.record(id, binding, started.elapsed()).map(Some)
    }

    /// The lock's pin, or the one that an earlier run under --locked has verified in its place.
    fn examine(
        &self,
        id: NodeId,
        upstream: &Upstream,
        entry: &Entry,
    ) -> Result<(Pin, Freshness), Error> {
        let mut pin = entry.pin.clone();
        let mut freshness = self.fetcher_of(id).examine(upstream, &mut pin)?;
        if freshness == Freshness::Unverified
            && let Some(mut verified) = self.fetcher_of(id).verified(entry)
            && self.fetcher_of(id).examine(upstream, &mut verified)? == Freshness::Current
        {
            (pin, freshness) = (verified, Freshness::Current);
        }
        Ok((pin, freshness))
    }

    /// Asks upstream for what a pin from an older mlb does not record. Its commit and versions stay.
    fn verify(
        &self,
        id: NodeId,
        upstream: &Upstream,
        entry: &Entry,
    ) -> Result<(Pin, Option<Checkout>), Failure> {
        let node = &self.plan.nodes[id];
        self.reporter.send(Event::Fetching { title: &node.title });
        let explain = |error| self.explain(id, error, false);
        let (pin, checkout) = match self.fetcher_of(id).resolve(
            upstream,
            Some(&entry.pin),
            &self.tiers.earlier_trees(&node.label),
        ) {
            Err(Error::Upstream { cause, .. }) => {
                return Ok((self.fall_back_on(id, entry, &cause), None));
            }
            resolved => resolved.map_err(explain)?,
        };
        if self.locking_of(id).is_frozen {
            if pin.identity != entry.pin.identity && !upstream.lacks_refs(&entry.pin) {
                return Err(self.refuse_to_pin(id, true));
            }
            self.fetcher_of(id).keep_verified(entry, &pin).map_err(explain)?;
        }
        Ok((pin, Some(checkout)))
    }

    fn fall_back_on(&self, id: NodeId, entry: &Entry, cause: &str) -> Pin {
        let risk = match entry.pin.identity {
            Identity::Commit { .. } => "lacks its tags, so `git describe` may be wrong",
            _ => "may be older than its local files",
        };
        self.reporter.warn(format!(
            "the pin of `{}` {risk}; it is used as it is, because {cause}; run `mlb lock` where upstream can be reached",
            self.plan.nodes[id].title
        ));
        entry.pin.clone()
    }

    fn resolve(
        &self,
        id: NodeId,
        upstream: &Upstream,
        spec: &Spec,
    ) -> Result<(Pin, Option<Checkout>), Failure> {
        let node = &self.plan.nodes[id];
        let explain = |error| self.explain(id, error, false);
        // If some tier has a result for this very commit or sha256, that names the tree.
        if let Some(identity) = self.fetcher_of(id).identify(upstream).map_err(explain)? {
            let key = identity.derivation(spec, &node.place).key();
            let known = match self.store.result(key)? {
                None => self.tiers.remote_result(&key.into())?,
                local => local,
            };
            if let Some(result) = known {
                return Ok((Pin::new(identity, result.record.output.own.tree), None));
            }
        }
        let locking = self.locking_of(id);
        let earlier = locking
            .lock
            .predecessor(&locking.name_of(&node.definition), spec)
            .map(|entry| &entry.pin)
            .filter(|pin| matches!(pin.identity, Identity::Packages(_)));
        if let Some(Pin { identity, tree, .. }) = earlier.filter(|_| !node.is_list())
            && self.store.unchecked_path(*tree).is_none()
            && let Some(checkout) = self.tiers.pull(&node.into(), *tree, None)?
        {
            self.fetcher_of(id).remember(identity, &checkout).map_err(explain)?;
        }
        let versions_to_keep =
            earlier.filter(|_| self.is_locked(id) && !locking.updates(&node.definition));
        self.reporter.send(Event::Fetching { title: &node.title });
        let (pin, checkout) = self
            .fetcher_of(id)
            .resolve(upstream, versions_to_keep, &self.tiers.earlier_trees(&node.label))
            .map_err(explain)?;
        Ok((pin, Some(checkout)))
    }

    fn fetch_again(
        &self,
        id: NodeId,
        upstream: &Upstream,
        spec: &Spec,
        lost: &Binding,
        pin: &Pin,
    ) -> Result<Binding, Failure> {
        let node = &self.plan.nodes[id];
        if let Presence::Whole(checkout) = self.store.checkout(pin.tree)? {
            return Ok(lost.clone().with_checkout(checkout, Status::Local));
        }
        self.reporter.send(Event::Fetching { title: &node.title });
        let checkout = self
            .fetcher_of(id)
            .fetch(upstream, &pin.identity, &self.tiers.earlier_trees(&node.label))
            .map_err(|error| self.explain(id, error, true))?;
        let tree = checkout.tree.id();
        if tree != pin.tree {
            let mismatch = format!("gives the tree {tree}, and mlb.lock has {}", pin.tree);
            if node.pinned().is_some_and(|source| source.declared.is_reproducible()) {
                return Err(Failure::new(format!(
                    "its pin {mismatch}; run `mlb lock --update {}`",
                    node.definition
                )));
            }
            self.reporter.warn(format!(
                "`{}` has its pinned commit, but this git packs it differently or upstream has discarded a later one: it {mismatch}",
                node.title
            ));
        }
        let binding = self.bind_pin(id, spec, Pin::new(pin.identity.clone(), tree))?;
        Ok(binding.with_checkout(checkout, Status::Built))
    }

    /// Adds to a fetcher's error what the user can do about it.
    pub(super) fn explain(&self, id: NodeId, error: Error, was_pinned: bool) -> Failure {
        let node = &self.plan.nodes[id];
        let update = format!("`mlb lock --update {}`", node.definition);
        let is_in_recipe = node.pinned().is_some_and(|source| source.declared.has_sha256());
        match error {
            Error::Store(_) => error.into(),
            Error::WrongDigest { .. } if was_pinned && !is_in_recipe => Failure::new(format!(
                "{error} as in mlb.lock; name a remote that has the pinned bytes, or take the new ones with {update}"
            )),
            Error::WrongDigest { .. } => Failure::new(format!(
                "{error}; if you trust the new bytes, correct the digest where it is written"
            )),
            _ if was_pinned && self.options.mode != Mode::Lock && !self.options.offline => {
                let message = format!(
                    "{error} (it is pinned: a remote that has it would serve, and {update} pins it anew)"
                );
                Failure { message, ..error.into() }
            }
            _ => error.into(),
        }
    }
}
