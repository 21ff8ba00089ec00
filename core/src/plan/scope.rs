//! The values of params, probes and host facts. Each is worked out when it is first used.

use std::collections::{BTreeMap, BTreeSet};

use mlb_store::secret::{MASK, Redactor, is_distinctive, is_secret, redact, url_credentials};

use super::machines::Pool;
use super::sites::Sites;
use crate::error::{Diagnostic, Result};
use crate::host::machine;
use crate::recipe::Definition;
use crate::recipe::expression::Interpolated;
use crate::recipe::names::unqualified;
use crate::recipe::param::{given_for, is_set_by};
use crate::recipe::reader::Reader;
use crate::recipe::variable::{Scalar, Variable};

/// The values for one entry of a matrix.
pub(super) struct Scope<'a> {
    sites: &'a Sites<'a>,
    /// The params that the request sets.
    given: BTreeMap<&'a str, &'a str>,
    /// Each param's value, and the variables that went into it.
    params: BTreeMap<String, (Scalar, BTreeSet<Variable>)>,
    /// The params and probes that look like secrets, or that became the credentials of a URL.
    secrets: BTreeMap<Variable, String>,
    /// The same for the params of each step's templates.
    secret_arguments: BTreeMap<String, BTreeMap<String, String>>,
    /// The values that any step gives to a variable or `ARG` which is a secret.
    assigned_secrets: BTreeSet<String>,
    /// The values that come from the caller or a probe, and that the recipe does not spell out.
    passed: BTreeMap<Variable, String>,
}

impl<'a> Scope<'a> {
    /// Checks the given values at once, even those that no target uses. A plain name may also fit the
    /// params of included recipes, which are checked where they are used.
    pub(super) fn new(sites: &'a Sites<'a>, given: BTreeMap<&'a str, &'a str>) -> Result<Self> {
        let mut scope = Self {
            sites,
            given: given.clone(),
            params: BTreeMap::new(),
            secrets: BTreeMap::new(),
            secret_arguments: BTreeMap::new(),
            assigned_secrets: BTreeSet::new(),
            passed: BTreeMap::new(),
        };
        let names = || sites.recipe.params.iter().map(|param| &param.name.text);
        for given in given.keys() {
            if names().any(|name| name == given) || !names().any(|name| is_set_by(name, given)) {
                scope.param(given)?;
            }
        }
        Ok(scope)
    }

    /// Runs `read`, and also gives the variables that it used, directly or through a default.
    pub(super) fn read<T>(
        &mut self,
        read: impl FnOnce(&mut Reader) -> Result<T>,
    ) -> Result<(T, BTreeSet<Variable>)> {
        self.read_for(self.sites.pool_of(None, 0).as_ref(), read)
    }

    fn host_fact(&self, variable: &Variable, pool: Option<&Pool>) -> Result<Option<String>> {
        Ok(match variable {
            Variable::Param(_) => None,
            Variable::Probe(name) => Some(self.sites.probe(name, pool)?),
            Variable::Arch => Some(machine::ARCH.into()),
            Variable::Cpu => Some(self.sites.cpu(pool)?),
        })
    }

    /// A param has one value for all steps, so the facts behind it must hold where each of them runs.
    fn check_holds_in(
        &self,
        pool: Option<&Pool>,
        param: &str,
        behind: &BTreeSet<Variable>,
    ) -> Result<()> {
        let usual = self.sites.pool_of(None, 0);
        for variable in behind.iter().filter(|_| pool != usual.as_ref()) {
            if self.host_fact(variable, pool)? != self.host_fact(variable, usual.as_ref())? {
                let message = format!(
                    "the param `{param}` comes from a host fact that differs where a step with it runs"
                );
                return Err(Diagnostic::new(
                    message,
                    "set it with -p, or use the probe in the step itself",
                ));
            }
        }
        Ok(())
    }

    /// Like [`Self::read`], with the host facts of a pool, or without one of this machine.
    pub(super) fn read_for<T>(
        &mut self,
        pool: Option<&Pool>,
        read: impl FnOnce(&mut Reader) -> Result<T>,
    ) -> Result<(T, BTreeSet<Variable>)> {
        let mut used = BTreeSet::new();
        let mut expand = |string: &Interpolated| {
            let mut values = BTreeMap::new();
            for variable in string.variables()? {
                let value = match &variable {
                    Variable::Param(name) => {
                        let (value, behind) = self.param(name)?;
                        self.check_holds_in(pool, name, &behind)?;
                        used.extend(behind);
                        value
                    }
                    fact => {
                        let value = self.host_fact(fact, pool)?.unwrap_or_default();
                        self.passed.insert(fact.clone(), value.clone());
                        Scalar::Text(value)
                    }
                };
                used.insert(variable.clone());
                values.insert(variable, value);
            }
            let text = string.render(&values)?;
            let (credentials, shown) = (url_credentials(&text), redact(&text));
            let values = values.into_iter().map(|(variable, value)| (variable, value.to_string()));
            self.secrets.extend(values.filter(|(variable, value)| {
                let is_in_url = |credential: &&str| {
                    credential.contains(value) || value.ends_with(&format!(":{credential}"))
                };
                is_secret(unqualified(variable.name()), value)
                    || (!shown.contains(value) && credentials.iter().any(is_in_url))
            }));
            Ok(Some(text))
        };
        let mut reader = Reader::new(&mut expand);
        let value = read(&mut reader)?;
        let assigned = reader.secrets;
        self.assigned_secrets.extend(assigned);
        Ok((value, used))
    }

    pub(super) fn given(&self) -> &BTreeMap<&'a str, &'a str> {
        &self.given
    }

    /// The params among `used`, with their values.
    pub(super) fn values(&self, used: &BTreeSet<Variable>) -> BTreeMap<String, String> {
        let params =
            self.params.iter().filter(|(name, _)| used.contains(&Variable::Param((*name).clone())));
        params.map(|(name, (value, _))| (name.clone(), value.to_string())).collect()
    }

    /// Finds the secrets among the values that a step gives to its templates.
    pub(super) fn note_arguments(
        &mut self,
        step: &Definition,
        pool: Option<&Pool>,
        used: &BTreeSet<Variable>,
    ) -> Result<()> {
        for (name, value) in self.read_for(pool, |reader| step.arguments(used, reader))?.0 {
            if is_secret(&name, &value) {
                self.secret_arguments
                    .entry(step.name.text.clone())
                    .or_default()
                    .insert(name, value);
            }
        }
        Ok(())
    }

    /// The secrets among a step's templates' params and the variables that it has `used`, by name.
    pub(super) fn secrets_of(
        &self,
        step: &str,
        used: &BTreeSet<Variable>,
    ) -> BTreeMap<String, String> {
        let own = self.secret_arguments.get(step).cloned().unwrap_or_default();
        own.into_iter().chain(self.secrets_in(used)).collect()
    }

    /// The secrets among `used`, by name.
    pub(super) fn secrets_in(&self, used: &BTreeSet<Variable>) -> BTreeMap<String, String> {
        let secrets = self.secrets.iter().filter(|(variable, _)| used.contains(variable));
        secrets.map(|(variable, value)| (variable.name().into(), value.clone())).collect()
    }

    /// A param's value with its secrets masked, for records and messages.
    pub(super) fn shown(&self, name: &str, value: &str) -> String {
        if self.secrets.contains_key(&Variable::Param(name.into()))
            || is_secret(unqualified(name), value)
            || self.is_within_a_secret(value)
        {
            return MASK.into();
        }
        let behind = self.params.get(name).map(|(_, behind)| self.redactor(behind));
        behind.unwrap_or_default().text(value)
    }

    /// Whether a param with a harmless name has become a secret. A small part of one, such as a version, has not.
    fn is_within_a_secret(&self, value: &str) -> bool {
        let arguments = self.secret_arguments.values().flat_map(BTreeMap::values);
        let mut all = self.assigned_secrets.iter().chain(self.secrets.values()).chain(arguments);
        all.any(|secret| secret == value || (is_distinctive(value) && secret.contains(value)))
    }

    pub(super) fn redactor(&self, used: &BTreeSet<Variable>) -> Redactor {
        let mut redactor = Redactor::default();
        for (name, value) in self.secrets_in(used) {
            redactor.add_secret(&name, value.as_bytes());
        }
        redactor
    }

    pub(super) fn passed<'s>(
        &'s self,
        used: &'s BTreeSet<Variable>,
    ) -> impl Iterator<Item = &'s str> {
        used.iter().filter_map(|variable| self.passed.get(variable)).map(String::as_str)
    }

    fn param(&mut self, name: &str) -> Result<(Scalar, BTreeSet<Variable>)> {
        if let Some(known) = self.params.get(name) {
            return Ok(known.clone());
        }
        let params = &self.sites.recipe.params;
        let param = params.iter().find(|param| param.name.text == name);
        let param = param.ok_or_else(|| {
            Diagnostic::unknown("param", name, params.iter().map(|param| param.name.text.as_str()))
        })?;
        let given = given_for(name, &self.given);
        if let (Some(given), None) = (given, param.literal_choices()) {
            self.passed.insert(Variable::Param(name.into()), given.into());
        }
        let value = self.read(|reader| param.value(given, reader))?;
        self.params.insert(name.into(), value.clone());
        Ok(value)
    }
}
