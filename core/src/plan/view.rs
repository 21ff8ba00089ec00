//! Which trees a step sees, and where.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Node, NodeId};
use crate::mistake::{Checked, Span};
use crate::recipe::step::StepSpec;
use crate::recipe::value::Text;
use crate::sandbox::layout;

pub(crate) struct View {
    /// Where `$out` is.
    pub(crate) place: String,
    pub(crate) base: Option<NodeId>,
    /// The declared inputs in order, then what they and the base need at run time.
    pub(crate) inputs: Vec<NodeId>,
    /// The inputs that are visible: each that no other tree here extends.
    pub(crate) mounted: Vec<NodeId>,
    /// Symlinks from `/mlb/NAME` to the place of a tree that lies elsewhere.
    pub(crate) aliases: BTreeMap<String, String>,
    pub(crate) workdir: String,
    /// What the output needs wherever it is used.
    pub(crate) runtime: Vec<NodeId>,
}

impl View {
    pub(super) fn new(
        name: &Text,
        spec: &StepSpec,
        nodes: &[Node],
        id_of: impl Fn(&Text) -> NodeId,
    ) -> Checked<Self> {
        let base = spec.extends.as_ref().map(&id_of);
        let place = match (&spec.place, base) {
            (Some(place), Some(base)) if place.text != nodes[base].place => {
                let message = format!(
                    "`{}` extends `{}`, whose place is {}",
                    name.text, nodes[base].name, nodes[base].place
                );
                return Err(place.mistake(
                    message,
                    "remove `place` here, and set it on the first step of the chain",
                ));
            }
            (Some(place), _) => place.text.clone(),
            (None, Some(base)) => nodes[base].place.clone(),
            (None, None) => layout::default_place(&name.text),
        };

        // Each input keeps the span of the name that brought it in.
        let mut inputs: Vec<(NodeId, &Span)> =
            spec.inputs.iter().map(|name| (id_of(name), &name.span)).collect();
        for name in spec.extends.iter().chain(&spec.inputs) {
            for &needed in nodes[id_of(name)].runtime() {
                if Some(needed) != base && inputs.iter().all(|(known, _)| *known != needed) {
                    inputs.push((needed, &name.span));
                }
            }
        }
        let ancestors =
            |id: NodeId| std::iter::successors(nodes[id].base(), |&id| nodes[id].base());
        let covered = |id: NodeId| {
            let rivals = inputs.iter().map(|(other, _)| *other).chain(base);
            rivals
                .filter(|other| nodes[*other].place == nodes[id].place)
                .any(|other| ancestors(other).any(|ancestor| ancestor == id))
        };
        let mounted: Vec<_> = inputs.iter().copied().filter(|(id, _)| !covered(*id)).collect();

        let mut taken = vec![(place.clone(), name.text.as_str())];
        let mut take = |path: String, owner: NodeId, span: &Span| {
            let owner = nodes[owner].name.as_str();
            let overlaps = |other: &str| {
                Path::new(other).starts_with(&path) || Path::new(&path).starts_with(other)
            };
            if let Some((other_path, other)) = taken.iter().find(|(other, _)| overlaps(other)) {
                let clash = if *other_path == path {
                    format!("both at {path}")
                } else {
                    format!("at {other_path} and {path}, one inside the other")
                };
                let message =
                    format!("the step `{}` would see `{other}` and `{owner}` {clash}", name.text);
                let remedy = "two trees need different places, unless one extends the other; change a `place`, or drop one of them";
                return Err(crate::Mistake::new(message, remedy).at(span));
            }
            taken.push((path, owner));
            Ok(())
        };
        for (id, span) in &mounted {
            take(nodes[*id].place.clone(), *id, span)?;
        }
        let mut aliases = BTreeMap::new();
        for (id, span) in
            inputs.iter().copied().chain(base.zip(spec.extends.as_ref().map(|name| &name.span)))
        {
            let alias = layout::default_place(&nodes[id].name);
            if alias != nodes[id].place {
                take(alias.clone(), id, span)?;
                aliases.insert(alias, nodes[id].place.clone());
            }
        }

        let workdir = match (&spec.workdir, base) {
            (Some(workdir), _) => {
                format!("{}{}", nodes[id_of(&workdir.tree)].place, workdir.inside)
            }
            (None, Some(_)) => place.clone(),
            (None, None) => layout::EMPTY_WORKDIR.into(),
        };
        let mut runtime: Vec<NodeId> =
            base.map(|base| nodes[base].runtime().to_vec()).unwrap_or_default();
        for id in spec.runtime.iter().map(&id_of) {
            for needed in std::iter::once(id).chain(nodes[id].runtime().iter().copied()) {
                if !runtime.contains(&needed) {
                    runtime.push(needed);
                }
            }
        }
        let ids = |list: &[(NodeId, &Span)]| list.iter().map(|(id, _)| *id).collect();
        Ok(Self {
            place,
            base,
            inputs: ids(&inputs),
            mounted: ids(&mounted),
            aliases,
            workdir,
            runtime,
        })
    }

    /// The trees whose outputs go into the key.
    pub(crate) fn dependencies(&self) -> impl Iterator<Item = NodeId> {
        self.base.into_iter().chain(self.inputs.iter().copied())
    }

    /// The trees whose content the script needs.
    pub(crate) fn visible(&self) -> impl Iterator<Item = NodeId> {
        self.base.into_iter().chain(self.mounted.iter().copied())
    }
}
