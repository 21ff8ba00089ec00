//! The composite action for GitHub. Its scripts are run as a runner would, with a folder for GitHub's cache.

use crate::support::{World, callers_tool, has, skip};

const ACTION: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.ci/action");
/// Runs the steps of an action. It knows only as much of GitHub's expressions as this one uses.
const RUNNER: &str = r#"
import glob, os, re, shutil, subprocess, sys, tempfile, yaml
folder, cache, *given = sys.argv[1:]
action, temp = yaml.safe_load(open(folder + "/action.yml")), tempfile.mkdtemp(dir="..")
values = {"inputs." + name: it["default"] for name, it in action["inputs"].items()}
values |= {"inputs." + it.split("=", 1)[0]: it.split("=", 1)[1] for it in given} | {"runner.temp": os.path.abspath(temp)}
env = os.environ | {"GITHUB_ACTION_PATH": folder, "RUNNER_TEMP": values["runner.temp"]}
env |= {"GITHUB_" + name: f"{values['runner.temp']}/{name}" for name in ["OUTPUT", "PATH"]}

def value(expression):
    code = re.sub(r"\b[a-z]+\.[\w.-]+", lambda it: repr(values.get(it[0], "")), expression)
    code = re.sub("!(?!=)", " not ", code.replace("&&", "and").replace("||", "or"))
    return eval(code.strip(), {"always": lambda: True, "endsWith": str.endswith})

for step in action["runs"]["steps"]:
    if not value(step.get("if", "True")):
        continue
    expand = lambda text: re.sub(r"\$\{\{(.*?)\}\}", lambda it: value(it[1]), text)
    own, outputs = {name: expand(it) for name, it in (step.get("with") or step.get("env")).items()}, {}
    if "run" in step:
        assert "${{" not in step["run"]
        open(env["GITHUB_OUTPUT"], "w"), open(env["GITHUB_PATH"], "a")
        path = ":".join(open(env["GITHUB_PATH"]).read().splitlines() + [env["PATH"]])
        subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=env | own | {"PATH": path}, check=True)
        outputs = dict(line.split("=", 1) for line in open(env["GITHUB_OUTPUT"]).read().splitlines())
    elif "save" in step["uses"]:
        shutil.copytree(own["path"], f"{cache}/{own['key']}")
    else:
        found = max(glob.glob(f"{cache}/{own['key']}*"), key=os.path.getctime, default="")
        found and shutil.copytree(found, own["path"])
        outputs = {"cache-primary-key": own["key"], "cache-matched-key": os.path.basename(found)}
    values |= {f"steps.{step.get('id')}.outputs.{name}": it for name, it in outputs.items()}
    values[f"steps.{step.get('id')}.outcome"] = "success"
"#;

#[test]
fn a_second_job_starts_warm() {
    let mut world = World::new(
        "[params]\nwho = ''\n[step.a]\nenv.W = '${{ who }}'\nrun = 'echo \"$W\" > $out/f'\n",
    );
    let Some(actionlint) = callers_tool("actionlint").filter(|_| has(&["python3", "git"])) else {
        return;
    };
    if world.sh("/usr/bin/python3 -c 'import yaml; print(1)' 2> /dev/null || :").is_empty() {
        return skip("python3-yaml is not installed");
    }
    world.write("../runner.py", RUNNER);
    world.write(".github/workflows/a.yml", "on: push\njobs:\n  a:\n    runs-on: ubuntu-24.04\n    steps:\n      - uses: ./action\n        with: {run: realise, tarball: t}\n");
    world.sh(&format!("git init -q; cp -r '{ACTION}' action; '{}'", actionlint.display()));
    // The test must not change the machine's settings.
    world.write_script("../bin/sudo", "exit 1");
    let path = format!("{}:{}", world.path("../bin").display(), world.env["PATH"]);
    world.set("PATH", path).sh("mkdir -p ../cache ../mlb-1/bin; ln -s $MLB ../mlb-1/bin/mlb; tar -czf ../mlb.tar.gz -C .. mlb-1");

    let job = |world: &World, inputs: &str| {
        let run = r#"'run=realise --push -o out -p "who=$(touch no) b"'"#;
        world.sh(&format!("/usr/bin/python3 ../runner.py '{ACTION}' ../cache tarball=../mlb.tar.gz {run} {inputs} 2>&1 || :"))
    };
    assert!(job(&world, "sha256=00").contains("correct the input"));
    let first = job(&world, "sha256=$(sha256sum ../mlb.tar.gz | cut -c-64)");
    assert!(first.contains("built a"), "{first}");
    assert_eq!(world.read("out/f"), "$(touch no) b\n");
    let second = job(world.use_store("second"), "");
    assert!(second.contains("remote a") && !second.contains("Traceback"), "{second}");
    assert_eq!(world.sh("ls ../cache | wc -l"), "1\n");
}
