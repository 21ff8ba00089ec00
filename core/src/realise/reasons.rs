//! Finding the result that a step is compared with, in the store or on a remote.

use std::collections::BTreeMap;
use std::sync::Arc;

use mlb_store::{BuildResult, History, InputRef, Key, Output, Provenance, Tree, TreeId};

use super::context::Context;
use super::state::{Resolved, State};
use super::{Mode, Status, StepReport};
use crate::derive;
use crate::explain::{Archive, Comparison, Depth, Earlier, Explanation, Files, Version, arguments};
use crate::plan::NodeId;

const FIRST: &str = "no earlier build is known";

/// A remote's trouble is told where results are looked up, and here only costs a reason.
impl Archive for Context<'_> {
    fn result(&self, key: Key) -> Option<BuildResult> {
        self.past_result(key).map(|(result, _)| result)
    }

    fn listing(&self, InputRef { tree, key }: InputRef) -> Option<Arc<Tree>> {
        self.store.listing(tree).ok().flatten().or_else(|| {
            self.remotes.iter().find_map(|remote| match key {
                Some(_) => remote.listing(self.store, tree).ok()?,
                None => remote.source_listing(tree).ok()?,
            })
        })
    }
}

/// With the name of its remote, unless the store has it.
type Past = (BuildResult, Option<String>);

impl Context<'_> {
    pub(super) fn past_result(&self, key: Key) -> Option<Past> {
        let local = self.store.result(key).ok().flatten().map(|result| (result.record, None));
        local.or_else(|| {
            self.remotes.iter().find_map(|remote| {
                Some((remote.past_result(self.store, key).ok()??.record, Some(remote.name())))
            })
        })
    }

    fn predecessor(&self, id: NodeId) -> Option<Past> {
        self.last_result(id).or_else(|| self.replaced_instruction(id))
    }

    /// An instruction is known by its text. So one that was edited is found from one below it that was
    /// not, by going up from that one's last result.
    fn replaced_instruction(&self, id: NodeId) -> Option<Past> {
        const MAX_EDITED_IN_A_ROW: usize = 3;
        let nodes = &self.plan.nodes;
        let part = nodes[id].step()?.part.as_ref()?;
        let next = |above: &NodeId| {
            (above + 1..nodes.len()).find(|below| {
                nodes[*below].base() == Some(*above)
                    && nodes[*below].definition == nodes[id].definition
            })
        };
        let mut below = std::iter::successors(next(&id), next).zip(1..=MAX_EDITED_IN_A_ROW);
        let (anchor, distance) =
            below.find_map(|(below, distance)| Some((self.last_result(below)?, distance)))?;
        let above =
            |(result, _): Past, _| self.past_result(result.provenance.inputs.get("base")?.key?);
        let found = (0..distance).try_fold(anchor, above)?;
        let is_still_there = nodes.iter().any(|node| node.label.step == found.0.label.step);
        let is_alike = (found.0.derivation.get("instruction") == Some("RUN")) == part.is_run;
        (!is_still_there && is_alike).then_some(found)
    }

    /// With the same params, or else with any; the store's before a remote's.
    fn last_result(&self, id: NodeId) -> Option<Past> {
        let (label, own) = (&self.plan.nodes[id].label, self.history(id));
        let last = |history: &History| self.past_result(history.last_key(label)?);
        last(own).or_else(|| {
            let theirs =
                self.remotes.iter().filter_map(|remote| remote.history(self.store, label).ok());
            let theirs: Vec<_> = theirs.collect();
            let newest = |history: &History| self.past_result(history.newest_key()?);
            theirs
                .iter()
                .find_map(last)
                .or_else(|| [own].into_iter().chain(&theirs).find_map(newest))
        })
    }

    /// Its params and inputs. `supply_of` gives `None` for an input that is not known yet.
    pub(super) fn provenance(
        &self,
        id: NodeId,
        resolved: &Resolved,
        supply_of: impl Fn(NodeId) -> Option<InputRef>,
    ) -> Provenance {
        let nodes = &self.plan.nodes;
        let inputs = (nodes[id].step().into_iter())
            .flat_map(|step| derive::input_facts(step, resolved.action.as_ref(), nodes))
            .filter_map(|(fact, input)| Some((fact, supply_of(input)?)));
        Provenance {
            params: nodes[id].shown_params.clone(),
            inputs: inputs.collect(),
            ..Provenance::default()
        }
    }

    fn compared(
        &self,
        id: NodeId,
        now: Version,
        past: Option<&Past>,
        comparison: &mut Comparison,
    ) -> Explanation {
        let node = &self.plan.nodes[id];
        let changes =
            past.map(|(before, _)| comparison.changes(before.into(), now)).unwrap_or_default();
        let part = node.step().and_then(|step| step.part.as_ref());
        Explanation {
            earlier: past.map(|(result, remote)| Earlier {
                key: result.derivation.key(),
                built_at: result.built_at,
                remote: remote.clone(),
            }),
            has_failed: self.history(id).failed_key(&node.label) == Some(now.facts.key()),
            advice: part.map(|part| arguments::advice(part, &changes)).unwrap_or_default(),
            changes,
            awaits: Vec::new(),
        }
    }

    /// Adds why a step that missed has to run, unless the scheduler has `known` that.
    pub(super) fn with_reason(
        &self,
        id: NodeId,
        resolved: &Resolved,
        provenance: Provenance,
        known: Option<String>,
    ) -> Provenance {
        if known.is_some()
            || !matches!(self.options.mode, Mode::Build | Mode::NoBuild | Mode::DryRun)
        {
            return Provenance { reason: known, ..provenance };
        }
        let now = Version { facts: &resolved.derivation, provenance: &provenance };
        let comparison = &mut Comparison::new(self, Depth::Short);
        let explanation = self.compared(id, now, self.predecessor(id).as_ref(), comparison);
        let predecessor = explanation.earlier.as_ref().map(|earlier| earlier.key);
        let reason = explanation.in_short().or_else(|| predecessor.is_none().then(|| FIRST.into()));
        Provenance { predecessor, reason, ..provenance }
    }

    pub(super) fn differing_files(&self, before: TreeId, now: TreeId, key: Option<Key>) -> Files {
        let [before, now] = [before, now].map(|tree| self.listing(InputRef { tree, key }));
        Files::of(before.zip(now).map(|(before, now)| now.differences(&before)).unwrap_or_default())
    }

    /// Says of each step why it would run, or why it did.
    pub(super) fn explain_all(&self, states: &[State], reports: &mut [StepReport]) {
        let comparison = &mut Comparison::new(self, Depth::Whole);
        // A step that has yet to run stands for its last output, so that what changed in its dependents shows.
        let mut outputs: BTreeMap<NodeId, Output> = BTreeMap::new();
        for (id, (state, report)) in states.iter().zip(reports).enumerate() {
            let binding = state.binding.as_ref().filter(|_| state.has_output());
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
                let past = provenance.predecessor.and_then(|key| self.past_result(key));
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
                node.dependencies().filter(|id| !states[*id].has_output()).collect();
            let resolved = state.resolved.clone().or_else(|| {
                step.keyed_by().all(|id| outputs.contains_key(&id)).then_some(())?;
                let has_one_id =
                    past.as_ref()?.0.derivation.get(derive::USER_IDS) == Some(derive::ONE_ID);
                self.resolve_step(step, |id| &outputs[&id], has_one_id).ok().map(Arc::new)
            });
            let mut explanation = resolved.map_or_else(Explanation::default, |resolved| {
                let provenance = self.provenance(id, &resolved, |id| states[id].supply());
                let mut facts = resolved.derivation.clone();
                let input_facts =
                    derive::input_facts(step, resolved.action.as_ref(), &self.plan.nodes);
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
            explanation.awaits = unknown.iter().map(|id| self.plan.nodes[*id].title()).collect();
            explanation.awaits.dedup();
            let of_base = || outputs.get(&node.base()?).cloned();
            let stand_in = past.map(|(past, _)| past.output).or_else(of_base);
            outputs.extend(stand_in.map(|output| (id, output)));
            report.explanation = Some(explanation);
        }
    }
}
