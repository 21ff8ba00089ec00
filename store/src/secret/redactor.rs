//! A set of secrets, to be masked in text and searched for in files.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::sync::OnceLock;

use aho_corasick::AhoCorasick;

use super::rule::{is_distinctive, is_readable, is_secret, is_switch, tokens_in};
use super::{MASK, formats, redact, url};

/// A longer secret is known by its parts alone.
const MAX_WHOLE: usize = 4096;
const MIN_LINE: usize = 8;

#[derive(Clone, Default)]
pub struct Redactor {
    masked: BTreeSet<Vec<u8>>,
    /// The secrets that no innocent file holds, with their names.
    distinctive: BTreeMap<Vec<u8>, String>,
    searcher: OnceLock<AhoCorasick>,
}

fn automaton<'a>(secrets: impl Iterator<Item = &'a Vec<u8>>) -> AhoCorasick {
    AhoCorasick::new(secrets).expect("secrets are far smaller than an automaton may be")
}

impl Redactor {
    /// Adds what the user has called a secret, and the values inside it.
    pub fn add_secret(&mut self, name: &str, value: &[u8]) {
        let whole = &value.trim_ascii()[..value.trim_ascii().len().min(MAX_WHOLE)];
        match str::from_utf8(whole) {
            Ok(text) => self.add_value(name, text),
            Err(_) => _ = self.distinctive.insert(whole.into(), name.into()),
        }
        self.mask(whole);
        let text = String::from_utf8_lossy(value);
        let lines = text.lines().map(str::trim).filter(|line| line.len() >= MIN_LINE);
        lines.for_each(|line| self.mask(line.as_bytes()));
        self.add_found_in(name, &text);
        for (inner, value) in formats::values_in(&text) {
            if is_secret(&inner, &value) || !is_readable(&value) {
                self.add_value(name, &value);
            }
        }
    }

    /// Adds a variable or param if the rule says that it is a secret, or else the secrets in it.
    pub fn add_variable(&mut self, name: &str, value: &str) {
        if is_secret(name, value) {
            self.add_secret(name, value.as_bytes())
        } else {
            self.add_found_in(name, value)
        }
    }

    /// Adds the credentials of the URLs in a text, and the access tokens.
    pub fn add_found_in(&mut self, name: &str, text: &str) {
        url::credentials_as_printed(text).iter().for_each(|value| self.add_value(name, value));
        tokens_in(text).for_each(|token| self.add_value(name, token));
    }

    /// Adds text that is only to be masked, and that files may hold.
    pub fn mask(&mut self, text: &[u8]) {
        self.masked.extend((!text.is_empty()).then(|| text.to_vec()));
    }

    pub fn mask_all_of(&mut self, other: Self) {
        self.masked.extend(other.masked);
    }

    fn add_value(&mut self, name: &str, value: &str) {
        if !is_switch(value) {
            self.mask(value.as_bytes());
        }
        if is_distinctive(value) {
            for form in formats::encodings(value).into_iter().chain([value.into()]) {
                self.mask(form.as_bytes());
                self.distinctive.entry(form.into()).or_insert(name.into());
            }
            self.searcher.take();
        }
    }

    /// For text that has nothing to do with most of these secrets, and may have the same words.
    pub fn only_distinctive(self) -> Self {
        Self { masked: self.distinctive.keys().cloned().collect(), ..self }
    }

    /// Whether there is anything to search files for.
    pub fn can_find_any(&self) -> bool {
        !self.distinctive.is_empty()
    }

    /// The name of a secret that the stream holds.
    pub fn find(&self, stream: impl Read) -> io::Result<Option<&str>> {
        if !self.can_find_any() {
            return Ok(None);
        }
        let searcher = self.searcher.get_or_init(|| automaton(self.distinctive.keys()));
        let found = searcher.stream_find_iter(stream).next().transpose()?;
        let name =
            found.and_then(|found| self.distinctive.values().nth(found.pattern().as_usize()));
        Ok(name.map(String::as_str))
    }

    /// The text without these secrets, and without those that show by their form.
    pub fn text(&self, text: &str) -> String {
        let is_in_text =
            |secret: &Vec<u8>| str::from_utf8(secret).is_ok_and(|it| text.contains(it));
        if !self.masked.iter().any(is_in_text) {
            return redact(text);
        }
        let mut writer = self.writer(Vec::new());
        let written = writer.write_all(text.as_bytes()).and_then(|()| writer.finish());
        redact(&String::from_utf8_lossy(&written.expect("memory takes every write")))
    }

    pub fn writer<W: Write>(&self, inner: W) -> MaskingWriter<'_, W> {
        let secrets = &self.masked;
        let searcher = (!secrets.is_empty()).then(|| automaton(secrets.iter()));
        let longest = secrets.iter().map(Vec::len).max().unwrap_or(0);
        MaskingWriter { inner, secrets, searcher, longest, held: Vec::new(), masked: 0 }
    }
}

/// Replaces secrets in a stream, however its writes are split, and also where secrets overlap.
pub struct MaskingWriter<'a, W: Write> {
    inner: W,
    secrets: &'a BTreeSet<Vec<u8>>,
    searcher: Option<AhoCorasick>,
    longest: usize,
    /// The end of the stream so far, which may turn out to be the start of a secret.
    held: Vec<u8>,
    /// How many bytes at the start of `held` belong to a secret whose mask is already written.
    masked: usize,
}

impl<W: Write> MaskingWriter<'_, W> {
    pub fn finish(mut self) -> io::Result<W> {
        self.release(self.held.len())?;
        Ok(self.inner)
    }

    fn release(&mut self, len: usize) -> io::Result<()> {
        let found =
            self.searcher.iter().flat_map(|searcher| searcher.find_overlapping_iter(&self.held));
        let mut matches: Vec<_> =
            found.map(|found| (found.start(), found.end())).filter(|found| found.0 < len).collect();
        matches.sort_unstable();
        let mut done = self.masked;
        for (start, end) in matches {
            if start >= done {
                self.inner.write_all(&self.held[done..start])?;
                self.inner.write_all(MASK.as_bytes())?;
            }
            done = done.max(end);
        }
        self.inner.write_all(&self.held[done.min(len)..len])?;
        self.masked = done.saturating_sub(len);
        self.held.drain(..len);
        Ok(())
    }

    fn may_begin_a_secret(&self, end: &[u8]) -> bool {
        use std::ops::Bound::{Excluded, Unbounded};
        let mut longer = self.secrets.range::<[u8], _>((Excluded(end), Unbounded));
        longer.next().is_some_and(|secret| secret.starts_with(end))
    }
}

impl<W: Write> Write for MaskingWriter<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.held.extend_from_slice(bytes);
        let len = self.held.len();
        let mut starts = len.saturating_sub(self.longest)..len;
        let unfinished = starts.find(|start| self.may_begin_a_secret(&self.held[*start..]));
        self.release(unfinished.unwrap_or(len))?;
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
        let mut redactor = Redactor::default();
        ["hunter2", "hunter2-long", "abcab"].iter().for_each(|text| redactor.mask(text.as_bytes()));
        for size in 1..=text.len() {
            let mut masked = redactor.writer(Vec::new());
            text.chunks(size).for_each(|part| masked.write_all(part).unwrap());
            assert_eq!(masked.finish().unwrap(), b"a *** b *** c *** d hunt", "writes of {size}");
        }
    }

    #[test]
    fn a_password_is_found_in_each_usual_format_and_its_neighbours_are_not() {
        for file in [
            "machine pypi.example.org login deploy-robot password VALUE",
            "machine pypi.example.org\r\n  login deploy-robot\r\n  password \"VALUE\"\r\n",
            "\u{feff}export DB_PASSWORD='VALUE' # prod\nHOST=pypi.example.org\nUSER=deploy-robot",
            "[pypi]\nusername = deploy-robot\npassword = VALUE\nrepository = https://pypi.example.org",
            "index:\n  host: pypi.example.org\n  token: VALUE # rotate\n",
            r#"{"host": "pypi.example.org", "logins": [{"user": "deploy-robot", "secret": "VALUE"}]}"#,
            r#"{"auths": {"pypi.example.org": {"auth": "ZGVwbG95LXJvYm90OmJsdWUtaG9yc2Utc3RhcGxl"}}}"#,
            "//pypi.example.org/:_authToken=VALUE",
            "<server>\n <username>deploy-robot</username>\n <password>VALUE</password>\n</server>",
            "pypi.example.org:5432:main:deploy-robot:VALUE",
            "https://deploy-robot:VALUE@pypi.example.org",
        ] {
            let mut redactor = Redactor::default();
            redactor.add_secret("file", file.replace("VALUE", "blue-horse-staple").as_bytes());
            assert_eq!(redactor.text("is blue-horse-staple."), "is ***.", "{file}");
            assert_eq!(redactor.find(&b"x blue-horse-staple"[..]).unwrap(), Some("file"), "{file}");
            assert_eq!(
                redactor.find(&b"deploy-robot at pypi.example.org"[..]).unwrap(),
                None,
                "{file}"
            );
        }
    }
}
