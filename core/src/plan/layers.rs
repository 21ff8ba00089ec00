//! Which trees an export of a target is made of.

use mlb_fetchers::{Destination, LayerSettings};

use super::{NodeId, Plan};
use crate::error::Result;

pub(crate) struct Export {
    pub(crate) destination: Destination,
    pub(crate) settings: LayerSettings,
    pub(crate) target: NodeId,
    pub(crate) layers: Vec<NodeId>,
}

impl Plan {
    /// Makes a run of the plan end by exporting its one target.
    pub fn export_to(&mut self, destination: Destination, settings: LayerSettings) -> Result<()> {
        let target = self.sole_target()?;
        let is_image = matches!(destination, Destination::Image(_));
        if is_image && self.image_under(target).is_none() {
            self.warnings.push(format!(
                "`{}` has no `root`, so its image has no system under it, not even a shell or a C library",
                self.nodes[target].name
            ));
        }
        let layers = self.layers(target, is_image);
        self.export = Some(Export { destination, settings, target, layers });
        Ok(())
    }

    /// The nodes that `tip` extends, from the bottom, and then `tip`.
    pub(crate) fn chain(&self, tip: NodeId) -> Vec<NodeId> {
        let mut chain: Vec<_> =
            std::iter::successors(Some(tip), |id| self.nodes[*id].base()).collect();
        chain.reverse();
        chain
    }

    /// The image that a tree is, or else the last one that a step of its chain ran on.
    pub(crate) fn image_under(&self, tip: NodeId) -> Option<NodeId> {
        let root =
            || self.chain(tip).into_iter().rev().find_map(|id| self.nodes[id].step()?.view.root);
        if self.nodes[tip].is_image() { Some(tip) } else { root() }
    }

    /// A target's layers from the bottom: its image, what it needs at run time, and itself. With
    /// `each_step`, all that these extend get layers too.
    pub(crate) fn layers(&self, target: NodeId, each_step: bool) -> Vec<NodeId> {
        let needed = self.nodes[target].runtime().iter().copied();
        let mut layers = Vec::new();
        for tip in self.image_under(target).into_iter().chain(needed).chain([target]) {
            let chain = if each_step { self.chain(tip) } else { vec![tip] };
            let new: Vec<_> = chain.into_iter().filter(|id| !layers.contains(id)).collect();
            layers.extend(new);
        }
        layers
    }
}
