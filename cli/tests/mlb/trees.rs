use std::os::unix::fs::MetadataExt;

use crate::support::{World, as_each_user, describe, has, without_times};

const EPOCH: i64 = 315_619_200;
const YEAR_2100: i64 = 4_102_444_800;

#[test]
fn every_kind_of_entry_survives_a_round_trip() {
    let recipe = r#"[step.a]
run = '''
cd $out
echo plain > plain; echo same > same1; echo same > same2; ln plain hard; : > empty
echo 'echo hi' > run; chmod 4700 run; echo closed > closed; chmod 0 closed
ln -s nowhere dangling; ln -s /etc/passwd absolute; ln -s ./deep//er/ relative
mkdir -p deep/er/empty locked; touch locked/in; chmod 0555 locked; mkfifo fifo
touch $'new\nline' $'\xff' 'sp ace' 名前; touch -d '+10 years' ahead
'''"#;
    as_each_user(recipe, |world| {
        let built = describe(&world.realise("--push --remote ../remote").path("a"));
        let summary = |name: &str| (built[name].0, built[name].1);
        assert_eq!([summary("plain"), summary("closed")], [(0o644, EPOCH); 2]);
        assert_eq!(
            [summary("run"), summary("locked/"), summary("deep/er/empty/")],
            [(0o755, EPOCH); 3]
        );
        assert_eq!(summary("ahead"), (0o644, YEAR_2100));
        assert_eq!(built["relative"].2, b"./deep//er/");

        let pulled = world
            .use_store("second")
            .realise("--remote ../remote -o ../copy")
            .has("a=remote")
            .path("a");
        assert_eq!(describe(&pulled), built);
        let inode = |name| pulled.join(name).metadata().unwrap().ino();
        assert!(inode("same1") != inode("same2") && inode("plain") != inode("hard"));
        assert_eq!(without_times(&describe(&world.path("../copy"))), without_times(&built));
        assert_eq!(world.sh("find ../store/tmp ../second/tmp ../store/locks -mindepth 1"), "");
    });
}

#[test]
fn a_failed_step_with_closed_folders_leaves_nothing_behind() {
    let recipe =
        "[step.a]\nrun = 'mkdir -p $out/d/e /tmp/d/e; chmod 0 $out/d; chmod 555 /tmp/d; exit 1'\n";
    as_each_user(recipe, |world| {
        world.mlb("realise").exits(1);
        assert_eq!(world.sh("ls -A ../store/tmp"), "");
    });
}

#[test]
fn a_layer_changes_only_what_its_step_changed() {
    let recipe = r#"[step.base]
run = 'cd $out; mkdir -p gone/x remade kept; touch kept/f remade/old opened touched changed removed x.log now_dir; touch -d "+5 years" ahead'
[step.layer]
extends = "base"
exclude = ["*.log"]
run = '''
[ $PWD = /mlb/base ] && [ $out = /mlb/base ]
rm -r gone removed remade now_dir; mkdir remade now_dir; touch remade/new touched y.log
: >> opened; echo more >> changed
'''
[step.top]
extends = "layer"
run = 'touch last'
[step.user]
inputs = ["base", "top"]
run = 'ls /mlb/base/last /mlb/top/last'
"#;
    as_each_user(recipe, |world| {
        let run = world.realise("user base top");
        assert_eq!(
            run.names("top"),
            "ahead changed kept/ kept/f last now_dir/ opened remade/ remade/new touched"
        );
        let top = describe(&run.path("top"));
        let times = ["kept/", "kept/f", "opened", "touched", "changed", "remade/new", "last"]
            .map(|name| top[name].1 - EPOCH);
        assert_eq!((times, top["ahead"].1), ([0, 0, 0, 2, 2, 2, 4], YEAR_2100));
        assert_eq!(run.file("base", "changed"), "");
    });
}

#[test]
fn bytecode_stays_valid_and_stale_bytecode_stays_stale() {
    if !has(&["python3"]) {
        return;
    }
    let recipe = r#"[defaults]
tools = ["python3"]
[step.lib]
run = '''
cd $out; for name in hashed timed imported; do echo "v = 1" > $name.py; done
python3 -m compileall -q hashed.py
python3 -m compileall -q --invalidation-mode timestamp timed.py
python3 -c "import imported"
'''
[step.layer]
extends = "lib"
run = 'echo "v = 1" > added.py; python3 -c "import added"'
[step.patched]
inputs = ["lib"]
run = 'cp -a /mlb/lib/. $out; echo "v = 2" > $out/timed.py'
[step.use]
inputs = ["layer", "patched"]
run = '''
cd /mlb/layer; python3 -v -c "import hashed, timed, imported, added" 2>&1 | grep -c "/mlb/lib/.*pyc matches" > $out/reused
cd /mlb/patched; python3 -c "import timed; print(timed.v)" > $out/v
'''
"#;
    let mut world = World::new(recipe);
    world.realise("layer patched --push --remote ../remote");
    let run = world
        .use_store("second")
        .realise("use --remote ../remote")
        .has("lib=remote layer=remote patched=remote use=built");
    assert_eq!([run.file("use", "reused"), run.file("use", "v")], ["4", "2"]);
}

#[test]
fn a_script_that_names_its_own_place_runs_from_any_store() {
    let recipe = r#"[step.tool]
run = 'mkdir $out/bin; echo data > $out/data; printf "cat $out/data" > $out/bin/tool; chmod +x $out/bin/tool'
[step.use]
inputs = ["tool"]
run = 'tool > $out/f'
"#;
    let mut world = World::new(recipe);
    world.realise("tool --push --remote ../remote");
    let run = world.use_store("a:much, longer \\ path").realise("--remote ../remote");
    assert_eq!(run.has("tool=remote use=built").file("use", "f"), "data");
}

#[test]
fn runtime_trees_follow_their_user() {
    let recipe = r#"[step.python]
place = "/opt/python"
run = 'mkdir $out/bin; printf "echo one" > $out/bin/py; chmod +x $out/bin/py'
[step.venv]
runtime = ["python"]
run = 'ln -s /opt/python/bin/py $out/py'
[step.layer]
extends = "venv"
run = './py'
[step.use]
inputs = ["layer"]
run = '/mlb/venv/py > $out/f'
"#;
    let world = World::new(recipe);
    assert_eq!(world.realise("").file("use", "f"), "one");
    world.edit("mlb.toml", "echo one", "echo two");
    assert_eq!(world.realise("").file("use", "f"), "two");
}

#[test]
fn a_copy_is_independent_and_replaces_only_what_mlb_wrote() {
    let recipe = "[step.a]\nrun = 'echo a > $out/f'\n[step.b]\ninputs = ['a']\nrun = 'echo more >> /mlb/a/f; cp /mlb/a/f $out'\n";
    as_each_user(recipe, |world| {
        world.realise("a -o out");
        world.sh("echo edit >> out/f; mkdir -m 555 out/extra");
        world.realise("a b -o out");
        assert_eq!(world.sh("ls out; cat out/a/f out/b/f"), "a\nb\nextra\nf\na\na\nmore\n");
        world.mlb("cache verify").exits(0);

        world.sh("mkdir mine; echo precious > mine/f");
        for folder in ["mine", "mine/f", "../store/trees/x"] {
            world.mlb(&format!("realise a -o {folder}")).exits(2);
        }
        assert_eq!(world.read("mine/f"), "precious\n");
    });
}
