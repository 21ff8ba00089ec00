//! Renders why a step ran or would run, as lines of text and as JSON.

use mlb_core::{
    Change, Explanation, Files, HostChanges, HostDependency, Status, StepReport, printable,
};
use serde_json::{Value, json};

use super::format::age;
use super::style::{Palette, Tone};
use super::terminal;
use crate::args::Verbosity;

/// How many changed files or lines are listed without `-v`.
const MAX_LISTED: usize = 12;

fn limit() -> usize {
    if terminal::verbosity() == Verbosity::Verbose { usize::MAX } else { MAX_LISTED }
}

/// What follows a step's name: whether it would run, and which earlier result it is compared with.
pub(crate) fn verdict(step: &StepReport, explanation: &Explanation) -> String {
    let earlier =
        explanation.earlier.as_ref().filter(|_| !explanation.changes.is_empty()).map(|earlier| {
            let place =
                earlier.remote.as_ref().map_or("here".into(), |remote| format!("on {remote}"));
            format!("the result {place} from {}", age(earlier.built_at))
        });
    let reason = step.reason.as_deref().map(printable);
    match (step.built_at, earlier, explanation.awaits.as_slice()) {
        (Some(built_at), earlier, _) => {
            let place = if step.status == Status::Remote { "on a remote" } else { "in the store" };
            let network = if step.uses_network { " with what the network gave then" } else { "" };
            let why = earlier
                .map(|earlier| format!("; since {earlier}:"))
                .or(reason.map(|reason| format!(" ({reason})")));
            format!(
                "is {place}; it was built {}{network}{}",
                age(built_at),
                why.unwrap_or_default()
            )
        }
        (None, Some(earlier), _) => format!("would run; since {earlier}:"),
        (None, None, []) => format!("would run ({})", reason.unwrap_or("it has no result".into())),
        (None, None, awaited) if explanation.earlier.is_some() => {
            format!("runs only if {} gives another output than last time", awaited.join(" or "))
        }
        (None, None, awaited) => format!("would run after {}", awaited.join(" and ")),
    }
}

pub(crate) fn files(files: &Files) -> Vec<String> {
    let listed = files.listed.iter().take(limit());
    let mut lines: Vec<_> = listed
        .map(|(path, how)| format!("{:8} {}", how.name(), printable(&path.to_string_lossy())))
        .collect();
    let more = files.count - lines.len();
    lines.extend((more > 0).then(|| format!("and {more} more")));
    lines
}

fn host_paths(paths: &HostChanges) -> Vec<String> {
    let listed = paths.listed.iter().take(limit()).map(|path| {
        let detail = path.detail.as_ref().map(|detail| format!(": {detail}"));
        format!("{:11} {}{}", path.verb, path.path, detail.unwrap_or_default())
    });
    let mut lines: Vec<_> = listed.collect();
    let more = paths.count - lines.len();
    lines.extend((more > 0).then(|| format!("and {more} more")));
    lines
}

/// A line for each thing that a result used of the host. None is left out, as the list was asked for.
pub(crate) fn host_use(all: &[HostDependency]) -> Vec<String> {
    let line = |HostDependency { how, path, state, package }: &HostDependency| {
        let what = match (how.as_str(), state.as_str()) {
            _ if path.is_empty() => format!("{how:9} {state}"),
            ("library", _) => format!("library   {path}"),
            (_, "absent") => format!("absent    {path}"),
            (_, link) if link.starts_with("link to ") => {
                format!("link      {path} -> {}", &link["link to ".len()..])
            }
            ("file" | "status", _) => format!("read      {path}"),
            ("entry", _) => format!("found     {path}"),
            ("listing", _) => format!("listed    {path}"),
            ("tree" | "tree_without_libraries", _) => format!("unwatched {path}"),
            _ => format!("{how:9} {path}"),
        };
        let package = package.as_ref().map(|(name, version)| format!(" ({name} {version})"));
        format!("  {}", printable(&(what + &package.unwrap_or_default())))
    };
    let heading =
        if all.is_empty() { "it used nothing of the host" } else { "it used of the host:" };
    [heading.into()].into_iter().chain(all.iter().map(line)).collect()
}

/// Gives a line for each change, with its details and causes indented below it.
pub(crate) fn changes(all: &[Change], palette: Palette) -> Vec<String> {
    let mut lines = Vec::new();
    let (mut packages, mut unlisted_packages) = (0, 0);
    for change in all {
        packages += usize::from(change.package.is_some());
        if change.package.is_some() && packages > limit() {
            unlisted_packages += 1;
            continue;
        }
        let mut details = files(&change.files);
        // A single path without a package is named in the headline.
        if change.package.is_some() || change.paths.count > 1 {
            details.extend(host_paths(&change.paths));
        }
        for line in change.lines.iter().take(limit()) {
            let (tone, sign) = if line.is_new { (Tone::Good, '+') } else { (Tone::Bad, '-') };
            let text = format!("{:>3} {sign} {}", line.number, printable(&line.text));
            details.push(palette.paint(tone, text));
        }
        details.extend((change.lines.len() > limit()).then(|| "and more".into()));
        if change.detail.as_ref().is_some_and(|detail| detail.contains('…')) {
            let values = [("was", &change.before), ("now", &change.after)].into_iter();
            details.extend(values.filter_map(|(when, value)| {
                Some(format!("{when} {}", printable(value.as_ref()?)))
            }));
        }
        lines.push(if details.is_empty() || change.package.is_some() {
            change.headline()
        } else {
            format!("{} {}", change.subject, change.verb)
        });
        let causes = changes(&change.causes, palette);
        details.extend((!causes.is_empty()).then(|| "because there:".into()));
        details.extend(causes.iter().map(|cause| format!("  {cause}")));
        lines.extend(details.iter().map(|detail| format!("  {detail}")));
    }
    lines.extend(
        (unlisted_packages > 0).then(|| format!("and {unlisted_packages} more host packages")),
    );
    lines
}

pub(crate) fn files_json(files: &Files) -> Value {
    let listed = files
        .listed
        .iter()
        .map(|(path, how)| json!({"path": path.to_string_lossy(), "change": how.name()}));
    json!({"count": files.count, "listed": listed.collect::<Value>()})
}

fn change_json(change: &Change) -> Value {
    let lines = change
        .lines
        .iter()
        .map(|line| json!({"new": line.is_new, "number": line.number, "text": line.text}));
    let paths = change.paths.listed.iter().map(|it| {
        json!({"path": it.path, "change": it.verb, "detail": it.detail, "before": it.before, "after": it.after})
    });
    json!({
        "subject": change.subject,
        "change": change.verb,
        "detail": change.detail,
        "before": change.before,
        "after": change.after,
        "lines": lines.collect::<Value>(),
        "files": files_json(&change.files),
        "package": change.package,
        "paths": {"count": change.paths.count, "listed": paths.collect::<Value>()},
        "causes": change.causes.iter().map(change_json).collect::<Value>(),
    })
}

pub(crate) fn to_json(explanation: &Explanation) -> Value {
    let earlier = explanation
        .earlier
        .as_ref()
        .map(|it| json!({"key": it.key.to_string(), "built_at": it.built_at, "remote": it.remote}));
    let used = |it: &HostDependency| {
        let (package, version) = it.package.clone().unzip();
        let path = Some(&it.path).filter(|path| !path.is_empty());
        json!({"use": it.how, "path": path, "state": it.state, "package": package, "version": version})
    };
    json!({
        "compared_with": earlier,
        "changes": explanation.changes.iter().map(change_json).collect::<Value>(),
        "awaits": explanation.awaits,
        "failed_last_time": explanation.has_failed,
        "advice": explanation.advice,
        "host": explanation.host.as_ref().map(|all| all.iter().map(used).collect::<Value>()),
    })
}
