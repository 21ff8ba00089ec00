//! Finding and recording the results that an environment is made of.

use std::collections::BTreeMap;
use std::sync::Arc;

use mlb_store::{
    BuildResult, Checkout, Derivation, FileId, InputRef, Isolation, Output, PlacedTree, Sealed,
    StepLabel, now_seconds,
};

use super::Installer;
use crate::error::Failure;
use crate::key::{Fact, INSTALL_RULES, Query};
use crate::report::Status;
use crate::tiers::{Binding, Content, PACKAGES_AT_ONCE, Reach, Subject};

/// How many parts are asked for at once.
const LOOKUPS: usize = 16;

#[derive(Clone)]
pub(super) struct Part {
    pub(super) result: Arc<Sealed<BuildResult>>,
    pub(super) checkout: Checkout,
    pub(super) status: Status,
}

impl Part {
    /// It is `None` unless the binding has a result, and its files.
    pub(super) fn of(Binding { result, checkout, status, .. }: Binding) -> Option<Self> {
        Some(Self { result: result?, checkout: checkout?, status })
    }

    pub(super) fn reference(&self) -> InputRef {
        InputRef { tree: self.checkout.tree.id(), key: Some(self.result.record.derivation.key()) }
    }
}

/// A part that depends on no recipe and no machine, and so serves every project.
pub(super) struct SharedPart {
    facts: Derivation,
    subject: Subject,
}

impl SharedPart {
    /// `kind` says what is made of the package, and `input` identifies all that it is made from.
    pub(super) fn new(project: &str, kind: &str, input: String) -> Self {
        let mut facts = Derivation::default();
        facts.set(Fact::Rules, format!("install {INSTALL_RULES}"));
        facts.set(Fact::Package.of(kind), input);
        // All versions of a project share a label, so that a new one is sent as a change to the last.
        let label = StepLabel {
            project: "packages".into(),
            step: project.into(),
            variant: FileId::of(kind.as_bytes()),
        };
        Self { facts, subject: Subject { title: project.into(), label } }
    }
}

impl Installer<'_> {
    fn with_files(
        &self,
        subject: &Subject,
        binding: &Option<Binding>,
    ) -> Result<Option<Part>, Failure> {
        let content =
            binding.as_ref().map(|binding| self.tiers.fetch(subject, binding, None, Reach::Here));
        Ok(if let Some(Content::Here(binding)) = content.transpose()? {
            Part::of(binding)
        } else {
            None
        })
    }

    /// A part from the store or a remote.
    pub(super) fn find(&self, subject: &Subject, query: &Query) -> Result<Option<Part>, Failure> {
        self.with_files(subject, &self.tiers.result_from_any(query)?)
    }

    /// For a part that is quicker to make than to download.
    pub(super) fn find_in_store(&self, part: &SharedPart) -> Result<Option<Part>, Failure> {
        Ok(self.tiers.whole_result(&part.facts.key().into())?.and_then(Part::of))
    }

    pub(super) fn find_all(&self, wanted: &[SharedPart]) -> Result<Vec<Option<Part>>, Failure> {
        let threads = if self.tiers.remotes.is_empty() { 1 } else { LOOKUPS };
        let results = mlb_store::in_parallel(threads, wanted, |(): &mut (), part| {
            self.tiers.result_from_any(&part.facts.key().into())
        })?;
        let found = Vec::from_iter(wanted.iter().zip(results));
        mlb_store::in_parallel(PACKAGES_AT_ONCE, &found, |(): &mut (), (part, result)| {
            self.with_files(&part.subject, result)
        })
    }

    /// Records a part that this run has made.
    pub(super) fn keep(
        &self,
        part: &SharedPart,
        checkout: Checkout,
        isolation: Isolation,
    ) -> Result<Part, Failure> {
        let own = PlacedTree { tree: checkout.tree.id(), place: String::new(), image_config: None };
        let result = Sealed::built_here(BuildResult {
            derivation: part.facts.clone(),
            output: Output { own, runtime: BTreeMap::new(), linked_tools: Vec::new() },
            size: checkout.tree.size(),
            isolation,
            label: part.subject.label.clone(),
            built_at: now_seconds(),
            build_millis: 0,
            provenance: Default::default(),
        });
        self.tiers.store.put_result(&result)?;
        Ok(Part { result: Arc::new(result), checkout, status: Status::Built })
    }
}
