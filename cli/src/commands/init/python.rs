//! What a project's Python files ask for, taken together.

use super::conda::Conda;
use super::package::{Package, Wheel};
use super::requirements::Requirements;
use super::survey::Survey;
use crate::error::Result;

const REQUIREMENTS: &str = "requirements.txt";

pub(super) struct PythonProject {
    /// The conda environment. Without one, the recipe makes a venv.
    pub(super) conda: Option<Conda>,
    /// The conda environment's Python version, if pip is to install anything there.
    pub(super) python: Option<String>,
    pub(super) needs: Requirements,
    /// The project's own wheel, and the requirements for building it.
    pub(super) wheel: Option<(Wheel, Requirements)>,
    /// Whether `needs` holds all that the wheel depends on.
    pub(super) knows_dependencies: bool,
}

impl PythonProject {
    pub(super) fn find(survey: &mut Survey, package: Option<Package>) -> Result<Option<Self>> {
        let mut conda = Conda::find(survey)?;
        let listed = match &conda {
            Some(conda) => conda.environment.pip.clone(),
            None => Vec::from_iter(survey.find(&[REQUIREMENTS]).map(|file| format!("-r {file}"))),
        };
        if survey.found.is_empty() {
            return Ok(None);
        }
        let mut needs = Requirements::of_lines(survey, &listed)?;
        let is_for_pip = |line: &&str| conda.as_ref().is_none_or(|conda| !conda.provides(line));
        let is_in_pyproject = package.as_ref().is_some_and(|package| package.lists_dependencies);
        let (dependencies, wheel) = package
            .map_or((Some(Vec::new()), None), |package| (package.dependencies, package.wheel));
        let knows_dependencies = dependencies.is_some();
        let further = dependencies.iter().flatten().map(String::as_str).filter(is_for_pip);
        let further: Vec<_> = further.filter(|_| !needs.has_hashes).map(String::from).collect();
        let mut own = Requirements::of_lines(survey, &further)?;
        if is_in_pyproject && conda.is_none() && own.unpinned.is_empty() && !own.pinned.is_empty() {
            own.pinned = vec!["-r pyproject.toml".into()];
        }
        needs.add(own);
        if !knows_dependencies && wheel.is_none() && listed.is_empty() {
            survey.note("the dependencies in pyproject.toml are not a plain list, so `env` lacks them; export them to requirements.txt, remove mlb.toml and run mlb init again");
        }
        let with_needs = |wheel: Wheel| -> Result<_> {
            let imports = wheel.imports.iter().copied().filter(is_for_pip);
            let imports = imports.filter(|name| !needs.names(name)).map(String::from);
            let requires: Vec<_> = wheel.requires.iter().cloned().chain(imports).collect();
            Ok((wheel, Requirements::of_lines(survey, &requires)?))
        };
        let wheel = wheel.map(with_needs).transpose()?;

        let mut python = None;
        if let Some(conda) = &mut conda {
            let mut lines = listed.iter().chain(&further);
            if survey.has(REQUIREMENTS) && !lines.any(|line| line.contains(REQUIREMENTS)) {
                survey.note(format_args!(
                    "{REQUIREMENTS} is left out, as {} does not name it",
                    conda.file
                ));
            }
            if wheel.is_some() || !needs.pinned.is_empty() || !needs.unpinned.is_empty() {
                python = Some(conda.fix_python(survey));
            }
        }
        Ok(Some(Self { conda, python, needs, wheel, knows_dependencies }))
    }
}
