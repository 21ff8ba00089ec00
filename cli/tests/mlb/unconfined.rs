//! What is particular to running without namespaces.

use std::path::Path;

use crate::machines::Machine::{Container, ContainerAsUser};
use crate::machines::on_each;
use crate::oci::busybox;
use crate::support::{Gate, Run, World, describe, has};

#[test]
fn it_is_chosen_with_one_notice_and_require_sandbox_refuses_its_results() {
    let recipe = "[step.a]\nrun = 'echo $RANDOM$RANDOM > $out/f'\n[step.b]\ninputs = ['a']\nrun = 'cp /mlb/a/f $out'\n";
    let Some(mut world) = ContainerAsUser.world(recipe) else { return };
    let built = world.realise("--remote ../remote --push").has("a=built b=built");
    assert_eq!(built.stderr.matches("steps run unconfined").count(), 1);
    world.realise("--rebuild --sandbox none").never_says("unconfined");
    world.mlb("realise --rebuild --sandbox namespaces").exits(1).says("denies user namespaces");

    world.write("mlb.toml", format!("require_sandbox = true\n{recipe}"));
    world.mlb("realise").exits(1).says("the sandbox is required");
    world.mlb("realise --sandbox none").exits(2);
    world.launcher = None;
    world.realise("--remote ../remote --push").has("a=built b=built");
    // The sandboxed results have taken the others' place.
    world.use_store("second").realise("--remote ../remote").has("a=remote b=remote");
}

#[test]
fn steps_take_turns_only_where_their_places_collide() {
    let step = |name: &str, place: &str| {
        format!(
            "[step.{name}]\nplace = '{place}'\nnetwork = true\npass_env = ['GATE']\n\
             run = 'touch $out/{name}; eval \"$GATE\"'\n"
        )
    };
    let recipe =
        [step("a", "/opt/env"), step("b", "/opt/env/inner"), step("c", "/opt/other")].concat();
    let Some(mut world) = ContainerAsUser.world(&recipe) else { return };
    let gate = Gate::new(&mut world);
    let first = world.start("realise --json a");
    let holder = gate.next();
    let mut second = world.use_store("second").start("realise --json b");
    crate::support::await_line(&mut second, "building b");
    let third = world.use_store("third").start("realise --json c");
    gate.next().answer("");
    Run::of(third).exits(0);

    holder.answer("");
    assert_eq!(Run::of(first).exits(0).names("a"), "a");
    gate.next().answer("");
    assert_eq!(Run::of(second).exits(0).names("b"), "b");
}

#[test]
fn a_place_that_holds_the_users_files_is_never_touched() {
    let Some(world) =
        ContainerAsUser.world("[step.a]\nplace = '/opt/env'\nrun = 'touch $out/new'\n")
    else {
        return;
    };
    world.sh("mkdir ../own/opt/env; echo mine > ../own/opt/env/file");
    world.mlb("realise").exits(1).says("needs /opt/env for itself");
    assert_eq!(world.sh("cat ../own/opt/env/file; rm ../own/opt/env/file"), "mine\n");
    assert_eq!(world.realise("").names("a"), "new");
    assert_eq!(world.sh("ls -A ../own/opt/env"), "");

    // Nor after a crash, when nobody can tell whose they are.
    world.edit(
        "mlb.toml",
        "touch $out/new",
        "touch $out/new; kill -9 $(cut -d\\  -f4 /proc/$PPID/stat); sleep 1000",
    );
    world.mlb("realise").exits(1);
    world.sh("echo mine > ../own/opt/env/file");
    world.mlb("realise").exits(1).says("what a killed step left");
    assert_eq!(world.read("../own/opt/env/file"), "mine\n");
}

#[test]
fn without_its_folder_results_still_download_and_a_build_says_what_to_change() {
    let Some(mut world) = ContainerAsUser.world("[step.a]\nrun = 'touch $out/f'\n") else { return };
    let launcher = world.launcher.take();
    world.realise("--remote ../remote --push");
    world.use_store("second").launcher = launcher;
    world.sh("chmod 555 ../own/mlb");
    world.realise("--remote ../remote").has("a=remote").never_says("unconfined");
    world.mlb("realise --rebuild").exits(1).says("sudo install -d -o $USER /mlb");
}

#[test]
fn without_chroot_an_image_is_refused_before_anything_runs() {
    let recipe = "[source.base]\nimage = 'oci:../base'\n[step.long]\nrun = 'true'\n\
                  [step.image]\nextends = 'base'\ninputs = ['long']\nrun = 'true'\n";
    let Some(world) = ContainerAsUser.world(recipe).filter(busybox) else { return };
    world.mlb("realise --json").exits(1).says("CAP_SYS_CHROOT").has("long=skipped image=failed");
}

#[test]
fn a_dockerfile_with_mounts_gives_the_same_image_by_chroot() {
    let Some(mut world) = Container.world("").filter(busybox) else { return };
    world.write("sub/file", "bound\n");
    world.write("../home/token", "s3cr3t-t0ken");
    world.write(
        "Dockerfile",
        "FROM oci:../base
RUN --mount=type=cache,target=/var/cache/x,uid=1000 --mount=type=secret,id=token \\
    cp /run/secrets/token /dev/null && touch /var/cache/x/a /var/beside && chown 7 /var/cache/x/a
RUN --mount=type=cache,target=/var/cache/x,uid=1000 --mount=source=sub,target=/etc --mount=source=sub/file,target=/a/b \\
    stat -c %u /var/cache/x /var/cache/x/a > /seen && cat /etc/file /a/b >> /seen
",
    );
    let call = "-f Dockerfile --secret id=token,src=../home/token";
    let unconfined = world.realise(call);
    assert_eq!(unconfined.file("image", "seen"), "1000\n7\nbound\nbound");
    world.use_store("second").launcher = None;
    assert_eq!(world.realise(call).step("image")["output"], unconfined.step("image")["output"]);
}

const GATED: &str = "network = true\npass_env = ['GATE']\n";

/// Every path under the world's `/opt`, but for the mount points of the host's.
fn in_opt(world: &World) -> String {
    let paths = describe(&world.path("../own/opt")).into_keys();
    let own = paths.filter(|path| !Path::new("/opt").join(path).exists());
    own.map(|path| path.trim_end_matches('/').to_owned()).collect::<Vec<_>>().join(" ")
}

#[test]
fn what_the_user_saves_in_a_place_during_a_step_stays_the_users() {
    let recipe = format!(
        "[step.lib]\nplace = '/opt/lib'\nrun = 'mkdir $out/d; echo lib > $out/d/f'\n\
         [step.a]\nplace = '/opt/env'\ninputs = ['lib']\n{GATED}\
         run = 'mkdir $out/sub; touch $out/sub/early /opt/lib/scratch; eval \"$GATE\"; touch $out/late; $answer'\n"
    );
    on_each(&[Container, ContainerAsUser], &recipe, |world, _| {
        let gate = Gate::new(world);
        let save = |world: &World| {
            world.sh("cd ../own/opt; mkdir env/own; echo mine | tee env/{notes,sub/notes,own/f} lib/d/notes")
        };
        let check_and_tidy = |world: &World| {
            let left =
                "env env/notes env/own env/own/f env/sub env/sub/notes lib lib/d lib/d/notes";
            assert_eq!(in_opt(world), left);
            assert_eq!(world.read("../own/opt/env/sub/notes"), "mine\n");
            world.sh("rm -r ../own/opt/{env,lib}");
        };
        let (mlb, step) = (world.start("realise --json a"), gate.next());
        save(world);
        step.answer("true");
        let run = Run::of(mlb).exits(0).says("\"/opt/env/notes\", \"/opt/env/own\", ");
        assert_eq!(run.names("a"), "late sub/ sub/early");
        check_and_tidy(world);

        // A step that fails, also by trying to remove or overwrite the user's files.
        for answer in [
            "false",
            "rm -r /opt/env",
            "cp /etc/passwd /opt/env/sub/notes",
            "mv /opt/env/sub /opt/x",
        ] {
            let (mlb, step) = (world.start("realise --rebuild a"), gate.next());
            save(world);
            step.answer(answer);
            Run::of(mlb).exits(1).says("/opt/env/notes");
            check_and_tidy(world);
        }

        for call in ["shell a", "shell a --failed"] {
            let mut visit =
                world.with_script(call, "mkdir -p $out/sub; touch $out/x; bash -c \"$GATE\"");
            let (mlb, command) = (visit.spawn().unwrap(), gate.next());
            save(world);
            command.answer("");
            Run::of(mlb).exits(0).says("/opt/env/notes");
            check_and_tidy(world);
        }

        let mut visit = world.with_script("run lib", "touch /opt/lib/made; bash -c \"$GATE\"");
        let (mlb, command) = (visit.spawn().unwrap(), gate.next());
        world.sh("cd ../own/opt/lib; echo mine > notes; echo edited >> d/f");
        command.answer("");
        Run::of(mlb)
            .exits(0)
            .says("/opt/lib/notes")
            .says("something else changed \"/opt/lib/d/f\"");
        assert_eq!(in_opt(world), "lib lib/d lib/d/f lib/notes");
    });
}

#[test]
fn a_file_of_the_steps_that_the_user_changes_stays_and_fails_the_step() {
    let recipe = format!(
        "[step.base]\nplace = '/opt/env'\nrun = 'echo base > $out/placed'\n\
         [step.a]\nextends = 'base'\n{GATED}\
         run = 'echo step > $out/written; echo step > $TMPDIR/f; mv $TMPDIR/f $out/moved; eval \"$GATE\"'\n"
    );
    let Some(mut world) = ContainerAsUser.world(&recipe) else { return };
    let gate = Gate::new(&mut world);
    for name in ["placed", "written", "moved"] {
        for edit in ["echo mine >>", "sed -i s/.*/mine/", "rm"] {
            let (mlb, step) = (world.start("realise a"), gate.next());
            world.sh(&format!("{edit} ../own/opt/env/{name}"));
            step.answer("");
            Run::of(mlb)
                .exits(1)
                .says(&format!("something else changed \"/opt/env/{name}\" while"));
            if edit != "rm" {
                assert!(world.read(&format!("../own/opt/env/{name}")).ends_with("mine\n"));
                world.sh(&format!("rm ../own/opt/env/{name}; rmdir ../own/opt/env"));
            }
            assert_eq!(in_opt(&world), "");
        }
    }
}

#[test]
fn every_way_in_which_a_step_writes_to_its_place_counts_as_its_own() {
    let recipe = r#"[step.base]
place = '/opt/env'
run = 'cd $out; mkdir -p d/e gone; for f in appended cut touched replaced linked d/e/f gone/f; do echo base > $f; done'
[step.a]
extends = 'base'
tools = ['python3']
run = '''
cd $out
echo more >> appended; touch -d 2001-01-01 touched; sed -i s/base/new/ replaced
mv d renamed; echo more >> renamed/e/f; ln -s renamed/e link; echo through > link/../g
ln linked ../$$; echo more >> ../$$; rm ../$$
mv gone ../gone$$; echo more >> ../gone$$/f; rm -r ../gone$$
mkdir -p ../new$$/deep; exec 5> ../new$$/deep/open; mv ../new$$ brought; echo late >&5; exec 5>&-
exec 5> ../log$$; mv ../log$$ log; echo late >&5; exec 5>&-
exec 5> first; mv first second; echo late >&5; exec 5>&-
(echo again > /dev/stdout) > stdout
mkdir -p closed/in; echo x > closed/in/f; chmod 500 closed/in closed
seq 200 | xargs -P 8 -I N sh -c 'mkdir -p many/N; echo N > many/N/t; mv many/N/t many/N/f'
tar c many | tar x -C brought; cp -a many copied
python3 - <<'END'
import os, socket
os.truncate("cut", 2)
socket.socket(socket.AF_UNIX).bind("socket")
folder = os.open("brought", os.O_RDONLY)
os.close(os.open("at", os.O_CREAT | os.O_RDONLY, dir_fd=folder))
file = os.open(".", os.O_TMPFILE | os.O_WRONLY)
os.link(f"/proc/self/fd/{file}", "named", dst_dir_fd=folder)
END
'''
[step.anew]
place = '/opt/anew'
run = 'if [ -n "${TMPDIR:-}" ]; then rmdir $out; mkdir $out.new; touch $out.new/f; mv $out.new $out; fi; touch $out/f'
"#;
    if !has(&["python3"]) {
        return;
    }
    let Some(mut world) = ContainerAsUser.world(recipe) else { return };
    let run = world.realise("a anew --sandbox none").never_says("warning");
    assert_eq!((in_opt(&world).as_str(), run.names("anew").as_str()), ("", "f"));
    // Under /mlb, all that is in a place is taken.
    world.edit("mlb.toml", "place = '/opt/env'", "");
    let unwatched = world.use_store("second").realise("a");
    assert_eq!(describe(&run.path("a")), describe(&unwatched.path("a")));
}

#[test]
fn where_the_writer_cannot_be_told_nothing_is_guessed() {
    let recipe = "[step.a]\nplace = '/opt/env'\ntools = ['python3']\n\
                  run = '''python3 -c \"import ctypes; ctypes.CDLL(None).prctl(4, 0); open('$out/f', 'w')\"'''\n\
                  [step.b]\nplace = '/opt/other'\nrun = 'touch $out/f'\n";
    let Some(world) = ContainerAsUser.world(recipe).filter(|_| has(&["python3"])) else { return };
    // A process that is not dumpable lets nobody read its memory.
    world.mlb("realise a").exits(1).says("cannot tell who wrote \"/opt/env/f\"");
    assert_eq!(in_opt(&world), "env env/f");

    // A process can have only one seccomp listener over it.
    world.realise("b");
    world.write("inner/mlb.toml", "[step.c]\nplace = '/opt/third'\nrun = 'touch $out/f'\n");
    let nested = world.with_script("run b", "cd inner; $MLB realise").spawn().unwrap();
    Run::of(nested).exits(1).says("needs seccomp notifications");
    assert_eq!(in_opt(&world), "env env/f");
}
