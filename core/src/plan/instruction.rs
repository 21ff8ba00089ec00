//! A step that is one instruction of a Dockerfile.

use std::collections::BTreeMap;
use std::sync::Arc;

use mlb_fetchers::ImageConfig;
use mlb_store::Output;

use super::NodeId;
use crate::dockerfile::Arguments;
use crate::dockerfile::action::{Action, Origin};
use crate::dockerfile::instruction::Instruction;
use crate::dockerfile::state::State;
use crate::error::Failure;

pub(crate) const DOCKERIGNORE: &str = ".dockerignore";

/// The instructions of a stage, after those of the stages that it is built `FROM`.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Chain {
    pub(crate) arguments: Arc<Arguments>,
    /// The image at the bottom, unless that is `scratch`.
    pub(crate) base: Option<NodeId>,
    pub(crate) base_name: String,
    /// A job on a cluster gets only the resulting action, and not these.
    #[serde(skip)]
    pub(crate) instructions: Vec<Arc<Instruction>>,
}

/// Where a `COPY`, `ADD` or bind mount takes its files from.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Reading {
    pub(crate) node: NodeId,
    /// If the build context is a source or step: its folder there. `.dockerignore` is not yet applied.
    pub(crate) context_at: Option<String>,
    /// The text of `Dockerfile.dockerignore`, which replaces the context's `.dockerignore`.
    pub(crate) own_ignore: Option<String>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Part {
    pub(crate) chain: Arc<Chain>,
    /// How many of the chain's instructions lead here. The last is this part's own, unless it `closes`.
    pub(crate) len: usize,
    /// This part is no instruction, and only gives the stage its config. That comes last, so that
    /// a `RUN` does not depend on a `LABEL` above it.
    pub(crate) closes: bool,
    /// This part's output is the finished image.
    pub(crate) is_last: bool,
    #[serde(serialize_with = "as_pairs", deserialize_with = "from_pairs")]
    pub(crate) origins: BTreeMap<Origin, Reading>,
    pub(crate) is_run: bool,
}

/// The keys of a map in JSON can only be text.
fn as_pairs<S: serde::Serializer>(
    origins: &BTreeMap<Origin, Reading>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(origins)
}

fn from_pairs<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<Origin, Reading>, D::Error> {
    serde::Deserialize::deserialize(deserializer).map(|pairs: Vec<_>| pairs.into_iter().collect())
}

impl Part {
    pub(crate) fn summary(&self) -> Option<&str> {
        Some(&*self.chain.instructions.get(self.len - 1).filter(|_| !self.closes)?.summary)
    }

    /// What the instruction does, with its variables expanded. That needs the base image's config.
    pub(crate) fn action<'o>(
        &self,
        output_of: impl Fn(NodeId) -> &'o Output,
    ) -> Result<Action, Failure> {
        let base = self.chain.base.and_then(|base| ImageConfig::of(&output_of(base).own));
        let mut state = State::new(&self.chain.arguments, Some(base.unwrap_or_default()));
        let mut action = None;
        for instruction in &self.chain.instructions[..self.len] {
            action = (state.apply(instruction)).map_err(|diagnostic| {
                Failure::new(format!(
                    "line {}: {}; {}",
                    instruction.line, diagnostic.message, diagnostic.remedy
                ))
            })?;
        }
        let action = action.filter(|_| !self.closes).unwrap_or_else(|| state.configure());
        if action.reads().iter().any(|(origin, _)| !self.origins.contains_key(origin)) {
            return Err(Failure::new(
                "what it reads depends on a variable of the base image; set that with ARG or ENV",
            ));
        }
        Ok(action)
    }
}
