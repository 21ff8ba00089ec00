//! One step has a result for each kind of host: on remotes, under signatures, `--from` and collection.

use crate::private_host::small;
use crate::support::{Run, World};

const RECIPE: &str =
    "[params]\np = 1\n[step.a]\npass_env = ['WHO']\nrun = 'echo $(cat /usr/share/f) ${WHO-} > $out/f'
[step.b]\ninputs = ['a']\nrun = 'cp /mlb/a/f $out'\n";
const PUSH: &str = "--remote ../remote --push";
const PULL: &str = "--remote ../remote";

/// The hosts `one`, `two` and `three`, whose `/usr/share/f` holds their name.
fn three_hosts() -> Option<World> {
    let world = small(RECIPE)?;
    world.sh("cd ..; for name in one two three; do cp -a host $name; echo $name > $name/usr/share/f; done");
    Some(world)
}

/// Goes to a host, with an empty store.
fn fresh<'w>(world: &'w mut World, host: &str) -> &'w mut World {
    world.sh("rm -rf ../store");
    world.on_host(host)
}

#[test]
fn hosts_that_push_at_once_each_find_their_own_result() {
    let Some(mut world) = three_hosts() else { return };
    let pushes = ["one", "two"]
        .map(|host| world.on_host(host).start(&format!("realise {PUSH} --store ../store-{host}")));
    pushes.into_iter().for_each(|mlb| _ = Run::of(mlb).exits(0));
    for host in ["one", "two"] {
        let run = fresh(&mut world, host).realise(PULL).has("a=remote b=remote");
        assert_eq!(run.file("b", "f"), host);
    }
    fresh(&mut world, "three").mlb(&format!("explain {PULL}")).prints("/usr/share/f changed");
    assert_eq!(world.realise(PULL).has("a=built b=built").file("b", "f"), "three");
    world.mlb(&format!("cache verify {PULL}")).exits(0);
}

#[test]
fn a_rebuild_replaces_only_its_own_hosts_result() {
    let Some(mut world) = three_hosts() else { return };
    for host in ["one", "two"] {
        fresh(&mut world, host).set("WHO", "first").realise(PUSH);
    }
    world.set("WHO", "second").realise(&format!("a --rebuild {PUSH}"));
    for (host, expected) in [("one", "one first"), ("two", "two second")] {
        let run = fresh(&mut world, host).realise(&format!("a {PULL}")).has("a=remote");
        assert_eq!(run.file("a", "f"), expected);
    }
}

#[test]
fn a_stranger_can_neither_add_a_trusted_host_nor_pass_one_off_as_another() {
    let Some(mut world) = three_hosts() else { return };
    let public = world.mlb("key generate ../key").exits(0).stdout;
    for host in ["one", "two"] {
        fresh(&mut world, host).set("WHO", "stranger").realise(PUSH);
    }
    world.set("MLB_TRUSTED_KEYS", public.trim()).set("MLB_SIGNING_KEY", "../key");
    fresh(&mut world, "one").set("WHO", "signer").realise(PUSH).has("a=built b=built");
    world.env.remove("MLB_SIGNING_KEY");
    assert_eq!(fresh(&mut world, "one").realise(PULL).file("b", "f"), "one signer");
    fresh(&mut world, "two").realise(&format!("{PULL} --dry-run")).has("a=missing b=missing");

    // Each step's list of hosts takes the place of the other's.
    world.env.remove("MLB_TRUSTED_KEYS");
    world.sh("set -- $(ls -S ../remote/v1/hosts/*/*.any); for list; do cp $1 $list.new; done; for list; do mv $list.new $list; done");
    let run = fresh(&mut world, "two").set("WHO", "stranger").realise(PULL);
    assert_eq!(run.file("b", "f"), "two stranger");
}

#[test]
fn from_and_matrix_name_the_result_of_the_host_that_built() {
    let Some(mut world) = three_hosts() else { return };
    let built = fresh(&mut world, "one").realise(&format!("a {PUSH}"));
    world.write("../built.json", &built.stdout);
    let needed = |world: &mut World, host| {
        let listed =
            fresh(world, host).mlb(&format!("matrix a --matrix p=1 {PULL}")).exits(0).json();
        listed["include"].as_array().unwrap().len()
    };
    assert_eq!([needed(&mut world, "one"), needed(&mut world, "two")], [0, 1]);
    let run = world.realise(&format!("--from ../built.json {PULL}")).has("a=remote b=built");
    assert_eq!(
        (run.file("b", "f"), &run.step("a")["key"]),
        ("one".into(), &built.step("a")["key"])
    );
}

#[test]
fn a_pin_keeps_one_hosts_result_and_collection_takes_the_lists_with_the_rest() {
    let Some(mut world) = three_hosts() else { return };
    for host in ["two", "one"] {
        world.on_host(host).realise(&format!("a {PUSH}"));
    }
    for place in ["", PULL] {
        world.mlb(&format!("cache pin a {place}")).exits(0);
        world.mlb(&format!("cache gc --max-size 0 --grace 0s {place}")).exits(0);
    }
    world.realise("a").has("a=local");
    world.on_host("two").realise(&format!("a {PULL} --dry-run")).has("a=missing");
    fresh(&mut world, "one").realise(&format!("a {PULL}")).has("a=remote");

    world.mlb(&format!("cache unpin a {PULL}")).exits(0);
    world.mlb(&format!("cache gc --max-size 0 --grace 0s {PULL}")).exits(0);
    assert_eq!(world.sh("find ../remote/v1/hosts -type f"), "");
}
