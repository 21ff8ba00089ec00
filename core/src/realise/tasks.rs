//! The slow work that the scheduler hands to threads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use mlb_fetchers::PathSource;
use mlb_store::{
    BuildResult, Cancel, Checkout, Error, FileId, History, Isolation, Key, Output, PlacedTree,
    Presence, Pushed, Remote, Sealed, Store, TreeId,
};

use super::state::{Binding, Resolved};
use super::{Event, Mode, Options, Status};
use crate::build::{Job, Share};
use crate::host::packages;
use crate::host::system::System;
use crate::plan::{NodeId, Step};
use crate::{Failure, Host, Plan, derive};

pub(super) enum Outcome {
    Bound(Binding),
    /// The content is on a remote, and was not asked for.
    Elsewhere,
    /// No tier has a result, or the content of the one that was bound.
    NotFound,
}

pub(super) type Attempt = Result<Outcome, Failure>;

/// What a step's script needs of the rest of the graph.
pub(super) struct Materials {
    pub(super) base: Option<Checkout>,
    pub(super) inputs: Vec<(String, Checkout)>,
    pub(super) runtime: BTreeMap<String, PlacedTree>,
}

pub(super) enum Upload {
    Result { result: Arc<Sealed<BuildResult>>, similar: Vec<TreeId> },
    LogOfFailure(Key),
}

#[derive(Default)]
pub(super) struct Troubles {
    warnings: BTreeSet<String>,
    pub(super) pull: BTreeSet<String>,
    pub(super) push: BTreeSet<String>,
}

pub(super) struct Context<'a> {
    pub(super) plan: &'a Plan,
    pub(super) store: &'a Store,
    pub(super) remotes: &'a [Remote],
    pub(super) options: &'a Options,
    pub(super) cancel: &'a Cancel,
    pub(super) on_event: &'a (dyn Fn(Event) + Sync),
    host: &'a Host,
    troubles: Mutex<Troubles>,
    // A run with nothing to do needs none of these.
    system: OnceLock<System>,
    packages: OnceLock<FileId>,
    histories: OnceLock<Vec<History>>,
}

impl<'a> Context<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        store: &'a Store,
        remotes: &'a [Remote],
        host: &'a Host,
        options: &'a Options,
        cancel: &'a Cancel,
        on_event: &'a (dyn Fn(Event) + Sync),
    ) -> Self {
        let (troubles, system, packages, histories) = Default::default();
        Self {
            plan,
            store,
            remotes,
            options,
            cancel,
            on_event,
            host,
            troubles,
            system,
            packages,
            histories,
        }
    }

    pub(super) fn troubles(&self) -> std::sync::MutexGuard<'_, Troubles> {
        self.troubles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn warn(&self, warning: String) {
        if self.troubles().warnings.insert(warning.clone()) {
            (self.on_event)(Event::Warning(&warning));
        }
    }

    pub(super) fn host_packages(&self) -> FileId {
        *self.packages.get_or_init(|| packages::of_system(self.host))
    }

    fn history(&self, id: NodeId) -> &History {
        let labels = || self.plan.nodes.iter().map(|node| node.label.clone()).collect::<Vec<_>>();
        &self.histories.get_or_init(|| self.store.histories(&labels()))[id]
    }

    fn earlier_trees(&self, id: NodeId) -> Vec<TreeId> {
        self.history(id).similar_trees(&self.plan.nodes[id].label)
    }

    /// How the step differs from when this store last saw it.
    pub(super) fn reason(&self, id: NodeId, resolved: &Resolved) -> Option<String> {
        let before =
            self.store.result(self.history(id).last_key(&self.plan.nodes[id].label)?).ok()??;
        derive::reason(&resolved.derivation, &before.record.derivation)
    }

    /// Trouble with a remote is a miss and a warning. Any other is the step's failure.
    fn or_miss<T>(&self, answer: Result<Option<T>, Error>) -> Result<Option<T>, Failure> {
        match answer {
            Err(
                error @ (Error::Unreachable { .. }
                | Error::Damaged { .. }
                | Error::NeedsImageSupport(_)),
            ) => {
                self.troubles().pull.insert(error.to_string());
                self.warn(error.to_string());
                Ok(None)
            }
            other => Ok(other?),
        }
    }

    pub(super) fn snapshot(&self, source: &PathSource, place: &str) -> Attempt {
        Ok(source_outcome(source.snapshot(self.store, self.cancel)?, place, None))
    }

    /// If the snapshot was edited in the store, the user's files are taken again as they are now.
    pub(super) fn check_snapshot(&self, source: &PathSource, place: &str, tree: TreeId) -> Attempt {
        let checkout = match self.store.checkout(tree)? {
            Presence::Whole(checkout) => checkout,
            Presence::Absent | Presence::Edited => {
                source.snapshot_checked(self.store, self.cancel)?
            }
        };
        Ok(source_outcome(checkout.tree.id(), place, Some(checkout)))
    }

    pub(super) fn look_up(&self, key: Key) -> Attempt {
        for remote in self.remotes {
            if let Some(result) = self.or_miss(remote.result(key))? {
                if self.options.mode != Mode::DryRun {
                    self.store.put_result(&result)?;
                }
                return Ok(Outcome::Bound(Binding::of_result(result, Status::Remote)));
            }
        }
        Ok(Outcome::NotFound)
    }

    /// Brings a bound output's content into the store; without `download`, only finds it.
    pub(super) fn fetch(
        &self,
        id: NodeId,
        key: Key,
        bound: &Binding,
        base: Option<TreeId>,
        download: bool,
    ) -> Attempt {
        let title = self.plan.nodes[id].title();
        let tree = bound.output.own.tree;
        match self.store.checkout(tree)? {
            Presence::Whole(checkout) => return Ok(Outcome::Bound(Binding { checkout: Some(checkout), ..bound.clone() })),
            Presence::Edited => self.warn(format!("the stored output of `{title}` was edited, and is replaced; use -o for a copy to work in")),
            Presence::Absent => {}
        }
        if !download {
            for remote in self.remotes {
                if self.or_miss(remote.holds(self.store, tree).map(Some))? == Some(true) {
                    return Ok(Outcome::Elsewhere);
                }
            }
            return Ok(Outcome::NotFound);
        }
        let similar = [self.earlier_trees(id).as_slice(), base.as_slice()].concat();
        for remote in self.remotes {
            if let Some(checkout) = self.pull(remote, &title, tree, &similar)? {
                return Ok(Outcome::Bound(Binding {
                    checkout: Some(checkout),
                    status: Status::Remote,
                    ..bound.clone()
                }));
            }
        }
        // The step need not be reproducible, so a remote may have another output for the key.
        for remote in self.remotes {
            match self.or_miss(remote.result(key))? {
                Some(other) if other.record.output == bound.output => {
                    self.note_lost(remote, &title)
                }
                Some(other) => {
                    if let Some(checkout) =
                        self.pull(remote, &title, other.record.output.own.tree, &similar)?
                    {
                        self.store.put_result(&other)?;
                        return Ok(Outcome::Bound(Binding {
                            checkout: Some(checkout),
                            ..Binding::of_result(other, Status::Remote)
                        }));
                    }
                }
                None => {}
            }
        }
        Ok(Outcome::NotFound)
    }

    fn note_lost(&self, remote: &Remote, title: &str) {
        let trouble =
            format!("remote {} has a result for `{title}`, but not its content", remote.name());
        self.troubles().pull.insert(trouble.clone());
        self.warn(trouble);
    }

    fn pull(
        &self,
        remote: &Remote,
        title: &str,
        tree: TreeId,
        similar: &[TreeId],
    ) -> Result<Option<Checkout>, Failure> {
        let checkout = self.or_miss(remote.pull(self.store, tree, similar, self.cancel))?;
        if checkout.is_some() {
            (self.on_event)(Event::Downloaded { title, remote: &remote.name() });
        }
        Ok(checkout)
    }

    /// The result that another process may have built while this one waited for the key.
    pub(super) fn built_meanwhile(&self, key: Key) -> Result<Option<Binding>, Failure> {
        let Some(result) = self.store.result(key)? else {
            return Ok(None);
        };
        let Presence::Whole(checkout) = self.store.checkout(result.record.output.own.tree)? else {
            return Ok(None);
        };
        Ok(Some(Binding { checkout: Some(checkout), ..Binding::of_result(result, Status::Local) }))
    }

    pub(super) fn build(
        &self,
        id: NodeId,
        step: &Step,
        resolved: &Resolved,
        materials: Materials,
        share: Share,
    ) -> Attempt {
        let node = &self.plan.nodes[id];
        let Materials { base, inputs, runtime } = materials;
        let similar = self
            .earlier_trees(id)
            .into_iter()
            .chain(inputs.iter().map(|(_, input)| input.tree.id()))
            .collect();
        let started = Instant::now();
        let job = Job {
            name: &node.name,
            step,
            key: resolved.key,
            base,
            inputs,
            tools: &resolved.tools,
            similar,
            share,
            project: &self.plan.project,
            system: self.system.get_or_init(System::examine),
            host: self.host,
            store: self.store,
            cancel: self.cancel,
            warn: &|warning| self.warn(warning),
        };
        let checkout = job.build()?;

        let linked = resolved.tools.iter().filter(|tool| tool.is_linked_from(&checkout.tree));
        let output = Output {
            own: PlacedTree {
                tree: checkout.tree.id(),
                place: step.view.place.clone(),
                image_config: None,
            },
            runtime,
            linked_tools: linked.map(|tool| tool.declared.clone()).collect(),
        };
        let result = step.spec.cache.then(|| {
            Sealed::unsigned(BuildResult {
                derivation: resolved.derivation.clone(),
                output: output.clone(),
                size: checkout.tree.size(),
                isolation: Isolation::Namespaces,
                label: node.label.clone(),
                built_at: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
                    as i64,
                build_millis: started.elapsed().as_millis() as u64,
            })
        });
        if let Some(result) = &result {
            self.store.put_result(result)?;
        }
        Ok(Outcome::Bound(Binding {
            output,
            result: result.map(Arc::new),
            checkout: Some(checkout),
            status: Status::Built,
        }))
    }

    pub(super) fn push(&self, id: NodeId, upload: &Upload) {
        let node = &self.plan.nodes[id];
        let title = node.title();
        // An interrupted build still pushes what it had finished; an interrupted push stops.
        let cancel =
            if self.options.mode == Mode::Push { self.cancel.clone() } else { Cancel::default() };
        for remote in self.remotes.iter().filter(|remote| remote.is_writable()) {
            let pushed = match upload {
                Upload::Result { result, similar } => {
                    remote.push(self.store, result, &node.label, similar, &cancel)
                }
                // The log of a result that the remote has must stay that result's.
                Upload::LogOfFailure(key) => {
                    remote.result(*key).and_then(|existing| match existing {
                        None => remote.push_log(self.store, *key).map(|()| Pushed::NoContent),
                        Some(_) => Ok(Pushed::AlreadyThere),
                    })
                }
            };
            match pushed {
                Ok(Pushed::Sent) => (self.on_event)(Event::Pushed { title: &title, remote: &remote.name() }),
                Ok(Pushed::Adopted) => self.warn(format!(
                    "`{title}` is not reproducible: remote {} already had another output, which later runs here will use",
                    remote.name()
                )),
                Ok(Pushed::AlreadyThere | Pushed::NoContent) | Err(Error::Cancelled) => {}
                Err(error) => {
                    self.troubles().push.insert(error.to_string());
                    self.warn(error.to_string());
                }
            }
        }
    }
}

fn source_outcome(tree: TreeId, place: &str, checkout: Option<Checkout>) -> Outcome {
    let own = PlacedTree { tree, place: place.into(), image_config: None };
    let output = Output { own, runtime: BTreeMap::new(), linked_tools: Vec::new() };
    Outcome::Bound(Binding { output, result: None, checkout, status: Status::Local })
}
