//! Finding the earlier result, in the store or on a remote, that a step is compared with.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use mlb_store::{BuildResult, History, InputRef, Key, StepLabel, Tree, TreeId};

use crate::explain::{Archive, Distance};
use crate::key::Fact;
use crate::plan::{NodeId, Plan};
use crate::tiers::{CacheTiers, PastResult};

/// Tells how far a candidate is from the step, reading no more than the archive has.
pub(super) type Measure<'a> = dyn FnMut(&dyn Archive, &BuildResult) -> Distance + 'a;

/// Remembers what it has read, so that to measure a result and then compare with it takes one request.
pub(super) struct EarlierResults<'a> {
    plan: &'a Plan,
    tiers: &'a CacheTiers<'a>,
    results: RefCell<HashMap<Key, Option<PastResult>>>,
    source_listings: RefCell<HashMap<TreeId, Option<Arc<Tree>>>>,
}

/// The best of the candidates so far.
#[derive(Default)]
struct Search {
    nearest: Option<(Distance, PastResult)>,
    tried: HashSet<Key>,
}

impl Search {
    fn is(&self, test: fn(Distance) -> bool) -> bool {
        self.nearest.as_ref().is_some_and(|(distance, _)| test(*distance))
    }
}

impl<'a> EarlierResults<'a> {
    pub(super) fn new(plan: &'a Plan, tiers: &'a CacheTiers<'a>) -> Self {
        Self { plan, tiers, results: RefCell::default(), source_listings: RefCell::default() }
    }

    pub(super) fn get(&self, key: Key) -> Option<PastResult> {
        self.results.borrow_mut().entry(key).or_insert_with(|| self.tiers.past_result(key)).clone()
    }

    pub(super) fn nearest(&self, id: NodeId, measure: &mut Measure) -> Option<PastResult> {
        self.nearest_filed(id, measure).or_else(|| self.replaced_instruction(id))
    }

    pub(super) fn newest(&self, id: NodeId) -> Option<PastResult> {
        self.nearest_filed(id, &mut |_, _| Distance::default())
    }

    /// Among a node's results with the same params, or if it has none, among those with any. Each
    /// walk goes from the newest, and from the store to the remotes.
    fn nearest_filed(&self, id: NodeId, measure: &mut Measure) -> Option<PastResult> {
        let label = &self.plan.nodes[id].label;
        let mut theirs = vec![None; self.tiers.remotes.len()];
        let choices: [fn(&History, &StepLabel) -> Vec<Key>; 2] =
            [History::keys_of, |history, _| history.newest_keys()];
        choices.into_iter().find_map(|keys_in| {
            let mut search = Search::default();
            self.walk(keys_in(self.tiers.history(label), label), &mut search, measure);
            for (remote, history) in self.tiers.remotes.iter().zip(&mut theirs) {
                if !search.is(Distance::is_near_enough) {
                    let read = || remote.history(self.tiers.store, label).unwrap_or_default();
                    self.walk(
                        keys_in(history.get_or_insert_with(read), label),
                        &mut search,
                        measure,
                    );
                }
            }
            search.nearest.map(|(_, past)| past)
        })
    }

    /// Once a result is near enough, only what costs no request may still beat it.
    fn walk(&self, keys: Vec<Key>, search: &mut Search, measure: &mut Measure) {
        for key in keys {
            if search.is(Distance::is_least) || !search.tried.insert(key) {
                continue;
            }
            let at_hand = AtHand(self);
            let (past, archive): (_, &dyn Archive) = match search.is(Distance::is_near_enough) {
                true => (at_hand.stored(key).map(|result| (result, None)), &at_hand),
                false => (self.get(key), self),
            };
            let Some(past) = past else { continue };
            let distance = measure(archive, &past.0);
            if search.nearest.as_ref().is_none_or(|(least, _)| distance < *least) {
                search.nearest = Some((distance, past));
            }
        }
    }

    /// An instruction's results are filed under its text, so an edited one has none. Its predecessor
    /// is found from an unedited instruction below it, by following the bases of that one's last result.
    fn replaced_instruction(&self, id: NodeId) -> Option<PastResult> {
        const MAX_EDITED_IN_A_ROW: usize = 3;
        let nodes = &self.plan.nodes;
        let part = nodes[id].step()?.instruction()?;
        let next = |above: &NodeId| {
            (above + 1..nodes.len()).find(|below| {
                nodes[*below].base() == Some(*above)
                    && nodes[*below].definition == nodes[id].definition
            })
        };
        let mut below = std::iter::successors(next(&id), next).zip(1..=MAX_EDITED_IN_A_ROW);
        let (anchor, distance) =
            below.find_map(|(below, distance)| Some((self.newest(below)?, distance)))?;
        let above = |(result, _): PastResult, _| {
            self.get(result.provenance.inputs.get(Fact::Base.name())?.key?)
        };
        let found = (0..distance).try_fold(anchor, above)?;
        let is_still_there = nodes
            .iter()
            .any(|node| node.recipe == nodes[id].recipe && node.label.step == found.0.label.step);
        let is_alike =
            (found.0.derivation.get(Fact::Instruction.name()) == Some("RUN")) == part.is_run;
        (!is_still_there && is_alike).then_some(found)
    }
}

impl Archive for EarlierResults<'_> {
    fn result(&self, key: Key) -> Option<BuildResult> {
        self.get(key).map(|(result, _)| result)
    }

    fn listing(&self, input: InputRef) -> Option<Arc<Tree>> {
        if input.key.is_some() {
            return self.tiers.listing(input);
        }
        let mut known = self.source_listings.borrow_mut();
        known.entry(input.tree).or_insert_with(|| self.tiers.listing(input)).clone()
    }
}

/// What has been read already, or is in the store.
struct AtHand<'a>(&'a EarlierResults<'a>);

impl AtHand<'_> {
    fn stored(&self, key: Key) -> Option<BuildResult> {
        Some(self.0.tiers.store.result(key).ok()??.record)
    }
}

impl Archive for AtHand<'_> {
    fn result(&self, key: Key) -> Option<BuildResult> {
        let known = self.0.results.borrow().get(&key).cloned().flatten();
        known.map(|(result, _)| result).or_else(|| self.stored(key))
    }

    fn listing(&self, input: InputRef) -> Option<Arc<Tree>> {
        let known = self.0.source_listings.borrow().get(&input.tree).cloned().flatten();
        known.or_else(|| self.0.tiers.store.listing(input.tree).ok()?)
    }
}
