//! Telling the user what a `path` source does not hold.

use std::path::Path;

use mlb_fetchers::Omissions;
use mlb_store::some_paths;

use super::context::Context;
use crate::Failure;
use crate::plan::NodeId;

/// How programs say that a file is missing, in lower case.
const COMPLAINTS: [&str; 9] = [
    "no such file",
    "not found",
    "no module",
    "no rule",
    "not find",
    "not exist",
    "n't exist",
    "not open",
    "n't open",
];

impl Context<'_> {
    pub(super) fn note_omissions(&self, source: NodeId, omissions: Omissions) {
        if !omissions.outward_links.is_empty() {
            self.warn(format!(
                "these symlinks lead out of the source `{}`, so steps do not get what is behind them: {}; make that a source too, or `exclude` them",
                self.plan.nodes[source].name,
                some_paths(&omissions.outward_links)
            ));
        }
        self.notes().entry(source).or_default().dropped = omissions.dropped;
    }

    /// Adds to a step's failure the rule that left out a file which its log asks for.
    pub(super) fn with_omission(&self, step: NodeId, failure: Failure) -> Failure {
        let is_complaint =
            |line: &&str| COMPLAINTS.iter().any(|words| line.to_lowercase().contains(words));
        let complaints = failure.tail.lines().filter(is_complaint);
        let words = complaints
            .flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && !"._-".contains(c)));
        // Python names a file by its module.
        let words: Vec<_> = words.flat_map(|word| word.split('.').chain([word])).collect();
        let is_asked_for = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            words.contains(&name.strip_suffix(".py").unwrap_or(&name)) || words.contains(&&*name)
        };
        let notes = self.notes();
        let hint = self.plan.ancestors(step).into_iter().find_map(|source| {
            let (path, why) =
                notes.get(&source)?.dropped.iter().find(|(path, _)| is_asked_for(path))?;
            Some(format!(
                "; the source `{}` lacks {}, as {why}",
                self.plan.nodes[source].name,
                path.display()
            ))
        });
        Failure { message: failure.message + &hint.unwrap_or_default(), ..failure }
    }
}
