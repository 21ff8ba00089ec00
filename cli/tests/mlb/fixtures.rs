//! The example projects, with the caller's own tools and package indexes.

use crate::servers::{Minio, Web};
use crate::support::{World, callers_tool, has};

fn with_fixture(name: &str) -> World {
    let mut world = World::new("");
    world.sh(&format!("cp -R '{}/../fixtures/{name}/.' .", env!("CARGO_MANIFEST_DIR")));
    let is_for_packages =
        |name: &str| !["MLB_", "AWS_", "GOOGLE_"].iter().any(|prefix| name.starts_with(prefix));
    world.env.extend(std::env::vars().filter(|(name, _)| is_for_packages(name)));
    world
}

#[test]
fn a_wheel_is_built_once_and_reused_on_a_second_machine() {
    let mut world = with_fixture("quickstart");
    if !world
        .command("python3")
        .args(["-c", "import ensurepip"])
        .status()
        .is_ok_and(|status| status.success())
    {
        return crate::support::skip("python3 with venv is not installed");
    }
    let comment = |world: &World| world.sh("echo '# a comment' >> tests/test_fastnorm.py");

    let first = world.realise("").has("venv=built env=built wheel=built test=built");
    assert!(first.file("test", "report.txt").ends_with("OK"));
    world.realise("").has("venv=local env=local wheel=local test=local");
    comment(&world);
    world.realise("").has("venv=local env=local wheel=local test=built");
    world.mlb("cache push --remote ../remote").exits(0);

    world.use_store("a store at a much longer path");
    let reused =
        world.realise("--remote ../remote").has("venv=remote env=remote wheel=remote test=remote");
    assert!(reused.transfer("bytes_down") < 20_000 && reused.step("env")["path"].is_null());
    comment(&world);
    let rerun =
        world.realise("--remote ../remote").has("venv=local env=remote wheel=remote test=built");
    assert!(rerun.file("test", "report.txt").ends_with("OK"));
    world.mlb("cache verify").exits(0);
}

#[test]
fn a_conda_env_is_rebuilt_from_the_remote_after_every_upstream_has_gone() {
    if !has(&["git", "unshare"]) || callers_tool("micromamba").is_none() {
        return;
    }
    let mut world = with_fixture("conda-env");
    let Some(minio) = Minio::start(&world) else { return };
    crate::packages::wheel(&world, "../wheels", "nightly", "0.1", "");
    minio.publish(&world, "nightlies", "../wheels/nightly-0.1-py3-none-any.whl");
    world.set("STORAGE_EMULATOR_HOST", &minio.url);
    world.sh("cp -R app ../repo; cd ../repo; git init -q -b main; git add .
              git -c user.name=t -c user.email=t@example.org commit -qm one; git update-server-info");
    let web = Web::of_folder(world.path("../repo/.git"));
    let call = format!("-p repository={} --remote ../remote", web.url);

    let first = world.realise(&format!("{call} --push")).has("conda=built env=built report=built");
    assert_eq!(first.file("report", "report.txt"), "nightly 0.1 summed 1,000 numbers to 499,500");
    drop((minio, web));

    world.use_store("second").edit("mlb.toml", r#"COUNT = "1000""#, r#"COUNT = "2000""#);
    // Nothing at all can be reached from this network namespace.
    let report = world.sh(&format!("cat $(unshare -rn $MLB realise --locked {call})/report.txt"));
    assert_eq!(report, "nightly 0.1 summed 2,000 numbers to 1,999,000\n");
}
