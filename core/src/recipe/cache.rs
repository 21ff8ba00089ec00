//! Reads the `[cache.NAME]` tables of a recipe.

use std::collections::BTreeMap;
use std::path::PathBuf;

use mlb_store::CacheSettings;

use super::reader::Reader;
use super::units;
use super::value::Table;
use crate::error::Result;

pub(super) const KEYS: &[&str] = &["max_size", "push", "path"];

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Settings {
    pub(crate) limits: CacheSettings,
    /// A folder on the host that holds the cache, in place of the store.
    pub(crate) path: Option<PathBuf>,
}

/// The settings of each cache, by its name.
pub(crate) type AllSettings = BTreeMap<String, Settings>;

pub(super) fn read(top: &Table, reader: &mut Reader) -> Result<AllSettings> {
    let mut all = AllSettings::new();
    for (name, value) in top.section("cache")? {
        let table = value.table()?;
        table.check_keys("cache key", KEYS)?;
        let max_size = reader.parsed(table.get("max_size"), "a size", "\"20G\"", units::size)?;
        let is_private = reader.flag(table.get("push"))? == Some(false);
        // An empty path counts as none, so that a param can turn it off.
        let path = reader.text(table.get("path"))?.filter(|path| !path.text.is_empty());
        let limits = CacheSettings { max_size, is_private };
        all.insert(name.text.clone(), Settings { limits, path: path.map(|path| path.text.into()) });
    }
    Ok(all)
}
