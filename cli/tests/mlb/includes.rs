//! Recipes that include others.

use crate::machines::Machine;
use crate::servers::Web;
use crate::support::World;

const TOP: &str = "include = ['libs/*/mlb.toml']\n[step.all]\ninputs = ['base/wheel', 'feat/wheel']\n\
                   run = 'cat /mlb/{base,feat}/wheel/f > $out/f'\n";
const BASE: &str = r#"name = "base"
[params]
level = "O2"
[probe]
here = "cat marker"
[source.code]
path = "src"
[step.wheel]
workdir = "code"
env = { V = "${{ level }} ${{ probe.here }}" }
run = 'echo $(cat f) $V $out > $out/f'
"#;
const FEAT: &str = r#"name = "feat"
include = ["../base"]
[params]
level = "O3"
[source.code]
path = "src"
[step.wheel]
inputs = ["base/wheel"]
workdir = "code"
env = { V = "${{ level }}" }
run = 'echo $(cat f) $V on $(cut -c1 /mlb/base/wheel/f) > $out/f'
"#;

fn fill(world: &World) {
    world.write("libs/base/mlb.toml", format!("\u{feff}{}", BASE.replace('\n', "\r\n")));
    for (file, text) in
        [("feat/mlb.toml", FEAT), ("base/src/f", "b"), ("base/marker", "m"), ("feat/src/f", "f")]
    {
        world.write(&format!("libs/{file}"), text);
    }
}

#[test]
fn a_step_has_one_key_from_the_top_and_from_its_own_folder() {
    let world = World::new(TOP);
    fill(&world);
    let top = world.realise("").has("base/wheel=built feat/wheel=built all=built");
    assert_eq!(top.file("all", "f"), "b O2 m /mlb/wheel\nf O3 on b");
    let own = world.realise("-f libs/feat wheel").has("base/wheel=local wheel=local");
    assert_eq!(own.step("wheel")["key"], top.step("feat/wheel")["key"]);
    world.realise("-f libs/base").has("wheel=local");

    world.write("libs/feat/src/f", "g");
    world.mlb("explain").exits(0).prints("feat/wheel would run").prints("changed  f");
    world.realise("").has("base/wheel=local feat/wheel=built all=built");
    world.mlb("graph").exits(0).prints("feat/code (source)");
    world.realise("base/wheel feat/wheel -o ../out");
    assert_eq!(world.read("../out/feat/wheel/f"), "g O3 on b\n");

    assert_eq!(world.realise("-p level=O0").file("all", "f").matches("O0").count(), 2);
    assert_eq!(world.realise("-p feat/level=O1").file("all", "f"), "b O2 m /mlb/wheel\ng O1 on b");
}

#[test]
fn trees_of_one_name_are_told_apart_without_namespaces() {
    let Some(world) = Machine::Container.world(TOP) else { return };
    fill(&world);
    assert_eq!(world.realise("").file("all", "f"), "b O2 m /mlb/wheel\nf O3 on b");
    world.realise("--rebuild");
    world.write("libs/feat/mlb.toml", format!("require_sandbox = true\n{FEAT}"));
    world.mlb("realise").exits(1).says("the sandbox is required");
}

#[test]
fn a_name_never_leads_to_the_tree_of_another_recipe() {
    let own = |word: &str| {
        format!(
            "[step.t]\nrun = 'echo {word} > $out/f'\n[step.tool]\nrun = 'mkdir $out/bin; echo $out/data > $out/bin/run'\n"
        )
    };
    let steps = "[step.see]\ninputs = ['t', 'a/t', 'a/more']\nrun = 'cat /mlb/t/f /mlb/a/t/f > $out/f'\n[step.tools]\ninputs = ['tool', 'a/tool']\nrun = ''\n[step.a]\nrun = ''\n";
    let world = World::new(&format!("include = ['a']\n{}{steps}", own("top")));
    world.write(
        "a/mlb.toml",
        format!("name = 'a'\n{}[step.more]\nextends = 't'\nrun = 'echo more >> f'\n", own("own")),
    );
    assert_eq!(world.realise("see").file("see", "f"), "top\nown\nmore");
    world.write("../built.json", world.realise("t a/more").stdout);
    assert_eq!(world.realise("see --from ../built.json").step("see")["status"], "local");
    world.mlb("realise tools").exits(1).says("works only at /mlb/tool");
    world.mlb("realise a a/t -o ../out").exits(2).says("would lie inside");
    world.mlb("cache pin a/t").exits(0).says("`a/t`");
}

#[test]
fn each_recipe_keeps_its_pins_in_its_own_lock() {
    let world = World::new("include = ['lib']\n");
    world.write("../served/data", "one");
    let web = Web::of_folder(world.path("../served"));
    let recipe = format!(
        "name = 'lib'\n[source.data]\nurl = '{}/data'\n[step.use]\nextends = 'data'\nrun = ''\n",
        web.url
    );
    world.write("lib/mlb.toml", recipe);
    world.mlb("realise --locked").exits(2).says("no pin for `lib/data`");
    world.mlb("lock").exits(0);
    assert!(world.read("lib/mlb.lock").contains("name = \"data\""));
    world.realise("--locked").has("lib/use=built");
    world.realise("--locked -f lib").has("use=local");
    world.write("../served/data", "two");
    assert_eq!(world.realise("--update lib/data").file("lib/use", "data"), "two");
}

#[test]
fn an_error_names_the_included_file_and_its_line() {
    let world = World::new(TOP);
    for (from, to, place, words) in [
        ("workdir = ", "wrokdir = ", "feat/mlb.toml:9", "did you mean `workdir`?"),
        ("{ level }", "{ levle }", "feat/mlb.toml:10", "did you mean `level`?"),
        ("base/wheel\"]", "base/whel\"]", "feat/mlb.toml:8", "unknown source or step"),
        ("path = \"src\"", "path = \"gone\"", "feat/mlb.toml:6", "cannot read"),
        ("[params]", "[params", "feat/mlb.toml:3", "invalid TOML"),
        ("../base", "../gone", "feat/mlb.toml:2", "correct `include`"),
        ("../base", "../..", "feat/mlb.toml:2", "form a cycle"),
        ("include = [\"../base\"]", "", "feat/mlb.toml:8", "add its recipe to `include`"),
        ("name = \"feat\"", "name = \"base\"", "feat/mlb.toml:1", "has this name too"),
        ("name = \"feat\"", "", "feat/mlb.toml:1", "needs a `name`"),
    ] {
        fill(&world);
        world.edit("libs/feat/mlb.toml", from, to);
        world.mlb("realise").exits(2).says(place).says(words);
    }
    world.write("mlb.toml", "include = ['apps/*/mlb.toml']\n");
    world.mlb("realise").exits(2).says("mlb.toml:1").says("no recipe matches");
}
