//! Why a step runs: `explain`, and the short reasons of `realise`.

use crate::oci::busybox;
use crate::support::{World, describe};

const RECIPE: &str = r#"[params]
opt = "2"
[source.code]
path = "code"
[step.lib]
workdir = "code"
tools = ["./bin/cc"]
env = { FLAGS = "-O${{ opt }}", API_TOKEN = "first-token" }
run = '''
cat *.c > $out/lib
echo $FLAGS >> $out/lib
'''
[step.app]
inputs = ["lib"]
run = 'cp /mlb/lib/lib $out'
"#;

fn project() -> World {
    let world = World::new(RECIPE);
    world.sh("mkdir code; echo a > code/a.c; echo b > code/b.c; echo old > code/notes");
    world.write_script("bin/cc", "echo cc 1.0");
    world
}

#[test]
fn each_kind_of_change_is_named_before_the_step_runs_and_after() {
    let world = project();
    world
        .mlb("explain")
        .exits(0)
        .prints("lib would run (no earlier build is known)\napp would run after lib\n");
    world.realise("");
    world.sh("echo new > code/a.c; rm code/notes; mkdir code/é; touch code/é/$'new\\e[1m'; chmod +x code/b.c");
    world.write_script("bin/cc", "echo cc 2.0");
    world.edit("mlb.toml", ">> $out/lib", ">> $out/flags");
    world.edit("mlb.toml", "first-token", "other-token");
    let changes = r"
  param opt changed: 2 -> 3
  env API_TOKEN changed
  env FLAGS changed: -O2 -> -O3
  run changed
      2 - echo $FLAGS >> $out/lib
      2 + echo $FLAGS >> $out/flags
  tool ./bin/cc changed: cc is another file
  input code changed
    changed  a.c
    mode     b.c
    removed  notes
    added    é/new\u{1b}[1m
";
    let expected = format!(
        "lib would run; since the result here from just now:{changes}app runs only if lib gives another output than last time\n"
    );
    assert_eq!(world.mlb("explain -p opt=3").exits(0).stdout, expected);

    world
        .realise("-p opt=3")
        .says("building lib (param opt changed: 2 -> 3; also env API_TOKEN, env FLAGS, run and 2 more)")
        .never_says("-token");
    world
        .mlb("explain app -p opt=3")
        .prints(&format!("lib is in the store; it was built just now; since the result here from just now:{changes}"))
        .prints("  input lib changed\n    added    flags\n    changed  lib\n")
        .never_says("because there");
    let json = world.mlb("explain --json -p opt=3").step("lib");
    assert_eq!(json["explanation"]["changes"][5]["files"]["listed"][0]["path"], "a.c");
}

#[test]
fn a_cause_is_followed_through_a_step_that_has_run_since() {
    let world = project();
    world.realise("");
    for text in ["one", "two"] {
        world.write(&format!("code/{text}.c"), text);
        world.realise("lib").says(&format!("building lib (input code changed: {text}.c)"));
    }
    world.mlb("explain").prints(
        "app would run; since the result here from just now:
  input lib changed
    changed  lib
    because there:
      input code changed
        added    one.c
        added    two.c
",
    );
    // What changed in a later step shows before its input has run.
    world.sh("rm code/one.c");
    world.edit("mlb.toml", "cp /mlb", "cp -p /mlb");
    world.mlb("explain").prints(
        "app would run; since the result here from just now:\n  run changed\n      1 - cp /mlb",
    );
}

#[test]
fn a_fresh_runner_compares_with_the_remote_until_that_is_collected() {
    let mut world = project();
    world.set("MLB_REMOTES", world.path("../remote")).realise("--push");
    world.write("code/b.c", "edited");
    let before = describe(&world.path("../remote"));
    world
        .use_store("fresh")
        .mlb("explain")
        .prints("/remote from just now:\n  input code changed\n    changed  b.c\n");
    assert_eq!(describe(&world.path("../remote")), before);
    world
        .realise("--push")
        .says("building lib (input code changed: b.c)")
        .says("building app (input lib changed)");
    world
        .use_store("third")
        .mlb("explain lib")
        .prints("lib is on a remote; it was built just now; since")
        .prints("changed  b.c");

    let listings = "find ../remote/v1/listings -type f | wc -l";
    world.mlb("cache gc --remote ../remote --grace 1s").exits(0);
    assert_eq!(world.sh(listings), "2\n");
    world.mlb("cache gc --remote ../remote --grace 1s --max-size 1").exits(0);
    assert_eq!(world.sh(listings), "0\n");
    world.use_store("fourth").mlb("explain lib").exits(0).prints("no earlier build is known");
}

#[test]
fn the_nearest_result_is_compared_with_and_a_dependent_tells_the_same_story() {
    let mut world = project();
    world.set("MLB_REMOTES", world.path("../remote")).realise("--push");
    // Another branch is built last, and more than once.
    for round in 0..3 {
        world.sh(&format!("for n in $(seq 40); do echo {round} > code/branch$n.c; done"));
        world.realise("--push");
    }
    world.sh("rm code/branch*");
    for store in ["store", "fresh"] {
        world.write("code/a.c", store);
        (world.use_store(store).mlb("explain"))
            .prints("  input code changed\n    changed  a.c\napp runs only if lib gives")
            .never_says("branch");
        world.realise("lib").says("building lib (input code changed: a.c)");
        (world.mlb("explain app"))
            .prints("    changed  a.c\napp would run; since the result ")
            .never_says("because there");
    }
}

#[test]
fn older_results_are_asked_for_only_while_none_is_near() {
    let mut world = project();
    world.set("MLB_REMOTES", world.path("../remote"));
    let mut requests = Vec::new();
    for round in 0..4 {
        world.sh(&format!("echo {round} | tee code/a.c code/b.c code/notes"));
        let explained = world.use_store(&format!("fresh{round}")).mlb("explain lib --json");
        requests.push(explained.transfer("requests"));
        world.realise("lib --push");
    }
    assert_eq!(requests[1], requests[3]);
}

#[test]
fn a_failure_does_not_hide_the_last_result() {
    let world = World::new("[step.a]\nrun = 'true'");
    world.realise("");
    world.edit("mlb.toml", "true", "false");
    world.mlb("realise").exits(1);
    world.mlb("explain").prints("1 - true\n      1 + false\n  it failed with this very key");
}

#[test]
fn a_hit_on_a_network_step_shows_its_age_and_the_summary_what_was_saved() {
    let world = World::new("[step.a]\nnetwork = true\nrun = 'true'");
    world.realise("").never_says("saved");
    let hit =
        world.realise("").says("local a (it used the network just now)").says("; the cache saved ");
    assert!(hit.step("a")["built_at"].is_i64());
    world.mlb("explain").prints("with what the network gave then");
}

#[test]
fn a_rebuild_lists_the_files_that_differ_also_from_a_remotes() {
    let mut world =
        World::new("[step.a]\nrun = 'cd $out; mkdir d; echo same > same; date +%N > d/stamp'");
    world.set("MLB_REMOTES", world.path("../remote")).realise("--push");
    for store in ["store", "fresh"] {
        let rebuilt = world
            .use_store(store)
            .realise("--rebuild")
            .says("changed  d/stamp")
            .never_says("same\n");
        assert_eq!(
            rebuilt.step("a")["differing_files"].to_string(),
            r#"{"count":1,"listed":[{"change":"changed","path":"d/stamp"}]}"#
        );
    }
}

#[test]
fn a_dockerfile_shows_its_lines_its_files_and_an_arg_that_stands_too_early() {
    let world = World::new("");
    if !busybox(&world) {
        return;
    }
    let text = "FROM oci:../base\nARG COMMIT=a\nRUN touch /slow\nCOPY one /one\nCOPY two /two\nRUN echo $COMMIT > /commit\n";
    world.write("Dockerfile", text);
    world.sh("echo 1 > one; echo 2 > two");
    world.realise("-f Dockerfile");
    world.sh("echo 3 > one; echo 4 > two; sed -i 's,> /commit,> /id,' Dockerfile");
    world
        .mlb("explain -f Dockerfile -p COMMIT=b")
        .prints("  env COMMIT changed: a -> b\n  hint: ARG COMMIT on line 2 is in the key of each RUN below it, and that on line 3 does not name it; unless a program there reads it, move it down to line 6\n")
        .prints("  files one changed\n    changed  one\nimage:5")
        .prints("1 + echo $COMMIT > /id\n");
    world.write(
        "Dockerfile",
        "FROM oci:../base\nRUN touch /slow\nARG COMMIT=a\nRUN echo $COMMIT > /commit\n",
    );
    world.mlb("explain -f Dockerfile").exits(0).never_says("hint");
}

#[test]
fn a_line_that_is_added_to_a_dockerfile_confuses_no_other() {
    let mut world = World::new("");
    if !busybox(&world) {
        return;
    }
    world.write("Dockerfile", "FROM oci:../base\nRUN touch /a\nWORKDIR /w\nRUN touch b\n");
    world.set("MLB_REMOTES", world.path("../remote")).realise("-f Dockerfile --push");
    world.write(
        "Dockerfile",
        "FROM oci:../base\nRUN touch /a\nRUN touch /new\nWORKDIR /w\nRUN touch c\n",
    );
    for store in ["store", "fresh"] {
        (world.use_store(store).mlb("explain -f Dockerfile image:5"))
            .prints("image:3 RUN touch /new would run (no earlier build is known)\nimage:4 WORKDIR /w runs only if image:3")
            .prints("  run changed\n      1 - touch b\n      1 + touch c\nimage runs only if");
    }
}

#[test]
fn a_fresh_runner_sees_why_a_pin_changed_and_no_secret_param() {
    let recipe = "[params]\nurl = {}\nhf_token = {}\n[source.data]\nurl = 'file://${{ url }}'\n\
                  [step.a]\ninputs = ['data']\nenv = { AUTH = 'Bearer ${{ hf_token }}' }\nrun = ''";
    let mut world = World::new(recipe);
    let url = format!("-p url={}", world.path("data").display());
    world.write("data", "old");
    world
        .set("MLB_REMOTES", world.path("../remote"))
        .realise(&format!("--push {url} -p hf_token=hunter1"));
    world.write("data", "new");
    world.mlb(&format!("lock --update data {url} -p hf_token=x")).exits(0);
    (world.use_store("fresh").mlb(&format!("explain {url} -p hf_token=hunter2")))
        .prints(
            "  env AUTH changed\n  input data changed\n    because there:\n      sha256 changed",
        )
        .never_says("hunter");
}
