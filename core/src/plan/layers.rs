//! Which trees an export of a target is made of.

use super::{NodeId, Plan};

impl Plan {
    /// The nodes that `tip` extends, from the bottom, and then `tip`.
    fn chain(&self, tip: NodeId) -> Vec<NodeId> {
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
