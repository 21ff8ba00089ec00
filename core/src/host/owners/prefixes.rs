//! Reads what conda and Python's installers record beside the files that they install.

use std::borrow::Cow;
use std::path::Path;

use super::index::Index;
use super::text_of;
use crate::host::{file_name, paths_in};

/// The packages that are installed in this very folder, with their paths relative to it.
pub(super) fn read(folder: &Path) -> Index {
    let mut index = Index::default();
    if file_name(folder) == "bin" {
        // A distribution's programs lie outside `site-packages`, and its RECORD climbs up to them.
        let pythons = paths_in(folder.with_file_name("lib"));
        for python in pythons.filter(|path| file_name(path).starts_with("python")) {
            for packages in ["site-packages", "dist-packages"] {
                distributions(&python.join(packages), "../../../bin/", &mut index);
            }
        }
    } else {
        distributions(folder, "", &mut index);
        conda(&folder.join("conda-meta"), &mut index);
    }
    index
}

/// Adds the paths that begin with `start`, from each `NAME-VERSION.dist-info/RECORD`.
fn distributions(folder: &Path, start: &str, index: &mut Index) {
    for info in paths_in(folder) {
        let whole = file_name(&info).strip_suffix(".dist-info");
        let Some((name, version)) = whole.and_then(|it| it.rsplit_once('-')) else { continue };
        // Installers spell one name in several ways, and two versions must be found under one.
        let id = index.package(&name.to_lowercase().replace(['_', '.'], "-"), version);
        // A row is a path, a digest and a size. A path with a comma is quoted.
        for row in text_of(info.join("RECORD")).lines() {
            let path = row.rsplitn(3, ',').nth(2).map(|path| path.trim_matches('"'));
            path.and_then(|path| path.strip_prefix(start)).inspect(|path| index.add(path, id));
        }
    }
}

/// Each package has a file `NAME-VERSION-BUILD.json`.
fn conda(database: &Path, index: &mut Index) {
    #[derive(serde::Deserialize)]
    struct File<'a>(#[serde(borrow)] Cow<'a, str>);

    for record in paths_in(database) {
        let Some(whole) = file_name(&record).strip_suffix(".json") else { continue };
        let Some((dash, _)) = whole.rmatch_indices('-').nth(1) else { continue };
        // Most of a record describes each file at length, so only the list of names is parsed.
        let text = text_of(&record);
        let Some((_, list)) = text.split_once("\"files\":") else { continue };
        let files = serde_json::Deserializer::from_str(list).into_iter::<Vec<File>>().next();
        let id = index.package(&whole[..dash], &whole[dash + 1..]);
        files.into_iter().flatten().flatten().for_each(|file| index.add(&file.0, id));
    }
}
