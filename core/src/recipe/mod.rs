//! Reads a recipe, `mlb.toml`. Its strings may hold `${{ expressions }}` that use params and the
//! output of probes (scripts that examine the machine). Parsing checks all that does not depend on
//! those values. Sources and steps are kept as written, and read again for each set of values.

pub(crate) mod cache;
mod definition;
mod editable;
mod env;
pub(crate) mod expression;
pub(crate) mod files;
mod healthcheck;
pub(crate) mod image;
pub(crate) mod names;
mod of_dockerfile;
pub(crate) mod order;
pub(crate) mod param;
pub(crate) mod reader;
#[cfg(test)]
mod schema_tests;
pub(crate) mod sharing;
pub(crate) mod slurm;
pub(crate) mod source;
pub(crate) mod ssh;
pub(crate) mod step;
mod template;
mod typecheck;
pub(crate) mod units;
pub(crate) mod value;
pub(crate) mod variable;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use self::cache::AllSettings;
pub(crate) use self::definition::{Definition, Spec};
use self::expression::Interpolated;
use self::files::RecipeFiles;
use self::names::{Names, unqualified};
pub use self::of_dockerfile::DockerfileCall;
use self::param::Param;
use self::reader::Reader;
use self::sharing::Sharing;
use self::slurm::SlurmSettings;
use self::source::SourceSpec;
use self::value::Text;
use self::variable::Variable;
use crate::error::{Diagnostic, Result, TextFile};
use crate::host::quoted;

/// A recipe with all that it includes. The names of their sources, steps, params and probes are qualified.
#[derive(Debug)]
pub struct Recipe {
    pub(crate) files: RecipeFiles,
    /// Whether mlb generated the recipe for a Dockerfile that was named in its place.
    pub(crate) is_dockerfile: bool,
    /// The `ONBUILD` triggers that an earlier plan's run has found, by the titles of the images.
    pub found_triggers: BTreeMap<String, Vec<String>>,
    pub(crate) params: Vec<Param>,
    /// Each script starts in the first file's folder.
    pub(crate) probes: BTreeMap<String, Text>,
    /// The sources and steps, in the order of the text.
    pub(crate) definitions: Vec<Definition>,
    positions: BTreeMap<String, usize>,
    /// What the names at the top of the first file stand for.
    names: Names,
    pub slurm: SlurmSettings,
}

/// The keys at the top of a recipe that may hold expressions, and that concern the whole run.
pub(crate) struct Settings {
    pub(crate) name: String,
    pub(crate) default: Option<Vec<Text>>,
    pub(crate) sharing: Sharing,
}

impl Recipe {
    pub fn parse(file: &TextFile) -> Result<Self> {
        let files = RecipeFiles::read(file)?;
        let mut names = definition::names_in(&files).map_err(|it| files.locate(it))?;
        let definitions = Definition::all_in(&files, &names).map_err(|it| files.locate(it))?;
        let mut recipe = Self {
            files,
            is_dockerfile: false,
            found_triggers: BTreeMap::new(),
            params: Vec::new(),
            probes: BTreeMap::new(),
            definitions,
            positions: BTreeMap::new(),
            names: names.swap_remove(0),
            slurm: SlurmSettings::default(),
        };
        let checked =
            recipe.read_tops().and_then(|()| recipe.index()).and_then(|()| recipe.check());
        checked.map_err(|diagnostic| recipe.settle(diagnostic))?;
        Ok(recipe)
    }

    /// Reads the params, probes and `[slurm]` of each file.
    fn read_tops(&mut self) -> Result<()> {
        for file in self.files.iter() {
            for (name, value) in file.top.section("params")? {
                let mut param = Param::read(name, value)?;
                param.name = file.qualified(name);
                self.params.push(param);
            }
            // A cluster's node may lack the folder, which the planner finds out by itself.
            let entering = match file.prefix.is_empty() {
                true => String::new(),
                false => format!("cd {} 2> /dev/null; ", quoted(&file.folder.to_string_lossy())),
            };
            for (name, script) in file.top.section("probe")? {
                param::check_identifier(name)?;
                let script = script.text()?;
                let whole = script.with(&format!("{entering}{}", script.text));
                self.probes.insert(file.qualified(name).text, whole);
            }
        }
        for file in self.files.iter().rev() {
            let own = SlurmSettings::read(&file.top)?.for_includer(&file.prefix);
            self.slurm = std::mem::take(&mut self.slurm).with(&own);
        }
        Ok(())
    }

    fn index(&mut self) -> Result<()> {
        self.positions.clear();
        for (position, Definition { name, .. }) in self.definitions.iter().enumerate() {
            if self.positions.insert(name.text.clone(), position).is_some() {
                let message = format!("`{}` names both a source and a step", name.text);
                return Err(Diagnostic::new(message, "rename one of them").at(&name.span));
            }
        }
        Ok(())
    }

    /// Makes an error point into the right file, or nowhere in a generated recipe that the user never saw.
    pub(crate) fn settle(&self, diagnostic: Diagnostic) -> Diagnostic {
        match self.is_dockerfile {
            true => diagnostic.nowhere_in_recipe(),
            false => self.files.locate(diagnostic),
        }
    }

    /// The folder that relative paths in the recipe start from.
    pub fn folder(&self) -> &Path {
        &self.files[0].folder
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        let known = self.positions.keys().map(String::as_str);
        self.positions.get(name).copied().ok_or_else(|| match unqualified(name) {
            // An included recipe has named a third one, which is out of its reach.
            written if written.contains('/') => Diagnostic::new(
                format!("unknown source or step `{written}`"),
                "correct the name, or add its recipe to `include` in this one",
            ),
            _ => Diagnostic::unknown("source or step", name, known),
        })
    }

    /// The definition with a qualified name that is known to exist.
    pub(crate) fn definition(&self, name: &str) -> &Definition {
        &self.definitions[self.positions[name]]
    }

    /// Like `position`, with an error that points to the name.
    fn position_of(&self, name: &Text) -> Result<usize> {
        self.position(&name.text).map_err(|diagnostic| diagnostic.at(&name.span))
    }

    /// The sources and steps that a definition uses.
    pub(crate) fn references(&self, definition: &Definition, spec: &Spec) -> Vec<Text> {
        [&self.seen_by(definition, spec), spec.installed()].concat()
    }

    /// Those that it uses other than by installing them.
    pub(crate) fn seen_by(&self, definition: &Definition, spec: &Spec) -> Vec<Text> {
        match spec {
            Spec::Source(source) => Vec::from_iter(self.container_of(source).map(|(name, _)| name)),
            Spec::Step(step) => {
                let of_dockerfile = step.dockerfile.iter().flat_map(|file| {
                    let bases = (file.bases.iter())
                        .filter_map(|(_, it)| Some(it.with(&definition.other(&it.text)?)));
                    let contexts = file.contexts.iter().map(|(_, it)| it).chain(&file.context);
                    bases.chain(
                        contexts
                            .filter_map(|it| Some(it.with(&definition.other_tree(&it.text)?.0))),
                    )
                });
                step.seen().into_iter().cloned().chain(of_dockerfile).collect()
            }
        }
    }

    /// Whether a source or step is an image, as far as that can be told without expanding anything.
    pub(crate) fn is_image(&self, name: &str) -> Result<bool> {
        let mut name = name.to_owned();
        loop {
            match self.definitions[self.position(&name)?].read_unexpanded()?.0 {
                Spec::Source(source) => return Ok(source.is_image()),
                Spec::Step(step) => match step.extends {
                    Some(base) => name = base.text,
                    None => return Ok(step.dockerfile.is_some()),
                },
            }
        }
    }

    /// For a list of packages that is a file in another source: that source, and the path in it.
    pub(crate) fn container_of<'s>(&self, source: &'s SourceSpec) -> Option<(Text, &'s str)> {
        let file = source.list_file()?;
        let written = file.text.strip_prefix("/mlb/").unwrap_or(&file.text);
        let (name, inside) = self.definition(&source.name.text).other_tree(written)?;
        (!inside.is_empty() && !self.definition(&name).is_step).then(|| (file.with(&name), inside))
    }

    pub(crate) fn settings(&self, reader: &mut Reader) -> Result<Settings> {
        let top = &self.files[0].top;
        let default = top.get("default").map(|names| reader.texts(Some(names))).transpose()?;
        Ok(Settings {
            name: reader.string(top.get("name"))?.unwrap_or_else(|| "default".into()),
            default: default.map(|all| all.into_iter().map(|it| self.names.qualify(it)).collect()),
            sharing: self.sharing(reader)?,
        })
    }

    /// Only the first file says where results go and whose are trusted. Any may require the sandbox.
    pub(crate) fn sharing(&self, reader: &mut Reader) -> Result<Sharing> {
        let mut sharing = Sharing::read(&self.files[0].top, reader)?;
        for file in self.files.iter().skip(1) {
            sharing.require_sandbox |= reader.flag(file.top.get("require_sandbox"))? == Some(true);
        }
        Ok(sharing)
    }

    /// The `[cache.NAME]` tables of the file at this position.
    pub(crate) fn caches(&self, file: usize, reader: &mut Reader) -> Result<AllSettings> {
        cache::read(&self.files[file].top, reader)
    }

    /// Reads every part without expanding it, to find errors even in steps that no target needs.
    fn check(&self) -> Result<()> {
        for (position, param) in self.params.iter().enumerate() {
            param.check(&mut |string| self.check_variables(string, &self.params[..position]))?;
        }
        let mut unexpanded =
            |string: &Interpolated| self.check_variables(string, &self.params).map(|()| None);
        let mut reader = Reader::new(&mut unexpanded);
        for name in self.settings(&mut reader)?.default.unwrap_or_default() {
            self.position_of(&name)?;
        }
        for (position, file) in self.files.iter().enumerate() {
            self.caches(position, &mut reader)?;
            let placed = file.top.get("slurm").map(|slurm| slurm.table()?.section("step"));
            for (name, _) in placed.transpose()?.unwrap_or_default() {
                self.position_of(&name.with(&names::in_recipe(&file.prefix, &name.text)))?;
            }
        }
        let all: Vec<_> = (0..self.definitions.len()).collect();
        order::dependencies_first(self, &all, |definition| Ok((definition.read(&mut reader)?, ())))
            .map(drop)
    }

    fn check_variables(&self, string: &Interpolated, params: &[Param]) -> Result<()> {
        let is_among =
            |params: &[Param], name: &str| params.iter().any(|param| param.name.text == name);
        // A mistake in a value that a step gives to a template is shown there.
        for value in string.arguments().into_iter().map(|argument| &argument.value) {
            if let Ok(text) = value.scalar() {
                self.check_variables(&Interpolated::parse(&text, &value.bindings)?, params)?;
            }
        }
        for variable in string.variables()? {
            let (prefix, of_template) = string.surroundings();
            let (name, written) = (variable.name(), unqualified(variable.name()));
            let in_reach = |name: &str| name.strip_prefix(prefix) == Some(unqualified(name));
            let diagnostic = match &variable {
                Variable::Param(_) if is_among(params, name) => continue,
                Variable::Param(_) if is_among(&self.params, name) => Diagnostic::new(
                    format!("`{written}` is used before it is defined"),
                    "a default may use only the params above it",
                ),
                Variable::Param(_) => {
                    let names = params.iter().map(|param| &*param.name.text);
                    let names = names.filter(|it| in_reach(it)).map(unqualified);
                    Diagnostic::unknown("param", written, of_template.chain(names))
                }
                Variable::Probe(_) if !self.probes.contains_key(name) => {
                    let names = self.probes.keys().filter(|it| in_reach(it));
                    Diagnostic::unknown("probe", written, names.map(|it| unqualified(it)))
                }
                _ => continue,
            };
            return Err(diagnostic.at(string.span()));
        }
        Ok(())
    }

    /// The cached steps that no other cached step uses: the default targets. A use by an expression
    /// does not count, so that choosing targets runs no probe.
    pub(crate) fn unused_steps(&self) -> Result<Vec<usize>> {
        let (mut cached, mut used) = (Vec::new(), HashSet::new());
        for (position, definition) in self.definitions.iter().enumerate() {
            let (spec, _) = definition.read_unexpanded()?;
            if matches!(&spec, Spec::Step(step) if step.cache) {
                cached.push(position);
                used.extend(self.references(definition, &spec).into_iter().map(|name| name.text));
            }
        }
        cached.retain(|position| !used.contains(&self.definitions[*position].name.text));
        Ok(cached)
    }
}
