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

pub(crate) const DOCKERIGNORE: &str = ".dockerignore";

/// A stage, with the stages that it stands on.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Chain {
    pub(crate) arguments: Arc<Arguments>,
    /// The image at the bottom, unless that is `scratch`.
    pub(crate) base: Option<NodeId>,
    pub(crate) base_name: String,
    /// A job gets none, but their action.
    #[serde(skip)]
    pub(crate) instructions: Vec<Arc<Instruction>>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Reading {
    pub(crate) node: NodeId,
    /// For a context that is a source or step: its folder there, whose `.dockerignore` has yet to be applied.
    pub(crate) context_at: Option<String>,
    /// In place of that, the text of the one beside the Dockerfile.
    pub(crate) own_ignore: Option<String>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Part {
    pub(crate) chain: Arc<Chain>,
    /// How many of the chain's instructions lead here. The last is its own, unless it `closes`.
    pub(crate) len: usize,
    /// It gives the stage its config. Only then does a `RUN` not depend on a `LABEL` above it.
    pub(crate) closes: bool,
    /// Its output is the image, and so has the config.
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

    /// Its variables are known only once the base image is.
    pub(crate) fn action<'o>(
        &self,
        output_of: impl Fn(NodeId) -> &'o Output,
    ) -> Result<Action, String> {
        let base = self.chain.base.and_then(|base| ImageConfig::of(&output_of(base).own));
        let mut state = State::new(&self.chain.arguments, Some(base.unwrap_or_default()));
        let mut action = None;
        for instruction in &self.chain.instructions[..self.len] {
            action = (state.apply(instruction)).map_err(|diagnostic| {
                format!("line {}: {}; {}", instruction.line, diagnostic.message, diagnostic.remedy)
            })?;
        }
        let action = action.filter(|_| !self.closes).unwrap_or_else(|| state.configure());
        if action.reads().iter().any(|(origin, _)| !self.origins.contains_key(origin)) {
            return Err(
                "what it reads depends on a variable of the base image; set that with ARG or ENV"
                    .into(),
            );
        }
        Ok(action)
    }
}
