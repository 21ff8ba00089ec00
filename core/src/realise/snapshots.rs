//! The snapshots of folder caches. Each is a result that the next one replaces, so they share
//! transfer, signing and garbage collection with steps.

use std::sync::{Arc, PoisonError};

use mlb_store::{
    BuildResult, CacheSettings, Checkout, Derivation, Direction, FileId, Output, PlacedTree,
    Presence, Sealed, StepLabel,
};

use super::context::Context;
use crate::Failure;
use crate::build::Snapshots;
use crate::sandbox::Confinement;

fn name_of(cache: &Derivation) -> String {
    format!("cache {}", cache.cache_name().unwrap_or_default())
}

impl Context<'_> {
    /// Whether some tier has it whole. Nothing is downloaded.
    pub(super) fn has_snapshot(&self, cache: &Derivation) -> Result<bool, Failure> {
        let tree = |result: Sealed<BuildResult>| result.record.output.own.tree;
        if let Some(own) = self.store.result(cache.key())?.map(tree)
            && matches!(self.store.checkout(own)?, Presence::Whole(_))
        {
            return Ok(true);
        }
        self.peek_at_remotes(cache.key())?
            .map_or(Ok(false), |theirs| self.is_on_a_remote(tree(theirs)))
    }
}

impl Snapshots for Context<'_> {
    /// This store's own comes first, since it fits what was built here last.
    fn find(&self, cache: &Derivation) -> Result<Option<Checkout>, Failure> {
        if let Some(result) = self.store.result(cache.key())?
            && let Presence::Whole(checkout) = self.store.checkout(result.record.output.own.tree)?
        {
            return Ok(Some(checkout));
        }
        for remote in self.remotes {
            if let Some(result) = self.or_miss(remote.result(self.store, cache.key()))?
                && let Some(checkout) = self.or_miss(remote.pull(
                    self.store,
                    result.record.output.own.tree,
                    &[],
                    &self.options.meters.add(Direction::Down, &name_of(cache)),
                    self.cancel,
                ))?
            {
                return Ok(Some(checkout));
            }
        }
        Ok(None)
    }

    fn keep(
        &self,
        cache: &Derivation,
        snapshot: &Checkout,
        confinement: Confinement,
        settings: &CacheSettings,
    ) -> Result<(), Failure> {
        let own = PlacedTree { tree: snapshot.tree.id(), place: String::new(), image_config: None };
        let project = self.plan.nodes[0].label.project.clone();
        let result = Sealed::built_here(BuildResult {
            derivation: cache.clone(),
            output: Output { own, runtime: Default::default(), linked_tools: Vec::new() },
            size: snapshot.tree.size(),
            isolation: confinement.into(),
            label: StepLabel {
                project,
                step: name_of(cache),
                variant: FileId::of(cache.key().to_string().as_bytes()),
            },
            built_at: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64,
            build_millis: 0,
            provenance: Default::default(),
        });
        self.store.put_result(&result)?;
        let mut unpushed = self.unpushed_snapshots.lock().unwrap_or_else(PoisonError::into_inner);
        unpushed.extend((!settings.is_private).then(|| Arc::new(result)));
        Ok(())
    }
}
