//! What `install` makes of wheels, and what it shares between environments and machines.

use crate::indexes::{
    VENV, inside, install, installed, origins, publish, publish_sdist, publish_with, with_index,
};
use crate::packages::{serve_channels, wheel};

const WHEELS: &str = "-py3-none-any.whl";

#[test]
fn an_environment_has_bytecode_entry_points_and_the_metadata_that_pip_reads() {
    let Some((world, _web)) = with_index() else { return };
    publish(&world, "lib-1.0", "");
    let files = [
        ("app.py", "import lib\ndef main():\n    print('app with', lib.VERSION)\n"),
        ("templates/broken.py", "{% no Python %}\n"),
        (
            "app-1.0.dist-info/entry_points.txt",
            "[console_scripts]\napp = app:main\n[plugins]\none = app\n",
        ),
        ("app-1.0.data/scripts/legacy", "#!python\nimport sys; print(sys.prefix)\n"),
        ("app-1.0.data/data/share/app/notes", "noted\n"),
        ("app-1.0.data/purelib/more.py", "VERSION = 'more'\n"),
    ];
    publish_with(&world, "main", "app-1.0", "lib", &files);
    install(&world, "pypi = ['app']", "");
    let run = world.realise("").has("venv=built env=built");
    assert_eq!(
        (&*installed(&run), &*origins(&run)),
        ("app-1.0 lib-1.0", "local=0 remote=0 built=2")
    );
    world.realise("--locked").has("venv=local env=local");

    let printed = inside(
        &world,
        "env",
        "app; legacy; cat /mlb/venv/share/app/notes; test ! -e /mlb/venv/bin/one",
    );
    assert_eq!(printed, "app with 1.0\n/mlb/venv\nnoted");
    let imports = inside(&world, "env", "python -Bv -c 'import app, more' 2>&1");
    for module in ["app", "lib", "more"] {
        let is_taken =
            |line: &str| line.contains(".pyc matches ") && line.ends_with(&format!("/{module}.py"));
        assert!(imports.lines().any(is_taken), "{imports}");
    }
    let metadata = "from importlib.metadata import *
print(version('app'), *entry_points(group='plugins').names, all(it.locate().exists() for it in files('app')))";
    assert_eq!(inside(&world, "env", &format!("python -c \"{metadata}\"")), "1.0 one True");

    let pip = "/usr/bin/python3 -m pip --python /mlb/venv/bin/python";
    let listed = inside(&world, "env", &format!("{pip} list --format=freeze; {pip} check"));
    assert_eq!(listed, "app==1.0\nlib==1.0\nNo broken requirements found.");
    let left = format!(
        "{pip} uninstall -qy app; cd /mlb/venv; find . ! -type d | grep -E 'app|more|legacy' || :"
    );
    assert_eq!(inside(&world, "env", &left), "");
}

#[test]
fn a_new_version_has_the_bytecode_of_its_own_files_whichever_have_changed() {
    let Some((mut world, _web)) = with_index() else { return };
    for version in [1, 2] {
        // Version 2 changes one module in ten, drops the first and adds a last.
        let modules = (version..100 + version).map(|number| {
            let value = if number % 10 == 0 { version } else { 0 };
            (format!("many/m{number}.py"), format!("VALUE = {value}\n"))
        });
        let modules = Vec::from_iter(modules);
        let files = Vec::from_iter(modules.iter().map(|(path, text)| (&**path, &**text)));
        publish_with(&world, "main", &format!("lib-{version}.0"), "", &files);
    }
    install(&world, "pypi = ['lib==1.0']", "");
    world.realise("");
    world.edit("mlb.toml", "lib==1.0", "lib==2.0");
    let digests = "cd /mlb/venv/lib/*/site-packages/many; sha256sum __pycache__/*";
    let updated = inside(&world, "env", digests);
    assert_eq!(updated.lines().count(), 100);
    assert_eq!(updated, inside(world.use_store("second"), "env", digests));
}

#[test]
fn changing_one_pin_builds_one_package_and_a_second_project_downloads_nothing() {
    let Some((world, web)) = with_index() else { return };
    for stem in ["app-1.0", "lib-1.0", "tool-1.0", "tool-2.0"] {
        publish(&world, stem, "");
    }
    publish_sdist(&world, "plain-1.0", "", &[]);
    install(&world, "pypi = ['app', 'lib', 'plain', 'tool==1.0']", "");
    assert_eq!(origins(&world.realise("")), "local=0 remote=0 built=4");

    publish(&world, "lib-2.0", "");
    web.take_requests();
    world.edit("mlb.toml", "tool==1.0", "tool==2.0");
    let changed = world.realise("").has("venv=local env=built");
    assert_eq!(installed(&changed), "app-1.0 lib-1.0 plain-1.0 tool-2.0");
    assert_eq!(origins(&changed), "local=3 remote=0 built=1");
    assert_eq!(web.take_downloads(WHEELS), "tool-2.0");

    install(&world, "pypi = ['app', 'lib==1.0', 'tool']", "");
    world.write(
        "../other/mlb.toml",
        world.read("mlb.toml").replace("venv]", "base]").replace("'venv'", "'base'"),
    );
    let second = world.realise("-f ../other/mlb.toml");
    assert_eq!(origins(&second), "local=3 remote=0 built=0");
    assert_eq!(web.take_downloads(WHEELS), "");
    let inodes = [changed, second].map(|run| {
        world.sh(&format!(
            "stat -c %i {}/lib/python*/site-packages/app.py",
            run.path("env").display()
        ))
    });
    assert_eq!(inodes[0], inodes[1]);
}

#[test]
fn a_fresh_store_needs_neither_an_index_nor_a_solver() {
    let Some((mut world, web)) = with_index() else { return };
    publish(&world, "app-1.0", "plain");
    publish(&world, "tool-1.0", "");
    publish_sdist(&world, "plain-1.0", "", &[]);
    install(&world, "pypi = ['app']", "");
    world.realise("--remote ../remote --push");
    web.take_requests();

    world.sh("mv ../lent/uv ../uv");
    world.write_script("../lent/uv", "exit 1");
    let pulled = world.use_store("second").realise("--locked --no-build --remote ../remote");
    assert_eq!(installed(&pulled), "app-1.0 plain-1.0");
    assert_eq!(
        inside(&world, "env --remote ../remote", "python -c 'import plain; print(plain.VERSION)'"),
        "1.0"
    );
    assert!(web.take_requests().is_empty());

    // The remote serves each package by itself, to an environment that it has never seen.
    world.sh("mv ../uv ../lent/uv");
    world.use_store("third").edit("mlb.toml", "'app'", "'app', 'tool'");
    assert_eq!(origins(&world.realise("--remote ../remote")), "local=0 remote=2 built=1");
    assert_eq!(web.take_downloads(WHEELS), "backend-1.0 tool-1.0");
}

#[test]
fn wheels_of_a_step_or_a_folder_go_onto_an_environment_and_replace_older_versions() {
    let Some((world, _web)) = with_index() else { return };
    publish_with(&world, "main", "app-1.0", "", &[("old/only.py", "")]);
    publish(&world, "lib-1.0", "");
    wheel(&world, "built", "app", "2.0", "lib");
    wheel(&world, "vendor", "own", "1.0", "");
    let rest = "[source.vendor]\npath = 'vendor'\n[source.built]\npath = 'built'\n\
                [step.wheel]\ninputs = ['built']\nrun = 'cp /mlb/built/* $out'\n\
                [step.env]\nextends = 'base'\ninstall = ['wheel', 'vendor']";
    let base =
        "[source.deps]\npypi = ['app', 'lib']\n[step.base]\nextends = 'venv'\ninstall = ['deps']";
    world.write("mlb.toml", format!("{VENV}{base}\n{rest}"));
    let run = world.realise("env");
    assert_eq!(installed(&run), "app-2.0 lib-1.0 own-1.0");
    assert!(!run.names("env").contains("old/"));
    run.never_says("replaces files");
    assert_eq!(inside(&world, "env", "python -c 'import app, own; print(app.VERSION)'"), "2.0");
}

#[test]
fn two_packages_with_different_files_at_one_path_get_a_warning() {
    let Some((world, _web)) = with_index() else { return };
    for name in ["one", "two"] {
        let files = [("space/__init__.py", ""), ("space/name.py", &*format!("NAME = '{name}'"))];
        publish_with(&world, "main", &format!("{name}-1.0"), "", &files);
    }
    install(&world, "pypi = ['one', 'two']", "");
    world.realise("").says("two-1.0").says("space/name.py").never_says("__init__");
    assert_eq!(
        inside(&world, "env", "python -c 'from space.name import NAME; print(NAME)'"),
        "two"
    );
}

#[test]
fn an_environment_without_a_python_takes_no_wheels() {
    let Some((world, _web)) = with_index() else { return };
    publish(&world, "lib-1.0", "");
    install(&world, "pypi = ['lib']", "");
    world.edit("mlb.toml", "python3 -m venv --without-pip $out", "touch $out/f");
    world.mlb("realise").exits(1).says("no Python").says("venv");
}

#[test]
fn uv_is_fetched_once_by_the_users_pip_where_it_is_missing() {
    let Some((mut world, web)) = with_index() else { return };
    let (uv, version) = (world.sh("readlink ../lent/uv; rm ../lent/uv"), "0.12.21");
    let (path, script) = (
        format!("uv-{version}.data/scripts/uv"),
        format!("#!/bin/sh\nexec {} \"$@\"\n", uv.trim()),
    );
    world.write(&format!("../unpacked/{path}"), script);
    world.sh(&format!("chmod +x ../unpacked/{path}"));
    publish(&world, &format!("uv-{version}"), "");
    publish(&world, "lib-1.0", "");
    let index = world.env.remove("UV_DEFAULT_INDEX").unwrap();
    // If pip failed, mlb would turn to conda-forge.
    let _channels = serve_channels(world.set("PIP_INDEX_URL", index));
    install(&world, "pypi = ['lib']", "");
    assert_eq!(installed(&world.realise("")), "lib-1.0");
    assert!(web.take_downloads(WHEELS).contains("uv-"));
    world.realise("--update deps");
    assert!(!web.take_downloads(WHEELS).contains("uv-"));
}

#[test]
fn a_second_machine_finds_a_locked_wheel_whose_name_uv_respells() {
    let Some((mut world, _web)) = with_index() else { return };
    publish(&world, "My.Lib-1.0", "");
    world.write(
        "pyproject.toml",
        "[project]\nname = 'app'\nversion = '1'\ndependencies = ['my-lib']\n",
    );
    world.sh("mv ../index/main/{My.Lib,my-lib}; uv lock --quiet --python /usr/bin/python3");
    install(&world, "pypi = 'uv.lock'", "");
    world.mlb("lock").exits(0);
    assert_eq!(installed(&world.use_store("second").realise("--locked")), "My.Lib-1.0");
}
