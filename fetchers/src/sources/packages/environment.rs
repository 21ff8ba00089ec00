//! What a conda source asks for: specs, an `environment.yml`, or an explicit file.

use yaml_rust2::{Yaml, YamlLoader};

use super::package_cache::Located;
use crate::error::Result;
use crate::http::file_url;
use crate::{Error, Sha256};

const MAX_YAML: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Environment {
    pub specs: Vec<String>,
    /// The channels. If there are none, those in the user's conda settings apply.
    pub channels: Vec<String>,
    pub pip: Vec<String>,
}

fn without_comments<'a>(lines: impl Iterator<Item = &'a str>) -> impl Iterator<Item = &'a str> {
    lines
        .map(|line| line.split(" #").next().unwrap_or_default().trim())
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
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
        // Aliases can make a small file expand without bound, and these files have no use for them.
        let mut tokens = yaml_rust2::scanner::Scanner::new(text.chars());
        if text.len() > MAX_YAML
            || tokens.any(|token| matches!(token.1, yaml_rust2::scanner::TokenType::Alias(_)))
        {
            return Err(invalid("it is over 1 MiB, or uses aliases"));
        }
        let documents =
            YamlLoader::load_from_str(text).map_err(|error| invalid(&error.to_string()))?;
        let document = documents.first().ok_or_else(|| invalid("it is empty"))?;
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
        self.channels.retain(|channel| channel != "nodefaults");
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
