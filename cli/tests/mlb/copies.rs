//! `-o` folders, in which users also work.

use crate::support::{World, as_each_user, has, is_root, skip};

const MODEL: &str = "[params]\nv = '1'\n[step.model]\nenv = { V = '${{ v }}' }\n\
                     run = 'cd $out; mkdir -p d only$V; echo weights$V > weights; echo same > d/config; echo x > only$V/f'\n";

fn files(world: &World) -> String {
    world.sh("cd model; find . -type f ! -name .mlb-output | sort | xargs")
}

#[test]
fn only_what_mlb_wrote_and_nobody_changed_is_replaced_or_removed() {
    as_each_user(MODEL, |world| {
        world.realise("-o model");
        world.sh("mkdir model/checkpoints; echo mine | tee model/checkpoints/1 model/d/notes model/only1/f");
        world.realise("-o model -p v=2").says("may be yours: only1/f");
        assert_eq!(
            files(world),
            "./checkpoints/1 ./d/config ./d/notes ./only1/f ./only2/f ./weights\n"
        );
        world.realise("-o model -p v=3").never_says("warning");
        assert_eq!(
            world.sh("cd model; ls | xargs; cat weights"),
            "checkpoints d only1 only3 weights\nweights3\n"
        );

        // The edit keeps the file's size and time.
        world.sh(
            "cd model; touch -r weights ~/time; echo WEIGHTS3 > weights; touch -r ~/time weights",
        );
        let before = world.sh("find model -printf '%p %C@\\n' | sort");
        for v in [3, 4] {
            world
                .mlb(&format!("realise -o model -p v={v}"))
                .exits(2)
                .says("mounted there: weights;");
        }
        assert_eq!(world.sh("find model -printf '%p %C@\\n' | sort"), before);

        world.sh("rm model/weights; mv model/d ../elsewhere; ln -s ../../elsewhere model/d");
        world.mlb("realise -o model").exits(2).says("mounted there: d");
        assert_eq!(world.sh("ls ../elsewhere | xargs"), "config notes\n");
    });
}

#[test]
fn an_execute_bit_that_the_user_set_is_a_change() {
    let world = World::new(MODEL);
    world.realise("-o model");
    world.sh("chmod +x model/weights");
    world.realise("-o model");
    world.mlb("realise -o model -p v=2").exits(2).says("mounted there: weights;");
    world.sh("test -x model/weights; chmod -x model/weights");
    world.realise("-o model");
    world.realise("-o model -p v=2");
}

#[test]
fn a_mount_inside_the_folder_is_never_touched() {
    if !is_root() {
        return skip("only root can mount");
    }
    let world = World::new(MODEL);
    world.realise("-o model");
    world.sh("mkdir ../data model/data; echo precious > ../data/f; cp -a model/only1 ../twin");
    let mounted = |call: &str| {
        world.sh(&format!(
            "unshare -m sh -ec 'mount --bind ../data model/data; mount --bind ../twin model/only1; {call}' 2>&1"
        ))
    };
    assert!(mounted("! $MLB realise -o model").contains("mounted there: only1"));
    mounted("$MLB realise -o model -p v=2");
    assert_eq!(world.sh("cat ../data/f ../twin/f model/weights"), "precious\nx\nweights2\n");
}

#[test]
fn in_a_folder_of_release_1_only_what_the_store_has_is_replaced() {
    let world = World::new(MODEL);
    let copy_as_release_1 = "rm -rf model; cp -a $($MLB realise) model; \
                             printf 'mlb wrote this folder\\ninode %s\\n' $(stat -c %i model) > model/.mlb-output";
    world.sh(&format!("{copy_as_release_1}; echo mine > model/d/checkpoint; touch -r model/weights model/d/checkpoint"));
    world.sh("cp -a model/weights model/best; mkdir model/empty");
    world.realise("-o model -p v=2").says("may be yours: best, d/checkpoint");
    assert_eq!(files(&world), "./best ./d/checkpoint ./d/config ./only1/f ./only2/f ./weights\n");
    assert_eq!(world.sh("cd model; rmdir empty; cat best weights"), "weights1\nweights2\n");

    world.sh(&format!("{copy_as_release_1}; echo tuned > model/weights"));
    world.mlb("realise -o model -p v=2").exits(2).says("mounted there: weights;");
    assert_eq!(world.read("model/weights"), "tuned\n");
}

#[test]
fn changed_files_get_the_present_time_and_bytecode_stays_valid() {
    if !has(&["python3", "rsync"]) {
        return;
    }
    let world = World::new(
        "[params]\nv = '1'\n[step.a]\ntools = ['python3']\nenv = { V = '${{ v }}' }\n\
         run = 'cd $out; echo v = $V > new.py; echo v = 0 > old.py; python3 -m compileall --invalidation-mode timestamp -q .'\n",
    );
    let deploy = |v: u32| {
        world.realise(&format!("-o dist -p v={v}"));
        world.sh("rsync -a dist/ ../server; cd ../server; python3 -Bv -c 'import new, old; print(new.v)' 2>&1 | grep -E '(new|old).*pyc matches|^[0-9]' | wc -l; cat new.py")
    };
    assert_eq!(deploy(1), "3\nv = 1\n");
    let unchanged = world.sh("stat -c '%i %y' dist/old.py");
    assert_eq!(deploy(2), "3\nv = 2\n");
    assert_eq!(world.sh("stat -c '%i %y' dist/old.py"), unchanged);
}

#[test]
fn bytecode_goes_with_the_source_that_mlb_removes() {
    let world = World::new(
        "[params]\np = 'old'\n[step.a]\nenv = { P = '${{ p }}' }\nrun = 'cd $out; mkdir $P; touch $P/a.py $P.py {same,$P-edited}.py'\n",
    );
    world.realise("-o model");
    world.sh("cd model; mkdir __pycache__ old/__pycache__; echo mine > old-edited.py
              touch old/__pycache__/a.cpython-312.pyc __pycache__/{old,old-edited,same,mine}.pyc");
    world.realise("-o model -p p=new");
    assert_eq!(
        world.sh("cd model; test ! -e old; ls __pycache__ | xargs"),
        "mine.pyc old-edited.pyc same.pyc\n"
    );
}
