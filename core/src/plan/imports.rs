//! `--from`: steps that another CI job has built, known only from the JSON that it printed.

use std::collections::BTreeMap;
use std::path::Path;

use mlb_store::Key;
use mlb_store::secret::{MASK, redact};
use serde::{Deserialize, Serialize};

use super::{Node, Plan};
use crate::error::{Diagnostic, Result, TextFile};
use crate::recipe::param::given_for;
use crate::recipe::step::StepSpec;
use crate::recipe::value::Text;

/// What the steps that use a step need to know of it, beside its result.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StepExport {
    place: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    extends: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    runtime: Vec<String>,
    /// The host's tools that its tree links to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct ImportedStep {
    name: String,
    #[serde(default)]
    pub(super) params: BTreeMap<String, String>,
    key: Option<String>,
    output: Option<String>,
    handover: Option<StepExport>,
}

#[derive(Debug, Default, Deserialize)]
pub struct ImportedSteps {
    steps: Vec<ImportedStep>,
}

/// The result that an imported step stands for.
#[derive(Clone)]
pub(crate) struct ImportedResult {
    pub(crate) key: Key,
    pub(crate) output: String,
}

/// Whether a param's value may be the one that a record shows with its secrets masked.
pub(super) fn is_shown_as(value: &str, shown: &str) -> bool {
    let (value, shown) = (redact(value), redact(shown));
    let start = shown.split(MASK).next().unwrap_or_default();
    let end = shown.rsplit(MASK).next().unwrap_or_default();
    value == shown || (shown.contains(MASK) && value.starts_with(start) && value.ends_with(end))
}

impl ImportedSteps {
    pub fn read(path: &Path) -> Result<Self> {
        let remedy = "name a file that holds what `mlb realise --json` printed";
        let text = TextFile::read(path)
            .map_err(|diagnostic| Diagnostic::new(diagnostic.message, remedy))?
            .text;
        let mut given: Self = serde_json::from_str(&text).map_err(|error| {
            Diagnostic::new(format!("{} cannot be read: {error}", path.display()), remedy)
        })?;
        given.steps.retain(|step| step.output.is_some() && step.handover.is_some());
        Ok(given)
    }

    pub fn add(&mut self, other: Self) {
        self.steps.extend(other.steps);
    }

    pub(super) fn lists(&self, name: &str) -> bool {
        self.steps.iter().any(|step| step.name == name)
    }

    /// Of the entries for a step, the one that agrees with the params that the request sets.
    pub(super) fn find(
        &self,
        name: &Text,
        params: &BTreeMap<&str, &str>,
    ) -> Result<Option<&ImportedStep>> {
        let agrees = |step: &&ImportedStep| {
            let is_other = |(name, value): (&String, &String)| {
                given_for(name, params).is_some_and(|own| !is_shown_as(own, value))
            };
            !step.params.iter().any(is_other)
        };
        let listed = || self.steps.iter().filter(|step| step.name == name.text);
        let mut fitting: Vec<_> = listed().filter(agrees).collect();
        fitting.sort_by_key(|step| &step.key);
        fitting.dedup_by_key(|step| &step.key);
        match fitting[..] {
            [] if listed().next().is_none() => Ok(None),
            [only] => Ok(Some(only)),
            _ => {
                let describe = |step: &ImportedStep| {
                    step.params
                        .iter()
                        .map(|(name, value)| format!("{name}={value}"))
                        .collect::<Vec<_>>()
                        .join(" ")
                };
                let message = format!(
                    "--from has `{}` for: {}",
                    name.text,
                    listed().map(describe).collect::<Vec<_>>().join("; ")
                );
                Err(Diagnostic::new(
                    message,
                    "choose one of them with -p, or several with --matrix",
                ))
            }
        }
    }
}

impl ImportedStep {
    /// The spec names none of the step's build inputs, so those are not planned.
    pub(super) fn spec(
        &self,
        name: &Text,
        given: &ImportedSteps,
    ) -> Result<(StepSpec, ImportedResult)> {
        let invalid = || {
            Diagnostic::new(
                format!("--from has an invalid entry for `{}`", name.text),
                "write the file again",
            )
        };
        let key = self.key.as_deref().and_then(|key| key.parse().ok()).ok_or_else(invalid)?;
        let StepExport { place, extends, runtime, tools } =
            self.handover.clone().unwrap_or_default();
        let text = |text: String| Text { text, span: name.span.clone() };
        let runtime: Vec<_> = runtime.into_iter().map(text).collect();
        let spec = StepSpec {
            place: Some(text(place))
                .filter(|place| place.text.starts_with('/'))
                .ok_or_else(invalid)
                .map(Some)?,
            extends: extends.filter(|base| given.lists(base)).map(text),
            inputs: runtime.clone(),
            runtime,
            tools: tools.into_iter().map(text).collect(),
            cache: true,
            ..StepSpec::default()
        };
        Ok((spec, ImportedResult { key, output: self.output.clone().unwrap_or_default() }))
    }
}

impl Plan {
    /// Only a cached `[step]` can be imported, so other nodes give `None`.
    pub(crate) fn export_of(&self, node: &Node, linked_tools: &[String]) -> Option<StepExport> {
        node.step().filter(|step| step.spec.cache && node.name == node.definition)?;
        let name = |id: usize| self.nodes[id].name.clone();
        Some(StepExport {
            place: node.place.clone(),
            extends: node
                .base()
                .filter(|base| self.nodes[*base].definition != node.definition)
                .map(name),
            runtime: node.runtime().iter().copied().map(name).collect(),
            tools: linked_tools.into(),
        })
    }
}
