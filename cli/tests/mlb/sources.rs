use crate::support::{Gate, Run, World, has};

#[test]
fn ignored_files_stay_out_unless_git_tracks_them() {
    if !has(&["git"]) {
        return;
    }
    let world = World::new(
        "[source.all]\npath = '.'\n[source.sub]\npath = 'sub'\n[source.raw]\npath = 'sub'\ngitignore = false\n",
    );
    world.write(".gitignore", "\u{feff}*.o\r\nbuild/\r\n");
    world.write("../.gitignore", "*");
    world.write("sub/.gitignore", "!keep.o\nlocal");
    world.sh("mkdir build empty objects; touch a.c a.o tracked.o build/{tracked,junk} objects/x.o sub/{keep.o,drop.o,local} mlb.lock");
    world.sh("git init -q; git add -f tracked.o build/tracked");
    let run = world.realise("all sub raw");
    assert_eq!(
        run.names("all"),
        ".gitignore a.c build/ build/tracked empty/ sub/ sub/.gitignore sub/keep.o tracked.o"
    );
    assert_eq!(run.names("sub"), ".gitignore keep.o");
    assert_eq!(run.names("raw"), ".gitignore drop.o keep.o local");
}

#[test]
fn include_and_exclude_choose_files() {
    let world = World::new(
        "[source.some]\npath = '.'\ninclude = ['src', '*.md']\nexclude = ['docs/**', './src/gen']\n[source.one]\npath = 'src/a.c'\n",
    );
    world.sh("mkdir -p src/gen docs other; touch src/a.c src/gen/g.c docs/d.md other/{o.md,o.c} top.c; mkfifo src/pipe");
    let run = world.realise("some one");
    assert_eq!(run.names("some"), "other/ other/o.md src/ src/a.c");
    assert_eq!(run.names("one"), "a.c");
}

#[test]
fn what_mlb_writes_in_the_project_is_no_part_of_it() {
    let world = World::new(
        "[source.code]\npath = '.'\n[step.a]\nworkdir = 'code'\nrun = 'ls -A > $out/f'\n",
    );
    world.write("f", "");
    let call = "--store .store --remote shared/remote --push -o dist/out";
    assert_eq!(world.realise(call).file("a", "f"), "f");
    world.realise(call).has("a=local");
    world.realise("--store .store").has("a=local");
}

#[test]
fn a_step_sees_the_source_as_it_was_when_the_run_began() {
    let mut world = World::new(
        "[source.code]\npath = 'src'\n[step.a]\nworkdir = 'code'\nnetwork = true\npass_env = ['GATE']\nrun = 'eval \"$GATE\"; cp f $out'\n",
    );
    let gate = Gate::new(&mut world);
    world.write("src/f", "before");
    let mlb = world.start("realise --json");
    let step = gate.next();
    world.write("src/f", "during");
    step.answer("");
    assert_eq!(Run::of(mlb).exits(0).file("a", "f"), "before");
    world.realise("--dry-run").has("a=missing");
}

#[test]
fn unchanged_files_are_not_read_again() {
    if !has(&["strace"]) {
        return;
    }
    let world =
        World::new("[source.code]\npath = 'src'\n[step.a]\nworkdir = 'code'\nrun = 'true'\n");
    world.sh("mkdir src; echo 1 > src/steady.txt; echo 1 > src/edited.txt; sleep 2.1; $MLB realise; echo 2 > src/edited.txt");
    let opened = world.sh("strace -f -e trace=open,openat $MLB realise --dry-run 2>&1");
    assert!(opened.contains("src/edited.txt") && !opened.contains("steady.txt"), "{opened}");
}

#[test]
fn a_filesystem_without_xattrs_gives_the_same_tree() {
    if !has(&["unshare", "mount"]) {
        return;
    }
    let world = World::new("[source.code]\npath = 'src'\n");
    world.write("src/f", "text\n");
    let on_ramfs = world
        .sh("unshare -rm sh -ec 'mount -t ramfs none src; echo text > src/f; $MLB realise code'");
    assert_eq!(on_ramfs.trim(), world.realise("code").path("code").to_str().unwrap());
}

#[test]
fn a_copied_marker_neither_hides_a_folder_nor_gives_it_up() {
    let world = World::new("[source.code]\npath = '.'\n[step.gen]\nrun = 'touch $out/gen.h'\n");
    world.sh("mkdir src; touch src/a.c; $MLB realise gen -o ../gen; cp -R ../gen/. src");
    assert!(world.realise("code").names("code").contains("src/a.c"));
    world.mlb("realise gen -o src").exits(2);
    world.mlb("realise gen -o ../gen --remote ../gen/cache --push").exits(2);
}

#[test]
fn a_linked_file_keeps_its_name_and_an_empty_source_is_pointed_out() {
    let world = World::new(
        "[source.model]\npath = 'model.bin'\n[source.none]\npath = '.'\ninclude = ['*.typo']\n",
    );
    world.sh("echo weights > ../3fa9c; ln -s ../3fa9c model.bin");
    assert_eq!(
        world.realise("model none").says("`none` has no files").file("model", "model.bin"),
        "weights"
    );
}

#[test]
fn a_source_leaves_out_exactly_what_git_ignores_there() {
    if !has(&["git"]) {
        return;
    }
    let world = World::new("");
    world.write("ml/app/mlb.toml", "[source.code]\npath = '.'\n[source.named]\npath = 'data'\n");
    world.write(".gitignore", ".env\ndata\n/ml/app/anchored\n*.{a,b}\nlog[[:digit:]]\nouter\n");
    world.write("../home/.config/git/ignore", "global\n");
    world.write("../home/other", "configured\n");
    world.sh("git init -q; echo excluded > .git/info/exclude; cd ml/app; git init -q clone; mkdir data deep
              touch .env anchored deep/anchored x.a log1 logs global configured excluded data/{f,.env} clone/{outer,global}");
    let compare = || {
        let listed = "git ls-files -co --exclude-standard";
        let of_git = world.sh(&format!(
            "cd ml/app; {{ {listed}; cd clone; {listed} | sed s,^,clone/,; }} | grep -v '/$\\|mlb.toml' | sort | xargs"
        ));
        let names = world.realise("code -f ml/app").names("code");
        let files: Vec<_> = names.split(' ').filter(|name| !name.ends_with('/')).collect();
        assert_eq!(files.join(" "), of_git.trim());
        of_git
    };
    assert_eq!(compare(), "clone/outer configured deep/anchored logs x.a\n");
    world.sh("git config --global core.excludesFile '~/other'");
    assert_eq!(compare(), "clone/global clone/outer deep/anchored global logs x.a\n");
    assert_eq!(world.realise("named -f ml/app").names("named"), "f");
}

#[test]
fn what_a_build_by_hand_left_is_not_source() {
    if !has(&["make", "gcc"]) {
        return;
    }
    let world = World::new(
        "[source.code]\npath = '.'\n[source.asked]\npath = '.'\ninclude = ['build/lib']\n[source.all]\npath = '.'\ninclude = ['**', '*']\n",
    );
    world.write(
        "Makefile",
        "app: main.o\n\tgcc -o $@ $^\ntable.txt notes.txt: main.c\n\ttouch $@\n",
    );
    world.write("main.c", "int main(void) { return 0; }\n");
    world.write("fast.c", "/* Generated by Cython 3 */\n");
    world.sh("make app; touch -d yesterday table.txt; mkdir -p build/{lib/pkg,temp.linux} pkg/__pycache__ pkg.egg-info out venv
              touch notes.txt setup.py fast.pyx build/{release.sh,lib/pkg/a.py,temp.linux/x} pkg/{a.py,__pycache__/a.pyc} pkg.egg-info/PKG-INFO out/CMakeCache.txt venv/pyvenv.cfg");
    let run = world.realise("code asked all");
    assert_eq!(run.names("all"), run.names("code"));
    assert_eq!(
        run.names("code"),
        "Makefile build/ build/release.sh fast.pyx main.c notes.txt pkg/ pkg/a.py setup.py"
    );
    assert_eq!(run.names("asked"), "build/ build/lib/ build/lib/pkg/ build/lib/pkg/a.py");
}

#[test]
fn a_file_that_a_rule_dropped_is_taken_from_an_sdist_and_else_named_by_the_failure() {
    let world = World::new(
        "[source.code]\npath = '.'\n[step.a]\nworkdir = 'code'\nrun = 'cp lib/core.c $out; ls -A > $out/f'\n",
    );
    world.write(".gitignore", "# Python\nlib/\n.env\n");
    world.sh("mkdir lib; touch lib/core.c setup.py .env");
    world
        .mlb("realise")
        .exits(1)
        .says("lacks lib, as the rule `lib/` (.gitignore, line 2) ignores it");
    world.sh("touch PKG-INFO; mkdir a.egg-info; echo lib/core.c > a.egg-info/SOURCES.txt");
    assert!(!world.realise("").file("a", "f").contains(".env"));
}

#[test]
fn a_hub_snapshot_gives_its_files_and_other_links_out_of_a_source_are_named() {
    let world = World::new("[source.model]\npath = '../hub/snapshots/abc'\n");
    world.sh("mkdir -p ../hub/{blobs,snapshots/abc/sub}; cd ../hub; echo weights > blobs/3fa9; cd snapshots/abc
              ln -s ../../../blobs/3fa9 sub/model.bin; ln -s sub/model.bin inside; ln -s /etc/passwd absolute; ln -s ../../../x sub/up");
    let run = world.realise("model").says("what is behind them: absolute, sub/up;");
    assert_eq!(run.file("model", "inside"), "weights");
    assert!(!run.path("model").join("sub/model.bin").is_symlink());
}

#[test]
fn a_library_with_a_conditional_name_is_a_leftover_and_so_are_the_links_to_it() {
    let world = World::new("[source.code]\npath = '.'\n");
    world.write(
        "Makefile",
        "SO = so\nifdef MAC\n\tSO = dylib\nendif\nifdef WIN\nSO = dll\nendif\nliba.$(SO).1.0: a.o\n\tcc\n",
    );
    world.sh("printf '\\177ELF' | tee liba.so.1.0 > libv.so.1; ln -s liba.so.1.0 liba.so.1; ln -s liba.so.1 liba.so; ln -s libv.so.1 libv.so");
    assert_eq!(world.realise("code").names("code"), "Makefile libv.so libv.so.1");
}

#[test]
fn a_tagged_folder_of_models_is_source() {
    let world = World::new("[source.code]\npath = '.'\n[source.top]\npath = 'target'\n");
    world.sh("mkdir models target .ruff_cache; touch {models,target,.ruff_cache}/{CACHEDIR.TAG,f}");
    let run = world.realise("code top");
    assert_eq!(run.names("code"), "models/ models/CACHEDIR.TAG models/f");
    assert_eq!(run.names("top"), "CACHEDIR.TAG f");
}
