//! `keep_git` sources, compared with real clones.

use crate::oci::busybox;
use crate::support::{World, has};

const HELPERS: &str = r#"
git config --global user.name t; git config --global user.email t@example.org
git config --global init.defaultBranch main; git config --global protocol.file.allow always
now=1700000000
tick() { now=$((now + 100)); export GIT_AUTHOR_DATE="$now +0000" GIT_COMMITTER_DATE="$now +0000"; }
commit() { tick; echo "$1" > f; git add .; git commit -qm "$1"; }
tag() { tick; git tag -am note "$@"; }
"#;

/// Tags of each kind before, on and after the commits that the tests check out, and a merge.
const HISTORY: &str = r#"
git init -q ../app; cd ../app; ln -s f link; mkdir d; touch d/empty d.x; install /dev/null run
commit one; tag v2.0.0; git branch old
commit two; tag v2.1.0-rc; tag v2.1.0; tag a-later; git tag aaa
git checkout -qb side; echo side > g; commit two; tag side-v1; git checkout -q main
commit three; tag proto-v0.3.0
commit four; git tag light; git tag tree 'HEAD^{tree}'
tick; git merge -q side; commit five; git branch 'odd";name'
commit six; tag made-as; git tag renamed made-as; git tag -d made-as
commit seven; tag v3.0.0; tag outer v3.0.0 2> /dev/null
git checkout -qb topic; commit eight; commit nine; git checkout -q main
commit ten; commit eleven
"#;

/// Prints what git says of the checkout in the current folder.
const QUESTIONS: &str = r#"
set -f
for kinds in '' --tags --all --contains '--all --contains'; do
  for flags in '' --long --always --abbrev=0 --abbrev=12 --exact-match --first-parent --candidates=1 \
      '--match v*' '--match v* --exclude *.0' '--match nothing --always' --dirty --broken HEAD~1; do
    echo "$kinds $flags: $(git describe $kinds $flags 2> /dev/null || echo fails)"
  done
done
git diff-index --quiet HEAD; git status; git status -sb; git log --format='%H %D' --decorate-refs=refs/tags
git fsck --no-dangling 2>&1
"#;

fn upstream(script: &str) -> Option<World> {
    let world = Some(World::new("")).filter(|_| has(&["git"]))?;
    world.sh(&format!("{HELPERS}{script}"));
    Some(world)
}

/// The step `a` runs the script in the source, and keeps what it prints.
fn recipe(world: &World, keys: &str, script: &str) {
    let step = format!("[step.a]\nworkdir = 's'\nrun = '''\n{{ {script}\n}} > $out/f'''");
    let source = "[source.s]\ngit = '../app'\nkeep_git = true";
    world.write("mlb.toml", format!("{source}\n{keys}\n{step}\n"));
}

fn in_clone(world: &World, flags: &str, script: &str) -> String {
    let url = format!("file://{}", world.path("../app").display());
    let clone = format!("rm -rf ../clone; git clone -q {flags} {url} ../clone; cd ../clone");
    world.sh(&format!("{clone}\n{script}")).trim().into()
}

#[test]
fn git_says_what_it_says_in_a_clone() {
    let Some(world) = upstream(HISTORY) else { return };
    let id = |name: &str| world.sh(&format!("git -C ../app rev-parse {name}")).trim().to_owned();
    let commits = ["v3.0.0~2", "v3.0.0~3", "topic~1", "main~1"].map(id);
    let names = ["main", "topic", "odd\";name", "v2.1.0", "light", "renamed", "outer"];
    for reference in names.into_iter().chain(commits.iter().map(String::as_str)) {
        recipe(&world, &format!("ref = '{reference}'"), QUESTIONS);
        let real = in_clone(&world, "", &format!("git checkout -q '{reference}'\n{QUESTIONS}"));
        assert_eq!(world.realise("").file("a", "f"), real, "{reference}");
    }
    recipe(&world, "", QUESTIONS);
    assert_eq!(world.realise("").file("a", "f"), in_clone(&world, "", QUESTIONS));
    for (reference, depth) in [("main", 1), ("main", 4), ("topic", 3), ("v2.1.0", 1)] {
        // A clone of a tag has no log that could name it.
        let questions = QUESTIONS.replace("git status;", "");
        recipe(&world, &format!("ref = '{reference}'\ndepth = {depth}"), &questions);
        let real = in_clone(&world, &format!("--depth {depth} -b {reference}"), &questions);
        assert_eq!(world.realise("").file("a", "f"), real, "{reference} {depth}");
    }
}

#[test]
fn pinned_refs_outlast_upstreams_and_an_update_takes_the_new_ones() {
    let Some(mut world) = upstream(HISTORY) else { return };
    recipe(&world, "ref = 'light'", QUESTIONS);
    let first = world.realise("").file("a", "f");
    world.sh("cd ../app; git tag -am new v2.2.0 light; git tag -f v2.1.0 main; git tag -d v2.0.0
              git tag v2.0.0/x light; git branch -D old");
    let second = world.use_store("second").realise("--locked").never_says("warning");
    assert_eq!(second.file("a", "f"), first);

    let real = in_clone(&world, "", &format!("git checkout -q light\n{QUESTIONS}"));
    assert_ne!(real, first);
    assert_eq!(world.use_store("store").realise("--update s").file("a", "f"), real);

    // The commits after the pinned one are gone for good.
    world.sh("cd ../app; git checkout -q -B main light; git tag -d v2.1.0 v3.0.0 outer renamed
              git branch -D topic 'odd\";name'; git reflog expire --expire=now --all; git gc -q --prune=now");
    let third = world.use_store("third").realise("--locked").says("discarded a later one");
    assert!(third.file("a", "f").starts_with(": v2.2.0\n"));
}

const CLEAN_THEN_DIRTY: &str = r#"
git diff-index --quiet HEAD; git describe --broken; git status --short
cp -r . /tmp/copy; git -C /tmp/copy describe --dirty
for file in $FILES; do
  cp -a $file /tmp/saved; tr a-z A-Z < /tmp/saved > $file; git describe --dirty; cp -a /tmp/saved $file
  git describe --dirty
done
"#;

#[test]
fn a_checkout_with_converted_files_and_a_submodule_is_clean_until_it_is_edited() {
    let history = r#"
        git init -q ../dep; cd ../dep; commit one; tag dep-v1; commit two
        git init -q ../app; cd ../app; printf 'a\r\n' > crlf; git add crlf; git submodule add -q ../dep 'third party'
        printf 'crlf text\n*.bat eol=crlf\nid ident\nwide working-tree-encoding=UTF-16LE\n' > .gitattributes
        printf 'a\r\n' > a.bat; echo '$Id$' > id; printf 'a\0\n\0' > wide; echo one > f
        git add .gitattributes a.bat id wide f; git commit -qm one; tag v1; cd ../dep; commit three; tag dep-v2"#;
    let Some(world) = upstream(history) else { return };
    let of_submodule =
        "cd third*; git describe --dirty; git describe --contains; git status; cd ..";
    let script = format!("{of_submodule}; FILES='f a.bat'; {CLEAN_THEN_DIRTY}");
    recipe(
        &world,
        "submodules = true",
        &format!("{script}echo TWO > third*/f; git describe --dirty"),
    );
    let real = in_clone(&world, "--recurse-submodules", of_submodule);
    assert_eq!(
        world.realise("").file("a", "f"),
        format!("{real}\nv1\nv1\nv1-dirty\nv1\nv1-dirty\nv1\nv1-dirty")
    );

    // All files of a tree have one time, so another input's file may differ only in its bytes.
    recipe(
        &world,
        "",
        "echo ONE > /tmp/f; touch -r f /tmp/f; cp -a /tmp/f f; git describe --dirty",
    );
    assert_eq!(world.realise("").file("a", "f"), "v1-dirty");
}

#[test]
fn lfs_files_are_clean_until_they_are_edited() {
    let Some(mut world) = upstream("git init -q ../app") else { return };
    if !world.lend("git-lfs") {
        return;
    }
    world.sh("cd ../app; git lfs install --local; git lfs track '*.bin'; echo weights > model.bin
              echo more > 'a b.bin'; touch empty.bin; git add .; git commit -qm lfs; git tag -am note v1");
    recipe(&world, "", &format!("FILES=model.bin; {CLEAN_THEN_DIRTY}cat model.bin"));
    world.edit("mlb.toml", "../app", &format!("file://{}", world.path("../app").display()));
    assert_eq!(world.realise("").file("a", "f"), "v1\nv1\nv1-dirty\nv1\nweights");
}

#[test]
fn a_dockerfile_keeps_the_tags_of_what_it_adds() {
    let Some(world) = upstream(HISTORY).filter(busybox) else { return };
    world.sh("git clone -q --bare ../app ../web/app.git; git -C ../web/app.git update-server-info");
    let web = crate::servers::Web::of_folder(world.path("../web"));
    let add = format!("ADD --keep-git-dir {}/app.git#v2.1.0 /app", web.url);
    world.write("Dockerfile", format!("FROM oci:../base\n{add}\n"));
    let image = world.realise("-f Dockerfile").path("image");
    let git = format!("git --no-optional-locks -C {}/app", image.display());
    let said = world.sh(&format!("{git} describe; {git} describe --match 'v*'; {git} status -s"));
    assert_eq!(said, "a-later\nv2.1.0\n");
}

/// As release 1 wrote it for the repository below.
const FIRST_LOCK: &str = r#"# mlb writes this file. Commit it, and change it with `mlb lock --update`.
version = 1

[[source]]
name = "s"
spec.git = "../app"
spec.keep_git = "true"
spec.ref = "main"
tree = "e8fbd131c0fd55358b6e0f6a5ba5d7f496b8607a1c1abbf85520601c15cba459"
commit = "74e13d4b0c093aebd5e777f1f617b638a2934a77"
tag = { name = "proto-v0.3.0", commit = "3cb7f12546686a2c8780572b4d1c1b5275f68266" }
"#;

#[test]
fn a_pin_of_release_1_keeps_its_commit_and_gains_its_refs() {
    let history = r#"tick() { export GIT_AUTHOR_DATE="$now +0000" GIT_COMMITTER_DATE="$now +0000"; }; tick
        git init -q ../app; cd ../app
        for name in v2.1.0 proto-v0.3.0 '' later; do
          echo $name > f; git add f; git commit -qm c; test -z "$name" || tag $name
        done; mv ../app ../away"#;
    let Some(world) = upstream(history) else { return };
    recipe(&world, "ref = 'main'", "git describe --match 'v*'; git branch");
    world.write("mlb.lock", FIRST_LOCK);
    world.mlb("lock").exits(0).says("lacks its tags");
    world.realise("--dry-run --offline").says("lacks its tags");
    assert_eq!(world.read("mlb.lock"), FIRST_LOCK);

    world.sh("mv ../away ../app");
    assert_eq!(world.realise("--dry-run").source("s")["status"], "missing");
    let locked = world.realise("--locked").never_says("warning");
    assert_eq!(locked.file("a", "f"), "v2.1.0-2-g74e13d4\n* main");
    world.realise("--locked --dry-run").has("a=local");
    world.mlb("lock --locked").exits(2).says("stale");
    assert_eq!(world.read("mlb.lock"), FIRST_LOCK);

    world.realise("").has("a=local");
    let lock = world.read("mlb.lock");
    assert!(lock.contains("refs/tags/v2.1.0") && !lock.contains("e8fbd131"), "{lock}");
    world.mlb("lock --locked").exits(0);
}
