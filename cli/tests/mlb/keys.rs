use crate::support::World;

const COPY: &str =
    "[source.code]\npath = 'src'\n[step.copy]\ninputs = ['code']\nrun = 'cp /mlb/code/f $out'\n";

#[test]
fn an_edit_that_keeps_size_and_time_is_seen() {
    let world = World::new(COPY);
    world.sh("mkdir src; echo aaa > src/f; sleep 0.05");
    world.realise("").has("copy=built");
    world.sh("touch -r src/f ../stamp; echo bbb > src/f; touch -r ../stamp src/f");
    assert_eq!(
        world.realise("").has("copy=built").says("input code changed").file("copy", "f"),
        "bbb"
    );
}

#[test]
fn touching_a_source_or_moving_the_project_is_a_hit() {
    let world = World::new(COPY);
    world.write("src/f", "aaa");
    world.realise("");
    world.sh("touch -d yesterday src/f; chmod 600 src/f; cp -R . '../moved here'");
    world.realise("").has("copy=local");
    assert!(world.sh("cd '../moved here'; $MLB realise --json").contains(r#""status":"local""#));
}

#[test]
fn an_unchanged_output_does_not_rerun_its_dependents() {
    let world = World::new(
        "[step.a]\nrun = 'echo 1 > $out/f # one'\n[step.b]\ninputs = ['a']\nrun = 'cp /mlb/a/f $out'\n",
    );
    world.realise("");
    world.edit("mlb.toml", "# one", "# two");
    world.realise("").has("a=built b=local");
    world.edit("mlb.toml", "echo 1", "echo 2");
    assert_eq!(world.realise("").has("a=built b=built").file("b", "f"), "2");
}

#[test]
fn only_what_can_change_an_output_is_in_its_key() {
    let others = "[step.x]\nrun = 'true'\n[step.y]\nrun = 'true'\n[step.a]\nrun = 'true'\n";
    let world = World::new(others);
    let key = |line: &str| {
        world.write("mlb.toml", format!("{others}{line}\n"));
        world.realise("a").step("a")["key"].to_string()
    };
    let plain = key("");
    for line in [
        "timeout = '1h'",
        "retries = 2",
        "cpus = 1",
        "memory = '1M'",
        "pass_env = ['A', 'B=1']",
        "secrets = ['S=value']",
    ] {
        assert_eq!(key(line), plain, "{line}");
    }
    let mut keys = std::collections::HashSet::from([plain]);
    for line in [
        "inputs = ['x']",
        "inputs = ['y']",
        "inputs = ['x', 'y']",
        "inputs = ['y', 'x']",
        "extends = 'x'",
        "place = '/opt/a'",
        "workdir = 'x'",
        "runtime = ['x']",
        "exclude = ['a']",
        "exclude = ['a', 'b']",
        "env = { A = '' }",
        "env = { A = '1' }",
        "tools = ['ls']",
        "host_paths = ['/usr/share']",
        "network = true",
    ] {
        assert!(keys.insert(key(line)), "{line}");
    }
}

#[test]
fn a_proxy_reaches_the_step_but_neither_its_key_nor_the_store() {
    let mut world = World::new(
        "[step.a]\nnetwork = true\nrun = 'echo \"via ${http_proxy:-}\"; echo ${http_proxy+set} > $out/f'\n",
    );
    world.realise("");
    world.set("http_proxy", "http://me:hunter2@127.0.0.1:9");
    world.realise("").has("a=local");
    assert_eq!(world.realise("--rebuild").file("a", "f"), "set");
    assert_eq!(world.mlb("log a").stdout, "via ***\n");
    assert!(!world.holds_text("../store", "127.0.0.1:9"));
}

#[test]
fn a_rebuild_says_whether_the_output_differs() {
    let world = World::new(
        "[step.same]\nrun = 'echo > $out/f'\n[step.other]\ninputs = ['same']\nrun = 'date +%N > $out/f'\n",
    );
    world.realise("");
    assert_eq!(
        world.realise("same --rebuild").has("same=built").says("the same as before").step("same")["differs"],
        false
    );
    let rebuilt = world
        .realise("other --rebuild")
        .has("same=local other=built")
        .says("differs")
        .step("other");
    assert_eq!(rebuilt["differs"], true);
    assert_eq!(world.realise("other").step("other")["output"], rebuilt["output"]);
}

#[test]
fn dry_runs_and_no_build_run_nothing() {
    let world = World::new("[step.a]\nrun = 'true'\n[step.b]\ninputs = ['a']\nrun = 'true'\n");
    let run = world.realise("--dry-run").has("a=missing b=missing");
    assert!(run.step("a")["key"].is_string() && run.step("b")["key"].is_null());
    world.mlb("realise --json --no-build").exits(1).has("a=missing b=missing");
    let built = world.realise("a").step("a")["key"].clone();
    assert_eq!(world.realise("--dry-run").has("a=local b=missing").step("a")["key"], built);
    world.realise("a --no-build").has("a=local");
}

#[test]
fn a_failed_rebuild_keeps_the_result_and_its_log() {
    let mut world = World::new("[step.a]\npass_env = ['WORD']\nrun = 'echo $WORD; $WORD'\n");
    world.set("WORD", "true").realise("");
    world.set("WORD", "false").mlb("realise --rebuild").exits(1).says("| false");
    world.realise("").has("a=local");
    assert_eq!(world.mlb("log a").stdout, "true\n");
}
