//! What a request asks of `mlb.lock`: which pins hold, which are renewed, and which are dropped.

use std::collections::{BTreeMap, BTreeSet};

use mlb_fetchers::{Entry, Lock, LockFile, Spec};
use mlb_store::{FileId, TreeId};

use super::source::Content;
use super::{Axis, Node, Request, Work};
use crate::error::{Diagnostic, Result};
use crate::recipe::names::unqualified;
use crate::recipe::variable::Variable;
use crate::recipe::{self, Definition, Recipe};

#[derive(Default)]
pub(crate) struct Locking {
    pub(crate) file: LockFile,
    /// The lock as it was when the run began.
    pub(crate) lock: Lock,
    /// `--locked` is set, so no pin may be added.
    pub(crate) is_frozen: bool,
    /// The salts that `--update` gives to network steps, to change their keys.
    pub(crate) new_salts: BTreeMap<String, String>,
    /// Recipes in one folder share its lock, so names from any but `mlb.toml` begin with this.
    prefix: String,
    updated_sources: BTreeSet<String>,
    /// The Dockerfile steps whose bases and downloads are resolved again.
    updated_dockerfiles: BTreeSet<String>,
    /// The sources that this run plans for every possible value of the params. Their other pins are stale.
    complete: BTreeSet<String>,
    /// For `mlb lock`: the names that may have a pin.
    pinned: BTreeSet<String>,
    /// For `mlb lock`: the names that may have a salt.
    steps: BTreeSet<String>,
}

impl Locking {
    /// `position` is that of the recipe's file whose lock this is.
    pub(super) fn new(recipe: &Recipe, position: usize, request: &Request) -> Result<Self> {
        let own = &recipe.files[position];
        let definitions = || recipe.definitions.iter().filter(|it| it.file == position);
        let is_rewritten = request.all_sources && !request.locked;
        let file = LockFile::in_folder(&own.folder).mending_conflicts(is_rewritten);
        let lock = file.read().map_err(|error| {
            let (cause, remedy) = error.into_parts();
            Diagnostic::new(cause, remedy)
        })?;
        let recipe_name = own.path.file_name().unwrap_or_default().to_string_lossy();
        let mut locking = Self {
            file,
            lock,
            is_frozen: request.locked,
            prefix: if recipe_name == "mlb.toml" {
                String::new()
            } else {
                format!("{recipe_name}:")
            },
            ..Self::default()
        };
        for definition in definitions().filter(|_| request.all_sources) {
            let name = unqualified(&definition.name.text);
            if definition.is_dockerfile() || definition.is_locked_source()? {
                locking.pinned.insert(name.into());
            }
            if definition.is_step {
                locking.steps.insert(name.into());
            }
        }
        if request.pull && request.locked {
            return Err(Diagnostic::new("--pull changes mlb.lock", "drop it, or --locked"));
        }
        let pulled = definitions().filter(|it| request.pull && it.is_dockerfile());
        locking.updated_dockerfiles.extend(pulled.map(|it| it.name.text.clone()));
        match request.update.as_deref() {
            None => {}
            Some([]) => definitions().try_for_each(|it| locking.update(it).map(drop))?,
            Some(names) => {
                for name in names {
                    let definition = &recipe.definitions[recipe.position(name)?];
                    if definition.file == position && !locking.update(definition)? {
                        let remedy = "name a pinned source, or a step with `network`; --rebuild runs any step again";
                        return Err(Diagnostic::new(
                            format!("`{name}` has nothing in the lock to update"),
                            remedy,
                        ));
                    }
                }
            }
        }
        Ok(locking)
    }

    /// Marks a definition for updating, and says whether it is of a kind that can be updated.
    fn update(&mut self, definition: &Definition) -> Result<bool> {
        let name = &definition.name.text;
        match definition.read_unexpanded()?.0 {
            recipe::Spec::Source(source)
                if !matches!(source.origin, recipe::source::Origin::Path(_)) =>
            {
                self.updated_sources.insert(name.clone());
            }
            recipe::Spec::Step(step)
                if step.network
                    || step
                        .install
                        .iter()
                        .flat_map(|it| &it.packages)
                        .any(|it| it.build.network)
                    || step.dockerfile.is_some()
                    || definition.has_expression_in("network") =>
            {
                self.updated_dockerfiles.extend(step.dockerfile.map(|_| name.clone()));
                let moment = format!("{:?} {}", std::time::SystemTime::now(), std::process::id());
                self.new_salts
                    .insert(self.name_of(name), format!("{:.16}", FileId::of(moment.as_bytes())));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// What the lock calls a source or step.
    pub(crate) fn name_of(&self, name: &str) -> String {
        format!("{}{}", self.prefix, unqualified(name))
    }

    /// For `mlb lock`: drops the pins and salts of this recipe that nothing can ask for any more.
    pub(crate) fn prune(&self, lock: &mut Lock, in_use: &[&Entry]) {
        let is_gone = |in_lock: &str, known: &BTreeSet<String>| {
            let name = in_lock.strip_prefix(&self.prefix);
            name.is_some_and(|name| !name.contains(':') && !known.contains(name))
        };
        lock.entries.retain(|entry| !is_gone(&entry.name, &self.pinned));
        lock.salts.retain(|step, _| !is_gone(step, &self.steps));
        for name in self.complete.iter().map(|source| self.name_of(source)) {
            let own = in_use.iter().filter(|entry| entry.name == name);
            match own.map(|entry| &entry.spec).collect::<Vec<_>>()[..] {
                [] => lock.entries.retain(|entry| entry.name != name),
                ref specs => lock.keep_only(&name, specs),
            }
        }
    }

    pub(crate) fn updates(&self, source: &str) -> bool {
        self.updated_sources.contains(source) || self.updated_dockerfiles.contains(source)
    }

    pub(super) fn note_complete(&mut self, source: &str) {
        self.complete.insert(source.into());
    }

    pub(super) fn salt(&self, step: &str) -> Option<String> {
        let name = self.name_of(step);
        self.new_salts.get(&name).or(self.lock.salts.get(&name)).cloned()
    }

    /// A source's pin, where that is known without reading a file of its `container`.
    pub(crate) fn known_pin(&self, node: &Node, container: Option<TreeId>) -> Option<&Entry> {
        let source = node.pinned()?;
        match &source.content {
            Content::Loaded(upstream) => self.pin_for(node, &source.hidden.apply(upstream.spec()?)),
            Content::InProject => None,
            Content::InSource(_) if !source.is_locked || self.updates(&node.definition) => None,
            Content::InSource(_) => self.lock.find_unread(
                &self.name_of(&node.definition),
                &source.hidden.apply(source.declared.spec()),
                container?,
            ),
        }
    }

    pub(crate) fn pin_for(&self, node: &Node, spec: &Spec) -> Option<&Entry> {
        let is_locked = node.pinned().is_some_and(|source| source.is_locked);
        self.lock
            .find(&self.name_of(&node.definition), spec)
            .filter(|_| is_locked && !self.updates(&node.definition))
    }

    /// `nodes` are those of its recipe.
    pub(super) fn check(&self, nodes: &[&Node]) -> Result<()> {
        if let Some(unused) = self
            .updated_sources
            .iter()
            .find(|name| nodes.iter().all(|node| node.definition != **name))
        {
            let remedy = format!("run `mlb lock --update {unused}`");
            return Err(Diagnostic::new(
                format!("the targets do not use `{unused}`, so this call cannot update it"),
                remedy,
            ));
        }
        for node in nodes.iter().filter(|_| self.is_frozen) {
            if let Work::Pinned(source) = &node.work
                && source.is_locked
                && matches!(&source.content, Content::Loaded(upstream) if upstream.spec().is_some())
                && self.known_pin(node, None).is_none()
            {
                return Err(unpinned(node).at(&source.span));
            }
        }
        Ok(())
    }
}

pub(crate) fn unpinned(node: &Node) -> Diagnostic {
    Diagnostic::new(
        format!("mlb.lock has no pin for `{}` as it is now, and --locked adds none", node.title),
        "run `mlb lock`",
    )
}

/// The params with `choices` that a source depends on, and whether nothing else can change its spec.
pub(super) fn axes(recipe: &Recipe, source: usize) -> Result<(Vec<Axis>, bool)> {
    let mut pending = Vec::new();
    for (_, _, variables) in
        recipe::order::dependencies_first(recipe, &[source], Definition::read_unexpanded)?
    {
        pending.extend(variables);
    }
    let (mut axes, mut is_closed, mut seen) = (Vec::new(), true, BTreeSet::new());
    while let Some(variable) = pending.pop() {
        let param =
            recipe.params.iter().find(|param| Variable::Param(param.name.text.clone()) == variable);
        match param {
            _ if !seen.insert(variable.clone()) => {}
            Some(param) => match (param.literal_choices(), param.default_variables()?) {
                (Some(choices), _) => axes.push((param.name.text.clone(), choices)),
                (None, variables) if variables.is_empty() => is_closed = false,
                (None, variables) => pending.extend(variables),
            },
            None => is_closed = false,
        }
    }
    axes.sort();
    Ok((axes, is_closed))
}
