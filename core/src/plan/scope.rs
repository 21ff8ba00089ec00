//! The values of params, probes and host facts. Each is worked out when it is first used.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;

use mlb_store::redact;

use crate::host::{Host, machine};
use crate::mistake::{Checked, Mistake};
use crate::recipe::Recipe;
use crate::recipe::reader::Reader;
use crate::recipe::template::{Scalar, Template, Variable};

/// A probe gives a fact, not a file.
const MAX_PROBE_OUTPUT: usize = 64 << 10;

/// Shared by all entries of a matrix, so that a probe runs once.
pub(super) struct Probes<'a> {
    recipe: &'a Recipe,
    host: &'a Host,
    answers: RefCell<BTreeMap<String, String>>,
}

impl<'a> Probes<'a> {
    pub(super) fn new(recipe: &'a Recipe, host: &'a Host) -> Self {
        Self { recipe, host, answers: RefCell::default() }
    }

    fn answer(&self, name: &str) -> Checked<String> {
        if let Some(answer) = self.answers.borrow().get(name) {
            return Ok(answer.clone());
        }
        let script = &self.recipe.probes[name];
        let refuse = |what: String| {
            script.mistake(
                format!("the probe `{name}` {what}"),
                "install what it asks about, or correct its command",
            )
        };
        let output = (self.host.command("bash"))
            .args(["-o", "pipefail", "-c", &script.text])
            .current_dir(&self.recipe.folder)
            .stdin(Stdio::null())
            .output()
            .map_err(|error| refuse(format!("could not start bash: {error}")))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let said = stderr.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
        if !output.status.success() {
            return Err(refuse(format!("failed with {}{said}", output.status)));
        }
        let answer = String::from_utf8(output.stdout)
            .ok()
            .filter(|text| text.len() <= MAX_PROBE_OUTPUT && !text.contains('\0'));
        let answer = answer
            .ok_or_else(|| refuse("printed binary data or more than 64 KiB".into()))?
            .trim()
            .to_owned();
        if answer.is_empty() {
            return Err(refuse(format!("printed nothing{said}")));
        }
        self.answers.borrow_mut().insert(name.into(), answer.clone());
        Ok(answer)
    }
}

/// One entry of a matrix.
pub(super) struct Scope<'a> {
    probes: &'a Probes<'a>,
    given: BTreeMap<&'a str, &'a str>,
    /// Each param's value, and the variables that went into it.
    params: BTreeMap<String, (Scalar, BTreeSet<Variable>)>,
    /// Params that became the credentials of a URL.
    credentials: BTreeSet<Variable>,
}

impl<'a> Scope<'a> {
    /// Checks the given values at once, even those that no target uses.
    pub(super) fn new(probes: &'a Probes<'a>, given: BTreeMap<&'a str, &'a str>) -> Checked<Self> {
        let mut scope = Self {
            probes,
            given: given.clone(),
            params: BTreeMap::new(),
            credentials: BTreeSet::new(),
        };
        for name in given.keys() {
            scope.param(name)?;
        }
        Ok(scope)
    }

    /// Runs `read`, and also gives the variables that it used, directly or through a default.
    pub(super) fn read<T>(
        &mut self,
        read: impl FnOnce(&mut Reader) -> Checked<T>,
    ) -> Checked<(T, BTreeSet<Variable>)> {
        let mut used = BTreeSet::new();
        let mut expand = |template: &Template| {
            let mut values = BTreeMap::new();
            for variable in template.variables()? {
                let value = match &variable {
                    Variable::Param(name) => {
                        let (value, behind) = self.param(name)?;
                        used.extend(behind);
                        value
                    }
                    Variable::Probe(name) => Scalar::Text(self.probes.answer(name)?),
                    Variable::Arch => Scalar::Text(machine::ARCH.into()),
                    Variable::Cpu => Scalar::Text(machine::cpu()),
                };
                used.insert(variable.clone());
                values.insert(variable, value);
            }
            let text = template.render(&values)?;
            let shown = redact(&text);
            let is_hidden = |value: &str| {
                !value.contains("://") && text.contains(value) && !shown.contains(value)
            };
            self.credentials.extend(
                values
                    .into_iter()
                    .filter(|(_, value)| is_hidden(&value.to_string()))
                    .map(|(variable, _)| variable),
            );
            Ok(Some(text))
        };
        let value = read(&mut Reader::new(&mut expand))?;
        Ok((value, used))
    }

    /// The params that the call sets.
    pub(super) fn given(&self) -> &BTreeMap<&'a str, &'a str> {
        &self.given
    }

    /// The params among `used`, with their values.
    pub(super) fn values(&self, used: &BTreeSet<Variable>) -> BTreeMap<String, String> {
        let params =
            self.params.iter().filter(|(name, _)| used.contains(&Variable::Param((*name).clone())));
        params.map(|(name, (value, _))| (name.clone(), value.to_string())).collect()
    }

    pub(super) fn shown(&self, name: &str, value: &str) -> String {
        if self.credentials.contains(&Variable::Param(name.into())) {
            "***".into()
        } else {
            redact(value)
        }
    }

    fn param(&mut self, name: &str) -> Checked<(Scalar, BTreeSet<Variable>)> {
        if let Some(known) = self.params.get(name) {
            return Ok(known.clone());
        }
        let params = &self.probes.recipe.params;
        let param = params.iter().find(|param| param.name.text == name);
        let param = param.ok_or_else(|| {
            Mistake::unknown("param", name, params.iter().map(|param| param.name.text.as_str()))
        })?;
        let given = self.given.get(name).copied();
        let value = self.read(|reader| param.value(given, reader))?;
        self.params.insert(name.into(), value.clone());
        Ok(value)
    }
}
