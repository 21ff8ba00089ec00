//! Which user and group ids a step in an image can have.

use std::io;

use fs_err as fs;
use mlb_store::cloud::Variables;
use rustix::process::{getegid, geteuid};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::programs::{ask, on_path};

/// Distributions use ids up to `nobody`.
const HIGHEST_NEEDED: u32 = 65534;

/// Ids in a namespace, and where they begin outside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Range {
    inside: u32,
    outside: u32,
    count: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ids {
    One,
    /// The caller is root, and has all ids.
    Own([Vec<Range>; 2]),
    /// The caller stands for root, and its subordinate ids for the rest.
    Subordinate([Vec<Range>; 2]),
}

fn is_enough(ranges: &[Range]) -> bool {
    ranges.iter().map(|range| u64::from(range.count)).sum::<u64>() > HIGHEST_NEEDED.into()
}

pub(crate) fn is_root_with(needed: CapabilitySet) -> bool {
    geteuid().is_root()
        && rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(needed))
}

impl Ids {
    pub(crate) fn examine(env: &Variables) -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        if is_root_with(CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::CHOWN) {
            let own =
                ["/proc/self/uid_map", "/proc/self/gid_map"].map(|path| own_ranges(&read(path)));
            let [uids, gids] = own;
            let own = [uids, with_root_as(getegid().as_raw(), gids)];
            return if own.iter().all(|ranges| is_enough(ranges)) {
                Self::Own(own)
            } else {
                Self::One
            };
        }
        if on_path(env, "newuidmap").next().is_none() || env.get("MLB_SUBUIDS") == Some("0") {
            return Self::One;
        }
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let name =
            ask(env.command("id").arg("-un"), false).map(|(_, name)| name).unwrap_or_default();
        let names = [name, uid.to_string()];
        let maps = [("/etc/subuid", uid), ("/etc/subgid", gid)]
            .map(|(path, own)| subordinate_ranges(&read(path), &names, own));
        if maps.iter().all(|ranges| is_enough(ranges)) {
            Self::Subordinate(maps)
        } else {
            Self::One
        }
    }

    /// Gives them to a process that has just entered a user namespace.
    pub(crate) fn grant(&self, process: u32, env: &Variables) -> io::Result<()> {
        let (Self::Own(maps) | Self::Subordinate(maps)) = self else { return Ok(()) };
        for (kind, ranges) in ["uid", "gid"].into_iter().zip(maps) {
            let lines: String = ranges
                .iter()
                .map(|Range { inside, outside, count }| format!("{inside} {outside} {count}\n"))
                .collect();
            if matches!(self, Self::Own(_)) {
                fs::write(format!("/proc/{process}/{kind}_map"), lines)?;
            } else if let (false, said) = ask(
                env.command(format!("new{kind}map"))
                    .arg(process.to_string())
                    .args(lines.split_whitespace()),
                true,
            )? {
                return Err(io::Error::other(format!(
                    "{said}; correct /etc/sub{kind}, or set MLB_SUBUIDS=0 to build with one id"
                )));
            }
        }
        Ok(())
    }
}

fn own_ranges(map: &str) -> Vec<Range> {
    let range = |line: &str| match line
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<Vec<u32>, _>>()
        .ok()?[..]
    {
        [inside, _, count] => Some(Range { inside, outside: inside, count }),
        _ => None,
    };
    map.lines().filter_map(range).collect()
}

/// The store's files have the caller's group, so that changes places with group 0.
fn with_root_as(own: u32, ranges: Vec<Range>) -> Vec<Range> {
    if own == 0 {
        return ranges;
    }
    let mut swapped = vec![
        Range { inside: 0, outside: own, count: 1 },
        Range { inside: own, outside: 0, count: 1 },
    ];
    for Range { inside, count, .. } in ranges {
        let end = inside.saturating_add(count);
        let parts = [inside.max(1)..end.min(own), inside.max(own.saturating_add(1))..end];
        let parts = parts.into_iter().filter(|part| !part.is_empty());
        swapped.extend(parts.map(|part| Range {
            inside: part.start,
            outside: part.start,
            count: part.end - part.start,
        }));
    }
    swapped
}

fn subordinate_ranges(file: &str, names: &[String], own: u32) -> Vec<Range> {
    let mut ranges = vec![Range { inside: 0, outside: own, count: 1 }];
    for line in file.lines() {
        if let [name, start, count] = line.trim().split(':').collect::<Vec<_>>()[..]
            && let (Ok(outside), Ok(count @ 1..)) = (start.parse(), count.parse())
            && names.iter().any(|own| own == name)
            && ranges.iter().all(|known| known.outside != outside)
        {
            let inside = ranges.iter().fold(0_u32, |sum, range| sum.saturating_add(range.count));
            ranges.push(Range { inside, outside, count });
        }
    }
    ranges
}
