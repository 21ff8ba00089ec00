//! Messages between mlb and the jobs that it submits to a cluster, which share only a remote.

use super::backend::{Backend, MAX_RECORD};
use super::{Permission, Remote, layout};
use crate::Result;

fn object(name: &str) -> String {
    format!("{}/{name}", layout::MESSAGES)
}

impl Remote {
    /// The remote's address with its credentials, for passing to another machine.
    pub fn address(&self) -> String {
        self.backend.link.address.whole()
    }

    /// A new handle to the same remote, which has forgotten any failures.
    pub fn renewed(&self) -> Self {
        let backend =
            Backend::new(self.backend.link.renewed(), self.permission == Permission::Push);
        let (condemned, used, hints) = Default::default();
        Self { backend, permission: self.permission, condemned, used, hints }
    }

    /// Writes a message. Its name has the form `FOLDER/DIGEST.ENDING`.
    pub fn post(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        self.backend.put(&object(name), bytes)
    }

    pub fn message(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.backend.get(&object(name), MAX_RECORD)?.map(Vec::from))
    }

    pub fn messages_in(&self, folder: &str) -> Result<Vec<String>> {
        let (listed, prefix) = (self.backend.list(&object(folder))?, object(""));
        Ok(listed
            .iter()
            .filter_map(|found| Some(found.name.strip_prefix(&prefix)?.into()))
            .collect())
    }

    pub fn discard_messages(&self, names: &[String]) -> Result<()> {
        self.backend.delete(&names.iter().map(|name| object(name)).collect::<Vec<_>>())
    }
}
