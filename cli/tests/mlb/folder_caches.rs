use crate::machines::Machine::{ContainerAsUser, Root, UserWithOneId};
use crate::machines::on_each;
use crate::support::{World, has};

/// `out/ran` lists what `make` did.
const MAKE: &str = r#"[params]
flag = "plain"
[source.code]
path = "code"
[step.build]
workdir = "code"
caches = ["objects"]
env = { FLAG = "${{ flag }}" }
pass_env = ["GOAL", "HALF", "THEN"]
run = 'make -s ${GOAL-} | xargs > $out/ran; eval "${THEN-}"; cp /mlb/.cache/objects/all $out'
"#;
const MAKEFILE: &str = "O = /mlb/.cache/objects
$O/all: $(patsubst %.in,$O/%.o,$(wildcard *.in))
\t@cat $(sort $^) > $@
$O/%.o: %.in
\t@$(if $(HALF),echo half > $@; $(THEN))
\t@echo $* && echo $$(cat $<) $(FLAG) > $@
";

fn sources(world: &World) {
    world.sh("mkdir code; echo aaa > code/a.in; echo bbb > code/b.in");
    world.write("code/Makefile", MAKEFILE);
}

/// What was compiled, and the result.
fn build(world: &World, flags: &str) -> String {
    let built =
        world.realise(&format!("--remote ../remote --push {flags}")).never_says("not saved");
    format!("{}: {}", built.file("build", "ran"), built.file("build", "all").replace('\n', ", "))
}

#[test]
fn a_make_folder_stays_incremental_on_fresh_runners_and_is_never_stale() {
    if !has(&["make"]) {
        return;
    }
    on_each(&[Root, UserWithOneId, ContainerAsUser], MAKE, |world, _| {
        sources(world);
        assert_eq!(build(world, ""), "a b: aaa plain, bbb plain");
        world.use_store("second").write("code/a.in", "AAA\n");
        assert_eq!(build(world, ""), "a: AAA plain, bbb plain");
        world.use_store("third").write("code/b.in", "BBB\n");
        assert_eq!(build(world, ""), "b: AAA plain, BBB plain");
        // Back to a content that it has had before.
        world.write("code/a.in", "aaa\n");
        assert_eq!(build(world, ""), "a: aaa plain, BBB plain");
        assert_eq!(build(world, "-p flag=other"), "a b: aaa other, BBB other");
        world.edit("code/Makefile", "$(FLAG)", "$(FLAG)!");
        assert_eq!(build(world, "-p flag=other"), "a b: aaa other!, BBB other!");
        world.sh("rm code/b.in");
        assert_eq!(build(world, "-p flag=other"), "a: aaa other!");
    });
}

#[test]
fn a_run_that_stopped_halfway_keeps_its_work_and_forgets_no_change() {
    if !has(&["make"]) {
        return;
    }
    let mut world = World::new(
        &MAKE
            .replace("caches", "timeout = '${{ limit }}'\ncaches")
            .replace("[params]", "[params]\nlimit = '1h'"),
    );
    sources(&world);
    build(&world, "");
    world.sh("echo AAA > code/a.in; echo BBB > code/b.in");
    world
        .set("GOAL", "/mlb/.cache/objects/a.o")
        .set("THEN", "exit 1")
        .mlb("realise --remote ../remote --push")
        .exits(1);
    world.use_store("second").set("GOAL", "").set("THEN", "");
    assert_eq!(build(&world, ""), "b: AAA plain, BBB plain");

    // After an error and after a timeout, `make` removes what it has half written.
    world.sh("echo ccc > code/c.in");
    world.set("HALF", "1").set("THEN", "exit 1").mlb("realise --remote ../remote --push").exits(1);
    world
        .set("THEN", "sleep 1000")
        .mlb("realise --remote ../remote --push -p limit=2s")
        .exits(1)
        .says("timed out");
    assert_eq!(
        build(world.use_store("third").set("THEN", ""), ""),
        "c: AAA plain, BBB plain, ccc plain"
    );
}

#[test]
fn a_cache_leaves_no_trace_in_an_output_that_extends_its_sources() {
    let recipe = "[source.code]\npath = 'code'\n[step.a]\nextends = 'code'\ncaches = ['work']\nrun = 'touch /mlb/.cache/work/x new'\n";
    let mut world = World::new(recipe);
    world.write("code/file", "one");
    world.realise("");
    world.write("code/file", "two");
    assert_eq!(
        world.realise("").step("a")["output"],
        world.use_store("cold").realise("").step("a")["output"]
    );
}

#[test]
fn settings_cap_a_cache_keep_it_here_or_put_it_in_a_folder() {
    let step = "[step.a]\ncaches = ['pip']\ncache = false\npass_env = ['ADD']\nsecrets = ['TOKEN=s3cr3t-t0ken']\n\
                run = 'echo $ADD >> $PIP_CACHE_DIR/f; xargs < $PIP_CACHE_DIR/f > $out/f'\n";
    let mut world = World::new(step);
    let add =
        |world: &mut World, word| world.set("ADD", word).realise("a --remote ../remote --push");
    add(&mut world, "one");
    assert_eq!(add(world.use_store("second"), "two").file("a", "f"), "one two");

    world.write("mlb.toml", format!("[cache.pip]\npush = false\nmax_size = '20'\n{step}"));
    assert_eq!(add(&mut world, "three").file("a", "f"), "one two three");
    add(&mut world, "far-too-long").says("has outgrown its limit");
    assert_eq!(add(&mut world, "four").file("a", "f"), "four");
    assert_eq!(add(world.use_store("third"), "five").file("a", "f"), "one two five");
    world
        .set("ADD", "s3cr3t-t0ken")
        .mlb("realise a")
        .exits(1)
        .says("the cache pip of `a` is not saved");
    assert!(!world.holds_text("../third", "s3cr3t"));

    world.write("mlb.toml", format!("[cache.pip]\npath = '~/pip'\n{step}"));
    add(&mut world, "six");
    assert_eq!(world.read("../home/pip/f"), "six\n");
}

#[test]
fn a_package_cache_never_serves_an_input_that_was_rebuilt_under_its_name() {
    let mut world = World::new(
        "[source.wheels]\npath = '../wheels'\n[step.a]\ninputs = ['wheels']\ntools = ['uv', 'python3']\ncaches = ['uv']\n\
         run = 'ls $UV_CACHE_DIR | wc -l > $out/cached; uv pip install --no-index -f /mlb/wheels --target $out app'\n",
    );
    if !world.lend("uv") {
        return;
    }
    crate::packages::wheel(&world, "../wheels", "app", "1.0", "");
    world.realise("");
    world.write("../wheels/README", "");
    assert_ne!(world.realise("").file("a", "cached"), "0");
    world.sh("touch added.py; zip -q ../wheels/app-1.0-*.whl added.py");
    assert_eq!(world.realise("").file("a", "cached"), "0");
}

#[test]
fn a_make_folder_on_the_host_is_never_stale_either() {
    if !has(&["make"]) {
        return;
    }
    let world = World::new(&format!("{MAKE}[cache.objects]\npath = '~/objects'\n"));
    sources(&world);
    build(&world, "");
    world.write("code/a.in", "AAA\n");
    assert_eq!(build(&world, ""), "a: AAA plain, bbb plain");
    world.sh("rm code/a.in");
    assert_eq!(build(&world, ""), "b: bbb plain");
}

#[test]
fn ninja_and_cargo_rebuild_what_changed_and_nothing_else() {
    let sysroot =
        std::process::Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout;
    let toolchain = String::from_utf8(sysroot).unwrap().trim().to_owned();
    if !has(&["gcc", "ninja"]) {
        return;
    }
    let recipe = format!(
        r#"[source.code]
path = "code"
[step.ninja]
workdir = "code"
tools = ["gcc"]
caches = ["ninja"]
run = 'ninja | grep -o "[ab].c" | sort | xargs > $out/ran; /mlb/.cache/ninja/app || echo $? >> $out/ran'
[step.cargo]
workdir = "code"
tools = ["cc", "{toolchain}/bin/cargo", "{toolchain}/bin/rustc"]
caches = ["target"]
env = {{ CARGO_TARGET_DIR = "/mlb/.cache/target" }}
run = 'cargo run --offline 2>&1 | grep -o "Compiling [a-z]*\|^[0-9]" | xargs > $out/ran'
"#
    );
    let mut world = World::new(&recipe);
    let rules = "builddir = /mlb/.cache/ninja\nrule cc\n  command = gcc -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc\n\
                 rule link\n  command = gcc $in -o $out\n  description = link\nbuild $builddir/a.o: cc a.c\nbuild $builddir/b.o: cc b.c\n\
                 build $builddir/app: link $builddir/a.o $builddir/b.o\n";
    for (name, text) in [
        ("build.ninja", rules),
        ("a.c", "int b(void);\nint main(void) { return b(); }\n"),
        ("b.c", "#include \"value.h\"\nint b(void) { return VALUE; }\n"),
        ("value.h", "#define VALUE 1\n"),
        (
            "Cargo.toml",
            "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\ndep.path = 'dep'\n",
        ),
        ("src/main.rs", "fn main() { println!(\"{}\", dep::ZERO + 1) }\n"),
        ("dep/Cargo.toml", "[package]\nname = 'dep'\nedition = '2021'\n"),
        ("dep/src/lib.rs", "pub const ZERO: u8 = 0;\n"),
    ] {
        world.write(&format!("code/{name}"), text);
    }
    let ran = |world: &World| {
        let built = world.realise("--remote ../remote --push");
        ["ninja", "cargo"].map(|step| built.file(step, "ran"))
    };
    assert_eq!(ran(&world), ["a.c b.c\n1", "Compiling dep Compiling app 1"]);
    world.use_store("second").sh("sed -i s/1/2/ code/value.h code/src/main.rs");
    assert_eq!(ran(&world), ["b.c\n2", "Compiling app 2"]);
}
