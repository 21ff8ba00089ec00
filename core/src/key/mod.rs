//! What goes into a step's key. The key is a hash of a derivation, which is a list of named facts.
//!
//! These are the declared facts. A result's key also covers what its step was seen to use of the host.
//! The functions here only compute: the same step, outputs and host facts give the same key anywhere.

pub(crate) mod fact;
mod hosts;
mod install;
mod instruction;
mod resolver;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use mlb_store::secret::Redactor;
use mlb_store::{Derivation, FileId, Output, Tree, TreeId};

pub(crate) use self::fact::Fact;
use self::fact::with_detail;
pub(crate) use self::hosts::{Query, view_of};
pub(crate) use self::install::INSTALL_RULES;
pub(crate) use self::instruction::trail;
pub(crate) use self::resolver::{KeyResolver, KeyedStep};
use crate::dockerfile::action::Action;
use crate::error::Failure;
use crate::host::tools::{Tool, Toolbox};
use crate::plan::instruction::Part;
use crate::plan::machines::{MachineFacts, ProbeRequest};
use crate::plan::{Node, NodeId, Step};

/// Raise this whenever the same facts could give another output: when what a step sees changes,
/// or how its output is taken.
pub(crate) const RULES: u32 = 3;
/// The value of [`Fact::UserIds`] on a machine that gives a step in an image only one user id.
pub(crate) const ONE_ID: &str = "one";
pub(crate) const MANY_IDS: &str = "many";

/// Gives the list of files in a `path` source.
type Listings<'a> = dyn Fn(TreeId) -> mlb_store::Result<Option<Arc<Tree>>> + 'a;

/// What a key takes from the machine on which its step runs.
struct HostFacts<'a> {
    arch: &'a str,
    os: &'a str,
    /// A step in an image would have only one user id.
    has_one_id: bool,
    /// The GPUs' model and driver.
    gpu: (&'a str, &'a str),
}

impl MachineFacts {
    fn for_keys<T>(&self, has_one_id: bool, derive: impl FnOnce(&HostFacts) -> T) -> T {
        let gpu = self.gpu.as_ref().map_or(("", ""), |(model, driver)| (model, driver));
        derive(&HostFacts { arch: &self.arch, os: &self.os, has_one_id, gpu })
    }
}

/// The facts that a cluster's node must share with the one that a step's key was made for.
pub(crate) fn of_node(
    step: &Step,
    tools: &[String],
    node: &MachineFacts,
    request: &ProbeRequest,
) -> Derivation {
    let tools = Vec::from_iter(tools.iter().filter_map(|name| node.toolbox.get(name)));
    let mut facts = node.for_keys(*node.has_one_id.lock() == Some(true), |host| {
        let mut facts = common(step, host);
        add_host(&mut facts, step, &tools, host);
        facts
    });
    for name in request.probes.keys() {
        facts.set(Fact::Probe.of(name), node.probes[name].as_deref().unwrap_or("failed"));
    }
    if request.has_cpu {
        facts.set(Fact::Cpu, &node.cpu);
    }
    facts
}

/// The tools that a step declares, then those that the trees it sees link to.
fn tools_of<'t, 'o>(
    step: &Step,
    toolbox: &'t Toolbox,
    output_of: impl Fn(NodeId) -> &'o Output,
) -> Result<Vec<&'t Tool>, Failure> {
    let declared = step.spec.tools.iter().map(|name| name.text.as_str());
    let on_host = step.view.visible().filter(|_| !step.view.is_image() && step.view.root.is_none());
    let linked = on_host.flat_map(|id| &output_of(id).linked_tools).map(String::as_str);
    let mut seen = BTreeSet::new();
    let find = |name| match toolbox.error_of(step.tool_id(name)) {
        Some(why) => Some(Err(Failure::new(format!(
            "an input links to the tool `{name}`, and where this step runs {why}; install it there"
        )))),
        None => toolbox.get(step.tool_id(name)).map(Ok),
    };
    declared.chain(linked).filter(|name| seen.insert(*name)).filter_map(find).collect()
}

/// The facts that a script and a Dockerfile's instruction both have.
fn common(step: &Step, host: &HostFacts) -> Derivation {
    let mut facts = Derivation::default();
    facts.set(Fact::Rules, RULES);
    facts.set(Fact::Architecture, host.arch);
    facts.set(Fact::Place, &step.view.place);
    facts.set(Fact::Network, step.spec.network);
    if let Some(salt) = &step.salt {
        facts.set(Fact::Salt, salt);
    }
    if !step.spec.cache {
        facts.set(Fact::Cache, false);
    }
    if step.uses_host_ids() {
        facts.set(Fact::UserIds, if host.has_one_id { ONE_ID } else { MANY_IDS });
    }
    if step.spec.gpus > 0 {
        let (model, driver) = host.gpu;
        facts.set(Fact::Gpus, step.spec.gpus);
        facts.set(Fact::GpuModel, model);
        facts.set(Fact::GpuDriver, driver);
    }
    facts
}

fn of_instruction<'o>(
    step: &Step,
    part: &Part,
    nodes: &[Node],
    output_of: impl Fn(NodeId) -> &'o Output,
    host: &HostFacts,
    listings: &Listings,
) -> Result<(Derivation, Action), Failure> {
    let action = part.action(nodes, &output_of)?;
    let mut facts = common(step, host);
    let base = step.view.base.map(|base| &output_of(base).own);
    facts.set(Fact::Base, base.map_or("scratch".into(), instruction::describe_base));
    facts.set(
        Fact::Instruction,
        match action {
            Action::Configure(_) => "config",
            Action::MakeFolder { .. } => "WORKDIR",
            Action::Copy(_) => "COPY",
            Action::Run(_) => "RUN",
            Action::Excerpt(..) => "excerpt",
        },
    );
    instruction::add(&mut facts, (part, &action), nodes, &output_of, listings)?;
    Ok((without_secrets(&facts, &step.redactor(Some(&action))), action))
}

fn of_script<'o>(
    step: &Step,
    nodes: &[Node],
    output_of: impl Fn(NodeId) -> &'o Output,
    tools: &[&Tool],
    host: &HostFacts,
) -> Derivation {
    let Step { spec, view, .. } = step;
    let names = |ids: &[NodeId]| {
        ids.iter().map(|id| view.name_of(&nodes[*id])).collect::<Vec<_>>().join(" ")
    };
    let mut facts = common(step, host);
    facts.set(Fact::Run, &spec.run);
    facts.set(Fact::Workdir, &view.workdir);
    if view.image().is_some() {
        facts.set(with_detail(Fact::Workdir, "default"), view.has_default_workdir);
        facts.set(Fact::User, spec.user.as_ref().map_or("", |user| &user.text));
    }
    if let Some(root) = view.root {
        facts.set(Fact::Root, output_of(root).id());
    }
    if let Some(config) = &spec.config {
        facts.set(Fact::Config, serde_json::json!(config));
    }
    facts.set(Fact::Inputs, names(&view.inputs));
    facts.set(with_detail(Fact::Inputs, "visible"), names(&view.mounted));
    facts.set(Fact::Runtime, names(&view.runtime));
    if let Some(base) = view.base {
        facts.set(Fact::Base, output_of(base).id());
    }
    for &id in &view.inputs {
        facts.set(Fact::Input.of(view.name_of(&nodes[id])), output_of(id).id());
    }
    for (alias, place) in &view.aliases {
        facts.set(with_detail(Fact::Inputs, alias), place);
    }
    for (name, value) in &spec.env {
        facts.set(Fact::Env.of(name), value);
    }
    for (position, pattern) in spec.exclude.patterns().iter().enumerate() {
        facts.set(with_detail(Fact::Exclude, position), pattern);
    }
    for path in &step.host_paths {
        facts.set(with_detail(Fact::HostPaths, path.display()), "");
    }
    add_host(&mut facts, step, tools, host);
    without_secrets(&facts, &step.redactor(None))
}

/// Masks the secrets in facts, since results store those. What looks like a secret may still shape
/// the output, so a digest of the real value stays in the key.
fn without_secrets(facts: &Derivation, redactor: &Redactor) -> Derivation {
    let mut shown = Derivation::default();
    for (name, value) in facts.iter() {
        let [clean_name, clean] = [name, value].map(|text| redactor.text(text));
        if clean != value || clean_name != name {
            let (hidden, digest) = (fact::hidden_part(&clean_name), format!("{name}\0{value}"));
            // Two facts may differ only in the secrets in their names.
            let digest = [shown.get(&hidden).unwrap_or_default(), &digest].concat();
            shown.set(hidden, FileId::of(digest.as_bytes()));
        }
        shown.set(clean_name, clean);
    }
    shown
}

/// Adds what a step takes from the host's own system.
fn add_host(facts: &mut Derivation, step: &Step, tools: &[&Tool], host: &HostFacts) {
    if step.view.image().is_none() && step.instruction().is_none() {
        facts.set(Fact::OsRelease, host.os);
    }
    add_tools(facts, tools);
    if !step.spec.host_packages {
        facts.set(Fact::HostPackages, false);
    }
}

/// Adds what decides which of the host's paths a step sees, and how it finds them. The content of
/// those paths counts only where the step uses it.
fn add_tools(facts: &mut Derivation, tools: &[&Tool]) {
    // The order of tools matters only where two have one name, and the first gets it.
    let (mut commands, mut aliases) = (BTreeSet::new(), BTreeSet::new());
    for Tool { declared, programs, visible, .. } in tools {
        let mut set = |detail: String, value: String| {
            facts.set(with_detail(Fact::Tool.of(declared), detail), value);
        };
        for (position, program) in programs.iter().enumerate() {
            let (name, path) = (&program.name, program.path.display());
            let is_shadowed = program.needs_launcher(false) && !commands.insert(name);
            let role = if is_shadowed { " shadowed" } else { "" };
            let content = program.content.map_or("-".into(), |content| content.to_string());
            set(position.to_string(), format!("{name} {content} {path}{role}"));
            let own = program.needs_launcher(true).then_some(name);
            let others = program.aliases.iter().filter(|alias| aliases.insert(*alias));
            for name in own.into_iter().chain(others) {
                set(format!("command {name}"), position.to_string());
            }
        }
        for folder in &visible.folders {
            set(format!("folder {}", folder.display()), String::new());
        }
        for (file, content) in &visible.files {
            set(format!("file {}", file.display()), content.to_string());
        }
        for (link, target) in &visible.links {
            set(format!("link {}", link.display()), target.display().to_string());
        }
    }
    for (name, value) in Tool::variables(tools.iter().copied()) {
        // The step's own `env` wins, and is among the facts already.
        let own = Fact::Env.of(&name);
        if facts.get(&own).is_none() {
            facts.set(if name == "PATH" { with_detail(own, "modules") } else { own }, value);
        }
    }
}

/// The names of the facts that hold an input's digest, each with that input.
pub(crate) fn input_facts(
    step: &Step,
    action: Option<&Action>,
    nodes: &[Node],
) -> Vec<(String, NodeId)> {
    let view = &step.view;
    let mut facts = Vec::from_iter(view.base.map(|base| (Fact::Base.into(), base)));
    facts.extend(view.root.map(|root| (Fact::Root.into(), root)));
    match step.instruction().zip(action) {
        Some((part, action)) => {
            for (position, (origin, selection)) in action.reads().into_iter().enumerate() {
                let name = instruction::files_fact(&selection, position);
                facts.extend(part.reading(origin, &selection).map(|it| (name, it.node)));
            }
        }
        None => facts
            .extend(view.inputs.iter().map(|id| (Fact::Input.of(view.name_of(&nodes[*id])), *id))),
    }
    facts
}
