//! Steps need not be reproducible, so a laptop and CI may each have an output for one key, and then
//! share nothing that depends on it. Before a step is built, this asks whether a remote has its result
//! on top of the remote's own outputs for its ancestors.

use mlb_store::{BuildResult, Output, Sealed};

use super::context::Context;
use crate::Failure;
use crate::plan::NodeId;

/// An ancestor as this run has it.
pub(super) struct Ancestor {
    pub(super) id: NodeId,
    pub(super) output: Output,
    pub(super) key: Option<mlb_store::Key>,
    /// An earlier run in this store built it.
    pub(super) is_own: bool,
}

pub(super) type Adoptions = Vec<(NodeId, Sealed<BuildResult>)>;

impl Context<'_> {
    /// The results to take in place of this store's own, if that makes `missing` a hit. Otherwise
    /// none, since taking them would only cost the results that were built on the store's own.
    pub(super) fn converge(
        &self,
        missing: NodeId,
        ancestors: &[Ancestor],
    ) -> Result<Adoptions, Failure> {
        let mut outputs: Vec<Option<Output>> = vec![None; self.plan.nodes.len()];
        let mut adoptions = Vec::new();
        let key_on = |id: NodeId, outputs: &[Option<Output>]| {
            let step = self.plan.nodes[id].step()?;
            let output_of = |id: NodeId| outputs[id].as_ref().expect("ancestors come in order");
            Some(self.resolve_step(step, output_of, false).ok()?.key)
        };
        for ancestor in ancestors {
            let mut output = ancestor.output.clone();
            match key_on(ancestor.id, &outputs) {
                Some(key) if Some(key) != ancestor.key => {
                    match self.peek_at_remotes(key)?.or(self.store.result(key)?) {
                        Some(result)
                            if self.plan.nodes[ancestor.id]
                                .step()
                                .is_some_and(|step| step.spec.cache) =>
                        {
                            output = result.record.output
                        }
                        _ => return Ok(Vec::new()),
                    }
                }
                Some(key) if ancestor.is_own => {
                    if let Some(theirs) =
                        self.peek_at_remotes(key)?.filter(|theirs| theirs.record.output != output)
                    {
                        output = theirs.record.output.clone();
                        adoptions.push((ancestor.id, theirs));
                    }
                }
                _ => {}
            }
            outputs[ancestor.id] = Some(output);
        }
        let key = key_on(missing, &outputs).filter(|_| !adoptions.is_empty());
        let Some(hit) = key.map(|key| self.peek_at_remotes(key)).transpose()?.flatten() else {
            return Ok(Vec::new());
        };
        for result in adoptions.iter().map(|(_, result)| result).chain([&hit]) {
            if !self.is_on_a_remote(result.record.output.own.tree)? {
                return Ok(Vec::new());
            }
        }
        Ok(adoptions)
    }
}
