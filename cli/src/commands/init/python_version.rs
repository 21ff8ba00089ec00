//! Chooses the Python to pin.

use mlb_fetchers::poetry_allows;

use super::pyproject::Pyproject;
use super::survey::Survey;
use crate::error::Result;

const FILE: &str = ".python-version";
/// The minor versions of Python 3 to choose from, those with most wheels first.
const MINORS: [u32; 10] = [12, 11, 13, 14, 10, 15, 9, 8, 7, 6];
/// A patch level that no release has reached.
const LAST_PATCH: u32 = 40;

/// A conda spec for the Python that `.python-version` names, or else for one in the project's `range`.
pub(super) fn spec(survey: &mut Survey, range: Option<&str>) -> Result<String> {
    let text = survey.text_of(FILE)?;
    let mut lines = text.lines().map(str::trim);
    if let Some(line) = lines.find(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(version) = cpython_version(line) {
            survey.found.push(FILE);
            return Ok(format!("python={version}"));
        }
        survey.note(format_args!("{FILE} is left out, as `{line}` is no plain version of CPython"));
    }
    let range = range.unwrap_or("*");
    let none = || survey.error_in(Pyproject::FILE, format_args!("no Python 3 fits `{range}`"));
    within(range).ok_or_else(none)
}

fn cpython_version(line: &str) -> Option<&str> {
    let version = line.trim_start_matches("cpython").trim_start_matches("python");
    let version = version.trim_start_matches(['-', '@']);
    version
        .strip_prefix("3.")?
        .split('.')
        .all(|part| part.parse::<u32>().is_ok())
        .then_some(version)
}

fn within(range: &str) -> Option<String> {
    MINORS.into_iter().find_map(|minor| {
        let is_allowed = |patch: &u32| poetry_allows(range, &format!("3.{minor}.{patch}"));
        Some(match (0..=LAST_PATCH).rfind(is_allowed)? {
            LAST_PATCH => format!("python=3.{minor}"),
            patch => format!("python=3.{minor}.{patch}"),
        })
    })
}
