//! mlb is killed at each named point between two writes, and at random moments.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::time::Instant;

use mlb_testkit::{Dice, effort, tell};

use crate::support::{Contents, Run, World, describe, eventually, has, skip, without_times};

/// `big` takes several frames, and shares only some with `layer`, so that its pack gets rewritten.
/// It has enough files for the manifest of `layer` to be a delta. `thin` is a layer over `wide`.
const RECIPE: &str = r#"
[source.code]
path = "src"
[source.blob]
url = "URL"
[step.big]
inputs = ["code", "blob"]
run = '''echo making; cp /mlb/code/f /mlb/blob/blob $out; mkdir $out/d; ln -s f $out/link; touch $out/{1..40}
for n in 1 2 3; do printf "%4000000s" $n | cat /mlb/blob/blob - | tr 0-9 $n-90-$n > $out/d/$n; done'''
[step.layer]
extends = "big"
run = 'echo more >> $out/f; rm $out/d/[23]'
[step.wide]
run = 'cd $out; printf "%9000000s" > large; echo small > f; mkdir d; cd d; seq 1000 | xargs ln -s -t .'
[step.thin]
extends = "wide"
run = 'cd $out; echo more >> f; rm d/1'
[step.cached]
caches = ["bazel", "folder"]
run = '''echo kept > /mlb/.cache/folder/f
curl -sSf -T /mlb/.cache/folder/f $(grep -o 'http:[^ ]*' <<< $MLB_BAZEL_FLAGS)/ac/$(printf %064d 1); echo made > $out/f'''
[step.fails]
cache = false
run = 'echo half > $out/f; false'
"#;
const PUSHED: &str = "$MLB realise layer --push --remote ../remote";

struct Scenario {
    /// A script that runs once. Each crash starts from a copy of what it left.
    before: String,
    call: &'static str,
}

fn scenarios() -> Vec<Scenario> {
    let scenario = |before: &str, call| Scenario { before: before.replace("PUSHED", PUSHED), call };
    vec![
        scenario(
            "$MLB realise wide --push --remote ../remote; rm -r ../store",
            "realise thin --lazy --remote ../remote",
        ),
        scenario("", "realise layer -o ../copy"),
        scenario(
            "d=$($MLB realise layer -o ../copy); touch $d/stray",
            "realise layer fails -o ../copy -k",
        ),
        scenario("$MLB realise layer", "cache push layer --remote ../remote"),
        scenario("PUSHED; rm -r ../store", "cache pull layer --remote ../remote"),
        scenario("", "realise cached --push --remote ../remote"),
        scenario("$MLB realise layer", "export layer --to oci:../exported"),
        scenario("$MLB realise layer cached", "cache gc --max-size 0"),
        scenario(
            "PUSHED; $MLB cache evict big --remote ../remote",
            "cache gc --grace 0s --remote ../remote",
        ),
    ]
}

struct Stage {
    world: World,
    call: &'static str,
    expected: Contents,
    /// The sandboxes' helpers run this copy of the binary too, and nothing else does.
    binary: std::path::PathBuf,
}

impl Stage {
    fn new(scenario: &Scenario) -> Self {
        let mut world = World::new("");
        let binary = world.use_own_binary();
        world.write(
            "mlb.toml",
            RECIPE.replace("URL", &format!("file://{}", world.path("../blob").display())),
        );
        world.write("../blob", Dice::new(0).bytes(50_000));
        world.write("src/f", "text\n");
        let expected = describe(&world.realise("layer --store ../reference").path("layer"));
        world.sh(&format!("rm mlb.lock; mkdir ../remote\n{}\ncd ..; tar cf before.tar --format=posix $(ls -d project store remote copy)", scenario.before));
        Self { world, call: scenario.call, expected, binary }
    }

    fn reset(&self) {
        self.world.sh("cd ..; chmod -Rf u+rwX store || true; rm -rf project store remote copy exported; tar xf before.tar");
    }

    fn check_recovery(&mut self, what: &str) {
        let world = &mut self.world;
        let run = |call: &str| {
            let run = world.mlb(call);
            assert!(
                run.status == Some(0) && !run.stderr.contains("damaged"),
                "after {what} in `{}`, `{call}` gave {run:#?}",
                self.call
            );
            run
        };
        eventually(|| (!is_running(&self.binary)).then_some(()));
        // That scenario starts from an edited checkout.
        if !self.call.contains("fails") {
            run("cache verify");
        }
        run("cache verify --remote ../remote");
        let path = run("realise layer --json -o ../copy --push --remote ../remote").path("layer");
        assert!(describe(&path) == self.expected, "{what}");
        let copy = describe(&world.path("../copy"));
        assert!(without_times(&copy) == without_times(&self.expected), "{what}");
        let pulled = run("realise layer --json --no-build --store ../cold --remote ../remote");
        assert!(describe(&pulled.path("layer")) == self.expected, "{what}");
        if self.call.contains("thin") {
            let thin = run(&format!("{} --json", self.call));
            assert!(
                thin.file("thin", "f") == "small\nmore"
                    && !thin.path("thin").join("d/1").is_symlink(),
                "{what}"
            );
        } else if self.call.contains("cached") {
            assert_eq!(run(&format!("{} --rebuild --json", self.call)).file("cached", "f"), "made");
        } else if self.call.starts_with("export") {
            run(self.call);
            assert_eq!(world.sh("find ../exported -name '.mlb*' -size +0"), "", "{what}");
        }
        run("cache gc");
        run("cache verify");

        let litter = world.sh(
            "cd ..; rm -r cold; find store/tmp store/locks -mindepth 1; find store project -maxdepth 1 -name '.mlb*.*'",
        );
        assert_eq!(litter, "", "after {what} in `{}`", self.call);
        // A writer's temporary file on a folder remote may be in use for a day.
        if !world
            .sh("find ../remote -name '*#*' -print -exec touch -d '2 days ago' {} +")
            .is_empty()
        {
            run("cache gc --remote ../remote");
            assert_eq!(world.sh("find ../remote -name '*#*'"), "", "{what}");
        }
        // The mounts in a sandbox disappear when its processes end.
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(!mounts.contains(world.path("../store").to_str().unwrap()), "{mounts}");
    }
}

fn is_running(binary: &Path) -> bool {
    let mut processes = fs::read_dir("/proc").unwrap().flatten();
    processes.any(|process| {
        fs::read_link(process.path().join("exe")).is_ok_and(|program| program == binary)
    })
}

/// The scenarios take turns at waiting for the disk and for grace periods.
fn in_each_scenario<T: Send>(test: impl Fn(usize, Stage) -> T + Sync) -> Vec<T> {
    let (scenarios, test) = (scenarios(), &test);
    std::thread::scope(|scope| {
        let numbered = scenarios.iter().enumerate();
        let threads: Vec<_> = numbered
            .map(|(number, scenario)| scope.spawn(move || test(number, Stage::new(scenario))))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn points_in_the_code(world: &World) -> BTreeSet<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().display();
    let found = world.sh(&format!(
        "grep -rhoP 'crash_point\\(\"\\K[^\"]+' '{root}'/{{store,fetchers,core}}/src"
    ));
    found.lines().map(String::from).collect()
}

#[test]
fn at_every_point_between_writes() {
    if !has(&["curl"]) {
        return;
    }
    if !cfg!(debug_assertions) {
        return skip("a release build has no crash points");
    }
    let crashes = in_each_scenario(|number, mut stage| {
        let log = stage.world.path("../points");
        stage.world.set("MLB_CRASH_LOG", log).mlb(stage.call);
        stage.world.env.remove("MLB_CRASH_LOG");
        let mut reached: BTreeMap<String, usize> = BTreeMap::new();
        stage
            .world
            .read("../points")
            .lines()
            .for_each(|name| *reached.entry(name.into()).or_default() += 1);

        let (mut dice, mut crashes) = (Dice::new(number), Vec::new());
        for (name, times) in reached {
            let one = 1 + dice.below(times);
            for nth in effort(one..=one, 1..=times) {
                stage.reset();
                let point = format!("{name}:{nth}");
                let run = stage.world.set("MLB_CRASH_AT", &point).mlb(stage.call);
                stage.world.env.remove("MLB_CRASH_AT");
                crashes.extend(run.status.is_none().then(|| name.clone()));
                stage.check_recovery(&point);
            }
        }
        crashes
    })
    .concat();
    let mut points = points_in_the_code(&World::new(""));
    points.retain(|point| !point.starts_with("lazy") || crate::lazy::has_fuse());
    tell(format_args!("{} crashes at {} points", crashes.len(), points.len()));
    assert_eq!(BTreeSet::from_iter(crashes), points);
}

#[test]
fn at_random_moments() {
    if !has(&["curl"]) {
        return;
    }
    let kills = in_each_scenario(|number, mut stage| {
        let (mut dice, mut kills, started) = (Dice::new(number), 0, Instant::now());
        stage.world.mlb(stage.call);
        let mut duration = started.elapsed();
        while kills < effort(2, 125) {
            stage.reset();
            let (mut mlb, moment) =
                (stage.world.start(stage.call), duration * dice.below(1100) as u32 / 1000);
            std::thread::sleep(moment);
            mlb.kill().unwrap();
            // The moments of the kills are scaled to the machine's speed under its present load.
            if Run::of(mlb).status.is_none() {
                (kills, duration) = (kills + 1, duration.mul_f64(1.02));
                stage.check_recovery(&format!("{moment:?}"));
            } else {
                duration = duration.mul_f64(0.85);
            }
        }
        kills
    });
    tell(format_args!("{} kills", kills.iter().sum::<u32>()));
}
