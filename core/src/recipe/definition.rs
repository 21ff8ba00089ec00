//! A source or step as it is written, and as it is once its expressions are expanded.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::expression::OPEN;
use super::files::RecipeFiles;
use super::names::{Names, check_name};
use super::reader::Reader;
use super::source::{Origin, SourceSpec};
use super::step::{self, StepSpec};
use super::template::Templates;
use super::value::{Bindings, Kind, Table, Text, Value};
use super::variable::Variable;
use crate::error::Result;
use crate::host::tools::tool_id;

/// A source or step as it is written, with its template and `[defaults]` applied.
#[derive(Debug)]
pub(crate) struct Definition {
    /// The qualified name.
    pub(crate) name: Text,
    pub(crate) is_step: bool,
    /// The position of its file.
    pub(crate) file: usize,
    pub(crate) names: Names,
    pub(super) table: Table,
    /// The values of its templates' params.
    pub(super) templates: Vec<Arc<Bindings>>,
}

/// A source or step after its expressions are expanded.
pub(crate) enum Spec {
    Source(Box<SourceSpec>),
    Step(Box<StepSpec>),
}

impl Spec {
    pub(crate) fn installed(&self) -> &[Text] {
        if let Self::Step(step) = self { step.installed() } else { &[] }
    }
}

/// For each file, what its names can stand for.
pub(super) fn names_in(files: &RecipeFiles) -> Result<Vec<Names>> {
    let mut own = Vec::new();
    for file in files.iter() {
        let entries = file.top.section("source")?.iter().chain(file.top.section("step")?);
        own.push(Vec::from_iter(entries.map(|(name, _)| file.qualified(name).text)));
    }
    let names = files.iter().enumerate().map(|(position, file)| {
        let known = file.included.iter().chain([&position]).flat_map(|it| own[*it].iter().cloned());
        let (prefixes, folder) = (vec![file.prefix.clone()], file.folder.clone());
        Names { prefixes, known: Arc::new(known.collect()), folder }
    });
    Ok(names.collect())
}

impl Definition {
    /// The definitions of all files, in the order of their texts.
    pub(super) fn all_in(files: &RecipeFiles, names: &[Names]) -> Result<Vec<Self>> {
        let (templates, mut all) = (Templates::read(files)?, Vec::new());
        for (position, (file, names)) in files.iter().zip(names).enumerate() {
            let defaults = file.top.get("defaults").map(Value::table).transpose()?;
            let defaults = &defaults.cloned().unwrap_or_default();
            step::check_keys(defaults)?;
            for (is_step, section) in [(false, "source"), (true, "step")] {
                for (name, value) in file.top.section(section)? {
                    check_name(name)?;
                    let (mut table, mut names) = (value.table()?.clone(), names.clone());
                    let mut used = Vec::new();
                    if is_step {
                        (table, used) = templates.apply(&table, position)?;
                        names.prefixes.extend(used.iter().map(|it| it.prefix.clone()));
                        table = with_defaults(&table, defaults)?;
                    }
                    let name = file.qualified(name);
                    all.push(Self { name, is_step, file: position, names, table, templates: used });
                }
            }
        }
        all.sort_by_key(|definition| definition.name.span.start);
        Ok(all)
    }

    /// Reads the definition without expanding expressions, and also returns the variables in them.
    pub(crate) fn read_unexpanded(&self) -> Result<(Spec, BTreeSet<Variable>)> {
        Reader::unexpanded(|reader| self.read(reader))
    }

    pub(crate) fn is_locked_source(&self) -> Result<bool> {
        let Spec::Source(source) = self.read_unexpanded()?.0 else { return Ok(false) };
        Ok(source.lock && !matches!(source.origin, Origin::Path(_)))
    }

    pub(crate) fn has_secrets(&self) -> bool {
        self.table.get("secrets").or(self.table.get("ssh")).is_some()
    }

    pub(crate) fn is_dockerfile(&self) -> bool {
        self.is_step && self.table.get("dockerfile").is_some()
    }

    pub(crate) fn is_pypi_source(&self) -> bool {
        !self.is_step && self.table.get("pypi").is_some()
    }

    pub(crate) fn is_install(&self) -> bool {
        self.is_step && self.table.get("install").is_some()
    }

    pub(crate) fn gpus(&self, reader: &mut Reader) -> Result<u32> {
        step::gpus(&self.table, reader)
    }

    pub(crate) fn has_expression_in(&self, key: &str) -> bool {
        self.table.get(key).is_some_and(|it| it.text().is_ok_and(|text| text.text.contains(OPEN)))
    }

    pub(crate) fn read(&self, reader: &mut Reader) -> Result<Spec> {
        Ok(if self.is_step {
            Spec::Step(Box::new(StepSpec::read((&self.name, &self.names), &self.table, reader)?))
        } else {
            Spec::Source(Box::new(SourceSpec::read(&self.name, &self.table, reader)?))
        })
    }

    /// The params of its templates that are text, as far as they follow from the variables that it has `used`.
    pub(crate) fn arguments(
        &self,
        used: &BTreeSet<Variable>,
        reader: &mut Reader,
    ) -> Result<Vec<(String, String)>> {
        let mut found = Vec::new();
        for argument in self.templates.iter().flat_map(|it| &it.arguments) {
            if matches!(argument.value.kind, Kind::String(_)) && argument.variables.is_subset(used)
            {
                found.extend(
                    reader.string(Some(&argument.value))?.map(|it| (argument.name.clone(), it)),
                );
            }
        }
        Ok(found)
    }

    pub(crate) fn tool_id(&self, declared: &str) -> String {
        tool_id(declared, (self.file > 0).then_some(&self.names.folder))
    }

    /// The qualified name of the source or step, other than this one, that a written name means.
    pub(crate) fn other(&self, written: &str) -> Option<String> {
        self.names.find(written).filter(|name| *name != self.name.text)
    }

    /// The same for a text that may be `NAME/folder`, with that folder.
    pub(crate) fn other_tree<'t>(&self, written: &'t str) -> Option<(String, &'t str)> {
        let (name, inside) = self.names.split(written);
        Some((self.other(name)?, inside))
    }
}

fn with_defaults(own: &Table, defaults: &Table) -> Result<Table> {
    match (own.get("dockerfile"), own.get("install")) {
        (Some(_), _) => own.over(&defaults.only(step::SHARED_KEYS), ""),
        (_, Some(_)) => own.over(&defaults.without(step::NOT_WITH_INSTALL), "env"),
        _ => own.over(defaults, "env"),
    }
}
