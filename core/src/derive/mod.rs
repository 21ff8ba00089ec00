//! What goes into a step's key: the same facts give the same key on any machine.

mod instruction;

use std::collections::BTreeSet;
use std::path::Path;

use mlb_store::secret::Redactor;
use mlb_store::{Derivation, FileId, Output, Store};

pub(crate) use self::instruction::history;
use crate::Failure;
use crate::dockerfile::action::Action;
use crate::executor::facts::{Facts, ProbeRequest};
use crate::host::tools::{Tool, Toolbox};
use crate::plan::instruction::Part;
use crate::plan::{Node, NodeId, Step};

/// Raise this whenever the same facts could give another output: when what a step sees changes,
/// or how its output is taken.
pub(crate) const RULES: u32 = 2;
/// Facts about one thing are named `thing: detail`.
pub(crate) const DETAIL: &str = ": ";
pub(crate) const USER_IDS: &str = "user ids";
pub(crate) const ONE_ID: &str = "one";

pub(crate) struct HostFacts<'a> {
    pub(crate) arch: &'a str,
    pub(crate) os: &'a str,
    /// A step in an image would have only one user id.
    pub(crate) has_one_id: bool,
    /// Its model and driver.
    pub(crate) gpu: (&'a str, &'a str),
    /// Of a conda prefix, or else of the system. Called only for steps with a compiler.
    pub(crate) packages: &'a dyn Fn(Option<&Path>) -> Option<FileId>,
}

impl Facts {
    pub(crate) fn for_keys<T>(&self, has_one_id: bool, derive: impl FnOnce(&HostFacts) -> T) -> T {
        let gpu = self.gpu.as_ref().map_or(("", ""), |(model, driver)| (model, driver));
        derive(&HostFacts {
            arch: &self.arch,
            os: &self.os,
            has_one_id,
            gpu,
            packages: &|prefix| self.packages(prefix),
        })
    }
}

/// All that a node must have in common with the one whose facts went into a step's key.
pub(crate) fn of_node(
    step: &Step,
    tools: &[&Tool],
    node: &Facts,
    asked: &ProbeRequest,
    asks_cpu: bool,
) -> Derivation {
    let mut facts = node.for_keys(node.has_one_id, |host| {
        let mut facts = common(step, host);
        add_host(&mut facts, step, tools, host);
        facts
    });
    for name in asked.probes.keys() {
        facts.set(format!("probe {name}"), node.probes[name].as_deref().unwrap_or("failed"));
    }
    if asks_cpu {
        facts.set("host.cpu", &node.cpu);
    }
    facts
}

/// The tools that a step declares, then those that the trees it sees link to.
pub(crate) fn tools_of<'t, 'o>(
    step: &Step,
    toolbox: &'t Toolbox,
    output_of: impl Fn(NodeId) -> &'o Output,
) -> Result<Vec<&'t Tool>, Failure> {
    let declared = step.spec.tools.iter().map(|name| name.text.as_str());
    let on_host = step.view.visible().filter(|_| !step.view.is_image() && step.view.root.is_none());
    let linked = on_host.flat_map(|id| &output_of(id).linked_tools).map(String::as_str);
    let mut seen = BTreeSet::new();
    let find = |name| match toolbox.fault_of(name) {
        Some(why) => Some(Err(Failure::new(format!(
            "an input links to the tool `{name}`, and where this step runs {why}; install it there"
        )))),
        None => toolbox.get(name).map(Ok),
    };
    declared.chain(linked).filter(|name| seen.insert(*name)).filter_map(find).collect()
}

/// What a script and an instruction of a Dockerfile share.
fn common(step: &Step, host: &HostFacts) -> Derivation {
    let mut facts = Derivation::default();
    facts.set("rules", RULES);
    facts.set("architecture", host.arch);
    facts.set("place", &step.view.place);
    facts.set("network", step.spec.network);
    if let Some(salt) = &step.salt {
        facts.set("salt", salt);
    }
    if !step.spec.cache {
        facts.set("cache", false);
    }
    if step.runs_in_image() {
        facts.set(USER_IDS, if host.has_one_id { ONE_ID } else { "many" });
    }
    if step.spec.gpus > 0 {
        let (model, driver) = host.gpu;
        facts.set("gpus", step.spec.gpus);
        facts.set("GPU model", model);
        facts.set("GPU driver", driver);
    }
    facts
}

pub(crate) fn derive_instruction<'o>(
    step: &Step,
    part: &Part,
    nodes: &[Node],
    output_of: impl Fn(NodeId) -> &'o Output,
    host: &HostFacts,
    store: &Store,
) -> Result<(Derivation, Action), Failure> {
    let action = part.action(&output_of).map_err(Failure::new)?;
    let mut facts = common(step, host);
    let base = step.view.base.map(|base| &output_of(base).own);
    facts.set("base", base.map_or("scratch".into(), instruction::describe_base));
    facts.set(
        "instruction",
        match action {
            Action::Configure(_) => "config",
            Action::MakeFolder { .. } => "WORKDIR",
            Action::Copy(_) => "COPY",
            Action::Run(_) => "RUN",
        },
    );
    instruction::add(&mut facts, (part, &action), nodes, &output_of, store)?;
    Ok((without_secrets(&facts, &step.redactor(Some(&action))), action))
}

pub(crate) fn derive<'o>(
    step: &Step,
    nodes: &[Node],
    output_of: impl Fn(NodeId) -> &'o Output,
    tools: &[&Tool],
    host: &HostFacts,
) -> Derivation {
    let Step { spec, view, .. } = step;
    let names = |ids: &[NodeId]| {
        ids.iter().map(|id| nodes[*id].name.as_str()).collect::<Vec<_>>().join(" ")
    };
    let mut facts = common(step, host);
    facts.set("run", &spec.run);
    facts.set("workdir", &view.workdir);
    if view.image().is_some() {
        facts.set("workdir: default", view.has_default_workdir);
        facts.set("user", spec.user.as_ref().map_or("", |user| &user.text));
    }
    if let Some(root) = view.root {
        facts.set("root", output_of(root).id());
    }
    if let Some(config) = &spec.config {
        facts.set("config", serde_json::json!(config));
    }
    facts.set("inputs", names(&view.inputs));
    facts.set("inputs: visible", names(&view.mounted));
    facts.set("runtime", names(&view.runtime));
    if let Some(base) = view.base {
        facts.set("base", output_of(base).id());
    }
    for &id in &view.inputs {
        facts.set(input_fact(&nodes[id]), output_of(id).id());
    }
    for (alias, place) in &view.aliases {
        facts.set(format!("inputs: {alias}"), place);
    }
    for (name, value) in &spec.env {
        facts.set(format!("env {name}"), value);
    }
    for (position, pattern) in spec.exclude.patterns().iter().enumerate() {
        facts.set(format!("exclude: {position}"), pattern);
    }
    for path in &step.host_paths {
        facts.set(format!("host_paths: {}", path.display()), "");
    }
    add_host(&mut facts, step, tools, host);
    without_secrets(&facts, &step.redactor(None))
}

/// The name of the fact that holds a digest of another, where that is shown without its secrets.
pub(crate) fn hidden_part_of(fact: &str) -> String {
    format!("{fact}{DETAIL}hidden")
}

/// A result holds its facts, so they must show no secret. Yet what passes for a secret may shape the
/// output, so the key still tells its values apart.
fn without_secrets(facts: &Derivation, redactor: &Redactor) -> Derivation {
    let mut shown = Derivation::default();
    for (name, value) in facts.iter() {
        let [clean_name, clean] = [name, value].map(|text| redactor.text(text));
        if clean != value || clean_name != name {
            let (hidden, digest) = (hidden_part_of(&clean_name), format!("{name}\0{value}"));
            // Two facts may differ only in the secrets in their names.
            let digest = [shown.get(&hidden).unwrap_or_default(), &digest].concat();
            shown.set(hidden, FileId::of(digest.as_bytes()));
        }
        shown.set(clean_name, clean);
    }
    shown
}

/// What a script on the host's root takes from it.
fn add_host(facts: &mut Derivation, step: &Step, tools: &[&Tool], host: &HostFacts) {
    if step.view.image().is_none() && step.part.is_none() {
        facts.set("OS release", host.os);
    }
    add_tools(facts, tools);
    if step.spec.host_packages && tools.iter().any(|tool| tool.is_compiler()) {
        (host.packages)(None).into_iter().for_each(|packages| facts.set("host packages", packages));
        let compilers =
            tools.iter().filter(|tool| tool.is_compiler()).flat_map(|tool| &tool.programs);
        for prefix in compilers.flat_map(|program| program.installation.folders()) {
            if let Some(packages) = (host.packages)(Some(prefix)) {
                facts.set(format!("host packages: {}", prefix.display()), packages);
            }
        }
    }
}

fn add_tools(facts: &mut Derivation, tools: &[&Tool]) {
    let mut commands = BTreeSet::new();
    for Tool { declared, version, programs, .. } in tools {
        facts.set(format!("tool {declared}: version"), version);
        for (position, program) in programs.iter().enumerate() {
            // The order of tools matters only where two have one name, and the first gets it.
            let role = if commands.insert(&program.name) { "" } else { " shadowed" };
            let value =
                format!("{} {} {}{role}", program.name, program.content, program.path.display());
            facts.set(format!("tool {declared}: {position}"), value);
        }
    }
}

/// The facts that each hold an input, with that input.
pub(crate) fn input_facts(
    step: &Step,
    action: Option<&Action>,
    nodes: &[Node],
) -> Vec<(String, NodeId)> {
    let view = &step.view;
    let mut facts = Vec::from_iter(view.base.map(|base| ("base".into(), base)));
    facts.extend(view.root.map(|root| ("root".into(), root)));
    match step.part.as_ref().zip(action) {
        Some((part, action)) => {
            for (position, (origin, pattern)) in action.reads().into_iter().enumerate() {
                facts
                    .push((instruction::files_fact(&pattern, position), part.origins[origin].node));
            }
        }
        None => facts.extend(view.inputs.iter().map(|id| (input_fact(&nodes[*id]), *id))),
    }
    facts
}

fn input_fact(input: &Node) -> String {
    format!("input {}", input.name)
}

#[cfg(test)]
mod tests {
    use mlb_store::PlacedTree;

    use super::*;
    use crate::{Host, Plan, Recipe, RecipeFile, Request};

    /// If this key changes, every existing cache goes cold: do that only with `RULES`.
    #[test]
    fn the_key_of_a_step_is_pinned() {
        let text = "[step.base]\nrun = ''\nplace = '/opt/env'\n[step.data]\nrun = ''\n\
                    [step.a]\nextends = 'base'\nworkdir = 'data/sub'\nruntime = ['data']\nexclude = ['*.o']\n\
                    env = { A = 'é' }\nhost_paths = ['/usr']\nnetwork = true\nrun = 'make'\n";
        let recipe =
            Recipe::parse(&RecipeFile { path: "mlb.toml".into(), text: text.into() }).unwrap();
        let host = Host::default();
        let plan = Plan::new(&recipe, &Request::default(), &host).unwrap();
        let own = PlacedTree {
            tree: "ab".repeat(32).parse().unwrap(),
            place: "/opt/env".into(),
            image_config: None,
        };
        let output = Output { own, runtime: Default::default(), linked_tools: Vec::new() };
        let facts = HostFacts {
            arch: "x86_64",
            os: "debian 12",
            has_one_id: false,
            gpu: ("", ""),
            packages: &|_| None,
        };
        let step = plan.nodes[plan.targets[0]].step().unwrap();
        let derivation = derive(step, &plan.nodes, |_| &output, &[], &facts);
        assert_eq!(
            derivation.key().to_string(),
            "0d4861d9fafe89e65439dc6ac2610ecbc207ca500f2fcbe7460d05461b973869",
            "{derivation:#?}"
        );
    }
}
