//! Choosing the environment for `mlb develop`, and adding the project to it where the recipe does not.

use std::path::PathBuf;

use super::step::ENVIRONMENT_KEYS;
use super::value::{Kind, Table, Text, Value};
use super::{Definition, Recipe, Spec};
use crate::error::Result;

/// The keys of a script step that also suit the build of a package.
const OF_SCRIPTS: &[&str] = &["root", "tools", "host_paths", "host_packages"];

impl Recipe {
    /// A step and all that it extends, as far as that can be told without expanding anything.
    fn chain(&self, name: &str) -> Result<Vec<&Definition>> {
        let (mut chain, mut next) = (Vec::new(), Some(name.to_owned()));
        while let Some(name) = next {
            let definition = &self.definitions[self.position(&name)?];
            let Spec::Step(step) = definition.read_unexpanded()?.0 else { break };
            next = step.extends.as_ref().map(|base| base.text.clone());
            chain.push(definition);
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
            let rank = self.chain(&step.name.text)?.into_iter().any(is_default);
            best = best.filter(|(known, _)| *known && !rank).or(Some((rank, step)));
        }
        Ok(best.map(|(_, step)| step.name.text.clone()))
    }

    /// The folder of a step's recipe, if that is a Python package.
    pub fn package_beside(&self, step: &str) -> Option<PathBuf> {
        let folder = &self.definitions[self.position(step).ok()?].names.folder;
        mlb_fetchers::is_python_package(folder).then(|| folder.clone())
    }

    /// Adds a step that installs the package beside a target onto that, and gives its name.
    pub fn add_project_to(&mut self, target: &str) -> Result<String> {
        let own = &self.definitions[self.position(target)?];
        let (at, mut names) = (&own.name, own.names.clone());
        let [source, step] =
            ["project", "editable"].map(|part| at.with(&format!("{target}:{part}")));
        names.add(&source.text);
        let string = |text: &Text| Kind::String(super::unqualified(&text.text).into());
        let list = |item| Kind::List(vec![Value::generated(item, at)]);
        let of_source = Table::default().with("pypi", list(Kind::String(".".into())), at).with(
            "deps",
            Kind::Bool(false),
            at,
        );
        let shared = match own.is_install() {
            true => own.table.without(ENVIRONMENT_KEYS),
            false => own.table.only(OF_SCRIPTS),
        };
        let of_step =
            shared.with("extends", string(at), at).with("install", list(string(&source)), at);
        let (file, name, templates) = (own.file, step.text.clone(), own.templates.clone());
        for (name, is_step, table) in [(source, false, of_source), (step, true, of_step)] {
            let (names, templates) = (names.clone(), templates.clone());
            self.definitions.push(Definition { name, is_step, file, names, table, templates });
        }
        self.index().map(|()| name)
    }
}
