//! Saying why a step runs, by comparing it with the last result that the store or a remote has for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use mlb_store::{History, Output, Provenance};

use crate::explain::{Comparison, Depth, Earlier, Explanation, Version, arguments};
use crate::key::{self, Fact, KeyResolver, KeyedStep};
use crate::options::Mode;
use crate::plan::{NodeId, Plan};
use crate::report::{Status, StepReport};
use crate::scheduler::NodeState;
use crate::tiers::{CacheTiers, PastResult};

const FIRST: &str = "no earlier build is known";

#[derive(Clone, Copy)]
pub(super) struct Explainer<'a> {
    pub(super) plan: &'a Plan,
    pub(super) tiers: &'a CacheTiers<'a>,
    pub(super) keys: KeyResolver<'a>,
    pub(super) mode: Mode,
}

impl Explainer<'_> {
    fn predecessor(&self, id: NodeId) -> Option<PastResult> {
        self.last_result(id).or_else(|| self.replaced_instruction(id))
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
            below.find_map(|(below, distance)| Some((self.last_result(below)?, distance)))?;
        let above = |(result, _): PastResult, _| {
            self.tiers.past_result(result.provenance.inputs.get(Fact::Base.name())?.key?)
        };
        let found = (0..distance).try_fold(anchor, above)?;
        let is_still_there = nodes.iter().any(|node| node.label.step == found.0.label.step);
        let is_alike =
            (found.0.derivation.get(Fact::Instruction.name()) == Some("RUN")) == part.is_run;
        (!is_still_there && is_alike).then_some(found)
    }

    /// A node's last result with the same params, or else with any. The store's comes before a remote's.
    fn last_result(&self, id: NodeId) -> Option<PastResult> {
        let (label, own) =
            (&self.plan.nodes[id].label, self.tiers.history(&self.plan.nodes[id].label));
        let last = |history: &History| self.tiers.past_result(history.last_key(label)?);
        last(own).or_else(|| {
            let theirs = self
                .tiers
                .remotes
                .iter()
                .filter_map(|remote| remote.history(self.tiers.store, label).ok());
            let theirs: Vec<_> = theirs.collect();
            let newest = |history: &History| self.tiers.past_result(history.newest_key()?);
            theirs
                .iter()
                .find_map(last)
                .or_else(|| [own].into_iter().chain(&theirs).find_map(newest))
        })
    }

    /// A step's params and inputs, and its reason if the scheduler knows that.
    pub(super) fn provenance(
        &self,
        id: NodeId,
        keyed: &KeyedStep,
        states: &[NodeState],
    ) -> Provenance {
        let nodes = &self.plan.nodes;
        let inputs = (nodes[id].step().into_iter())
            .flat_map(|step| key::input_facts(step, keyed.action.as_ref(), nodes))
            .filter_map(|(fact, input)| Some((fact, states[input].input_ref()?)));
        Provenance {
            params: nodes[id].shown_params.clone(),
            inputs: inputs.collect(),
            reason: states[id].reason.clone(),
            ..Provenance::default()
        }
    }

    fn compared(
        &self,
        id: NodeId,
        now: Version,
        past: Option<&PastResult>,
        comparison: &mut Comparison,
    ) -> Explanation {
        let node = &self.plan.nodes[id];
        let changes =
            past.map(|(before, _)| comparison.changes(before.into(), now)).unwrap_or_default();
        let part = node.step().and_then(|step| step.instruction());
        Explanation {
            earlier: past.map(|(result, remote)| Earlier {
                key: result.derivation.key(),
                built_at: result.built_at,
                remote: remote.clone(),
            }),
            has_failed: self.tiers.history(&node.label).failed_key(&node.label)
                == Some(now.facts.key()),
            advice: part.map(|part| arguments::advice(part, &changes)).unwrap_or_default(),
            changes,
            awaits: Vec::new(),
        }
    }

    /// Adds why a step that missed has to run, unless that is known already.
    pub(super) fn with_reason(
        &self,
        id: NodeId,
        keyed: &KeyedStep,
        provenance: Provenance,
    ) -> Provenance {
        if provenance.reason.is_some()
            || !matches!(self.mode, Mode::Build | Mode::NoBuild | Mode::DryRun)
        {
            return provenance;
        }
        let now = Version { facts: &keyed.derivation, provenance: &provenance };
        let comparison = &mut Comparison::new(self.tiers, Depth::Short);
        let explanation = self.compared(id, now, self.predecessor(id).as_ref(), comparison);
        let predecessor = explanation.earlier.as_ref().map(|earlier| earlier.key);
        let reason = explanation.in_short().or_else(|| predecessor.is_none().then(|| FIRST.into()));
        Provenance { predecessor, reason, ..provenance }
    }

    /// Says of each step why it would run, or why it did.
    pub(super) fn explain_all(&self, states: &[NodeState], reports: &mut [StepReport]) {
        let comparison = &mut Comparison::new(self.tiers, Depth::Whole);
        // A step that has yet to run stands for its last output, so that what changed in its dependents shows.
        let mut outputs: BTreeMap<NodeId, Output> = BTreeMap::new();
        for (id, (state, report)) in states.iter().zip(reports).enumerate() {
            let binding = state.known_output();
            outputs.extend(binding.map(|binding| (id, binding.output.clone())));
            let node = &self.plan.nodes[id];
            let Some(step) = node.step() else {
                match binding {
                    Some(binding) => comparison
                        .present_pins
                        .extend(binding.pin.iter().map(|pin| (pin.key, pin.derivation.clone()))),
                    None => outputs.extend(self.last_result(id).map(|(past, _)| (id, past.output))),
                }
                continue;
            };
            if let Some(result) = binding.and_then(|binding| binding.result.as_ref()) {
                let provenance = &result.record.provenance;
                let past = provenance.predecessor.and_then(|key| self.tiers.past_result(key));
                let explanation =
                    self.compared(id, (&result.record).into(), past.as_ref(), comparison);
                report.explanation = Some(Explanation { has_failed: false, ..explanation });
                if report.status != Status::Missing {
                    report.reason.clone_from(&provenance.reason);
                }
                continue;
            }
            let past = self.predecessor(id);
            let unknown: Vec<_> =
                node.dependencies().filter(|id| states[*id].known_output().is_none()).collect();
            let keyed = state.keyed.clone().or_else(|| {
                step.keyed_by().all(|id| outputs.contains_key(&id)).then_some(())?;
                let has_one_id =
                    past.as_ref()?.0.derivation.get(Fact::UserIds.name()) == Some(key::ONE_ID);
                self.keys.resolve(step, |id| &outputs[&id], has_one_id).ok().map(Arc::new)
            });
            let mut explanation = keyed.map_or_else(Explanation::default, |keyed| {
                let provenance = self.provenance(id, &keyed, states);
                let mut facts = keyed.derivation.clone();
                let input_facts = key::input_facts(step, keyed.action.as_ref(), &self.plan.nodes);
                for (fact, _) in
                    input_facts.into_iter().filter(|(_, input)| unknown.contains(input))
                {
                    let old = past.as_ref().and_then(|(past, _)| past.derivation.get(&fact));
                    old.into_iter().for_each(|old| facts.set(&fact, old));
                }
                self.compared(
                    id,
                    Version { facts: &facts, provenance: &provenance },
                    past.as_ref(),
                    comparison,
                )
            });
            explanation.awaits =
                unknown.iter().map(|id| self.plan.nodes[*id].title.clone()).collect();
            explanation.awaits.dedup();
            let of_base = || outputs.get(&node.base()?).cloned();
            let stand_in = past.map(|(past, _)| past.output).or_else(of_base);
            outputs.extend(stand_in.map(|output| (id, output)));
            report.explanation = Some(explanation);
        }
    }
}
