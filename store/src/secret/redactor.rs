//! A set of secrets, to be masked in text and searched for in files.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use self::Certainty::{Declared, Likely, Possible};
use super::rule::{self, MIN_DISTINCTIVE, is_distinctive, is_readable, is_secret, tokens_in};
use super::{MASK, formats, redact, url};

/// A longer secret is known by its parts alone.
const MAX_WHOLE: usize = 4096;
const MIN_LINE: usize = 8;
const READ_AT_ONCE: u64 = 64 << 10;
/// This many bytes before a plain word are looked at for the name that it is given to.
const MAX_CONTEXT: usize = 128;

/// How sure it is that a value is a secret. The surer, the more files that hold it are refused.
#[derive(Clone, Copy, PartialEq)]
enum Certainty {
    /// The value is searched for only if its shape is distinctive.
    Possible,
    /// The value is searched for, but a plain word counts only where it is used as a secret.
    Likely,
    /// The user has listed the value, or the file that has it as a password. It counts anywhere.
    Declared,
}

#[derive(Clone)]
struct Searched {
    name: String,
    counts_anywhere: bool,
}

#[derive(Clone, Default)]
pub struct Redactor {
    masked: BTreeSet<Vec<u8>>,
    /// The masked values that files are searched for.
    searched: BTreeMap<Vec<u8>, Searched>,
    /// The masked values that no unrelated text holds by chance.
    distinctive: BTreeSet<Vec<u8>>,
    searcher: OnceLock<AhoCorasick>,
}

fn automaton<'a>(secrets: impl Iterator<Item = &'a Vec<u8>> + Clone) -> AhoCorasick {
    // The default is a DFA, which searches faster but can take quadratic time to build.
    let is_long = secrets.clone().any(|secret| secret.len() > MAX_WHOLE);
    let kind = is_long.then_some(AhoCorasickKind::NoncontiguousNFA);
    let built = AhoCorasick::builder().kind(kind).build(secrets);
    built.expect("secrets are far smaller than an automaton may be")
}

/// How an error names one entry of a secret. What was parsed as the entry's name may be a piece of a
/// password, so it is shown only if it looks like a variable's or a secret's name.
fn entry_name(secret: &str, entry: &str) -> String {
    let entry = entry.rsplit([' ', ':']).next().unwrap_or(entry);
    let is_variable =
        entry.bytes().all(|it| it.is_ascii_uppercase() || it.is_ascii_digit() || it == b'_');
    let is_name =
        entry.len() > 1 && is_readable(entry) && (is_variable || rule::is_secret_name(entry));
    if is_name { format!("{secret} (its entry {entry})") } else { secret.into() }
}

/// Whether a word between these two texts is used as a secret: it is given to a secret's name, as in
/// `"password": "WORD"` or `--password WORD`, or it is the password of a URL.
fn is_used_as_secret(before: &[u8], after: &[u8]) -> bool {
    let before = String::from_utf8_lossy(&before[before.len().saturating_sub(MAX_CONTEXT)..]);
    let left = before.trim_end_matches([' ', '\t', '"', '\'']);
    let assigned =
        left.strip_suffix(['=', ':', '>']).map(|it| it.trim_end_matches([' ', '"', '\'']));
    let mut words =
        assigned.unwrap_or(left).rsplit(|c: char| !c.is_alphanumeric() && !"_-".contains(c));
    let name = words.next().unwrap_or_default();
    // Prose such as "password authentication" has neither a sign nor a `login` before it.
    let is_netrc = name == "password" && words.nth(1) == Some("login");
    (rule::is_secret_name(name) && (assigned.is_some() || name.starts_with("--") || is_netrc))
        || (before.ends_with(':') && after.starts_with(b"@"))
}

impl Redactor {
    /// Adds what the user has listed in `secrets`. Every value inside it counts, but for settings.
    pub fn add_declared(&mut self, name: &str, value: &[u8]) {
        let certainty = if rule::is_setting_name(name) { Possible } else { Declared };
        self.add_whole(name, value, certainty);
        let text = String::from_utf8_lossy(value);
        self.add_shaped(name, &text, Declared);
        let entries = formats::values_in(&text);
        let digests = entries.iter().filter(|(inner, value)| rule::is_public_digest(inner, value));
        let digests: BTreeSet<_> = digests.map(|(_, value)| value.clone()).collect();
        for (inner, value) in entries {
            let name = &entry_name(name, &inner);
            if is_secret(&inner, &value) {
                let certainty = if rule::is_password_name(&inner) { Declared } else { Likely };
                self.add_value(name, &value, certainty);
            } else if digests.contains(&value) {
                continue;
            } else if !is_readable(&value) {
                self.add_value(name, &value, Possible);
            } else if inner.is_empty() || rule::is_setting_name(&inner) || rule::is_everyday(&value)
            {
                continue;
            } else if rule::is_word_or_address(&value) {
                self.mask(value.as_bytes());
            } else {
                self.add_value(name, &value, Possible);
            }
        }
    }

    /// Adds what the rule has taken for a secret, and the secrets inside it.
    pub fn add_secret(&mut self, name: &str, value: &[u8]) {
        self.add_whole(name, value, if rule::is_password_name(name) { Likely } else { Possible });
        for (inner, value) in formats::values_in(&String::from_utf8_lossy(value)) {
            if is_secret(&inner, &value) || !is_readable(&value) {
                self.add_value(name, &value, Possible);
            }
        }
    }

    fn add_whole(&mut self, name: &str, value: &[u8], certainty: Certainty) {
        let whole = &value.trim_ascii()[..value.trim_ascii().len().min(MAX_WHOLE)];
        match str::from_utf8(whole) {
            Ok(text) => self.add_value(name, text, certainty),
            Err(_) => self.search_for(name, whole, true, true),
        }
        self.mask(whole);
        let text = String::from_utf8_lossy(value);
        let lines = text.lines().map(str::trim).filter(|line| line.len() >= MIN_LINE);
        lines.for_each(|line| self.mask(line.as_bytes()));
        self.add_found_in(name, &text);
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
        self.add_shaped(name, text, Likely);
    }

    fn add_shaped(&mut self, name: &str, text: &str, of_passwords: Certainty) {
        for (value, is_password) in url::credentials_as_printed(text) {
            self.add_value(name, &value, if is_password { of_passwords } else { Possible });
        }
        tokens_in(text).for_each(|token| self.add_value(name, token, Likely));
    }

    /// Adds text that is only to be masked, and that files may hold.
    pub fn mask(&mut self, text: &[u8]) {
        self.masked.extend((!text.is_empty()).then(|| text.to_vec()));
    }

    pub fn mask_all_of(&mut self, other: Self) {
        self.masked.extend(other.masked);
    }

    fn add_value(&mut self, name: &str, value: &str, certainty: Certainty) {
        if !rule::is_switch(value) {
            self.mask(value.as_bytes());
        }
        if !rule::is_everyday(value) && (certainty != Possible || is_distinctive(value)) {
            for form in formats::encodings(value).into_iter().chain([value.into()]) {
                let counts_anywhere =
                    certainty == Declared || form != value || !rule::is_plain_word(value);
                self.search_for(name, form.as_bytes(), is_distinctive(value), counts_anywhere);
            }
        }
    }

    fn search_for(&mut self, name: &str, form: &[u8], is_distinctive: bool, counts_anywhere: bool) {
        self.mask(form);
        let new = Searched { name: name.into(), counts_anywhere };
        let known = self.searched.entry(form.into()).or_insert(new);
        known.counts_anywhere |= counts_anywhere;
        // A value may be found twice in one secret, and only once with the name of its entry.
        if name.starts_with(&format!("{} (", known.name)) {
            known.name = name.into();
        }
        self.distinctive.extend(is_distinctive.then(|| form.into()));
        self.searcher.take();
    }

    /// A redactor that masks only distinctive values. It suits text that has nothing to do with most of
    /// these secrets, and may have the same words by chance.
    pub fn only_distinctive(self) -> Self {
        Self { masked: self.distinctive.clone(), ..self }
    }

    /// Whether there is anything to search files for.
    pub fn can_find_any(&self) -> bool {
        !self.searched.is_empty()
    }

    /// The name of a secret that the stream holds. A short secret counts only as a whole word. A plain
    /// word that was not declared counts only where it is used as a secret, or is all that the stream holds.
    pub fn find(&self, mut stream: impl Read) -> io::Result<Option<&str>> {
        if !self.can_find_any() {
            return Ok(None);
        }
        let searcher = self.searcher.get_or_init(|| automaton(self.searched.keys()));
        // A newline stands for each end of the stream.
        let (mut window, mut is_first) = (vec![b'\n'], true);
        loop {
            // A damaged archive is searched as far as it can be read.
            let read = stream.by_ref().take(READ_AT_ONCE).read_to_end(&mut window);
            let is_last = !matches!(read, Ok(len) if len as u64 == READ_AT_ONCE);
            window.extend(is_last.then_some(b'\n'));
            let is_gap = |at: usize| window.get(at).is_some_and(|it| !it.is_ascii_alphanumeric());
            let found = searcher.find_overlapping_iter(&window).find(|found| {
                let is_word =
                    found.start().checked_sub(1).is_some_and(is_gap) && is_gap(found.end());
                let (before, after) = (&window[..found.start()], &window[found.end()..]);
                if self.searched[&window[found.range()]].counts_anywhere {
                    return is_word || found.len() >= MIN_DISTINCTIVE;
                }
                let is_alone = is_first && is_last && window.trim_ascii().len() == found.len();
                is_word && (is_alone || is_used_as_secret(before, after))
            });
            if let Some(found) = found {
                return Ok(Some(&self.searched[&window[found.range()]].name));
            } else if is_last {
                return read.map(|_| None);
            }
            window.drain(..window.len().saturating_sub(searcher.max_pattern_len() + MAX_CONTEXT));
            is_first = false;
        }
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

/// A writer that replaces secrets in a stream, however its writes are split, and also where secrets overlap.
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
            "DB=VALUE\nDB_USER=deploy-robot\nINDEX=pypi.example.org\nSTAGE=integration",
            "export PASSWORD=VALUE;",
            "API_KEY=VALUE OTHER=1",
            "DSN=host=pypi.example.org password=VALUE user=deploy-robot",
            "A=\"Server=pypi.example.org;Password=VALUE;\"",
            r#"{"Main": "Server=pypi.example.org;Password=VALUE;"}"#,
            "URL=jdbc:postgresql://pypi.example.org/db?password=VALUE&user=deploy-robot",
            "AUTH_HEADER=\"Bearer VALUE\"",
            "creds = { user = \"deploy-robot\", password = \"VALUE\" }",
            "<server><id>deploy-robot</id><password>VALUE</password></server>",
            "<add key=\"Username\" value=\"deploy-robot\"/><add key=\"ClearTextPassword\" value=\"VALUE\"/>",
            "# The password integration made.\nuser: deploy-robot\npassword: >-\n  VALUE\n",
        ] {
            let mut redactor = Redactor::default();
            redactor.add_declared("file", file.replace("VALUE", "blue-horse-staple").as_bytes());
            assert_eq!(redactor.text("is blue-horse-staple."), "is ***.", "{file}");
            let found = redactor.find(&b"x blue-horse-staple"[..]).unwrap();
            assert!(found.is_some_and(|name| name.starts_with("file")), "{file}");
            assert_eq!(
                redactor.find(&b"integration: deploy-robot at pypi.example.org"[..]).unwrap(),
                None,
                "{file}"
            );
        }
    }

    #[test]
    fn a_weak_password_is_found_and_an_everyday_value_is_not() {
        let weak = ["swordfish", "letmein-1", "hunter2", "s3cr3t!", "Secret-pw-1"];
        for value in weak.into_iter().chain(["us-east-1", "europe-west4", "postgres"]) {
            let mut redactors = [(); 5].map(|()| Redactor::default());
            redactors[0].add_declared("T", value.as_bytes());
            redactors[1]
                .add_declared("T", format!("machine m login l password {value}").as_bytes());
            redactors[2].add_declared("T", format!("DB_PASSWORD={value} A=1").as_bytes());
            redactors[3].add_variable("DB_PASSWORD", value);
            redactors[4].add_variable("INDEX", &format!("https://me:{value}@example.org"));
            for (number, redactor) in redactors.iter().enumerate() {
                let is_found = redactor.find(value.as_bytes()).unwrap().is_some();
                assert_eq!(is_found, weak.contains(&value), "{value} in {number}");
            }
        }
    }

    #[test]
    fn a_plain_word_that_was_not_declared_counts_only_where_it_is_used_as_a_secret() {
        let mut redactor = Redactor::default();
        redactor.add_variable("DB_PASSWORD", "authentication");
        redactor.add_variable("AUTH", "certificate");
        redactor.add_declared(".env", b"SECRET_KEY=integration\nAPI_KEY=development\n");
        for (text, expected) in [
            ("# Strip password authentication, and verify the certificate.", None),
            ("vocabulary\nauthentication\nintegration\ndevelopment\n", None),
            (r#"{"kind": "certificate", "authentication": 1}"#, None),
            ("authentication\n", Some("DB_PASSWORD")),
            ("A=1\nDB_PASSWORD=authentication\n", Some("DB_PASSWORD")),
            (r#"{"password": "authentication"}"#, Some("DB_PASSWORD")),
            ("psql --password authentication", Some("DB_PASSWORD")),
            ("machine m login l password authentication", Some("DB_PASSWORD")),
            ("postgres://me:authentication@db", Some("DB_PASSWORD")),
            ("secret: integration", Some(".env (its entry SECRET_KEY)")),
        ] {
            assert_eq!(redactor.find(text.as_bytes()).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_secret_file_has_named_entries_of_which_a_revision_is_public() {
        let (commit, other) = ("3f9a8c2e1b".repeat(4), "7d4a6c0e5b".repeat(4));
        let mut redactor = Redactor::default();
        redactor.add_declared(".env", format!("REVISION = {commit}\nWANDB = {other}").as_bytes());
        redactor.add_declared(".netrc", b"machine m login l password swordfish");
        let find = |text: &str| redactor.find(text.as_bytes()).unwrap();
        assert_eq!(find(&format!("snapshots/{commit}")), None);
        assert_eq!(find(&other), Some(".env (its entry WANDB)"));
        assert_eq!(find("it is swordfish"), Some(".netrc (its entry password)"));
    }

    #[test]
    fn a_short_secret_counts_as_a_whole_word_wherever_a_read_ends() {
        let mut redactor = Redactor::default();
        redactor.add_declared("T", b"hunter2");
        for before in READ_AT_ONCE - 10..=READ_AT_ONCE {
            for (text, expected) in [("hunter2", Some("T")), ("hunter22", None), ("ahunter2", None)]
            {
                let stream = io::repeat(b' ').take(before).chain(text.as_bytes());
                assert_eq!(redactor.find(stream).unwrap(), expected, "{text} after {before}");
            }
        }
    }
}
