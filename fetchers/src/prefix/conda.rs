//! Linking conda packages into a prefix, with the records that `conda list` reads.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use mlb_store::{Checkout, File, Node};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::relocate::Move;
use super::{Prefix, Unpacked, conda_packages_in, python_among, read_in, scripts};
use crate::error::Result;

pub(super) const RECORDS: &str = "conda-meta";
/// The prefix in the files of a package that names none.
const OLD_PLACEHOLDER: &str = "/opt/anaconda1anaconda2anaconda3";

/// The name, version and build in a package's file name.
pub(crate) fn parts(file: &str) -> [&str; 3] {
    let stem = file.strip_suffix(".conda").or(file.strip_suffix(".tar.bz2")).unwrap_or(file);
    let mut parts = stem.rsplitn(3, '-');
    let [build, version, name] = [(); 3].map(|()| parts.next().unwrap_or_default());
    [name, version, build]
}

/// An sdist may end in `.tar.bz2` too, but has no build in its name.
pub(crate) fn is_conda_package(file: &str) -> bool {
    let has_build = || parts(file)[1].starts_with(|c: char| c.is_ascii_digit());
    file.ends_with(".conda") || (file.ends_with(".tar.bz2") && has_build())
}

#[derive(Default, Deserialize)]
struct Paths {
    paths: Vec<PathEntry>,
}

#[derive(Deserialize)]
struct PathEntry {
    #[serde(rename = "_path")]
    path: PathBuf,
    prefix_placeholder: Option<String>,
    file_mode: Option<String>,
    path_type: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Record {
    files: Vec<PathBuf>,
    paths_data: Paths,
}

/// The record of one of a prefix's packages, which is named `NAME-VERSION-BUILD`.
fn record_in(prefix: &Checkout, package: &str) -> Result<Record> {
    let text = read_in(prefix, &Path::new(RECORDS).join(format!("{package}.json")))?;
    Ok(serde_json::from_str(&text.unwrap_or_default()).unwrap_or_default())
}

/// How a file of a conda package holds the path of its prefix.
pub(super) enum Holding {
    Nothing,
    Text,
    /// In strings that have padding after them.
    Binary,
}

impl PathEntry {
    fn holding(&self) -> Holding {
        match (&self.prefix_placeholder, self.file_mode.as_deref()) {
            (None, _) => Holding::Nothing,
            (_, Some("binary")) => Holding::Binary,
            _ => Holding::Text,
        }
    }
}

/// The files of all conda packages in a prefix.
pub(super) fn files_of_conda(prefix: &Checkout) -> Result<HashMap<PathBuf, Holding>> {
    let mut files = HashMap::new();
    for package in conda_packages_in(prefix) {
        let paths = record_in(prefix, &package)?.paths_data.paths;
        files.extend(paths.iter().map(|entry| (entry.path.clone(), entry.holding())));
    }
    Ok(files)
}

impl Unpacked {
    fn json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let parse = |text: String| serde_json::from_str(&text);
        let parsed = self.read(path)?.map(parse).transpose();
        parsed.map_err(|why| self.invalid(format!("its {path} is not valid: {why}")))
    }

    /// The package's list of paths. An old one has only a list of those that hold the prefix.
    fn paths(&self) -> Result<Vec<PathEntry>> {
        if let Some(Paths { paths }) = self.json("info/paths.json")? {
            return Ok(paths);
        }
        let entry = |line: &str| {
            let words = Vec::from_iter(line.splitn(3, ' ').map(|word| word.trim_matches('"')));
            let (placeholder, mode, path) = match words[..] {
                [placeholder, mode @ ("text" | "binary"), path] => (placeholder, mode, path),
                _ => (OLD_PLACEHOLDER, "text", line),
            };
            let (prefix_placeholder, file_mode) = (Some(placeholder.into()), Some(mode.into()));
            PathEntry { path: path.into(), prefix_placeholder, file_mode, path_type: None }
        };
        Ok(self.read("info/has_prefix")?.unwrap_or_default().lines().map(entry).collect())
    }

    /// The text of one of the package's files, as it is in a prefix at `place`.
    pub(super) fn with_prefix(&self, path: &Path, text: String, place: &str) -> Result<String> {
        let entry = self.paths()?.into_iter().find(|entry| entry.path == path);
        Ok(entry
            .and_then(|it| it.prefix_placeholder)
            .into_iter()
            .fold(text, |text, old| text.replace(&old, place)))
    }

    /// The path of the script that conda runs after linking the package, if it has one.
    pub fn post_link_script(&self) -> Option<(String, [&str; 3])> {
        let parts = parts(&self.file);
        let script = format!("bin/.{}-post-link.sh", parts[0]);
        self.files.tree.at(script.as_ref()).map(|_| (script, parts))
    }
}

impl Prefix<'_> {
    /// Each package takes the place of the base's package of that name.
    pub fn add_conda(&mut self, packages: &[&Unpacked]) -> Result<()> {
        let installed = self.base.iter().flat_map(conda_packages_in);
        let is_replaced =
            |old: &String| packages.iter().any(|new| parts(&new.file)[0] == parts(old)[0]);
        for old in Vec::from_iter(installed.filter(is_replaced)) {
            let path = Path::new(RECORDS).join(format!("{old}.json"));
            self.remove_all(self.files_in_base(&old)?.into_iter().chain([path]))?;
        }
        self.python = python_among(packages.iter().map(|it| it.file.as_str())).or(self.python);
        let history = Path::new(RECORDS).join("history");
        if !packages.is_empty() && self.import.draft.get(&history).is_none() {
            let empty = self.written(0o644, b"")?;
            self.import.put(&history, empty)?;
        }
        packages.iter().try_for_each(|package| self.link(package))
    }

    /// The files of one of the base's packages, which is named `NAME-VERSION-BUILD`.
    fn files_in_base(&self, package: &str) -> Result<Vec<PathBuf>> {
        let record = self.base.as_ref().map(|base| record_in(base, package)).transpose()?;
        Ok(record.unwrap_or_default().files)
    }

    /// All files of the conda package that has brought this path, if one has.
    pub(super) fn conda_files_beside(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let has_path = |files: &Vec<PathBuf>| files.iter().any(|file| file.starts_with(path));
        let own = self.conda_files.iter().find(|files| has_path(files)).cloned().map(Ok);
        let of_base =
            self.base.iter().flat_map(conda_packages_in).map(|it| self.files_in_base(&it));
        let mut lists = own.into_iter().chain(of_base);
        lists.find(|files| files.as_ref().map_or(true, has_path)).unwrap_or(Ok(Vec::new()))
    }

    fn link(&mut self, package: &Unpacked) -> Result<()> {
        self.borrow(package);
        let index: Option<Map<String, Value>> = package.json("info/index.json")?;
        let mut record = index.ok_or_else(|| package.invalid("it has no info/index.json"))?;
        let is_noarch = record.get("noarch").is_some_and(|kind| kind == "python");
        let python = is_noarch.then(|| self.python_for(package)).transpose()?;
        let place_of = |path: &Path| match (python, path.strip_prefix("python-scripts")) {
            (Some(python), _) if path.starts_with("site-packages") => python.library().join(path),
            (Some(_), Ok(script)) => Path::new("bin").join(script),
            _ => path.to_owned(),
        };
        let listed = package.paths()?;
        let with_prefix = listed.iter().filter(|it| it.prefix_placeholder.is_some());
        let with_prefix: HashMap<_, _> = with_prefix.map(|it| (&it.path, it)).collect();
        let mut files = Vec::new();
        for (path, node) in
            package.entries().into_iter().filter(|(path, _)| !path.starts_with("info"))
        {
            let node = match (with_prefix.get(&path), node) {
                (Some(entry), Node::File(file)) => self.relocated(package, entry, file)?,
                _ => node.clone(),
            };
            let target = place_of(&path);
            if let (true, Some(folder), Some(own)) =
                (path.ends_with("RECORD"), target.parent(), path.parent())
            {
                self.conda_dists.insert(folder.into(), (package.files.clone(), own.into()));
            }
            self.put(package, &target, node)?;
            files.push(target);
        }
        for folder in listed.iter().filter(|it| it.path_type.as_deref() == Some("directory")) {
            self.import.folder(
                &self.import.draft.resolve(&place_of(&folder.path), mlb_store::Last::Follow)?,
            )?;
        }
        let link: Value = package.json("info/link.json")?.unwrap_or_default();
        let entry_points = link["noarch"]["entry_points"].as_array().into_iter().flatten();
        for line in entry_points.filter_map(Value::as_str).filter(|_| is_noarch) {
            let script = scripts::entry_point(line, &format!("{}/bin/python", self.place));
            let bad = || package.invalid(format!("{line:?} is no entry point"));
            let (name, text) = script.ok_or_else(bad)?;
            let (path, node) = (Path::new("bin").join(name), self.written(0o755, text.as_bytes())?);
            self.put(package, &path, node)?;
            files.push(path);
        }

        let relocated =
            HashMap::<_, _>::from_iter(with_prefix.values().map(|it| (place_of(&it.path), it)));
        let paths = files.iter().map(|path| {
            let mut entry = json!({"_path": path.to_string_lossy(), "path_type": "hardlink"});
            if let Some(PathEntry { prefix_placeholder, file_mode, .. }) = relocated.get(path) {
                entry["prefix_placeholder"] = json!(prefix_placeholder);
                entry["file_mode"] = file_mode.as_deref().unwrap_or("text").into();
            }
            entry
        });
        record.insert(
            "paths_data".into(),
            json!({"paths_version": 1, "paths": Vec::from_iter(paths)}),
        );
        record.insert("files".into(), files.iter().map(|path| path.to_string_lossy()).collect());
        self.conda_files.push(files);
        // A pin names no channel, so that each machine may use its own mirror.
        record.extend(
            [("fn", &*package.file), ("channel", "<unknown>"), ("url", "")]
                .map(|(name, value)| (name.into(), value.into())),
        );
        record.extend(package.sha256.iter().map(|it| ("sha256".into(), it.to_string().into())));
        let node = self.written(0o644, Value::Object(record).to_string().as_bytes())?;
        let path = Path::new(RECORDS).join(format!("{}.json", parts(&package.file).join("-")));
        self.put(package, &path, node)
    }

    fn relocated(&mut self, package: &Unpacked, entry: &PathEntry, file: &File) -> Result<Node> {
        let relocate = match entry.holding() {
            Holding::Binary => Move::binary,
            _ => Move::text,
        };
        let old = entry.prefix_placeholder.as_deref().filter(|old| !old.is_empty());
        let (old, new) = (old.unwrap_or(OLD_PLACEHOLDER).as_bytes(), self.place.as_bytes());
        let change = Move { old, new, is_placeholder: true };
        let write = |to: &Path| relocate(&change, &package.files.locate(entry.path.as_ref())?, to);
        let blob = self.import.content_by(write).map_err(|error| match error {
            mlb_store::Error::Io(why) if why.kind() == std::io::ErrorKind::InvalidData => {
                package.invalid(why)
            }
            other => other.into(),
        })?;
        Ok(Node::File(File { blob, ..file.clone() }))
    }
}
