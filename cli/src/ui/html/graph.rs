//! The graph as SVG, with each step in a row below its inputs.

use std::fmt::Write;

use mlb_core::Report;

use super::{class_of, escaped};

const BOX: (f64, f64) = (190.0, 40.0);
/// The distance in x and y from one box's corner to the next one's.
const PITCH: (f64, f64) = (210.0, 70.0);
/// Room for the edges that bend round the boxes.
const MARGIN: f64 = 50.0;
const MAX_LABEL: usize = 24;

/// The row of each step. One without inputs is moved down to just above the first that uses it.
fn rows(report: &Report) -> Vec<usize> {
    let mut rows: Vec<usize> = Vec::new();
    for step in &report.steps {
        rows.push(step.dependencies.iter().map(|input| rows[*input] + 1).max().unwrap_or(0));
    }
    let mut first_use: Vec<Option<usize>> = vec![None; rows.len()];
    for (step, row) in report.steps.iter().zip(&rows) {
        for input in
            step.dependencies.iter().filter(|input| report.steps[**input].dependencies.is_empty())
        {
            first_use[*input] = Some(first_use[*input].map_or(*row, |known| known.min(*row)));
        }
    }
    rows.iter()
        .zip(first_use)
        .map(|(row, first_use)| first_use.map_or(*row, |user| user - 1))
        .collect()
}

/// The column of each step: that of its leftmost input in the row above, or the next free one.
fn columns(report: &Report, rows: &[usize]) -> Vec<f64> {
    let mut by_row = vec![Vec::new(); rows.iter().max().map_or(0, |last| last + 1)];
    rows.iter().enumerate().for_each(|(id, row)| by_row[*row].push(id));
    let mut columns = vec![0.0; rows.len()];
    for row in by_row {
        let preferred = |id: usize| {
            let inputs = &report.steps[id].dependencies;
            let near = inputs.iter().filter(|input| rows[**input] + 1 == rows[id]);
            (near.map(|input| columns[*input]).reduce(f64::min), id)
        };
        let mut preferences: Vec<_> = row.into_iter().map(preferred).collect();
        preferences.sort_by(|a, b| a.0.unwrap_or(f64::MAX).total_cmp(&b.0.unwrap_or(f64::MAX)));
        let mut free = 0.0_f64;
        for (preferred, id) in preferences {
            columns[id] = free.max(preferred.unwrap_or(0.0));
            free = columns[id] + 1.0;
        }
    }
    columns
}

pub(super) fn graph(report: &Report, critical: &[usize]) -> String {
    let rows = rows(report);
    let columns = columns(report, &rows);
    let corner = |id: usize| (MARGIN + columns[id] * PITCH.0, 2.0 + rows[id] as f64 * PITCH.1);
    let (mut edges, mut boxes, mut size) = (String::new(), String::new(), (0.0_f64, 0.0_f64));
    for (id, step) in report.steps.iter().enumerate() {
        let (x, y) = corner(id);
        size = (size.0.max(x + BOX.0 + 4.0), size.1.max(y + BOX.1 + 4.0));
        for &input in &step.dependencies {
            let (from_x, from_y) = corner(input);
            let class =
                if critical.contains(&input) && critical.contains(&id) { "critical" } else { "" };
            let curve = if rows[id] - rows[input] > 1 && from_x == x {
                let (top, bottom) = (from_y + BOX.1 / 2.0, y + BOX.1 / 2.0);
                let bend = x - (15.0 * (rows[id] - rows[input]) as f64).min(MARGIN);
                format!("M{x} {top}C{bend} {top} {bend} {bottom} {x} {bottom}")
            } else {
                let (from_x, to_x, top) = (from_x + BOX.0 / 2.0, x + BOX.0 / 2.0, from_y + BOX.1);
                let middle = (top + y) / 2.0;
                format!("M{from_x} {top}C{from_x} {middle} {to_x} {middle} {to_x} {y}")
            };
            let _ = writeln!(edges, r#"<path class="{class}" d="{curve}"/>"#);
        }
        let mut label: String = step.title.chars().take(MAX_LABEL).collect();
        label.extend((label.len() < step.title.len()).then_some('…'));
        let (class, label, title) = (class_of(step), escaped(&label), escaped(&step.title));
        let _ = writeln!(
            boxes,
            r##"<a href="#step{id}" transform="translate({x} {y})"><title>{title}</title><rect class="{class}" width="{}" height="{}" rx="6"/><text x="8" y="17">{label}</text><text class="status" x="8" y="32">{class}</text></a>"##,
            BOX.0, BOX.1
        );
    }
    format!(
        "<div class=\"wide\"><svg width=\"{}\" height=\"{}\" role=\"img\" aria-label=\"Each step below its inputs\">\n{edges}{boxes}</svg></div>",
        size.0, size.1
    )
}
