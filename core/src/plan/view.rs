//! Which trees a step sees, and where.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::{Node, NodeId, Step};
use crate::error::{Result, Span};
use crate::recipe::names::unqualified;
use crate::recipe::step::StepSpec;
use crate::recipe::value::Text;
use crate::sandbox::layout;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct View {
    /// The path of `$out`.
    pub(crate) place: String,
    /// The node that the step extends.
    pub(crate) base: Option<NodeId>,
    /// The image that the step runs on, and whose changes are thrown away.
    pub(crate) root: Option<NodeId>,
    /// The image that it runs in is made of conda packages.
    pub(crate) is_on_system: bool,
    /// The declared inputs in order, then what they and the base need at run time.
    pub(crate) inputs: Vec<NodeId>,
    /// The inputs that are mounted. One that another input or the base extends is hidden by that.
    pub(crate) mounted: Vec<NodeId>,
    /// Symlinks from `/mlb/NAME` to the place of a tree that lies elsewhere.
    pub(crate) aliases: BTreeMap<String, String>,
    pub(crate) workdir: String,
    /// The recipe names no workdir, so an image's own is used if it has one.
    pub(crate) has_default_workdir: bool,
    /// What the output needs wherever it is used.
    pub(crate) runtime: Vec<NodeId>,
    /// The prefix of the step's own recipe.
    prefix: String,
    /// The inputs from other recipes that lie only at `/mlb/RECIPE/NAME`, since their places are taken.
    pub(crate) moved: BTreeSet<NodeId>,
}

fn overlap(one: &str, other: &str) -> bool {
    Path::new(one).starts_with(other) || Path::new(other).starts_with(one)
}

/// Whether a tree is known to hold its own path: it has a `place`, is an environment, or lists conda packages.
fn needs_its_place(id: NodeId, nodes: &[Node]) -> bool {
    std::iter::successors(Some(id), |id| nodes[*id].base()).map(|id| &nodes[id]).any(|node| {
        // An imported step always names its place.
        let has_place = |step: &Step| {
            step.spec.place.is_some()
                && (step.imported().is_none() || !layout::is_default_place(&node.place))
        };
        node.step().is_some_and(|step| has_place(step) || step.installation().is_some())
            || node.pinned().is_some_and(|source| source.is_of_conda())
    })
}

/// Checks the keys of a step that concern images. Gives its `root`, unless it extends that.
fn root(
    spec: &StepSpec,
    nodes: &[Node],
    base: Option<NodeId>,
    id_of: impl Fn(&Text) -> NodeId,
) -> Result<Option<NodeId>> {
    let is_image = |id: &NodeId| nodes[*id].is_image();
    if let Some(root) = spec.root.as_ref().filter(|root| !is_image(&id_of(root))) {
        let remedy = "name an `image` or `system` source, or a step that extends one";
        return Err(root.diagnostic(format!("`{}` is not an image", root.text), remedy));
    }
    if let Some(image) = spec.runtime.iter().find(|name| is_image(&id_of(name))) {
        return Err(
            image.diagnostic(format!("`{}` is an image", image.text), "make it the step's `root`")
        );
    }
    let image_base = base.filter(is_image);
    if let Some((base, root)) = image_base.zip(spec.root.as_ref())
        && !std::iter::successors(Some(base), |id| nodes[*id].base()).any(|id| id == id_of(root))
    {
        let message = format!(
            "a step that extends the image `{}` runs in it, and not on `{}`",
            nodes[base].name, root.text
        );
        return Err(root.diagnostic(message, "remove `root`"));
    }
    let has_image = image_base.is_some() || spec.root.is_some();
    let in_image =
        spec.workdir.as_ref().filter(|workdir| workdir.tree.is_none()).map(|workdir| &workdir.span);
    match (has_image, spec.tools.first(), &spec.user, in_image) {
        (true, Some(tool), ..) => Err(tool.diagnostic(
            "the host's programs cannot run in an image",
            "install it in the image, or give it as an input, whose bin/ is on PATH",
        )),
        (false, _, Some(user), _) => {
            Err(user.diagnostic("only an image has other users", "give the step a `root`"))
        }
        (false, _, _, Some(span)) => Err(crate::Diagnostic::new(
            "without an image, a workdir is a folder of a source or step",
            "write NAME or NAME/folder, as in workdir = \"code/python\"",
        )
        .at(span)),
        _ => Ok(spec.root.as_ref().filter(|_| image_base.is_none()).map(id_of)),
    }
}

impl View {
    /// The view of a Dockerfile's instruction, which mounts for itself what it `reads`.
    pub(super) fn of_instruction(
        prefix: &str,
        base: Option<NodeId>,
        reads: impl Iterator<Item = NodeId>,
    ) -> Self {
        let inputs: Vec<_> = reads.collect();
        Self {
            place: layout::ROOT.into(),
            base,
            mounted: inputs.clone(),
            inputs,
            prefix: prefix.into(),
            ..Self::default()
        }
    }

    /// The view of a command that nobody takes the output of, in an image if there is a `base`.
    pub(crate) fn of_command(base: Option<NodeId>, inputs: Vec<NodeId>) -> Self {
        Self::of_instruction("", base, inputs.into_iter())
    }

    /// A node's name as the step's recipe writes it, which is the same whoever includes that.
    pub(crate) fn name_of<'n>(&self, node: &'n Node) -> &'n str {
        node.name.strip_prefix(&self.prefix).unwrap_or(&node.name)
    }

    /// Where an input lies. An image that is only an input cannot lie at `/`.
    pub(crate) fn place_of(&self, id: NodeId, nodes: &[Node]) -> String {
        match nodes[id].is_image() || self.moved.contains(&id) {
            true => layout::default_place(self.name_of(&nodes[id])),
            false => nodes[id].place.clone(),
        }
    }

    pub(crate) fn is_image(&self) -> bool {
        self.place == layout::ROOT
    }

    /// The image that its command runs in.
    pub(crate) fn image(&self) -> Option<NodeId> {
        self.root.or(self.base.filter(|_| self.is_image()))
    }

    /// The step has this name in the recipe with this position and prefix.
    pub(super) fn new(
        (name, recipe, prefix): (&Text, usize, &str),
        spec: &StepSpec,
        nodes: &[Node],
        id_of: impl Fn(&Text) -> NodeId,
    ) -> Result<Self> {
        let base = spec.extends.as_ref().map(&id_of);
        let root = root(spec, nodes, base, &id_of)?;
        let place = match (&spec.place, base) {
            (Some(place), Some(base)) if place.text != nodes[base].place => {
                let message = format!(
                    "`{}` extends `{}`, whose place is {}",
                    name.text, nodes[base].name, nodes[base].place
                );
                return Err(place.diagnostic(
                    message,
                    "remove `place` here, and set it on the first step of the chain",
                ));
            }
            (Some(place), _) => place.text.clone(),
            (None, Some(base)) => nodes[base].place.clone(),
            (None, None) => layout::default_place(unqualified(&name.text)),
        };

        // Each input keeps the span of the name that brought it in.
        let mut inputs: Vec<(NodeId, &Span)> =
            spec.inputs.iter().map(|name| (id_of(name), &name.span)).collect();
        for name in spec.extends.iter().chain(&spec.root).chain(&spec.inputs) {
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
                .filter(|other| nodes[*other].place == nodes[id].place && !nodes[id].is_image())
                .any(|other| ancestors(other).any(|ancestor| ancestor == id))
        };
        let mounted: Vec<_> = inputs.iter().copied().filter(|(id, _)| !covered(*id)).collect();

        let mut runtime: Vec<NodeId> =
            base.map(|base| nodes[base].runtime().to_vec()).unwrap_or_default();
        for id in spec.runtime.iter().map(&id_of) {
            for needed in std::iter::once(id).chain(nodes[id].runtime().iter().copied()) {
                if !runtime.contains(&needed) {
                    runtime.push(needed);
                }
            }
        }

        // Recipes do not know of each other's names, so that two of them may each have a `wheel`.
        let mut view = Self { prefix: prefix.into(), ..Self::default() };
        let named = |id: NodeId| layout::default_place(view.name_of(&nodes[id]));
        let is_in_the_way = |id: NodeId| {
            let others = mounted.iter().filter(|(other, _)| *other != id);
            let others = others.map(|(other, _)| view.place_of(*other, nodes));
            let aliases = inputs.iter().map(|(id, _)| *id).chain(base).map(named);
            let own = (place != layout::ROOT).then(|| place.clone());
            others.chain(aliases).chain(own).any(|other| overlap(&other, &nodes[id].place))
        };
        let may_move = |id: &NodeId| {
            let is_declared = spec.inputs.iter().any(|name| id_of(name) == *id);
            nodes[*id].recipe != recipe
                && is_declared
                && !runtime.contains(id)
                && !needs_its_place(*id, nodes)
        };
        let moved =
            mounted.iter().map(|(id, _)| *id).filter(may_move).filter(|id| is_in_the_way(*id));
        view.moved = moved.collect();

        let mut taken = vec![(place.clone(), name.text.as_str())];
        taken.retain(|(place, _)| place != layout::ROOT);
        let mut take = |path: String, owner: NodeId, span: &Span| {
            let owner = nodes[owner].name.as_str();
            if let Some((other_path, other)) = taken.iter().find(|(other, _)| overlap(other, &path))
            {
                let clash = if *other_path == path {
                    format!("both at {path}")
                } else {
                    format!("at {other_path} and {path}, one inside the other")
                };
                let message =
                    format!("the step `{}` would see `{other}` and `{owner}` {clash}", name.text);
                let remedy = "two trees need different places, unless one extends the other; change a `place`, or drop one of them";
                return Err(crate::Diagnostic::new(message, remedy).at(span));
            }
            taken.push((path, owner));
            Ok(())
        };
        for (id, span) in &mounted {
            take(view.place_of(*id, nodes), *id, span)?;
        }
        let mut aliases = BTreeMap::new();
        for (id, span) in
            inputs.iter().copied().chain(base.zip(spec.extends.as_ref().map(|name| &name.span)))
        {
            let alias = layout::default_place(view.name_of(&nodes[id]));
            if alias != view.place_of(id, nodes) {
                take(alias.clone(), id, span)?;
                // A tree that another extends is shown by that one, which may have moved.
                let mut shown = mounted.iter().map(|(other, _)| *other);
                let cover = shown.find(|other| ancestors(*other).any(|it| it == id));
                let moved = cover.filter(|cover| view.moved.contains(cover));
                let target = moved.map_or(nodes[id].place.clone(), |it| view.place_of(it, nodes));
                aliases.insert(alias, target);
            }
        }

        let workdir = match (&spec.workdir, base) {
            (Some(workdir), _) => {
                let tree = workdir.tree.as_ref().map(&id_of);
                let is_own_image = |id: &NodeId| {
                    nodes[*id].is_image() && !mounted.iter().any(|(input, _)| input == id)
                };
                let top = tree.filter(|id| !is_own_image(id)).map(|id| view.place_of(id, nodes));
                Some(top.unwrap_or_default() + &workdir.inside)
                    .filter(|path| !path.is_empty())
                    .unwrap_or(layout::ROOT.into())
            }
            (None, Some(_)) => place.clone(),
            (None, None) => layout::EMPTY_WORKDIR.into(),
        };
        let ids = |list: &[(NodeId, &Span)]| list.iter().map(|(id, _)| *id).collect();
        Ok(Self {
            place,
            base,
            root,
            is_on_system: root.or(base).is_some_and(|image| nodes[image].is_system()),
            has_default_workdir: spec.workdir.is_none(),
            inputs: ids(&inputs),
            mounted: ids(&mounted),
            aliases,
            workdir,
            runtime,
            ..view
        })
    }

    /// The trees whose outputs go into the key.
    pub(crate) fn dependencies(&self) -> impl DoubleEndedIterator<Item = NodeId> {
        self.base.into_iter().chain(self.root).chain(self.inputs.iter().copied())
    }

    /// The trees whose content the script needs.
    pub(crate) fn visible(&self) -> impl DoubleEndedIterator<Item = NodeId> {
        self.base.into_iter().chain(self.root).chain(self.mounted.iter().copied())
    }
}
