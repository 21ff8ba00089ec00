//! The HTML page that `--report` writes. It has no script, and loads no other file.

mod graph;
mod timeline;

use std::fmt::Write;
use std::time::Duration;

use mlb_core::{Report, Status, StepReport};

use super::format::{age, bytes, cache_notes, duration, status_name};
use super::json::Tier;
use super::sanitize::strip_controls;
use super::style::Palette;
use super::{explanation, progress};

/// Escapes text for an HTML element or a quoted attribute.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// The class in style.css that gives a step its colour.
fn class_of(step: &StepReport) -> &'static str {
    let is_idle_source = step.is_source && matches!(step.status, Status::Local | Status::Skipped);
    if is_idle_source { "source" } else { status_name(step.status) }
}

pub(crate) fn page(report: &Report, tiers: &[Tier], time: Duration) -> String {
    let targets: Vec<_> =
        report.targets.iter().take(8).map(|id| &*report.steps[*id].title).collect();
    let more = if report.targets.len() > targets.len() { ", …" } else { "" };
    let title = escaped(&format!("mlb realise {}{more}", targets.join(", ")));
    let critical = timeline::critical_path(report);
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
<p>{summary}</p>
<h2>Why steps ran</h2>
{misses}
<h2>Timeline</h2>
{timeline}
<h2>Tiers</h2>
{tiers}
<h2>Graph</h2>
{graph}
<h2>Steps</h2>
{steps}
</html>
"#,
        style = include_str!("style.css"),
        summary = escaped(&progress::summary(report, time)),
        misses = misses(report),
        timeline = timeline::timeline(report, &critical),
        tiers = tier_table(tiers),
        graph = graph::graph(report, &critical),
        steps = step_table(report),
    )
}

fn badge(step: &StepReport) -> String {
    format!(r#"<span class="badge {0}">{0}</span>"#, class_of(step))
}

fn misses(report: &Report) -> String {
    let is_miss = |step: &&StepReport| {
        step.failure.is_some()
            || (!step.is_source && matches!(step.status, Status::Built | Status::Missing))
    };
    let mut html = String::new();
    for step in report.steps.iter().filter(is_miss) {
        let mut lines = Vec::new();
        if let Some(explanation) = &step.explanation {
            lines = explanation::changes(&explanation.changes, Palette { has_colour: false });
            lines.extend(explanation.advice.iter().map(|advice| format!("hint: {advice}")));
        }
        if step.differs == Some(true) {
            lines.push("its output differs from the last one".into());
            lines.extend(
                explanation::files(&step.differing_files).iter().map(|line| format!("  {line}")),
            );
        }
        if let Some(failure) = &step.failure {
            lines.push(crate::secrets::redact(&failure.message));
            lines.extend(failure.tail.lines().map(|line| format!("  | {}", strip_controls(line))));
        }
        let (title, reason) =
            (escaped(&step.title), escaped(step.reason.as_deref().unwrap_or_default()));
        let _ = write!(html, "<h3>{} {title} <small>{reason}</small></h3>", badge(step));
        html.extend(
            (!lines.is_empty()).then(|| format!("<pre>{}</pre>\n", escaped(&lines.join("\n")))),
        );
    }
    if html.is_empty() { "<p>None did.</p>".into() } else { html }
}

/// Each row is its `id` and its cells, which must be escaped already.
fn table(heads: &[&str], rows: impl Iterator<Item = (String, Vec<String>)>) -> String {
    let rows: String =
        rows.map(|(id, cells)| format!("<tr id=\"{id}\"><td>{}\n", cells.join("<td>"))).collect();
    format!("<div class=\"wide\"><table><tr><th>{}\n{rows}</table></div>", heads.join("<th>"))
}

fn tier_table(tiers: &[Tier]) -> String {
    let rows = tiers.iter().zip(1..).map(|(tier, level)| {
        let counts =
            [tier.hits, tier.misses, tier.errors, tier.requests].map(|count| count.to_string());
        let names = [format!("L{level}"), escaped(&tier.place)];
        (
            format!("L{level}"),
            [&names[..], &counts, &[tier.bytes_down, tier.bytes_up].map(bytes)].concat(),
        )
    });
    table(&["tier", "place", "hits", "misses", "errors", "requests", "down", "up"], rows)
}

fn step_table(report: &Report) -> String {
    let rows = report.steps.iter().enumerate().map(|(id, step)| {
        let hit = step.saved.zip(step.built_at).filter(|_| !step.is_source);
        let built = hit.map(|(_, built_at)| format!("built {}", age(built_at)));
        let notes: Vec<_> = built.into_iter().chain(cache_notes(step)).collect();
        let cells = vec![
            escaped(&step.title),
            badge(step),
            duration(step.time),
            hit.map(|((time, _), _)| duration(time)).unwrap_or_default(),
            notes.join("; "),
            step.key.map(|key| format!("<code>{key:.12}</code>")).unwrap_or_default(),
        ];
        (format!("step{id}"), cells)
    });
    table(&["step", "status", "took", "saved", "notes", "key"], rows)
}
