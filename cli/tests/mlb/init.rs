//! `mlb init`, whose recipes must build as they are written.

use crate::fixtures::has_venv;
use crate::oci::busybox;
use crate::packages::{channel, serve_channels, wheel};
use crate::servers::Web;
use crate::support::{Run, World, as_each_user, callers_tool, has};

/// The text as Windows editors save it.
fn with_bom_and_crlf(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

fn init(world: &World) -> Run {
    world.sh("rm -f mlb.toml mlb.lock");
    world.mlb("init").exits(0).says("mlb realise")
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
        ("requirements.txt", "-r gone.txt\n", "gone.txt: there is no such file"),
        ("requirements.txt", "-r requirements.txt\n", "without end"),
    ] {
        world.write(file, text);
        world.mlb("init").exits(2).says(words);
        assert!(!world.path("mlb.toml").exists());
        world.mlb(&format!("init {file}")).exits(2).says("name a folder");
        world.sh(&format!("rm {file}"));
    }
}

#[test]
fn requirements_are_pinned_where_they_can_be_and_installed_where_not() {
    let mut world = World::new("");
    if !has(&["zip", "pip3"]) || !has_venv(&world) {
        return;
    }
    for (folder, name) in [("../index/app", "app"), ("../index/tool", "tool"), ("vendored", "own")]
    {
        wheel(&world, folder, name, "1.0", "");
    }
    let web = Web::of_folder(world.path("../index"));
    world.set("PIP_INDEX_URL", &web.url);
    world.write("pyproject.toml", "[tool.ruff]\nline-length = 100\n");
    world.write("requirements.txt", with_bom_and_crlf("# 依赖\n  app == 1.0  # why\n\n"));
    init(&world).says("found requirements.txt\n");
    builds(&world, "python=built env=built");
    world.write("requirements.txt", "app ; sys_platform == 'win32'\n");
    builds(&world, "python=local env=built");

    // A folder that pip has to build, with a backend that needs no download.
    world.write(
        "vendored/pyproject.toml",
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n",
    );
    world.write("vendored/backend.py", "import shutil\ndef build_wheel(folder, *_):\n    return shutil.copy('own-1.0-py3-none-any.whl', folder).split('/')[-1]\n");
    world.sh("mv vendored \"l'été\"; mkdir lists; echo tool > lists/base.txt");
    let list = with_bom_and_crlf("-r lists/base.txt\napp\n-e .\n./l'été\n");
    world.write("requirements.txt", Vec::from_iter(list.encode_utf16().flat_map(u16::to_le_bytes)));
    init(&world).says("not UTF-8").says("not pinned: ./l'été");
    builds(&world, "python=local deps=built env=built");
    assert_eq!(python_prints(&world, "import app, tool, own; print(own.VERSION)"), "1.0");
}

#[test]
fn a_c_extension_whose_version_and_dependencies_are_dynamic_is_built() {
    let mut world = World::new("");
    world.take_callers_settings();
    if !has(&["gcc", "zip"]) || !has_venv(&world) {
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
    init(&world).says("found pyproject.toml, setup.py, Dockerfile").says("-p version=");
    assert!(!world.read("mlb.toml").contains("network = true"));
    let run = builds(&world, "python=built deps=built build-env=built wheel=built env=built");
    assert!(run.names("wheel").starts_with("fast-0.0.0.dev0-cp3"));
    assert_eq!(python_prints(&world, "import fast, six; print(fast.__doc__)"), "in C");
    world.write("my [venv]/litter", "");
    world.realise("--no-build");
}

#[test]
fn what_a_package_needs_is_read_without_running_it() {
    let world = World::new("");
    let recipe_of = |files: &[(&str, &str)]| {
        world.sh("rm -rf ./*");
        files.iter().for_each(|(file, text)| world.write(file, text));
        init(&world);
        world.read("mlb.toml")
    };
    let script = "import os, numpy as np\nfrom Cython.Build import cythonize\n\
                  setup(ext_modules=cythonize('a.pyx'), install_requires=[\n 'a>1', # one\n \"b; os_name == 'x'\"\n])";
    let recipe = recipe_of(&[("setup.py", script), ("src/a.cpp", "")]);
    for line in [
        r#"pypi = ["a>1", "b; os_name == 'x'"]"#,
        r#"pypi = ["setuptools", "wheel", "cython", "numpy"]"#,
        r#"tools = ["gcc", "g++"]"#,
    ] {
        assert!(recipe.contains(line), "{recipe}");
    }
    let recipe = recipe_of(&[("setup.py", "import torch"), ("requirements.txt", "torch==2.5.1")]);
    assert!(
        recipe.contains("[step.build-env]\nextends = \"deps\"") && !recipe.contains("torch"),
        "{recipe}"
    );
    let config = "[options]\ninstall_requires =\n  a\n  # why\n  b\nzip_safe = no\n";
    let recipe = recipe_of(&[("setup.py", "setup()"), ("setup.cfg", config), ("example.c", "")]);
    assert!(recipe.contains(r#"pypi = ["a", "b"]"#) && !recipe.contains("gcc"), "{recipe}");
    let recipe = recipe_of(&[("setup.py", "setup(install_requires=['a'] + MORE)")]);
    assert!(recipe.contains("network = true"), "{recipe}");
    let recipe = recipe_of(&[(
        "pyproject.toml",
        &with_bom_and_crlf("[project]\nname = 'app'\ndependencies = ['a']\n"),
    )]);
    assert!(
        recipe.contains(r#"pypi = "pyproject.toml""#) && !recipe.contains("step.wheel"),
        "{recipe}"
    );
}

#[test]
fn a_dependency_that_is_added_to_pyproject_reaches_the_env() {
    let mut world = World::new("");
    world.take_callers_settings();
    world.sh("rm mlb.toml");
    world.write("pyproject.toml", "[project]\nname = 'app'\ndependencies = ['six']\n");
    if has_venv(&world) {
        init(&world);
        world.realise("");
        world.edit("pyproject.toml", "'six'", "'six', 'idna'");
        world.mlb("run env -- python -m idna.idnadata").exits(0).says("input");
    }
}

#[test]
fn an_environment_file_is_installed_by_micromamba_or_conda() {
    for tool in ["micromamba", "conda"] {
        let mut world = World::new("");
        if !has(&["bzip2"]) || !world.lend(tool) {
            continue;
        }
        let path = format!("{}:/usr/bin:/bin", world.path("../lent").display());
        world.set("PATH", path);
        channel(&world, &["app-1:zlib", "zlib-1"]);
        let _web = serve_channels(&mut world);
        world.write(
            "environment.yaml",
            with_bom_and_crlf("channels: [ours]\ndependencies:\n  - app  # почему\n"),
        );
        world.write("requirements.txt", "app\n");
        init(&world).says("requirements.txt is left out");
        assert!(world.read("mlb.toml").contains(&format!("tools = [\"{tool}\"]")));
        assert_eq!(builds(&world, "env=built").file("env", "share/zlib"), "1");
    }
}

#[test]
fn pip_replaces_only_those_of_condas_packages_that_its_list_names() {
    if callers_tool("micromamba").is_none() || !has(&["zip"]) {
        return;
    }
    let mut world = World::new("");
    world.take_callers_settings();
    wheel(&world, "wheels", "app", "1.0", "six");
    world.write(
        "environment.yml",
        "channels: [conda-forge]\ndependencies:\n- python>=3.9,<3.12\n- six=1.16\n- idna\n\
         - pip:\n  - wheels/app-1.0-py3-none-any.whl\n  - idna==3.7\n",
    );
    init(&world).says("python=3.11");
    builds(&world, "python=built env=built");
    let code = "import app, idna, six; print(idna.__version__, six.__version__)";
    assert_eq!(python_prints(&world, code), "3.7 1.16.0");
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
