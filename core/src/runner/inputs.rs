//! What a step needs of the rest of the graph, once its dependencies have outputs.

use std::collections::{BTreeMap, HashMap};

use mlb_fetchers::ImageConfig;
use mlb_store::{Checkout, Key, Output, PlacedTree, TreeId};
use serde::{Deserialize, Serialize};

use crate::error::Failure;
use crate::plan::{NodeId, Plan, Step};

pub(crate) type Checkouts = HashMap<TreeId, Checkout>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Input<T> {
    pub(crate) id: NodeId,
    pub(crate) place: String,
    /// The place at which it was made, if it has to lie elsewhere here.
    pub(crate) moved_from: Option<String>,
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
    pub(crate) mounted: Vec<Input<T>>,
    /// What the output will need wherever it is used, by name.
    pub(crate) runtime: BTreeMap<String, PlacedTree>,
    /// The outputs that went into the step's key, by their labels.
    pub(crate) outputs: BTreeMap<String, Output>,
    pub(crate) base_output: Option<PlacedTree>,
    /// The config of the image that the step runs in.
    pub(crate) config: ImageConfig,
    /// For each cache mount of a `RUN`, the key of the last `RUN` above it that writes there.
    pub(crate) cache_writers: BTreeMap<String, Key>,
}

impl ResolvedInputs {
    /// A tree that names its own place would use whatever else lies there.
    pub(super) fn check_moved(&self) -> Result<(), Failure> {
        for Input { place, moved_from, checkout, .. } in &self.mounted {
            if let Some(own) = moved_from
                && mlb_fetchers::needs_place(checkout, own)?
            {
                return Err(Failure::new(format!(
                    "the input at {place} works only at {own}, which another tree has here; give one of the two a `place`"
                )));
            }
        }
        Ok(())
    }
}

impl ResolvedInputs<TreeId> {
    pub(crate) fn trees(&self) -> Vec<TreeId> {
        let inputs = self.mounted.iter().map(|input| input.checkout);
        self.base.into_iter().chain(self.root).chain(inputs).collect()
    }

    /// There must be a checkout for each of [`Self::trees`].
    pub(crate) fn with(self, checkouts: &Checkouts) -> ResolvedInputs {
        let Self { base, root, mounted, runtime, outputs, base_output, config, cache_writers } =
            self;
        let of = |tree| checkouts[&tree].clone();
        let input = |Input { id, place, moved_from, is_image, is_known_to_base, checkout }| Input {
            id,
            moved_from,
            place,
            is_image,
            is_known_to_base,
            checkout: of(checkout),
        };
        ResolvedInputs {
            base: base.map(of),
            root: root.map(of),
            mounted: mounted.into_iter().map(input).collect(),
            runtime,
            outputs,
            base_output,
            config,
            cache_writers,
        }
    }

    pub(crate) fn gather<'o>(
        step: &Step,
        plan: &Plan,
        output_of: impl Fn(NodeId) -> &'o Output,
    ) -> Self {
        let (view, nodes) = (&step.view, &plan.nodes);
        let tree_of = |id: NodeId| output_of(id).own.tree;
        let input = |&id: &NodeId| {
            let (node, checkout) = (&nodes[id], tree_of(id));
            let bases = std::iter::successors(view.base, |base| nodes[*base].base());
            let is_known_to_base = bases
                .filter_map(|base| nodes[base].step())
                .any(|base| base.view.mounted.contains(&id));
            let (place, is_image) = (view.place_of(id, nodes), node.is_image());
            let moved_from = view.moved.contains(&id).then(|| node.place.clone());
            Input { id, place, moved_from, is_image, is_known_to_base, checkout }
        };
        let needed = |id: &NodeId| (view.name_of(&nodes[*id]).into(), output_of(*id).own.clone());
        let config_of = |id: NodeId| ImageConfig::of(&output_of(id).own);
        Self {
            base: view.base.map(tree_of),
            root: view.root.map(tree_of),
            mounted: view.mounted.iter().map(input).collect(),
            runtime: view.runtime.iter().map(needed).collect(),
            outputs: step
                .keyed_by()
                .map(|id| (plan.qualified_label(id), output_of(id).clone()))
                .collect(),
            base_output: view.base.map(|base| output_of(base).own.clone()),
            config: view.image().and_then(config_of).unwrap_or_default(),
            cache_writers: BTreeMap::new(),
        }
    }
}
