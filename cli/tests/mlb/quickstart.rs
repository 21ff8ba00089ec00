use crate::support::World;

/// With the caller's own Python, compiler and package index.
#[test]
fn a_wheel_is_built_once_and_reused_on_a_second_machine() {
    let mut world = World::new("");
    world.env.extend(std::env::vars().filter(|(name, _)| !name.starts_with("MLB_")));
    if !world
        .command("python3")
        .args(["-c", "import ensurepip"])
        .status()
        .is_ok_and(|status| status.success())
    {
        return crate::support::skip("python3 with venv is not installed");
    }
    world.sh(concat!("cp -R '", env!("CARGO_MANIFEST_DIR"), "/../fixtures/quickstart/.' ."));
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
