//! Setting up sandboxes with nothing to run, to see whether this machine allows them.

use mlb_store::{Cancel, Checkout, Import, Store};

use super::attempt_dir::{AttemptDir, with_mount_points};
use crate::sandbox::ids::Ids;
use crate::sandbox::watch::Sighting;
use crate::sandbox::{
    Confinement, Ending, Image, Launcher, Mount, Request, Source, User, Watch, layout,
};
use crate::{Failure, Host};

pub(crate) struct Trial<'a> {
    pub(crate) store: &'a Store,
    pub(crate) host: &'a Host,
    pub(crate) cancel: &'a Cancel,
}

impl Trial<'_> {
    fn set_up(
        &self,
        confinement: Confinement,
        request: impl FnOnce(&AttemptDir) -> Result<Request, Failure>,
    ) -> Result<(), Failure> {
        let scratch = self.store.scratch()?;
        let attempt_dir = AttemptDir { path: scratch.path(), confinement };
        let request =
            Request { confinement, scratch: attempt_dir.path.into(), ..request(&attempt_dir)? };
        let launcher = Launcher::new(&self.host.executable, &self.host.env, self.cancel);
        match launcher.run(&request, None, &mut std::io::sink())? {
            Ending::NeverStarted => Err(Failure::cancelled()),
            _ => Ok(()),
        }
    }

    fn empty_tree(&self) -> Result<Checkout, Failure> {
        Ok(Import::new(self.store, self.cancel)?.finish(&[])?)
    }

    fn with_an_input(&self, confinement: Confinement) -> Result<(), Failure> {
        self.set_up(confinement, |attempt_dir| {
            let tree = Source::Tree(attempt_dir.layers("input", &self.empty_tree()?, None)?);
            Ok(Request {
                mounts: vec![Mount::new(layout::default_place(".trial"), tree)],
                ..Request::default()
            })
        })
    }

    pub(crate) fn namespaces(&self) -> Result<(), Failure> {
        self.set_up(Confinement::Namespaces, |_| Ok(Request::default()))
    }

    pub(crate) fn overlay(&self) -> Result<(), Failure> {
        self.with_an_input(Confinement::Namespaces)
    }

    pub(crate) fn unconfined(&self) -> Result<(), Failure> {
        self.with_an_input(Confinement::None)
    }

    /// Fails with the reason why steps cannot be watched, if they cannot.
    pub(crate) fn watching(&self, confinement: Confinement) -> Result<(), Failure> {
        let scratch = self.store.scratch()?;
        let journal = scratch.path().join("journal");
        fs_err::File::create(&journal)?;
        let watch = Some(Watch { journal: journal.clone(), follows_paths: true });
        self.set_up(confinement, |_| Ok(Request { watch, ..Request::default() }))?;
        match Sighting::all_in(&fs_err::read(journal)?).next() {
            Some(Sighting::Missed(why)) => Err(Failure::new(why)),
            _ => Ok(()),
        }
    }

    /// Tries to become a user other than root in an image.
    pub(crate) fn other_user(&self, ids: Ids) -> Result<(), Failure> {
        self.set_up(Confinement::Namespaces, |attempt_dir| {
            let empty = self.empty_tree()?;
            let image = Image {
                root: attempt_dir.layers(
                    "root",
                    &empty,
                    Some(with_mount_points(&empty.tree, &[])?),
                )?,
                user: User { uid: layout::USER_ID, gid: layout::USER_ID, groups: Some(Vec::new()) },
                ids,
                pool: attempt_dir.path.into(),
                stale_scratch: Vec::new(),
            };
            Ok(Request { image: Some(image), workdir: layout::ROOT.into(), ..Request::default() })
        })
    }
}
