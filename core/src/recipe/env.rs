//! Reads a table of environment variables, such as a step's `env`.

use std::collections::BTreeMap;

use super::param::is_identifier;
use super::reader::Reader;
use super::value::{Table, Text};
use crate::error::Result;

const SET_BY_MLB: [&str; 3] = ["out", "MLB_CPUS", "MLB_MEMORY"];

pub(super) fn check_name(name: &str, at: &Text) -> Result<()> {
    if !is_identifier(name) {
        // The text is not quoted, as it may be a secret that was written in place of a name.
        return Err(at.diagnostic(
            "this is not the name of a variable",
            "use ASCII letters, digits and `_`, and start with a letter",
        ));
    }
    if SET_BY_MLB.contains(&name) {
        return Err(at.diagnostic(format!("mlb sets `{name}` itself"), "use another name"));
    }
    Ok(())
}

pub(super) fn read(table: &Table, reader: &mut Reader) -> Result<BTreeMap<String, String>> {
    table.section("env")?.iter().try_for_each(|(name, _)| check_name(&name.text, name))?;
    let pairs = reader.pairs(table, "env")?.into_iter();
    Ok(pairs.map(|(name, value)| (name.text, value.text)).collect())
}
