//! What a project's Python files ask for, taken together.

use super::compilers::Compilers;
use super::dependencies::{Dependencies, POETRY_LOCK, Pypi, UV_LOCK};
use super::package::{Package, Wheel};
use super::platform::Platform;
use super::pyproject::Pyproject;
use super::python_version;
use super::survey::Survey;
use super::test_suite::{self, TestNeeds, TestSuite};
use super::workspace::{self, Member};
use crate::error::Result;

/// Where the environment's Python comes from.
pub(super) enum Interpreter {
    CondaFile(&'static str),
    CondaSpec(String),
    Host,
}

pub(super) struct PythonProject {
    pub(super) platform: Platform,
    pub(super) interpreter: Interpreter,
    pub(super) dependencies: Dependencies,
    /// The extras and the groups that the user may add.
    pub(super) extras: Vec<String>,
    pub(super) groups: Vec<String>,
    pub(super) wheel: Option<Wheel>,
    /// What it takes to build the wheel, and those dependencies that have none.
    pub(super) compilers: Option<Compilers>,
    pub(super) tests: Option<TestSuite>,
    /// The members, with the root, if it is a uv workspace.
    pub(super) members: Vec<Member>,
    /// What the top of a workspace names for the tests of all members.
    pub(super) shared_test_needs: Option<TestNeeds>,
}

impl PythonProject {
    pub(super) fn find(
        survey: &mut Survey,
        pyproject: &Pyproject,
        package: Option<Package>,
        platform: Platform,
    ) -> Result<Option<Self>> {
        let dependencies = Dependencies::find(survey, pyproject, package.as_ref())?;
        if survey.found.is_empty() {
            return Ok(None);
        }
        let (range, wheel) = package.map_or((None, None), |it| (it.python_range, it.wheel));
        let interpreter = match (dependencies.conda, platform) {
            (Some(file), _) => Interpreter::CondaFile(file),
            (None, Platform::Host) => Interpreter::Host,
            (None, Platform::Pinned) => {
                // A workspace's lock has the range that suits all of its members.
                let lock = Pyproject::read(survey, UV_LOCK)?;
                let range = lock.text("requires-python").or(range.as_deref());
                Interpreter::CondaSpec(python_version::spec(survey, range)?)
            }
        };
        let members = workspace::members(survey, pyproject, &dependencies)?;
        let wheels = wheel.iter().chain(members.iter().flat_map(|member| &member.wheel));
        let mut compilers = wheels.filter_map(|it| it.compilers.clone()).reduce(Compilers::with);
        if dependencies.need_building {
            compilers.get_or_insert_default().cpp = true;
        }
        let of_poetry = matches!(dependencies.pypi, Some(Pypi::Lock(POETRY_LOCK)));
        let [extras, groups] = [pyproject.extras(), pyproject.groups(of_poetry)]
            .map(|lists| lists.into_iter().map(|(name, _)| name.to_owned()).collect());
        let tests = TestSuite::find(survey, pyproject, &dependencies)?;
        Ok(Some(Self {
            shared_test_needs: test_suite::needs(survey, pyproject, &dependencies)?,
            members,
            platform,
            interpreter,
            dependencies,
            extras,
            groups,
            wheel,
            compilers,
            tests,
        }))
    }
}
