//! What uv and conda have in common as solvers.

use crate::error::Result;
use crate::python::names::{is_in_name, normal_name};
use crate::{Error, tool};

/// How many times some earlier versions are released, before resolving with no regard for any.
const LOOSENINGS: usize = 4;

/// What a solver printed when it found no solution. It names the packages at fault.
pub(super) struct Complaint(pub(super) String);

impl Complaint {
    pub(super) fn to_error(&self, context: &str, remedy: &str) -> Error {
        Error::new(format!("{context}: {}", tool::quoted(&self.0)), remedy)
    }

    pub(super) fn into_conflict(self, context: &str, remedy: &str) -> Unsolved {
        Unsolved::Conflict { error: self.to_error(context, remedy), said: self.0 }
    }
}

/// A version that a solver is asked to keep.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Held {
    pub(super) name: String,
    pub(super) spec: String,
}

/// Solves with the `earlier` versions held, so that changing one requirement moves little else. Packages
/// that the solver names in a conflict are released, and it is tried again.
pub(super) fn keeping_versions<T>(
    earlier: &[Held],
    asked: &[String],
    mut solve: impl FnMut(&[&str]) -> Result<T, Unsolved>,
) -> Result<T> {
    let mut kept: Vec<&Held> = earlier.iter().collect();
    for _ in 0..LOOSENINGS {
        if kept.is_empty() {
            break;
        }
        let said = match solve(&Vec::from_iter(kept.iter().map(|held| held.spec.as_str()))) {
            Ok(solution) => return Ok(solution),
            Err(Unsolved::Conflict { said, .. }) => said,
            Err(Unsolved::Other(error)) => return Err(error),
        };
        let is_in = |text: &str, package: &Held| {
            let name = normal_name(&package.name);
            text.split(|c| !is_in_name(c))
                .any(|word| normal_name(word.trim_end_matches('.')) == name)
        };
        let blamed: Vec<_> = kept.iter().copied().filter(|package| is_in(&said, package)).collect();
        // A solver may name every held package. Those that the user listed are likelier to be the cause.
        let (listed, others): (Vec<_>, Vec<_>) =
            blamed.into_iter().partition(|package| asked.iter().any(|line| is_in(line, package)));
        let loose = if listed.is_empty() { others } else { listed };
        if loose.is_empty() {
            break;
        }
        tracing::debug!(released = loose.len(), "retry with fewer versions held");
        kept.retain(|package| !loose.contains(package));
    }
    solve(&[]).map_err(Error::from)
}

pub(super) enum Unsolved {
    Conflict { said: String, error: Error },
    Other(Error),
}

impl From<Unsolved> for Error {
    fn from(unsolved: Unsolved) -> Self {
        let (Unsolved::Conflict { error, .. } | Unsolved::Other(error)) = unsolved;
        error
    }
}

impl From<Error> for Unsolved {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}
