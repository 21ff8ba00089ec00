//! What a conda source asks for: specs, an `environment.yml`, or an explicit file.

use yaml_rust2::{Yaml, YamlLoader};

use super::choice::Located;
use crate::error::Result;
use crate::http::file_url;
use crate::{Error, Sha256};

const MAX_YAML: usize = 1 << 20;
/// conda's name for this machine's platform.
pub(super) const SUBDIR: &str =
    if cfg!(target_arch = "x86_64") { "linux-64" } else { "linux-aarch64" };

#[derive(Debug, Default)]
pub struct Environment {
    pub specs: Vec<String>,
    pub channels: Vec<String>,
    /// Otherwise those in the user's conda settings follow the `channels`.
    pub(super) has_only_own_channels: bool,
    /// The version of the GPU driver to solve for.
    pub(super) cuda: Option<String>,
    pub pip: Vec<String>,
}

fn without_comments<'a>(lines: impl Iterator<Item = &'a str>) -> impl Iterator<Item = &'a str> {
    lines
        .map(|line| line.split(" #").next().unwrap_or_default().trim())
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// The package that a spec such as `numpy >=2` is about.
pub(super) fn name_in(spec: &str) -> &str {
    spec.split([' ', '=', '<', '>', '[', '!', '~']).next().unwrap_or_default()
}

/// The first document of a text. `what` names the kind of file in an error.
pub(super) fn parse_yaml(text: &str, what: &str) -> Result<Yaml> {
    let invalid =
        |why: &str| Error::new(format!("it is not {what} that mlb can read: {why}"), "correct it");
    // Aliases can make a small file expand without bound, and these files have no use for them.
    let mut tokens = yaml_rust2::scanner::Scanner::new(text.chars());
    if tokens.any(|token| matches!(token.1, yaml_rust2::scanner::TokenType::Alias(_))) {
        return Err(invalid("it uses aliases"));
    }
    let documents = YamlLoader::load_from_str(text).map_err(|error| invalid(&error.to_string()))?;
    documents.into_iter().next().ok_or_else(|| invalid("it is empty"))
}

impl Environment {
    pub(super) fn from_lines<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        Self { specs: without_comments(lines).map(str::to_owned).collect(), ..Self::default() }
    }

    pub fn from_yaml(text: &str) -> Result<Self> {
        let invalid = |why: &str| {
            let cause = format!("it is not an environment.yml that mlb can read: {why}");
            Error::new(cause, "correct it")
        };
        if text.len() > MAX_YAML {
            return Err(invalid("it is over 1 MiB"));
        }
        let document = parse_yaml(text, "an environment.yml")?;
        if !document["variables"].is_badvalue() {
            return Err(Error::new(
                "mlb does not honour its `variables`",
                "move them to the `env` of your steps",
            ));
        }
        let texts = |list: &Yaml| -> Result<Vec<String>> {
            let items = list.as_vec().into_iter().flatten();
            let texts: Option<_> = items.map(|item| item.as_str().map(str::to_owned)).collect();
            texts.ok_or_else(|| invalid("a list holds what is not text"))
        };
        let mut environment = Self { channels: texts(&document["channels"])?, ..Self::default() };
        let dependencies = document["dependencies"].as_vec();
        for item in dependencies.ok_or_else(|| invalid("it has no list of `dependencies`"))? {
            let entry = item.as_hash().and_then(|table| table.front());
            let entry = entry.and_then(|(key, value)| Some((key.as_str()?, value)));
            match (item.as_str(), entry) {
                (Some(spec), _) => environment.specs.push(spec.into()),
                (_, Some(("pip", list))) => environment.pip.extend(texts(list)?),
                (_, Some(("sel(linux)" | "sel(unix)", spec))) => {
                    environment.specs.extend(spec.as_str().map(str::to_owned))
                }
                (_, Some(("sel(win)" | "sel(osx)", _))) => {}
                _ => return Err(invalid("a dependency is neither a spec nor a `pip:` list")),
            }
        }
        Ok(environment)
    }

    /// Validates the environment. The recipe's `channels`, if it has any, replace those of the file.
    pub(super) fn checked(mut self, channels: &[String]) -> Result<Self> {
        if !channels.is_empty() {
            self.channels = channels.to_vec();
        }
        let is_closed = !channels.is_empty() || self.channels.iter().any(|it| it == "nodefaults");
        self.channels.retain(|channel| channel != "nodefaults");
        self.has_only_own_channels = is_closed && !self.channels.is_empty();
        let mut words = self.specs.iter().chain(&self.channels);
        match words.find(|word| word.starts_with('-') || word.trim().is_empty()) {
            Some(bad) => {
                Err(Error::new(format!("{bad:?} is not a package spec or a channel"), "correct it"))
            }
            None if self.specs.is_empty() => Err(Error::new("it names no package", "add one")),
            None => Ok(self),
        }
    }
}

pub(super) fn is_explicit(text: &str) -> bool {
    text.lines().any(|line| line.trim() == "@EXPLICIT")
}

/// Parses an `@EXPLICIT` file. Each line is a URL, perhaps followed by `#` and an md5 or a sha256.
pub(super) fn explicit(text: &str) -> Result<Vec<Located>> {
    let located = |line: &str| {
        let (url, digest) = line.split_once('#').unwrap_or((line, ""));
        let url = if url.starts_with('/') { file_url(url.as_ref()) } else { url.into() };
        let sha256 = Sha256::parse(digest);
        let md5 = (sha256.is_none() && !digest.is_empty()).then(|| digest.to_owned());
        Ok(Located { sha256, md5, ..Located::at(&url)? })
    };
    without_comments(text.lines()).filter(|line| *line != "@EXPLICIT").map(located).collect()
}
