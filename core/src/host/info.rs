//! Facts of this machine that are slow to find out. Each is found when first needed, and a run with
//! nothing to build needs none.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use mlb_store::HostUse;

use super::Host;
use super::owners::Owners;
use super::system::System;
use crate::sandbox::ids::Ids;

pub(crate) struct HostInfo<'a> {
    pub(crate) host: &'a Host,
    pub(crate) owners: Owners<'a>,
    ids: OnceLock<Ids>,
    system: OnceLock<System>,
}

impl<'a> HostInfo<'a> {
    pub(crate) fn new(host: &'a Host) -> Self {
        Self { host, owners: Owners::new(host), ids: OnceLock::new(), system: OnceLock::new() }
    }

    /// The version of each package that owns a file or link among these dependencies, by name. A
    /// dependency on a whole folder brings all its packages.
    pub(crate) fn packages_of(&self, used: &HostUse) -> BTreeMap<String, String> {
        self.owners.versions(used)
    }

    pub(crate) fn ids(&self) -> &Ids {
        self.ids.get_or_init(|| Ids::examine(&self.host.env))
    }

    /// Whether a step in an image gets only one user id here.
    pub(crate) fn has_one_id(&self) -> bool {
        *self.ids() == Ids::One
    }

    pub(crate) fn system(&self) -> &System {
        self.system.get_or_init(System::examine)
    }
}
