//! All that it takes to build one step. It refers to no plan, so it can be sent to another machine.

use std::path::PathBuf;

use mlb_store::{Cancel, FailedBuild, Isolation, Provenance, TreeId};
use serde::{Deserialize, Serialize};

use super::inputs::ResolvedInputs;
use crate::key::KeyedStep;
use crate::options::Options;
use crate::plan::{NodeId, Plan, Step};
use crate::recipe::cache::AllSettings;
use crate::tiers::Subject;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BuildSpec {
    pub(crate) name: String,
    pub(crate) subject: Subject,
    pub(crate) step: Step,
    pub(crate) keyed: KeyedStep,
    pub(crate) inputs: ResolvedInputs<TreeId>,
    /// Why the step runs, and on which params and inputs. Its result records this.
    pub(crate) provenance: Provenance,
    pub(crate) cache_settings: AllSettings,
    /// The folder of the recipe that the command names.
    pub(crate) project: PathBuf,
    /// With `--keep-failed`: the start of the record that is kept if the step fails.
    #[serde(skip)]
    pub(crate) failed_build: Option<FailedBuild>,
    /// Stops this build alone. It must also be set when the whole run is cancelled.
    #[serde(skip)]
    pub(crate) interrupt: Option<Cancel>,
}

impl BuildSpec {
    pub(crate) fn new(
        (plan, id): (&Plan, NodeId),
        step: Step,
        keyed: KeyedStep,
        inputs: ResolvedInputs<TreeId>,
        options: &Options,
    ) -> Self {
        let node = &plan.nodes[id];
        let failed_build = options.keep_failed_build.then(|| {
            let mut params = node.shown_params.clone();
            params.retain(|name, shown| node.params[name] == *shown);
            FailedBuild {
                label: plan.local_label(id),
                definition: node.definition.clone(),
                params,
                isolation: Isolation::Namespaces,
                inputs: inputs.outputs.clone(),
                entries: Vec::new(),
            }
        });
        Self {
            name: node.name.clone(),
            subject: node.into(),
            step,
            keyed,
            inputs,
            provenance: Provenance::default(),
            cache_settings: plan.recipe_of(id).caches.clone(),
            project: plan.project.clone(),
            failed_build,
            interrupt: None,
        }
    }
}
