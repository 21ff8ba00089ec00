//! What a step needs of the rest of the graph.

use std::collections::{BTreeMap, HashMap};

use mlb_fetchers::ImageConfig;
use mlb_store::{Checkout, Key, Output, PlacedTree, TreeId};
use serde::{Deserialize, Serialize};

use crate::plan::view::place_as_input;
use crate::plan::{Node, NodeId, Step};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Input<T> {
    pub(crate) id: NodeId,
    pub(crate) place: String,
    pub(crate) is_image: bool,
    /// The step's base, or one below that, was built with this input too.
    pub(crate) is_known_to_base: bool,
    pub(crate) checkout: T,
}

/// `T` stands for a tree: its checkout, or its id where it may be on another machine.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ResolvedInputs<T = Checkout> {
    pub(crate) base: Option<T>,
    pub(crate) root: Option<T>,
    /// Those that are visible.
    pub(crate) inputs: Vec<Input<T>>,
    pub(crate) runtime: BTreeMap<String, PlacedTree>,
    /// Of all that its key needs, by their labels.
    pub(crate) outputs: BTreeMap<String, Output>,
    pub(crate) base_output: Option<PlacedTree>,
    /// Of the image that it runs in.
    pub(crate) config: ImageConfig,
    /// For each cache mount of a `RUN`, the key of the last `RUN` above it that writes there.
    pub(crate) cache_writers: BTreeMap<String, Key>,
}

impl ResolvedInputs<TreeId> {
    pub(crate) fn trees(&self) -> Vec<TreeId> {
        let inputs = self.inputs.iter().map(|input| input.checkout);
        self.base.into_iter().chain(self.root).chain(inputs).collect()
    }

    /// There must be one for each of its `trees`.
    pub(crate) fn with(self, checkouts: &HashMap<TreeId, Checkout>) -> ResolvedInputs {
        let Self { base, root, inputs, runtime, outputs, base_output, config, cache_writers } =
            self;
        let of = |tree| checkouts[&tree].clone();
        let input = |Input { id, place, is_image, is_known_to_base, checkout }| Input {
            id,
            place,
            is_image,
            is_known_to_base,
            checkout: of(checkout),
        };
        let inputs = inputs.into_iter().map(input).collect();
        ResolvedInputs {
            base: base.map(of),
            root: root.map(of),
            inputs,
            runtime,
            outputs,
            base_output,
            config,
            cache_writers,
        }
    }
}

impl<T> ResolvedInputs<T> {
    /// `None` while the content of one is not here.
    pub(crate) fn gather<'o>(
        step: &Step,
        nodes: &[Node],
        output_of: impl Fn(NodeId) -> &'o Output,
        checkout_of: impl Fn(NodeId) -> Option<T>,
    ) -> Option<Self> {
        let view = &step.view;
        let optional = |id: Option<NodeId>| id.map_or(Some(None), |id| checkout_of(id).map(Some));
        let input = |&id: &NodeId| {
            let (node, checkout) = (&nodes[id], checkout_of(id)?);
            let bases = std::iter::successors(view.base, |base| nodes[*base].base());
            let is_known_to_base = bases
                .filter_map(|base| nodes[base].step())
                .any(|base| base.view.mounted.contains(&id));
            let (place, is_image) = (place_as_input(node), node.is_image());
            Some(Input { id, place, is_image, is_known_to_base, checkout })
        };
        let needed = |id: &NodeId| (nodes[*id].name.clone(), output_of(*id).own.clone());
        let config_of = |id: NodeId| ImageConfig::of(&output_of(id).own);
        Some(Self {
            base: optional(view.base)?,
            root: optional(view.root)?,
            inputs: view.mounted.iter().map(input).collect::<Option<_>>()?,
            runtime: view.runtime.iter().map(needed).collect(),
            outputs: step
                .keyed_by()
                .map(|id| (nodes[id].label.step.clone(), output_of(id).clone()))
                .collect(),
            base_output: view.base.map(|base| output_of(base).own.clone()),
            config: view.image().and_then(config_of).unwrap_or_default(),
            cache_writers: BTreeMap::new(),
        })
    }
}
