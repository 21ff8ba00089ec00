//! From the facts in which two derivations differ to changes that a person can act on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_fetchers::PathPattern;
use mlb_store::secret::{MASK, is_secret_name};
use mlb_store::{BuildResult, Derivation, InputRef, Key, Provenance, Tree};

use super::{Change, Files, Version, host, printable};
use crate::dockerfile::select::select;
use crate::host::owners::Owners;
use crate::key::fact::{self, Fact};

/// Release 1 knew the host by a digest of its packages, and by each tool's version.
const HOST_PACKAGES: &str = "host packages";
const TOOL_VERSION: &str = "version";

/// Earlier results and listings, from the store or a remote.
pub(crate) trait Archive {
    fn result(&self, key: Key) -> Option<BuildResult>;
    fn listing(&self, input: InputRef) -> Option<Arc<Tree>>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Depth {
    /// For the one-line reason of every build. It reads only the listings of the user's own files.
    Short,
    /// For `mlb explain`. It follows each changed input back to its cause.
    Whole,
}

pub(crate) struct Comparison<'a> {
    archive: &'a dyn Archive,
    owners: &'a Owners<'a>,
    depth: Depth,
    /// The pairs of keys that have been compared, so that each cause is told once.
    told: BTreeSet<(Key, Key)>,
    /// The derivations of this run's pinned sources. One that has not been fetched has no result yet.
    pub(crate) present_pins: BTreeMap<Key, Derivation>,
}

impl<'a> Comparison<'a> {
    pub(crate) fn new(archive: &'a dyn Archive, owners: &'a Owners<'a>, depth: Depth) -> Self {
        Self { archive, owners, depth, told: BTreeSet::new(), present_pins: BTreeMap::new() }
    }

    /// Lists the likeliest causes first: params, then the step's own settings, its inputs, and the host.
    pub(crate) fn changes(&mut self, before: Version, now: Version) -> Vec<Change> {
        self.told.insert((before.facts.key(), now.facts.key()));
        let (mut own, mut inputs) = (Vec::new(), Vec::new());
        for (subject, first) in differing_subjects(before, now) {
            match [before, now].map(|version| version.provenance.inputs.get(first)) {
                [None, None] => own.extend(of_own_fact(subject, first, before, now)),
                [Some(old), Some(new)] => inputs.push(self.of_input(subject, *old, *new)),
                [old, new] => {
                    inputs.push(Change::bare(subject, old.and(Some("")), new.and(Some(""))))
                }
            }
        }
        if inputs.iter().any(|input| input.verb != "changed") {
            own.retain(|change| change.subject != Fact::Inputs.name());
        }
        // An edited file says more than the steps that the edit has run through.
        inputs.sort_by_key(|input| input.files.count == 0);
        let (old, new) = (&before.provenance.params, &now.provenance.params);
        let params = new.iter().filter_map(|(name, value)| {
            let old = old.get(name).filter(|old| *old != value && !value.contains(MASK))?;
            Some(Change::of_value(&format!("param {name}"), Some(old), Some(value)))
        });
        let is_any = !own.is_empty() || !inputs.is_empty();
        let host = host::changes(self.owners, before, now);
        params.filter(|_| is_any).chain(own).chain(inputs).chain(host).collect()
    }

    fn of_input(&mut self, subject: &str, old: InputRef, new: InputRef) -> Change {
        let mut change = Change::bare(subject, Some(""), Some(""));
        if old.tree != new.tree && (self.depth == Depth::Whole || new.key.is_none()) {
            let trees =
                self.archive.listing(old).and_then(|old| Some((old, self.archive.listing(new)?)));
            if let Some((old, new)) = trees {
                let mut differences = new.differences(&old);
                if let Some((Fact::Files, pattern)) = Fact::parse(subject) {
                    let taken = taken_by(pattern, [&old, &new]);
                    let is_taken = |path: &Path| taken.iter().any(|top| path.starts_with(top));
                    // If the build context lies deeper in the tree, the pattern matches nothing.
                    if differences.iter().any(|(path, _)| is_taken(path)) {
                        differences.retain(|(path, _)| is_taken(path));
                    }
                }
                change.files = Files::of(differences);
                change.detail = change.files.in_short();
            }
        }
        match old.key.zip(new.key).filter(|_| self.depth == Depth::Whole) {
            Some((old, new)) if old == new => {
                let cause = Change::bare("its output", Some(""), Some(""));
                let detail = Some("it ran again with the same key, and is not reproducible".into());
                change.causes.push(Change { detail, ..cause });
            }
            Some(keys) if !self.told.contains(&keys) => {
                let pin = self
                    .present_pins
                    .get(&keys.1)
                    .map(|facts| (facts.clone(), Provenance::default()));
                let new = pin.or_else(|| {
                    self.archive.result(keys.1).map(|new| (new.derivation, new.provenance))
                });
                if let Some((old, (facts, provenance))) =
                    self.archive.result(keys.0).zip(new.as_ref())
                {
                    change.causes = self.changes((&old).into(), Version { facts, provenance });
                }
            }
            _ => {}
        }
        change
    }
}

/// The subjects of the declared facts that differ, each with the first such fact.
pub(super) fn differing_subjects<'a>(
    before: Version<'a>,
    now: Version<'a>,
) -> BTreeMap<&'a str, &'a str> {
    let has_both = |name: &str| before.facts.get(name).and(now.facts.get(name)).is_some();
    let is_in_other_form = |subject: &str| match Fact::parse(subject) {
        Some((Fact::Tool, _)) => {
            let version = fact::with_detail(subject, TOOL_VERSION);
            has_both(&first_program(subject))
                && before.facts.get(&version).is_some() != now.facts.get(&version).is_some()
        }
        _ => subject == HOST_PACKAGES,
    };
    let mut by_subject = BTreeMap::new();
    for name in now.facts.declared_differences(before.facts) {
        // Facts that two releases write differently say no more than that the rules have changed.
        let name = if is_in_other_form(fact::subject(name)) { Fact::Rules.name() } else { name };
        by_subject.entry(fact::subject(name)).or_insert(name);
    }
    by_subject
}

/// The paths that a pattern of `COPY` stands for in either tree.
fn taken_by(pattern: &str, trees: [&Arc<Tree>; 2]) -> Vec<PathBuf> {
    let Ok(pattern) = PathPattern::new(pattern) else { return Vec::new() };
    let found = trees.into_iter().flat_map(|tree| select(tree, &pattern));
    found.flat_map(|found| [found.path, found.real]).collect()
}

/// `first` is the first of the subject's facts that differ.
fn of_own_fact(subject: &str, first: &str, before: Version, now: Version) -> Option<Change> {
    let values = |name: &str| (before.facts.get(name), now.facts.get(name));
    let (old, new) = values(first);
    let (kind, argument) = Fact::parse(subject).unzip();
    let is_digest = matches!(kind, Some(Fact::Salt | Fact::Dockerignore));
    let is_masked = now.facts.get(&fact::hidden_part(first)).is_some();
    Some(match kind {
        _ if is_digest || fact::is_hidden_part(first) => Change::bare(subject, Some(""), Some("")),
        Some(Fact::Rules) => Change {
            detail: Some("the earlier result is of another version of mlb".into()),
            before: old.map(str::to_owned),
            after: new.map(str::to_owned),
            ..Change::bare(subject, old, new)
        },
        // The earlier result may be one of release 1, whose facts hold their secrets.
        Some(Fact::Env) if argument.is_some_and(is_secret_name) => Change::bare(subject, old, new),
        Some(Fact::Run) if now.facts.get(Fact::Instruction.name()).is_some() => {
            Change::of_lines(subject, old.map(command).as_deref(), new.map(command).as_deref())
        }
        Some(Fact::Run) => Change::of_lines(subject, old, new),
        _ if is_masked => Change::bare(subject, old, new),
        Some(Fact::Tool) => match values(&first_program(subject)) {
            (Some(_), Some(_)) => {
                of_tool(subject, fact::detail(first).unwrap_or_default(), old, new)
            }
            (old, new) => Change::bare(subject, old, new),
        },
        Some(Fact::Package) => {
            // The value begins with a position, which moves with every package before this one.
            let digest = |value: Option<&'_ str>| Some(value?.rsplit(' ').next()?.to_owned());
            (digest(old) != digest(new)).then(|| Change::bare(subject, old, new))?
        }
        Some(Fact::HostPaths) => {
            let path = fact::detail(first);
            Change::of_value(subject, old.and(path), new.and(path))
        }
        _ => Change::of_value(subject, old, new),
    })
}

fn first_program(tool: &str) -> String {
    fact::with_detail(tool, 0)
}

/// A tool that both sides have. The fact of each of its programs is numbered, and holds a name, a digest
/// and a path. Its other facts say what else it brings, as in `folder /opt/lib`.
fn of_tool(subject: &str, detail: &str, old: Option<&str>, new: Option<&str>) -> Change {
    let path = |program: Option<&'_ str>| Some(program?.splitn(3, ' ').nth(2)?.to_owned());
    let told = |text: String| Change {
        detail: Some(printable(&text)),
        ..Change::bare(subject, Some(""), Some(""))
    };
    let is_program = detail.parse::<usize>().is_ok();
    match (old, new) {
        (None, _) | (_, None) if is_program => told("it has other programs".into()),
        (None, _) => told(format!("it now has the {detail}")),
        (_, None) => told(format!("it no longer has the {detail}")),
        _ if !is_program => told(format!("its {detail} differs")),
        _ if path(old) != path(new) => {
            Change::of_value(subject, path(old).as_deref(), path(new).as_deref())
        }
        (_, Some(new)) => told(format!("{} is another file", new.split(' ').next().unwrap_or(new))),
    }
}

/// The text of a `RUN`, which its fact holds as JSON.
fn command(fact: &str) -> String {
    type Command = (Vec<String>, Option<(String, String)>);
    match serde_json::Deserializer::from_str(fact).into_iter::<Command>().next() {
        Some(Ok((_, Some((_, program))))) => program,
        Some(Ok((words, None))) => match words.as_slice() {
            [shell, flag, script] if shell == "/bin/sh" && flag == "-c" => script.clone(),
            _ => words.join(" "),
        },
        _ => fact.into(),
    }
}
