//! `[source.NAME]`.

use mlb_fetchers::Globs;

use super::reader::Reader;
use super::value::{Table, Text};
use crate::mistake::Checked;

pub(crate) struct SourceSpec {
    pub(crate) path: Text,
    pub(crate) include: Globs,
    pub(crate) exclude: Globs,
    pub(crate) gitignore: bool,
}

impl SourceSpec {
    pub(super) fn read(name: &Text, table: &Table, reader: &mut Reader) -> Checked<Self> {
        table.check_keys(
            "source key",
            &["path", "include", "exclude", "gitignore"],
            &["url", "git", "image", "pypi", "conda"],
        )?;
        let path = table.get("path").ok_or_else(|| {
            name.mistake(format!("the source `{}` has no `path`", name.text), "add path = \".\"")
        })?;
        Ok(Self {
            path: reader.text(Some(path))?.unwrap_or_else(|| name.clone()),
            include: reader.globs(table.get("include"))?,
            exclude: reader.globs(table.get("exclude"))?,
            gitignore: reader.flag(table.get("gitignore"))?.unwrap_or(true),
        })
    }
}
