//! Reads the `[slurm]` table, from a recipe or the user's configuration.

use std::collections::BTreeMap;
use std::time::Duration;

use super::expression::Interpolated;
use super::names::in_recipe;
use super::reader::Reader;
use super::units;
use super::value::{Table, Value};
use crate::error::{Diagnostic, Result};

pub(super) const PLACEMENT_KEYS: &[&str] = &["partition", "account", "constraint", "options"];
pub(super) const KEYS: &[&str] = &["mlb", "store", "poll", "local_probes", "gpu", "step"];
pub(super) const STEP_KEYS: &[&str] = &["local"];

#[derive(Clone, Debug, Default)]
pub(crate) struct StepPlacement {
    pub(crate) options: Vec<String>,
    pub(crate) is_local: Option<bool>,
}

/// How to submit jobs. `general`, `gpu` and `steps` hold arguments of sbatch; a later one wins.
#[derive(Clone, Debug, Default)]
pub struct SlurmSettings {
    pub(crate) general: Vec<String>,
    pub(crate) gpu: Vec<String>,
    pub(crate) steps: BTreeMap<String, StepPlacement>,
    pub(crate) local_probes: Vec<String>,
    pub(crate) mlb: Option<String>,
    pub(crate) store: Option<String>,
    pub(crate) poll: Option<Duration>,
}

fn options(table: &Table, further_keys: &[&str], reader: &mut Reader) -> Result<Vec<String>> {
    table.check_keys("slurm key", &[PLACEMENT_KEYS, further_keys].concat())?;
    let mut options = Vec::new();
    for key in ["partition", "account", "constraint"] {
        options.extend(reader.text(table.get(key))?.map(|value| format!("--{key}={}", value.text)));
    }
    for option in reader.texts(table.get("options"))? {
        // sbatch would take any other word for the job's script.
        if !option.text.starts_with("--") || option.text == "--" {
            return Err(option.diagnostic(
                "this is not a long option of sbatch",
                "write each as one word, as in \"--qos=short\"",
            ));
        }
        options.push(option.text);
    }
    Ok(options)
}

impl SlurmSettings {
    pub(super) fn read(top: &Table) -> Result<Self> {
        let Some(table) = top.get("slurm").map(Value::table).transpose()? else {
            return Ok(Self::default());
        };
        let mut refuse = |string: &Interpolated| {
            Err(Diagnostic::new("`[slurm]` takes no expressions", "write the value itself")
                .at(string.span()))
        };
        let reader = &mut Reader::new(&mut refuse);
        let mut steps = BTreeMap::new();
        for (name, step) in table.section("step")? {
            let options = options(step.table()?, STEP_KEYS, reader)?;
            let is_local = reader.flag(step.table()?.get("local"))?;
            steps.insert(name.text.clone(), StepPlacement { options, is_local });
        }
        let poll =
            |text: &str| units::duration(text).filter(|pause| (1..=120).contains(&pause.as_secs()));
        Ok(Self {
            general: options(table, KEYS, reader)?,
            gpu: table
                .get("gpu")
                .map_or(Ok(Vec::new()), |gpu| options(gpu.table()?, &[], reader))?,
            steps,
            local_probes: reader.strings(table.get("local_probes"))?,
            mlb: reader.string(table.get("mlb"))?,
            store: reader.absolute_path(table.get("store"), "\"/scratch/mlb-%u\"")?,
            poll: reader.parsed(table.get("poll"), "a duration from 1s to 2m", "\"30s\"", poll)?,
        })
    }

    /// An included recipe, which has a `prefix`, says only where its own steps and probes run.
    pub(super) fn for_includer(self, prefix: &str) -> Self {
        if prefix.is_empty() {
            return self;
        }
        Self {
            steps: self
                .steps
                .into_iter()
                .map(|(name, it)| (in_recipe(prefix, &name), it))
                .collect(),
            local_probes: self.local_probes.iter().map(|name| in_recipe(prefix, name)).collect(),
            ..Self::default()
        }
    }

    /// Merges two sets of settings. Where both set something, `other` wins.
    pub fn with(mut self, other: &Self) -> Self {
        self.general.extend_from_slice(&other.general);
        self.gpu.extend_from_slice(&other.gpu);
        self.local_probes.extend_from_slice(&other.local_probes);
        for (name, theirs) in &other.steps {
            let step = self.steps.entry(name.clone()).or_default();
            step.options.extend_from_slice(&theirs.options);
            step.is_local = theirs.is_local.or(step.is_local);
        }
        Self {
            mlb: other.mlb.clone().or(self.mlb),
            store: other.store.clone().or(self.store),
            poll: other.poll.or(self.poll),
            ..self
        }
    }
}
