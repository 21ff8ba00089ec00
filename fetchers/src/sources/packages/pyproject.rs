//! The dependencies in a `pyproject.toml` (PEP 621).

use std::path::Path;

use serde::Deserialize;

use crate::Error;
use crate::error::Result;

#[derive(Deserialize)]
struct Pyproject {
    project: Project,
}

#[derive(Deserialize)]
struct Project {
    #[serde(default)]
    dependencies: Vec<String>,
    #[serde(default)]
    dynamic: Vec<String>,
}

pub(super) fn is_one(path: &Path) -> bool {
    path.ends_with("pyproject.toml")
}

/// The project's dependencies, as the text of a requirements file.
pub(super) fn dependencies(text: &str) -> Result<String> {
    let refuse = |why: &str| {
        let cause = format!("cannot take the dependencies from pyproject.toml: {why}");
        Error::new(cause, "list them under [project], or name a requirements file")
    };
    let Pyproject { project } = toml::from_str(text).map_err(|error| refuse(error.message()))?;
    if project.dynamic.iter().any(|field| field == "dependencies") {
        return Err(refuse("they are dynamic"));
    }
    Ok(project.dependencies.join("\n"))
}
