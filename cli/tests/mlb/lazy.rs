//! `--lazy`: steps and commands start before their inputs are downloaded.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use mlb_testkit::effort;

use crate::machines::Machine::{Container, Root, UserWithOneId, UserWithSubuids};
use crate::machines::on_each;
use crate::oci::busybox;
use crate::support::{Gate, Run, World, describe, eventually, skip};

pub(crate) const MB: u64 = 1 << 20;
/// `data` has 44 MB that do not compress, of which `reader` needs two frames, and may get two beside them.
pub(crate) const RECIPE: &str = r#"[params]
n = 0
[step.data]
run = '''cd $out; mkdir -p a/empty bin; echo small > a/small; ln -s a/small link; : > nothing
printf '#!/bin/sh\necho ran' > bin/program; chmod +x bin/program
head -c 40M /dev/urandom > large; head -c 4M /dev/urandom > other'''
[step.reader]
inputs = ["data"]
env = { N = "${{ n }}" }
run = '''cd /mlb/data; { program; cat link nothing; find . -printf '%p %y %m %U %T@ %l\n' | sort
find . -printf '%i\n' | awk '{ printf "%.0f\n", $1 }' | sort -u | wc -l
du -sx --apparent-size bin
dd if=large bs=1000 skip=20000 count=300 status=none | cksum; } > $out/seen; echo x >> a/small'''
[step.careless]
inputs = ["data"]
network = true
pass_env = ["GATE"]
env = { N = "${{ n }}" }
run = 'eval "${GATE:-}"; cksum < /mlb/data/large > $out/sum || echo went on'
[step.extended]
extends = "data"
run = 'cd $out; echo more >> a/small; rm other'
"#;

pub(crate) fn has_fuse() -> bool {
    let can_open = fs::File::options().read(true).write(true).open("/dev/fuse").is_ok();
    if !can_open {
        skip("/dev/fuse cannot be opened");
    }
    can_open
}

/// Pushes `data`, and goes on with an empty store.
fn push(world: &mut World, target: &str) {
    world.set("MLB_REMOTES", world.path("../remote"));
    world.realise(&format!("{target} --push"));
    world.use_store("empty");
}

fn pushed() -> Option<World> {
    let mut world = has_fuse().then(|| World::new(RECIPE))?;
    push(&mut world, "data");
    Some(world)
}

fn downloaded(run: &Run) -> u64 {
    run.transfer("bytes_down")
}

#[test]
fn a_step_fetches_what_it_reads_and_a_full_pull_only_the_rest() {
    on_each(&[Root, UserWithSubuids], RECIPE, |world, _| {
        if !has_fuse() {
            return;
        }
        push(world, "data");
        let first =
            world.realise("reader --lazy").never_says("warning").has("data=remote reader=built");
        assert!((4 * MB..18 * MB).contains(&downloaded(&first)), "{first:#?}");
        assert!(first.step("data").get("path").is_none());
        assert!(downloaded(&world.realise("reader --lazy -p n=1")) < MB);
        let run = world.mlb("run data --lazy -- program").exits(0);
        assert_eq!(run.stdout, "ran\n");
        world.mlb("shell reader --lazy -- test -s /mlb/data/other").exits(0);

        let whole = world.realise("data");
        assert!(downloaded(&whole) + downloaded(&first) < 45 * MB, "{whole:#?}");
        assert_eq!(world.sh("find ../empty/upstream -type f -size +1M; ls ../empty/tmp"), "");
        let built = world.use_store("store").realise("data reader");
        assert!(describe(&whole.path("data")) == describe(&built.path("data")));
        assert_eq!(first.step("reader")["output"], built.step("reader")["output"]);
    });
}

#[test]
fn a_step_extends_a_lazy_tree_and_pushes_its_change_without_the_rest() {
    let Some(mut world) = pushed() else { return };
    world.use_store("later").realise("extended --lazy --no-download");
    let later = world.mlb("cache push extended --json").exits(0).never_says("warning");
    assert!(
        (1000..MB).contains(&later.transfer("bytes_up")) && downloaded(&later) < MB,
        "{later:#?}"
    );
    world.mlb("cache evict extended --remote ../remote").exits(0);
    let built = world
        .use_store("empty")
        .realise("extended --lazy --no-download --push")
        .has("data=remote extended=built");
    assert!(downloaded(&built) < 6 * MB && built.transfer("bytes_up") < MB, "{built:#?}");
    world.mlb("cache verify").exits(0);
    let here = world.realise("extended").has("data=local extended=remote").path("extended");
    let there = world.use_store("third").realise("extended --no-build").path("extended");
    assert!(describe(&here) == describe(&there));
    assert_eq!(fs::read_to_string(here.join("a/small")).unwrap(), "small\nmore\n");
}

#[test]
fn an_image_is_read_lazily_with_its_owners() {
    let recipe = r#"[source.base]
image = 'oci:../base'
[step.image]
extends = "base"
run = 'cd /home/app; head -c 30000000 /dev/urandom > large; echo a > a; ln a b; chown app:staff a; chmod 4750 a'
[step.top]
extends = "image"
user = "app"
run = '''cd; echo $(stat -c '%u:%g %a' . a large /etc/shadow; test a -ef b && cat b; ls -a /tmp /dev/null) > seen; echo b >> a'''
"#;
    on_each(&[Root, UserWithSubuids], recipe, |world, machine| {
        if !(has_fuse() && busybox(world)) {
            return;
        }
        push(world, "image");
        let expected = world.use_store("store").realise("top");
        assert!(
            expected
                .file("top", "home/app/seen")
                .starts_with("1000:100 750 1000:50 4750 0:0 644 0:42 640 a")
        );
        for subuids in ["1", "0"].iter().take(if machine == Root { 1 } else { 2 }) {
            world.use_store(&format!("lazy{subuids}")).set("MLB_SUBUIDS", subuids);
            let lazy = world.realise("top --lazy --no-download").never_says("warning");
            assert_eq!(lazy.step("top")["output"], expected.step("top")["output"]);
            assert!(downloaded(&lazy) < 12 * MB, "{lazy:#?}");
            assert_eq!(world.mlb("run top --lazy -- cat /home/app/a").exits(0).stdout, "a\nb\n");
        }
    });
}

#[test]
fn without_fuse_it_says_so_once_and_downloads_in_full() {
    let is_open_to_all = fs::metadata("/dev/fuse").is_ok_and(|it| it.mode() & 6 == 6);
    let machines = [Container, UserWithOneId];
    on_each(&machines[..if is_open_to_all { 1 } else { 2 }], RECIPE, |world, _| {
        push(world, "data");
        let run = world.realise("reader extended --lazy");
        assert_eq!(run.stderr.matches("downloaded in full").count(), 1, "{run:#?}");
        assert!(run.path("data").join("large").exists());
    });
}

fn largest_pack(world: &World) -> String {
    world.sh("ls -S ../remote/v1/packs/*/* | head -1").trim().into()
}

#[test]
fn wrong_bytes_never_reach_a_program() {
    let Some(mut world) = pushed() else { return };
    let sum = world.realise("careless --lazy").file("careless", "sum");
    let spoil = |path: &str| {
        let file = fs::File::options().write(true).open(world.path(path)).unwrap();
        file.write_all_at(b"spoilt", 3 * MB).unwrap();
    };
    // What was kept is checked too, and fetched again.
    world.sh("ls ../empty/upstream/frames-*/*").lines().take(2).for_each(spoil);
    assert_eq!(world.realise("careless --lazy -p n=1").file("careless", "sum"), sum);
    world.sh("ls ../empty/upstream/frames-*/*").lines().take(2).for_each(spoil);
    assert_eq!(world.realise("data careless -p n=2").file("careless", "sum"), sum);

    world.sh("cp -a ../remote ../mirror");
    let pack = largest_pack(&world);
    spoil(&pack);
    let name = pack.rsplit('/').next().unwrap();
    let failed = world.use_store("second").mlb("realise careless --lazy").exits(1);
    failed.says("/mlb/data/large").says(name).never_says("went on");
    assert_eq!(world.mlb("realise careless --no-build").status.map(|it| it != 0), Some(true));
    let command = world
        .use_store("third")
        .with_script("run data --lazy", "cat /mlb/data/large > /dev/null || :")
        .output();
    assert!(!command.as_ref().unwrap().status.success(), "{command:?}");

    let remotes = "--remote ../remote --remote ../mirror";
    let mended = world.use_store("fourth").realise(&format!("careless --lazy {remotes}"));
    assert_eq!(mended.file("careless", "sum"), sum);
}

#[test]
fn an_object_that_is_lost_during_a_step_fails_it_by_name_and_one_lost_before_is_built_again() {
    let Some(mut world) = pushed() else { return };
    let gate = Gate::new(&mut world);
    let child = world.start("realise careless --lazy");
    let (step, pack) = (gate.next(), largest_pack(&world));
    world.sh(&format!("rm {pack}"));
    step.answer("");
    Run::of(child)
        .exits(1)
        .says(pack.rsplit('/').next().unwrap())
        .says("is missing")
        .never_says("went on");
    world.realise("reader --lazy").has("data=built reader=built");
}

#[test]
fn what_one_machine_has_read_the_next_fetches_ahead() {
    let Some(mut world) = pushed() else { return };
    world.realise("careless --lazy --push");
    let gate = Gate::new(&mut world);
    let child = world.use_store("next").start("realise careless --lazy -p n=1");
    let step = gate.next();
    let frames =
        || world.sh("ls ../next/upstream/frames-*/[0-9]* 2>/dev/null || :").lines().count();
    eventually(|| (frames() >= 10).then_some(()));
    world.sh("rm -r ../remote/v1/packs");
    step.answer("");
    Run::of(child).exits(0);
}

#[test]
fn many_runs_read_and_extend_one_lazy_tree_beside_the_collector() {
    let Some(world) = pushed() else { return };
    let calls =
        (0..effort(4, 40)).map(|n| format!("realise careless extended --lazy --json -p n={n}"));
    let is_over = AtomicBool::new(false);
    let runs = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                world.mlb("cache gc --max-size 0").exits(0);
            }
        });
        let start = |(n, call): (usize, String)| {
            world.start(&if n % 2 == 0 { call + " --no-download" } else { call })
        };
        let children = Vec::from_iter(calls.enumerate().map(start));
        let runs = Vec::from_iter(children.into_iter().map(Run::of));
        is_over.store(true, SeqCst);
        runs
    });
    let outputs = runs
        .into_iter()
        .map(|run| run.exits(0))
        .map(|run| ["careless", "extended"].map(|it| run.step(it)["output"].clone()));
    let outputs = Vec::from_iter(outputs);
    assert!(outputs.iter().all(|it| *it == outputs[0]), "{outputs:?}");
    world.mlb("cache verify").exits(0);
}

#[test]
fn a_failed_step_can_be_entered_with_the_inputs_that_it_read_lazily() {
    let Some(world) = pushed() else { return };
    world.edit("mlb.toml", "echo x >> a/small", "echo x >> a/small; false");
    world.mlb("realise reader --lazy").exits(1);
    let shell =
        world.mlb("shell --failed --lazy -- cat /mlb/data/link /mlb/data/bin/program").exits(0);
    assert_eq!(shell.stdout, "small\nx\n#!/bin/sh\necho ran");
    assert!(!world.path("../empty/trees").exists());
}

#[test]
fn a_file_that_the_store_has_with_other_metadata_is_not_fetched() {
    let Some(world) = pushed() else { return };
    let copy = "[step.copy]\ninputs = ['data']\nrun = 'install /mlb/data/large $out'\n";
    world.write("mlb.toml", format!("{RECIPE}{copy}"));
    world.realise("copy --lazy");
    world.sh("rm -r ../empty/upstream");
    assert!(downloaded(&world.realise("careless --lazy")) < MB);
}
