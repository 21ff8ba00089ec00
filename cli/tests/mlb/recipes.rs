use crate::support::World;

#[test]
fn each_mistake_has_its_line_and_remedy_and_nothing_runs() {
    let cases = [
        ("[step.a]\nrun = 'true", 4, "invalid TOML"),
        ("[step.a]\nrun = ''\nimputs = []", 5, "did you mean `inputs`?"),
        ("[steps.a]\nrun = ''", 3, "did you mean `step`?"),
        ("[step.a]\ninputs = []", 3, "has no `run`"),
        ("[step.a]\nrun = ''\ninputs = 'good'", 5, "expected a list"),
        ("[step.a]\nrun = ''\ninputs = ['god']", 5, "did you mean `good`?"),
        ("[step.a]\nrun = ''\nextends = 'b'\n[step.b]\nrun = ''\ninputs = ['a']", 8, "a -> b -> a"),
        ("[step.a]\nrun = ''\nworkdir = 'a'", 5, "a -> a"),
        ("[step.a]\nrun = ''\nworkdir = 'good/../..'", 5, "NAME/folder"),
        ("[source.good]\npath = '.'", 3, "both a source and a step"),
        ("[step.'a/b']\nrun = ''", 3, "cannot be a name"),
        ("[step.a]\nrun = ''\ntimeout = 90", 5, "\"90m\""),
        ("[step.a]\nrun = ''\ncpus = 0", 5, "whole number of cores"),
        ("[step.a]\nrun = ''\nmemory = 'lots'", 5, "\"8G\""),
        ("[step.a]\nrun = ''\nplace = 'opt'", 5, "must be absolute"),
        ("[step.a]\nrun = ''\nplace = '/usr'", 5, "the sandbox needs it"),
        ("[step.a]\nrun = ''\nexclude = ['a', 'b[']", 5, "as in .gitignore"),
        ("[step.a]\nrun = ''\nenv = { out = 'x' }", 5, "sets `out` itself"),
        ("[step.a]\nrun = ''\npass_env = ['PATH']", 5, "must be in the key"),
        ("[step.a]\nrun = ''\nenv = { A = '${{ nope }}' }", 5, "unknown param `nope`"),
        ("[step.a]\nrun = ''\nenv = { A = '${{ probe.x }}' }", 5, "unknown probe `x`"),
        ("[step.a]\nrun = ''\nenv = { A = '${{ 1 + }}' }", 5, "invalid expression"),
        ("[step.a]\nrun = ''\nenv = { A = '${{ 1' }", 5, "never closed"),
        ("[step.a]\nrun = ''\nenv = { A = '${{ [1] }}' }", 5, "join"),
        ("[step.a]\nrun = ''\ntools = ['no-such-tool']", 5, "not on PATH"),
        ("[source.s]\npath = 'nowhere'\n[step.a]\nrun = ''\ninputs = ['s']", 4, "cannot read"),
        ("[source.s]\nurl = 'ftp://example.org/f'", 4, "cannot download ftp"),
        ("[source.s]\nurl = 'https://example.org/'", 4, "add filename"),
        ("[source.s]\nurl = 'https://example.org/f'\nsha256 = 'abc'", 5, "64 hex digits"),
        ("[source.s]\nurl = 'https://example.org/f'\nstrip = 1", 5, "add unpack"),
        ("[source.s]\nurl = 'https://example.org/f'\nref = 'main'", 5, "key of a url source"),
        ("[source.s]\ngit = 'repo'\nref = '--upload-pack=x'", 5, "not a branch"),
        ("[source.s]\npypi = []\npython = 'three'", 5, "version of Python"),
        ("[source.s]\nlock = false", 3, "where it comes from"),
        ("[params]\na = '${{ b }}'\nb = 'x'", 4, "only the params above it"),
        ("[params]\na = { default = 'x', choices = ['y'] }", 4, "use one of: y"),
        ("[params]\nv = {}\n[step.a]\nrun = ''\nenv = { V = '${{ v }}' }", 4, "pass -p v=VALUE"),
        (
            "[probe]\np = 'false | cat'\n[step.a]\nrun = ''\nenv = { P = '${{ probe.p }}' }",
            4,
            "failed",
        ),
        (
            "[probe]\np = 'true'\n[step.a]\nrun = ''\nenv = { P = '${{ probe.p }}' }",
            4,
            "printed nothing",
        ),
        (
            "[step.a]\nrun = ''\nplace = '/mlb/good'\n[step.b]\nrun = ''\ninputs = ['a', 'good']",
            8,
            "both at /mlb/good",
        ),
        (
            "[step.a]\nrun = ''\nplace = '/mlb/good/in'\ninputs = ['good']",
            6,
            "one inside the other",
        ),
        (
            "[step.a]\nrun = ''\nextends = 'good'\n[step.b]\nrun = ''\nextends = 'good'\ninputs = ['a']",
            9,
            "both at",
        ),
        ("[step.a]\nrun = ''\nextends = 'good'\nplace = '/opt/x'", 6, "first step of the chain"),
    ];
    let world = World::new("");
    for (recipe, line, words) in cases {
        world.write("mlb.toml", format!("[step.good]\nrun = 'true'\n{recipe}\n"));
        let place = format!("mlb.toml:{line}:");
        let run =
            world.mlb("realise --json").exits(2).says(&place).says(words).says("help: ").has("");
        assert!(run.json()["error"].as_str().unwrap().starts_with(&place), "{run:?}");
    }
    assert!(!world.path("../store").exists());
}

const PARAMS: &str = r#"
[params]
python = { default = 3.10, choices = ["3.10", "3.11"] }
tag = "cp${{ python | replace('.', '') }}"
debug = false
text = ""
[probe]
used = "echo >> probed; echo ' 12.4 '"
unused = "exit 1"
[defaults]
env = { A = "default", B = "default" }
[step.base]
run = 'true'
[step.show]
inputs = ["base"]
env = { B = "${{ tag }} ${{ probe.used }} ${{ 'g' if debug else 'O2' }}", TEXT = "${{ text }}" }
run = 'echo "$A $B" > $out/values; printf %s "$TEXT" > $out/text'
"#;

#[test]
fn params_probes_and_defaults_reach_a_step_as_text() {
    let world = World::new(PARAMS);
    assert_eq!(world.realise("").file("show", "values"), "default cp310 12.4 O2");
    let run = world
        .realise("-p python=3.11 -p debug=true -p text=$(id)`id`${{tag}}'")
        .has("base=local show=built");
    assert_eq!(run.file("show", "values"), "default cp311 12.4 g");
    assert_eq!(run.file("show", "text"), "$(id)`id`${{tag}}'");
}

#[test]
fn mistakes_in_the_call_exit_with_2() {
    let world = World::new(PARAMS);
    for (call, words) in [
        ("realise shwo", "did you mean `show`?"),
        ("realise base -p pyton=3.10", "did you mean `python`?"),
        ("realise base -p python=2", "use one of: 3.10, 3.11"),
        ("realise -p debug=no", "debug=false"),
        ("realise -p python", "NAME=VALUE"),
        ("realise -p python=3.10 --matrix python=3.11", "given twice"),
        ("realise -f nowhere.toml", "cannot read"),
        ("realise --push", "no remote"),
        ("cache pull", "no remote"),
        ("realise --remote ftp://user:pass@example.org", "ftp://"),
        ("realise --store .", "not an mlb store"),
        ("realise -o .", "did not write"),
    ] {
        let run = world.mlb(&format!("{call} --json")).exits(2).says(words).never_says("pass@");
        assert_eq!(run.json()["ok"], false);
    }
}

#[test]
fn a_matrix_shares_what_does_not_vary() {
    let world = World::new(PARAMS);
    let run = world.realise("--matrix python=3.10,3.11 --matrix debug=true,false -o out");
    let run = run.has("base=built show=built show=built show=built show=built");
    assert_eq!(run.steps()[0]["params"], serde_json::json!({}));
    assert_eq!(run.steps()[4]["params"]["python"], "3.11");
    assert_eq!(world.read("out/show-python=3.11-debug=false/values"), "default cp311 12.4 O2\n");
    assert_eq!(world.read("probed"), "\n");
}

#[test]
fn a_recipe_from_windows_has_the_same_keys() {
    let recipe =
        "[step.'сборка']\nenv = { A = '名前' }\nrun = '''\necho $A > $out/a\necho b\n'''\n";
    let world = World::new(recipe);
    assert_eq!(world.realise("").file("сборка", "a"), "名前");
    world.write("mlb.toml", format!("\u{feff}{}", recipe.replace('\n', "\r\n")));
    world.realise("").has("сборка=local");
}

#[test]
fn default_targets_and_effects() {
    let recipe = "[step.a]\nrun = 'true'\n[step.b]\ninputs = ['a']\nrun = 'true'\n\
                  [step.deploy]\ninputs = ['b']\ncache = false\nrun = 'echo $RANDOM > $out/done'\n";
    let world = World::new(recipe);
    world.realise("").has("a=built b=built");
    for _ in 0..2 {
        world.realise("deploy --push --remote ../remote").has("a=local b=local deploy=built");
    }
    assert_eq!(world.mlb("cache stats --json --remote ../remote").json()["tiers"][0]["results"], 2);

    world.write("mlb.toml", format!("default = ['a']\n{recipe}"));
    let path = world.realise("").has("a=local").path("a");
    assert_eq!(world.sh("mkdir -p deep/er; cd deep/er; $MLB build").trim(), path.to_str().unwrap());
}

#[test]
fn text_does_not_pass_for_a_flag_or_a_number() {
    let world = World::new("");
    let run = |expression: &str| {
        let params = "flag = 'false'\ncuda = '12'\npython = '3.10'\nextra = ''\njobs = 4";
        let step = format!("env = {{ V = \"${{{{ {expression} }}}}\" }}\nrun = 'echo $V > $out/f'");
        world.write("mlb.toml", format!("[params]\n{params}\n[step.a]\n{step}\n"));
        world.mlb("realise --json")
    };
    for (expression, why) in [
        ("'a' if flag else 'b'", "the text \"false\""),
        ("not flag", "the text \"false\""),
        ("'a' if extra or flag | lower else 'b'", "the text \"false\""),
        ("cuda == 12", "compares the text \"12\" with the number 12"),
        ("cuda in [11, 12]", "compares the text"),
        ("flag != false", "compares the text"),
        ("jobs == '4'", "compares the text"),
        ("python > '3.9'", "not their order as versions"),
    ] {
        run(expression).exits(2).says(why).says("mlb.toml:8");
    }
    let fine = "(cuda | int == 12 and flag == 'false' and not extra) ~ (python | split('.') | map('int') | list >= [3, 9])";
    assert_eq!(run(fine).exits(0).file("a", "f").to_lowercase(), "truetrue");
}
