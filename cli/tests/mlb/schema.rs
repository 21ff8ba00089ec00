//! `mlb schema`, with a real validator.

use crate::fixtures::FIXTURES;
use crate::support::{World, skip};

/// Prints the name of each recipe that the schema refuses.
const VALIDATE: &str = r#"
import json, sys, tomllib, jsonschema
schema = json.load(open("schema.json"))
jsonschema.Draft7Validator.check_schema(schema)
for path in sys.argv[1:]:
    if not jsonschema.Draft7Validator(schema).is_valid(tomllib.load(open(path, "rb"))):
        print(path)
"#;

fn with_validator() -> Option<World> {
    let world = World::new("");
    let tried =
        world.command("/usr/bin/python3").args(["-c", "import jsonschema, tomllib"]).status();
    if !tried.is_ok_and(|status| status.success()) {
        skip("python3-jsonschema is not installed");
        return None;
    }
    world.write("schema.json", world.mlb("schema").exits(0).stdout);
    world.write("validate.py", VALIDATE);
    Some(world)
}

#[test]
fn every_example_fits_the_schema() {
    let Some(world) = with_validator() else { return };
    let find = format!("find '{FIXTURES}' -name mlb.toml");
    assert!(world.sh(&find).lines().count() >= 8);
    assert_eq!(world.sh(&format!("{find} -exec /usr/bin/python3 validate.py {{}} +")), "");
    assert_eq!(world.mlb("schema --json").exits(0).json()["schema"]["title"], "mlb.toml");
}

#[test]
fn the_schema_takes_and_refuses_what_mlb_does() {
    let Some(world) = with_validator() else { return };
    let recipes = [
        (true, "cpus = '${{ n }}'\nnetwork = '${{ n > 1 }}'\nretries = 2\nenv = { N = 3.10 }"),
        (true, "secrets = { id = 'TOKEN' }\n[defaults]\ntimeout = '1h'"),
        (true, "[source.s]\npypi = ['a']\npython = 3.11\nlock = false"),
        (true, "use = 't'\nwith.i = []\n[template.t]\nparams.i = {}\ninputs = '${{ i }}'"),
        (false, "[template.t]\nrnu = ''"),
        (false, "[source.s]\nhuggingface = 'a/b'\nkind = 'space'"),
        (false, "netwrok = true"),
        (false, "network = 'yes'"),
        (false, "cpus = 'many'"),
        (false, "inputs = 'b'"),
        (false, "stage = 'b'"),
        (false, "dockerfile = 'Dockerfile'"),
        (false, "[source.s]\npath = '.'\nref = 'main'"),
        (false, "[steps.b]\nrun = ''"),
        (false, "[[remote]]\npush = true"),
    ];
    let mut refused = String::new();
    for (number, (is_valid, keys)) in recipes.into_iter().enumerate() {
        let file = format!("{number:02}.toml");
        world.write(&file, format!("[params]\nn = 2\n[step.a]\nrun = ''\n{keys}\n"));
        world.mlb(&format!("realise a --dry-run -f {file}")).exits(if is_valid { 0 } else { 2 });
        refused.extend((!is_valid).then(|| file + "\n"));
    }
    assert_eq!(world.sh("/usr/bin/python3 validate.py [0-9]*.toml"), refused);
}
