//! The difference between two values of a fact.

use std::time::{Duration, Instant};

use mlb_store::redact;
use similar::{Algorithm, DiffTag};

use super::{Change, Line};

const MAX_WIDTH: usize = 48;
const MAX_LINES: usize = 200;

/// Escapes control characters. Names and values come from users and remotes, and must not steer a terminal.
pub fn printable(text: &str) -> String {
    let shown = |c: char| match c {
        '\t' => " ".into(),
        _ if c.is_control() => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    text.chars().map(shown).collect()
}

/// Cuts a text down for a headline, around the character at `focus`.
pub(super) fn clipped(text: &str, focus: usize) -> String {
    let len = text.chars().count();
    let start = focus.saturating_sub(MAX_WIDTH / 3).min(len.saturating_sub(MAX_WIDTH));
    let part: String = text.chars().skip(start).take(MAX_WIDTH).collect();
    let dots = |is_cut| if is_cut { "…" } else { "" };
    match len {
        0 => "\"\"".into(),
        _ => format!("{}{}{}", dots(start > 0), printable(&part), dots(start + MAX_WIDTH < len)),
    }
}

impl Change {
    pub(super) fn bare(subject: &str, before: Option<&str>, after: Option<&str>) -> Self {
        let verb = match (before, after) {
            (None, _) => "added",
            (_, None) => "removed",
            _ => "changed",
        };
        Self { subject: printable(subject), verb, ..Self::default() }
    }

    pub(super) fn of_value(subject: &str, before: Option<&str>, after: Option<&str>) -> Self {
        if before.into_iter().chain(after).any(|text| text.contains('\n')) {
            return Self::of_lines(subject, before, after);
        }
        let bare = Self::bare(subject, before, after);
        let (before, after) = (before.map(redact), after.map(redact));
        let detail = match (&before, &after) {
            (Some(old), Some(new)) if old == new => None,
            (Some(old), Some(new)) => {
                let common = old.chars().zip(new.chars()).take_while(|(a, b)| a == b).count();
                Some(format!("{} -> {}", clipped(old, common), clipped(new, common)))
            }
            (Some(only), None) | (None, Some(only)) => Some(clipped(only, 0)),
            (None, None) => None,
        };
        Self { detail, before, after, ..bare }
    }

    pub(super) fn of_lines(subject: &str, before: Option<&str>, after: Option<&str>) -> Self {
        let [old, new] =
            [before, after].map(|text| Vec::from_iter(text.unwrap_or_default().lines()));
        let deadline = Some(Instant::now() + Duration::from_secs(1));
        let edits = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
        let mut lines = Vec::new();
        let mut places = Vec::new();
        for (_, gone, come) in
            edits.iter().map(|edit| edit.as_tag_tuple()).filter(|edit| edit.0 != DiffTag::Equal)
        {
            places.push((come.start + 1, come.len().max(gone.len())));
            let line =
                |is_new, at: usize, text| Line { is_new, number: at + 1, text: redact(text) };
            lines.extend(gone.map(|at| line(false, at, old[at])));
            lines.extend(come.map(|at| line(true, at, new[at])));
        }
        lines.truncate(MAX_LINES);
        let detail = match (places.first(), places.iter().map(|(_, len)| len).sum::<usize>()) {
            (None, _) => "only in its line endings".into(),
            (Some((first, _)), 1) => format!("line {first}"),
            (Some((first, _)), all) => format!("line {first} and {} more", all - 1),
        };
        Self { detail: Some(detail), lines, ..Self::bare(subject, before, after) }
    }
}
