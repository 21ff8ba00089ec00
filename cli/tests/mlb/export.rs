use crate::oci::{Registry, busybox, listing};
use crate::support::{World, as_each_user, has};

const RECIPE: &str = r#"default = ["app"]
[source.base]
image = "oci:../base"
[step.system]
extends = "base"
run = 'rm -r /bin/vi /home/app; echo system > /marker'
[step.python]
root = "system"
place = "/opt/python"
run = 'mkdir $out/bin; echo python > $out/bin/python'
[step.env]
root = "system"
runtime = ["python"]
run = 'mkdir $out/bin; touch $out/old; echo one > $out/bin/tool; ln -s $(printf %0150d 1) $out/$(printf %0150d 2)'
[step.app]
extends = "env"
root = "system"
config = { cmd = ["tool"], labels = { team = "ml" } }
run = 'rm old; echo first > app'
"#;

fn layers(world: &World, to: &str) -> Vec<serde_json::Value> {
    world.mlb(&format!("export --json --to {to}")).exits(0).json()["export"]["layers"]
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn a_tarball_has_the_same_bytes_whoever_makes_it() {
    if !has(&["zstd"]) {
        return;
    }
    let digests = std::cell::RefCell::new(Vec::new());
    as_each_user(
        "[step.a]\nrun = 'mkdir $out/sub; seq 3000000 > $out/sub/f; ln -s sub/f $out/l'\n",
        |world| {
            let printed = world.mlb("export --to out/a.tar.zst").exits(0).stdout;
            assert_eq!(printed, world.sh("echo sha256:$(sha256sum < out/a.tar.zst | cut -c-64)"));
            assert_eq!(world.sh("taskset -c 0 $MLB export --to out/a.tar.zst"), printed);
            assert_eq!(
                world.sh("tar -C out -xvf out/a.tar.zst; tail -1 out/l"),
                "l\nsub/\nsub/f\n3000000\n"
            );
            digests.borrow_mut().push(printed);
        },
    );
    assert!(digests.borrow().iter().all(|digest| *digest == digests.borrow()[0]));
}

#[test]
fn a_target_comes_with_its_root_and_runtime_in_one_layer_for_each_step() {
    let Some(world) = Some(World::new(RECIPE)).filter(busybox).filter(|_| has(&["skopeo"])) else {
        return;
    };
    let expected =
        "-rw-r--r-- 0/0 marker\n-rw-r--r-- 0/0 mlb/env/app\n-rw-r--r-- 0/0 opt/python/bin/python\n";
    assert_eq!(listing(&world, "", "marker mlb/env/app opt/python/bin/python"), expected);

    let first = layers(&world, "oci:../out:1");
    assert_eq!(first.len(), 5);
    world.sh("umoci raw unpack --rootless --image ../out:1 ../layered; mkdir ../flat
              tar -C ../flat --exclude dev/null -xf ../listed.tar.zst; diff -r --no-dereference -x null ../flat ../layered");
    let config = world
        .sh("skopeo inspect --config oci:../out:1")
        .parse::<serde_json::Value>()
        .unwrap()["config"]
        .to_string();
    assert_eq!(
        config,
        r#"{"Cmd":["tool"],"Env":["PATH=/mlb/env/bin:/opt/python/bin:/bin","OF_BASE=1"],"Labels":{"team":"ml"}}"#
    );

    world.edit("mlb.toml", "echo first", "echo second");
    let second = layers(&world, "oci:../out:2");
    assert!(first[..4] == second[..4] && first[4] != second[4]);
    assert_eq!(world.sh("umoci list --layout ../out | sort"), "1\n2\n");
    assert_eq!(layers(&world, "docker-archive:../app.tar:example.org/app:2"), second);
    world.sh("skopeo copy -q docker-archive:../app.tar:example.org/app:2 oci:../copy:1");
}

#[test]
fn a_registry_gets_only_the_layers_that_it_lacks() {
    let Some(mut world) = Some(World::new(RECIPE)).filter(busybox) else { return };
    let Some(registry) = Registry::start(&world, "") else { return };
    let image = format!("docker://{}/team/app:1", registry.host);
    let push = |world: &World| {
        world.mlb(&format!("export --json --to {image} --remote ../remote --push")).exits(0).json()
            ["export"]
            .clone()
    };
    let first = push(&world);
    assert_eq!(
        world.sh(&format!("skopeo inspect --tls-verify=false -f '{{{{.Digest}}}}' {image}")).trim(),
        first["digest"]
    );

    world.use_store("second").edit("mlb.toml", "echo first", "echo second");
    let second = push(&world);
    assert!(
        first["bytes_sent"].as_u64() > Some(500_000) && second["bytes_sent"].as_u64() < Some(5_000),
        "{first} {second}"
    );
    world.sh(&format!("skopeo copy -q --src-tls-verify=false {image} oci:../copy:1"));
}

#[test]
fn a_wrong_destination_is_refused_before_anything_is_built() {
    let world = World::new("[step.a]\nrun = ''\n[step.b]\nrun = ''\n");
    world.write("mine/file", "");
    for (call, why) in [
        ("a --to a.zip", "write FILE.tar.zst"),
        ("a --to oci:mine", "is no OCI layout"),
        ("a --to docker-archive:mine", "is not a file"),
        ("a --to docker://Bad", "not the name of an image"),
        ("--to a.tar.zst", "name one of: a, b"),
    ] {
        world.mlb(&format!("export {call}")).exits(2).says(why).never_says("building");
    }
    world.mlb("export a --to oci:new").exits(0).says("has no `root`");
}

#[test]
fn an_image_that_would_need_the_hosts_python_is_refused() {
    let world = World::new(
        "[source.base]\nimage = 'oci:../base'\n[step.venv]\ntools = ['python3']\nrun = 'python3 -m venv --without-pip $out'\n\
         [step.app]\nroot = 'base'\nruntime = ['venv']\nrun = ''\n",
    );
    if !has(&["python3"]) || !busybox(&world) {
        return;
    }
    world.mlb("export app --to oci:../out").exits(1).says("the host's python3").says("as `root`");
    assert!(!world.path("../out").exists());
    world.mlb("export venv --to ../venv.tar.zst").exits(0);
}
