//! What holds for every step, with namespaces and without.

use std::collections::{BTreeMap, BTreeSet};

use crate::machines::Machine::{self, Container, ContainerAsUser, Root, UserWithOneId};
use crate::machines::on_each;
use crate::support::{Gate, Run, World, eventually, has};

const MACHINES: [Machine; 4] = [Root, UserWithOneId, Container, ContainerAsUser];

/// Also checks that each step has one output on all machines, and one key for root and other users.
/// Without a sandbox a step may look at more paths, which gives it another key.
fn same_everywhere(recipe: &str, test: impl Fn(&mut World) -> Run) {
    let (mut outputs, mut keys) = (BTreeSet::new(), BTreeMap::new());
    on_each(&MACHINES, recipe, |world, machine| {
        let steps = test(world).steps();
        let all = |field| Vec::from_iter(steps.iter().map(|step| step[field].to_string()));
        outputs.insert(all("output"));
        let is_sandboxed = matches!(machine, Root | UserWithOneId);
        assert_eq!(*keys.entry(is_sandboxed).or_insert_with(|| all("key")), all("key"));
        world.mlb("cache verify").exits(0);
        assert_eq!(world.sh("ls ../store/tmp; ls ../own/mlb 2> /dev/null || true"), "");
    });
    assert!(outputs.len() <= 1, "{outputs:#?}");
}

#[test]
fn a_step_has_its_own_variables_and_empty_folders() {
    let recipe = r#"[step.a]
env = { OWN = "a b" }
pass_env = ["PASSED"]
run = '''
echo $out $OWN $PASSED ${PRIVATE-unset} $(umask) $SOURCE_DATE_EPOCH $LANG ${PATH%%:*} > $out/f
find . ~ ${TMPDIR:-/tmp} -mindepth 1 >> $out/f
read -r || echo no stdin >> $out/f
touch here ~/there $(mktemp)
'''"#;
    same_everywhere(recipe, |world| {
        let built = world.set("PASSED", "1").set("PRIVATE", "x").realise("");
        assert_eq!(
            built.file("a", "f"),
            "/mlb/a a b 1 unset 0022 315619200 C.UTF-8 /mlb/a/bin\nno stdin"
        );
        built
    });
}

#[test]
fn inputs_are_writable_and_layers_keep_what_they_do_not_change() {
    let recipe = r#"[source.code]
path = "code"
[step.base]
place = "/opt/env"
run = '''
mkdir -p $out/{bin,gone,closed,empty}; echo 'echo $0' > $out/bin/tool; chmod 700 $out/bin/tool; ln -s /nowhere $out/link
touch $out/{gone/a,closed/a,edited,touched}; mkfifo $out/pipe; ln $out/edited $out/twin; chmod 0 $out/closed/a; chmod 555 $out/closed
'''
[step.layer]
extends = "base"
inputs = ["code"]
exclude = ["*.o"]
run = 'rm -r gone /mlb/code/file; echo new >> edited; : >> touched; touch a.o; tool > /mlb/base/ran'
[step.user]
inputs = ["layer"]
workdir = "code"
run = 'stat -c "%n %Y" /opt/env/{edited,touched,twin} > $out/f; cat file /mlb/layer/ran >> $out/f; rm -r /opt/env/*'
"#;
    same_everywhere(recipe, |world| {
        world.write("code/file", "pristine\n");
        let built = world.realise("");
        let expected = "/opt/env/edited 315619202\n/opt/env/touched 315619200\n/opt/env/twin 315619200\npristine\n/opt/env/bin/tool";
        assert_eq!(built.file("user", "f"), expected);
        assert_eq!(
            built.names("layer"),
            "bin/ bin/tool closed/ closed/a edited empty/ link pipe ran touched twin"
        );
        built
    });
}

#[test]
fn declared_tools_run_and_so_does_an_undeclared_compiler() {
    if !has(&["gcc"]) {
        return;
    }
    let recipe = "[step.a]\ntools = ['./loose']\nrun = 'loose > $out/f; command -v loose >> $out/f'\n\
                  [step.b]\nrun = 'gcc --version'\n";
    same_everywhere(recipe, |world| {
        world.write_script("loose", "echo ran");
        world.realise("b");
        let built = world.realise("a");
        assert_eq!(built.file("a", "f"), "ran\n/mlb/.tools/loose");
        built
    });
}

#[test]
fn secrets_reach_the_step_and_do_not_stay() {
    let recipe = "[step.a]\nsecrets = ['TOKEN', '~/key']\nrun = 'echo $TOKEN; cat /run/secrets/key; stat -c %a /run/secrets/key > $out/f'\n";
    same_everywhere(recipe, |world| {
        world.write("../home/key", "s3cr3t-in-a-file\n");
        let built = world.set("TOKEN", "s3cr3t-t0ken").realise("");
        assert_eq!(world.mlb("log a").stdout, "***\n***\n");
        assert_eq!(built.file("a", "f"), "400");
        assert!(!world.holds_text("../store", "s3cr3t") && !world.holds_text("../own", "s3cr3t"));
        built
    });
}

#[test]
fn each_attempt_starts_clean_and_a_failure_has_no_result() {
    let recipe = "[step.a]\nretries = 1\nrun = 'ls -A $out ~ | grep -c left || :; touch $out/left ~/left; exit 3'\n\
                  [step.slow]\ntimeout = '1s'\nrun = 'sleep 1000'\n";
    on_each(&MACHINES, recipe, |world, _| {
        world.mlb("realise -k").exits(1).says("exit status 3").says("timed out");
        let log = world.mlb("log a").stdout;
        assert!(log.starts_with("0\n") && log.ends_with("\n0\n"), "{log}");
        world.realise("--dry-run").has("a=missing slow=missing");
    });
}

#[test]
fn no_process_outlives_its_step_or_mlb() {
    let recipe = r#"[step.a]
network = true
pass_env = ["GATE"]
run = 'touch $out/partial; eval "$GATE"; (setsid sleep 1000 &); $answer'"#;
    on_each(&MACHINES, recipe, |world, _| {
        let gate = Gate::new(world);
        let mut mlb = world.start("realise");
        let mut waiter = gate.next();
        waiter.tell("sleep 1000");
        mlb.kill().and_then(|()| mlb.wait()).unwrap();
        waiter.await_death();

        let mut mlb = world.start("realise");
        let mut waiter = gate.next();
        waiter.tell("true");
        waiter.await_death();
        assert!(eventually(|| mlb.try_wait().unwrap()).success());
    });
}
