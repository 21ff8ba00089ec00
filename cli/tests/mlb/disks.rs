//! Disks that are full, read-only or damaged, and processes that may open few files.

use std::fs;

use mlb_testkit::{Dice, effort, tell};

use crate::servers::{Web, serve};
use crate::support::{Contents, Run, World, describe, has, without_times};

const RECIPE: &str = "[source.code]\npath = 'src'\n\
    [step.a]\ninputs = ['code']\nrun = 'echo making; cp /mlb/code/f $out; mkdir $out/d; seq 20000 > $out/d/big'\n\
    [step.b]\nextends = 'a'\nrun = 'seq 9000 >> $out/f'\n";

/// A world whose remote `../full` has everything, and the right output.
fn prepared() -> (World, Contents) {
    let world = World::new(RECIPE);
    world.write("src/f", "text\n");
    let expected =
        describe(&world.realise("--store ../reference --push --remote ../full").path("b"));
    (world, expected)
}

/// Checks that a run has succeeded, or says what stopped it and what to do. Gives whether it
/// failed.
#[track_caller]
fn ended_well(run: &Run, cause: &str, remedy: &str) -> bool {
    let is_explained = run.stderr.contains(cause)
        && (run.stderr.contains(remedy) || run.stderr.contains("its script ended"));
    assert!(
        !run.stderr.contains("panicked")
            && (run.status == Some(0) || (matches!(run.status, Some(1 | 2)) && is_explained)),
        "{run:#?}"
    );
    run.stderr.contains(cause)
}

/// Runs a call while `../disk` is a tmpfs with these options, then lifts them and runs `after`.
fn on_small_disk(world: &World, before: &str, options: &str, call: &str, after: &str) -> Run {
    let script = format!(
        "set -e; mkdir -p ../disk; mount -t tmpfs disk ../disk; ({before}) > /dev/null 2>&1; mount -o remount,{options} ../disk\n\
         status=0; $MLB {call} || status=$?\n\
         mount -o remount,rw,size=64m,nr_inodes=100000 ../disk; ({after}) > ../after 2>&1 || {{ cat ../after; exit 99; }}; exit $status"
    );
    Run::of(world.command("unshare").args(["-rm", "bash", "-c", &script]).spawn().unwrap())
}

#[test]
fn a_disk_that_fills_at_any_moment_loses_nothing_and_needs_no_repair() {
    if !has(&["unshare", "mount"]) {
        return;
    }
    let (world, expected) = prepared();
    let mend_store = "$MLB cache verify --store ../disk/s && $MLB realise --store ../disk/s -o ../copy && ! ls ../disk/s/tmp/*";
    let mend_remote = "$MLB cache push --store ../reference --remote ../disk && $MLB cache verify --remote ../disk && \
                       $MLB realise --no-build --store ../disk/s --remote ../disk -o ../copy";
    let mut failures = 0;
    for (call, after) in [
        ("realise --store ../disk/s", mend_store),
        ("realise --store ../disk/s --no-build --remote ../full", mend_store),
        ("cache push --store ../reference --remote ../disk", mend_remote),
    ] {
        // The disk grows from run to run, so that it fills up at another write each time.
        for (limit, unit) in [("size", 4096), ("nr_inodes", 1)] {
            let mut dice = Dice::new(failures);
            let mut amount = 1;
            loop {
                let run = on_small_disk(
                    &world,
                    "true",
                    &format!("{limit}={}", amount * unit),
                    call,
                    after,
                );
                let has_failed = ended_well(&run, "No space left", "make room");
                let copy = without_times(&describe(&world.path("../copy")));
                assert!(copy == without_times(&expected), "{call}, {limit} {amount}");
                if !has_failed {
                    assert!(amount > 1);
                    break;
                }
                (failures, amount) = (failures + 1, amount + effort(8 + dice.below(20), 1));
            }
        }
    }
    tell(format_args!("{failures} runs on a full disk"));
}

#[test]
fn a_full_store_can_be_collected_and_a_read_only_one_says_so() {
    if !has(&["unshare", "mount"]) {
        return;
    }
    let (mut world, _) = prepared();
    let store = world.path("../disk/s");
    world.set("MLB_STORE", store);
    let fill =
        "$MLB realise; mount -o remount,size=8m ../disk; cat /dev/zero > ../disk/filler || true";
    on_small_disk(
        &world,
        fill,
        "rw",
        "cache gc --max-size 0",
        "$MLB cache verify && ! ls ../disk/s/trees/*",
    )
    .exits(0);
    for call in ["realise", "realise --rebuild", "cache gc --max-size 0", "cache verify --repair"] {
        let run = on_small_disk(
            &world,
            "$MLB realise",
            "ro",
            call,
            "$MLB cache verify && $MLB realise --no-build",
        );
        assert!(ended_well(&run, "Read-only", "must be able to write"), "{call}");
    }
}

#[test]
fn too_few_file_descriptors_give_an_error_and_harm_nothing() {
    let (world, expected) = prepared();
    let mut failures = 0;
    for call in [
        "realise --push --remote ../remote",
        "realise --remote ../full",
        "cache gc --max-age 1h",
        "cache verify --repair",
    ] {
        let is_tidying = call.starts_with("cache");
        for limit in (4..).step_by(effort(3, 1)) {
            world.sh(if is_tidying { "true" } else { "rm -rf ../store ../remote" });
            let script = format!("ulimit -n {limit}; exec $MLB {call}");
            let run = Run::of(world.command("bash").args(["-c", &script]).spawn().unwrap());
            let has_failed = ended_well(&run, "Too many open files", "ulimit -n");
            world.mlb("cache verify").exits(0);
            let after = world.realise(if is_tidying { "--no-build" } else { "" });
            assert!(describe(&after.path("b")) == expected, "{script}");
            if !has_failed {
                break;
            }
            failures += 1;
        }
    }
    assert!(failures > 0);
    tell(format_args!("{failures} runs out of descriptors"));
}

#[test]
fn no_damage_to_the_index_changes_an_answer() {
    let (world, _) = prepared();
    world.realise("");
    let counts = || {
        // sled, the index's database, trusts the lengths that it reads from a damaged file.
        let stats = world.sh("ulimit -d 1000000; timeout 60 $MLB cache stats --json");
        let tier = serde_json::from_str::<serde_json::Value>(&stats).unwrap()["tiers"][0].take();
        ["results", "trees", "bytes"].map(|field| tier[field].clone())
    };
    let (expected, mut dice) = (counts(), Dice::new(0));
    for _ in 0..effort(25, 500) {
        world.realise("").has("a=local b=local");
        let files = world.sh("find ../store/index -type f | sort");
        let file = world.path(dice.pick::<&str>(&files.lines().collect::<Vec<_>>()));
        let mut bytes = fs::read(&file).unwrap();
        let used = bytes.iter().rposition(|byte| *byte != 0).unwrap_or(0);
        let (at, len) = (dice.below(used), *dice.pick(&[1, 8, 500]));
        match dice.below(4) {
            0 => bytes.truncate(at),
            1 => bytes = dice.bytes(bytes.len()),
            _ => bytes.iter_mut().skip(at).zip(dice.bytes(len)).for_each(|(old, new)| *old = new),
        }
        if dice.one_in(8) { fs::remove_file(file) } else { fs::write(file, bytes) }.unwrap();
        assert_eq!(counts(), expected);
    }
    world.mlb("cache gc --max-age 1h").exits(0);
    world.realise("").has("a=local b=local");
}

#[test]
fn a_changed_file_anywhere_in_the_store_is_never_used() {
    let (mut world, expected) = prepared();
    let mut dice = Dice::new(0);
    world.realise("");
    let files = world.sh("cd ../store; find results listings trees objects sources journal -type f -size +0 -printf '%h\\n' | sort -u");
    for (number, folder) in files.lines().enumerate() {
        world.use_store(&format!("store{number}")).realise("");
        let found = world
            .sh(&format!("find ../store{number}/{folder} -maxdepth 1 -type f -size +0 | sort"));
        for file in found.lines().map(|file| world.path(file)).filter(|file| file.exists()) {
            let (mut bytes, time) =
                (fs::read(&file).unwrap(), file.metadata().unwrap().modified().unwrap());
            let at = dice.below(bytes.len());
            bytes[at] ^= 1;
            // The kernel updates a file's change time only once per clock tick.
            std::thread::sleep(std::time::Duration::from_millis(20));
            fs::write(&file, bytes).unwrap();
            fs::File::open(&file).unwrap().set_modified(time).unwrap();
            for call in ["b", "b --rebuild"] {
                assert!(describe(&world.realise(call).path("b")) == expected, "{file:?}");
            }
        }
    }
}

#[test]
fn linking_a_large_tree_again_hides_no_edit() {
    let world = World::new(
        "[params]\nn = 1\n[step.a]\nrun = 'truncate -s 20M $out/f'\n[step.b]\nextends = 'a'\nenv = { N = '${{ n }}' }\nrun = 'echo $N > $out/n'\n",
    );
    let first = world.realise("b").path("b");
    world.realise("b -p n=2");
    world.realise("b").has("a=local b=local");
    world.sh(&format!(
        "sleep 0.02; cd {}; touch -r f ~/time; echo 1<> f; touch -r ~/time f",
        first.display()
    ));
    let run = world.realise("b -p n=3").has("a=built b=built");
    for run in [run, world.realise("b"), world.realise("b -p n=2")] {
        assert!(fs::read(run.path("b").join("f")).unwrap() == vec![0; 20 << 20]);
    }
}

#[test]
fn an_edit_during_a_download_is_not_sealed_in() {
    let mut world = World::new(
        "[step.a]\nrun = 'truncate -s 20M $out/f'\n[step.b]\nextends = 'a'\nrun = 'seq 99999 > $out/n'\n",
    );
    world.realise("--push --remote ../remote");
    let file = world.use_store("second").realise("a --remote ../remote").path("a").join("f");
    let folder = world.path("../remote");
    let web = Web::new(move |request| {
        if request.path.contains("/packs/") {
            std::thread::sleep(std::time::Duration::from_millis(150));
            let mut file = fs::OpenOptions::new().write(true).open(&file).unwrap();
            let time = file.metadata().unwrap().modified().unwrap();
            std::io::Write::write_all(&mut file, b"edit").unwrap();
            file.set_modified(time).unwrap();
        }
        serve(&folder, request)
    });
    world.mlb(&format!("realise b --remote {}", web.url)).exits(1).says("changed");
    let run = world.realise("a b");
    assert!(
        ["a", "b"]
            .iter()
            .all(|step| fs::read(run.path(step).join("f")).unwrap() == vec![0; 20 << 20])
    );
}
