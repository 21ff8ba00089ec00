//! Steps that take their fields from a template.

use crate::support::World;

const RECIPE: &str = r#"[params]
mode = "fast"
[source.a]
path = "a"
[source.b]
path = "b"
[template.package]
params = { code = {}, others = [], flag = { default = "${{ mode }}", choices = ["fast", "safe"] } }
workdir = "${{ code }}"
inputs = "${{ others }}"
env = { FLAG = "${{ flag }}", WHO = "template" }
run = 'echo $(cat f) $FLAG $WHO $(ls /mlb) > $out/f'
[step.one]
use = "package"
with = { code = "a" }
[step.two]
use = "package"
with = { code = "b", others = ["one"], flag = "safe" }
env = { WHO = "step" }
"#;

fn world() -> World {
    let world = World::new(RECIPE);
    world.write("a/f", "a");
    world.write("b/f", "b");
    world
}

#[test]
fn a_step_is_what_it_would_be_if_it_were_written_out() {
    let world = world();
    let run = world.realise("one two").has("one=built two=built");
    assert_eq!(
        [run.file("one", "f"), run.file("two", "f")],
        ["a fast template a one", "b safe step b one two"]
    );
    world.realise("one -p mode=safe").has("one=built");

    let written_out = "workdir = 'a'\nenv = { FLAG = 'fast', WHO = 'template' }\nrun = 'echo $(cat f) $FLAG $WHO $(ls /mlb) > $out/f'";
    world.edit("mlb.toml", "use = \"package\"\nwith = { code = \"a\" }", written_out);
    world.realise("").has("one=local two=local");
}

#[test]
fn an_included_template_works_on_the_files_of_the_step_that_uses_it() {
    let world = World::new(
        "include = ['common']\n[source.code]\npath = 'src'\n[step.own]\nuse = 'common/strict'\n",
    );
    let common = "name = 'common'\n[source.tool]\npath = 'tool'\n\
                  [template.plain]\nparams.n = {}\nworkdir = 'code'\ninputs = ['tool']\nenv.N = '${{ n }}'\n\
                  run = 'echo $(cat f /mlb/tool/f) $N > $out/f'\n[template.strict]\nuse = 'plain'\nwith.n = 2\n";
    for (file, text) in [("common/mlb.toml", common), ("common/tool/f", "tool"), ("src/f", "own ")]
    {
        world.write(file, text);
    }
    assert_eq!(world.realise("").file("own", "f"), "own tool 2");
}

#[test]
fn each_mistake_has_its_line() {
    let world = world();
    for (from, to, line, words) in [
        (
            "use = \"package\"\nwith = { code = \"a\"",
            "use = \"pakage\"\nwith = { code = \"a\"",
            14,
            "did you mean `package`?",
        ),
        ("{ code = \"a\" }", "{}", 14, "needs `code`"),
        ("{ code = \"a\" }", "{ cod = \"a\" }", 15, "did you mean `code`?"),
        ("{ code = \"a\" }", "{ code = \"c\" }", 15, "unknown source or step `c`"),
        ("flag = \"safe\" }", "flag = \"odd\" }", 18, "use one of: fast, safe"),
        ("{ code = \"a\" }", "{ code = \"${{ nope }}\" }", 15, "unknown param `nope`"),
        ("${{ code }}", "${{ cdoe }}", 9, "unknown param `cdoe`"),
        ("workdir =", "use = 'package'\nworkdir =", 9, "form a cycle"),
        (
            "use = \"package\"\nwith = { code = \"a\"",
            "run = ''\nwith = { code = \"a\"",
            15,
            "name one in `use`",
        ),
    ] {
        world.write("mlb.toml", RECIPE);
        world.edit("mlb.toml", from, to);
        world.mlb("realise").exits(2).says(&format!("mlb.toml:{line}:")).says(words);
    }
}

#[test]
fn a_param_with_a_secrets_name_is_a_secret() {
    let world = World::new(
        "[template.t]\nparams.password = {}\nenv.Y = '${{ password }}'\nrun = 'echo $Y'\n[step.s]\nuse = 't'\nwith.password = 'Lit3ralPw112233'\n",
    );
    world.mlb("realise -v").exits(0).says("***");
    assert!(!world.holds_text("../store", "Lit3ralPw112233"));
}
