use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Gate, Run, World, as_each_user, await_line};

const GATED: &str = "[defaults]\nnetwork = true\npass_env = ['GATE']\nrun = 'eval \"$GATE\"; echo $answer > $out/f'\n";

fn send(signal: Signal, child: &Child) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// The most steps that ran at once, by the order of mlb's own lines.
fn most_at_once(run: &Run) -> i32 {
    let changes = run.stderr.lines().map(|line| match line.split_whitespace().next() {
        Some("building") => 1,
        Some("built") => -1,
        _ => 0,
    });
    changes
        .scan(0, |running, change| {
            *running += change;
            Some(*running)
        })
        .max()
        .unwrap()
}

#[test]
fn steps_run_side_by_side_up_to_the_job_limit() {
    let mut world = World::new(&format!("{GATED}[step.a]\n[step.b]\n[step.c]\n[step.d]\n"));
    let gate = Gate::new(&mut world);
    let mlb = world.start("realise -j 3");
    [gate.next(), gate.next(), gate.next()].into_iter().for_each(|step| step.answer(""));
    gate.next().answer("");
    assert_eq!(most_at_once(&Run::of(mlb).exits(0)), 3);
}

#[test]
fn steps_that_ask_for_the_whole_machine_take_turns() {
    let cores = std::thread::available_parallelism().unwrap();
    for limit in ["cpus = 9999", "memory = '9999T'"] {
        let world = World::new(&format!(
            "[defaults]\n{limit}\nrun = 'sleep 0.1; echo $MLB_CPUS > $out/f'\n[step.a]\n[step.b]\n[step.c]\n"
        ));
        let run = world.realise("-j 8");
        assert_eq!((most_at_once(&run), run.file("a", "f")), (1, cores.to_string()));
    }
    let world = World::new(
        "[step.a]\ncpus = 1\nmemory = '1M'\nrun = 'echo $MLB_CPUS $MLB_MEMORY > $out/f'\n",
    );
    assert_eq!(world.realise("").file("a", "f"), "1 1048576");
}

#[test]
fn a_failure_shows_the_end_of_its_log_and_stores_no_result() {
    let world = World::new(
        "[step.bad]\nrun = 'seq 1000; touch $out/f; false | true'\n[step.after]\ninputs = ['bad']\nrun = 'true'\n[step.apart]\nrun = 'true'\n",
    );
    let run =
        world.mlb("realise --json -j 1").exits(1).has("bad=failed after=skipped apart=skipped");
    assert!(
        run.says("| 1000").never_says("| 900").json()["error"]
            .as_str()
            .unwrap()
            .contains("exit status 1")
    );
    world.mlb("realise --json -j 1 -k").exits(1).has("bad=failed after=skipped apart=built");
    assert_eq!(world.mlb("log bad").exits(0).stdout.lines().count(), 1000);
    world.edit("mlb.toml", "seq 1000", "seq 5");
    assert_eq!(world.mlb("log bad").says("has changed").stdout.lines().count(), 1000);
    world.mlb("log after").exits(1).says("no log");
}

#[test]
fn a_retry_starts_afresh_and_a_timeout_ends_a_step() {
    let mut world = World::new(&format!(
        "{GATED}[step.a]\nretries = 1\nrun = 'eval \"$GATE\"; touch $out/$answer; $answer'\n"
    ));
    let gate = Gate::new(&mut world);
    let mlb = world.start("realise --json");
    gate.next().answer("false");
    gate.next().answer("true");
    assert_eq!(Run::of(mlb).exits(0).says("retry 1 of 1").names("a"), "true");

    world.write("mlb.toml", "[step.a]\ntimeout = '200ms'\nrun = 'trap \"\" TERM; sleep 1000'\n");
    world.mlb("realise --json").exits(1).says("timed out").has("a=failed");
}

#[test]
fn a_child_left_in_the_background_ends_with_its_step() {
    as_each_user(
        &format!("{GATED}[step.a]\nrun = 'eval \"${{GATE%%;*}}\"; setsid nohup sleep 1000 &'\n"),
        |world| {
            let gate = Gate::new(world);
            world.realise("").has("a=built");
            gate.next().await_death();
        },
    );
}

#[test]
fn ctrl_c_stops_everything_and_keeps_what_had_finished() {
    let recipe = format!(
        "{GATED}[step.done]\nrun = 'echo > $out/f'\n[step.slow]\ninputs = ['done']\n[step.last]\ninputs = ['slow']\n"
    );
    as_each_user(&recipe, |world| {
        let gate = Gate::new(world);
        let mlb = world.start("realise --json --push --remote ../remote");
        let step = gate.next();
        send(Signal::INT, &mlb);
        Run::of(mlb).exits(130).has("done=built slow=skipped last=skipped");
        step.await_death();
        assert_eq!(world.sh("ls -A ../store/tmp"), "");
        world.realise("--dry-run").has("done=local slow=missing last=missing");
        world.use_store("second").realise("done --remote ../remote").has("done=remote");
    });
}

#[test]
fn a_killed_mlb_takes_its_steps_along_and_the_next_cleans_up() {
    let mut world = World::new(&format!("{GATED}[step.a]\n"));
    let gate = Gate::new(&mut world);
    let mut mlb = world.start("realise");
    let step = gate.next();
    send(Signal::KILL, &mlb);
    mlb.wait().unwrap();
    step.await_death();

    let mlb = world.start("realise --json");
    gate.next().answer("");
    Run::of(mlb).exits(0).has("a=built");
    assert_eq!(world.sh("find ../store/tmp ../store/locks -mindepth 1"), "");
}

#[test]
fn two_processes_build_one_key_once_and_the_waiter_does_other_work() {
    let mut world = World::new(&format!("{GATED}[step.shared]\n[step.other]\nrun = 'true'\n"));
    let gate = Gate::new(&mut world);
    let first = world.start("realise --json shared");
    let step = gate.next();
    let mut second = world.start("realise --json -j 1 shared other");
    await_line(&mut second, "built other");
    step.answer("once");
    Run::of(first).exits(0).has("shared=built");
    assert_eq!(
        Run::of(second).exits(0).has("shared=local other=built").file("shared", "f"),
        "once"
    );
}
