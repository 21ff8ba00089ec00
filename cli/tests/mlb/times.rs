//! File times, as `make` and its kin see them from one step to the next.

use crate::machines::Machine::{ContainerAsUser, Root, UserWithOneId};
use crate::machines::on_each;
use crate::support::{World, has};

const CODE: &str = "[source.code]\npath = 'code'\n[source.fix]\npath = 'fix'\n";

fn sources(world: &World) {
    world.write(
        "code/Makefile",
        "TARGET = app\n$(TARGET): main.in $(wildcard *.part)\n\tcat $^ > $@\n",
    );
    world.write("code/main.in", "old\n");
    world.write("fix/main.in", "new\n");
    world.write("fix/renamed", "NEW\n");
}

#[test]
fn a_patch_after_a_build_is_newer_than_that_build() {
    if !has(&["make"]) {
        return;
    }
    let recipe = format!(
        "{CODE}[step.plain]\nextends = 'code'\nrun = 'make; sleep 0.02; touch app'\n\
         [step.patched]\nrun = 'cd $out; cp /mlb/code/* .; make; sleep 0.02; sed -i s/old/new/ main.in'\ninputs = ['code']\n\
         [step.again]\nextends = 'patched'\nrun = 'make'\n"
    );
    on_each(&[Root, UserWithOneId, ContainerAsUser], &recipe, |world, _| {
        sources(world);
        assert_eq!(world.realise("again").file("again", "app"), "new");
        // Without such an edit, the clock leaves no trace.
        world.realise("plain");
        assert_eq!(world.realise("plain --rebuild").step("plain")["differs"], false);
    });
}

#[test]
fn what_a_step_brings_in_over_its_base_is_newer() {
    if !has(&["make", "cmake", "rsync"]) {
        return;
    }
    for (bring, expected) in [
        ("cp -a /mlb/fix/main.in .", "new"),
        ("cp -a /mlb/fix/renamed main.in", "NEW"),
        ("cp -a /mlb/fix/renamed a.part", "old\nNEW"),
        ("rsync -a /mlb/fix/ .", "new"),
        ("echo \"file(INSTALL /mlb/fix/main.in DESTINATION $PWD)\" > ~/i; cmake -P ~/i", "new"),
    ] {
        let recipe = format!(
            "{CODE}[step.base]\nextends = 'code'\nrun = 'make'\n\
             [step.top]\nextends = 'base'\ninputs = ['fix']\nrun = '{bring}; make'\n"
        );
        on_each(&[Root, ContainerAsUser], &recipe, |world, _| {
            sources(world);
            assert_eq!(world.realise("top").file("top", "app"), expected, "{bring}");
        });
    }
}

#[test]
fn a_binary_is_never_stale_however_its_makefile_names_it() {
    if !has(&["make", "gcc"]) {
        return;
    }
    for target in ["$(TARGET)", "$(strip $(TARGET))"] {
        let world = World::new(&format!(
            "{CODE}[defaults]\ntools = ['gcc']\n\
             [step.base]\ninputs = ['code']\nrun = 'cd $out; cp -a /mlb/code/. .; make; ./app > r; sleep 0.02; sed -i s/two/six/ main.c'\n\
             [step.patched]\nextends = 'base'\nrun = 'make; ./app > r'\n\
             [step.copied]\nextends = 'patched'\ninputs = ['fix']\nrun = 'cp -a /mlb/fix/fix.c main.c; make; ./app > r'\n"
        ));
        let main =
            |word| format!("int puts(const char *);\nint main(void) {{ puts(\"{word}\"); }}\n");
        world.write("code/Makefile", format!("TARGET = app\n{target}: main.c\n\tgcc -o $@ $^\n"));
        world.write("code/main.c", main("one"));
        world.write("fix/fix.c", main("ten"));
        world.sh("cd code; make; cp app vendored; sed -i s/one/two/ main.c");
        let run = world.realise("base patched copied");
        assert_eq!(
            ["base", "patched", "copied"].map(|step| run.file(step, "r")),
            ["two", "six", "ten"]
        );
        assert!(run.path("base").join("vendored").exists());
    }
}

#[test]
fn what_a_step_unpacks_over_its_base_is_newer() {
    if !has(&["make"]) {
        return;
    }
    let recipe = format!(
        "{CODE}[step.base]\nextends = 'code'\nrun = 'make'\n\
         [step.packed]\ninputs = ['fix']\nrun = 'tar -C /mlb/fix -czf $out/fix.tgz main.in'\n\
         [step.top]\nextends = 'base'\ninputs = ['packed']\nrun = 'tar xof /mlb/packed/fix.tgz; make'\n\
         [step.unpacked]\nextends = 'base'\ninputs = ['packed']\nrun = 'tar xof /mlb/packed/fix.tgz'\n\
         [step.patched]\nextends = 'base'\nrun = 'sed -i s/old/fix/ main.in'\n\
         [step.unused]\nextends = 'patched'\ninputs = ['packed']\nrun = ''\n\
         [step.last]\nextends = 'unused'\nrun = 'make'\n\
         [step.later]\nextends = 'unpacked'\nrun = 'make'\n"
    );
    on_each(&[Root, ContainerAsUser], &recipe, |world, _| {
        sources(world);
        let run = world.realise("top later last");
        assert_eq!(
            ["top", "later", "last"].map(|step| run.file(step, "app")),
            ["new", "new", "fix"]
        );
    });
}

#[test]
fn an_input_that_the_base_was_built_from_is_not_built_again() {
    if !has(&["make"]) {
        return;
    }
    let make = "inputs = ['code']\nrun = 'cd $out; make VPATH=/mlb/code > log'";
    let world = World::new(&format!(
        "{CODE}[step.base]\n{}\n[step.top]\nextends = 'base'\n{make}\n",
        make.replace("make", "cp /mlb/code/Makefile .; make")
    ));
    sources(&world);
    assert_eq!(world.realise("top").file("top", "log"), "make: 'app' is up to date.");
}
