//! The log that `MLB_LOG` turns on.

use crate::servers::{Web, serve};
use crate::support::World;

const RECIPE: &str = "[params]\napi_key = ''\n[step.a]\nenv = { KEY = '${{ api_key }}' }\n\
                      pass_env = ['DB_PASSWORD']\nrun = 'echo $KEY $DB_PASSWORD'\n";

#[test]
fn the_log_has_times_and_no_secret() {
    let (param, variable, login) = ("Xk29-plum-ladder", "Qz71-pear-bridge", "Wv53-lime-tunnel");
    let mut world = World::new(RECIPE);
    let folder = world.path("../remote");
    let web = Web::new(move |request| serve(&folder, request));
    let remote = web.url.replace("://", &format!("://robot:{login}@"));
    // The log names the store, so this name shows whether its lines are redacted.
    world.use_store(&format!("store-{param}-{variable}"));
    world.set("MLB_LOG", "debug").set("DB_PASSWORD", variable);
    let log = world.mlb(&format!("realise -p api_key={param} --remote {remote}")).exits(0).stderr;

    let lines: Vec<_> = log.lines().filter(|line| line.contains(" DEBUG ")).collect();
    let time = |line: &&str| line.trim_start().split_once("s ").unwrap().0.parse::<f64>().unwrap();
    assert!(lines.iter().map(time).all(|seconds| seconds > 0.0), "{log}");
    // Other crates stay silent.
    assert!(lines.iter().all(|line| line.contains(" mlb")), "{log}");
    let address = web.url.trim_start_matches("http://");
    for parts in [
        ["plan", "close time.busy="],
        ["store", "store-***-***"],
        ["remote", address],
        ["step{", "activity=Build"],
        ["request{", "close time.busy="],
        ["lock", "close time.busy="],
    ] {
        let has_all = |line: &&str| parts.iter().all(|part| line.contains(part));
        assert!(lines.iter().any(has_all), "no {parts:?} in:\n{log}");
    }
    for secret in [param, variable, login] {
        assert!(!log.contains(secret), "{log}");
    }
}

#[test]
fn directives_choose_what_is_logged() {
    let mut world = World::new("[step.a]\nrun = ''\n");
    world.mlb("graph").exits(0).never_says("DEBUG");
    for quiet in ["", "info", "debug,mlb=off", "other=trace"] {
        world.set("MLB_LOG", quiet).mlb("graph").exits(0).never_says("DEBUG");
    }
    world.set("MLB_LOG", "warn, mlb::commands=debug").mlb("graph -q").exits(0).says("DEBUG");
    for bad in ["debgu", "1", "mlb_store", "mlb=", "=debug"] {
        let refused = world.set("MLB_LOG", bad).mlb("graph --json").exits(2);
        refused.says(&format!("MLB_LOG: `{bad}` is neither")).prints(r#""ok":false"#);
    }
}
