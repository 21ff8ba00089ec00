//! The facts of a step with `install`. Its settings and its machine count only if it builds a package,
//! so an environment of wheels and conda packages has the same key everywhere.

use mlb_store::{Derivation, Output};

use super::fact::{Fact, with_detail};
use crate::host::machine;
use crate::plan::view::View;
use crate::plan::{Installation, Node, NodeId, PackageBuild, Step};

/// Raise this whenever the same packages could give other files, once unpacked, compiled or merged.
pub(crate) const INSTALL_RULES: u32 = 3;

pub(super) fn of_environment<'o>(
    (Step { spec, view, .. }, installation): (&Step, &Installation),
    nodes: &[Node],
    output_of: &dyn Fn(NodeId) -> &'o Output,
) -> Derivation {
    let names =
        |ids: &[NodeId]| Vec::from_iter(ids.iter().map(|id| view.name_of(&nodes[*id]))).join(" ");
    let View { place, base, root, runtime, .. } = view;
    let mut facts = Derivation::default();
    facts.set(Fact::Rules, format!("install {INSTALL_RULES}"));
    facts.set(Fact::Architecture, machine::ARCH);
    facts.set(Fact::Place, place);
    facts.set(Fact::Install, names(&installation.sources));
    facts.set(Fact::Runtime, names(runtime));
    for (fact, id) in [(Fact::Base, base), (Fact::Root, root)] {
        id.iter().for_each(|id| facts.set(fact, output_of(*id).id()));
    }
    for &id in installation.sources.iter().chain(runtime) {
        facts.set(Fact::Input.of(view.name_of(&nodes[id])), output_of(id).id());
    }
    for (position, pattern) in spec.exclude.patterns().iter().enumerate() {
        facts.set(with_detail(Fact::Exclude, position), pattern);
    }
    spec.config.iter().for_each(|config| facts.set(Fact::Config, serde_json::json!(config)));
    if !spec.cache {
        facts.set(Fact::Cache, false);
    }
    facts
}

/// Adds the facts of one way to build packages. Without a `project`, it is the step's own.
pub(super) fn add_build(
    facts: &mut Derivation,
    project: Option<&str>,
    build: &PackageBuild,
    own: &Derivation,
) {
    let table = project.map(|project| format!("package.{project} ")).unwrap_or_default();
    let needs = build.needs.join(" ");
    for (name, value) in own.iter().chain((!needs.is_empty()).then_some(("needs", &*needs))) {
        facts.set(Fact::Build.of(format!("{table}{name}")), value);
    }
}
