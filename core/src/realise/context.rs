//! What the threads of a run share.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, UNIX_EPOCH};

use mlb_fetchers::Fetcher;
use mlb_store::{
    BuildResult, Cancel, Checkout, Derivation, FileId, History, Isolation, Key, Output, Provenance,
    Remote, Scratch, Sealed, Store, TreeId,
};

use super::converge::Adoptions;
use super::pins::Pins;
use super::state::{Binding, Resolved};
use super::{Event, JobReport, Options};
use crate::build::CacheUses;
use crate::derive::HostFacts;
use crate::host::system::System;
use crate::host::{machine, packages};
use crate::plan::{NodeId, Step};
use crate::sandbox::ids::Ids;
use crate::sandbox::{Confinement, PreforkedHelper};
use crate::{Failure, Host, Plan, derive};

pub(crate) enum Outcome {
    Bound(Binding),
    /// A job has put it on the remote.
    Delivered(Binding),
    /// The content is on a remote, and was not asked for.
    Elsewhere,
    /// The step has a result on a remote, once these ancestors take the remote's outputs.
    Converges(Adoptions),
    /// The step cannot start until this one has run again.
    Awaits(NodeId),
    /// No tier has a result, or the content of the one that was bound.
    NotFound,
}

pub(crate) type Attempt = Result<Outcome, Failure>;

#[derive(Default)]
pub(super) struct Troubles {
    warnings: BTreeSet<String>,
    pub(super) pull: BTreeSet<String>,
    pub(super) push: BTreeSet<String>,
    pub(super) has_damage: bool,
}

#[derive(Clone, Default)]
pub(super) struct Notes {
    pub(super) reason: Option<String>,
    pub(super) caches: CacheUses,
    pub(super) job: Option<JobReport>,
    /// What a `path` source left out by itself, and why.
    pub(super) dropped: Vec<(PathBuf, String)>,
}

pub(crate) struct Context<'a> {
    pub(super) plan: &'a Plan,
    pub(super) store: &'a Store,
    pub(super) remotes: &'a [Remote],
    pub(super) options: &'a Options,
    pub(super) cancel: &'a Cancel,
    pub(super) on_event: &'a (dyn Fn(Event) + Sync),
    pub(super) host: &'a Host,
    pub(super) fetcher: Fetcher<'a>,
    pub(super) pins: Pins,
    /// What the remotes have answered, so that no key is asked for twice.
    pub(super) asked: Mutex<HashMap<Key, Option<Sealed<BuildResult>>>>,
    troubles: Mutex<Troubles>,
    notes: Mutex<HashMap<NodeId, Notes>>,
    pub(super) unpushed_snapshots: Mutex<Vec<Arc<Sealed<BuildResult>>>>,
    /// The trees that were sent to the remote for jobs.
    pub(super) supplied: Mutex<HashSet<TreeId>>,
    // A run with nothing to do needs none of these.
    pub(super) ids: OnceLock<Ids>,
    pub(super) confinement: OnceLock<Result<Confinement, Failure>>,
    pub(super) pool: OnceLock<Result<Scratch, Failure>>,
    pub(super) preforked_helper: PreforkedHelper,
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
        let (pins, asked, troubles, ids, confinement, pool, system, packages, histories) =
            Default::default();
        let (notes, unpushed_snapshots, preforked_helper, supplied) = Default::default();
        let mut fetcher = Fetcher::new(store, &host.env, &plan.project, options.offline, cancel);
        fetcher.meters = options.meters.clone();
        Self {
            plan,
            store,
            remotes,
            options,
            cancel,
            on_event,
            host,
            fetcher,
            pins,
            asked,
            troubles,
            notes,
            unpushed_snapshots,
            ids,
            confinement,
            pool,
            preforked_helper,
            supplied,
            system,
            packages,
            histories,
        }
    }

    pub(super) fn troubles(&self) -> MutexGuard<'_, Troubles> {
        self.troubles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn warn(&self, warning: String) {
        if self.troubles().warnings.insert(warning.clone()) {
            (self.on_event)(Event::Warning(&warning));
        }
    }

    pub(super) fn system(&self) -> &System {
        self.system.get_or_init(System::examine)
    }

    pub(super) fn resolve_step<'o>(
        &self,
        step: &Step,
        output_of: impl Fn(NodeId) -> &'o Output,
        has_one_id: bool,
    ) -> Result<Resolved<'a>, Failure> {
        let Plan { nodes, toolbox, gpus, .. } = self.plan;
        if let Some(imported) = &step.spec.imported {
            let (derivation, action, tools) = Default::default();
            return Ok(Resolved {
                key: imported.key,
                derivation,
                action,
                tools,
                can_be_built: true,
            });
        }
        let node = self.plan.site_of(step).map(|site| &site.facts);
        let tools = derive::tools_of(step, node.map_or(toolbox, |node| &node.toolbox), &output_of)?;
        let derive = |host: &HostFacts| match &step.part {
            Some(part) => {
                derive::derive_instruction(step, part, nodes, &output_of, host, self.store)
                    .map(|(facts, action)| (facts, Some(action)))
            }
            None => Ok((derive::derive(step, nodes, &output_of, &tools, host), None)),
        };
        let packages = |prefix: Option<&Path>| match prefix {
            Some(prefix) => packages::of_conda_prefix(prefix),
            None => Some(*self.packages.get_or_init(|| packages::of_system(self.host))),
        };
        let (derivation, action) = match node {
            Some(node) => node.for_keys(has_one_id, derive),
            None => derive(&HostFacts {
                arch: machine::ARCH,
                os: &machine::OS_RELEASE,
                has_one_id,
                gpu: gpus.model_and_driver(),
                packages: &packages,
            }),
        }?;
        let lacks_ids = || node.map_or_else(|| *self.ids() == Ids::One, |node| node.has_one_id);
        let can_be_built = has_one_id || !step.runs_in_image() || !lacks_ids();
        Ok(Resolved { key: derivation.key(), derivation, action, tools, can_be_built })
    }

    pub(super) fn history(&self, id: NodeId) -> &History {
        let labels = || self.plan.nodes.iter().map(|node| node.label.clone()).collect::<Vec<_>>();
        &self.histories.get_or_init(|| self.store.histories(&labels()))[id]
    }

    pub(super) fn earlier_trees(&self, id: NodeId) -> Vec<TreeId> {
        self.history(id).similar_trees(&self.plan.nodes[id].label)
    }

    /// What the thread that built a step has to tell.
    pub(super) fn notes(&self) -> MutexGuard<'_, HashMap<NodeId, Notes>> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records an output whose content is in the store.
    pub(super) fn record(
        &self,
        id: NodeId,
        made: Made,
        checkout: &Checkout,
    ) -> Result<Sealed<BuildResult>, Failure> {
        let Made { derivation, output, isolation, time, is_first_hand, provenance } = made;
        let seal = if is_first_hand { Sealed::built_here } else { Sealed::unsigned };
        let result = seal(BuildResult {
            derivation,
            output,
            size: checkout.tree.size(),
            isolation,
            label: self.plan.nodes[id].label.clone(),
            built_at: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64,
            build_millis: time.as_millis() as u64,
            provenance,
        });
        self.store.put_result(&result)?;
        Ok(result)
    }
}

pub(super) struct Made {
    pub(super) derivation: Derivation,
    pub(super) output: Output,
    pub(super) isolation: Isolation,
    pub(super) time: Duration,
    /// It was built or fetched from upstream here, and is not just known from the lock.
    pub(super) is_first_hand: bool,
    pub(super) provenance: Provenance,
}
