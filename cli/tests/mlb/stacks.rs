//! A small change to a large tree is kept as a layer, and is the same to everybody as a whole folder.

use mlb_testkit::{Dice, effort};

use crate::machines::Machine::{Container, Root, UserWithOneId, UserWithSubuids};
use crate::machines::on_each;
use crate::oci::{busybox, listing};
use crate::support::{World, describe};

/// Makes enough files for a change to be kept as a layer.
pub(crate) const MANY: &str = "mkdir many; (cd many; seq 1000 | xargs touch)";

fn chain(scripts: &[String]) -> String {
    let mut recipe = format!(
        "[step.s0]\nrun = 'cd $out; {MANY}; mkdir -p a/b/c b/a; echo 0 | tee a/f a/b/f a/b/c/f b/f b/a/f > f'\n"
    );
    for (number, script) in (1..).zip(scripts) {
        let base = number - 1;
        recipe +=
            &format!("[step.s{number}]\nextends = 's{base}'\nrun = '''cd $out; {script}'''\n");
    }
    recipe
}

fn count(world: &World, area: &str) -> usize {
    world.sh(&format!("ls ../store/{area} 2>/dev/null || :")).lines().count()
}

#[test]
fn random_edits_give_what_they_give_on_whole_folders() {
    let mut dice = Dice::new(0);
    for _ in 0..effort(1, 30) {
        let edit = |number: usize| {
            let path =
                *dice.pick(&["a", "b", "f", "a/b", "a/f", "b/a", "a/b/c", "a/b/f", "many/7"]);
            let edit = dice.pick(&[
                "rm -r P",
                "echo N >> P",
                "rm -rf P; mkdir P; echo N > P/f",
                "rm -rf P; mkdir -p P/b/c",
                "rm -rf P; echo 0 > P",
                "rm -rf P; ln -s ../b P",
                "cp -a P copyN",
                "mkdir P/N; (cd P/N; seq 90 | xargs touch)",
            ]);
            let seen = "find . ! -name seen -printf '%p %y %m %l\\n' -type f -printf '%s %T@\\n' | sort | cksum > seen";
            format!(
                "{seen}; ({}) 2>/dev/null || :",
                edit.replace('P', path).replace('N', &number.to_string())
            )
        };
        let recipe = chain(&Vec::from_iter((1..=12).map(edit)));
        let mut whole = World::new(&recipe);
        for number in 0..12 {
            whole.realise(&format!("s{number}"));
            whole.sh("rm -rf ../store/stacks");
        }
        let expected = describe(&whole.realise("s12").path("s12"));
        let pulled = whole.use_store("other").realise("s12 --push --remote ../remote");
        assert!(describe(&pulled.path("s12")) == expected, "{recipe}");
        for middle in ["s5", "s9"] {
            let call = format!("{middle} --no-build --remote ../remote");
            let [pulled, built] = ["cold", "store"]
                .map(|it| describe(&whole.use_store(it).realise(&call).path(middle)));
            assert!(pulled == built, "{middle} of {recipe}");
        }
        on_each(&[UserWithOneId, Container], &recipe, |world, _| {
            // The second run starts from layers that it has to read back.
            world.mlb("shell s7 -- true").exits(0);
            let run = world.realise("s12");
            assert!(describe(&run.path("s12")) == expected, "{recipe}");
            assert!(run.step("s11").get("path").is_none() && count(world, "stacks") > 6);
        });
    }
}

#[test]
fn layers_stay_as_long_as_a_tree_needs_them_and_an_edit_to_one_is_noticed() {
    let scripts = ["echo 1 >> f; rm -r a", "echo 2 > g", "cat f g b/f > all"].map(String::from);
    let world = World::new(&chain(&scripts));
    let base = world.realise("s0").path("s0");
    assert_eq!(world.read("../store/.mlb-store").trim(), "mlb store 1");
    world.mlb("shell s3 -- true").exits(0);
    assert_eq!(world.read("../store/.mlb-store").trim(), "mlb store 2");

    world.sh(&format!(
        "cd {}; for f in f a/f a/b/f a/b/c/f b/f b/a/f; do echo edited > $f; done",
        base.display()
    ));
    assert_eq!(world.realise("s3").says("was edited").file("s3", "all"), "0\n1\n2\n0");

    world.mlb("cache pin s3").exits(0);
    world.sh(&format!(
        "rm -r ../store/{{trees,listings}}/{}",
        world.realise("s3").path("s3").file_name().unwrap().display()
    ));
    world.mlb("cache evict s0").exits(0);
    world.mlb("cache gc --max-size 0").exits(0);
    world.mlb("cache verify").exits(0);
    let layers = count(&world, "trees");
    assert!(layers >= 2, "{layers}");

    world.sh("for stack in ../store/stacks/*; do echo >> $stack; done");
    world.mlb("cache verify").exits(1).prints("stack");
    world.mlb("cache verify --repair");
    world.mlb("cache verify").exits(0);
    assert_eq!(world.realise("s3").file("s3", "all"), "0\n1\n2\n0");
    world.mlb("cache unpin s3").exits(0);
    world.mlb("cache gc --max-size 0").exits(0);
    assert_eq!(["trees", "listings", "stacks"].map(|area| count(&world, area)), [0; 3]);
}

#[test]
fn a_new_name_for_a_file_that_has_several_stays_that_file() {
    let recipe = "[source.base]\nimage = 'oci:../base'\n\
        [step.two]\nextends = 'base'\nrun = 'echo x > /a; ln /a /b'\n\
        [step.three]\nextends = 'two'\nrun = 'ln /a /c'\n\
        [step.check]\nextends = 'three'\nrun = 'test /a -ef /c; cat /b > /seen'\n";
    on_each(&[Root, Container], recipe, |world, _| {
        if busybox(world) {
            assert_eq!(world.realise("check").file("check", "seen"), "x");
        }
    });
}

const DOCKERFILE: &str = r#"FROM base
RUN cd /home/app; MANY; echo a > many/1; ln many/1 linked; mkdir -p /run/old; echo old > /run/old/f; chown -R app:staff .; chmod 2750 many
RUN rm -r /run /home/app/many/2
USER app
RUN echo b >> ~/many/3; mkdir ~/new
COPY --chown=7:8 note /home/app/many/
WORKDIR /home/app/made
RUN --mount=type=tmpfs,target=/run/deep/tmp cd ~; echo $(ls /run; cat many/1 many/3; ls many | wc -l; stat -c '%u:%g %a' . many many/[13] many/note new) > seen
"#;

#[test]
fn an_image_keeps_its_owners_through_layers_and_they_are_given_once() {
    let recipe = "[source.base]\nimage = 'oci:../base'\n[step.image]\ndockerfile = 'Dockerfile'\ncontexts = { base = 'base' }";
    let mut outputs = Vec::new();
    on_each(&[Root, UserWithSubuids, UserWithOneId, Container], recipe, |world, machine| {
        if !busybox(world) {
            return;
        }
        world.write("Dockerfile", DOCKERFILE.replace("MANY", MANY));
        world.write("note", "");
        let seen =
            "deep a b 1000 1000:50 750 1000:50 2750 1000:50 644 1000:50 644 7:8 644 1000:100 755";
        let built = world.realise("");
        assert_eq!(built.file("image", "home/app/seen"), seen);
        outputs.push(listing(world, "", "home"));
        assert_eq!(listing(world, "", "home/app/many/3"), "-rw-r--r-- 1000/50 home/app/many/3\n");
        if machine == Container {
            return;
        }
        let copy = "../store/metadata/*/files/home/app/many/1";
        let inode = world.sh(&format!("stat -c %i.%z {copy}"));
        world.edit("Dockerfile", "> seen", "> seen; :");
        world.realise("");
        assert_eq!(world.sh(&format!("stat -c %i.%z {copy}")), inode);

        world.sh(&format!("copy=$(echo {copy}); rm -f $copy; echo edited > $copy"));
        world.edit("Dockerfile", "seen; :", "seen; true");
        assert_eq!(world.realise("").file("image", "home/app/seen"), seen);
        world.sh("rm -rf ../store");
    });
    assert!(outputs.iter().all(|output| *output == outputs[0]), "{outputs:?}");
}

#[test]
fn what_a_step_removes_can_be_collected_and_two_files_never_share_an_inode() {
    let scripts = ["head -c 3M /dev/urandom > large", "rm large", "echo 3 > g"].map(String::from);
    let world = World::new(&chain(&scripts));
    world.realise("s3");
    world.mlb("cache pin s3").exits(0);
    world.mlb("cache evict s1").exits(0);
    assert_eq!(world.sh("find ../store -size +2M ! -path '*/index/*'"), "");

    let recipe = "[source.base]\nimage = 'oci:../base'\n[step.image]\ndockerfile = 'Dockerfile'\ncontexts = { base = 'base' }";
    let Some(world) = Root.world(recipe).filter(busybox) else { return };
    let copies = "COPY --from=a /many/1 /one\nRUN test ! /one -ef /many/1 && cp /one /many/1";
    world.write(
        "Dockerfile",
        format!("FROM base AS a\nRUN {MANY}; echo 1 > many/1\nFROM a\n{copies}"),
    );
    world.realise("");
}
