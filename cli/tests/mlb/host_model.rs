//! Random changes to a private host, on every kind of machine. The model is a build from nothing.

use std::collections::BTreeMap;

use mlb_testkit::{Dice, effort, tell};

use crate::private_host::{Allows, small_as};
use crate::support::{NOBODY, Run, World, is_root};

/// Changes that steps may notice happen in the first two, and the others in the third.
const USED: [&str; 2] = ["usr/share/m", "opt/data"];
const UNUSED: &str = "usr/share/unused";
const NAMES: [&str; 6] = ["a", "b", "a/a", "a/b", "b/a", "a/a/b"];
/// Each learns something else of the path `$p`.
const LOOKS: [&str; 10] = [
    "cat $p",
    "ls -A $p/",
    "echo $p/*",
    "readlink $p",
    "realpath $p",
    "[ -e $p ]; echo $?",
    "[ -x $p -a -f $p ]; echo $?",
    "$p",
    "cd $p && cat ../a b",
    "ln -s $p own; cat own/a; rm own",
];
/// `$q` is another path, and `$v` a small number.
const CHANGES: [&str; 9] = [
    "rm -rf $p",
    "rm -rf $p; mkdir -p $p",
    "rm -rf $p; mkdir -p $(dirname $p); printf '#!/bin/sh\\necho %s' $v > $p",
    "[ -f $p -a ! -L $p ] && touch -r $p ~/time && printf '#!/bin/sh\\necho %s' $v > $p && touch -r ~/time $p",
    "[ -f $p -a ! -L $p ] && chmod +x $p",
    "[ -f $p -a ! -L $p ] && chmod -x $p",
    "rm -rf $p; ln -sT /$q $p",
    "rm -rf $p; ln -sT $(basename $q) $p",
    "mv -T $p $q",
];
const STEPS: usize = 3;

fn path(dice: &mut Dice, folders: &[&str]) -> String {
    format!("{}/{}", dice.pick(folders), dice.pick(&NAMES))
}

/// The last step has a build folder, which remembers the answers of the run that filled it.
fn recipe(dice: &mut Dice) -> String {
    let step = |number| {
        let looks: String = (0..3)
            .map(|_| {
                format!("(p=/{}; {}) 2>&- || echo failed\n", path(dice, &USED), dice.pick(&LOOKS))
            })
            .collect();
        let (caches, keep) = match number + 1 {
            STEPS => ("'answers'", "/mlb/.cache/answers/f"),
            _ => ("", "$HOME/f"),
        };
        format!(
            "[step.s{number}]\nhost_paths = ['/opt/data']\ncaches = [{caches}]
run = '''set +e; [ -e {keep} ] || {{\n{looks}}} > {keep}; cp {keep} $out'''\n"
        )
    };
    (0..STEPS).map(step).collect()
}

/// An absolute link would lead the script out of the private host, so none is followed.
fn change(world: &World, dice: &mut Dice, folders: &[&str]) {
    let (p, q, v) = (path(dice, folders), path(dice, folders), dice.below(2));
    world.change_host(&format!(
        "p={p} q={q} v={v}
         for d in $(dirname $p $q); do [ $(realpath -m $d) = $PWD/$d ] || exit 0; done
         ({}) 2>&- || true",
        dice.pick(&CHANGES)
    ));
}

fn play(game: usize, moves: usize) -> Vec<String> {
    let (dice, mut statuses) = (&mut Dice::new(game), Vec::new());
    let user = (is_root() && game % 2 == 1).then_some(NOBODY);
    let Some(mut world) = small_as(&recipe(dice), user) else { return statuses };
    world.change_host(&format!("mkdir -p {} {UNUSED}", USED.join(" ")));
    (0..20).for_each(|_| change(&world, dice, &USED));
    let answers =
        |run: &Run| Vec::from_iter((0..STEPS).map(|number| run.file(&format!("s{number}"), "f")));
    for _ in 0..moves {
        change(&world, dice, &USED);
        world.allow(Allows::All).sh("rm -rf ../nothing");
        let model = answers(&world.realise("--store ../nothing"));
        world.use_store(&format!("store{}", dice.below(2)));
        let allows = *dice.pick(&[
            Allows::All,
            Allows::All,
            Allows::Watching,
            Allows::Namespaces,
            Allows::Neither,
        ]);
        // Results that depend on the whole host are kept apart, as an unused change does spoil them.
        let is_watched = matches!(allows, Allows::All | Allows::Watching);
        let options = if is_watched {
            "--remote ../remote --push"
        } else {
            "--store ../unwatched --remote ../remote"
        };
        let run = world.allow(allows).realise(options);
        assert_eq!(answers(&run), model, "{allows:?}\n{}\n{run:#?}", world.read("mlb.toml"));
        statuses.extend(run.steps().iter().map(|step| step["status"].as_str().unwrap().to_owned()));
        if is_watched {
            change(&world, dice, &[UNUSED, "etc/unused", "opt/data/unused"]);
            world.realise("").has("s0=local s1=local s2=local");
        }
    }
    statuses
}

#[test]
fn each_answer_is_a_clean_builds_and_an_unused_change_is_a_hit() {
    let ((games, moves), mut counts) = (effort((2, 15), (40, 50)), BTreeMap::new());
    for status in (0..games).flat_map(|game| play(game, moves)) {
        *counts.entry(status).or_insert(0) += 1;
    }
    assert!(counts.is_empty() || Vec::from_iter(counts.keys()) == ["built", "local", "remote"]);
    tell(format_args!("{games} hosts, {} moves; steps: {counts:?}", games * moves));
}
