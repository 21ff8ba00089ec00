//! One line on stderr for each thing that happens, and a summary.

use std::time::Duration;

use mlb_core::{Event, Report, Status, StepReport};
use mlb_store::{CacheUse, Collected};

use crate::ci;
use crate::json::{Tier, status_name};
use crate::terminal::{self, say};

fn line(verb: &str, title: &str, detail: Option<&str>) {
    say(format_args!(
        "{verb:>10} {title}{}",
        detail.map(|detail| format!(" ({detail})")).unwrap_or_default()
    ));
}

pub(crate) fn show(event: Event) {
    match event {
        Event::Started { title, reason } => line("building", title, reason),
        Event::Waiting { title } => line("waiting", title, Some("the same key is being built")),
        Event::Fetching { title } => line("fetching", title, None),
        Event::Settled(step) => settled(step),
        Event::Downloaded { title, remote } => {
            line("downloaded", title, Some(&format!("from {remote}")))
        }
        Event::Pushed { title, remote } => line("pushed", title, Some(&format!("to {remote}"))),
        Event::Warning(warning) => say(format_args!("warning: {warning}")),
    }
}

pub(crate) fn show_warnings(event: Event) {
    if matches!(event, Event::Warning(_)) {
        show(event);
    }
}

pub(crate) fn trimmed(outcome: mlb_store::Result<Option<Collected>>) {
    match outcome {
        Ok(None) => {}
        Ok(Some(collected)) => line(
            "trimmed",
            &format!(
                "the store by {}, to {}",
                terminal::bytes(collected.bytes),
                terminal::bytes(collected.bytes_left)
            ),
            None,
        ),
        Err(error) => say(format_args!("warning: the store was not trimmed: {error}")),
    }
}

pub(crate) fn exported(to: &str, layers: usize, bytes_sent: u64) {
    let layers = (layers > 0).then(|| terminal::counted(layers as u64, "layer"));
    let sent = (bytes_sent > 0).then(|| format!("{} sent", terminal::bytes(bytes_sent)));
    let details: Vec<_> = layers.into_iter().chain(sent).collect();
    line("exported", to, Some(details.join(", ")).filter(|text| !text.is_empty()).as_deref());
}

fn is_fetched(step: &StepReport) -> bool {
    step.is_pinned && step.status == Status::Built
}

pub(crate) fn caches(used: &[(&str, CacheUse)]) {
    for (name, CacheUse { hits, misses, written }) in used {
        line(name, &format!("{hits} hit, {misses} missed, {written} written"), None);
    }
}

fn settled(step: &StepReport) {
    ci::show_log(step);
    let detail = match (step.status, step.differs) {
        (Status::Built, Some(true)) => {
            Some(format!("{}; the output differs from the last one", terminal::duration(step.time)))
        }
        (Status::Built, Some(false)) => {
            Some(format!("{}; the output is the same as before", terminal::duration(step.time)))
        }
        (Status::Built | Status::Failed, _) => Some(terminal::duration(step.time)),
        (Status::Missing, _) => step.reason.clone(),
        _ => None,
    };
    let verb = if is_fetched(step) { "fetched" } else { status_name(step.status) };
    line(verb, &step.title, detail.as_deref());
    caches(&step.caches);
    if let Some(failure) =
        step.failure.as_ref().filter(|failure| !failure.cancelled && !failure.tail.is_empty())
    {
        // In one write, so that no other step's line lands inside it.
        let mut text: String =
            failure.tail.lines().map(|line| format!("{:>10} {line}\n", "|")).collect();
        text.extend(
            step.log.iter().map(|log| format!("{:>10} the whole log is {}", "=", log.display())),
        );
        say(text);
    }
}

pub(crate) fn summarise(report: &Report, tiers: &[Tier], time: Duration) {
    let statuses = [
        Status::Built,
        Status::Local,
        Status::Remote,
        Status::Missing,
        Status::Failed,
        Status::Skipped,
    ];
    let count = |status| {
        report
            .steps
            .iter()
            .filter(|step| {
                step.status == status
                    && (!step.is_source || matches!(status, Status::Failed | Status::Missing))
            })
            .count()
    };
    let counts = statuses.into_iter().filter(|status| count(*status) > 0);
    let mut parts: Vec<_> =
        counts.map(|status| format!("{} {}", count(status), status_name(status))).collect();
    let fetched = report.steps.iter().filter(|step| is_fetched(step)).count();
    parts.extend((fetched > 0).then(|| format!("{fetched} fetched")));

    parts.push(terminal::duration(time));
    line("summary", &parts.join(", "), None);
    let counts = |tier: &Tier| format!("{} hit, {} missed", tier.hits, tier.misses);
    if let [store, remotes @ ..] = tiers
        && remotes.iter().any(|remote| remote.requests + remote.errors > 0)
    {
        line("L1", &counts(store), None);
        for (remote, level) in remotes.iter().zip(2..) {
            let (errors, down, up) = (
                terminal::counted(remote.errors, "error"),
                terminal::bytes(remote.bytes_down),
                terminal::bytes(remote.bytes_up),
            );
            line(
                &format!("L{level}"),
                &format!("{}, {errors}, {down} down, {up} up", counts(remote)),
                Some(&remote.place),
            );
        }
    }
}
