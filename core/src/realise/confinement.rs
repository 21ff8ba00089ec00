//! How this machine can run scripts. It is found out once, and only if one has to run.

use std::path::PathBuf;

use mlb_store::Isolation;
use rustix::thread::CapabilitySet;

use super::context::Context;
use crate::Failure;
use crate::build::trial::Trial;
use crate::sandbox::Confinement;
use crate::sandbox::ids::{Ids, is_root_with};
use crate::sandbox::layout::HOW_TO_ALLOW_NAMESPACES;

impl From<Confinement> for Isolation {
    fn from(confinement: Confinement) -> Self {
        match confinement {
            Confinement::Namespaces => Self::Namespaces,
            Confinement::None => Self::Unconfined,
        }
    }
}

impl Context<'_> {
    pub(super) fn ids(&self) -> &Ids {
        self.ids.get_or_init(|| Ids::examine(&self.host.env))
    }

    pub(super) fn confinement(&self) -> Result<Confinement, Failure> {
        self.confinement.get_or_init(|| self.choose_confinement()).clone()
    }

    fn choose_confinement(&self) -> Result<Confinement, Failure> {
        if self.options.confinement == Some(Confinement::None) {
            return Ok(Confinement::None);
        }
        let trial = Trial { store: self.store, host: self.host, cancel: self.cancel };
        match (trial.namespaces(), self.options.confinement) {
            (Ok(()), _) => Ok(Confinement::Namespaces),
            (Err(failure), _) if failure.cancelled => Err(failure),
            (Err(Failure { message: denial, .. }), Some(_)) => Err(Failure::new(format!(
                "{denial}, and the sandbox is required; {HOW_TO_ALLOW_NAMESPACES}"
            ))),
            (Err(Failure { message: denial, .. }), None) => {
                self.warn(format!(
                    "{denial}, so steps run unconfined: they see the host's files and network. `mlb doctor` says how to allow them, and --sandbox none silences this"
                ));
                Ok(Confinement::None)
            }
        }
    }

    /// Why no script can run in an image here, if none can.
    pub(super) fn refusal_of_images(&self) -> Option<Failure> {
        let is_unconfined = matches!(self.confinement(), Ok(Confinement::None));
        (is_unconfined && !is_root_with(CapabilitySet::SYS_CHROOT | CapabilitySet::MKNOD)).then(|| {
            Failure::new(format!(
                "it runs in an image, which without namespaces takes root with CAP_SYS_CHROOT and CAP_MKNOD. Run mlb as the \
                 container's root, or take the result from a remote; or else {HOW_TO_ALLOW_NAMESPACES}"
            ))
        })
    }

    /// Where the steps of this run share the files that they had to copy to give them an owner.
    pub(super) fn pool(&self) -> Result<PathBuf, Failure> {
        let pool = self.pool.get_or_init(|| Ok(self.store.scratch()?));
        pool.as_ref().map(|pool| pool.path().to_owned()).map_err(Failure::clone)
    }
}
