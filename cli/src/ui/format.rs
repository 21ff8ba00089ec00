//! Sizes, times and counts in words, shared by the terminal, the CI summary and the HTML report.

use std::time::Duration;

use mlb_core::{Status, StepReport};

pub(crate) fn bytes(count: u64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.iter().find(|(size, _)| count as f64 >= *size) {
        Some((size, unit)) => format!("{:.1} {unit}", count as f64 / size),
        None => format!("{count} B"),
    }
}

pub(crate) fn duration(time: Duration) -> String {
    match time.as_secs() {
        0..60 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// Says how long ago a Unix time was, as in `3 days ago`.
pub(crate) fn age(time: i64) -> String {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let seconds = now.saturating_sub(time.try_into().unwrap_or(0));
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let unit = units.into_iter().find(|(size, _)| seconds >= *size);
    unit.map_or("just now".into(), |(size, unit)| format!("{} ago", counted(seconds / size, unit)))
}

/// A count with its noun, as in `1 tree` and `2 trees`.
pub(crate) fn counted(count: u64, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn status_name(status: Status) -> &'static str {
    match status {
        Status::Built => "built",
        Status::Local => "local",
        Status::Remote => "remote",
        Status::Failed => "failed",
        Status::Skipped => "skipped",
        Status::Missing => "missing",
    }
}

/// The hits and misses of each compile cache that a step used.
pub(super) fn cache_notes(step: &StepReport) -> impl Iterator<Item = String> {
    step.caches
        .iter()
        .map(|(name, used)| format!("{name}: {} hit, {} missed", used.hits, used.misses))
}

/// A path as an argument that can be pasted into a shell.
pub(crate) fn shell_word(folder: &std::path::Path) -> String {
    let text = folder.to_string_lossy();
    let text = if text.starts_with('-') { format!("./{text}") } else { text.into_owned() };
    match text.chars().all(|c| c.is_alphanumeric() || "/._-+".contains(c)) {
        true => text,
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
