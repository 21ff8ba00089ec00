//! ccache for real, and the protocol by curl. Bazel itself runs in the reference builds.

use std::io::{BufRead, BufReader};

use rustix::process::{Pid, Signal, kill_process};

use crate::machines::Machine::{Container, Root, UserWithOneId, UserWithSubuids};
use crate::machines::on_each;
use crate::oci::busybox;
use crate::support::{Gate, NOBODY, Run, World, has, is_root, skip};

const COMPILE: &str = r#"[source.code]
path = "code"
[step.build]
workdir = "code"
tools = ["ccache", "./cc"]
caches = ["ccache"]
run = 'for file in a b; do ccache cc -c $file.c; done; cc a.o b.o -o $out/app; $out/app || echo $? > $out/answer'
"#;

/// It stores each word of `PUT` and says which of `GET` it finds. `PUT` is outside its key.
const BY_CURL: &str = r#"[step.a]
caches = ["bazel"]
pass_env = ["PUT", "GET", "THEN"]
secrets = ["TOKEN=s3cr3t-t0ken"]
cache = false
run = '''
url=$(grep -o 'http://[^ ]*' ~/.bazelrc)
for name in ${PUT-}; do printf "of $name" | curl -fsS -X PUT --data-binary @- $url/ac/$name; done
echo $(for name in ${GET-}; do curl -fs $url/ac/$name || printf miss; echo ,; done) > $out/found
eval "${THEN-}"
'''"#;

fn put(world: &mut World, names: &str, flags: &str) -> Run {
    world.set("PUT", names).set("GET", "").realise(&format!("a {flags}"))
}

fn found(world: &mut World, names: &str) -> String {
    world.set("PUT", "").set("GET", names).realise("a --remote ../remote").file("a", "found")
}

fn counts(run: &Run, step: &str) -> [u64; 3] {
    ["hits", "misses", "written"].map(|count| run.step(step)["caches"][0][count].as_u64().unwrap())
}

#[test]
fn a_fresh_runner_recompiles_only_the_edited_file() {
    if !has(&["ccache", "gcc"]) {
        return;
    }
    on_each(&[Root, UserWithOneId, Container], COMPILE, |world, _| {
        world.write_script("cc", r#"exec /usr/bin/gcc "$@""#);
        world.write("code/a.c", "int b(void);\nint main(void) { return b(); }\n");
        world.write("code/b.c", "int b(void) { return 1; }\n");
        assert_eq!(counts(&world.realise("--remote ../remote --push"), "build")[0], 0);

        world.use_store("second").edit("code/b.c", "1", "2");
        let warm = world.realise("--remote ../remote");
        // Each file has a manifest and a result.
        assert_eq!((counts(&warm, "build"), warm.file("build", "answer")), ([2, 2, 2], "2".into()));

        world.write_script("cc", r#"exec /usr/bin/gcc -O1 "$@""#);
        assert_eq!(counts(&world.realise("--remote ../remote"), "build")[0], 0);
    });
}

#[test]
fn entries_of_many_runners_add_up_and_travel_in_batches() {
    if !has(&["curl"]) {
        return;
    }
    let mut world = World::new(BY_CURL);
    let many: Vec<_> = (0..60).map(|number| number.to_string()).collect();
    assert!(
        put(&mut world, &many.join(" "), "--remote ../remote --push").transfer("requests") < 12
    );
    let runners: Vec<_> = (0..40)
        .map(|number| {
            world
                .use_store(&format!("runner{number}"))
                .set("PUT", format!("r{number}"))
                .start("realise a --remote ../remote --push")
        })
        .collect();
    runners.into_iter().for_each(|runner| _ = Run::of(runner).exits(0).never_says("warning"));
    put(&mut world, "last", "--remote ../remote --push");
    assert!(world.sh("ls ../remote/v1/entries/*/*.any").lines().count() <= 32);

    let all: Vec<_> = (0..40).map(|number| format!("r{number}")).collect();
    assert!(!found(world.use_store("fresh"), &all.join(" ")).contains("miss"));
    assert_eq!(found(&mut world, "59 absent"), "of 59, miss,");
    // Only the entries that were asked for, each with the note of its writer's host.
    assert_eq!(world.sh("find ../fresh/upstream -mindepth 4 | wc -l"), "82\n");
}

#[test]
fn entries_are_saved_after_a_failure_a_timeout_and_sigterm() {
    if !has(&["curl"]) {
        return;
    }
    let mut world = World::new(
        &BY_CURL
            .replace("cache = false", "cache = false\nnetwork = true\ntimeout = '${{ limit }}'")
            .replace("[step.a]", "[params]\nlimit = '1h'\n[step.a]"),
    );
    let call = "realise a --remote ../remote --push";
    world.set("PUT", "failed").set("THEN", "exit 1").mlb(call).exits(1);
    world
        .set("PUT", "slow")
        .set("THEN", "sleep 1000")
        .mlb(&format!("{call} -p limit=5s"))
        .exits(1)
        .says("timed out");
    let gate = Gate::new(&mut world);
    let wait = world.env["GATE"].clone();
    let mlb = world.set("PUT", "stopped").set("THEN", wait).start(call);
    let _waiter = gate.next();
    kill_process(Pid::from_child(&mlb), Signal::TERM).unwrap();
    Run::of(mlb).exits(143);
    assert_eq!(
        found(world.set("THEN", "").use_store("fresh"), "failed slow stopped"),
        "of failed, of slow, of stopped,"
    );
}

#[test]
fn entries_obey_trust_and_keep_no_secret() {
    if !has(&["curl"]) {
        return;
    }
    let mut world = World::new(BY_CURL);
    let public = world.sh("$MLB key generate ../key");
    put(&mut world, "unsigned shared", "--remote ../remote --push");
    assert_eq!(found(world.use_store("mixed"), "unsigned"), "of unsigned,");
    world.set("MLB_TRUSTED_KEYS", public.trim());
    assert_eq!(found(&mut world, "unsigned shared"), "miss, miss,");
    put(
        world.use_store("release").set("MLB_SIGNING_KEY", "../key"),
        "shared s3cr3t-t0ken",
        "--remote ../remote --push",
    )
    .says("holds the secret TOKEN");
    world.env.remove("MLB_SIGNING_KEY");
    assert_eq!(
        found(world.use_store("fresh"), "unsigned shared s3cr3t-t0ken"),
        "miss, of shared, miss,"
    );
    assert!(!world.holds_text("../release", "s3cr3t"));
}

#[test]
fn damage_is_a_miss_and_limits_and_the_collector_apply() {
    if !has(&["curl"]) {
        return;
    }
    let mut world = World::new(BY_CURL);
    put(&mut world, "one", "--remote ../remote --push");
    world.sh("sed -i 's/of one/of two/' $(grep -rl 'of one' ../store/upstream ../remote)");
    assert_eq!(found(&mut world, "one"), "miss,");
    put(&mut world, "one", "--remote ../remote --push");
    assert_eq!(found(world.use_store("second"), "one"), "of one,");

    world.mlb("cache gc --remote ../remote --max-size 1G --grace 1s").exits(0);
    assert_eq!(found(world.use_store("third"), "one"), "of one,");
    world.mlb("cache gc --remote ../remote --max-size 0 --grace 1s").exits(0);
    world.mlb("cache gc --max-size 0").exits(0);
    assert_eq!(world.sh("find ../remote/v1/entries ../third/upstream -type f"), "");

    world.write("mlb.toml", format!("[cache.bazel]\nmax_size = '1M'\npush = false\n{BY_CURL}"));
    let large = r#"for n in a b c d; do printf "of $n%400000s" | curl -fsS -X PUT --data-binary @- $url/ac/$n; done"#;
    put(world.set("THEN", large), "", "--remote ../remote --push");
    assert_eq!(found(world.set("THEN", ""), "a d"), "miss, of d ,");
    assert_eq!(world.sh("find ../remote/v1/entries -type f"), "");
}

#[test]
fn a_step_in_an_image_reaches_the_server_without_network() {
    let recipe = "[source.base]\nimage = 'oci:../base'\n[step.a]\nextends = 'base'\nuser = 'app'\ncaches = ['bazel', 'ccache']\n\
                  run = 'touch $CCACHE_DIR/stats; wget $(grep -o \"http://[^ ]*\" /etc/bazel.bazelrc)/ac/x 2>&1 | grep 404'\n";
    on_each(&[UserWithSubuids, Container], recipe, |world, _| {
        if busybox(world) {
            let built = world.realise("");
            assert_eq!(
                (counts(&built, "a"), &built.step("a")["output"]),
                ([0, 1, 0], &built.source("base")["output"])
            );
        }
    });
}

#[test]
fn cache_serve_gives_the_same_to_builds_outside() {
    if !has(&["ccache", "curl", "gcc"]) {
        return;
    }
    let mut world = World::new("");
    world.sh("echo 'int a;' > a.c; touch -d 2020-01-01 a.c; head -c 9000000 /dev/urandom > large");
    let mut session = |store: &str, script: &str| {
        let mut server = world.use_store(store).start("cache serve --remote ../remote --push");
        let url = BufReader::new(server.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let compile = format!(
            "CCACHE_DIR=../ccache-{store} CCACHE_REMOTE_STORAGE='{url}/ccache|layout=flat' ccache gcc -c a.c"
        );
        world.sh(&format!("url={url}; {compile}; {script}"));
        kill_process(Pid::from_child(&server), Signal::TERM).unwrap();
        Run::of(server).exits(0)
    };
    session("first", "curl -fsS -T large $url/bazel/cas/large; ! curl -fs $url/other/x")
        .says("ccache 0 hit");
    session("second", "curl -fsS $url/bazel/cas/large | cmp - large")
        .says("ccache 2 hit, 0 missed")
        .says("bazel 1 hit");
    if !is_root() {
        return skip("only root can connect as another user");
    }
    let stranger = format!(
        "setpriv --reuid {NOBODY} curl -s -w '%{{http_code}}' -d x -X PUT $url/bazel/cas/x"
    );
    session("third", &format!("[ $({stranger}) = 403 ]"))
        .says("another user of this machine was refused");
}
