//! `mlb run` and `mlb shell`.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::machines::Machine::{Container, ContainerAsUser, Root, UserWithOneId, UserWithSubuids};
use crate::machines::on_each;
use crate::oci::busybox;
use crate::support::{Run, World, await_line};

fn visit(world: &World, arguments: &str, script: &str) -> Run {
    Run::of(world.with_script(arguments, script).spawn().unwrap())
}

const ENV: &str = r#"[step.data]
place = "/opt/made-up/data"
run = 'echo rows > $out/f'
[step.env]
runtime = ["data"]
run = 'mkdir $out/bin; echo cat /opt/made-up/data/f > $out/bin/show; chmod +x $out/bin/show'
"#;

#[test]
fn run_has_the_target_at_its_place_and_all_else_of_the_callers() {
    on_each(&[Root, UserWithOneId, Container, ContainerAsUser], ENV, |world, _| {
        world.set("MINE", "a b").set("MLB_SANDBOX", "auto");
        let script = "show; echo $MINE $(id -u); cat; touch here ~/there /mlb/env/lost; echo oops >&2; exit 7";
        let mut child = world.with_script("run env", script).stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(b"typed\n").unwrap();
        let ran = Run::of(child).exits(7).says("oops").never_says("error:");
        assert_eq!(ran.stdout, format!("rows\na b {}typed\n", world.sh("id -u")));
        world.sh("test -O here -a -O ~/there");
        visit(world, "run env", "test ! -e /mlb/env/lost").exits(0).never_says("local");
        world.mlb("run env -- no-such-program").exits(127).says("cannot start no-such-program");
        world.mlb("cache verify").exits(0);
    });
}

#[test]
fn run_passes_signals_on() {
    let world = World::new(ENV);
    let script = "trap 'echo got it; exit 3' TERM; echo ready; while :; do sleep 0.05 || :; done";
    let mut child = world.with_script("run -q env", script).spawn().unwrap();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    Run::of(child).exits(3).prints("got it");
}

#[test]
fn run_in_an_image_sees_the_callers_folder_and_home() {
    let recipe = "[source.base]\nimage = 'oci:../base'\n[step.tool]\nroot = 'base'\nrun = 'mkdir $out/bin; cp /bin/busybox $out/bin/uname'";
    on_each(&[Root, UserWithSubuids, UserWithOneId], recipe, |world, _| {
        if busybox(world) {
            let script = "echo $OF_BASE $MINE $(which uname) $(grep -c app /etc/passwd); touch here ~/there /lost";
            assert_eq!(
                visit(world.set("MINE", "x"), "run", script).exits(0).stdout,
                "1 x /mlb/tool/bin/uname 1\n"
            );
            world.sh("test -O here -a -O ~/there");
            visit(world, "run base", "test ! -e /lost -a -e here").exits(0);
            assert_eq!(world.sh("ls ../store/tmp"), "");
        }
    });
}

const FAILING: &str = r#"[source.code]
path = "code"
[step.base]
run = 'echo base > $out/f; echo gone > $out/g'
[step.a]
extends = "base"
workdir = "code"
env = { OWN = "own" }
secrets = ["TOKEN"]
caches = ["things"]
run = '''
echo half > $out/half; rm -f $out/g; echo log > config.log; echo tmp > ${TMPDIR:-/tmp}/t
echo "password $TOKEN" > ~/.netrc; echo kept > ~/note
grep -q good main
'''"#;

#[test]
fn a_shell_is_where_the_script_starts_or_where_it_failed() {
    on_each(&[Root, UserWithOneId, Container, ContainerAsUser], FAILING, |world, _| {
        world.set("TOKEN", "hunter2-hunter2").sh("mkdir code; echo bad > code/main");
        let fresh = visit(
            world,
            "shell a",
            "echo $PWD $OWN $(ls . $out); touch /mlb/.cache/things/mine; eval \"$MLB_RUN\"",
        );
        assert_eq!(fresh.exits(1).stdout, "/mlb/code own .: main /mlb/base: f g\n");
        visit(world, "shell a", "test ! -e /mlb/.cache/things/mine").exits(0);
        world.mlb("shell --failed -- true").exits(1).says("nothing is kept");

        world.mlb("realise").exits(1).says("mlb shell --failed a");
        assert!(!world.holds_text("../store", "hunter2"));
        world.sh("echo good > code/main");
        let script = "echo $(cat main config.log $out/* ${TMPDIR:-/tmp}/t ~/note) $TOKEN; echo more > config.log; echo $TOKEN > copy";
        assert_eq!(
            visit(world, "shell --failed", script).exits(0).stdout,
            "bad log base half tmp kept hunter2-hunter2\n"
        );
        visit(world, "shell --failed a", "cat config.log; exit 4").exits(4).prints("more");
        assert!(!world.holds_text("../store", "hunter2"));

        assert_eq!(world.realise("").names("a"), "f half");
        assert_eq!(world.sh("find ../store/failed ../store/tmp -mindepth 1"), "");
    });
}

#[test]
fn a_failed_run_of_a_dockerfile_keeps_its_owners() {
    on_each(&[Root, UserWithSubuids, Container], "", |world, _| {
        if !busybox(world) {
            return;
        }
        let fails =
            "RUN mkdir -m 700 /d; touch /d/f; chown -R app /d; chmod 4711 /d/f; rm /bin/vi; false";
        world.write(
            "Dockerfile",
            format!("FROM oci:../base\nRUN touch /first\n{fails}\nRUN touch /third\n"),
        );
        visit(world, "shell -f Dockerfile image:3", "test -e /first -a ! -e /d")
            .exits(0)
            .never_says("image:3");
        world.mlb("realise -f Dockerfile").exits(1);
        for _ in 0..2 {
            let seen = visit(
                world,
                "shell -f Dockerfile --failed",
                "stat -c '%U %a' /d /d/f; test ! -e /bin/vi -a -e /first",
            );
            assert_eq!(seen.exits(0).stdout, "app 700\napp 4711\n");
        }
        world.mlb("cache gc --max-size 1").exits(0);
        assert_eq!(world.sh("find ../store/failed ../store/tmp -mindepth 1"), "");
    });
}

#[test]
fn an_open_shell_hides_no_later_failure_and_its_death_loses_nothing() {
    let world = World::new(
        "default = ['fine']\n[params]\nn = {}\n[step.fine]\nrun = ''\n[step.a]\nenv = { N = '${{ n }}' }\nrun = 'echo first $N > f; mkdir -m 0 shut; false'",
    );
    world.mlb("realise a -p n=1").exits(1);
    let mut open =
        world.with_script("shell --failed", "cat f >&2; exec sleep 1000").spawn().unwrap();
    await_line(&mut open, "first 1");
    visit(&world, "shell --failed", "true").exits(1).says("another shell");
    open.kill().unwrap();
    Run::of(open);
    let mut open = world
        .with_script("shell --failed", "cat f >&2; read -r line")
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    await_line(&mut open, "first 1");
    world.edit("mlb.toml", "first", "second");
    world.mlb("realise a -p n=1").exits(1);
    Run::of(open);
    visit(&world, "shell --failed", "cat f").exits(0).prints("second 1");
}

#[test]
fn without_namespaces_a_place_that_run_holds_is_waited_for_or_refused() {
    on_each(&[ContainerAsUser], ENV, |world, _| {
        visit(world, "run env", "$MLB run env -- true")
            .exits(1)
            .says("the `mlb run` around it has that");
        let mut holder = world
            .with_script("run env", "echo held >&2; cat")
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        await_line(&mut holder, "held");
        let mut next = world.start("run env -- show");
        await_line(&mut next, "waiting env (another step");
        Run::of(holder).exits(0);
        Run::of(next).exits(0).prints("rows");
    });
}

#[test]
fn only_the_last_few_failures_are_kept_and_none_in_ci() {
    let mut world = World::new(
        "[params]\nn = 0\n[source.code]\npath = '.'\n[step.a]\nenv = { N = '${{ n }}' }\nrun = 'false'",
    );
    world.mlb("realise -k --matrix n=1,2,3,4,5,6,7").exits(1);
    assert_eq!(world.sh("ls ../store/failed | wc -l"), "5\n");
    world.mlb("shell code").exits(2).says("mlb run");
    world
        .set("CI", "true")
        .use_store("runner")
        .mlb("realise")
        .exits(1)
        .never_says("shell --failed");
    world.sh("test ! -e ../runner/failed");
}

#[test]
fn what_a_command_saves_in_an_image_or_a_tree_is_kept() {
    let recipe = "[source.base]\nimage = 'oci:../base'\n[step.tree]\nrun = 'echo old > $out/f'\n";
    on_each(&[Root, UserWithSubuids, UserWithOneId, ContainerAsUser], recipe, |world, machine| {
        let run = |target: &str, script: &str| {
            Run::of(world.with_script(&format!("run {target}"), script).spawn().unwrap())
        };
        run("tree", "cat /mlb/tree/f").exits(0).never_says("kept");
        assert_eq!(world.sh("ls ../store/saved"), "");
        run("tree", "echo a > /mlb/tree/new; exit 3").exits(3).says("wrote /mlb/tree/new outside");
        let mut expected = "a\n";
        if machine != ContainerAsUser && busybox(world) {
            let script =
                "mkdir /runs; echo b > /runs/last.pt; echo c > /tmp/t; chmod 0 /runs/last.pt";
            run("base", script).exits(0).says("/runs/last.pt, /tmp/t").says("store/saved/");
            expected = "a\nb\nc\n";
        }
        world.mlb("cache gc --max-size 0").exits(0);
        assert_eq!(world.sh("find ../store/saved -type f -exec cat {} + | sort"), expected);
    });
}
