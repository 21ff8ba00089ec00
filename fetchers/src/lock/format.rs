//! The text of `mlb.lock`. It is rendered by hand, so that its layout is stable and gives small diffs.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::Deserialize;

use super::Lock;
use crate::pin::git::{self, Ref, Refs, Tag};
use crate::pin::hub::HubFile;
use crate::pin::{Package, SourceBuild};
use crate::{Entry, Identity, Pin, Sha256, Spec};

const VERSION: i64 = 1;
const HEADER: &str = "# mlb writes this file. Commit it, and change it with `mlb lock --update`.\n";

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum BadLock {
    #[error("line {line}: {message}")]
    Syntax { line: usize, message: String },
    #[error("a newer mlb wrote it, so upgrade this one")]
    TooNew,
    #[error("the pin of `{0}` is not valid")]
    Pin(String),
}

impl Lock {
    pub(crate) fn parse(text: &str) -> Result<Self, BadLock> {
        let explain = |error: toml::de::Error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = before.filter(|byte| *byte == b'\n').count() + 1;
            BadLock::Syntax { line, message: error.message().into() }
        };
        let table: toml::Table = toml::from_str(text).map_err(explain)?;
        if table.get("version").and_then(toml::Value::as_integer) > Some(VERSION) {
            return Err(BadLock::TooNew);
        }
        let written: WrittenLock = toml::from_str(text).map_err(explain)?;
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
                        let name = quoted(name);
                        writeln!(text, "tag = {{ name = {name}, commit = \"{commit}\" }}")?;
                    }
                    refs.iter().try_for_each(|refs| render_refs(refs, &mut text))?;
                }
                Identity::Image { digest, config } => {
                    writeln!(text, "digest = \"sha256:{digest}\"")?;
                    writeln!(text, "config = {}", quoted(&config.to_json().to_string()))?;
                }
                Identity::Hub { commit, files } => {
                    writeln!(text, "commit = \"{commit}\"\nfiles = [")?;
                    for HubFile { path, size, digest } in files {
                        let path = escaped(path);
                        writeln!(
                            text,
                            "  {{ path = {path}, size = {size}, digest = \"{digest}\" }},"
                        )?;
                    }
                    text += "]\n";
                }
                Identity::Packages(packages) => {
                    text += "packages = [\n";
                    packages.iter().try_for_each(|it| render_package(it, "  ", &mut text))?;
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

/// A TOML key, in quotes only if it needs them.
fn key(name: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if !name.is_empty() && name.chars().all(is_plain) { name.into() } else { escaped(name) }
}

/// A TOML string that stays on one line, which [`quoted`] does not promise.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '\n' => "\\n".into(),
        '"' | '\\' | '\0'..='\x1f' | '\x7f' => format!("\\u{:04X}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn render_package(package: &Package, indent: &str, text: &mut String) -> std::fmt::Result {
    let Package { file, sha256, url, build } = package;
    write!(text, "{indent}{{ file = {}, sha256 = \"{sha256}\"", quoted(file))?;
    url.iter().try_for_each(|url| write!(text, ", url = {}", escaped(url)))?;
    if let Some(SourceBuild {
        project,
        version,
        commit,
        folder,
        subdirectory,
        sees_environment,
        requires,
    }) = build.as_deref()
    {
        write!(text, ", build = {{ project = {}", quoted(project))?;
        for (key, value) in [
            ("version", version),
            ("commit", commit),
            ("folder", folder),
            ("subdirectory", subdirectory),
        ] {
            value.iter().try_for_each(|value| write!(text, ", {key} = {}", escaped(value)))?;
        }
        text.extend([
            if *sees_environment { ", sees_environment = true" } else { "" },
            ", requires = [\n",
        ]);
        requires.iter().try_for_each(|it| render_package(it, "    ", text))?;
        write!(text, "{indent}] }}")?;
    }
    writeln!(text, " }},")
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
    files: Option<Vec<HubFile>>,
    digest: Option<Sha256>,
    config: Option<String>,
    #[serde(default)]
    local: BTreeMap<String, BTreeMap<String, String>>,
    #[serde(default)]
    repository: Vec<Refs>,
}

impl WrittenEntry {
    /// Validates an entry. Its values end up in paths and command lines, and anyone may have written them.
    fn check(self) -> Result<Entry, BadLock> {
        let Self { name, spec, tag, repository, local, .. } = self;
        let invalid = || BadLock::Pin(name.clone());
        let has = |keys: &[&str]| keys.iter().any(|key| spec.0.contains_key(*key));
        let is_tag = |tag: &Tag| git::is_commit_id(&tag.commit) && git::is_ref_name(&tag.name);
        let identity = match (self.sha256, self.commit, self.packages) {
            (Some(sha256), None, None) if has(&["url"]) => Identity::File(sha256),
            (None, Some(commit), None)
                if has(&["git"])
                    && git::is_commit_id(&commit)
                    && tag.iter().all(is_tag)
                    && repository.iter().all(Refs::is_valid) =>
            {
                Identity::Commit { commit, tag, refs: repository }
            }
            (None, Some(commit), None) if has(&["huggingface"]) && git::is_commit_id(&commit) => {
                let files = self.files.filter(|files| files.iter().all(HubFile::is_valid));
                Identity::Hub { commit, files: files.ok_or_else(invalid)? }
            }
            (None, None, Some(packages))
                if has(&["pypi", "conda", "system"]) && packages.iter().all(Package::is_valid) =>
            {
                Identity::Packages(packages)
            }
            (None, None, None) if has(&["image"]) => {
                let config = self.config.and_then(|json| serde_json::from_str(&json).ok());
                let (digest, config) = self.digest.zip(config).ok_or_else(invalid)?;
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
        let (tree, read_from) = (tree_id(self.tree)?, self.read_from.map(tree_id).transpose()?);
        Ok(Entry { name, spec, pin: Pin { identity, tree, local }, read_from })
    }
}
