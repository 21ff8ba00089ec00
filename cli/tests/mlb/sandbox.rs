use crate::support::{Gate, World, as_each_user};

#[test]
fn a_step_sees_the_same_small_world_whoever_runs_it() {
    let recipe = r#"[step.a]
pass_env = ["AROUND", "UNSET", "FIXED=1"]
run = '''
{
  echo $(whoami) $(id -u) $(hostname) $(umask) $PWD $HOME $SOURCE_DATE_EPOCH $FIXED
  echo $PATH
  compgen -e | xargs
  ls -A . ~ /tmp | xargs
  ls /sys/class/net
  [ -e $AROUND ] || echo hidden
  read -r || echo no stdin
  [ ! -e /proc/self/fd/7 ] && echo no stray files
  [ ! -s /etc/shadow ] || [ ! -r /etc/shadow ] && echo no shadow
} > $out/f
echo to stderr > /dev/stderr
'''"#;
    as_each_user(recipe, |world| {
        let around = world.path("../home");
        world.set("AROUND", around).set("PRIVATE", "x");
        let seen = world.sh("umask 077; exec 7< mlb.toml; cat $($MLB realise)/f");
        let expected = "mlb 1000 mlb 0022 /build /home/mlb 315619200 1
/mlb/a/bin:/mlb/.tools:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
AROUND FIXED HOME LANG LOGNAME MLB_CPUS MLB_MEMORY PATH PWD SHELL SHLVL SOURCE_DATE_EPOCH TZ UNIXCONFDIR USER out
.: /home/mlb: /tmp:
lo
hidden
no stdin
no stray files
no shadow
";
        assert_eq!(seen, expected);
        assert_eq!(world.mlb("log a").stdout, "to stderr\n");
    });
}

#[test]
fn the_hosts_folders_are_read_only() {
    let recipe = r#"[step.a]
host_paths = ["../link"]
run = 'true'"#;
    as_each_user(recipe, |world| {
        world.sh("mkdir ../data; echo data > ../data/f; ln -s data ../link");
        let link = world.path("../link").display().to_string();
        world.edit("mlb.toml", "../link", &link);
        let run = format!(
            "cp {link}/f $out; for d in {link} /usr /etc /mlb /; do [ -w $d ] && exit 1; done; [ ! -w /proc/sys/kernel/hostname ]"
        );
        world.edit("mlb.toml", "true", &run);
        assert_eq!(world.realise("").file("a", "f"), "data");
        world.sh("rm -r ../data");
        world.mlb("realise").exits(2).says("mlb.toml:2");
    });
}

#[test]
fn only_a_network_step_reaches_the_hosts_loopback() {
    as_each_user("[step.a]\npass_env = ['GATE']\nrun = 'eval \"$GATE\"'\n", |world| {
        let gate = Gate::new(world);
        // Refused, and not unreachable: the step's own loopback is up.
        world.mlb("realise").exits(1).says("Connection refused");
        world.edit("mlb.toml", "run =", "network = true\nrun =");
        let mut mlb = world.start("realise");
        gate.next().answer("");
        assert!(mlb.wait().unwrap().success());
    });
}

#[test]
fn a_network_step_gets_the_callers_mirror_settings() {
    let mut world = World::new(
        "[step.a]\nnetwork = true\nrun = 'cat ~/.config/pip/pip.conf; cp $SSL_CERT_FILE $out/ca'\n",
    );
    world.write("../home/ca.pem", "certificate");
    world.write(
        "../home/.config/pip/pip.conf",
        "[global]\nuser = true\nindex-url = https://me:hunter2@example.org/simple\n",
    );
    let bundle = world.path("../home/ca.pem");
    assert_eq!(world.set("SSL_CERT_FILE", bundle).realise("").file("a", "ca"), "certificate");
    assert_eq!(
        world.mlb("log a").stdout,
        "[global]\nindex-url = https://me:***@example.org/simple\n"
    );
}

#[test]
fn a_place_may_lie_inside_the_systems_folders() {
    let recipe = "[step.a]\nplace = '/usr/mlb-test/env'\nrun = 'echo $out > $out/f'\n\
                  [step.b]\nworkdir = 'a'\nrun = 'cat f /mlb/a/f > $out/f; [ ! -w /usr/bin ]'\n";
    as_each_user(recipe, |world| {
        assert_eq!(world.realise("").file("b", "f"), "/usr/mlb-test/env\n/usr/mlb-test/env")
    });
}

#[test]
fn secrets_reach_the_step_and_nothing_that_is_kept() {
    let recipe = r#"[step.a]
secrets = ["TOKEN", "~/key.pem"]
run = '''
printf %s "${TOKEN:0:4}"; sleep 0.1; echo "${TOKEN:4} and $(tail -n 1 /run/secrets/key.pem)"
echo ${#TOKEN} > $out/f
'''"#;
    let mut world = World::new(recipe);
    world.write("../home/key.pem", "first line\nsecond-line-of-key\n");
    world.mlb("realise").exits(1).says("the secret TOKEN is not set");
    world.set("TOKEN", "s3cr3t-t0ken");
    assert_eq!(world.realise("").file("a", "f"), "12");
    assert_eq!(world.mlb("log a").stdout, "*** and ***\n");

    for leak in [
        "echo $TOKEN > $out/f",
        "touch $out/$TOKEN",
        "mkdir $out/$TOKEN",
        "ln -s $TOKEN $out/f",
        "echo $TOKEN; exit 1",
    ] {
        world.write("mlb.toml", format!("[step.a]\nsecrets = ['TOKEN']\nrun = '{leak}'\n"));
        world.mlb("realise --json").exits(1).never_says("s3cr3t");
    }
    assert!(
        !world.holds_text("../store", "s3cr3t") && !world.holds_text("../store", "second-line")
    );
}

#[test]
fn a_step_can_neither_change_the_store_nor_read_keys_or_credentials() {
    let recipe = r#"[cache.around]
path = "~/.cache"
[source.code]
path = "."
[step.a]
inputs = ["code"]
host_paths = ["~"]
caches = ["around"]
network = true
pass_env = ["THERE"]
run = '''
cat $THERE/visible > $out/seen
cat $THERE/key $THERE/.aws/* /mlb/code/* /proc/*/environ /proc/*/cmdline /proc/*/root/$THERE/key >> $out/seen || true
umount $THERE/key || unshare -rm sh -c "umount -l $THERE/key; cat $THERE/key" >> $out/seen || true
for store in $THERE/.cache/mlb /mlb/.cache/around/mlb; do
  touch $store/planted || true
  rm -rf $store/trees $store/.mlb-store || true
done
'''
"#;
    as_each_user(recipe, |world| {
        let home = world.path("../home");
        let public = world.sh(
            "echo shown > ~/visible; mkdir ~/.aws; echo aws-in-a-file | tee ~/.aws/token > ~/.aws/credentials; echo google-in-a-file > google.json; $MLB key generate ~/key",
        );
        world.set("THERE", &home).set("MLB_STORE", home.join(".cache/mlb"));
        world.set("MLB_SIGNING_KEY", home.join("key")).set("MLB_TRUSTED_KEYS", public.trim());
        world
            .set("GOOGLE_APPLICATION_CREDENTIALS", "google.json")
            .set("AWS_SECRET_ACCESS_KEY", "aws-in-a-variable");
        let seen = world.realise("").file("a", "seen");
        assert!(seen.starts_with("shown"));
        for secret in [world.read("../home/key").trim(), "in-a-file", "in-a-variable"] {
            assert!(!seen.contains(secret), "{seen}");
        }
        assert!(!home.join(".cache/mlb/planted").exists());
        world.edit("mlb.toml", "~/.cache", "~/.cache/mlb/results");
        world.mlb("realise --rebuild").exits(1).says("which no step may change");
        world.mlb("cache verify").exits(0);
    });
}

#[test]
fn a_step_that_fails_for_want_of_the_network_is_told_what_to_do() {
    let recipe = "[step.a]\nrun = '(: < /dev/tcp/example.invalid/80) 2> /dev/null'\n";
    World::new(recipe).mlb("realise").exits(1).says("steps have none").says("`network = true`");
    World::new("[step.a]\nrun = ': < /dev/tcp/localhost/80'\n")
        .mlb("realise")
        .exits(1)
        .never_says("network");
}
