//! Secrets: handing them to a step, and keeping them out of its log and its output.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fs_err as fs;
use memchr::memmem;

use crate::dockerfile::action::RunMount;
use crate::host::Host;
use crate::recipe::step::{Passed, Secret, SecretSource};
use crate::sandbox::{Access, Mount, Source, layout};

const MAX_FILE: u64 = 1 << 20;
/// Shorter text turns up in innocent files, so only logs are searched for it.
const DISTINCTIVE: usize = 8;
const MASK: &[u8] = b"***";

impl Passed {
    pub(super) fn value_on(&self, host: &Host) -> Option<String> {
        self.value.clone().or_else(|| host.env.0.get(&self.name).cloned())
    }
}

impl Secret {
    pub(crate) fn is_there(&self, host: &Host, project: &Path) -> bool {
        self.value(host, project).is_ok()
    }

    /// For a machine that may not have its file.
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
    /// By their ids.
    files: BTreeMap<String, Vec<u8>>,
    /// Each secret's name and value.
    values: Vec<(String, Vec<u8>)>,
}

impl Secrets {
    pub(super) fn gather(secrets: &[Secret], host: &Host, project: &Path) -> io::Result<Self> {
        let mut gathered = Self::default();
        for secret in secrets {
            let (id, value) = (secret.id.clone(), secret.value(host, project)?);
            gathered.values.push((id.clone(), value.trim_ascii().to_vec()));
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

    /// A `RUN` gets only those that it mounts.
    pub(super) fn for_mounts(
        mounts: &[RunMount],
        secrets: &[Secret],
        host: &Host,
        project: &Path,
    ) -> io::Result<Self> {
        let mut gathered = Self::default();
        for mount in mounts {
            let RunMount::Secret { id, is_required, .. } = mount else { continue };
            if let Some(secret) = secrets.iter().find(|secret| secret.id == *id) {
                let value = secret.value(host, project)?;
                gathered.values.push((id.clone(), value.trim_ascii().to_vec()));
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

    pub(super) fn add_passwords(&mut self, passwords: &[String]) {
        let named = |password: &String| {
            ("in a proxy's or mirror's URL".into(), password.clone().into_bytes())
        };
        self.values.extend(passwords.iter().map(named));
    }

    /// What a log must not show: each value, and each line of one that has several.
    pub(super) fn to_mask(&self) -> impl Iterator<Item = Vec<u8>> {
        self.values.iter().flat_map(|(_, value)| {
            let lines = value
                .split(|byte| *byte == b'\n')
                .map(<[u8]>::trim_ascii)
                .filter(|line| line.len() >= DISTINCTIVE);
            lines.chain([value.as_slice()]).map(<[u8]>::to_vec)
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// A reason not to store a file.
    pub(super) fn veto(&self, path: &Path, relative: &Path) -> io::Result<Option<String>> {
        let found = if self.is_empty() { None } else { self.found_in(path, relative)? };
        Ok(found.map(|name| format!("it holds the secret {name}; remove or `exclude` it")))
    }

    /// The name of a secret that is in a file's `relative` path or content, or in a symlink's target.
    fn found_in(&self, path: &Path, relative: &Path) -> io::Result<Option<&str>> {
        let search = |bytes: &[u8]| {
            let mut distinctive =
                self.values.iter().filter(|(_, value)| value.len() >= DISTINCTIVE);
            distinctive
                .find(|(_, value)| memmem::find(bytes, value).is_some())
                .map(|(name, _)| name.as_str())
        };
        if let Some(name) = search(relative.as_os_str().as_bytes()) {
            return Ok(Some(name));
        }
        if let Ok(target) = fs::read_link(path) {
            return Ok(search(target.as_os_str().as_bytes()));
        }
        if path.is_dir() {
            return Ok(None);
        }
        let overlap = self.values.iter().map(|(_, value)| value.len()).max().unwrap_or(0);
        let (mut file, mut window) = (fs::File::open(path)?, Vec::new());
        while (&mut file).take(2 * MAX_FILE).read_to_end(&mut window)? > 0 {
            if let Some(name) = search(&window) {
                return Ok(Some(name));
            }
            window.drain(..window.len().saturating_sub(overlap));
        }
        Ok(None)
    }
}

/// Replaces secrets in a stream, however its writes are split, and also where secrets overlap.
pub(super) struct Masked<W: Write> {
    inner: W,
    secrets: Vec<Vec<u8>>,
    /// The end of the stream so far, which may turn out to be the start of a secret.
    held: Vec<u8>,
    /// How many bytes at the start of `held` belong to a secret whose mask is already written.
    masked: usize,
}

impl<W: Write> Masked<W> {
    pub(super) fn new(inner: W, secrets: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let mut secrets: Vec<_> = secrets.into_iter().filter(|secret| !secret.is_empty()).collect();
        secrets.sort();
        secrets.dedup();
        Self { inner, secrets, held: Vec::new(), masked: 0 }
    }

    pub(super) fn finish(mut self) -> io::Result<W> {
        self.release(self.held.len())?;
        Ok(self.inner)
    }

    fn release(&mut self, len: usize) -> io::Result<()> {
        let mut matches = Vec::new();
        for secret in &self.secrets {
            let find = |from: usize| memmem::find(&self.held[from..], secret).map(|at| from + at);
            let starts = std::iter::successors(find(0), |start| find(start + 1));
            matches.extend(
                starts.take_while(|start| *start < len).map(|start| (start, start + secret.len())),
            );
        }
        matches.sort_unstable();
        let mut done = self.masked;
        for (start, end) in matches {
            if start >= done {
                self.inner.write_all(&self.held[done..start])?;
                self.inner.write_all(MASK)?;
            }
            done = done.max(end);
        }
        self.inner.write_all(&self.held[done.min(len)..len])?;
        self.masked = done.saturating_sub(len);
        self.held.drain(..len);
        Ok(())
    }
}

impl<W: Write> Write for Masked<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.held.extend_from_slice(bytes);
        let len = self.held.len();
        let unfinished = |secret: &Vec<u8>| {
            (len.saturating_sub(secret.len() - 1)..len)
                .find(|&start| secret.starts_with(&self.held[start..]))
        };
        self.release(self.secrets.iter().filter_map(unfinished).min().unwrap_or(len))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_across_writes_and_overlaps() {
        let text = b"a hunter2 b hunter2-long c abcabcab d hunt";
        for size in 1..=text.len() {
            let secrets =
                ["hunter2", "hunter2-long", "abcab"].map(|secret| secret.as_bytes().to_vec());
            let mut masked = Masked::new(Vec::new(), secrets);
            text.chunks(size).for_each(|part| masked.write_all(part).unwrap());
            assert_eq!(masked.finish().unwrap(), b"a *** b *** c *** d hunt", "writes of {size}");
        }
    }
}
