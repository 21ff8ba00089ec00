//! `mlb.lock`: the pin of each source, and the salt of each network step that was updated.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::TreeId;
use serde::Deserialize;

use crate::error::Result;
use crate::git::{Ref, Refs};
use crate::path::LOCK_IN_THE_MAKING;
use crate::pin::{ORIGINS, Package, Tag};
use crate::{Error, Identity, Pin, Sha256, Spec, git, packages};

const NAME: &str = "mlb.lock";
const VERSION: i64 = 1;
const MAX_SIZE: u64 = 64 << 20;
const HEADER: &str = "# mlb writes this file. Commit it, and change it with `mlb lock --update`.\n";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub spec: Spec,
    pub pin: Pin,
    /// The tree that its file of requirements was read from. While that stays the same, the file
    /// need not be fetched to know that the pin holds.
    pub read_from: Option<TreeId>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lock {
    pub entries: Vec<Entry>,
    pub salts: BTreeMap<String, String>,
}

impl Lock {
    /// A source that was renamed keeps its pin.
    pub fn find(&self, name: &str, spec: &Spec) -> Option<&Entry> {
        self.entries
            .iter()
            .filter(|entry| entry.spec == *spec)
            .min_by_key(|entry| entry.name != name)
    }

    /// `spec` is that of a source whose file has not been read.
    pub fn find_unread(&self, name: &str, spec: &Spec, container: TreeId) -> Option<&Entry> {
        let fits = |entry: &&Entry| {
            entry.read_from == Some(container) && entry.spec.without_contents() == *spec
        };
        self.entries.iter().filter(fits).find(|entry| entry.name == name)
    }

    /// The pin that a source had before its spec changed, if it took packages from the same places.
    pub fn predecessor(&self, name: &str, spec: &Spec) -> Option<&Entry> {
        let keys = ["python", "arch", "glibc", "index", "channels", ORIGINS];
        let is_comparable = |entry: &&Entry| {
            entry.name == name && keys.iter().all(|key| entry.spec.agrees_on(spec, key))
        };
        let closeness = |entry: &&Entry| (entry.spec == *spec, entry.spec.likeness(spec));
        self.entries.iter().filter(is_comparable).max_by_key(closeness)
    }

    /// Drops the source's pins for other specs than these, except those that other machines may need.
    pub fn keep_only(&mut self, name: &str, specs: &[&Spec]) {
        let is_rival = |entry: &Entry| specs.iter().any(|spec| entry.spec.is_for_machines_of(spec));
        self.entries
            .retain(|entry| entry.name != name || specs.contains(&&entry.spec) || !is_rival(entry));
    }

    pub fn put(&mut self, entry: Entry) {
        self.entries.retain(|old| (&old.name, &old.spec) != (&entry.name, &entry.spec));
        self.entries.push(entry);
        self.entries.sort_by(|a, b| (&a.name, &a.spec).cmp(&(&b.name, &b.spec)));
    }

    /// The names whose pins or salts are not the same in both.
    pub fn differences(&self, other: &Self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for (one, other) in [(self, other), (other, self)] {
            let entries = one.entries.iter().filter(|entry| !other.entries.contains(entry));
            names.extend(entries.map(|entry| entry.name.clone()));
            let salts =
                one.salts.iter().filter(|(step, salt)| other.salts.get(*step) != Some(salt));
            names.extend(salts.map(|(step, _)| step.clone()));
        }
        names
    }

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let explain = |error: toml::de::Error| {
            let line = text
                .bytes()
                .take(error.span().map_or(0, |span| span.start))
                .filter(|byte| *byte == b'\n')
                .count();
            format!("line {}: {}", line + 1, error.message())
        };
        let table: toml::Table = toml::from_str(&text).map_err(explain)?;
        if table
            .get("version")
            .and_then(toml::Value::as_integer)
            .is_some_and(|version| version > VERSION)
        {
            return Err("a newer mlb wrote it, so upgrade this one".into());
        }
        let written: WrittenLock = toml::from_str(&text).map_err(explain)?;
        let entries =
            written.source.into_iter().map(WrittenEntry::check).collect::<Result<_, _>>()?;
        Ok(Self { entries, salts: written.salt })
    }

    pub(crate) fn render(&self) -> Result<String, std::fmt::Error> {
        let mut text = format!("{HEADER}version = {VERSION}\n");
        if !self.salts.is_empty() {
            text += "\n[salt]\n";
        }
        for (step, salt) in &self.salts {
            writeln!(text, "{} = {}", quoted(step), quoted(salt))?;
        }
        for Entry { name, spec, pin, read_from } in &self.entries {
            writeln!(text, "\n[[source]]\nname = {}", quoted(name))?;
            for (key, value) in &spec.0 {
                writeln!(text, "spec.{key} = {}", quoted(value))?;
            }
            if let Some(container) = read_from {
                writeln!(text, "read_from = \"{container}\"")?;
            }
            writeln!(text, "tree = \"{}\"", pin.tree)?;
            for (location, projects) in &pin.local {
                let line = |(name, digest): (&String, &String)| {
                    format!(" {} = {}", key(name), quoted(digest))
                };
                let projects: Vec<_> = projects.iter().map(line).collect();
                writeln!(text, "local.{} = {{{} }}", key(location), projects.join(","))?;
            }
            match &pin.identity {
                Identity::File(sha256) => writeln!(text, "sha256 = \"{sha256}\"")?,
                Identity::Commit { commit, tag, refs } => {
                    writeln!(text, "commit = \"{commit}\"")?;
                    if let Some(Tag { name, commit }) = tag {
                        writeln!(
                            text,
                            "tag = {{ name = {}, commit = \"{commit}\" }}",
                            quoted(name)
                        )?;
                    }
                    refs.iter().try_for_each(|refs| render_refs(refs, &mut text))?;
                }
                Identity::Image { digest, config } => {
                    writeln!(text, "digest = \"sha256:{digest}\"")?;
                    writeln!(text, "config = {}", quoted(&config.to_json().to_string()))?;
                }
                Identity::Packages(packages) => {
                    text += "packages = [\n";
                    for Package { file, sha256 } in packages {
                        writeln!(text, "  {{ file = {}, sha256 = \"{sha256}\" }},", quoted(file))?;
                    }
                    text += "]\n";
                }
            }
        }
        Ok(text)
    }
}

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

/// A key in quotes only where it needs them.
fn key(name: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if !name.is_empty() && name.chars().all(is_plain) { name.into() } else { escaped(name) }
}

/// In quotes, and always on one line.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '\n' => "\\n".into(),
        '"' | '\\' | '\0'..='\x1f' | '\x7f' => format!("\\u{:04X}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn render_refs(refs: &Refs, text: &mut String) -> std::fmt::Result {
    let Refs { submodule, head, default, abbrev, refs } = refs;
    *text += "\n[[source.repository]]\n";
    for (key, value) in [("submodule", submodule), ("head", head), ("default", default)] {
        value.iter().try_for_each(|value| writeln!(text, "{key} = {}", quoted(value)))?;
    }
    abbrev.iter().try_for_each(|digits| writeln!(text, "abbrev = {digits}"))?;
    *text += "refs = [\n";
    for Ref { name, commit, tagged, tagged_as, inner } in refs {
        write!(text, "  {{ name = {}, commit = \"{commit}\"", quoted(name))?;
        tagged.iter().try_for_each(|date| write!(text, ", tagged = {date}"))?;
        tagged_as.iter().try_for_each(|name| write!(text, ", tagged_as = {}", quoted(name)))?;
        if !inner.is_empty() {
            let objects: Vec<_> = inner.iter().map(|object| escaped(object)).collect();
            write!(text, ", inner = [{}]", objects.join(", "))?;
        }
        *text += " },\n";
    }
    writeln!(text, "]")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenLock {
    #[serde(rename = "version")]
    _version: Option<i64>,
    #[serde(default)]
    salt: BTreeMap<String, String>,
    #[serde(default)]
    source: Vec<WrittenEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenEntry {
    name: String,
    spec: Spec,
    read_from: Option<String>,
    tree: String,
    sha256: Option<Sha256>,
    commit: Option<String>,
    tag: Option<Tag>,
    packages: Option<Vec<Package>>,
    digest: Option<Sha256>,
    config: Option<String>,
    #[serde(default)]
    local: BTreeMap<String, BTreeMap<String, String>>,
    #[serde(default)]
    repository: Vec<Refs>,
}

impl WrittenEntry {
    /// Its values reach paths and command lines, so each is held to its form.
    fn check(self) -> Result<Entry, String> {
        let Self {
            name,
            spec,
            read_from,
            tree,
            sha256,
            commit,
            tag,
            packages,
            digest,
            config,
            local,
            repository,
        } = self;
        let invalid = || format!("the pin of `{name}` is not valid");
        let has = |keys: &[&str]| keys.iter().any(|key| spec.0.contains_key(*key));
        let is_tag = |tag: &Tag| git::is_commit_id(&tag.commit) && git::is_ref_name(&tag.name);
        let identity = match (sha256, commit, packages) {
            (Some(sha256), None, None) if has(&["url"]) => Identity::File(sha256),
            (None, Some(commit), None)
                if has(&["git"])
                    && git::is_commit_id(&commit)
                    && tag.iter().all(is_tag)
                    && repository.iter().all(Refs::is_valid) =>
            {
                Identity::Commit { commit, tag, refs: repository }
            }
            (None, None, Some(packages))
                if has(&["pypi", "conda"])
                    && packages.iter().all(|package| packages::is_file_name(&package.file)) =>
            {
                Identity::Packages(packages)
            }
            (None, None, None) if has(&["image"]) => {
                let config = config.and_then(|json| serde_json::from_str(&json).ok());
                let (digest, config) = digest.zip(config).ok_or_else(invalid)?;
                Identity::Image { digest, config }
            }
            _ => return Err(invalid()),
        };
        if !spec.0.keys().all(|key| {
            !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        }) {
            return Err(invalid());
        }
        let tree_id = |text: String| text.parse().map_err(|_| invalid());
        let (tree, read_from) = (tree_id(tree)?, read_from.map(tree_id).transpose()?);
        Ok(Entry { name, spec, pin: Pin { identity, tree, local }, read_from })
    }
}

#[derive(Debug, Default)]
pub struct LockFile {
    folder: PathBuf,
}

impl LockFile {
    pub fn in_folder(folder: &Path) -> Self {
        Self { folder: folder.to_owned() }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(NAME)
    }

    /// A missing file is an empty lock.
    pub fn read(&self) -> Result<Lock> {
        let path = self.path();
        let lock = match fs::metadata(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Lock::default()),
            Ok(found) if found.len() > MAX_SIZE => {
                Err(format!("it has over {} MiB", MAX_SIZE >> 20))
            }
            _ => Lock::parse(&fs::read_to_string(&path)?),
        };
        lock.map_err(|why| {
            let remedy = "restore it from version control, or delete it to pin every source afresh";
            Error::new(format!("{} cannot be read: {why}", path.display()), remedy)
        })
    }

    /// Applies a change to the file as it is now, so that parallel runs keep each other's pins.
    pub fn update<T>(&self, change: impl FnOnce(&mut Lock) -> T) -> Result<T> {
        // The folder is locked, since the file is replaced. NFS may refuse that, and the file then
        // still stays whole.
        let folder = fs::File::open(&self.folder)?;
        let is_alone = folder.lock().is_ok();
        let old = self.read()?;
        let mut new = old.clone();
        let answer = change(&mut new);
        if new != old {
            let path = mlb_store::resolve(&self.path())?;
            let around = path.parent().unwrap_or(&self.folder);
            if is_alone {
                mlb_store::remove_named_like(around, LOCK_IN_THE_MAKING)?;
            }
            let mut builder = tempfile::Builder::new();
            builder.prefix(LOCK_IN_THE_MAKING).permissions(PermissionsExt::from_mode(0o666));
            let mut file = builder.tempfile_in(around)?;
            file.write_all(new.render().map_err(io::Error::other)?.as_bytes())?;
            file.as_file().sync_all()?;
            mlb_store::crash_point("lock written");
            file.persist(&path).map_err(|failed| failed.error)?;
            fs::File::open(around)?.sync_all()?;
        }
        Ok(answer)
    }
}
