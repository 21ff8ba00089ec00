//! The outline of a recipe: its parts, and what a bare `mlb realise` builds.

use super::draft::Draft;
use super::package::Package;
use super::platform::Platform;
use super::pyproject::Pyproject;
use super::python::PythonProject;
use super::survey::Survey;
use crate::error::Result;

const INTRODUCTION: &str = "\
    A source is a folder of files from outside. A step runs a script in a sandbox, with no network,
    and fills the folder $out; it sees its inputs as /mlb/NAME. Like a Docker layer, it is cached
    until something that it sees has changed.";
const STARTER: &str = r#"
[params]
who = "world"  # try `mlb realise -p who=you`

# To give the step your files, uncomment this source and its `workdir`.
# [source.code]
# path = "."

[step.hello]
# workdir = "code"
# tools = ["gcc", "python3"]  # the compilers and Pythons of this machine that the script uses
env = { WHO = "${{ who }}" }
run = 'echo "Hello, $WHO" > "$out/hello.txt"'"#;

pub(super) struct Written {
    pub(super) text: String,
    /// What to suggest next: arguments for mlb, each with what that call does.
    pub(super) targets: Vec<(&'static str, &'static str)>,
}

pub(super) fn write(survey: &mut Survey, platform: Platform) -> Result<Written> {
    let pyproject = Pyproject::read(survey, Pyproject::FILE)?;
    let package = Package::find(survey, &pyproject)?;
    let name = package.as_ref().and_then(|package| package.name.clone());
    let python = PythonProject::find(survey, &pyproject, package, platform)?;
    let dockerfile = survey.find(&["Dockerfile", "Containerfile", "dockerfile"]);
    let members = python.as_ref().map_or(&[][..], |python| &python.members);
    let has_wheel = members.is_empty() && python.as_ref().is_some_and(|it| it.wheel.is_some());
    let has_tests = python.as_ref().is_some_and(|python| python.tests.is_some())
        || members.iter().any(|member| member.tests.is_some());

    let mut draft = Draft::default();
    draft.comment(INTRODUCTION);
    if let Some(name) = name.or_else(|| survey.folder_name()) {
        draft.value("name", &name);
    }
    // A library's Dockerfile tends to be a helper, but an application's is what gets shipped.
    let mut targets = match (&python, dockerfile) {
        (None, None) => {
            draft.line(STARTER);
            vec![("realise", "runs its one step, and prints where the output is")]
        }
        (None, Some(_)) => vec![("realise", "builds the image")],
        (Some(_), _) if has_wheel || !members.is_empty() || dockerfile.is_none() => {
            // Where `env` is the only last step, one that the user adds takes over by itself.
            if dockerfile.is_some() || has_tests {
                draft.line(r#"default = ["env"]  # what a bare `mlb realise` builds"#);
            }
            let image = dockerfile.map(|_| ("realise image", "builds the image"));
            [("realise", "builds the environment, and prints where it is")]
                .into_iter()
                .chain(image)
                .collect()
        }
        (Some(_), _) => {
            draft.line(r#"default = ["image"]  # what a bare `mlb realise` builds"#);
            vec![
                ("realise", "builds the image"),
                ("realise env", "builds the environment, without the image"),
            ]
        }
    };
    targets.extend(has_wheel.then_some(("realise wheel -o wheels", "copies the wheel out")));
    targets.extend(has_tests.then_some(("realise test", "runs the tests")));
    targets.extend(python.as_ref().map(|_| ("develop", "makes a .venv to work in")));
    if let Some(python) = python {
        python.write(&mut draft, survey);
    }
    if let Some(file) = dockerfile {
        let comment =
            "Each instruction is cached on its own, and no Docker is needed. For `docker load`:
                       mlb export image --to docker-archive:image.tar:NAME:TAG";
        draft.section("step", "image", comment).value("dockerfile", file);
    }
    Ok(Written { text: draft.text, targets })
}
