//! Picks the earlier result that differs least from a step. The newest may be another branch's.

use std::collections::HashMap;
use std::ops::Add;

use mlb_store::{InputRef, Key, TreeId};

use super::Version;
use super::compare::{Archive, differing_subjects};
use super::host;

/// So many differences can be read at a glance, and a nearer result is not worth a request.
const AT_A_GLANCE: usize = 12;

/// How far two versions of a step are apart. What can be told in full counts as nearer than what cannot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Distance {
    /// The changed `path` sources whose listing is gone.
    unlisted: usize,
    /// The facts, files and dependencies on the host that differ.
    differences: usize,
}

impl Distance {
    const ONE: Self = Self { unlisted: 0, differences: 1 };

    fn of(differences: usize) -> Self {
        Self { unlisted: 0, differences }
    }

    /// A step that missed differs from every result in something.
    pub(crate) fn is_least(self) -> bool {
        self <= Self::ONE
    }

    pub(crate) fn is_near_enough(self) -> bool {
        self.differences <= AT_A_GLANCE
    }
}

impl Add for Distance {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            unlisted: self.unlisted.saturating_add(other.unlisted),
            differences: self.differences.saturating_add(other.differences),
        }
    }
}

/// Measures distances, and remembers those between inputs, which most candidates have in common.
#[derive(Default)]
pub(crate) struct Ruler {
    sources: HashMap<(TreeId, TreeId), Distance>,
    steps: HashMap<(Key, Key), Distance>,
}

impl Ruler {
    pub(crate) fn distance(
        &mut self,
        archive: &dyn Archive,
        before: Version,
        now: Version,
    ) -> Distance {
        let mut sum = Distance::of(host::differences(before.facts, now.facts).count());
        for first in differing_subjects(before, now).into_values() {
            sum = sum
                + match [before, now].map(|version| version.provenance.inputs.get(first)) {
                    [Some(old), Some(new)] => self.of_input(archive, *old, *new),
                    _ => Distance::ONE,
                };
        }
        sum
    }

    fn of_input(&mut self, archive: &dyn Archive, old: InputRef, new: InputRef) -> Distance {
        match (old.key, new.key) {
            (None, None) => *self.sources.entry((old.tree, new.tree)).or_insert_with(|| {
                match archive.listing(old).and_then(|old| Some((old, archive.listing(new)?))) {
                    Some((old, new)) => Distance::of(new.differences(&old).len().max(1)),
                    None => Distance { unlisted: 1, differences: 1 },
                }
            }),
            (Some(old), Some(new)) if old != new => self.of_step(archive, old, new),
            _ => Distance::ONE,
        }
    }

    /// An input that has run was compared with its own nearest result. The dependent's result that
    /// was built from that one is preferred, so that both steps tell the same story.
    fn of_step(&mut self, archive: &dyn Archive, old: Key, new: Key) -> Distance {
        if let Some(known) = self.steps.get(&(old, new)) {
            return *known;
        }
        // A remote's records may lead in a circle.
        self.steps.insert((old, new), Distance::ONE);
        let new_result = archive.result(new).filter(|new| new.provenance.predecessor != Some(old));
        let behind = new_result.map(|new| match archive.result(old) {
            Some(old) => self.distance(archive, (&old).into(), (&new).into()),
            None => Distance::ONE,
        });
        let distance = Distance::ONE + behind.unwrap_or_default();
        self.steps.insert((old, new), distance);
        distance
    }
}
