//! Getting sources into the store: snapshots of `path` sources, and pins and downloads of all others.

mod lists;
mod lock;
mod path;
mod pinned;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use mlb_fetchers::{Entry, Fetcher, ImageConfig, Sandbox, Upstream};
use mlb_store::{Output, PlacedTree, Store, Traffic, TreeId};
use parking_lot::Mutex;

use crate::host::Host;
use crate::options::Options;
use crate::plan::locking::Locking;
use crate::plan::{NodeId, Plan, PlannedRecipe};
use crate::report::Reporter;
use crate::tiers::CacheTiers;

pub(crate) struct SourceResolver<'a> {
    plan: &'a Plan,
    store: &'a Store,
    tiers: &'a CacheTiers<'a>,
    options: &'a Options,
    reporter: &'a Reporter<'a>,
    /// For all that concerns no source of a recipe.
    pub(crate) fetcher: Fetcher<'a>,
    /// For the sources of each of the plan's recipes.
    fetchers: Vec<Fetcher<'a>>,
    findings: Mutex<Findings>,
}

/// What this run has learnt of its sources.
#[derive(Default)]
struct Findings {
    /// The pins that it has made or confirmed.
    pins: Vec<(NodeId, Entry)>,
    /// The names for which `--locked` has kept it from changing the lock.
    stale_pins: BTreeSet<String>,
    /// The sources that steps install, as they were read.
    lists: HashMap<NodeId, Arc<Upstream>>,
    /// The paths that mlb's own rules left out of each `path` source, each with the reason.
    dropped: HashMap<NodeId, Vec<(PathBuf, String)>>,
}

impl<'a> SourceResolver<'a> {
    pub(crate) fn new(
        plan: &'a Plan,
        tiers: &'a CacheTiers,
        (host, sandbox): (&'a Host, &'a dyn Sandbox),
        options: &'a Options,
        reporter: &'a Reporter,
    ) -> Self {
        let store = tiers.store;
        let mut fetcher =
            Fetcher::new(store, &host.env, &plan.project, options.offline, tiers.cancel);
        fetcher.meters = options.meters.clone();
        fetcher.sandbox = Some(sandbox);
        let for_recipe = |recipe: &'a PlannedRecipe| {
            let mut own = fetcher.clone();
            own.project = &recipe.folder;
            own.leave_out = plan.left_out.iter().chain([&recipe.file]).cloned().collect();
            own
        };
        let (fetchers, findings) =
            (plan.recipes.iter().map(for_recipe).collect(), Mutex::default());
        Self { plan, store, tiers, options, reporter, fetcher, fetchers, findings }
    }

    fn fetcher_of(&self, id: NodeId) -> &Fetcher<'a> {
        &self.fetchers[self.plan.nodes[id].recipe]
    }

    fn locking_of(&self, id: NodeId) -> &'a Locking {
        &self.plan.recipe_of(id).locking
    }

    pub(crate) fn stale_pins(&self) -> BTreeSet<String> {
        self.findings.lock().stale_pins.clone()
    }

    /// What has been downloaded from the sources' own servers.
    pub(crate) fn traffic(&self) -> Traffic {
        self.fetcher.traffic()
    }

    fn output(&self, id: NodeId, tree: TreeId, config: Option<&ImageConfig>) -> Output {
        let image_config = config.map(ImageConfig::members);
        let own = PlacedTree { tree, place: self.plan.nodes[id].place.clone(), image_config };
        Output { own, runtime: BTreeMap::new(), linked_tools: Vec::new() }
    }
}
