//! What users see, word for word: the exit status, stdout and stderr of typical calls.
//!
//! After a deliberate change, `cargo insta test --accept --test mlb -- snapshots` rewrites them.

use insta::assert_snapshot;

use crate::support::{Run, World};

/// Patterns for what differs between runs and machines, and what stands in for each.
const FILTERS: [(&str, &str); 8] = [
    (r#"/[^\s"`]*/mlb-test\w+"#, "[TMP]"),
    (r"\b[0-9a-f]{32,64}\b", "[DIGEST]"),
    (r"\b(\d+\.\ds|\d+m \d\ds)\b", "[TIME]"),
    (r"just now|\d+ minutes? ago", "[AGE]"),
    (r"; the cache saved \[TIME\]", ""),
    (r" +(\d+ B|\d+\.\d [kM]B)\b", " [SIZE]"),
    (r#""(seconds|seconds_saved|built_at)": [\d.]+"#, r#""$1": [NUMBER]"#),
    (r"(?m) +$", ""),
];

const RECIPE: &str = r#"name = "demo"

[params]
who = "world"

[source.code]
path = "src"

[step.greet]
inputs = ["code"]
env = { WHO = "${{ who }}" }
run = 'echo "$(cat /mlb/code/word), $WHO" > $out/greeting'

[step.shout]
inputs = ["greet"]
run = 'tr a-z A-Z < /mlb/greet/greeting > $out/greeting'
"#;

/// A project whose calls are shown as text. The filters apply to snapshots while it lives.
struct Context {
    world: World,
    _filters: insta::internals::SettingsBindDropGuard,
}

impl Context {
    fn new(recipe: &str) -> Self {
        let world = World::new(recipe);
        world.write("src/word", "Hello");
        let mut settings = insta::Settings::clone_current();
        settings.set_filters(FILTERS.to_vec());
        Self { world, _filters: settings.bind_to_scope() }
    }

    fn mlb(&self, arguments: &str) -> String {
        shown(&self.world.mlb(arguments))
    }

    /// Like `mlb`, with `--json` added and its one line indented.
    fn json(&self, arguments: &str) -> String {
        let run = self.world.mlb(&format!("{arguments} --json"));
        assert_eq!(run.stdout.lines().count(), 1);
        shown(&Run { stdout: format!("{:#}\n", run.json()), ..run })
    }
}

fn shown(Run { status, stdout, stderr }: &Run) -> String {
    format!("status: {}\n----- stdout\n{stdout}----- stderr\n{stderr}", status.unwrap())
}

#[test]
fn help() {
    let context = Context::new("");
    assert_snapshot!(context.mlb("--help"), @r"
    status: 0
    ----- stdout
    A builder and content-addressed cache for ML builds.

    Each step of mlb.toml is hashed with its inputs and runs in a sandbox. Its output is kept in a local store, and a remote carries it to other machines.

    Usage: mlb [OPTIONS] <COMMAND>

    Commands:
      init         Write an mlb.toml from pyproject.toml, setup.py, requirements.txt, environment.yml or a Dockerfile
      realise      Get the targets from the store or a remote, or else build them [aliases: realize, build]
      develop      Make a .venv for your editor and your shell, with your projects installed as editable
      explain      Say why each step would run, or why it did
      graph        Show the steps, their inputs, and which are cached
      matrix       Print the entries of a matrix that still need building, as a GitHub Actions matrix
      run          Run a command with a target at its place, and with your folder, home, variables, network and GPUs
      shell        Open a shell in a step's sandbox, or in what its last failure left
      lock         Pin every source in mlb.lock, for each combination of the params' choices
      export       Write a target, with its root and what it needs at run time, as a tarball or an image
      cache        Move, count, check and remove cached results
      key          Make keys for signing results
      log          Print what a step wrote to stdout and stderr
      doctor       Try out the sandbox, the store and each remote, and say how to mend what fails
      completions  Print the script that completes mlb's commands and flags in a shell
      schema       Print the JSON Schema of mlb.toml, for editors and linters
      man          Write the man pages to a folder
      help         Print this message or the help of the given subcommand(s)

    Options:
      -h, --help
              Print help (see a summary with '-h')

      -V, --version
              Print version

    Common options:
          --store <DIR>
              The local store [default: $MLB_STORE, or else $XDG_CACHE_HOME/mlb]

          --remote <URL>
              s3://, gs://, a folder, or read-only http(s)://; repeat it in look-up order [default: $MLB_REMOTES]

          --json
              Print one JSON object on stdout, on failure too

      -q, --quiet
              Show only warnings and failures

      -v, --verbose
              Show all that steps print as they run, and every file that differs

    Examples:
      mlb init                                 # write an mlb.toml for this project
      mlb develop                              # make a .venv to work in
      mlb realise -o dist                      # build it, and copy the output out
      mlb explain                              # say why each step would run, or did
      mlb realise --remote s3://team/cache --push   # share the results
      mlb doctor                               # check this machine and the remotes
    ----- stderr
    ");
}

#[test]
fn help_of_realise() {
    let context = Context::new("");
    assert_snapshot!(context.mlb("realise -h"), @r"
    status: 0
    ----- stdout
    Get the targets from the store or a remote, or else build them

    Usage: mlb realise [OPTIONS] [TARGET]...

    Arguments:
      [TARGET]...  Steps or sources [default: the recipe's `default`, or the cached steps that nothing uses]

    Options:
      -f, --file <FILE>         A recipe or a Dockerfile [default: the nearest mlb.toml upwards]
      -p, --param <NAME=VALUE>  Set a param, or a Dockerfile's ARG
          --executor <KIND>     Where steps run, and so whose tools and probes are in their keys [default: local] [possible values: local, slurm]
          --matrix <NAME=A,B>   Take each of these values of a param; several give every combination
      -j, --jobs <N>            Run this many steps at once [default: one for each core, or 100 jobs on a cluster]
          --sandbox <MODE>      How steps are kept apart from the host [env: MLB_SANDBOX=] [default: auto] [possible values: auto, namespaces, none]
          --push[=<MODE>]       Upload each result as soon as it exists; with =required, fail if one stays unpushed
          --no-wait             Build a step even if another runner has claimed it on a remote
          --lazy                Start before the inputs are downloaded, and fetch only what is read
          --no-build            Fail if a step would have to be built
      -k, --keep-going          After a failure, go on with the steps that do not depend on it
      -o, --output <DIR>        Copy the output to a folder that is new, empty, or was written by mlb
          --from <FILE>         Take the steps that an earlier --json lists as given, without their tools, probes or sources
          --dry-run             Say what would be built, and build, download and upload nothing
          --no-download         Leave the targets' content on the remote
          --report <FILE.html>  Write a page with the graph, a timeline, the hits of each tier and the reasons for misses
          --rebuild             Run the targets again without folder caches, and list the files in which their outputs differ
          --update <NAME>       Resolve this source again, or have this network step run afresh everywhere
          --locked              Fail where a source has no pin in mlb.lock, and leave that file as it is
          --offline             Use no network: only the store, folder remotes and local sources
      -h, --help                Print help (see more with '--help')

    With a Dockerfile as -f:
          --context <DIR>              The folder that COPY reads from [default: the Dockerfile's]
          --stage <NAME>               The stage to build [default: the last] [alias: --target]
          --base <NAME=IMAGE>          Take another image wherever the Dockerfile names this one
          --secret <SPEC>              A secret for RUN --mount=type=secret: id=ID,src=FILE or id=ID,env=VARIABLE
          --build-arg <NAME[=VALUE]>   Like -p; without a value it takes the variable's, and an ARG that is not declared only warns
          --build-context <NAME=WHAT>  Take a folder, a git URL, docker-image://NAME or oci-layout://DIR for this stage or image
          --label <NAME=VALUE>         Add a label to the image
          --ssh <SPEC>                 An agent or keys for RUN --mount=type=ssh: default, or ID=SOCKET, or ID=KEY,KEY
          --network <MODE>             none keeps every RUN off the network; default and host share this machine's [possible values: default, host, none]
          --pull                       Look up the base images and ADD's downloads again, and pin them anew
          --platform <OS/ARCH>         Fail unless this is the machine's platform, such as linux/amd64
          --no-cache                   Run every instruction again, with empty cache mounts, as --rebuild does

    Common options:
          --store <DIR>   The local store [default: $MLB_STORE, or else $XDG_CACHE_HOME/mlb]
          --remote <URL>  s3://, gs://, a folder, or read-only http(s)://; repeat it in look-up order [default: $MLB_REMOTES]
          --json          Print one JSON object on stdout, on failure too
      -q, --quiet         Show only warnings and failures
      -v, --verbose       Show all that steps print as they run, and every file that differs

    Examples:
      mlb realise wheel -o dist                # build one target, and copy it out
      mlb realise -p python=3.12               # set a param
      mlb realise --matrix python=3.11,3.12    # build for each value
      mlb realise -f Dockerfile -p VERSION=2   # build an image, with an ARG
      mlb realise --remote s3://team/cache --push --report run.html
      mlb realise --matrix python=3.11,3.12 --executor slurm --remote s3://team/cache
      mlb realise wheel --rebuild              # see whether a step is reproducible
    ----- stderr
    ");
}

#[test]
fn a_first_and_a_second_run() {
    let context = Context::new(RECIPE);
    assert_snapshot!(context.mlb("realise"), @r"
    status: 0
    ----- stdout
    [TMP]/store/trees/[DIGEST]
    ----- stderr
      building greet (no earlier build is known)
         built greet ([TIME])
      building shout (no earlier build is known)
         built shout ([TIME])
       summary 2 built, [TIME]
    ");
    assert_snapshot!(context.mlb("realise"), @r"
    status: 0
    ----- stdout
    [TMP]/store/trees/[DIGEST]
    ----- stderr
         local greet
         local shout
       summary 2 local, [TIME]
    ");
}

#[test]
fn a_failing_step() {
    let context = Context::new(&RECIPE.replace("run = 'echo", "run = 'echo oops; exit 3; echo"));
    assert_snapshot!(context.mlb("realise"), @r"
    status: 1
    ----- stdout
    ----- stderr
      building greet (no earlier build is known)
        failed greet ([TIME])
             | oops
             = the whole log is [TMP]/store/logs/[DIGEST]
             = `mlb shell --failed greet` enters what it left
       summary 1 failed, 1 skipped, [TIME]
    error: `greet` failed: its script ended with exit status 3
    ");
}

#[test]
fn explain_after_an_edit() {
    let context = Context::new(RECIPE);
    context.world.realise("");
    context.world.write("src/word", "Goodbye");
    context.world.edit("mlb.toml", ", $WHO", ", dear $WHO");
    assert_snapshot!(context.mlb("explain -p who=you"), @r#"
    status: 0
    ----- stdout
    greet would run; since the result here from [AGE]:
      param who changed: world -> you
      env WHO changed: world -> you
      run changed
          1 - echo "$(cat /mlb/code/word), $WHO" > $out/greeting
          1 + echo "$(cat /mlb/code/word), dear $WHO" > $out/greeting
      input code changed
        changed  word
    shout runs only if greet gives another output than last time
    ----- stderr
    "#);
}

#[test]
fn graph() {
    let context = Context::new(RECIPE);
    context.world.realise("greet");
    assert_snapshot!(context.mlb("graph"), @r"
    status: 0
    ----- stdout
    shout (to build)
    └── greet (cached)
        └── code (source)
    ----- stderr
    ");
}

#[test]
fn json_of_a_run() {
    let context = Context::new(RECIPE);
    assert_snapshot!(context.json("realise greet -q"), @r#"
    status: 0
    ----- stdout
    {
      "ok": true,
      "sources": [
        {
          "key": null,
          "name": "code",
          "needs": [],
          "output": "[DIGEST]",
          "params": {},
          "path": "[TMP]/store/trees/[DIGEST]",
          "seconds": [NUMBER],
          "status": "local",
          "title": "code"
        }
      ],
      "steps": [
        {
          "handover": {
            "place": "/mlb/greet"
          },
          "key": "[DIGEST]",
          "log": "[TMP]/store/logs/[DIGEST]",
          "name": "greet",
          "needs": [
            "code"
          ],
          "output": "[DIGEST]",
          "params": {
            "who": "world"
          },
          "path": "[TMP]/store/trees/[DIGEST]",
          "reason": "no earlier build is known",
          "seconds": [NUMBER],
          "status": "built",
          "title": "greet"
        }
      ],
      "tiers": [
        {
          "bytes_down": 0,
          "bytes_up": 0,
          "errors": 0,
          "hits": 0,
          "misses": 1,
          "place": "[TMP]/store",
          "requests": 0
        }
      ],
      "transfer": {
        "bytes_down": 0,
        "bytes_up": 0,
        "requests": 0
      },
      "unpushed": [],
      "version": 1
    }
    ----- stderr
    "#);
}

#[test]
fn json_of_an_error() {
    let context = Context::new("[step.a]\nrnu = ''\n");
    assert_snapshot!(context.json("realise"), @r#"
    status: 2
    ----- stdout
    {
      "error": "mlb.toml:2: unknown step key `rnu`; did you mean `run`?",
      "ok": false,
      "sources": [],
      "steps": [],
      "transfer": {
        "bytes_down": 0,
        "bytes_up": 0,
        "requests": 0
      },
      "version": 1
    }
    ----- stderr
    error: unknown step key `rnu`
     --> mlb.toml:2:1
      |
    2 | rnu = ''
      | ^^^
      |
      = help: did you mean `run`?
    "#);
}

#[test]
fn cache_stats() {
    let context = Context::new(RECIPE);
    context.world.realise("greet");
    assert_snapshot!(context.mlb("cache stats"), @r"
    status: 0
    ----- stdout
    [TMP]/store: 1 result, 2 trees, 0 pins, [SIZE]
      demo/greet [SIZE]  1 result
    ----- stderr
    ");
}

#[test]
fn errors_in_a_recipe() {
    let context = Context::new("");
    let realise = |recipe: &str| {
        context.world.write("mlb.toml", recipe);
        context.mlb("realise")
    };
    assert_snapshot!(realise(&RECIPE.replace("env =", "evn =")), @r#"
    status: 2
    ----- stdout
    ----- stderr
    error: unknown step key `evn`
      --> mlb.toml:11:1
       |
    11 | evn = { WHO = "${{ who }}" }
       | ^^^
       |
       = help: did you mean `env`?
    "#);
    assert_snapshot!(realise("[step.a\nrun = ''\n"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: invalid TOML: unclosed table, expected `]`
     --> mlb.toml:1:8
      |
    1 | [step.a
      |        ^
      |
      = help: correct the syntax here; strings need quotes, and a script of several lines goes between ''' and '''
    ");
    assert_snapshot!(realise(&RECIPE.replace(r#"["greet"]"#, r#"["gret"]"#)), @r#"
    status: 2
    ----- stdout
    ----- stderr
    error: unknown source or step `gret`
      --> mlb.toml:15:11
       |
    15 | inputs = ["gret"]
       |           ^^^^^^
       |
       = help: did you mean `greet`?
    "#);
    assert_snapshot!(realise(&RECIPE.replace(r#"["code"]"#, r#"["shout"]"#)), @r#"
    status: 2
    ----- stdout
    ----- stderr
    error: these form a cycle: greet -> shout -> greet
      --> mlb.toml:15:11
       |
    15 | inputs = ["greet"]
       |           ^^^^^^^
       |
       = help: remove one of these links
    "#);
    assert_snapshot!(realise(&RECIPE.replace(r#""world""#, "{}")), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: the param `who` is required
     --> mlb.toml:4:1
      |
    4 | who = {}
      | ^^^
      |
      = help: pass -p who=VALUE, or give it a default
    ");
    assert_snapshot!(realise("[step.a]\ntools = ['no-such-cc']\nrun = ''\n"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: cannot use the tool `no-such-cc`: it is not on PATH
     --> mlb.toml:2:10
      |
    2 | tools = ['no-such-cc']
      |          ^^^^^^^^^^^^
      |
      = help: install it, put it on PATH, or give its whole path
    ");
}

#[test]
fn an_error_in_a_dockerfile() {
    let context = Context::new("");
    context.world.write("Dockerfile", "FROM scratch\nCOPPY src /src\n");
    assert_snapshot!(context.mlb("realise -f Dockerfile"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: unknown instruction `COPPY`
     --> [TMP]/project/Dockerfile:2:1
      |
    2 | COPPY src /src
      | ^^^^^^^^^^^^^^
      |
      = help: did you mean `COPY`?
    ");
}

#[test]
fn errors_in_a_call() {
    let context = Context::new(RECIPE);
    assert_snapshot!(context.mlb("realise shuot"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: unknown source or step `shuot`; did you mean `shout`?
    ");
    assert_snapshot!(context.mlb("realise -p woh=you"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: unknown param `woh`; did you mean `who`?
    ");
    assert_snapshot!(context.mlb("realise -p who"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: invalid value 'who' for '--param <NAME=VALUE>': write it as NAME=VALUE

    For more information, try '--help'.
    ");
    assert_snapshot!(context.mlb("realise -f missing.toml"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: cannot read missing.toml: No such file or directory (os error 2); name a recipe with -f
    ");
    assert_snapshot!(context.mlb("realise --push"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: there is no remote to push to; name a folder or a bucket with --remote or MLB_REMOTES
    ");
    assert_snapshot!(context.mlb("realise --remote ftp://127.0.0.1/cache"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: this ftp:// address cannot be a remote; name a folder, or an s3://, gs:// or https:// URL
    ");
    assert_snapshot!(context.mlb("cache gc --max-size lots"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: invalid value 'lots' for '--max-size <SIZE>': write a size like 500M or 50G

    For more information, try '--help'.
    ");
    assert_snapshot!(context.mlb("init"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: mlb.toml exists, and mlb init never overwrites it; edit it, or move it away to start again
    ");
}

#[test]
fn an_output_folder_that_holds_the_users_files() {
    let context = Context::new(RECIPE);
    context.world.write("dist/notes.txt", "mine");
    assert_snapshot!(context.mlb("realise -o dist"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: cannot copy the output to dist: it holds files that mlb did not write; name a new or empty folder
    ");
}

#[test]
fn a_missing_pin_under_locked() {
    let context = Context::new("[source.data]\nurl = 'http://127.0.0.1:1/data.bin'\n");
    assert_snapshot!(context.mlb("realise data --locked"), @r"
    status: 2
    ----- stdout
    ----- stderr
    error: mlb.lock has no pin for `data` as it is now, and --locked adds none
     --> mlb.toml:1:9
      |
    1 | [source.data]
      |         ^^^^
      |
      = help: run `mlb lock`
    ");
}

#[test]
fn a_missing_result_under_no_build() {
    let context = Context::new(RECIPE);
    assert_snapshot!(context.mlb("realise --no-build"), @r"
    status: 1
    ----- stdout
    ----- stderr
       missing greet (no earlier build is known)
       missing shout
       summary 2 missing, [TIME]
    error: these would have to be built: greet, shout; run without --no-build
    ");
}

#[test]
fn a_secret_in_an_output() {
    let mut context = Context::new("[step.a]\nsecrets = ['TOKEN']\nrun = 'echo $TOKEN > $out/f'\n");
    context.world.set("TOKEN", "Xk29-plum-ladder");
    assert_snapshot!(context.mlb("realise"), @r"
    status: 1
    ----- stdout
    ----- stderr
      building a (no earlier build is known)
        failed a ([TIME])
       summary 1 failed, [TIME]
    error: `a` failed: f cannot be stored: it holds the secret TOKEN; remove or `exclude` it
    ");
}

#[test]
fn a_full_disk() {
    let context = Context::new(RECIPE);
    assert_snapshot!(context.mlb("realise -q --report /dev/full"), @r"
    status: 1
    ----- stdout
    [TMP]/store/trees/[DIGEST]
    ----- stderr
    error: failed to write to file `/dev/full`: No space left on device (os error 28); make room there, as `mlb cache gc --max-size SIZE` does in the store
    ");
}
