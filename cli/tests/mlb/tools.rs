use crate::support::{SYSTEM_PATH, World, as_each_user, has};

fn recipe(tools: &str, run: &str) -> String {
    format!("[step.a]\ntools = [{tools}]\nrun = '''{run}'''\n")
}

fn put_on_path(world: &mut World, folder: &str) {
    let path = format!("{}:{SYSTEM_PATH}", world.path(folder).display());
    world.set("PATH", path);
}

#[test]
fn an_undeclared_compiler_or_python_says_what_to_declare() {
    if !has(&["cc", "gcc", "python3"]) {
        return;
    }
    as_each_user("", |world| {
        for (run, name) in [
            ("cc --version", "cc"),
            ("/usr/bin/gcc --version", "gcc"),
            ("env python3 -c 1", "python3"),
            ("nvcc", "nvcc"),
        ] {
            world.write("mlb.toml", recipe("", run));
            world.mlb("realise").exits(1).says(&format!("tools = [\"{name}\"]"));
        }
        world.write(
            "mlb.toml",
            recipe(
                "'gcc'",
                "echo 'int main() { return 0; }' | gcc -x c - -o $out/a; $out/a; ! python3 -c 1",
            ),
        );
        world.realise("");
    });
}

#[test]
fn replacing_a_tool_at_the_same_path_is_a_miss_that_names_it() {
    let mut world = World::new(&recipe("'cc'", "cc > $out/f"));
    put_on_path(&mut world, "../bin");
    // Neither version has anything else to say for `--version`.
    world.write_script("../bin/cc", "[ $# = 1 ] || echo one");
    assert_eq!(world.realise("").file("a", "f"), "one");
    world.realise("").has("a=local");
    world.write_script("../bin/cc", "[ $# = 1 ] || echo two");
    assert_eq!(world.realise("").says("tool cc changed").file("a", "f"), "two");
}

#[test]
fn a_wrapper_brings_the_compiler_that_it_runs() {
    if !has(&["gcc"]) {
        return;
    }
    let mut world = World::new(&recipe("'cc'", "echo WRAPPED | cc -E -P - > $out/f"));
    put_on_path(&mut world, "../bin");
    world.write_script("../bin/cc", "exec gcc -DWRAPPED=yes \"$@\"");
    assert_eq!(world.realise("").file("a", "f"), "yes");
}

#[test]
fn a_symlinked_tool_sees_its_installation_and_nothing_else_of_home() {
    let run = "tool > $out/f; plus >> $out/f; ls -A $REAL_HOME > $out/home";
    as_each_user(
        &format!("{}pass_env = ['REAL_HOME']\n", recipe("'tool', 'plus'", run)),
        |world| {
            let home = world.path("../home");
            world.set("REAL_HOME", home);
            put_on_path(world, "../home/bin");
            world.write_script(
                "../home/my kit/bin/tool",
                "echo ${0##*/} $(cat \"$(dirname \"$(readlink -f \"$0\")\")/../share/data\")",
            );
            world.sh(
                "cd ~; mkdir bin 'my kit/share'; echo data > 'my kit/share/data'; touch .netrc",
            );
            world.sh("cd ~; ln -s '../my kit/bin/tool' bin/tool; ln -s tool bin/plus");
            let run = world.realise("");
            assert_eq!(run.file("a", "f"), "tool data\nplus data");
            assert_eq!(run.file("a", "home"), "my kit");
        },
    );
}

#[test]
fn a_shim_stands_for_the_version_that_it_selects() {
    let mut world = World::new(&recipe("'python3'", "python3 > $out/f"));
    put_on_path(&mut world, "../home/.pyenv/shims");
    let root = world.path("../home/.pyenv");
    let shim = format!(
        "export PYENV_ROOT=\"{0}\"\nexec \"{0}/libexec/pyenv\" exec \"${{0##*/}}\" \"$@\"",
        root.display()
    );
    world.write_script("../home/.pyenv/shims/python3", &shim);
    world.write_script(
        "../home/.pyenv/libexec/pyenv",
        "[ $1 = which ] && echo $PYENV_ROOT/versions/$(cat .python-version)/bin/$2",
    );
    for version in ["3.10", "3.11"] {
        world.write(&format!("../home/.pyenv/versions/{version}/lib/version"), version);
        world.write_script(
            &format!("../home/.pyenv/versions/{version}/bin/python3"),
            "cat ${0%/bin/*}/lib/version",
        );
        world.write(".python-version", version);
        assert_eq!(world.realise("").has("a=built").file("a", "f"), version);
    }
    world.write(".python-version", "2.0");
    world.mlb("realise").exits(2).says("is a shim");
}

#[test]
fn a_compiler_in_a_conda_prefix_keys_its_packages_and_guards_its_python() {
    let world = World::new("");
    let bin = world.path("../conda/bin").display().to_string();
    world.write_script("../conda/bin/gcc", "echo compiled");
    world.write_script("../conda/bin/python3", "echo ran");
    world.write("../conda/conda-meta/zlib-1.2-0.json", "{}");
    world.write(
        "mlb.toml",
        recipe(&format!("'{bin}/gcc'"), &format!("gcc > $out/f; {bin}/python3 2>> $out/f || true")),
    );
    assert!(
        world
            .realise("")
            .file("a", "f")
            .starts_with(&format!("compiled\nmlb: {bin}/python3 is not declared"))
    );
    world.sh("cd ../conda/conda-meta; mv zlib-1.2-0.json zlib-1.3-0.json");
    world.realise("").has("a=built").says("host packages changed");
}

#[test]
fn a_tool_in_the_project_shows_nothing_else_and_moves_with_it() {
    let world = World::new(&recipe("'./scripts/bin/gen'", "gen > $out/f"));
    world.write_script("scripts/bin/gen", "echo $0; ls \"${0%/*}\"");
    world.write("scripts/lib/other", "");
    assert_eq!(world.realise("").file("a", "f"), "/mlb/.tools/gen\ngen");
    world.sh("cp -R . ../moved");
    world.realise("-f ../moved").has("a=local");
}

#[test]
fn a_tree_that_links_to_a_tool_passes_it_on() {
    if !has(&["python3"]) {
        return;
    }
    let recipe = "[step.venv]\ntools = ['python3']\nrun = 'python3 -m venv --without-pip $out'\n\
                  [step.data]\ninputs = ['venv']\nrun = 'python -c \"import sys; print(sys.prefix)\" > $out/f'\n\
                  [step.other]\ninputs = ['data']\nrun = '! python3 -c 1'\n";
    as_each_user(recipe, |world| assert_eq!(world.realise("").file("data", "f"), "/mlb/venv"));
}

#[test]
fn a_wrapper_keys_what_it_runs_from_its_own_installation() {
    let mut world = World::new(&recipe("'cc'", "cc > $out/f"));
    put_on_path(&mut world, "../kit/bin");
    world.write_script("../kit/bin/cc", "exec \"$(dirname \"$0\")/../libexec/real\" \"$@\"");
    for word in ["one", "two"] {
        world.write_script("../kit/libexec/real", &format!("[ $# = 1 ] || echo {word}"));
        assert_eq!(world.realise("").file("a", "f"), word);
    }
}

#[test]
fn an_activated_venv_stands_for_its_python_and_a_copied_python_is_passed_on() {
    if !has(&["python3"]) {
        return;
    }
    let mut world = World::new(
        "[step.venv]\ntools = ['python3']\nrun = 'python3 -m venv --copies --without-pip $out'\n\
         [step.a]\ninputs = ['venv']\nrun = '$(sed -n \"s/^executable = //p\" /mlb/venv/pyvenv.cfg) -c 1'\n",
    );
    world.realise("");
    world.sh("python3 -m venv --copies --without-pip .venv");
    put_on_path(&mut world, ".venv/bin");
    world.realise("").has("venv=local a=local").says("belongs to a venv");
}
