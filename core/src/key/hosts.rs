//! Which machine a step runs on, and what it sees there. Together they decide which of its results is a hit.

use mlb_store::{HostUse, Key};

use super::{KeyResolver, KeyedStep};
use crate::host::Host;
use crate::host::tools::Toolbox;
use crate::host::usage::{HostStates, HostView, Machine, Shown};
use crate::plan::Step;

/// What a look-up asks for.
pub(crate) struct Query<'a> {
    pub(crate) key: Key,
    /// With this, the key is that of a step's declared facts, and any result of those will do whose
    /// dependencies hold here.
    pub(crate) host: Option<HostView<'a>>,
    /// Whether a result may have this very key. A script on the host's root always has dependencies.
    pub(crate) may_be_exact: bool,
}

impl From<Key> for Query<'_> {
    fn from(key: Key) -> Self {
        Self { key, host: None, may_be_exact: true }
    }
}

impl<'a> Query<'a> {
    pub(crate) fn of(step: &Step, keyed: &KeyedStep, view: impl FnOnce() -> HostView<'a>) -> Self {
        let installs = step.installation().is_some();
        let has_hosts = (step.runs_a_command() || installs) && step.spec.cache;
        Self {
            key: keyed.key,
            host: has_hosts.then(view),
            may_be_exact: !has_hosts || installs || step.runs_in_image(),
        }
    }
}

pub(crate) fn view_of<'a>(
    (step, keyed): (&Step, &KeyedStep),
    (machine, toolbox): (impl Machine + 'a, &Toolbox),
    (host, states): (&'a Host, &'a HostStates),
) -> HostView<'a> {
    let shown = Shown {
        has_system: !step.runs_in_image(),
        has_libraries: step.spec.host_packages,
        tools: &Vec::from_iter(keyed.tools.iter().filter_map(|name| toolbox.get(name))),
        host_paths: &step.host_paths,
    };
    HostView::new(machine, shown, states.private_folders(), &host.secret_files)
}

impl<'a> KeyResolver<'a> {
    fn view(&self, step: &Step, keyed: &KeyedStep) -> HostView<'a> {
        let own = (self.host.host, self.states);
        match self.plan.nodes_of(step, (self.cluster, self.confinement)) {
            Some((nodes, toolbox)) => view_of((step, keyed), (nodes, toolbox), own),
            None => view_of((step, keyed), (self.machine, &self.plan.toolbox), own),
        }
    }

    pub(crate) fn query(&self, step: &Step, keyed: &KeyedStep) -> Query<'a> {
        Query::of(step, keyed, || self.view(step, keyed))
    }

    /// These dependencies with the states that the step would find now, where it runs.
    pub(crate) fn present_states(&self, step: &Step, keyed: &KeyedStep, used: &HostUse) -> HostUse {
        self.view(step, keyed).present(used)
    }
}
