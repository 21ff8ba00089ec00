//! What keys need to know of a machine, as data, so that a driver can derive keys for another.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use mlb_store::FileId;
use serde::{Deserialize, Serialize};

use crate::host::gpus::Gpus;
use crate::host::tools::Toolbox;
use crate::host::{machine, packages, probe};
use crate::sandbox::ids::Ids;
use crate::{Failure, Host};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ProbeRequest {
    pub(crate) project: PathBuf,
    /// Each with its script.
    pub(crate) probes: BTreeMap<String, String>,
    pub(crate) tools: BTreeSet<String>,
    pub(crate) has_gpus: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Facts {
    pub(crate) arch: String,
    pub(crate) os: String,
    pub(crate) cpu: String,
    pub(crate) has_one_id: bool,
    pub(crate) sees_project: bool,
    pub(crate) gpu: Option<(String, String)>,
    pub(crate) probes: BTreeMap<String, Result<String, probe::ProbeError>>,
    pub(crate) toolbox: Toolbox,
    /// Of the system, if there is a compiler among the tools.
    system_packages: Option<FileId>,
    prefix_packages: BTreeMap<PathBuf, FileId>,
}

impl Facts {
    pub(crate) fn examine(questions: &ProbeRequest, host: &Host) -> Result<Self, Failure> {
        let ProbeRequest { project, probes, tools, has_gpus } = questions;
        // A node need not see the checkout.
        let nowhere = tempfile::tempdir()?;
        let sees_project = project.read_dir().is_ok_and(|mut entries| entries.next().is_some());
        let folder = if sees_project { project } else { nowhere.path() };
        let toolbox = Toolbox::examine(tools.iter().map(String::as_str), host, folder);
        let gpus =
            if *has_gpus { Gpus::examine(host).map_err(Failure::new)? } else { Gpus::default() };
        let compilers = || toolbox.tools().filter(|tool| tool.is_compiler());
        let prefixes = compilers()
            .flat_map(|tool| &tool.programs)
            .flat_map(|program| program.installation.folders());
        let (model, driver) = gpus.model_and_driver();
        let system_packages = compilers().next().map(|_| packages::of_system(host));
        let prefix_packages = prefixes
            .filter_map(|prefix| Some((prefix.clone(), packages::of_conda_prefix(prefix)?)))
            .collect();
        Ok(Self {
            arch: machine::ARCH.into(),
            os: machine::OS_RELEASE.clone(),
            cpu: machine::cpu(),
            sees_project,
            has_one_id: Ids::examine(&host.env) == Ids::One,
            gpu: (gpus.count() > 0).then(|| (model.into(), driver.into())),
            probes: probes
                .iter()
                .map(|(name, script)| (name.clone(), probe::run(name, script, folder, host)))
                .collect(),
            system_packages,
            prefix_packages,
            toolbox,
        })
    }

    /// Of a conda prefix, or else of the system.
    pub(crate) fn packages(&self, prefix: Option<&Path>) -> Option<FileId> {
        prefix.map_or(self.system_packages, |prefix| self.prefix_packages.get(prefix).copied())
    }
}
