//! A result is a hit just where all that its step used of the host is the same.

use crate::machines::Machine::{Root, UserWithOneId};
use crate::machines::on_each;
use crate::oci::busybox;
use crate::private_host::{Allows, EVERY_KIND, small, small_for_each_user};
use crate::support::{Gate, Run, World, as_each_user, has};

fn step(script: &str) -> String {
    format!("[step.a]\nrun = '''{{ {script}; }} > $out/f 2>&1'''\n")
}

#[track_caller]
fn builds(world: &World, reason: &str, output: &str) {
    assert_eq!(world.realise("").has("a=built").says(reason).file("a", "f"), output);
}

#[track_caller]
fn hits(world: &World, output: &str) {
    assert_eq!(world.realise("").has("a=local").file("a", "f"), output);
}

#[test]
fn an_undeclared_program_counts_and_each_version_keeps_its_result() {
    for allows in [Allows::All, Allows::Watching] {
        for mut world in small_for_each_user(&step("protoc")) {
            world.allow(allows).write_script("../host/usr/local/bin/protoc", "echo 3.21");
            let first = world.realise("").has("a=built").step("a")["key"].clone();
            world.change_host("echo x > usr/local/bin/other; echo x > usr/include/new.h");
            hits(&world, "3.21");
            world.edit("../host/usr/local/bin/protoc", "3.21", "3.22");
            world.mlb("explain").exits(0).prints("host path /usr/local/bin/protoc changed");
            builds(&world, "/usr/local/bin/protoc changed", "3.22");
            assert_ne!(world.realise("").step("a")["key"], first);
            world.edit("../host/usr/local/bin/protoc", "3.22", "3.21");
            assert_eq!(world.realise("").has("a=local").step("a")["key"], first);
        }
    }
}

#[test]
fn every_way_to_learn_of_the_host_counts() {
    const SETUP: &str = "mkdir -p usr/share/d/sub usr/local/cuda-1{1,2}; echo 1 > usr/share/d/f
        echo 11.8 > usr/local/cuda-11/v; echo 12.4 > usr/local/cuda-12/v; ln -s cuda-11 usr/local/cuda
        cp usr/bin/bash usr/local/bin/shell; printf '#!/usr/local/bin/shell\\necho ran' > usr/local/bin/s; chmod +x usr/local/bin/s";
    let cases = [
        ("cat /usr/local/cuda/v", "ln -sfn cuda-12 usr/local/cuda", "cuda-11 -> cuda-12"),
        ("readlink /usr/local/cuda", "ln -sfn cuda-12 usr/local/cuda", "/usr/local/cuda changed"),
        ("cat /usr/local/cuda/../../share/d/f", "rm -r usr/local/cuda-11", "cuda-11 disappeared"),
        ("cd /usr/share; cat ./d/sub/../f", "echo 2 > usr/share/d/f", "/usr/share/d/f changed"),
        ("ln -s /usr/share/d l; cat l/f", "echo 2 > usr/share/d/f", "/usr/share/d/f changed"),
        ("exec 3< /usr/share/d; cat /proc/self/fd/3/f", "echo 2 > usr/share/d/f", "d/f changed"),
        ("stat -c %s /usr/share/d/f", "echo 22 > usr/share/d/f", "/usr/share/d/f changed"),
        ("[ -x /usr/share/d/f ] || echo no", "chmod +x usr/share/d/f", "file -> program"),
        ("[ -e /usr/a/b/c ] || echo no", "install -D /dev/null usr/a/b/c", "/usr/a/b/c appeared"),
        ("[ -e /lib32/f ] || echo no", "ln -s usr/share/d lib32", "/lib32"),
        ("echo /usr/share/d/*", "touch usr/share/d/g", "the folder's entries differ"),
        ("find /usr/share/d", "touch usr/share/d/sub/g", "/usr/share/d/sub changed"),
        ("type -P cat", "ln -s /bin/busybox usr/local/bin/cat", "/usr/local/bin/cat appeared"),
        ("s", "cp usr/bin/busybox usr/local/bin/shell", "/usr/local/bin/shell changed"),
        ("echo hi", "echo >> usr/lib64/ld-linux* || echo >> usr/lib/ld-linux*", "ld-linux"),
    ];
    let Some(mut world) = small("") else { return };
    world.change_host(SETUP);
    for (script, change, reason) in cases {
        for allows in [Allows::All, Allows::Watching] {
            println!("{script} where the machine allows {allows:?}");
            world.on_host("host").sh("rm -rf ../other ../store; cp -a ../host ../other");
            world.allow(allows).write("mlb.toml", step(script));
            world.realise("").has("a=built");
            world.on_host("other").change_host("mkdir usr/a; touch usr/share/unused etc/unused");
            world.realise("").has("a=local");
            world.change_host(change);
            world.realise("--dry-run").has("a=missing").says(reason);
        }
    }
}

#[test]
fn files_under_host_paths_and_in_a_tools_prefix_count_where_they_are_used() {
    let recipe = "[step.a]\ntools = ['/opt/kit/bin/kit']\nhost_paths = ['/opt/data']\nrun = 'echo $(kit) $(cat /opt/data/used) > $out/f'\n";
    for world in small_for_each_user(recipe) {
        world.write_script("../host/opt/kit/bin/kit", "cat /opt/kit/lib/used");
        world.change_host("mkdir opt/{kit/lib,v1,v2}; echo 1 | tee opt/{kit/lib,v1}/{un,}used");
        world.change_host("ln -s v1 opt/data; echo 3 > opt/v2/used");
        builds(&world, "", "1 1");
        world.change_host("echo 2 | tee opt/{kit/lib,data}/{unused,new}");
        hits(&world, "1 1");
        world.change_host("echo 2 > opt/kit/lib/used");
        builds(&world, "/opt/kit/lib/used changed", "2 1");
        world.change_host("echo 2 > opt/data/used");
        builds(&world, "/opt/v1/used changed", "2 2");
        world.change_host("ln -sfn v2 opt/data");
        builds(&world, "/opt/data changed", "2 3");
    }
}

#[test]
fn what_an_unconfined_step_read_outside_the_system_fits_no_sandbox() {
    let Some(mut world) = small("") else { return };
    let file = world.path("../home/setting");
    world.write("mlb.toml", step(&format!("cat {} 2>&- || echo hidden", file.display())));
    world.write("../home/setting", "one");
    builds(world.allow(Allows::Watching), "", "one");
    hits(&world, "one");
    world.write("../home/setting", "two");
    builds(&world, "setting changed", "two");
    builds(world.allow(Allows::All), "setting disappeared", "hidden");

    world.allow(Allows::Neither).use_store("unwatched");
    builds(&world, "depends on all that it sees of the host", "two");
    builds(world.allow(Allows::All), "", "hidden");
}

#[test]
fn an_unconfined_step_that_also_writes_to_the_host_depends_on_what_it_found() {
    let cases = [
        ("rmdir /opt/kit 2>&- || cat /opt/kit/f", "echo new > opt/kit/f"),
        ("[ -e /opt/conf ] || echo old > /opt/conf; cat /opt/conf", "echo new > opt/conf"),
        ("cat <> /opt/kit/f", "echo new > opt/kit/f"),
    ];
    for (script, change) in cases {
        let Some(mut world) = small(&step(script)) else { return };
        world.allow(Allows::Watching).change_host("mkdir opt/kit; echo old > opt/kit/f");
        assert_eq!(world.realise("").never_says("changed while").file("a", "f"), "old");
        world.change_host("rm -f opt/conf");
        hits(&world, "old");
        world.change_host(change);
        builds(&world, "", "new");
    }
}

#[test]
fn a_tool_or_a_link_that_changes_during_the_run_spoils_the_result() {
    let recipe = "[step.first]\nnetwork = true\npass_env = ['GATE']\nhost_paths = ['/opt/now']\nrun = 'eval \"$GATE\"'
[step.a]\ninputs = ['first']\ntools = ['~/bin/tool']\nrun = 'tool > $out/f'\n";
    let Some(mut world) = small(recipe) else { return };
    let gate = Gate::new(&mut world);
    world.write_script("../home/bin/tool", "echo old");
    world.change_host("mkdir opt/v1 opt/v2; ln -s v1 opt/now");
    let mlb = world.start("realise");
    let waiter = gate.next();
    world.edit("../home/bin/tool", "old", "new");
    world.change_host("ln -sfn v2 opt/now");
    waiter.answer("");
    Run::of(mlb).exits(0).says("/opt/now changed while").says("bin/tool changed while");
    world.edit("../home/bin/tool", "new", "old");
    assert_eq!(world.set("GATE", ":").realise("").has("first=built a=built").file("a", "f"), "old");
}

#[test]
fn a_private_file_counts_without_its_digest() {
    let Some(world) = small(&step("wc -c < /usr/share/login")) else { return };
    world.change_host("echo hunter2 > usr/share/login; chmod 600 usr/share/login");
    builds(&world, "", "8");
    hits(&world, "8");
    world.mlb("explain --host --json").prints(r#""state":"private "#);
    world.change_host("echo hunter22 > usr/share/login");
    builds(&world, "/usr/share/login changed", "9");
}

#[test]
fn a_program_that_relies_on_being_interrupted_by_sigchld_is() {
    let script = "perl -e '$SIG{CHLD} = sub { print 1; exit }; pipe R, W; fork or sleep(1), exit; sysread R, $b, 1'";
    if has(&["perl"]) {
        builds(&World::new(&(step(script) + "timeout = '2m'\n")), "", "1");
    }
}

#[test]
fn an_unwatched_step_depends_on_the_whole_host() {
    for allows in [Allows::Namespaces, Allows::Neither] {
        for mut world in small_for_each_user(&step("cat /usr/share/f")) {
            world.allow(allows).change_host("echo 1 > usr/share/f");
            world.realise("--remote ../remote --push").says("denies seccomp notifications");
            world.mlb("doctor").exits(0).prints("a step depends on all of this machine");
            world.sh("cp -R ../host ../twin");
            world.on_host("twin").use_store("twin-store");
            world.realise("--remote ../remote").has("a=remote");
            world.change_host(
                "touch -r usr/share/f ../time; echo 2 > usr/share/f; touch -r ../time usr/share/f",
            );
            builds(&world, "/usr changed", "2");
            world.change_host("touch etc/unused");
            builds(&world, "/etc changed", "2");
        }
    }
}

#[test]
fn what_a_watched_step_built_serves_every_kind_of_machine() {
    for builder in [Allows::All, Allows::Watching] {
        let Some(mut world) =
            small(&step("cat /usr/share/f; ls /usr/include; mktemp -d > /dev/null"))
        else {
            return;
        };
        world.allow(builder).change_host("echo 1 > usr/share/f");
        world.realise("--remote ../remote --push");
        world.change_host("touch usr/share/unused");
        for allows in EVERY_KIND {
            world.allow(allows).use_store(&format!("store-{allows:?}"));
            world.realise("--remote ../remote").has("a=remote");
        }
    }
}

#[test]
fn a_change_while_the_step_runs_spoils_its_result() {
    let recipe = "[step.a]\nnetwork = true\npass_env = ['GATE']\nrun = 'cat /usr/share/f > $out/f; eval \"$GATE\"'\n";
    for allows in EVERY_KIND {
        let Some(mut world) = small(recipe) else { return };
        let gate = Gate::new(world.allow(allows));
        world.change_host("echo old > usr/share/f");
        let mlb = world.start("realise --json --remote ../remote --push");
        let waiter = gate.next();
        world.change_host("echo new > usr/share/f");
        waiter.answer("");
        let run = Run::of(mlb).exits(0).says("/usr/share/f changed while it ran");
        assert_eq!(run.file("a", "f"), "old");
        let again = world.set("GATE", ":").realise("--remote ../remote").has("a=built");
        assert_eq!(again.file("a", "f"), "new");
    }
}

#[test]
fn without_host_packages_only_headers_and_libraries_are_left_out() {
    let script = "cat /usr/include/a.h /usr/lib/liba.so.1 /usr/share/a";
    for allows in [Allows::All, Allows::Namespaces] {
        let Some(mut world) = small(&(step(script) + "host_packages = false\n")) else { return };
        world.allow(allows).change_host("echo 1 | tee usr/{include/a.h,lib/liba.so.1,share/a}");
        builds(&world, "", "1\n1\n1");
        world.change_host("echo 2 | tee usr/{include/a.h,lib/liba.so.1}");
        hits(&world, "1\n1\n1");
        world.change_host("echo 2 > usr/share/a");
        builds(&world, "", "2\n2\n2");
    }
}

#[test]
fn the_hosts_locales_count_only_for_a_step_that_asks_for_one() {
    let recipe = "[step.a]\nrun = 'true'\n[step.german]\nrun = 'LC_ALL=de_DE bash -c :'\n[step.reads]\nrun = 'cat /usr/share/locale/locale.alias || true'\n";
    let Some(world) = small(recipe) else { return };
    world.realise("");
    world.change_host("mkdir -p usr/{lib,share}/locale; touch usr/{lib/locale/locale-archive,share/locale/locale.alias}");
    world.realise("").has("a=local german=built reads=built");
}

#[test]
fn compressors_take_the_files_of_inputs_and_bases() {
    if !has(&["gzip", "xz", "bzip2"]) {
        return;
    }
    let recipe = "[source.data]\npath = 'data'\n[step.base]\nrun = 'for name in a b c; do echo $name > $out/$name; done'
[step.a]\nextends = 'base'\ninputs = ['data']\nrun = 'sh /mlb/data/script; cp /mlb/data/d $out'\n";
    as_each_user(recipe, |world| {
        world.sh("mkdir data; echo d | gzip > data/d.gz");
        world.write("data/script", "set -e; gzip a; xz b; /bin/bzip2 c; gunzip /mlb/data/d.gz");
        let run = world.realise("a");
        assert_eq!(run.names("a"), "a.gz b.xz c.bz2 d");
        assert_eq!(world.realise("base").names("base"), "a b c");
    });
}

#[test]
fn compressors_take_the_files_of_an_image() {
    let recipe =
        "[source.base]\nimage = 'oci:../base'\n[step.a]\nextends = 'base'\nrun = 'sh /script'\n";
    on_each(&[Root, UserWithOneId], recipe, |world, _| {
        if !has(&["gzip"]) || !busybox(world) {
            return;
        }
        // busybox's own gzip takes any file.
        world.sh(r#"mkdir -p ../more/gnu; cp /bin/gzip ../more/gnu; echo '/gnu/gzip /etc/group' > ../more/script
            for library in $(ldd /bin/gzip | grep -o '\s/\S*'); do install -D $library ../more$library; done
            umoci insert --rootless --image ../base:1 $(realpath ../more) /"#);
        assert!(world.realise("").path("a").join("etc/group.gz").exists());
    });
}
