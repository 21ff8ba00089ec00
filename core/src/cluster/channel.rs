//! The messages between a driver and its jobs, which are objects on a remote. They are encrypted with
//! a key that only this run has, so other users of the remote can neither read them nor make a job
//! build and sign something else.

use std::collections::HashSet;
use std::fmt::Display;
use std::io;
use std::sync::Arc;

use mlb_store::{FileId, Remote, Traffic};
use parking_lot::Mutex;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::JobToken;
use crate::Failure;

/// The ending of the name of a job's spec. The names of its status updates end in numbers.
pub(crate) const SPEC: &str = "order";

pub(crate) struct MessageChannel {
    /// The connection to the remote, and the traffic of those that it has replaced.
    remote: Mutex<(Arc<Remote>, Traffic)>,
    key: LessSafeKey,
    run: FileId,
}

impl MessageChannel {
    pub(crate) fn new(remotes: &[Remote], token: &JobToken) -> Result<Self, Failure> {
        let shared = remotes.iter().find(|remote| remote.is_writable()).ok_or_else(|| {
            Failure::new(
                "jobs need a remote to push to; name a bucket or a shared folder with --remote",
            )
        })?;
        let key = UnboundKey::new(&CHACHA20_POLY1305, &token.key).expect("it takes 32 bytes");
        Ok(Self {
            remote: Mutex::new((shared.renewed().into(), Traffic::default())),
            key: LessSafeKey::new(key),
            run: token.run,
        })
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let handle = self.remote.lock();
        [handle.0.traffic(), handle.1].into_iter().sum()
    }

    /// A `Remote` gives up for good after repeated errors, as a cache may. Messages must get through,
    /// so each error is followed by a new connection.
    fn with_remote<T>(
        &self,
        work: impl FnOnce(&Remote) -> mlb_store::Result<T>,
    ) -> mlb_store::Result<T> {
        let remote = self.remote.lock().0.clone();
        work(&remote).inspect_err(|_| {
            let traffic = self.traffic();
            *self.remote.lock() = (remote.renewed().into(), traffic);
        })
    }

    pub(crate) fn name(&self, job: FileId, ending: impl Display) -> String {
        format!("{:.16}/{job}.{ending}", self.run)
    }

    /// Parts of trees have a folder of their own, so that the frequent polling for updates does not list them.
    fn parts_folder(&self) -> String {
        format!("{:.16}-trees", self.run)
    }

    pub(super) fn part_name(&self, tree: FileId, number: u64) -> String {
        format!("{}/{tree}.{number}", self.parts_folder())
    }

    pub(crate) fn send(&self, name: &str, message: &impl Serialize) -> Result<(), Failure> {
        Ok(self.send_bytes(name, serde_json::to_vec(message).map_err(io::Error::from)?)?)
    }

    pub(super) fn send_bytes(&self, name: &str, mut bytes: Vec<u8>) -> mlb_store::Result<()> {
        let nonce = *mlb_store::random()?.first_chunk::<NONCE_LEN>().expect("32 bytes are more");
        (self.key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(name),
            &mut bytes,
        ))
        .map_err(|_| io::Error::other("a letter is too large to encrypt"))?;
        bytes.extend(nonce);
        self.with_remote(|remote| remote.post(name, bytes))
    }

    pub(super) fn read_bytes(&self, name: &str) -> mlb_store::Result<Option<Vec<u8>>> {
        let Some(mut bytes) = self.with_remote(|remote| remote.message(name))? else {
            return Ok(None);
        };
        let text = bytes.split_last_chunk_mut().and_then(|(sealed, nonce)| {
            self.key
                .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), sealed)
                .ok()
        });
        let altered = || {
            io::Error::other(format!("the letter {name} on the remote was altered; run it again"))
        };
        let len = text.ok_or_else(altered)?.len();
        bytes.truncate(len);
        Ok(Some(bytes))
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Failure> {
        let Some(text) = self.read_bytes(name)? else { return Ok(None) };
        // The decoder's own words could quote a secret.
        let other = |_| {
            Failure::new(
                "the driver and the node have different builds of mlb; install one on both",
            )
        };
        serde_json::from_slice(&text).map_err(other)
    }

    /// The names of the messages to and from all the run's jobs.
    pub(crate) fn list(&self) -> Result<HashSet<String>, Failure> {
        let folder = format!("{:.16}", self.run);
        Ok(self.with_remote(|remote| remote.messages_in(&folder))?.into_iter().collect())
    }

    /// Many remotes allow no deleting. `mlb cache gc` then removes the messages.
    pub(crate) fn discard(&self, names: &[String]) {
        let _ = self.with_remote(|remote| remote.discard_messages(names));
    }

    /// Removes the parts of one tree, or else of all the run's trees.
    pub(super) fn discard_parts(&self, tree: Option<FileId>) {
        let folder = self.parts_folder();
        let mut names = self.with_remote(|remote| remote.messages_in(&folder)).unwrap_or_default();
        names.retain(|name| tree.is_none_or(|tree| name.contains(&tree.to_string())));
        self.discard(&names);
    }
}
