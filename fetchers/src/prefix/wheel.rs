//! Installing an unpacked wheel as pip does: its files, its scripts, and the `RECORD` of all of them.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Component, Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use fs_err as fs;
use mlb_store::{EPOCH, File, Meta, Node};

use super::{Prefix, Unpacked, read_in, scripts};
use crate::error::Result;
use crate::python::names::{normal_name, package_name};
use crate::python::target::PythonVersion;

const LIBRARIES: [&str; 2] = ["purelib", "platlib"];

/// For a path in a wheel's `.data` folder: the kind of data, and the path within that.
fn data_of(path: &Path) -> Option<(&str, &Path)> {
    let mut parts = path.iter();
    Path::new(parts.next()?).extension().filter(|it| *it == "data")?;
    Some((parts.next()?.to_str()?, parts.as_path()))
}

pub(super) fn is_importable(path: &Path) -> bool {
    data_of(path).is_none_or(|(kind, _)| LIBRARIES.contains(&kind))
}

/// The project and version in the name of a `.dist-info` folder.
pub(super) fn dist_of(folder: &Path) -> Option<(String, &str)> {
    let (name, version) = folder.to_str()?.strip_suffix(".dist-info")?.split_once('-')?;
    Some((normal_name(name), version))
}

/// The same for the older `NAME-VERSION-py3.X.egg-info`.
fn egg_of(folder: &Path) -> Option<(String, &str)> {
    let mut parts = folder.to_str()?.strip_suffix(".egg-info")?.split('-');
    Some((normal_name(parts.next()?), parts.next()?))
}

fn is_egg_info(folder: &Path) -> bool {
    folder.extension().is_some_and(|it| it == "egg-info")
}

/// A `RECORD`'s paths, each with the rest of its line. A path that has a comma stands in quotes.
pub(super) fn parse_record(text: &str) -> impl Iterator<Item = (PathBuf, &str)> {
    text.lines().filter_map(|line| {
        let (start, _) = line.rsplit_once(',')?;
        let (path, _) = start.rsplit_once(',')?;
        let quoted = path.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
        Some((
            quoted.map_or(path.into(), |it| it.replace("\"\"", "\"").into()),
            &line[path.len()..],
        ))
    })
}

/// A path of the environment as a `RECORD` in `site` lists it.
pub(super) fn name_in_record(path: &Path, site: &Path) -> String {
    let name = match path.strip_prefix(site) {
        Ok(inside) => inside.to_string_lossy().into_owned(),
        Err(_) => format!("{}{}", "../".repeat(site.iter().count()), path.display()),
    };
    if name.contains([',', '"']) { format!("\"{}\"", name.replace('"', "\"\"")) } else { name }
}

/// The part of a `RECORD`'s line that follows the path.
pub(super) fn digest_and_size(content: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, content);
    format!(",sha256={},{}", BASE64_URL_SAFE_NO_PAD.encode(digest), content.len())
}

/// Follows the `..` in a relative path, and never above its start.
fn without_dots(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut normal, part| {
        match part {
            Component::ParentDir => _ = normal.pop(),
            Component::Normal(name) => normal.push(name),
            _ => {}
        }
        normal
    })
}

impl Unpacked {
    fn dist_info(&self) -> Result<&Path> {
        let mut names = self.files.tree.children().map(|(name, _)| name);
        names
            .find(|name| dist_of(name).is_some())
            .ok_or_else(|| self.invalid("it has no .dist-info folder"))
    }

    /// What a wheel's metadata requires: each project, and whether that is under a marker.
    pub fn requirements(&self) -> Result<Vec<(String, bool)>> {
        let metadata = self.read(self.dist_info()?.join("METADATA"))?.unwrap_or_default();
        let headers = metadata.lines().take_while(|line| !line.is_empty());
        let required = headers.filter_map(|line| line.strip_prefix("Requires-Dist:"));
        Ok(required.map(|line| (package_name(line.trim()), line.contains(';'))).collect())
    }

    /// The lines of `entry_points.txt` that become programs.
    fn entry_points(&self) -> Result<Vec<String>> {
        let text = self.read(self.dist_info()?.join("entry_points.txt"))?.unwrap_or_default();
        let mut section = "";
        let programs = text.lines().map(str::trim).filter(|line| {
            section = if line.starts_with('[') { line } else { section };
            matches!(section, "[console_scripts]" | "[gui_scripts]")
                && !line.is_empty()
                && !line.starts_with(['[', '#', ';'])
        });
        Ok(programs.map(String::from).collect())
    }
}

impl Prefix<'_> {
    /// The metadata folder of a project that is installed, and its version.
    fn installed(&mut self, project: &str) -> Option<(PathBuf, String)> {
        let site = self.python?.site_packages();
        self.import.draft.is_folder(&site).then_some(())?;
        let mut names = self.import.draft.folder(&site, &Meta::plain(0o755, EPOCH)).ok()?.names();
        names.find_map(|name| {
            let (_, version) = dist_of(name).or(egg_of(name)).filter(|(it, _)| it == project)?;
            Some((site.join(name), version.into()))
        })
    }

    /// Whether a project is installed, by its name as [`package_name`] gives it.
    pub fn has(&mut self, project: &str) -> bool {
        self.installed(project).is_some()
    }

    fn read_installed(&self, dist_info: &Path, file: &str) -> Result<Option<String>> {
        match (self.conda_dists.get(dist_info), &self.base) {
            (Some((package, folder)), _) => read_in(package, &folder.join(file)),
            (None, Some(base)) => read_in(base, &dist_info.join(file)),
            (None, None) => Ok(None),
        }
    }

    /// Whether conda has installed this version, so that pip would leave it.
    pub fn has_from_conda(&mut self, project: &str, version: &str) -> Result<bool> {
        let Some((folder, _)) = self.installed(project).filter(|(_, it)| it == version) else {
            return Ok(false);
        };
        Ok(match is_egg_info(&folder) {
            true => !self.conda_files_beside(&folder)?.is_empty(),
            false => {
                self.read_installed(&folder, "INSTALLER")?.is_some_and(|it| it.trim() == "conda")
            }
        })
    }

    fn uninstall(&mut self, project: &str, site: &Path) -> Result<()> {
        let Some((folder, _)) = self.installed(project) else { return Ok(()) };
        let record = self.read_installed(&folder, "RECORD")?.unwrap_or_default();
        self.remove_all(parse_record(&record).map(|(path, _)| without_dots(&site.join(path))))?;
        // It has no `RECORD`, so only conda knows its files.
        if is_egg_info(&folder) {
            let files = self.conda_files_beside(&folder)?.into_iter();
            self.remove_all(
                files.filter(|path| path.starts_with(site) || path.starts_with("bin")),
            )?;
        }
        Ok(self.import.draft.remove(&folder)?)
    }

    /// The wheel takes the place of any other version of its project.
    pub fn add_wheel(&mut self, package: &Unpacked) -> Result<()> {
        let python = self.python_for(package)?;
        let (site, dist_info) = (python.site_packages(), package.dist_info()?);
        let project = dist_of(dist_info).unwrap_or_default().0;
        self.uninstall(&project, &site)?;
        self.borrow(package);

        let interpreter = format!("{}/bin/python", self.place);
        let listed = package.read(dist_info.join("RECORD"))?.unwrap_or_default();
        let listed = parse_record(&listed).map(|(path, rest)| (path.into_os_string(), rest));
        let listed = HashMap::<_, _>::from_iter(listed);
        let own = ["RECORD", "INSTALLER", "direct_url.json"].map(|name| dist_info.join(name));
        let (mut entries, mut record) = (Vec::new(), String::new());
        let mut add = |path: PathBuf, node, checks: &str| {
            record.extend([&name_in_record(&path, &site), checks, "\n"]);
            entries.push((path, node));
        };
        for (path, node) in package.entries().into_iter().filter(|(path, _)| !own.contains(path)) {
            let target = match data_of(&path) {
                Some(data) => self.place_of(package, data, python)?,
                None => site.join(&path),
            };
            let (node, checks) = match (data_of(&path), node) {
                (Some(("scripts", _)), Node::File(file)) => {
                    (self.script(&package.files.locate(&path)?, file, &interpreter)?, ",,")
                }
                _ => (node.clone(), listed.get(path.as_os_str()).copied().unwrap_or(",,")),
            };
            add(target, node, checks);
        }
        let mut written = vec![(site.join(&own[1]), 0o644, "mlb\n".to_owned())];
        written.extend(package.direct_url.clone().map(|text| (site.join(&own[2]), 0o644, text)));
        for line in package.entry_points()? {
            let bad = || package.invalid(format!("{line:?} is no entry point"));
            let (name, text) = scripts::entry_point(&line, &interpreter).ok_or_else(bad)?;
            written.push((Path::new("bin").join(name), 0o755, text));
        }
        for (path, mode, text) in written {
            add(path, self.written(mode, text.as_bytes())?, &digest_and_size(text.as_bytes()));
        }
        record += &format!("{},,\n", own[0].display());
        entries.push((site.join(&own[0]), self.written(0o644, record.as_bytes())?));
        self.put_all(package, &entries)
    }

    /// Where a file of the wheel's `.data` folder goes.
    fn place_of(
        &self,
        package: &Unpacked,
        (kind, inside): (&str, &Path),
        python: PythonVersion,
    ) -> Result<PathBuf> {
        let is_venv = self.import.draft.get(Path::new("pyvenv.cfg")).is_some();
        let name = package.file.split('-').next().unwrap_or_default();
        let folder = match kind {
            _ if LIBRARIES.contains(&kind) => python.site_packages(),
            "scripts" => "bin".into(),
            "data" => PathBuf::new(),
            "headers" if is_venv => format!("include/site/python3.{}/{name}", python.minor).into(),
            "headers" => format!("include/python3.{}/{name}", python.minor).into(),
            _ => return Err(package.invalid(format!("{kind} is no kind of data"))),
        };
        Ok(folder.join(inside))
    }

    /// A file of a wheel's `scripts`. One that begins with `#!python` is to run with the environment's.
    fn script(&mut self, path: &Path, file: &File, python: &str) -> Result<Node> {
        let mut input = BufReader::new(fs::File::open(path)?);
        let mut blob = file.blob;
        if input.fill_buf()?.starts_with(b"#!python") {
            input.skip_until(b'\n')?;
            blob = self.import.content_by(|to| {
                let mut output = fs::File::create(to)?;
                output.write_all(scripts::shebang(python).as_bytes())?;
                io::copy(&mut input, &mut output).map(drop)
            })?;
        }
        Ok(Node::File(File::plain(blob, 0o755, EPOCH)))
    }
}
