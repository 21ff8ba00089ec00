//! `environment.yml`, and the program that installs it.

use mlb_fetchers::{Environment, package_name};

use super::survey::{Survey, is_on_path};
use crate::error::Result;

/// The minor versions of Python 3 to choose from, those with most wheels first.
const PYTHONS: [u32; 9] = [12, 11, 13, 10, 14, 9, 8, 7, 6];

pub(super) struct Conda {
    pub(super) file: &'static str,
    pub(super) environment: Environment,
    pub(super) is_utf8: bool,
    /// Whether a Python version was added to `environment`, which then differs from the file.
    pub(super) has_added_python: bool,
}

impl Conda {
    pub(super) fn find(survey: &mut Survey) -> Result<Option<Self>> {
        let Some(file) = survey.find(&["environment.yml", "environment.yaml"]) else {
            return Ok(None);
        };
        let read = survey.read(file)?;
        let environment = Environment::from_yaml(&read.text)
            .map_err(|error| survey.error_in(file, error.into_parts().0))?;
        if !read.is_utf8 {
            survey.note(format_args!(
                "{file} is not UTF-8, so the recipe holds a copy of its lists; make later changes there too"
            ));
        }
        Ok(Some(Self { file, environment, is_utf8: read.is_utf8, has_added_python: false }))
    }

    pub(super) fn provides(&self, requirement: &str) -> bool {
        let name = package_name(requirement);
        let is_it = |found: String| found == name || (name == "torch" && found == "pytorch");
        self.specs().any(|spec| is_it(package_name(spec)))
    }

    /// The package specs, without a leading `channel::`.
    fn specs(&self) -> impl Iterator<Item = &str> {
        self.environment.specs.iter().filter_map(|spec| spec.rsplit("::").next())
    }

    /// Gives Python's version. Pinning wheels needs one, so it is added if the file leaves it open.
    pub(super) fn fix_python(&mut self, survey: &mut Survey) -> String {
        let of_python = self.specs().filter(|spec| package_name(spec) == "python");
        let bounds: Vec<_> = of_python
            .filter_map(|spec| spec.get("python".len()..))
            .flat_map(|bounds| bounds.split(','))
            .filter_map(bound)
            .collect();
        if let Some((_, minor, _)) =
            bounds.iter().find(|(sign, ..)| matches!(*sign, "" | "=" | "=="))
        {
            return format!("3.{minor}");
        }
        let fits = |minor: &u32| {
            bounds.iter().all(|(sign, limit, has_patch)| match *sign {
                "<" if !has_patch => minor < limit,
                "<" | "<=" => minor <= limit,
                "!=" => minor != limit || *has_patch,
                "~=" if *has_patch => minor == limit,
                _ => minor >= limit,
            })
        };
        let newest_named = bounds.iter().map(|(_, minor, _)| *minor).max();
        let minor = PYTHONS.into_iter().find(fits).or(newest_named).unwrap_or(PYTHONS[0]);
        self.environment.specs.push(format!("python=3.{minor}"));
        self.has_added_python = true;
        survey.note(format_args!(
            "{} leaves Python's version open, and pip's wheels need one, so the recipe holds a copy of its list with python=3.{minor}; make later changes there too",
            self.file
        ));
        format!("3.{minor}")
    }
}

/// Splits `>=3.9.1` into its operator, its minor version, and whether a patch level follows.
fn bound(text: &str) -> Option<(&str, u32, bool)> {
    let (sign, version) = text.split_once("3.")?;
    let mut numbers = version.split(|c: char| !c.is_ascii_digit());
    let minor = numbers.next()?.parse().ok()?;
    let has_patch = numbers.next().is_some_and(|patch| !matches!(patch, "" | "0"));
    Some((sign.trim(), minor, has_patch))
}

pub(super) struct Installer {
    /// Its entry in the step's `tools`: its name, or its path if it is not on PATH.
    pub(super) tool: String,
    pub(super) name: &'static str,
}

impl Installer {
    /// Looks for the installers in the order in which a `conda` source looks for its solver.
    pub(super) fn find(survey: &mut Survey) -> Self {
        const NAMES: [&str; 3] = ["micromamba", "mamba", "conda"];
        if let Some(name) = NAMES.into_iter().find(|name| is_on_path(name)) {
            return Self { tool: name.into(), name };
        }
        // conda and mamba are often shell functions; these variables then name the real programs.
        let paths =
            ["MAMBA_EXE", "CONDA_EXE"].into_iter().filter_map(|name| std::env::var(name).ok());
        for tool in paths {
            if let Some(name) = NAMES.into_iter().find(|name| tool.ends_with(&format!("/{name}"))) {
                survey.note(format_args!(
                    "{name} is not on PATH, so the recipe names it as {tool}, which other machines may not have"
                ));
                return Self { tool, name };
            }
        }
        Self { tool: NAMES[0].into(), name: NAMES[0] }
    }
}
