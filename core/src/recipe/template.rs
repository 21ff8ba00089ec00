//! `[template.NAME]`: step keys with params of their own, which a step takes with `use` and `with`.

use std::sync::Arc;

use super::expression::OPEN;
use super::files::RecipeFiles;
use super::names::check_name;
use super::param::Param;
use super::step;
use super::value::{Bindings, Kind, Table, Text, Value};
use crate::error::{Diagnostic, Result};

pub(super) const USING_KEYS: &[&str] = &["use", "with"];
const PARAMS: &str = "params";
const MAX_DEPTH: usize = 64;

struct Template<'a> {
    /// The qualified name.
    name: String,
    /// The position of its file.
    file: usize,
    table: &'a Table,
    params: Vec<Param>,
}

pub(super) struct Templates<'a> {
    files: &'a RecipeFiles,
    all: Vec<Template<'a>>,
}

impl<'a> Templates<'a> {
    pub(super) fn read(files: &'a RecipeFiles) -> Result<Self> {
        let mut all = Vec::new();
        for (position, file) in files.iter().enumerate() {
            for (name, value) in file.top.section("template")? {
                check_name(name)?;
                let table = value.table()?;
                table.check_keys("template key", &keys())?;
                let params = table.section(PARAMS)?.iter().map(|(it, own)| Param::read(it, own));
                let (name, params) = (file.qualified(name).text, params.collect::<Result<_>>()?);
                all.push(Template { name, file: position, table, params });
            }
        }
        let templates = Self { files, all };
        templates.all.iter().try_for_each(|template| templates.check_for_cycle(template))?;
        Ok(templates)
    }

    /// A step's own keys over those of its template, and the bindings of each template that gave any.
    pub(super) fn apply(
        &self,
        own: &Table,
        mut file: usize,
    ) -> Result<(Table, Vec<Arc<Bindings>>)> {
        let (mut merged, mut latest) = (own.without(USING_KEYS), own.clone());
        let mut used = Vec::new();
        while let Some((template, name)) = self.used_by(&latest, file)? {
            let bindings = self.bind(template, &name, latest.section("with")?)?;
            latest = template.table.without(&[PARAMS]).bound_to(&bindings);
            latest
                .values_mut()
                .filter(|(key, _)| *key != "run")
                .for_each(|(_, it)| put_collections(it));
            merged = merged.over(&latest.without(USING_KEYS), "env")?;
            file = template.file;
            used.push(bindings);
        }
        Ok((merged, used))
    }

    /// The template that a table of this file names in `use`, and that name.
    fn used_by(&self, table: &Table, file: usize) -> Result<Option<(&Template<'a>, Text)>> {
        let Some(name) = table.get("use").map(Value::text).transpose()? else {
            return table.get("with").map_or(Ok(None), |with| {
                let message = "`with` gives values to a template";
                Err(Diagnostic::new(message, "name one in `use`, or remove this").at(&with.span))
            });
        };
        let own = &self.files[file];
        let reachable = self.all.iter().filter_map(|template| match template.file == file {
            true => Some((&template.name[own.prefix.len()..], template)),
            false => own.included.contains(&template.file).then_some((&*template.name, template)),
        });
        match reachable.clone().find(|(written, _)| *written == name.text) {
            Some((_, template)) => Ok(Some((template, name))),
            None => Err(Diagnostic::unknown("template", &name.text, reachable.map(|it| it.0))
                .at(&name.span)),
        }
    }

    fn check_for_cycle(&self, first: &Template) -> Result<()> {
        let (mut chain, mut last) = (vec![&*first.name], first);
        while let Some((next, name)) = self.used_by(last.table, last.file)? {
            let is_cycle = chain.contains(&&*next.name);
            chain.push(&next.name);
            if is_cycle || chain.len() > MAX_DEPTH {
                let fault = if is_cycle { "form a cycle" } else { "are nested too deep" };
                let message = format!("these templates {fault}: {}", chain.join(" -> "));
                return Err(name.diagnostic(message, "remove one of these links"));
            }
            last = next;
        }
        Ok(())
    }

    /// Gives the template's params the `given` values, or else their defaults.
    fn bind(
        &self,
        template: &Template,
        at: &Text,
        given: &[(Text, Value)],
    ) -> Result<Arc<Bindings>> {
        let known = || template.params.iter().map(|param| param.name.text.as_str());
        if let Some((name, _)) = given.iter().find(|(name, _)| known().all(|it| it != name.text)) {
            let what = format!("param of the template `{}`:", at.text);
            return Err(Diagnostic::unknown(&what, &name.text, known()).at(&name.span));
        }
        let mut bindings = Arc::new(Bindings::of_recipe(&self.files[template.file].prefix));
        for param in &template.params {
            let value = given.iter().find(|(name, _)| name.text == param.name.text);
            let argument = param.argument(value.map(|(_, value)| value), &bindings, at)?;
            bindings = Arc::new(bindings.with(argument));
        }
        Ok(bindings)
    }
}

/// The keys of a template.
pub(super) fn keys() -> Vec<&'static str> {
    let of_steps = [step::SCRIPT_KEYS, step::DOCKERFILE_KEYS, step::SHARED_KEYS].concat();
    [&of_steps[..], &["dockerfile", PARAMS], USING_KEYS].concat()
}

/// An expression gives only text. So a string that is just `${{ NAME }}`, for a param whose value is
/// a list or a table, is replaced by that value. Inside a list, a list's items take its place.
fn put_collections(value: &mut Value) {
    let collection_of = |value: &Value| {
        let Kind::String(text) = &value.kind else { return None };
        let name = text.strip_prefix(OPEN)?.strip_suffix("}}")?.trim();
        let argument = &value.bindings.argument(name)?.value;
        matches!(argument.kind, Kind::List(_) | Kind::Table(_)).then(|| argument.clone())
    };
    if let Some(collection) = collection_of(value) {
        *value = collection;
        return;
    }
    match &mut value.kind {
        Kind::List(items) => {
            let spliced = items.drain(..).flat_map(|item| match collection_of(&item) {
                Some(Value { kind: Kind::List(inner), .. }) => inner,
                _ => vec![item],
            });
            *items = spliced.collect();
        }
        Kind::Table(table) => table.values_mut().for_each(|(_, inner)| put_collections(inner)),
        _ => {}
    }
}
