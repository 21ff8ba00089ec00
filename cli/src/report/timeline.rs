//! When each step was worked on, and which chain of them decided how long the run took.

use std::fmt::Write;
use std::time::Duration;

use mlb_core::{Activity, Report, Span, StepReport};

use super::escaped;
use crate::terminal::duration;

const KINDS: [&str; 4] = ["building", "fetching", "checking", "pushing"];

fn kind(span: &Span) -> &'static str {
    match span.activity {
        Activity::Build => KINDS[0],
        Activity::Fetch | Activity::Acquire => KINDS[1],
        Activity::Snapshot | Activity::LookUp => KINDS[2],
        Activity::Push => KINDS[3],
    }
}

/// Nothing waits for a push.
fn awaited(step: &StepReport) -> impl Iterator<Item = &Span> {
    step.spans.iter().filter(|span| span.activity != Activity::Push)
}

/// From the step that ended last, back through the input that each waited for longest.
pub(super) fn critical_path(report: &Report) -> Vec<usize> {
    let ended_by = |id: usize, limit: Duration| {
        let ends = awaited(&report.steps[id]).map(|span| span.end);
        Some((ends.filter(|end| *end <= limit).max()?, id))
    };
    let last = (0..report.steps.len()).filter_map(|id| ended_by(id, Duration::MAX)).max();
    let before = |(end, id): &(Duration, usize)| {
        let step = &report.steps[*id];
        let start = awaited(step)
            .find(|span| span.activity == Activity::Build)
            .map_or(*end, |span| span.start);
        step.dependencies.iter().filter_map(|input| ended_by(*input, start)).max()
    };
    let mut path: Vec<_> = std::iter::successors(last, before).map(|(_, id)| id).collect();
    path.reverse();
    path
}

pub(super) fn timeline(report: &Report, critical: &[usize]) -> String {
    let spans = report.steps.iter().flat_map(|step| &step.spans);
    let Some(total) = spans.map(|span| span.end).max() else {
        return "<p>There was nothing to do.</p>".into();
    };
    let share = |time: Duration| time.as_secs_f64() / total.as_secs_f64().max(1e-6) * 100.0;
    let names: Vec<_> = critical.iter().map(|id| escaped(&report.steps[*id].name)).collect();
    let on_path = critical
        .iter()
        .flat_map(|id| awaited(&report.steps[*id]))
        .map(|span| span.end - span.start);
    let legend: String =
        KINDS.iter().map(|kind| format!(r#"<span class="badge {kind}">{kind}</span> "#)).collect();
    let mut html = format!(
        "<p>The critical path, in bold, took {}: {}.</p><p>{legend}</p><div class=\"timeline\">\n",
        duration(on_path.sum()),
        names.join(" → ")
    );
    let mut rows: Vec<_> =
        report.steps.iter().enumerate().filter(|(_, step)| !step.spans.is_empty()).collect();
    rows.sort_by_key(|(_, step)| awaited(step).map(|span| span.start).max());
    for (id, step) in rows {
        let (class, title) =
            (if critical.contains(&id) { "critical" } else { "" }, escaped(&step.title));
        let _ = write!(
            html,
            r##"<a class="{class}" href="#step{id}" title="{title}">{title}</a><div class="track {class}">"##
        );
        for span in &step.spans {
            let (kind, time) = (kind(span), span.end - span.start);
            let (left, width, time) = (share(span.start), share(time), duration(time));
            let _ = write!(
                html,
                r#"<i class="{kind}" style="left:{left:.2}%;width:{width:.2}%" title="{kind} {time}"></i>"#
            );
        }
        html += "</div>\n";
    }
    let ticks: String =
        (0..=4).map(|quarter| format!("<span>{}</span>", duration(total * quarter / 4))).collect();
    html + &format!("<span></span><div class=\"axis\">{ticks}</div></div>")
}
