//! `mlb develop`: an environment that runs outside mlb.

use crate::indexes::{VENV, project, publish, publish_with, with_index};
use crate::support::{Run, World, has};

const ENV: &str =
    "[source.deps]\npypi = ['lib==1.0']\n[step.env]\nextends = 'venv'\ninstall = ['deps']\n";
/// Packs a wheel by hand, as any backend might: `lib/` becomes `pkg/`, and gets a compiled module.
const WHEEL: &str = r#"[source.code]
path = "."
[step.wheel]
workdir = "code"
tools = ["python3", "gcc"]
run = """
mkdir -p w/pkg-1.dist-info; cp -r lib w/pkg; echo 'V = "made"' > w/pkg/version.py
gcc -shared -fPIC $(python3-config --includes) fast.c -o w/pkg/fast.abi3.so
[ ! -e table ] || cp table w/pkg/table.bin; [ ! -e top.yml ] || cp top.yml w/pkg; [ ! -e cpu.py ] || cp cpu.py w/pkg/backend.py
cd w; printf 'Metadata-Version: 2.1\\nName: pkg\\nVersion: 1\\n' > pkg-1.dist-info/METADATA
zip -qr $out/pkg-1-py3-none-any.whl ."""
[step.env]
extends = "venv"
install = ["wheel"]
"#;

fn develop(world: &World, arguments: &str) -> Run {
    world.mlb(&format!("develop --json {arguments}")).exits(0)
}

fn is_updated(run: Run) -> bool {
    run.json()["develop"]["updated"] == true
}

fn python(world: &World, code: &str) -> String {
    world.write("../code.py", code);
    world.sh(".venv/bin/python ../code.py").trim().into()
}

#[test]
fn the_project_is_added_as_editable_and_a_second_run_changes_only_what_differs() {
    let Some((world, web)) = with_index() else { return };
    let entry_points =
        ("lib-1.0.dist-info/entry_points.txt", "[console_scripts]\nlib = lib:main\n");
    publish_with(
        &world,
        "main",
        "lib-1.0",
        "",
        &[("lib.py", "def main(): import sys; print(sys.prefix)\n"), entry_points],
    );
    publish(&world, "lib-2.0", "");
    project(&world, ".", "app-1.0", "");
    world.write("mlb.toml", format!("{VENV}{ENV}"));
    world.realise("-o ../copy").says("run `mlb develop env --to DIR`");
    web.take_requests();

    world.mlb("develop --locked").exits(2).says("run `mlb develop` without --locked");
    let folder = world.path("../my env 模型");
    let printed = world.sh(r#"$MLB develop -q --to '../my env 模型' > /dev/null; before=$PATH; . '../my env 模型/bin/activate'
                              lib; dirname "$(command -v python)"; deactivate; test "$PATH" = "$before""#);
    assert_eq!(printed, format!("{0}\n{0}/bin\n", folder.display()));
    assert_eq!(web.take_downloads(".whl"), "backend-1.0-py3-none-any");

    assert_eq!(develop(&world, "--locked").json()["develop"]["editable"][0]["name"], "app");
    assert!(!is_updated(develop(&world, "")));
    world.realise("--locked --no-build");
    world.write("app.py", "VERSION = 'edited'\n");
    world.write("added.py", "");
    assert_eq!(python(&world, "import app, added; print(app.VERSION)"), "edited");
    let listed = world.sh("/usr/bin/python3 -m pip --python .venv/bin/python list --editable");
    assert!(listed.contains(world.path("app.py").parent().unwrap().to_str().unwrap()), "{listed}");

    let stamp = || world.sh("stat -c '%i %y' .venv/pyvenv.cfg");
    let before = stamp();
    world.edit("mlb.toml", "lib==1.0", "lib==2.0");
    assert!(is_updated(develop(&world, "")));
    assert_eq!((stamp(), python(&world, "import lib; print(lib.VERSION)")), (before, "2.0".into()));
    assert!(!world.path(".venv/bin/lib").exists());
    develop(&world, "--no-project");
    assert_eq!(python(&world, "import importlib.util as u; print(u.find_spec('app'))"), "None");
}

#[test]
fn what_the_user_does_there_stays_out_of_the_store_and_is_never_lost() {
    let Some((world, _web)) = with_index() else { return };
    let [_, _, other] = ["lib-1.0", "lib-2.0", "other-1.0"].map(|stem| publish(&world, stem, ""));
    world.write("mlb.toml", format!("{VENV}{ENV}"));
    world.write(".venv/pyvenv.cfg", "made by uv");
    world.mlb("develop").exits(2).says("files that mlb did not write");
    world.sh("rm -r .venv");
    develop(&world, "");

    world.sh(&format!("/usr/bin/python3 -m pip --python .venv/bin/python install -q {other}"));
    develop(&world, "").says("they stay: other-1.0");
    world.sh("rm .venv/lib/*/site-packages/lib-1.0.dist-info/METADATA; $MLB develop --repair; test -e .venv/lib/*/site-packages/lib-1.0.dist-info/METADATA");
    world.sh("/usr/bin/python3 -m pip --python .venv/bin/python install -q ../index/main/lib/lib-2.0-*.whl");
    world.mlb("develop").exits(2).says("has to write: lib-2.0");
    world.sh("/usr/bin/python3 -m pip --python .venv/bin/python uninstall -qy lib; $MLB develop");
    world.sh("/usr/bin/python3 -m pip --python .venv/bin/python install -q --force-reinstall ../index/main/lib/lib-1.0-*.whl");
    world.mlb("develop --repair").exits(2).says("uninstall them with it: lib;");
    world.sh("/usr/bin/python3 -m pip --python .venv/bin/python uninstall -qy lib; $MLB develop");
    world.sh("echo 'VERSION = \"mine\"' >> .venv/lib/*/site-packages/lib.py");
    world.mlb("cache verify").exits(0);
    world.edit("mlb.toml", "lib==1.0", "lib==2.0");
    world.mlb("develop").exits(2).says("site-packages/lib.py");

    world.sh("$MLB cache gc --max-size 0; chmod -R u+w ../store; rm -r ../store");
    assert_eq!(python(&world, "import lib, other; print(lib.VERSION)"), "mine");
}

#[test]
fn built_files_are_found_beside_the_sources() {
    let Some((world, _web)) = with_index().filter(|_| has(&["gcc", "python3-config"])) else {
        return;
    };
    let native = |doc: &str| {
        let module =
            format!("static PyModuleDef module = {{PyModuleDef_HEAD_INIT, \"fast\", \"{doc}\"}};");
        world.write("fast.c", format!("#include <Python.h>\n{module}\nPyMODINIT_FUNC PyInit_fast(void) {{ return PyModule_Create(&module); }}\n"));
    };
    native("one");
    world.write("mlb.toml", format!("{VENV}{WHEEL}"));
    world.write(
        "lib/__init__.py",
        "from . import fast, version\ndef where(): return where.__code__.co_filename\n",
    );
    world.write("lib/data/notes.txt", "old");
    world.write("lib/version.py", "V = 'placeholder'\n");
    world.write("lib/fast.abi3.so", "left by a build in place");
    develop(&world, "");
    world.write("lib/added.py", "X = 'added'\n");
    world.write("lib/data/notes.txt", "new");
    let report = "import pkg, pkg.added, importlib.resources as r
print(pkg.fast.__doc__, pkg.version.V, pkg.added.X, (r.files(pkg) / 'data/notes.txt').read_text(), pkg.where())";
    let source = world.path("lib/__init__.py");
    assert_eq!(python(&world, report), format!("one made added new {}", source.display()));

    world.write("lib/version.py", "V = 'edited'\n");
    assert_eq!(python(&world, "import pkg; print(pkg.version.V)"), "edited");

    // Code finds a built file that is no module by its own path.
    native("two");
    world.write("table", "built");
    world.write("top.yml", "old: 1");
    world.write("cpu.py", "B = 'old'\n");
    world.sh("rm lib/added.py");
    develop(&world, "").has("venv=local wheel=built env=built");
    world.write("lib/added.py", "X = 'again'\n");
    world.write("top.yml", "new: 1");
    world.write("cpu.py", "B = 'renamed'\n");
    assert_eq!(python(&world, "import pkg.backend as b; print(b.B)"), "renamed");
    assert_eq!(world.sh("cat .venv/lib/*/site-packages/pkg/top.yml"), "new: 1");
    assert_eq!(python(&world, report), format!("two made again new {}", source.display()));
    assert_eq!(
        python(
            &world,
            "import pkg, pathlib; print(pathlib.Path(pkg.__file__).with_name('table.bin').read_text())"
        ),
        "built"
    );
    world.sh("/usr/bin/python3 -m pip --python .venv/bin/python uninstall -qy pkg; test -s lib/__init__.py -a -s lib/data/notes.txt");
}

#[test]
fn a_step_that_only_reads_the_projects_files_does_not_stand_for_installing_it() {
    let Some((world, _web)) = with_index() else { return };
    project(&world, ".", "app-1.0", "");
    let step = "[source.code]\npath = '.'\n[step.env]\nextends = 'venv'\ninputs = ['code']\nrun = 'cp /mlb/code/app.py $out'\n";
    world.write("mlb.toml", format!("{VENV}{step}"));
    develop(&world, "env");
    assert_eq!(
        python(&world, "import app; print(app.__file__)"),
        world.path("app.py").to_str().unwrap()
    );
    assert!(!is_updated(develop(&world, "env")));
}

#[test]
fn what_cannot_run_outside_is_refused() {
    let world = World::new(
        "[step.plain]\nrun = 'touch $out/f'\n[step.lost]\nrun = 'cd $out; mkdir bin; touch pyvenv.cfg; ln -s /mlb/other/python bin'\n",
    );
    world.mlb("develop").exits(2).says("name one of: plain, lost");
    world.mlb("develop plain").exits(1).says("it is no environment");
    world.mlb("develop lost").exits(1).says("exists only in mlb's sandbox");
    world.mlb("develop lost --to a$b").exits(2).says("name a path without");
    world.mlb("develop lost --to .").exits(2).says("name a new or empty folder");
    assert!(!world.path(".venv").exists());
}
