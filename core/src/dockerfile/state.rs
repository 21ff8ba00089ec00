//! Evaluates a stage's instructions one by one, and tracks its variables and image config.

use std::cell::Cell;
use std::collections::BTreeMap;

use mlb_fetchers::{ImageConfig, PathPattern, Sha256, UrlSource, clean_parts};

use super::action::{self, Action, Item, Origin};
use super::instruction::{self, CommandLine, Instruction, Kind};
use super::words::{Expander, UNKNOWN};
use super::{Arguments, bad_word, check_settings, mount, parser};
use crate::error::{Diagnostic, Result};
use crate::sandbox::layout::SYSTEM_PATH;

/// Docker's name for a download whose URL has no file name.
const UNNAMED: &str = "__unnamed__";

#[derive(Clone)]
pub(crate) struct State<'a> {
    arguments: &'a Arguments,
    config: ImageConfig,
    /// The values from `ENV` and `ARG`; the later one wins. A stage begins with its base's `ENV`.
    variables: BTreeMap<String, String>,
    is_base_known: bool,
    has_own_cmd: bool,
    /// How many bytes expansion has added to the current instruction.
    growth: Cell<usize>,
}

impl<'a> State<'a> {
    /// `base` is `None` before the base image is fetched. Its values then expand to [`UNKNOWN`].
    pub(crate) fn new(arguments: &'a Arguments, base: Option<ImageConfig>) -> Self {
        let is_base_known = base.is_some();
        let mut config = base.unwrap_or_default();
        if is_base_known && config.variable("PATH").is_none() {
            config.set_variable("PATH", SYSTEM_PATH);
        }
        Self {
            arguments,
            config,
            variables: BTreeMap::new(),
            is_base_known,
            has_own_cmd: false,
            growth: Cell::default(),
        }
    }

    pub(crate) fn configure(&self) -> Action {
        Action::Configure(Box::new(self.config.clone()))
    }

    /// Gives `None` for an instruction that changes nothing in the image.
    pub(crate) fn apply(&mut self, instruction: &Instruction) -> Result<Option<Action>> {
        self.growth.set(0);
        let action = self.act(&instruction.kind);
        action
            .and_then(|action| check_settings(self.size()).map(|()| action))
            .map_err(|diagnostic| instruction.locate(diagnostic))
    }

    fn size(&self) -> usize {
        let ImageConfig { labels, exposed_ports, volumes, working_dir, .. } = &self.config;
        let pairs = self.variables.iter().chain(labels).flat_map(|(name, value)| [name, value]);
        let others = exposed_ports.keys().chain(volumes.keys()).chain([working_dir]);
        pairs.chain(others).map(String::len).sum()
    }

    fn act(&mut self, kind: &Kind) -> Result<Option<Action>> {
        match kind {
            Kind::From { .. } if !self.config.on_build.is_empty() => {
                let remedy = format!(
                    "use a base without them, and write them out: {}",
                    self.config.on_build.join("; ")
                );
                return Err(parser::unsupported("a base with ONBUILD instructions", &remedy));
            }
            Kind::From { .. } => {
                self.has_own_cmd = false;
                self.variables.extend(
                    self.config.variables().map(|(name, value)| (name.into(), value.into())),
                );
                return Ok(None);
            }
            Kind::Arg(declared) => return self.declare(declared).map(|()| None),
            Kind::Maintainer => return Ok(None),
            Kind::Run(run) => return Ok(Some(Action::Run(self.run(run)?))),
            Kind::Copy(copy) => return Ok(Some(Action::Copy(self.copy(copy)?))),
            Kind::Workdir(path) => {
                let path = self.absolute(&self.expand(path)?);
                self.config.working_dir.clone_from(&path);
                return Ok(Some(Action::MakeFolder { path, user: self.config.user.clone() }));
            }
            Kind::Env(pairs) => {
                for (name, value) in self.pairs(pairs)? {
                    self.config.set_variable(&name, &value);
                    self.variables.insert(name, value);
                }
            }
            Kind::Label(pairs) => self.config.labels.extend(self.pairs(pairs)?),
            Kind::User(user) => self.config.user = self.expand(user)?,
            Kind::Shell(shell) => self.config.shell.clone_from(shell),
            Kind::Entrypoint(command) => {
                self.config.entrypoint = self.words_of(command);
                self.config.cmd.retain(|_| self.has_own_cmd);
            }
            Kind::Cmd(command) => {
                (self.config.cmd, self.has_own_cmd) = (self.words_of(command), true)
            }
            Kind::Expose(words) => {
                for word in self.expand(&words.join(" "))?.split_whitespace() {
                    for port in ports(word)? {
                        self.growth.update(|growth| growth + port.len());
                        self.config.exposed_ports.insert(port, Default::default());
                    }
                    check_settings(self.growth.get())?;
                }
            }
            Kind::Volume(paths) => {
                for path in paths {
                    let path = Some(self.expand(path)?).filter(|path| !path.is_empty());
                    let path = path
                        .ok_or_else(|| Diagnostic::new("this VOLUME is empty", "name a folder"))?;
                    self.config.volumes.insert(path, Default::default());
                }
            }
            Kind::StopSignal(signal) => self.config.stop_signal = self.expand(signal)?,
            Kind::Healthcheck(check) => self.config.healthcheck.clone_from(check),
            Kind::OnBuild(text) => self.config.on_build.push(text.clone()),
        }
        Ok(Some(self.configure()))
    }

    fn expand_with(&self, text: &str, reads_quotes: bool) -> Result<String> {
        let value_of = |name: &str| {
            self.variables.get(name).cloned().or((!self.is_base_known).then(|| UNKNOWN.into()))
        };
        let escape = if reads_quotes { self.arguments.escape } else { '\\' };
        let expanded = Expander { escape, reads_quotes, value_of: &value_of }
            .expand(text)
            .map_err(bad_word)?;
        self.growth.update(|growth| growth + expanded.len().saturating_sub(text.len()));
        check_settings(self.growth.get()).map(|()| expanded)
    }

    fn expand(&self, word: &str) -> Result<String> {
        self.expand_with(word, true)
    }

    /// Resolves a path against the `WORKDIR`.
    fn absolute(&self, path: &str) -> String {
        let start = if path.starts_with('/') { "" } else { &self.config.working_dir };
        let is_certain = self.is_base_known || path.starts_with('/') || !start.is_empty();
        let whole = format!("{}/{path}", if is_certain { start } else { UNKNOWN });
        format!("/{}", clean_parts(&whole).join("/"))
    }

    /// Expands all pairs before any is set, so `ENV a=1 b=$a` sees the old `a`.
    fn pairs(&self, pairs: &[(String, String)]) -> Result<Vec<(String, String)>> {
        pairs.iter().map(|(name, value)| Ok((self.expand(name)?, self.expand(value)?))).collect()
    }

    fn declare(&mut self, declared: &[(String, Option<String>)]) -> Result<()> {
        for (name, default) in declared {
            let value = match (self.arguments.given.get(name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(self.expand(default)?),
                (None, None) => self.arguments.global.get(name).cloned(),
            };
            self.variables.extend(value.map(|value| (name.clone(), value)));
        }
        Ok(())
    }

    fn words_of(&self, command: &CommandLine) -> Vec<String> {
        match (command, self.config.shell.as_slice()) {
            (CommandLine::Exec(words), _) => words.clone(),
            (CommandLine::Shell(text), []) => vec!["/bin/sh".into(), "-c".into(), text.clone()],
            (CommandLine::Shell(text), shell) => [shell, std::slice::from_ref(text)].concat(),
        }
    }

    fn run(&self, run: &instruction::Run) -> Result<action::Run> {
        let parse = |mount: &String| {
            mount::parse(mount, |word| self.expand(word), |path| self.absolute(path))
        };
        Ok(action::Run {
            command: self.words_of(&run.command),
            program: run.program.clone(),
            env: self.variables.clone(),
            user: self.config.user.clone(),
            workdir: self.absolute(""),
            mounts: run.mounts.iter().map(parse).collect::<Result<_>>()?,
        })
    }

    fn copy(&self, copy: &instruction::Copy) -> Result<action::Copy> {
        let optional = |word: &Option<String>| {
            let expanded = word.as_deref().map(|word| self.expand(word)).transpose()?;
            Ok(expanded.filter(|text| !text.is_empty()))
        };
        let checksum: Option<String> = optional(&copy.checksum)?;
        let mut items = Vec::new();
        for source in &copy.sources {
            items.push(item(copy, self.expand(source)?, checksum.as_deref())?);
        }
        for heredoc in &copy.heredocs {
            let content = heredoc.content();
            let content =
                if heredoc.expands { self.expand_with(&content, false)? } else { content };
            items.push(Item::Text { name: heredoc.name.clone(), content });
        }
        let written = self.expand(&copy.destination)?;
        let mut destination = self.absolute(&written);
        if matches!(written.rsplit('/').next(), Some("" | ".")) && destination != "/" {
            destination.push('/');
        }
        let mode =
            optional(&copy.chmod)?.map(|mode| mount::number("--chmod", &mode, 8)).transpose()?;
        Ok(action::Copy { items, destination, owner: optional(&copy.chown)?, mode })
    }
}

fn item(copy: &instruction::Copy, source: String, checksum: Option<&str>) -> Result<Item> {
    let (address, fragment) = source.split_once('#').unwrap_or((&source, ""));
    let is_web = ["http://", "https://"].iter().any(|scheme| source.starts_with(scheme));
    let is_git = (is_web && address.ends_with(".git"))
        || ["git@", "git://", "ssh://"].iter().any(|start| source.starts_with(start));
    if (is_web || is_git) && !copy.is_add {
        return Err(Diagnostic::new("COPY takes no URL", "use ADD"));
    }
    if (is_web || is_git)
        && (source.contains(UNKNOWN) || checksum.is_some_and(|sum| sum.contains(UNKNOWN)))
    {
        return Err(Diagnostic::new(
            "this download is pinned before the build starts, and uses a variable that the Dockerfile does not set",
            "give that variable a value with ARG or ENV",
        ));
    }
    if checksum.is_some() && (is_git || !is_web) {
        return Err(Diagnostic::new(
            "--checksum is for a file from the web",
            "remove it; mlb.lock pins a repository",
        ));
    }
    let (origin, pattern) = if is_git {
        let (reference, folder) = fragment.split_once(':').unwrap_or((fragment, ""));
        if !reference.is_empty() && !mlb_fetchers::is_ref_name(reference) {
            return Err(Diagnostic::new(
                format!("{reference:?} is not a branch, tag or commit"),
                "correct it",
            ));
        }
        let reference = (!reference.is_empty()).then(|| reference.into());
        let origin = Origin::Git { url: address.into(), reference, keeps_git: copy.keeps_git };
        (origin, action::literal(folder))
    } else if is_web {
        let bad_sum = || {
            Diagnostic::new("this is not a sha256", "write --checksum=sha256: and 64 hex digits")
        };
        let sha256 = checksum.map(|sum| Sha256::parse(sum).ok_or_else(bad_sum)).transpose()?;
        (Origin::Url { url: source.clone(), sha256 }, action::literal(&download_name(&source)?))
    } else {
        PathPattern::new(&source).map_err(bad_word)?;
        (mount::origin(copy.from.as_deref())?, source.clone())
    };
    let unpacks = !is_git && copy.unpack.unwrap_or(copy.is_add && !is_web);
    Ok(Item::Files { origin, pattern, unpacks })
}

pub(crate) fn download_name(url: &str) -> Result<String> {
    let name =
        UrlSource::check_address(url).map_err(|why| Diagnostic::new(why, "correct the URL"))?;
    Ok(name.unwrap_or_else(|| UNNAMED.into()))
}

/// Parses `80`, `53/udp` or `8000-8003`. A host address and port in front are ignored.
fn ports(word: &str) -> Result<impl Iterator<Item = String> + use<>> {
    let word = if word.contains(UNKNOWN) { "0" } else { word };
    let (range, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    let (range, protocol) =
        (range.rsplit(':').next().unwrap_or(range), protocol.to_ascii_lowercase());
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    match (first.parse::<u16>(), last.parse::<u16>(), protocol.as_str()) {
        (Ok(first), Ok(last), "tcp" | "udp" | "sctp") if first <= last => {
            Ok((first..=last).map(move |port| format!("{port}/{protocol}")))
        }
        _ => Err(Diagnostic::new(
            format!("{word:?} is not a port"),
            "write it like 8080, 53/udp or 8000-8010",
        )),
    }
}
