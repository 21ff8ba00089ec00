//! From the facts in which two derivations differ to changes that a person can act on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_fetchers::PathPattern;
use mlb_store::secret::{MASK, is_secret_name};
use mlb_store::{BuildResult, Derivation, InputRef, Key, Provenance, Tree};

use super::{Change, Files};
use crate::derive::{DETAIL, hidden_part_of};
use crate::dockerfile::select::select;

/// Their values are digests, which say nothing.
const OPAQUE: [&str; 3] = ["host packages", "salt", ".dockerignore"];

/// The past, from whichever tier has it.
pub(crate) trait Archive {
    fn result(&self, key: Key) -> Option<BuildResult>;
    fn listing(&self, supply: InputRef) -> Option<Arc<Tree>>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Depth {
    /// It is worked out before every build, so it reads only the listings of the user's own files.
    Short,
    Whole,
}

#[derive(Clone, Copy)]
pub(crate) struct Version<'a> {
    pub(crate) facts: &'a Derivation,
    pub(crate) provenance: &'a Provenance,
}

impl<'a> From<&'a BuildResult> for Version<'a> {
    fn from(result: &'a BuildResult) -> Self {
        Self { facts: &result.derivation, provenance: &result.provenance }
    }
}

pub(crate) struct Comparison<'a> {
    archive: &'a dyn Archive,
    depth: Depth,
    /// The pairs of keys that have been compared, so that each cause is told once.
    told: BTreeSet<(Key, Key)>,
    /// A source that has not been fetched has no result yet.
    pub(crate) present_pins: BTreeMap<Key, Derivation>,
}

impl<'a> Comparison<'a> {
    pub(crate) fn new(archive: &'a dyn Archive, depth: Depth) -> Self {
        Self { archive, depth, told: BTreeSet::new(), present_pins: BTreeMap::new() }
    }

    /// The likeliest first causes lead: params, then its own keys, then its inputs.
    pub(crate) fn changes(&mut self, before: Version, now: Version) -> Vec<Change> {
        self.told.insert((before.facts.key(), now.facts.key()));
        let mut by_subject: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for fact in now.facts.differences(before.facts) {
            let is_of_source = fact.starts_with("spec: ");
            let subject = fact.split(DETAIL).nth(is_of_source.into()).unwrap_or(fact);
            by_subject.entry(subject).or_default().push(fact);
        }
        let (mut own, mut inputs) = (Vec::new(), Vec::new());
        for (subject, facts) in by_subject {
            let supplies = [before, now].map(|version| version.provenance.inputs.get(facts[0]));
            match supplies {
                [None, None] => own.extend(of_own_fact(subject, &facts, before, now)),
                [Some(old), Some(new)] => inputs.push(self.of_input(subject, *old, *new)),
                [old, new] => {
                    inputs.push(Change::bare(subject, old.and(Some("")), new.and(Some(""))))
                }
            }
        }
        if inputs.iter().any(|input| input.verb != "changed") {
            own.retain(|change| change.subject != "inputs");
        }
        // An edit of the user's says more than the steps that it has run through.
        inputs.sort_by_key(|input| input.files.count == 0);
        let (old, new) = (&before.provenance.params, &now.provenance.params);
        let params = new.iter().filter_map(|(name, value)| {
            let old = old.get(name).filter(|old| *old != value && !value.contains(MASK))?;
            Some(Change::of_value(&format!("param {name}"), Some(old), Some(value)))
        });
        let is_any = !own.is_empty() || !inputs.is_empty();
        params.filter(|_| is_any).chain(own).chain(inputs).collect()
    }

    fn of_input(&mut self, subject: &str, old: InputRef, new: InputRef) -> Change {
        let mut change = Change::bare(subject, Some(""), Some(""));
        if old.tree != new.tree && (self.depth == Depth::Whole || new.key.is_none()) {
            let trees =
                self.archive.listing(old).and_then(|old| Some((old, self.archive.listing(new)?)));
            if let Some((old, new)) = trees {
                let mut differences = new.differences(&old);
                if let Some(taken) =
                    subject.strip_prefix("files ").map(|pattern| taken_by(pattern, [&old, &new]))
                {
                    let is_taken = |path: &Path| taken.iter().any(|top| path.starts_with(top));
                    // A context that lies deeper in its tree matches nothing at the top.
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

/// The paths that a pattern of `COPY` stands for in either tree.
fn taken_by(pattern: &str, trees: [&Arc<Tree>; 2]) -> Vec<PathBuf> {
    let Ok(pattern) = PathPattern::new(pattern) else { return Vec::new() };
    let found = trees.into_iter().flat_map(|tree| select(tree, &pattern));
    found.flat_map(|found| [found.path, found.real]).collect()
}

fn of_own_fact(subject: &str, facts: &[&str], before: Version, now: Version) -> Option<Change> {
    let values = |fact: &str| (before.facts.get(fact), now.facts.get(fact));
    let (old, new) = values(facts[0]);
    let (kind, name) = subject.split_once(' ').unwrap_or((subject, ""));
    Some(match kind {
        _ if OPAQUE.contains(&subject) => Change::bare(subject, Some(""), Some("")),
        _ if facts[0].ends_with(&hidden_part_of("")) => Change::bare(subject, Some(""), Some("")),
        // The earlier result may be one of release 1, whose facts hold their secrets.
        "env" if is_secret_name(name) => Change::bare(subject, old, new),
        _ if kind != "run" && now.facts.get(&hidden_part_of(facts[0])).is_some() => {
            Change::bare(subject, old, new)
        }
        "run" if now.facts.get("instruction").is_some() => {
            Change::of_lines(subject, old.map(command).as_deref(), new.map(command).as_deref())
        }
        "run" => Change::of_lines(subject, old, new),
        "tool" => of_tool(subject, values(&format!("{subject}{DETAIL}version")), (old, new)),
        "package" => {
            // Its position comes first, and moves with every package before it.
            let digest = |value: Option<&'_ str>| Some(value?.rsplit(' ').next()?.to_owned());
            (digest(old) != digest(new)).then(|| Change::bare(subject, old, new))?
        }
        "host_paths" => {
            let path = facts[0].split_once(DETAIL).map(|(_, path)| path);
            Change::of_value(subject, old.and(path), new.and(path))
        }
        _ => Change::of_value(subject, old, new),
    })
}

type Values<'a> = (Option<&'a str>, Option<&'a str>);

/// A `program` is its name, digest and path.
fn of_tool(subject: &str, version: Values, program: Values) -> Change {
    let (Some(old), Some(new)) = version else {
        return Change::bare(subject, version.0, version.1);
    };
    let path = |program: Option<&'_ str>| Some(program?.splitn(3, ' ').nth(2)?.to_owned());
    let (old_path, new_path) = (path(program.0), path(program.1));
    match old.lines().zip(new.lines()).find(|(old, new)| old != new) {
        Some((old, new)) => Change::of_value(subject, Some(old), Some(new)),
        None if old != new => Change::of_value(subject, Some(old), Some(new)),
        None if old_path.is_some() && new_path.is_some() && old_path != new_path => {
            Change::of_value(subject, old_path.as_deref(), new_path.as_deref())
        }
        None => {
            let detail = Some("the same version, but another file".into());
            Change { detail, ..Change::bare(subject, Some(old), Some(new)) }
        }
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
