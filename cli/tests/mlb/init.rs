//! `mlb init`, whose recipes must build as they are written.

use crate::fixtures::{has_venv, with_fixture};
use crate::indexes::{project, publish, publish_with, with_index};
use crate::oci::busybox;
use crate::packages::{channel, serve_channels, wheel};
use crate::servers::Web;
use crate::support::{Run, World, as_each_user, has};

const COMMIT: &str =
    "git -c user.name=t -c user.email=t@example.org commit -q --allow-empty -m one";

/// The text as Windows editors save it.
fn with_bom_and_crlf(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

fn init(world: &World) -> Run {
    init_with(world, "")
}

fn init_with(world: &World, flags: &str) -> Run {
    world.sh("/bin/rm -f mlb.toml mlb.lock");
    world.mlb(&format!("init {flags}")).exits(0).says("mlb realise")
}

/// Checks that the recipe for a project of these files has each of the texts, and none of those after a `!`.
#[track_caller]
fn writes(files: &[(&str, &str)], texts: &[&str]) -> Run {
    let world = World::new("");
    files.iter().for_each(|(file, text)| world.write(file, text));
    let (run, recipe) = (init(&world), world.read("mlb.toml"));
    for text in texts {
        let unwanted = text.strip_prefix('!');
        assert_eq!(
            recipe.contains(unwanted.unwrap_or(text)),
            unwanted.is_none(),
            "{text}\n{recipe}"
        );
    }
    run
}

/// Builds the recipe, and checks that a second run has nothing to do.
#[track_caller]
fn builds(world: &World, steps: &str) -> Run {
    let run = world.realise("").has(steps);
    world.realise("--locked --offline").has(&steps.replace("built", "local"));
    run
}

/// What a line of Python prints in `env`.
fn python_prints(world: &World, code: &str) -> String {
    let recipe = world.read("mlb.toml");
    let step =
        format!("[step.try]\ninputs = ['env']\nrun = '''python -c '{code}' > $out/printed'''");
    world.write("mlb.toml", format!("{recipe}{step}"));
    let printed = world.realise("try").file("try", "printed");
    world.write("mlb.toml", recipe);
    printed
}

#[test]
fn a_starter_builds_in_any_folder_and_is_never_overwritten() {
    as_each_user("", |world| {
        init(world).says("starter");
        assert_eq!(builds(world, "hello=built").file("hello", "hello.txt"), "Hello, world");

        world.write("../name", "-l'été \"${{ x }}\" $(touch run) 模型\\\n[step.x]");
        // The advice is followed as it was printed.
        world.sh(r#"$MLB init -- "$(cat ../name)" 2> ../said; rm mlb.toml
                    eval "$(sed -n '/^  cd /,$ { s/  mlb /$MLB /; p }' ../said)""#);
        assert!(!world.path("run").exists());

        let reply = world.mlb("init --json").exits(0).json();
        assert_eq!(reply["recipe"], world.path("mlb.toml").to_str().unwrap());
        world.sh("echo '# mine' > mlb.toml");
        assert_eq!(world.mlb("init --json").exits(2).says("move it away").json()["ok"], false);
        assert_eq!(world.read("mlb.toml"), "# mine\n");
    });
}

#[test]
fn a_broken_file_is_named_and_nothing_is_written() {
    let world = World::new("");
    world.sh("rm mlb.toml");
    for (file, text, words) in [
        ("pyproject.toml", "[project]\nname = x\n", "pyproject.toml: line 2"),
        ("environment.yaml", "name: x\n", "no list of `dependencies`"),
        ("pyproject.toml", "[project]\nrequires-python = '<3'\n", "no Python 3 fits `<3`"),
        ("uv.lock", "<<<<<<< HEAD\n", "uv.lock: line 1"),
    ] {
        world.write(file, text);
        world.mlb("init").exits(2).says(words);
        assert!(!world.path("mlb.toml").exists());
        world.mlb(&format!("init {file}")).exits(2).says("name a folder");
        world.sh(&format!("rm {file}"));
    }
}

#[test]
fn the_quickstart_is_built_on_a_machine_that_has_only_mlb() {
    let mut world = with_fixture("quickstart");
    if !has(&["zstd"]) || !has_venv(&world) {
        return;
    }
    let (committed, path) = (world.read("mlb.toml"), world.env["PATH"].clone());
    let hosts_python = world.sh("python3 -c 'import sys; print(f\"3.{sys.version_info[1]}\")'");
    world.set("PATH", world.path("../nothing"));
    init(&world).says("mlb realise test");
    assert_eq!(world.read("mlb.toml"), committed);
    // The wheel is to be imported by the host's Python.
    world.write(".python-version", hosts_python);
    init(&world);
    let run = world.realise("env wheel test");
    assert!(run.file("test", "junit.xml").contains(r#"failures="0" skipped="0" tests="2""#));
    world.realise("--locked --offline --no-build env wheel test");
    world.mlb("export env --to ../env.tar.zst").exits(0);

    world.set("PATH", path).set("WHEEL", run.path("wheel").join(run.names("wheel")));
    let exported = world.sh("tar -tf ../env.tar.zst");
    assert!(exported.contains("usr/bin/bash\n") && !exported.contains("/cc1\n"));
    world.sh(r#"python3 -m zipfile -e "$WHEEL" ../unpacked"#);
    assert!(!world.holds_text("../unpacked", "/mlb/"));
    let audit = world.sh(r#"cp "$WHEEL" .; $MLB run build-env -- auditwheel show ./*.whl"#);
    let tag = audit.split('"').find(|word| word.starts_with("manylinux_")).unwrap();
    assert!(run.names("wheel").contains(tag), "{audit}");
    let norm = world
        .sh(r#"python3 -m venv ../venv; ../venv/bin/pip install -q --no-compile "$WHEEL"
                           ../venv/bin/python -c 'import fastnorm; print(fastnorm.norm([3, 4]))'"#);
    assert_eq!(norm, "5.0\n");
}

#[test]
fn the_hosts_tools_build_a_c_extension_whose_version_and_dependencies_are_dynamic() {
    let mut world = World::new("");
    world.take_callers_settings();
    if !has(&["gcc", "git"]) || !has_venv(&world) {
        return;
    }
    let pyproject = "[build-system]\nrequires = [' setuptools>=64 ', 'setuptools-scm']\n\
                     [project]\nname = 'fast'\ndynamic = ['version', 'dependencies']\n\
                     [tool.setuptools]\npy-modules = []\ndynamic.dependencies.file = ['code/needs.txt']\n\
                     [tool.setuptools_scm]\n";
    world.write("pyproject.toml", with_bom_and_crlf(pyproject));
    world.write(
        "setup.py",
        "from setuptools import *\nsetup(ext_modules=[Extension('fast', ['fast.c'])])\n",
    );
    world.write(
        "fast.c",
        "#include <Python.h>\nstatic PyModuleDef module = {PyModuleDef_HEAD_INIT, \"fast\", \"in C\"};\n\
         PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }\n",
    );
    world.write("code/needs.txt", "six\n");
    world.write("my [venv]/pyvenv.cfg", "");
    world.write("Dockerfile", "FROM scratch\n");
    world.sh(&format!("git init -q; {COMMIT}; git tag v1.9"));
    init_with(&world, "--host-tools").says("found pyproject.toml, setup.py, Dockerfile");
    assert!(!world.read("mlb.toml").contains("network = true"));
    let run = builds(&world, "python=built deps=built build-env=built wheel=built env=built");
    assert!(run.names("wheel").starts_with("fast-1.9-cp3"));
    assert_eq!(python_prints(&world, "import fast, six; print(fast.__doc__)"), "in C");
    world.write("my [venv]/litter", "");
    world.realise("--no-build");
}

#[test]
fn the_version_is_what_setuptools_scm_would_give() {
    let world = World::new("");
    if !has(&["git"]) {
        return;
    }
    world.write("pyproject.toml", "[build-system]\nrequires = ['hatch-vcs']\n");
    init(&world);
    let step =
        "[step.try]\nenv.V = '${{ version or probe.version }}'\nrun = 'echo $V > $out/version'\n";
    world.write("mlb.toml", world.read("mlb.toml") + step);
    let version = |flags: &str| world.realise(&format!("try {flags}")).file("try", "version");
    assert_eq!(version(""), "0.1.dev0");
    world.sh(&format!("git init -q; {COMMIT}; git tag py3lib-v1.9"));
    assert_eq!(version(""), "1.9");
    let commit = world.sh(&format!("{COMMIT}; git rev-parse --short=9 HEAD"));
    assert_eq!(version(""), format!("1.10.dev1+g{}", commit.trim()));
    assert_eq!(version("-p version=2.0"), "2.0");
}

#[test]
fn later_edits_to_requirements_and_pyproject_reach_the_env() {
    let mut world = World::new("");
    if !has(&["zip"]) || !has_venv(&world) || !world.lend("uv") {
        return;
    }
    for name in ["app", "tool", "extra"] {
        wheel(&world, &format!("../index/{name}"), name, "1.0", "");
    }
    let web = Web::of_folder(world.path("../index"));
    world.set("PIP_INDEX_URL", &web.url);
    world.write("pyproject.toml", "[project]\nname = 'mine'\nversion = '1'\ndependencies = []\n");
    let list = with_bom_and_crlf("# 依赖\n  app == 1.0  # why\n\n");
    world.write("requirements.txt", Vec::from_iter(list.encode_utf16().flat_map(u16::to_le_bytes)));
    init_with(&world, "--host-tools").says("found pyproject.toml, requirements.txt\n");
    builds(&world, "python=built env=built");
    world.write("requirements.txt", "app\ntool\n");
    world.edit("pyproject.toml", "[]", "['extra']");
    assert_eq!(python_prints(&world, "import app, tool, extra; print(extra.VERSION)"), "1.0");
}

#[test]
fn what_a_package_needs_is_read_without_running_it() {
    let script = "import os, numpy as np\nfrom Cython.Build import cythonize\n\
                  setup(ext_modules=cythonize('a.pyx'), install_requires=[\n 'a>1', # one\n \"b; os_name == 'x'\"\n])";
    writes(
        &[("setup.py", script), ("src/a.cpp", "")],
        &[
            r#"pypi = ["a>1", "b; os_name == 'x'"]"#,
            r#"pypi = ["setuptools", "wheel", "cython", "numpy", "build", "auditwheel", "patchelf"]"#,
            r#"system = ["gcc", "gxx", "ccache""#,
        ],
    );
    writes(
        &[("setup.py", "import torch"), ("requirements.txt", "torch==2.5.1")],
        &["[step.build-env]\nextends = \"deps\"", "!torch"],
    );
    let config = "[options]\ninstall_requires =\n  a\n  # why\n  b\nzip_safe = no\n";
    writes(
        &[("setup.py", "setup()"), ("setup.cfg", config), ("example.c", "")],
        &[r#"pypi = ["a", "b"]"#, "!toolchain", "!auditwheel"],
    );
    writes(&[("setup.py", "setup(install_requires=['a'] + MORE)")], &[r#"pypi = ["."]"#]);
    let application = with_bom_and_crlf("[project]\nname = 'app'\ndependencies = ['a']\n");
    writes(&[("pyproject.toml", &application)], &[r#"pypi = "pyproject.toml""#, "!step.wheel"]);
    writes(
        &[
            ("pyproject.toml", "[build-system]\nrequires = ['maturin']\n"),
            ("rust/Cargo.toml", ""),
            ("rust-toolchain.toml", "[toolchain]\nchannel = '1.90'\n"),
        ],
        &[r#""rust=1.90""#, r#"env.MANIFEST = "rust/Cargo.toml""#],
    )
    .says("there is no Cargo.lock");
}

#[test]
fn python_is_the_one_that_the_project_names_or_allows() {
    for (range, spec) in
        [(">=3.8", "3.12"), (">=3.9,<3.12", "3.11"), ("~=3.13", "3.13"), ("==3.10.4", "3.10.4")]
    {
        let pyproject = format!("[project]\nrequires-python = '{range}'\n");
        writes(&[("pyproject.toml", &pyproject)], &[&format!("[\"python={spec}\"]")]);
    }
    writes(
        &[("pyproject.toml", "[tool.poetry.dependencies]\npython = '~3.10'\n")],
        &["python=3.10"],
    );
    writes(&[("setup.py", "setup(python_requires='<3.12')")], &["python=3.11"]);
    writes(&[("requirements.txt", ""), (".python-version", "# why\n3.9.18\n")], &["python=3.9.18"]);
    writes(&[("requirements.txt", ""), (".python-version", "pypy3.10\n")], &["python=3.12"])
        .says("`pypy3.10` is no plain version");
}

#[test]
fn the_projects_own_lock_is_taken_with_what_its_tests_need() {
    let lock = "[[package]]\nname = 'pytest'\nwheels = [{ url = 'pytest-8-py3-none-any.whl' }]\n";
    let with = |file, tables: &str, texts: &[&str]| {
        let pyproject = format!("[project]\nname = 'app'\n{tables}");
        let files = [
            ("pyproject.toml", &*pyproject),
            (file, lock),
            ("requirements.txt", ""),
            ("tests/test_a.py", ""),
        ];
        writes(&files, texts).says("requirements.txt is left out");
    };
    let extra = "optional-dependencies = { gpu = [], testing = ['pytest'] }";
    with(
        "uv.lock",
        extra,
        &[
            "# extras = [\"gpu\", \"testing\"]",
            "pypi = \"uv.lock\"\nextras = [\"testing\"]",
            "!toolchain",
        ],
    );
    with("uv.lock", "[dependency-groups]\ndev = ['pytest']", &["step.test]", "!test-env"]);
    with("uv.lock", "[dependency-groups]\nci = ['pytest']", &["\ngroups = [\"ci\"]"]);
    with(
        "poetry.lock",
        "[tool.poetry.group.test]\noptional = true",
        &["pypi = \"poetry.lock\"\ngroups = [\"test\"]"],
    );
    with(
        "pixi.lock",
        "[tool.pixi.environments]\ntest = []",
        &["conda = \"pixi.lock\"\nenvironment = \"test\"", "!pypi"],
    );
    writes(
        &[("uv.lock", ""), ("member/pyproject.toml", ""), ("member/test_a.py", "")],
        &["!pytest"],
    );
    writes(&[("setup.py", ""), ("test_a.py", "")], &[r#"install = ["test-wheels", "wheel"]"#]);
    writes(
        &[("requirements.txt", ""), ("requirements-dev.txt", ""), ("a_test.py", "")],
        &[r#"pypi = ["-r requirements.txt", "-r requirements-dev.txt", "pytest"]"#],
    );
}

#[test]
fn a_dependency_without_a_wheel_gets_a_compiler_that_the_env_does_not_keep() {
    let roots = [
        "[step.deps]\nextends = \"python\"\nroot = \"toolchain\"",
        "[step.env]\nextends = \"deps\"\nroot = \"system\"",
    ];
    writes(&[("uv.lock", "[[package]]\nname = 'a'\nsdist = { url = 'a-1.tar.gz' }\n")], &roots);
    writes(&[("requirements.txt", "--no-binary a\na\n")], &roots);
}

#[test]
fn an_environment_file_is_installed() {
    let mut world = World::new("");
    if !has(&["bzip2"]) || !world.lend("micromamba") {
        return;
    }
    channel(&world, &["app-1:zlib", "zlib-1"]);
    let _web = serve_channels(&mut world);
    world.write("environment.yaml", with_bom_and_crlf("channels: [ours]\ndependencies: [app]\n"));
    // This channel has no system.
    init_with(&world, "--host-tools");
    assert_eq!(builds(&world, "env=built").file("env", "share/zlib"), "1");
}

#[test]
fn pip_adds_only_what_an_environment_file_lacks() {
    let environment =
        with_bom_and_crlf("dependencies:\n  - pytorch::pytorch  # почему\n  - pip: [a]\n");
    writes(
        &[
            ("environment.yaml", &environment),
            ("pyproject.toml", "[project]\ndependencies = ['torch', 'a', 'b>1']\n"),
            ("requirements.txt", ""),
        ],
        &[r#"conda = "environment.yaml""#, r#"pypi = ["b>1"]"#],
    )
    .says("requirements.txt is left out");
}

#[test]
fn an_applications_dockerfile_is_what_a_bare_realise_builds() {
    let world = World::new("");
    if !busybox(&world) {
        return;
    }
    world.write("Dockerfile", with_bom_and_crlf("FROM oci:../base\nRUN echo made > /file\n"));
    init(&world);
    assert_eq!(builds(&world, "image:2=built image=built").file("image", "file"), "made");
    world.write("requirements.txt", "app\n");
    init(&world).says("mlb realise env");
    builds(&world, "image:2=local image=local");
}

#[test]
fn in_a_uv_workspace_an_edit_rebuilds_only_what_depends_on_it() {
    let Some((world, _web)) = with_index() else { return };
    publish(&world, "lib-1.0", "");
    // These stand in for the tools of the same names.
    let build = "import backend, sys\ndef main(): backend.build_wheel(sys.argv[-1])\n";
    let entry_points = (
        "build-1.0.dist-info/entry_points.txt",
        "[console_scripts]\npyproject-build = build:main\n",
    );
    publish_with(&world, "main", "build-1.0", "", &[("build.py", build), entry_points]);
    let pytest = "import runpy, sys\nrunpy.run_path('tests/test_it.py'); open(sys.argv[1].split('=')[1], 'w')\n";
    publish_with(&world, "main", "pytest-1.0", "", &[("pytest.py", pytest)]);

    world.write("pyproject.toml", "[tool.uv.workspace]\nmembers = ['my libs/*']\n[tool.uv.sources]\nbase.workspace = true\n[dependency-groups]\ndev = ['pytest']\n");
    for (name, needs) in [("app", "base"), ("base", "lib"), ("tool", "lib")] {
        project(
            &world,
            &format!("my libs/{name}"),
            &format!("{name}-1.0"),
            &format!("dependencies = ['{needs}']"),
        );
        world.write(
            &format!("my libs/{name}/tests/test_it.py"),
            format!("import {name}, {needs}\n"),
        );
    }
    init_with(&world, "--host-tools").says("run `uv lock`");
    world.sh("uv lock --quiet --python /usr/bin/python3");
    init_with(&world, "--host-tools");
    world.realise("test");
    world.write("my libs/base/base.py", "VERSION = 'edited'\n");
    let built = world.realise("test").steps().into_iter().filter(|step| step["status"] == "built");
    let built = Vec::from_iter(built.map(|step| step["name"].as_str().unwrap().to_owned()));
    assert_eq!(built, ["base-wheel", "app-env", "app-test", "base-env", "base-test"]);
    assert_eq!(
        world.mlb("develop --json").exits(0).json()["develop"]["editable"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
}

#[test]
fn nothing_of_a_workspace_is_left_out_or_taken_from_an_index() {
    let member =
        |name| format!("[[package]]\nname = '{name}'\nsource = {{ editable = '{name}' }}\n");
    let lock = format!("manifest.members = ['hook', 'user']\n{}{}", member("hook"), member("user"));
    let user =
        "build-system.requires = ['Hook', 'other']\ntool.uv.sources.other.path = '../other'\n";
    let files = [
        ("pyproject.toml", "[tool.uv.workspace]\n"),
        ("uv.lock", &lock),
        ("hook/pyproject.toml", ""),
        ("user/pyproject.toml", user),
        ("tests/test_all.py", ""),
    ];
    writes(
        &files,
        &[
            r#"install = ["build-wheels-2", "hook-wheel"]"#,
            "./user/../other",
            "!Hook",
            "[step.workspace-test]",
        ],
    );
}
