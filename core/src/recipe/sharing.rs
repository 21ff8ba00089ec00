//! Reads the remote caches and the trusted signing keys, from a recipe or the user's configuration.

use mlb_store::PublicKey;

use super::expression::Interpolated;
use super::reader::Reader;
use super::slurm::SlurmSettings;
use super::units;
use super::value::{Table, Value};
use crate::error::{Diagnostic, Result, TextFile};

pub(super) const REMOTE_KEYS: &[&str] = &["url", "push"];
const CONFIG_KEYS: &[&str] = &[
    "remote",
    "trusted_keys",
    "require_sandbox",
    "max_size",
    "instance_credentials",
    "registry_mirrors",
    "slurm",
];

#[derive(Clone, Debug)]
pub struct RemoteEntry {
    pub url: String,
    /// Whether to push always or never. `None` pushes when the command line asks for it.
    pub push: Option<bool>,
}

#[derive(Clone, Debug, Default)]
pub struct Sharing {
    pub remotes: Vec<RemoteEntry>,
    pub trusted_keys: Vec<PublicKey>,
    pub require_sandbox: bool,
}

impl Sharing {
    pub(super) fn read(top: &Table, reader: &mut Reader) -> Result<Self> {
        let require_sandbox = reader.flag(top.get("require_sandbox"))?.unwrap_or(false);
        let mut sharing = Self { require_sandbox, ..Self::default() };
        for entry in top.get("remote").map(Value::list).transpose()?.unwrap_or_default() {
            let table = entry.table()?;
            table.check_keys("remote key", REMOTE_KEYS)?;
            let url = table.get("url").ok_or_else(|| {
                Diagnostic::new(
                    "this remote has no `url`",
                    "add url = \"s3://BUCKET/PATH\", or a folder",
                )
                .at(&entry.span)
            })?;
            let push = reader.flag(table.get("push"))?;
            sharing.remotes.extend(reader.string(Some(url))?.map(|url| RemoteEntry { url, push }));
        }
        for key in reader.texts(top.get("trusted_keys"))? {
            // The user may have pasted a secret key, so the error does not show the line.
            let refuse = || {
                Diagnostic::new(
                    "one of `trusted_keys` is not a public key",
                    "use what `mlb key generate` printed",
                )
            };
            sharing.trusted_keys.push(PublicKey::parse(&key.text).ok_or_else(refuse)?);
        }
        Ok(sharing)
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.require_sandbox |= other.require_sandbox;
        for remote in other.remotes {
            if self.remotes.iter().all(|known| known.url != remote.url) {
                self.remotes.push(remote);
            }
        }
        let new_keys: Vec<_> =
            other.trusted_keys.into_iter().filter(|key| !self.trusted_keys.contains(key)).collect();
        self.trusted_keys.extend(new_keys);
    }
}

/// The user's `config.toml`.
#[derive(Debug, Default)]
pub struct Config {
    pub sharing: Sharing,
    /// The size that the store is kept under.
    pub max_size: Option<u64>,
    pub instance_credentials: bool,
    pub registry_mirrors: Vec<String>,
    pub slurm: SlurmSettings,
}

impl Config {
    pub fn parse(file: &TextFile) -> Result<Self> {
        let top = Table::parse(&file.text)?;
        top.check_keys("setting", CONFIG_KEYS)?;
        let mut refuse = |string: &Interpolated| {
            Err(Diagnostic::new("expressions work only in recipes", "write the value itself")
                .at(string.span()))
        };
        let mut reader = Reader::new(&mut refuse);
        Ok(Self {
            sharing: Sharing::read(&top, &mut reader)?,
            slurm: SlurmSettings::read(&top)?,
            registry_mirrors: reader
                .texts(top.get("registry_mirrors"))?
                .into_iter()
                .map(|it| it.text)
                .collect(),
            max_size: reader.parsed(top.get("max_size"), "a size", "\"50G\"", units::size)?,
            instance_credentials: reader.flag(top.get("instance_credentials"))?.unwrap_or(false),
        })
    }
}
