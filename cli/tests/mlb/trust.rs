use crate::backends::with_s3;
use crate::support::World;

/// `WHO` is in no key, so a job that lies can put any output under the honest one's key.
const RECIPE: &str =
    "[step.a]\npass_env = ['WHO']\nrun = 'seq 50000 > $out/data; echo $WHO > $out/f'\n";

fn generate(world: &World, file: &str) -> String {
    world.mlb(&format!("key generate {file}")).exits(0).stdout.trim().into()
}

/// Runs one job in a new store.
fn job(
    world: &mut World,
    who: &str,
    variables: &[(&str, &str)],
    arguments: &str,
) -> crate::support::Run {
    world.env.retain(|name, _| !["MLB_SIGNING_KEY", "MLB_TRUSTED_KEYS"].contains(&name.as_str()));
    variables.iter().for_each(|(name, value)| _ = world.set(name, value));
    world.set("WHO", who).use_store(who).realise(arguments)
}

#[test]
fn a_job_without_the_key_neither_poisons_nor_pre_empts_a_trusted_one() {
    let mut world = World::new(RECIPE);
    let Some(_minio) = with_s3(&mut world) else { return };
    let (public, _) = (generate(&world, "../release.key"), generate(&world, "../stranger.key"));
    let trusting = [("MLB_TRUSTED_KEYS", public.as_str())];
    let (push, read) = ("--push --remote s3://cache", "--remote s3://cache");

    let first = job(&mut world, "pull-request", &[], push);
    job(
        &mut world,
        "stranger",
        &[("MLB_SIGNING_KEY", "../stranger.key")],
        &format!("--rebuild {push}"),
    );
    job(&mut world, "early", &trusting, &format!("--dry-run {read}")).has("a=missing");
    let release =
        job(&mut world, "release", &[trusting[0], ("MLB_SIGNING_KEY", "../release.key")], push)
            .has("a=built");
    // It sends every chunk itself, though the others' packs have the same ones.
    assert!(release.transfer("bytes_up") > first.transfer("bytes_up"));
    job(&mut world, "late", &trusting, &format!("--rebuild {push}"));
    assert_eq!(
        job(&mut world, "deploy", &trusting, read).has("a=remote").file("a", "f"),
        "release"
    );
}

#[test]
fn a_forgery_in_the_signers_slot_is_a_miss_and_is_replaced() {
    let mut world = World::new(RECIPE);
    let public = generate(&world, "../key");
    let secret = world.read("../key");
    let trusting = [("MLB_TRUSTED_KEYS", public.as_str())];
    job(&mut world, "forger", &[], "--push --remote ../remote");
    world.sh(&format!(
        "for f in $(find ../remote -name '*.any'); do cp $f ${{f%any}}{}; done",
        &public["mlb-public-".len()..]
    ));
    let release = job(
        &mut world,
        "release",
        &[trusting[0], ("MLB_SIGNING_KEY", &secret)],
        "--push --remote ../remote",
    );
    release.has("a=built").says("lacks the signature");
    assert_eq!(
        job(&mut world, "deploy", &trusting, "--remote ../remote")
            .never_says("warning")
            .file("a", "f"),
        "release"
    );
}

#[test]
fn the_store_believes_what_it_built_and_signs_nothing_else() {
    let mut world = World::new(RECIPE);
    let public = generate(&world, "../key");
    let trusting = [("MLB_TRUSTED_KEYS", public.as_str())];
    job(&mut world, "stranger", &[], "--push --remote ../open");
    job(&mut world, "runner", &[], "--remote ../open").has("a=remote");
    job(&mut world, "runner", &[("MLB_SIGNING_KEY", "../key")], "--push --remote ../closed")
        .says("pushed a");
    job(&mut world, "reader", &trusting, "--dry-run --remote ../closed").has("a=missing");

    job(&mut world, "runner", &trusting, "").has("a=built");
    job(&mut world, "runner", &trusting, "").has("a=local");
    job(
        &mut world,
        "runner",
        &[trusting[0], ("MLB_SIGNING_KEY", "../key")],
        "--push --remote ../closed",
    );
    world.write(
        "../home/.config/mlb/config.toml",
        format!("trusted_keys = ['{public}']\n[[remote]]\nurl = '../../../closed'\n"),
    );
    assert_eq!(job(&mut world, "reader", &[], "").has("a=remote").file("a", "f"), "runner");
}

#[test]
fn the_secret_key_stays_secret() {
    let mut world = World::new(
        "[probe]\nkey = 'echo ${MLB_SIGNING_KEY:-unset}'\n[source.code]\npath = '.'\n\
         [step.a]\nworkdir = 'code'\npass_env = ['MLB_SIGNING_KEY']\nenv = { P = '${{ probe.key }}' }\nrun = 'echo $P ${MLB_SIGNING_KEY:-unset} $(ls) > $out/f'\n",
    );
    generate(&world, "key");
    let secret = world.read("key");
    assert_eq!(world.sh("stat -c %a key"), "600\n");
    world.mlb("key generate key").exits(2).says("exists");
    assert_eq!(world.set("MLB_SIGNING_KEY", "key").realise("").file("a", "f"), "unset unset");
    world.set("MLB_SIGNING_KEY", &secret[..70]).mlb("realise").exits(2).never_says(&secret[20..40]);
    world
        .set("MLB_SIGNING_KEY", "key")
        .set("MLB_TRUSTED_KEYS", &secret)
        .mlb("realise")
        .exits(2)
        .never_says(&secret[20..40]);
}
