use std::sync::Arc;

use mlb_store::{BuildResult, Derivation, InputRef, Provenance, Tree};

use super::*;
use crate::host::Host;
use crate::host::owners::Owners;

struct Empty;

impl Archive for Empty {
    fn result(&self, _: Key) -> Option<BuildResult> {
        None
    }

    fn listing(&self, _: InputRef) -> Option<Arc<Tree>> {
        None
    }
}

/// Each line is `NAME = VALUE`, for a fact or for a `package`.
fn headlines(before: &str, now: &str) -> Vec<String> {
    let sides = [before, now].map(|lines| {
        let (mut facts, mut provenance) = (Derivation::default(), Provenance::default());
        for (name, value) in lines.lines().filter_map(|line| line.trim().split_once(" = ")) {
            match name.strip_prefix("package ") {
                Some(name) => provenance.packages.extend([(name.into(), value.into())]),
                None => facts.set(name, value),
            }
        }
        (facts, provenance)
    });
    let [before, now] = sides.each_ref().map(|(facts, provenance)| Version { facts, provenance });
    let host = Host::default();
    let changes = Comparison::new(&Empty, &Owners::new(&host), Depth::Whole).changes(before, now);
    changes.iter().map(Change::headline).collect()
}

#[test]
fn a_result_of_release_1_differs_in_its_rules_and_in_what_the_user_changed() {
    let before = "rules = 2
        env A = 1
        host packages = 0f
        host packages: /opt/conda = 1f
        tool cc: 0 = cc 2f /usr/bin/cc
        tool cc: version = cc 12.2
        tool gone: 0 = gone 3f /usr/bin/gone
        tool gone: version = 1";
    let now = "rules = 3
        env A = 2
        tool cc: 0 = cc - /usr/bin/cc
        tool cc: command cc = 0
        used file /usr/bin/cc = program 4f";
    let rules = "rules changed: the earlier result is of another version of mlb";
    assert_eq!(headlines(before, now), ["env A changed: 1 -> 2", rules, "tool gone removed"]);
}

#[test]
fn paths_that_only_one_result_used_are_no_cause() {
    let before = "used file /none/cuda-11/nvcc = program 1f
        used entry /none/cuda = link to cuda-11
        used entry /none/extra.h = absent
        used processor = Zen 3";
    let now = "used file /none/cuda-12/nvcc = program 2f
        used entry /none/cuda = link to cuda-12
        used file /none/extra.h = file 3f
        used processor = Zen 4";
    let expected = [
        "host processor changed: Zen 3 -> Zen 4",
        "host link /none/cuda changed: cuda-11 -> cuda-12",
        "host path /none/extra.h appeared",
    ];
    assert_eq!(headlines(before, now), expected);
}

#[test]
fn a_step_that_was_not_watched_is_explained_by_its_packages() {
    let before = "used tree /usr = folder 1f\npackage a = 1\npackage b = 1\npackage c = 1";
    let now = "used tree /usr = folder 2f\npackage a = 1\npackage b = 2\npackage d = 1";
    let expected = [
        "host path /usr changed: the step could not be watched, and so depends on all of this folder",
        "host package b changed: 1 -> 2",
        "host package c disappeared: was 1",
        "host package d appeared: now 1",
    ];
    assert_eq!(headlines(before, now), expected);
}
