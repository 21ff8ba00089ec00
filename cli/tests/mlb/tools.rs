use crate::machines::Machine::{Container, ContainerAsUser, Root, UserWithOneId};
use crate::machines::on_each;
use crate::support::{SYSTEM_PATH, World, as_each_user, has, is_root, skip};

fn recipe(tools: &str, run: &str) -> String {
    format!("[step.a]\ntools = [{tools}]\nrun = '''{run}'''\n")
}

fn put_on_path(world: &mut World, folder: &str) {
    let path = format!("{}:{SYSTEM_PATH}", world.path(folder).display());
    world.set("PATH", path);
}

/// Builds `PREFIX/lib/libNAME.so` and its header. Its function `NAME` gives `value`, which may call `below`.
fn library(world: &World, prefix: &str, name: &str, value: &str, flags: &str) {
    world.sh(&format!(
        "cd ..; top=$PWD; mkdir -p {prefix}/{{lib,include}}; echo 'int {name}(void);' > {prefix}/include/{name}.h
         echo 'int below(void); int {name}(void) {{ return {value}; }}' |
         gcc -shared -fPIC -x c - -o {prefix}/lib/lib{name}.so {flags}"
    ));
}

/// Builds a program that prints what the library `answer` gives. In `flags`, `$top` is the world's folder.
fn program(world: &World, path: &str, flags: &str) {
    world.sh(&format!(
        r#"cd ..; top=$PWD; mkdir -p $(dirname {path}) $(dirname {path})/../share
           echo 'int answer(void), printf(const char *, ...); int main() {{ printf("%d\n", answer()); }}' |
           gcc -x c - -o {path} {flags} -lanswer"#
    ));
}

/// A world whose step `a` runs a script with `apps/tool/bin/tool` declared.
fn with_tool(run: &str) -> Option<World> {
    let mut world = has(&["gcc"]).then(|| World::new(""))?;
    let top = world.path("../home").parent().unwrap().to_owned();
    let run = format!("top={}; {{ {run}; }} > $out/f", top.display());
    world.write("mlb.toml", recipe("'tool'", &run));
    put_on_path(&mut world, "../apps/tool/bin");
    Some(world)
}

/// Takes on the variables that the real `module load` leaves, with the module files in `../modules`.
fn load_modules(world: &mut World, names: &str) {
    let folder = world.path("../modules");
    world.set("MODULEPATH", folder);
    let listed = world.sh(&format!("eval \"$(modulecmd bash load {names})\"; env -0"));
    let variables = listed.split('\0').filter_map(|entry| entry.split_once('='));
    world.env.extend(variables.map(|(name, value)| (name.into(), value.into())));
}

#[test]
fn undeclared_programs_of_the_system_run_and_a_missing_compiler_says_what_to_declare() {
    if !has(&["cc", "python3"]) {
        return;
    }
    let run = "echo 'int main() { return 0; }' | cc -x c - -o $out/a; $out/a; env python3 -c 1";
    as_each_user(&recipe("", run), |world| {
        world.realise("");
        world.write("mlb.toml", recipe("", "nvcc-99"));
        world.mlb("realise").exits(1).says("tools = [\"nvcc-99\"]");
    });
}

#[test]
fn planning_runs_no_tool() {
    let world = World::new(&recipe("'./gen'", "true"));
    world.write_script("gen", &format!("touch {}", world.path("ran").display()));
    world.realise("");
    assert!(!world.path("ran").exists());
}

#[test]
fn a_tool_that_is_declared_by_its_path_runs_by_that_path() {
    if !has(&["gcc"]) {
        return;
    }
    on_each(&[Root, UserWithOneId, Container, ContainerAsUser], "", |world, _| {
        library(world, "apps/answer", "answer", "42", "");
        program(world, "apps/kit-1/bin/kit", "-Lapps/answer/lib -Wl,-rpath,$top/apps/answer/lib");
        world.write_script("../loose/one", "echo loose");
        world.write_script("../home/bin/x", "echo home");
        world.write_script("inside", "echo project");
        world.sh("cd ..; mkdir links; ln -s kit-1 apps/kit; ln -s $PWD/apps/kit/bin/kit links/hop
             ln -s hop links/other; ln -s loose folder; ln -s ../loose/one links/two
             ln -s /usr/bin/uname links/uname; ln -s ../../apps/kit/bin/kit home/bin/kit");
        let whole = |path: &str| world.path(path).display().to_string();
        let cases = [
            (whole("../loose/one"), "loose"),
            (whole("../folder/one"), "loose"),
            (whole("../links/two"), "loose"),
            (whole("../links/other"), "42"),
            (whole("../apps/kit/bin/kit"), "42"),
            (whole("../links/uname"), "Linux"),
            (whole("../home/bin/x"), "home"),
            (whole("inside"), "project"),
            ("~/bin/x".into(), "home"),
            ("~/bin/kit".into(), "42"),
        ];
        let step = |(number, (path, _)): (usize, &(String, &str))| {
            let name = path.rsplit('/').next().unwrap();
            format!(
                "[step.s{number}]\ntools = ['{path}']\nrun = '{path} > $out/f; {name} >> $out/f'\n"
            )
        };
        world.write("mlb.toml", String::from_iter(cases.iter().enumerate().map(step)));
        let run = world.realise("");
        for (number, (path, word)) in cases.iter().enumerate() {
            assert_eq!(run.file(&format!("s{number}"), "f"), format!("{word}\n{word}"), "{path}");
        }
    });
}

#[test]
fn a_loose_tool_in_the_home_has_one_key_for_all_users() {
    let mut world = World::new(&recipe("'~/bin/x'", "~/bin/x > $out/f"));
    world.write_script("../home/bin/x", "echo ran");
    world.realise("");
    world.sh("cp -R ../home ../other");
    let other = world.path("../other");
    world.set("HOME", other).realise("").has("a=local");
}

#[test]
fn an_rpath_or_runpath_brings_the_sibling_prefixes_and_no_others() {
    let run = "tool; cat $top/apps/below/include/*; ls $top/apps";
    for (tags, rpath) in
        [("--disable-new-dtags", "$top/apps"), ("--enable-new-dtags", "'$ORIGIN'/../..")]
    {
        let Some(world) = with_tool(run) else { return };
        let uses = |name: &str| format!("-Lapps/{name}/lib -Wl,{tags},-rpath,{rpath}/{name}/lib");
        library(&world, "apps/unused", "unused", "0", "");
        library(&world, "apps/below", "below", "41", "");
        library(&world, "apps/answer-1", "answer", "below() + 1", &(uses("below") + " -lbelow"));
        world.sh("ln -s answer-1 ../apps/answer");
        program(&world, "apps/tool/bin/tool", &uses("answer"));
        let expected = "42\nint below(void);\nanswer\nanswer-1\nbelow\ntool";
        assert_eq!(world.realise("").file("a", "f"), expected);
        world.realise("").has("a=local");
        world.sh("cd ../apps; cp -R answer-1 answer-2; ln -sfn answer-2 answer");
        world.realise("").has("a=built");
    }
}

#[test]
fn a_library_in_the_home_or_the_project_is_shown_alone_and_keyed() {
    for prefix in ["home", "project"] {
        let Some(world) = with_tool(&format!("tool; cd $top/{prefix}; find . -type f")) else {
            return;
        };
        library(&world, prefix, "answer", "1", "");
        program(
            &world,
            "apps/tool/bin/tool",
            &format!("-L{prefix}/lib -Wl,-rpath,$top/{prefix}/lib"),
        );
        assert_eq!(world.realise("").file("a", "f"), "1\n./lib/libanswer.so");
        library(&world, prefix, "answer", "2", "");
        assert_eq!(world.realise("").file("a", "f"), "2\n./lib/libanswer.so");
    }
}

#[test]
fn a_loose_tool_finds_a_library_beside_it() {
    let Some(mut world) = with_tool("tool") else { return };
    put_on_path(&mut world, "../home/bin");
    library(&world, "home", "answer", "42", "");
    program(&world, "home/bin/tool", "-Lhome/lib -Wl,-rpath,'$ORIGIN/../lib'");
    assert_eq!(world.realise("").file("a", "f"), "42");
}

#[test]
fn a_dynamic_loader_in_another_prefix_is_shown() {
    let Some(world) = with_tool("tool") else { return };
    library(&world, "apps/tool", "answer", "42", "");
    world.sh(
        "install -D $(ldd /bin/sh | grep -o '/[^ ]*/ld-[^ ]*' | tail -1) ../apps/glibc/lib/ld.so",
    );
    let loader = "-Wl,--dynamic-linker,$top/apps/glibc/lib/ld.so";
    program(
        &world,
        "apps/tool/bin/tool",
        &format!("-Lapps/tool/lib -Wl,-rpath,$top/apps/tool/lib {loader}"),
    );
    assert_eq!(world.realise("").file("a", "f"), "42");
}

#[test]
fn search_paths_and_roots_are_cut_down_to_the_tools_prefixes() {
    let run = "tool; env | grep -E '/(apps|conda)' | sed \"s|$top||g\" | sort";
    let Some(mut world) = with_tool(run) else { return };
    library(&world, "apps/answer", "answer", "42", "");
    library(&world, "conda", "unused", "0", "");
    program(&world, "apps/tool/bin/tool", "-Lapps/answer/lib");
    let [answer, conda] =
        ["../apps/answer", "../conda"].map(|it| world.path(it).display().to_string());
    world.set("LD_LIBRARY_PATH", format!("{answer}/lib")).set("ANSWER_HOME", &answer);
    let expected = "42\nANSWER_HOME=/apps/answer\nLD_LIBRARY_PATH=/apps/answer/lib";
    assert_eq!(world.realise("").file("a", "f"), expected);

    world.set("LD_LIBRARY_PATH", format!("{conda}/lib:{answer}/lib:")).set("OTHER_ROOT", &conda);
    for name in ["CONDA_PREFIX", "CONDA_ROOT", "OLDPWD", "UNRELATED"] {
        world.set(name, &answer);
    }
    world.realise("").has("a=local");
    world.set("CPATH", format!("{answer}/include")).realise("").has("a=built").says("CPATH");

    world.write("mlb.toml", world.read("mlb.toml") + "env = { ANSWER_HOME = '/apps/own' }\n");
    assert!(world.realise("").file("a", "f").contains("ANSWER_HOME=/apps/own\n"));
    world.set("ANSWER_HOME", format!("{answer}/lib")).realise("").has("a=local");
}

#[test]
fn a_library_that_only_the_loaders_cache_knows_is_shown() {
    if !is_root() {
        return skip("it takes root to mount a private /etc/ld.so.cache");
    }
    let Some(mut world) = with_tool("tool") else { return };
    library(&world, "apps/answer", "answer", "42", "-Wl,-soname,libanswer.so");
    program(&world, "apps/tool/bin/tool", "-Lapps/answer/lib");
    // The mounts are private to this one call of mlb.
    let script =
        "mount -t tmpfs none /var/cache; /sbin/ldconfig -X -C ../cache $(realpath ../apps/answer/lib)
                  mount --bind ../cache /etc/ld.so.cache; exec $MLB \"$@\"";
    world.write_script("../launch", &format!("exec unshare -m sh -ec '{script}' sh \"$@\""));
    world.launcher = Some(world.path("../launch"));
    assert_eq!(world.realise("").file("a", "f"), "42");
}

#[test]
fn a_helper_in_libexec_brings_its_libraries() {
    let Some(world) = with_tool("tool") else { return };
    library(&world, "apps/answer", "answer", "42", "");
    let helper = "apps/tool/libexec/gcc/target/13/cc1";
    program(&world, helper, "-Lapps/answer/lib -Wl,-rpath,$top/apps/answer/lib");
    world.sh(&format!(
        r#"cd ..; mkdir apps/tool/bin; printf '#include <unistd.h>\nint main(int n, char **v) {{ return execv("%s", v); }}' $PWD/{helper} |
           gcc -x c - -o apps/tool/bin/tool"#
    ));
    assert_eq!(world.realise("").file("a", "f"), "42");
}

#[test]
fn a_scripts_interpreter_in_another_prefix_brings_its_libraries() {
    let Some(mut world) = with_tool("tool") else { return };
    library(&world, "apps/answer", "answer", "42", "");
    program(&world, "apps/lang-1/bin/lang", "-Lapps/answer/lib -Wl,-rpath,$top/apps/answer/lib");
    world.sh("ln -s lang-1 ../apps/lang");
    let bin = world.path("../apps/lang/bin").display().to_string();
    world.set("PATH", format!("{bin}:{}", world.env["PATH"]));
    for shebang in
        [format!("{bin}/lang"), "/usr/bin/env lang".into(), "/usr/bin/env -S lang -x".into()]
    {
        world
            .sh(&format!("echo '#!{shebang}' > ../text; install -D ../text ../apps/tool/bin/tool"));
        assert_eq!(world.realise("").has("a=built").file("a", "f"), "42");
    }
}

#[test]
fn a_view_brings_the_prefixes_that_it_links_to() {
    let run = "tool; cat $top/view/{include/below.h,share/deep/er/data}; ls -A $top";
    let Some(mut world) = with_tool(run) else { return };
    put_on_path(&mut world, "../view/bin");
    library(&world, "apps/answer", "answer", "42", "");
    library(&world, "apps/below", "below", "0", "");
    program(&world, "apps/tool/bin/tool", "-Lapps/answer/lib -Wl,-rpath,$top/view/lib");
    world.write("../apps/data/share/deep/er/data", "data\n");
    world.write("../home/.ssh/config", "");
    world.sh("cd ..; mkdir view; cp -Rs $PWD/apps/*/* view; ln -s ~/.ssh/config view; ln -s ~ view/lib/home");
    assert_eq!(world.realise("").file("a", "f"), "42\nint below(void);\ndata\napps\nview");
}

#[test]
fn a_step_gets_what_the_loaded_modules_set() {
    let run = "tool; extra; command -v uname; cat $EXTRA_DIR/include/*; echo $FLAVOUR $SERVER ${API_TOKEN-} ${UNRELATED-}
               echo $CPATH | sed \"s|$top||g\"; ls $top";
    let Some(mut world) = with_tool(run).filter(|_| has(&["modulecmd"])) else { return };
    world.set("PATH", SYSTEM_PATH).edit("mlb.toml", "'tool'", "'tool', 'uname'");
    library(&world, "apps/answer/1", "answer", "42", "");
    library(&world, "apps/other", "answer", "7", "");
    library(&world, "apps/extra", "below", "0", "");
    program(&world, "apps/tool/bin/tool", "-Lapps/answer/1/lib");
    let own = "-Lapps/other/lib -Wl,--disable-new-dtags,-rpath,$top/apps/other/lib";
    program(&world, "apps/extra/bin/extra", own);
    world.write_script("../apps/extra/bin/uname", "exit 1");
    let apps = world.path("../apps").display().to_string();
    let computed = "set root [file dirname $ModulesCurrentModulefile]/../../apps/[module-info name]
                    set root [file normalize $root]
                    prepend-path LD_LIBRARY_PATH $root/lib\nappend-path CPATH $root/include";
    world.write("../modules/answer/1", format!("#%Module\n{computed}\n"));
    world.write(
        "../modules/tool/2",
        format!(
            "#%Module\nmodule load answer\nset root {apps}/tool\nprepend-path PATH $root/bin\n\
             setenv EXTRA_DIR {apps}/extra\nsetenv FLAVOUR fast\nsetenv SERVER http://[string tolower A]:1\n\
             setenv API_TOKEN s3cr3t-t0ken-9f8e7d\n"
        ),
    );
    load_modules(&mut world, "tool");
    world.set("UNRELATED", "one");
    let expected =
        "42\n7\n/mlb/.tools/uname\nint below(void);\nfast http://a:1\n/apps/answer/1/include\napps";
    assert_eq!(world.realise("").file("a", "f"), expected);

    world.sh("mkdir -p ../conda/{bin,include,conda-meta}");
    let conda = world.path("../conda").display().to_string();
    world.set("PATH", format!("{conda}/bin:{}", world.env["PATH"])).set("CONDA_PREFIX", &conda);
    world.set("CPATH", format!("{conda}/include:{}", world.env["CPATH"]));
    world.set("UNRELATED", "two").set("API_TOKEN", "an0ther-t0ken-1a2b3c");
    world.realise("").has("a=local");
    assert!(
        world.set("FLAVOUR", "slow").realise("").says("FLAVOUR").file("a", "f").contains("slow")
    );

    world.write("mlb.toml", recipe("'uname'", "echo ${FLAVOUR-none} > $out/f"));
    assert_eq!(world.realise("").file("a", "f"), "none");
}

#[test]
fn replacing_a_tool_at_the_same_path_is_a_miss_that_names_it() {
    let mut world = World::new(&recipe("'cc'", "cc > $out/f"));
    put_on_path(&mut world, "../bin");
    world.write_script("../bin/cc", "echo one");
    assert_eq!(world.realise("").file("a", "f"), "one");
    world.realise("").has("a=local");
    world.write_script("../bin/cc", "echo two");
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
fn a_changed_file_that_a_tool_reads_from_its_conda_prefix_is_a_miss() {
    let world = World::new("");
    let bin = world.path("../conda/bin").display().to_string();
    world.write_script("../conda/bin/gcc", "cat ${0%/bin/*}/include/zlib.h");
    world.write_script("../conda/bin/python3", "echo ran");
    world.write("../conda/conda-meta/history", "");
    world.write(
        "mlb.toml",
        recipe(&format!("'{bin}/gcc'"), &format!("(gcc; {bin}/python3) > $out/f")),
    );
    for version in ["1.2", "1.3"] {
        world.write("../conda/include/zlib.h", format!("{version}\n"));
        assert_eq!(world.realise("").has("a=built").file("a", "f"), format!("{version}\nran"));
    }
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
                  [step.data]\ninputs = ['venv']\nrun = 'python -c \"import sys; print(sys.prefix)\" > $out/f'\n";
    as_each_user(recipe, |world| assert_eq!(world.realise("").file("data", "f"), "/mlb/venv"));
}

#[test]
fn a_change_to_what_a_wrapper_runs_from_its_own_installation_is_a_miss() {
    let mut world = World::new(&recipe("'cc'", "cc > $out/f"));
    put_on_path(&mut world, "../kit/bin");
    world.write_script("../kit/bin/cc", "exec \"$(dirname \"$0\")/../libexec/real\" \"$@\"");
    for word in ["one", "two"] {
        world.write_script("../kit/libexec/real", &format!("echo {word}"));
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
