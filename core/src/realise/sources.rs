//! Snapshotting `path` sources, and resolving and fetching the pinned ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mlb_fetchers::{
    Declared, Entry, Error, Freshness, Identity, ImageConfig, PathSource, Pin, Spec, Upstream,
};
use mlb_store::{Checkout, Derivation, FileId, Isolation, Output, PlacedTree, Presence, TreeId};

use super::context::{Attempt, Context, Made, Outcome};
use super::state::{Binding, Pinning};
use super::{Event, Mode, Status};
use crate::Failure;
use crate::plan::source::{Content, Pinned};
use crate::plan::{Node, NodeId, Work};

impl Context<'_> {
    fn source_output(&self, id: NodeId, tree: TreeId, config: Option<&ImageConfig>) -> Output {
        let image_config = config.map(ImageConfig::members);
        let own = PlacedTree { tree, place: self.plan.nodes[id].place.clone(), image_config };
        Output { own, runtime: BTreeMap::new(), linked_tools: Vec::new() }
    }

    fn snapshot_outcome(&self, id: NodeId, tree: TreeId, checkout: Option<Checkout>) -> Outcome {
        let node = &self.plan.nodes[id];
        if tree.is_empty() && node.name == node.definition {
            let title = node.title();
            self.warn(format!(
                "the source `{title}` has no files; check its `include`, `exclude` and `gitignore`"
            ));
        }
        Outcome::Bound(Binding {
            output: self.source_output(id, tree, None),
            result: None,
            pin: None,
            checkout,
            status: Status::Local,
        })
    }

    pub(super) fn snapshot(&self, id: NodeId, source: &PathSource) -> Attempt {
        let (tree, omissions) = source.snapshot(self.store, self.cancel)?;
        self.note_omissions(id, omissions);
        Ok(self.snapshot_outcome(id, tree, None))
    }

    /// If the snapshot was edited in the store, the user's files are taken again as they are now.
    pub(super) fn check_snapshot(&self, id: NodeId, source: &PathSource, tree: TreeId) -> Attempt {
        let checkout = match self.store.checkout(tree)? {
            Presence::Whole(checkout) => checkout,
            Presence::Absent | Presence::Edited => {
                source.snapshot_checked(self.store, self.cancel)?
            }
        };
        Ok(self.snapshot_outcome(id, checkout.tree.id(), Some(checkout)))
    }

    fn fetch_derivation(&self, id: NodeId, spec: &Spec, pin: &Pin) -> Derivation {
        let node = &self.plan.nodes[id];
        let mut derivation = pin.identity.derivation(spec, &node.place);
        // Each tree then has a result of its own, and the lock's is never displaced by another.
        if matches!(&node.work, Work::Pinned(source) if !source.declared.is_reproducible()) {
            derivation.set("tree", pin.tree);
        }
        derivation
    }

    /// A pin names its tree, so dependents get their keys with no look-up and no download.
    pub(super) fn bind_pin(&self, id: NodeId, spec: &Spec, pin: Pin) -> Result<Binding, Failure> {
        let derivation = self.fetch_derivation(id, spec, &pin);
        let (key, output) =
            (derivation.key(), self.source_output(id, pin.tree, pin.identity.image_config()));
        let result =
            self.store.result(key)?.filter(|result| result.record.output == output).map(Arc::new);
        let status = if self.store.unchecked_path(pin.tree).is_some() {
            Status::Local
        } else {
            Status::Skipped
        };
        Ok(Binding {
            output,
            result,
            pin: Some(Arc::new(Pinning { pin, derivation, key })),
            checkout: None,
            status,
        })
    }

    /// Gives a pinned source a result once its content is here, so that it is pushed like a step.
    fn settle(&self, id: NodeId, binding: Binding, time: Duration) -> Attempt {
        let (Some(pinning), Some(checkout)) = (&binding.pin, &binding.checkout) else {
            return Ok(Outcome::Bound(binding));
        };
        let is_first_hand = binding.status == Status::Built;
        let mut result = binding.result.clone().filter(|_| !is_first_hand);
        if binding.status == Status::Remote {
            let remembered = self.fetcher.remember(&pinning.pin.identity, checkout);
            remembered.map_err(|error| self.explain(id, error, true))?;
            if result.is_none() {
                // The remote that gave the content may have a signed result for it.
                let theirs = self.remote_result(pinning.key)?;
                result =
                    theirs.filter(|theirs| theirs.record.output == binding.output).map(Arc::new);
            }
        }
        if result.is_none() {
            let isolation =
                if self.is_locked(id) { Isolation::Fetched } else { Isolation::FetchedUnlocked };
            let (derivation, output) = (pinning.derivation.clone(), binding.output.clone());
            let made = Made {
                derivation,
                output,
                isolation,
                is_first_hand,
                time,
                provenance: Default::default(),
            };
            result = Some(Arc::new(self.record(id, made, checkout)?));
        }
        Ok(Outcome::Bound(Binding { result, ..binding }))
    }

    /// From the store or a remote.
    pub(super) fn fetch_pinned(&self, id: NodeId, bound: &Binding, download: bool) -> Attempt {
        match self.fetch_content(id, bound, None, download)? {
            Outcome::Bound(binding) => self.settle(id, binding, Duration::ZERO),
            other => Ok(other),
        }
    }

    /// Finds a source's pin or, if it is `lost`, gets that pin's content from upstream.
    pub(super) fn acquire(
        &self,
        id: NodeId,
        source: &Pinned,
        container: Option<&Checkout>,
        lost: Option<&Binding>,
    ) -> Attempt {
        let node = &self.plan.nodes[id];
        let loaded;
        let upstream = match (&source.content, container) {
            (Content::Loaded(upstream), _) => &**upstream,
            (Content::InSource(_), Some(container)) => {
                loaded = source
                    .declared
                    .load(&container.path, true)
                    .map_err(|error| self.explain(id, error, false))?;
                &loaded
            }
            (Content::InSource(_), None) => return Ok(Outcome::NotFound),
        };
        let completes_it = |other: &Node| match (&other.work, &source.declared) {
            (Work::Pinned(other), Declared::Packages(own)) => {
                matches!(&other.declared, Declared::Packages(other) if other.takes_pip_list_of(own))
            }
            _ => false,
        };
        if let Some(warning) =
            upstream.warning().filter(|_| !self.plan.nodes.iter().any(completes_it))
        {
            self.warn(format!("`{}`: {warning}", node.name));
        }
        let locking = &self.plan.locking;
        let explain = |error| self.explain(id, error, false);
        let spec =
            source.hidden.apply(self.fetcher.spec(upstream, &locking.lock).map_err(explain)?);
        // A `path` source changes with every edit, and a local file outside the container may too.
        let is_all_in = |container: &&Checkout| {
            self.fetcher.local_paths(upstream).iter().all(|path| path.starts_with(&container.path))
        };
        let read_from = container
            .filter(|_| source.container().is_some_and(|container| self.is_locked(container)))
            .filter(is_all_in)
            .map(|container| container.tree.id());
        let entry = locking.pin_for(node, &spec).filter(|_| lost.is_none());
        let mut unverified = None;
        if let Some(entry) = entry {
            let (mut pin, mut freshness) = self.examine(upstream, entry).map_err(explain)?;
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
                    return Ok(Outcome::Bound(self.bind_pin(id, &spec, pin)?));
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
            return Ok(Outcome::NotFound);
        }

        // Threads and processes that want the same thing fetch it once.
        let _turn = self.store.lock_upstream(
            &format!("fetch-{}", FileId::of(format!("{spec:?}").as_bytes())),
            self.cancel,
        )?;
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
                let binding = self.bind_pin(id, &spec, pin)?;
                match checkout.filter(|checkout| checkout.tree.id() == binding.output.own.tree) {
                    Some(checkout) => {
                        Binding { checkout: Some(checkout), status: Status::Built, ..binding }
                    }
                    None => binding,
                }
            }
        };
        self.settle(id, binding, started.elapsed())
    }

    /// The lock's pin, or the one that an earlier run under --locked has verified in its place.
    fn examine(&self, upstream: &Upstream, entry: &Entry) -> Result<(Pin, Freshness), Error> {
        let mut pin = entry.pin.clone();
        let mut freshness = self.fetcher.examine(upstream, &mut pin)?;
        if freshness == Freshness::Unverified
            && let Some(mut verified) = self.fetcher.verified(entry)
            && self.fetcher.examine(upstream, &mut verified)? == Freshness::Current
        {
            (pin, freshness) = (verified, Freshness::Current);
        }
        Ok((pin, freshness))
    }

    /// Asks upstream for what a pin does not record. Its commit and its other packages stay.
    fn verify(
        &self,
        id: NodeId,
        upstream: &Upstream,
        entry: &Entry,
    ) -> Result<(Pin, Option<Checkout>), Failure> {
        (self.on_event)(Event::Fetching { title: &self.plan.nodes[id].title() });
        let explain = |error| self.explain(id, error, false);
        let (pin, checkout) =
            match self.fetcher.resolve(upstream, Some(&entry.pin), &self.earlier_trees(id)) {
                Err(Error::Upstream { cause, .. }) => {
                    return Ok((self.fall_back_on(id, entry, &cause), None));
                }
                resolved => resolved.map_err(explain)?,
            };
        if self.plan.locking.is_frozen {
            if pin.identity != entry.pin.identity && !upstream.lacks_refs(&entry.pin) {
                return Err(self.refuse_to_pin(id, true));
            }
            self.fetcher.keep_verified(entry, &pin).map_err(explain)?;
        }
        Ok((pin, Some(checkout)))
    }

    fn fall_back_on(&self, id: NodeId, entry: &Entry, cause: &str) -> Pin {
        let risk = match entry.pin.identity {
            Identity::Commit { .. } => "lacks its tags, so `git describe` may be wrong",
            _ => "may be older than its local files",
        };
        self.warn(format!(
            "the pin of `{}` {risk}; it is used as it is, because {cause}; run `mlb lock` where upstream can be reached",
            self.plan.nodes[id].title()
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
        if let Some(identity) = self.fetcher.identify(upstream).map_err(explain)? {
            let key = identity.derivation(spec, &node.place).key();
            let known = match self.store.result(key)? {
                None => self.remote_result(key)?,
                local => local,
            };
            if let Some(result) = known {
                return Ok((Pin::new(identity, result.record.output.own.tree), None));
            }
        }
        let locking = &self.plan.locking;
        let earlier = locking
            .lock
            .predecessor(&locking.name_of(&node.definition), spec)
            .map(|entry| &entry.pin)
            .filter(|pin| matches!(pin.identity, Identity::Packages(_)));
        if let Some(Pin { identity, tree, .. }) = earlier
            && self.store.unchecked_path(*tree).is_none()
            && let Some(checkout) = self.pull(id, *tree, None)?
        {
            self.fetcher.remember(identity, &checkout).map_err(explain)?;
        }
        let versions_to_keep =
            earlier.filter(|_| self.is_locked(id) && !locking.updates(&node.definition));
        (self.on_event)(Event::Fetching { title: &node.title() });
        let (pin, checkout) = self
            .fetcher
            .resolve(upstream, versions_to_keep, &self.earlier_trees(id))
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
            return Ok(Binding { checkout: Some(checkout), status: Status::Local, ..lost.clone() });
        }
        (self.on_event)(Event::Fetching { title: &node.title() });
        let checkout = self
            .fetcher
            .fetch(upstream, &pin.identity, &self.earlier_trees(id))
            .map_err(|error| self.explain(id, error, true))?;
        let tree = checkout.tree.id();
        if tree != pin.tree {
            let mismatch = format!("gives the tree {tree}, and mlb.lock has {}", pin.tree);
            if matches!(&node.work, Work::Pinned(source) if source.declared.is_reproducible()) {
                return Err(Failure::new(format!(
                    "its pin {mismatch}; run `mlb lock --update {}`",
                    node.definition
                )));
            }
            self.warn(format!(
                "`{}` has its pinned commit, but this git packs it differently or upstream has discarded a later one: it {mismatch}",
                node.title()
            ));
        }
        let binding = self.bind_pin(id, spec, Pin::new(pin.identity.clone(), tree))?;
        Ok(Binding { checkout: Some(checkout), status: Status::Built, ..binding })
    }

    fn explain(&self, id: NodeId, error: Error, was_pinned: bool) -> Failure {
        let node = &self.plan.nodes[id];
        let update = format!("`mlb lock --update {}`", node.definition);
        let is_in_recipe =
            matches!(&node.work, Work::Pinned(source) if source.declared.has_sha256());
        match error {
            Error::Store(error) => error.into(),
            Error::WrongDigest { .. } if was_pinned && !is_in_recipe => Failure::new(format!(
                "{error} as in mlb.lock; name a remote that has the pinned bytes, or take the new ones with {update}"
            )),
            Error::WrongDigest { .. } => Failure::new(format!(
                "{error}; if you trust the new bytes, correct the digest where it is written"
            )),
            _ if was_pinned && self.options.mode != Mode::Lock && !self.options.offline => {
                Failure::new(format!(
                    "{error} (it is pinned: a remote that has it would serve, and {update} pins it anew)"
                ))
            }
            _ => Failure::new(error.to_string()),
        }
    }
}
