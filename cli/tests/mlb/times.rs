//! File times, as `make` and its kin see them from one step to the next.

use crate::machines::Machine::{ContainerAsUser, Root, UserWithOneId};
use crate::machines::on_each;
use crate::support::{World, has};

const CODE: &str = "[source.code]\npath = 'code'\n[source.fix]\npath = 'fix'\n";

fn sources(world: &World) {
    world.write("code/Makefile", "app: main.in $(wildcard *.part)\n\tcat $^ > $@\n");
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
