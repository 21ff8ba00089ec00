//! Running a step and recording its result.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use mlb_store::{Checkout, Isolation, Key, Output, PlacedTree, Presence};

use super::Status;
use super::context::{Attempt, Context, Made, Outcome};
use super::state::{Binding, Resolved};
use crate::Failure;
use crate::build::{Job, Share};
use crate::plan::{NodeId, Step};

/// What a step's script needs of the rest of the graph.
pub(super) struct Materials {
    pub(super) base: Option<Checkout>,
    pub(super) inputs: Vec<(String, Checkout)>,
    pub(super) runtime: BTreeMap<String, PlacedTree>,
}

impl Context<'_> {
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
        if step.spec.network && self.options.offline {
            return Err(Failure::new(
                "it has to run, and needs the network; run without --offline",
            ));
        }
        let Materials { base, inputs, runtime } = materials;
        let similar = self
            .earlier_trees(id)
            .into_iter()
            .chain(inputs.iter().map(|(_, input)| input.tree.id()))
            .collect();
        let started = Instant::now();
        let job = Job {
            name: &self.plan.nodes[id].name,
            step,
            key: resolved.key,
            base,
            inputs,
            tools: &resolved.tools,
            similar,
            share,
            project: &self.plan.project,
            system: self.system(),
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
        // An uncached step's result is never a hit. It lets `cache push` and `log` find its dependents.
        let made = Made {
            derivation: resolved.derivation.clone(),
            output: output.clone(),
            isolation: Isolation::Namespaces,
            time: started.elapsed(),
            is_first_hand: true,
        };
        let result = Some(Arc::new(self.record(id, made, &checkout)?)).filter(|_| step.spec.cache);
        Ok(Outcome::Bound(Binding {
            output,
            result,
            pin: None,
            checkout: Some(checkout),
            status: Status::Built,
        }))
    }
}
