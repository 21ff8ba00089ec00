//! Choosing the environment for `mlb develop`, and adding the project to it where the recipe does not.

use mlb_fetchers::LockFile;

use super::source::Origin;
use super::step::{ENVIRONMENT_KEYS, StepSpec};
use super::value::{Kind, Table, Text, Value};
use super::{Definition, Recipe, Spec, order};
use crate::error::Result;

/// The keys of a script step that also suit the build of a package.
const OF_SCRIPTS: &[&str] = &["root", "tools", "host_paths", "host_packages"];

impl Recipe {
    /// A step and all that it extends, as far as that can be told without expanding anything.
    fn chain(&self, name: &str) -> Result<Vec<(&Definition, StepSpec)>> {
        let (mut chain, mut next) = (Vec::new(), Some(name.to_owned()));
        while let Some(name) = next {
            let definition = &self.definitions[self.position(&name)?];
            let Spec::Step(step) = definition.read_unexpanded()?.0 else { break };
            next = step.extends.as_ref().map(|base| base.text.clone());
            chain.push((definition, *step));
        }
        Ok(chain)
    }

    /// The first file's last step with `install`. One that is or extends a default target comes before
    /// the others.
    pub fn development_target(&self) -> Result<Option<String>> {
        let (settings, _) = super::Reader::unexpanded(|reader| self.settings(reader))?;
        let (defaults, mut best) = (settings.default.unwrap_or_default(), None);
        for step in self.definitions.iter().filter(|it| it.file == 0 && it.is_install()) {
            let is_default =
                |it: &Definition| defaults.iter().any(|name| name.text == it.name.text);
            let rank = self.chain(&step.name.text)?.iter().any(|(it, _)| is_default(it));
            best = best.filter(|(known, _)| *known && !rank).or(Some((rank, step)));
        }
        Ok(best.map(|(_, step)| step.name.text.clone()))
    }

    /// Whether any step of an environment is made from the folder of its recipe, or of a part of that.
    fn has_project_in(&self, chain: &[(&Definition, StepSpec)]) -> Result<bool> {
        let taken = chain.iter().flat_map(|(_, step)| step.installed().iter().chain(&step.inputs));
        let taken: Vec<_> = taken.map(|name| self.position_of(name)).collect::<Result<_>>()?;
        let home = &chain[0].0.names.folder;
        let all = order::dependencies_first(self, &taken, Definition::read_unexpanded)?;
        Ok(all.iter().any(|(position, spec, _)| {
            let Spec::Source(source) = spec else { return false };
            let Origin::Path(spec) = &source.origin else { return false };
            let path = self.definitions[*position].names.folder.join(&spec.path.text);
            path.canonicalize().is_ok_and(|path| home.starts_with(path))
        }))
    }

    /// If the folder of a target's recipe is a Python package that the target does not install, adds a
    /// step that does, and gives its name. `is_frozen` says that the lock may get no new pin.
    pub fn add_project_to(&mut self, target: &str, is_frozen: bool) -> Result<Option<String>> {
        let chain = self.chain(target)?;
        let Some((own, _)) = chain.first() else { return Ok(None) };
        let folder = &own.names.folder;
        if !mlb_fetchers::is_python_package(folder) || self.has_project_in(&chain)? {
            return Ok(None);
        }
        let (at, mut names) = (&own.name, own.names.clone());
        let [source, step] =
            ["project", "editable"].map(|part| at.with(&format!("{target}:{part}")));
        names.add(&source.text);
        let string = |text: &Text| Kind::String(super::unqualified(&text.text).into());
        let list = |item| Kind::List(vec![Value::generated(item, at)]);
        let has_pin = |lock: mlb_fetchers::Lock| {
            lock.entries.iter().any(|entry| entry.name.ends_with(super::unqualified(&source.text)))
        };
        let is_locked = !is_frozen || LockFile::in_folder(folder).read().is_ok_and(has_pin);
        let of_source = Table::default()
            .with("pypi", list(Kind::String(".".into())), at)
            .with("deps", Kind::Bool(false), at)
            .with("lock", Kind::Bool(is_locked), at);
        let shared = match own.is_install() {
            true => own.table.without(ENVIRONMENT_KEYS),
            false => own.table.only(OF_SCRIPTS),
        };
        let of_step =
            shared.with("extends", string(at), at).with("install", list(string(&source)), at);
        let (file, name) = (own.file, step.text.clone());
        for (name, is_step, table) in [(source, false, of_source), (step, true, of_step)] {
            self.definitions.push(Definition { name, is_step, file, names: names.clone(), table });
        }
        self.index().map(|()| Some(name))
    }
}
