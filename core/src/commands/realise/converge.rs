//! Steps need not be reproducible, so a laptop and CI may each have an output for one key, and then
//! share nothing that depends on it. Before a step is built, this asks whether a remote has its result
//! on top of the remote's own outputs for its ancestors.

use std::collections::HashMap;

use mlb_store::Output;

use crate::error::Failure;
use crate::key::KeyResolver;
use crate::plan::NodeId;
use crate::scheduler::{Adoptions, Ancestor};
use crate::tiers::CacheTiers;

/// The results to take in place of this store's own, if that makes `missing` a hit. Otherwise
/// none, since taking them would only cost the results that were built on the store's own.
pub(super) fn converge(
    tiers: &CacheTiers,
    keys: KeyResolver,
    missing: NodeId,
    ancestors: &[Ancestor],
) -> Result<Adoptions, Failure> {
    let (mut outputs, mut adoptions) = (HashMap::new(), Vec::new());
    let step_of = |id: NodeId| keys.plan.nodes[id].step();
    let query_on = |id: NodeId, outputs: &HashMap<NodeId, Output>| {
        let keyed = keys.resolve(step_of(id)?, |id| &outputs[&id], false).ok()?;
        Some(keys.query(step_of(id)?, &keyed))
    };
    for ancestor in ancestors {
        let mut output = ancestor.output.clone();
        match query_on(ancestor.id, &outputs) {
            Some(query) if Some(query.key) != ancestor.key => {
                match tiers.peek_at_remotes(&query)?.or(tiers.stored_result(&query)?) {
                    Some(result) if step_of(ancestor.id).is_some_and(|step| step.spec.cache) => {
                        output = result.record.output
                    }
                    _ => return Ok(Vec::new()),
                }
            }
            Some(query) if ancestor.is_own => {
                if let Some(theirs) =
                    tiers.peek_at_remotes(&query)?.filter(|theirs| theirs.record.output != output)
                {
                    output = theirs.record.output.clone();
                    adoptions.push((ancestor.id, theirs));
                }
            }
            _ => {}
        }
        outputs.insert(ancestor.id, output);
    }
    let query = (!adoptions.is_empty()).then(|| query_on(missing, &outputs)).flatten();
    let Some(hit) = query.map(|query| tiers.peek_at_remotes(&query)).transpose()?.flatten() else {
        return Ok(Vec::new());
    };
    for result in adoptions.iter().map(|(_, result)| result).chain([&hit]) {
        if !tiers.is_on_a_remote(result.record.output.own.tree)? {
            return Ok(Vec::new());
        }
    }
    Ok(adoptions)
}
