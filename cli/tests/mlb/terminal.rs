//! What a person sees, on a terminal and in a pipe.

use std::io::{Read, Write};
use std::process::{Child, Stdio};

use crate::servers::Web;
use crate::support::{Gate, Run, World, has};

/// A command on a terminal, with all that it has written so far.
struct Terminal(Child, Vec<u8>);

impl Terminal {
    fn start(world: &World, command: &str) -> Option<Self> {
        let command = format!("stty rows 20 cols 100; {command}");
        let mut script = world.command("timeout");
        script.args(["120", "script", "-qefc", &command, "/dev/null"]).stdin(Stdio::piped());
        has(&["script"]).then(|| Self(script.spawn().unwrap(), Vec::new()))
    }

    #[track_caller]
    fn shows(&mut self, text: &str) -> &mut Self {
        while !self.1.ends_with(text.as_bytes()) {
            let mut byte = [0];
            let len = self.0.stdout.as_mut().unwrap().read(&mut byte).unwrap();
            assert_eq!(len, 1, "no {text:?} in {:?}", String::from_utf8_lossy(&self.1));
            self.1.extend(byte);
        }
        self
    }

    fn types(&mut self, keys: &str) -> &mut Self {
        self.0.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
        self
    }

    fn ends(mut self, status: i32) -> String {
        let _keys = self.0.stdin.take();
        String::from_utf8_lossy(&self.1).into_owned() + &Run::of(self.0).exits(status).stdout
    }
}

const GATED: &str = r#"[step.a]
network = true
pass_env = ["GATE"]
secrets = ["TOKEN=hunter2"]
run = 'printf "\e[2Jfirst $TOKEN\n10%%\r50%%"; eval "$GATE"'"#;

#[test]
fn a_running_step_shows_its_last_lines_until_it_ends() {
    for has_colour in [true, false] {
        let mut world = World::new(GATED);
        let gate = Gate::new(world.set("NO_COLOR", if has_colour { "" } else { "1" }));
        let Some(mut terminal) = Terminal::start(&world, "$MLB realise") else { return };
        terminal.shows("running").shows("| first ***").shows("| 50%");
        gate.next().answer("");
        let shown = terminal.ends(0);
        let (_, after_last_erasure) = shown.rsplit_once("\x1b[J").unwrap();
        assert!(
            after_last_erasure.contains("summary") && !after_last_erasure.contains("50%"),
            "{shown:?}"
        );
        assert!(!shown.contains("\x1b[2J"));
        assert_eq!(shown.contains("\x1b[0m"), has_colour, "{shown:?}");
    }
}

#[test]
fn a_transfer_has_a_bar_with_its_rate_and_time_left() {
    let mut world = World::new("[step.a]\nrun = 'head -c 3000000 /dev/urandom > $out/f'");
    world.realise("--push --remote ../remote");
    let (seen, may_answer) = std::sync::mpsc::channel::<()>();
    let (folder, may_answer) = (world.path("../remote"), std::sync::Mutex::new(may_answer));
    let web = Web::new(move |request| {
        if request.path.contains("/packs/") {
            let _ = may_answer.lock().unwrap().recv();
        }
        crate::servers::serve(&folder, request)
    });
    let command = format!("$MLB realise --remote {}", web.url);
    let Some(mut terminal) = Terminal::start(world.use_store("fresh"), &command) else { return };
    terminal.shows("receiving").shows("] 0 B of 3.0 MB, 0 B/s, ? left, a");
    drop(seen);
    terminal.ends(0);
}

#[test]
fn a_pipe_gets_plain_lines_as_many_as_were_asked_for() {
    let world = World::new(
        "[step.a]\nrun = 'printf \"\\e[31mred\\nlast\"'\n[step.bad]\nrun = 'echo why; false'",
    );
    world.mlb("realise a").exits(0).says("building a").never_says("\x1b").never_says("red\n");
    world.mlb("realise a --rebuild -v").says("         a | red\n         a | last\n     built a");
    let quiet = world.mlb("-q realise a --rebuild").exits(0);
    assert_eq!((quiet.stderr.as_str(), quiet.stdout.lines().count()), ("", 1));
    world.mlb("realise -q bad").exits(1).says("| why").never_says("summary");
}

#[test]
fn a_closed_pipe_ends_nothing() {
    let world = World::new("[step.a]\nrun = 'seq 100000'");
    for arguments in
        ["realise -v", "explain", "graph", "log a", "doctor", "completions bash", "--help"]
    {
        let (_, closed) = std::io::pipe().unwrap();
        let mut command = world.command(env!("CARGO_BIN_EXE_mlb"));
        command.args(arguments.split(' ')).stdout(closed.try_clone().unwrap()).stderr(closed);
        assert_eq!(command.status().unwrap().code(), Some(0), "{arguments}");
    }
    world.realise("").has("a=local");
}

#[test]
fn a_shell_has_job_control_and_gives_the_terminal_back() {
    let world = World::new("[step.a]\nrun = 'echo ran-$((1 + 1))'");
    let command =
        "before=$(stty -g); $MLB shell a; status=$?; test $before = $(stty -g) && exit $status";
    let Some(mut terminal) = Terminal::start(&world, command) else { return };
    terminal
        .shows("(a) /build $ ")
        .types("stty size; eval \"$MLB_RUN\"; sh -c 'echo asleep-$?; exec sleep 1000'\n")
        .shows("20 100")
        .shows("ran-2")
        .shows("asleep-0");
    terminal.types("\x03").shows("(a) /build $ ").types("exit 5\n");
    let shown = terminal.ends(5);
    assert!(!shown.contains("job control") && !shown.contains("stopping"), "{shown}");
}

#[test]
fn run_is_part_of_the_callers_job() {
    let world = World::new("[step.a]\nrun = 'true'");
    world.write_script("job", "echo asleep > /dev/tty; cat $1; exec sleep 1000");
    let command =
        "bash -c 'for pass in 1 2; do $MLB run a -- ./job <(echo passed on); echo went on; done'";
    let Some(mut terminal) = Terminal::start(&world, &format!("exec {command}")) else { return };
    terminal.shows("asleep").shows("passed on").types("\x03");
    assert!(!terminal.ends(130).contains("went on"));
}
