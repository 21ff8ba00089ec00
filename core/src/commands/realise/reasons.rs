//! Saying why a step runs, by comparing it with its nearest earlier result.

use std::collections::BTreeMap;
use std::sync::Arc;

use mlb_store::{BuildResult, Derivation, Output, Provenance};

use super::earlier::EarlierResults;
use crate::explain::{
    Comparison, Depth, Distance, Earlier, Explanation, Ruler, Version, arguments, host,
};
use crate::key::{self, Fact, KeyResolver, KeyedStep};
use crate::options::Mode;
use crate::plan::{NodeId, Plan, Step};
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
    /// The result that a step which missed is compared with.
    fn nearest(
        &self,
        id: NodeId,
        (step, keyed, provenance): (&Step, &KeyedStep, &Provenance),
        earlier: &EarlierResults,
    ) -> Option<PastResult> {
        let mut ruler = Ruler::default();
        earlier.nearest(id, &mut |archive, past| {
            let facts = &self.present_facts(step, keyed, past);
            ruler.distance(archive, past.into(), Version { facts, provenance })
        })
    }

    /// A step's declared facts, with the present states of all that an earlier result used of the host.
    fn present_facts(&self, step: &Step, keyed: &KeyedStep, past: &BuildResult) -> Derivation {
        let present = self.keys.present_states(step, keyed, &past.derivation.host_use());
        keyed.derivation.clone().with_use(&present)
    }

    /// Compares a step that missed with `past`. The facts in `unknown` are taken to be unchanged.
    fn explain_miss(
        &self,
        id: NodeId,
        (step, keyed, provenance): (&Step, &KeyedStep, &Provenance),
        unknown: &[String],
        past: Option<&PastResult>,
        comparison: &mut Comparison,
    ) -> Explanation {
        let (mut facts, mut provenance) = (keyed.derivation.clone(), provenance.clone());
        if let Some((past, _)) = past {
            facts = self.present_facts(step, keyed, past);
            for fact in unknown {
                past.derivation.get(fact).into_iter().for_each(|old| facts.set(fact, old));
            }
            // This machine's packages say nothing of a cluster's nodes.
            if self.plan.site_of(step).is_none() && facts.used().ne(past.derivation.used()) {
                provenance.packages = self.keys.host.packages_of(&facts.host_use());
            }
        }
        let label = &self.plan.nodes[id].label;
        let has_failed =
            self.tiers.history(label).failed_key(label) == Some(facts.declared().key());
        let now = Version { facts: &facts, provenance: &provenance };
        Explanation { has_failed, ..self.compared(id, now, past, comparison) }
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
            advice: part.map(|part| arguments::advice(part, &changes)).unwrap_or_default(),
            changes,
            ..Explanation::default()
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
        let Some(step) = self.plan.nodes[id].step() else { return provenance };
        let (now, earlier) =
            ((step, keyed, &provenance), &EarlierResults::new(self.plan, self.tiers));
        let comparison = &mut Comparison::new(earlier, &self.keys.host.owners, Depth::Short);
        let past = self.nearest(id, now, earlier);
        let explanation = self.explain_miss(id, now, &[], past.as_ref(), comparison);
        let predecessor = explanation.earlier.as_ref().map(|earlier| earlier.key);
        let reason = explanation.in_short().or_else(|| predecessor.is_none().then(|| FIRST.into()));
        Provenance { predecessor, reason, ..provenance }
    }

    /// Says of each step why it would run, or why it did.
    pub(super) fn explain_all(
        &self,
        states: &[NodeState],
        list_host_use: bool,
        reports: &mut [StepReport],
    ) {
        let (earlier, owners) =
            (&EarlierResults::new(self.plan, self.tiers), &self.keys.host.owners);
        let comparison = &mut Comparison::new(earlier, owners, Depth::Whole);
        // A step that has yet to run stands for its earlier output, so that what changed in its dependents shows.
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
                    None => outputs.extend(earlier.newest(id).map(|(past, _)| (id, past.output))),
                }
                continue;
            };
            if let Some(result) = binding.and_then(|binding| binding.result.as_ref()) {
                let provenance = &result.record.provenance;
                let past = provenance.predecessor.and_then(|key| earlier.get(key));
                let explanation =
                    self.compared(id, (&result.record).into(), past.as_ref(), comparison);
                let host = list_host_use.then(|| host::dependencies(owners, &result.record));
                report.explanation = Some(Explanation { host, ..explanation });
                if report.status != Status::Missing {
                    report.reason.clone_from(&provenance.reason);
                }
                continue;
            }
            let newest = || earlier.nearest(id, &mut |_, _| Distance::default());
            let unknown: Vec<_> =
                node.dependencies().filter(|id| states[*id].known_output().is_none()).collect();
            let keyed = state.keyed.clone().or_else(|| {
                step.keyed_by().all(|id| outputs.contains_key(&id)).then_some(())?;
                let has_one_id =
                    newest()?.0.derivation.get(Fact::UserIds.name()) == Some(key::ONE_ID);
                self.keys.resolve(step, |id| &outputs[&id], has_one_id).ok().map(Arc::new)
            });
            let (past, mut explanation) = match keyed {
                Some(keyed) => {
                    let now = (step, &*keyed, &self.provenance(id, &keyed, states));
                    let inputs = key::input_facts(step, keyed.action.as_ref(), &self.plan.nodes);
                    let awaited = inputs.into_iter().filter(|(_, input)| unknown.contains(input));
                    let awaited: Vec<_> = awaited.map(|(fact, _)| fact).collect();
                    let past = self.nearest(id, now, earlier);
                    let explanation =
                        self.explain_miss(id, now, &awaited, past.as_ref(), comparison);
                    (past, explanation)
                }
                None => (newest(), Explanation::default()),
            };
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
