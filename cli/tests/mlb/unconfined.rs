//! What is particular to running without namespaces.

use crate::machines::Machine::{Container, ContainerAsUser};
use crate::oci::busybox;
use crate::support::{Gate, Run};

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
