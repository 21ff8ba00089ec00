//! Secrets: handing them to a step, and keeping them out of its log and its output.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fs_err as fs;
use mlb_store::secret::Redactor;

use crate::dockerfile::action::RunMount;
use crate::host::Host;
use crate::recipe::step::{Passed, Secret, SecretSource};
use crate::sandbox::{Access, Mount, Source, layout};

const MAX_FILE: u64 = 1 << 20;

impl Passed {
    pub(super) fn value_on(&self, host: &Host) -> Option<String> {
        self.value.clone().or_else(|| host.env.0.get(&self.name).cloned())
    }
}

impl Secret {
    pub(crate) fn is_there(&self, host: &Host, project: &Path) -> bool {
        self.value(host, project).is_ok()
    }

    /// Reads a secret's file into the secret, for a cluster's node that may not have the file.
    pub(crate) fn pack(&mut self, host: &Host, project: &Path) {
        if let (SecretSource::File(_), Ok(content)) = (&self.source, self.value(host, project)) {
            self.source = SecretSource::Packed(content);
        }
    }

    fn value(&self, host: &Host, project: &Path) -> io::Result<Vec<u8>> {
        match &self.source {
            SecretSource::Variable(variable) => {
                variable.value_on(host).map(String::into_bytes).ok_or_else(|| {
                    let name = &variable.name;
                    io::Error::other(format!(
                        "the secret {name} is not set; export it, or remove it from `secrets`"
                    ))
                })
            }
            SecretSource::Packed(content) => Ok(content.clone()),
            SecretSource::File(written) => {
                let mut content = Vec::new();
                let file = fs::File::open(host.locate(written, project))?;
                if file.take(MAX_FILE + 1).read_to_end(&mut content)? as u64 > MAX_FILE {
                    return Err(io::Error::other(format!(
                        "the secret {written} is larger than 1 MiB; use `host_paths` for it"
                    )));
                }
                Ok(content)
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Secrets {
    pub(super) env: BTreeMap<String, String>,
    /// The content of each secret file, by its id.
    files: BTreeMap<String, Vec<u8>>,
    /// Knows these secrets, and all others that the step gets.
    pub(super) redactor: Redactor,
}

impl Secrets {
    pub(super) fn gather(
        secrets: &[Secret],
        redactor: Redactor,
        host: &Host,
        project: &Path,
    ) -> io::Result<Self> {
        let mut gathered = Self { redactor, ..Self::default() };
        for secret in secrets {
            let (id, value) = (secret.id.clone(), secret.value(host, project)?);
            gathered.redactor.add_declared(&id, &value);
            match secret.source {
                SecretSource::Variable(_) => {
                    _ = gathered.env.insert(id, String::from_utf8_lossy(&value).into_owned())
                }
                SecretSource::File(_) | SecretSource::Packed(_) => {
                    _ = gathered.files.insert(id, value)
                }
            }
        }
        Ok(gathered)
    }

    /// A `RUN` gets only the secrets that it mounts.
    pub(super) fn for_mounts(
        mounts: &[RunMount],
        secrets: &[Secret],
        redactor: Redactor,
        host: &Host,
        project: &Path,
    ) -> io::Result<Self> {
        let mut gathered = Self { redactor, ..Self::default() };
        for mount in mounts {
            let RunMount::Secret { id, is_required, .. } = mount else { continue };
            if let Some(secret) = secrets.iter().find(|secret| secret.id == *id) {
                let value = secret.value(host, project)?;
                gathered.redactor.add_declared(id, &value);
                gathered.files.insert(id.clone(), value);
            } else if *is_required {
                return Err(io::Error::other(format!(
                    "it requires the secret {id}; give it with --secret id={id},src=FILE, or in the step's `secrets`"
                )));
            }
        }
        Ok(gathered)
    }

    pub(super) fn mounted(&self, id: &str) -> Option<&[u8]> {
        self.files.get(id).map(Vec::as_slice)
    }

    pub(super) fn mounts(&self, access: Access) -> impl Iterator<Item = Mount> {
        self.files.iter().map(move |(id, content)| {
            let name = Path::new(id).file_name().unwrap_or("secret".as_ref());
            Mount::new(Path::new(layout::SECRETS).join(name), Source::File(content.clone(), access))
        })
    }

    /// Whether there is no secret to search files for.
    pub(super) fn is_empty(&self) -> bool {
        !self.redactor.can_find_any()
    }

    /// A reason not to store a file: a secret in its `relative` path, its content or its link's target.
    pub(super) fn veto(&self, path: &Path, relative: &Path) -> io::Result<Option<String>> {
        if self.is_empty() {
            return Ok(None);
        }
        let in_name = |name: &Path| self.redactor.find(name.as_os_str().as_bytes());
        let found = match (in_name(relative)?, fs::read_link(path)) {
            (Some(name), _) => Some(name),
            (None, Ok(target)) => in_name(&target)?,
            (None, Err(_)) if path.is_dir() => None,
            (None, Err(_)) => {
                mlb_fetchers::find_in_file(path, |content| self.redactor.find(content))?
            }
        };
        Ok(found.map(|name| format!("it holds the secret {name}; remove or `exclude` it")))
    }
}
