use crate::machines::Machine::{ContainerAsUser, Root, UserWithOneId};
use crate::machines::on_each;
use crate::packages::wheel;
use crate::servers::{Web, serve};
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
run = 'make -s | xargs > $out/ran; cp /mlb/.cache/objects/all $out'
"#;
const MAKEFILE: &str = "O = /mlb/.cache/objects
$O/all: $(patsubst %.in,$O/%.o,$(wildcard *.in))
\t@cat $(sort $^) > $@
$O/%.o: %.in
\t@echo $* && echo $$(cat $<) $(FLAG) > $@ && echo $@: $< > $O/$*.d
-include $O/*.d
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
        // The file goes back to a content that it has had before.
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
fn a_change_that_its_tool_is_not_known_to_track_empties_a_build_folder() {
    if !has(&["make", "gcc"]) {
        return;
    }
    let world = World::new(
        "[source.code]\npath = 'code'\n[step.build]\nworkdir = 'code'\ntools = ['gcc']\ncaches = ['objects']\n\
         run = 'make -s | xargs > $out/ran; /mlb/.cache/objects/app > $out/all'\n",
    );
    let makefile = "include Makefile.config\nO = /mlb/.cache/objects\nV = $(shell grep -o [0-9] version.h)\n\
                    $O/app: $O/a.o $O/b.o\n\t@gcc $^ -o $@\n\
                    $O/%.o: %.c\n\t@echo $*; gcc $(DEPS) -DV=$V -DN=$N -c $< -o $@\n-include $O/*.d\n";
    let main =
        "#include <stdio.h>\nint b(void);\nint main(void) { printf(\"%d %d %d\", b(), N, V); }\n";
    for (name, text) in [
        ("Makefile", makefile),
        ("Makefile.config", "N = 1\nDEPS = -MMD\n"),
        ("a.c", main),
        ("b.c", "#include \"b.h\"\n#include \"version.h\"\nint b(void) { return B; }\n"),
        ("b.h", "#define B 1\n"),
        ("version.h", "#define VERSION 1\n"),
    ] {
        world.write(&format!("code/{name}"), text);
    }
    assert_eq!(build(&world, ""), "a b: 1 1 1");
    for (file, from, to, expected) in [
        ("b.h", "1", "2", "b: 2 1 1"),
        ("Makefile.config", "1", "2", "a b: 2 2 1"),
        ("version.h", "1", "2", "a b: 2 2 2"),
        ("Makefile.config", "-MMD", "", "a b: 2 2 2"),
        ("b.h", "2", "3", "a b: 3 2 2"),
        ("b.c", "return B", "return -B", "a b: -3 2 2"),
    ] {
        world.edit(&format!("code/{file}"), from, to);
        assert_eq!(build(&world, ""), expected, "{file}");
    }
}

#[test]
fn a_build_folder_is_kept_only_if_its_tool_reads_what_lists_the_edited_file() {
    let setup = [("setup.py", "from pkg import BLOCK")];
    let cmake =
        |text| [("CMakeLists.txt", "add_executable(app a.c)"), ("cmake/version.cmake", text)];
    for (scripts, mark, edited, expected) in [
        (&setup[..], "lib/pkg/__init__.py", "pkg/__init__.py", "empty"),
        (&setup, ".ninja_log temp.linux/x", "a.h", "empty"),
        (&[("Makefile", "CFLAGS = -MMD")], "", "a.h", "empty"),
        (&[("Makefile", "DEPS = $(O:.o=.d)\n-include $(DEPS)")], "", "a.h", "kept"),
        (&[("Makefile", "-include *.d"), ("mk/v.mk", "V = $(shell cat a.h)")], "", "a.h", "empty"),
        (&[("Makefile", "-include *.d")], "v$(cat /mlb/code/a.h)\n:", "a.h", "empty"),
        (&[("Makefile", "-include *.d")], "v$(cat /mlb/code/a.h)\n:", "a.c", "kept"),
        (&[("Makefile", "")], "", "a.c", "empty"),
        (&[("Makefile", "-include *.d")], "b.o", "a.c", "empty"),
        (&[("Makefile", "-include *.d")], "", "a.c", "kept"),
        (&[("b/CMakeLists.txt", "file(STRINGS ../a.h L)")], "CMakeCache.txt", "a.h", "empty"),
        (
            &cmake("macro(v F)\nfile(READ ${F} L)\nendmacro()\nv(a.h)"),
            "CMakeCache.txt",
            "a.h",
            "empty",
        ),
        (&cmake(""), "CMakeCache.txt", "a.h", "kept"),
        (&cmake(""), "CMakeCache.txt", "a.c", "kept"),
        (&cmake("file(STRINGS\n a.h L)"), "CMakeCache.txt", "a.h", "empty"),
        (&cmake("set(H a.h)\nfile(READ ${H} L)"), "CMakeCache.txt", "a.h", "empty"),
    ] {
        let world = World::new(&format!(
            "[source.code]\npath = 'code'\n[step.a]\nworkdir = 'code'\ncaches = ['build']\n\
             run = '''cd /mlb/.cache/build; if [ -e a.o ]; then echo kept; else echo empty; fi > $out/f\n\
             mkdir -p lib/pkg temp.linux; touch a.o {mark}; echo a.o: a.c a.h > a.d'''\n"
        ));
        world.sh("mkdir -p code/pkg; cd code; touch a.c a.h pkg/__init__.py");
        scripts.iter().for_each(|(name, text)| world.write(&format!("code/{name}"), text));
        world.realise("");
        world.write(&format!("code/{edited}"), "edited");
        assert_eq!(world.realise("").file("a", "f"), expected, "{edited} with {scripts:?}");
    }
}

#[test]
fn what_a_failed_step_wrote_into_a_cache_is_dropped_unless_its_tool_checks_it() {
    let step = "caches = ['work', 'pip']\npass_env = ['STOP']\ntimeout = '${{ limit }}'\nrun = '''cd /mlb/.cache; mkdir -p pip/http-v2\n\
                for f in work/f pip/f pip/http-v2/f; do [ -e $f ] || echo ${STOP:+half} > $f; done\n\
                eval \"$STOP\"; grep -r half . > $out/f || true'''";
    for (settings, stop, flags) in [
        ("", "exit 1", ""),
        ("", "sleep 1000", "-p limit=2s"),
        ("[cache.work]\npath = '~/work'", "exit 1", ""),
    ] {
        let mut world =
            World::new(&format!("[params]\nlimit = '1h'\n[step.a]\n{step}\n{settings}\n"));
        world.set("STOP", stop).mlb(&format!("realise --remote ../remote --push {flags}")).exits(1);
        let next = world.use_store("second").set("STOP", "").realise("--remote ../remote");
        assert_eq!(next.file("a", "f"), "./pip/http-v2/f:half");
    }
}

#[test]
fn a_rebuild_uses_no_folder_cache_and_replaces_the_remotes_result() {
    let mut world = World::new(
        "[step.a]\ncaches = ['work']\npass_env = ['WORD']\n\
         run = 'f=/mlb/.cache/work/f; [ -e $f ] || echo $WORD > $f; cp $f $out'\n",
    );
    let word = |world: &World, flags: &str| {
        world.realise(&format!("--remote ../remote {flags}")).file("a", "f")
    };
    assert_eq!(word(world.set("WORD", "wrong"), "--push"), "wrong");
    assert_eq!(word(world.set("WORD", "right"), "--rebuild --push"), "right");
    assert_eq!(word(&world, "--push"), "right");
    assert_eq!(word(world.use_store("second"), "--no-build"), "right");

    // Results are dated in whole seconds, and the later of two rebuilds wins.
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(word(world.set("WORD", "later"), "--rebuild"), "later");
    world.mlb("cache push --remote ../remote").exits(0);
    // A store that still has the old result neither pushes it back nor keeps it.
    word(world.use_store("store"), "--push");
    assert_eq!(word(&world, "--no-build"), "later");
    assert_eq!(word(world.use_store("third"), "--no-build"), "later");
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

/// It builds a wheel whose one module says what the build saw.
const BACKEND: &str = r#"import os, zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(folder + "/app-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("app.py", os.environ["ARCH"] + " " + open("/mlb/torch/version").read())
        wheel.writestr("app-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: app\nVersion: 1.0\n")
        wheel.writestr("app-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("app-1.0.dist-info/RECORD", "")
    return "app-1.0-py3-none-any.whl"
"#;

#[test]
fn pip_and_uv_keep_their_downloads_and_never_what_they_built() {
    for (tool, install) in [
        ("pip", "/usr/bin/python3 -m pip install --trusted-host 127.0.0.1"),
        ("uv", "uv pip install"),
    ] {
        for settings in ["", "path = '~/cache'"] {
            let mut world = World::new("");
            if !has(&["python3", "pip3", "zip"]) || !world.lend("uv") {
                return;
            }
            let folder = world.path("../index");
            let web = Web::new(move |request| {
                let answer = serve(&folder, request);
                let line_end = answer.iter().position(|byte| *byte == b'\n').unwrap() + 1;
                [
                    &answer[..line_end],
                    b"Cache-Control: max-age=3600\r\nDate: Sat, 01 Jan 2050 00:00:00 GMT\r\n",
                    &answer[line_end..],
                ]
                .concat()
            });
            world.write("mlb.toml", format!(
                "[params]\narch = 'cpu'\n[cache.{tool}]\n{settings}\n[source.torch]\npath = 'torch'\n[source.local]\npath = 'local'\n\
                 [step.a]\ninputs = ['torch', 'local']\nnetwork = true\ntools = ['uv', '/usr/bin/python3']\ncaches = ['{tool}']\nenv = {{ ARCH = '${{{{ arch }}}}' }}\n\
                 run = '{install} --no-build-isolation --no-index -f {}/ -f /mlb/local --target $out app dep near'\n",
                web.url
            ));
            wheel(&world, "../index", "dep", "1.0", "");
            wheel(&world, "local", "near", "1.0", "");
            world.write("app-1.0/backend.py", BACKEND);
            world.write(
                "app-1.0/pyproject.toml",
                "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n",
            );
            world.sh("tar czf ../index/app-1.0.tar.gz app-1.0");
            world.write("torch/version", "2.5");
            let built = |world: &World, flags: &str| {
                world.realise(&format!("--remote ../remote --push {flags}"))
            };
            assert_eq!(built(&world, "").file("a", "app.py"), "cpu 2.5");
            assert!(web.take_downloads(".whl").contains("dep"));
            assert_eq!(
                built(world.use_store("second"), "-p arch=sm_90").file("a", "app.py"),
                "sm_90 2.5"
            );
            world.write("torch/version", "2.6");
            world.sh("echo rebuilt > added.py; zip -q local/near-1.0-*.whl added.py");
            let last = built(&world, "");
            assert_eq!(
                [last.file("a", "app.py"), last.file("a", "added.py")],
                ["cpu 2.6", "rebuilt"]
            );
            assert_eq!(web.take_downloads(".whl"), "", "{tool} {settings}");
        }
    }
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
