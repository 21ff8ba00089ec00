//! One line on stderr for each thing that happens, and a summary.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use mlb_core::{Event, Report, Status, StepReport, printable};
use mlb_store::{CacheUse, Collected, Meters};

use super::format::{age, bytes, counted, duration, status_name};
use super::json::Tier;
use super::live::LiveView;
use super::sanitize::strip_controls;
use super::style::{self, STDERR, Tone};
use super::terminal::{self, note, say};
use super::{ci, explanation};
use crate::args::Verbosity;

fn formatted(tone: Tone, verb: &str, title: &str, detail: Option<&str>) -> String {
    let detail = detail.map(|detail| format!(" ({})", printable(detail))).unwrap_or_default();
    format!("{} {}{detail}", STDERR.paint(tone, format_args!("{verb:>10}")), printable(title))
}

fn line(verb: &str, title: &str, detail: Option<&str>) {
    note(formatted(Tone::Busy, verb, title, detail));
}

#[derive(Default)]
pub(crate) struct Progress {
    live: LiveView,
    heartbeat: ci::Heartbeat,
    hides_hits: bool,
}

impl Progress {
    /// Leaves cache hits out, so that a run with nothing to do prints nothing.
    pub(crate) fn without_hits() -> Self {
        Self { hides_hits: true, ..Self::default() }
    }

    /// Runs `work`, with the live view on screen if stderr is a terminal, or a heartbeat in CI.
    pub(crate) fn during<T>(&self, meters: &Meters, work: impl FnOnce() -> T) -> T {
        match terminal::verbosity() {
            verbosity if verbosity != Verbosity::Quiet && style::is_screen(std::io::stderr()) => {
                self.live.shown_during(meters, verbosity == Verbosity::Normal, work)
            }
            _ => self.heartbeat.during(work),
        }
    }

    pub(crate) fn show(&self, event: Event) {
        match event {
            Event::Started { title, reason } => {
                self.live.start("running", title);
                self.heartbeat.start(title);
                line("building", title, reason);
            }
            Event::Printed { title, bytes } => printed(title, self.live.printed(title, bytes)),
            Event::Placed { title, job, node } => {
                line("running", title, Some(&format!("job {job} on {node}")))
            }
            Event::Idle { title } => {
                self.heartbeat.end(title);
                printed(title, self.live.end(title))
            }
            Event::Fetching { title } => {
                self.live.start("fetching", title);
                self.heartbeat.start(title);
                line("fetching", title, None);
            }
            Event::Settled(step) if self.hides_hits && step.built_at.is_some() => {}
            Event::Settled(step) => settled(step),
            Event::Downloaded { title, remote } => {
                line("downloaded", title, Some(&format!("from {remote}")))
            }
            Event::Pushed { title, remote } => line("pushed", title, Some(&format!("to {remote}"))),
            Event::Waiting { .. } | Event::Warning(_) => show_warnings(event),
        }
    }
}

fn printed(title: &str, lines: impl IntoIterator<Item = String>) {
    if terminal::verbosity() == Verbosity::Verbose {
        // The title of a Dockerfile's step is its name and then its instruction; take the name.
        let name = printable(title.split(' ').next().unwrap_or(title));
        let margin = STDERR.paint(Tone::Faint, format_args!("{name:>10} |"));
        let lines: Vec<_> = lines.into_iter().map(|line| format!("{margin} {line}")).collect();
        if !lines.is_empty() {
            say(lines.join("\n"));
        }
    }
}

/// Shows warnings and what a step is waiting for, and ignores all other events.
pub(crate) fn show_warnings(event: Event) {
    if let Event::Waiting { title, reason } = event {
        line("waiting", title, Some(reason));
    }
    // A command may run its plan twice, and each warning is to be shown once.
    static SHOWN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if let Event::Warning(warning) = event
        && SHOWN.lock().is_ok_and(|mut shown| shown.insert(warning.into()))
    {
        terminal::warn(warning);
    }
}

pub(crate) fn replanning(base: &str) {
    line("planning", "again", Some(&format!("{base} has ONBUILD instructions")));
}

pub(crate) fn trimmed(outcome: mlb_store::Result<Option<Collected>>) {
    match outcome {
        Ok(None) => {}
        Ok(Some(collected)) => {
            let [removed, left] = [collected.bytes, collected.bytes_left].map(bytes);
            line("trimmed", &format!("the store by {removed}, to {left}"), None);
        }
        Err(error) => terminal::warn(format_args!("the store was not trimmed: {error}")),
    }
}

pub(crate) fn exported(to: &str, layers: usize, bytes_sent: u64) {
    let layers = (layers > 0).then(|| counted(layers as u64, "layer"));
    let sent = (bytes_sent > 0).then(|| format!("{} sent", bytes(bytes_sent)));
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
    let time = duration(step.time);
    let detail = match (step.status, step.differs) {
        (Status::Built, Some(true)) => Some(time + "; the output differs from the last one"),
        (Status::Built, Some(false)) => Some(time + "; the output is the same as before"),
        (Status::Built | Status::Failed, _) => Some(time),
        (Status::Missing, _) => step.reason.clone(),
        (Status::Local | Status::Remote, _) => (step.built_at.filter(|_| step.uses_network))
            .map(|built_at| format!("it used the network {}", age(built_at))),
        _ => None,
    };
    let verb = if is_fetched(step) { "fetched" } else { status_name(step.status) };
    // The lines go out in one write, so that no other step's line lands between them.
    let mut lines = vec![formatted(step.status.into(), verb, &step.title, detail.as_deref())];
    let mut add = |sign: &str, text: String| lines.push(format!("{sign:>10} {text}"));
    explanation::files(&step.differing_files).into_iter().for_each(|line| add("", line));
    let failure = step.failure.as_ref().filter(|failure| !failure.cancelled);
    if let Some(failure) = failure {
        failure.tail.lines().for_each(|line| add("|", strip_controls(line)));
        let log = step.log.iter().filter(|_| !failure.tail.is_empty());
        log.for_each(|log| add("=", format!("the whole log is {}", log.display())));
        if failure.has_failed_build {
            add("=", format!("`mlb shell --failed {}` enters what it left", step.name));
        }
    }
    if failure.is_some() || step.differs == Some(true) {
        say(lines.join("\n"))
    } else {
        note(lines.join("\n"))
    }
    caches(&step.caches);
}

/// One line with the count of steps by status, the run's time, and the time that hits saved.
pub(crate) fn summary(report: &Report, time: Duration) -> String {
    use mlb_core::Status::{Built, Failed, Local, Missing, Remote, Skipped};
    let mut parts = Vec::new();
    for status in [Built, Local, Remote, Missing, Failed, Skipped] {
        let steps =
            report.steps.iter().filter(|step| step.status == status && !step.is_passed_over);
        let count =
            steps.filter(|step| !step.is_source || matches!(status, Failed | Missing)).count();
        parts.extend((count > 0).then(|| format!("{count} {}", status_name(status))));
    }
    let fetched = report.steps.iter().filter(|step| is_fetched(step)).count();
    parts.extend((fetched > 0).then(|| format!("{fetched} fetched")));

    parts.push(duration(time));
    let steps = report.steps.iter().filter(|step| !step.is_source);
    let saved = steps
        .filter_map(|step| step.saved)
        .fold(Duration::ZERO, |sum, (time, _)| sum.saturating_add(time));
    let saved = (!saved.is_zero()).then(|| format!("; the cache saved {}", duration(saved)));
    parts.join(", ") + &saved.unwrap_or_default()
}

pub(crate) fn summarise(report: &Report, tiers: &[Tier], time: Duration) {
    line("summary", &summary(report, time), None);
    let counts = |tier: &Tier| format!("{} hit, {} missed", tier.hits, tier.misses);
    if let [store, remotes @ ..] = tiers
        && remotes.iter().any(|remote| remote.requests + remote.errors > 0)
    {
        line("L1", &counts(store), None);
        for (remote, level) in remotes.iter().zip(2..) {
            let errors = counted(remote.errors, "error");
            let [down, up] = [remote.bytes_down, remote.bytes_up].map(bytes);
            let text = format!("{}, {errors}, {down} down, {up} up", counts(remote));
            line(&format!("L{level}"), &text, Some(&remote.place));
        }
    }
}

/// `editable` has the name and folder of each editable project.
pub(crate) fn developed(folder: &Path, editable: &[(String, PathBuf)], is_updated: bool) {
    let here = std::env::current_dir().unwrap_or_default();
    let shown = |path: &Path| match path.strip_prefix(&here) {
        Ok(inside) if inside.as_os_str().is_empty() => ".".into(),
        inside => inside.unwrap_or(path).display().to_string(),
    };
    if !is_updated {
        return line("current", &shown(folder), None);
    }
    editable.iter().for_each(|(name, folder)| line("editable", name, Some(&shown(folder))));
    let script = super::format::shell_word(Path::new(&shown(&folder.join("bin/activate"))));
    line("ready", &shown(folder), Some(&format!("source {script}")));
}
