//! Reads a `[source.NAME]` table: files that come from a folder, URL, repository or registry.

use mlb_fetchers::{
    Declared, GitSource, Globs, HubKind, HubSource, ImageSource, PythonVersion, Sha256, Shape,
    UrlSource,
};

use super::reader::Reader;
use super::units::number;
use super::value::{Kind, Table, Text, Value};
use crate::error::{Diagnostic, Result};

/// The keys that each kind of source takes. The first key names the kind.
pub(super) const KINDS: [&[&str]; 8] = [
    &["path", "include", "exclude", "gitignore"],
    &["url", "sha256", "filename", "executable", "unpack", "strip", "lock"],
    &["git", "ref", "submodules", "lfs", "keep_git", "depth", "lock"],
    &["image", "lock"],
    &["huggingface", "ref", "kind", "include", "exclude", "lock"],
    &[
        "pypi",
        "python",
        "index",
        "deps",
        "extras",
        "groups",
        "workspace",
        "environment",
        "glibc",
        "lock",
    ],
    &["conda", "channels", "cuda", "environment", "glibc", "lock"],
    &["system", "channels", "cuda", "glibc", "lock"],
];
pub(crate) const IMAGE_FORMS: &str =
    "write it like debian:12, example.org/team/app:1.0, oci:DIR[:TAG] or docker-archive:FILE";
/// The minor version of glibc in manylinux_2_28, which PyTorch and NumPy build for.
const DEFAULT_GLIBC: u32 = 28;

pub(crate) struct PathSpec {
    pub(crate) path: Text,
    pub(crate) include: Globs,
    pub(crate) exclude: Globs,
    pub(crate) gitignore: bool,
}

#[derive(Clone)]
pub(crate) enum Ecosystem {
    Pypi(PypiSpec),
    Conda { channels: Vec<String>, cuda: Option<String> },
}

#[derive(Clone)]
pub(crate) struct PypiSpec {
    pub(crate) python: Option<PythonVersion>,
    pub(crate) index: Option<String>,
    pub(crate) deps: bool,
    pub(crate) extras: Vec<String>,
    /// Without this, a lock's default groups are taken.
    pub(crate) groups: Option<Vec<String>>,
    /// Take what all members of a uv workspace need, and none of the members.
    pub(crate) workspace: bool,
}

impl Default for PypiSpec {
    fn default() -> Self {
        Self {
            python: None,
            index: None,
            deps: true,
            extras: Vec::new(),
            groups: None,
            workspace: false,
        }
    }
}

#[derive(Clone)]
pub(crate) enum List {
    Inline(Vec<String>),
    File(Text),
}

#[derive(Clone)]
pub(crate) struct PackagesSpec {
    pub(crate) ecosystem: Ecosystem,
    pub(crate) list: List,
    pub(crate) glibc: u32,
    pub(crate) environment: Option<String>,
    /// The packages make a root filesystem.
    pub(crate) is_system: bool,
}

pub(crate) enum Origin {
    Path(Box<PathSpec>),
    /// A URL, repository or image, which can be fetched as it is written.
    Declared(Declared),
    /// A list of packages, which may still need the host's Python version or another source's file.
    Packages(PackagesSpec),
}

pub(crate) struct SourceSpec {
    pub(crate) name: Text,
    pub(crate) origin: Origin,
    pub(crate) lock: bool,
}

impl SourceSpec {
    pub(super) fn read(name: &Text, table: &Table, reader: &mut Reader) -> Result<Self> {
        let Some((keys, value)) = KINDS.iter().find_map(|keys| Some((keys, table.get(keys[0])?)))
        else {
            table.check_keys("source key", &KINDS.concat())?;
            let message = format!("the source `{}` does not say where it comes from", name.text);
            return Err(name.diagnostic(
                message,
                "add one of `path`, `url`, `git`, `image`, `huggingface`, `system`, `pypi` and `conda`",
            ));
        };
        table.check_keys(&format!("key of a {} source", keys[0]), keys)?;
        let origin = match keys[0] {
            "path" => Origin::Path(Box::new(PathSpec {
                path: reader.text(Some(value))?.unwrap_or_else(|| name.clone()),
                include: reader.globs(table.get("include"))?,
                exclude: reader.globs(table.get("exclude"))?,
                gitignore: reader.flag(table.get("gitignore"))?.unwrap_or(true),
            })),
            "url" => Origin::Declared(Declared::Url(url(value, table, reader)?)),
            "git" => Origin::Declared(Declared::Git(git(value, table, reader)?)),
            "image" => Origin::Declared(Declared::Image(image(value, reader)?)),
            "huggingface" => Origin::Declared(Declared::Hub(hub(value, table, reader)?.into())),
            kind => Origin::Packages(packages(kind, value, table, reader)?),
        };
        let lock = reader.flag(table.get("lock"))?.unwrap_or(true);
        Ok(Self { name: name.clone(), origin, lock })
    }

    pub(crate) fn is_image(&self) -> bool {
        match &self.origin {
            Origin::Path(_) => false,
            Origin::Declared(declared) => declared.is_image(),
            Origin::Packages(packages) => packages.is_system,
        }
    }

    /// Its packages, if a step can install them.
    pub(crate) fn installable(&self) -> Option<&PackagesSpec> {
        match &self.origin {
            Origin::Packages(packages) if !packages.is_system => Some(packages),
            _ => None,
        }
    }

    /// The path of its file of packages, if it has one.
    pub(crate) fn list_file(&self) -> Option<&Text> {
        match &self.origin {
            Origin::Packages(PackagesSpec { list: List::File(file), .. }) => Some(file),
            _ => None,
        }
    }
}

fn one_or_many(value: &Value, reader: &mut Reader) -> Result<Vec<Text>> {
    match value.kind {
        Kind::List(_) => reader.texts(Some(value)),
        _ => Ok(reader.text(Some(value))?.into_iter().collect()),
    }
}

fn url(value: &Value, table: &Table, reader: &mut Reader) -> Result<UrlSource> {
    let refuse = |at: &Value, message: &str, remedy: &str| {
        Err(Diagnostic::new(message, remedy).at(&at.span))
    };
    if value.list().is_ok_and(<[_]>::is_empty) {
        return refuse(value, "this list has no URL", "add one");
    }
    let mirrors = one_or_many(value, reader)?;
    let mut names = Vec::new();
    for mirror in &mirrors {
        let remedy = "write an http://, https://, gs://, s3:// or file:// URL";
        let name = UrlSource::check_address(mirror.text.trim());
        names.extend(name.map_err(|why| mirror.diagnostic(why, remedy))?);
    }
    let is_name = |text: &str| {
        (!matches!(text, "" | "." | "..") && !text.contains('/')).then(|| text.to_owned())
    };
    let filename =
        reader.parsed(table.get("filename"), "a file name", "\"installer.sh\"", is_name)?;
    let executable = reader.flag(table.get("executable"))?.unwrap_or(false);
    let strip = reader.parsed(table.get("strip"), "a number of folders", "1", number)?.unwrap_or(0);
    let shape = match (reader.flag(table.get("unpack"))?, table.get("unpack"), table.get("strip")) {
        (Some(true), ..) => match table.get("filename").or(table.get("executable")) {
            Some(key) => {
                return refuse(
                    key,
                    "this applies to a single file, and `unpack` gives many",
                    "remove one of the two",
                );
            }
            None => Shape::Unpacked { strip },
        },
        (_, None, Some(strip)) => {
            return refuse(strip, "`strip` applies to an unpacked archive", "add unpack = true");
        }
        (Some(false), ..) | (_, None, _)
            if !mirrors.is_empty() && names.is_empty() && table.get("filename").is_none() =>
        {
            return refuse(
                value,
                "this URL does not end in a file name",
                "add filename = \"NAME\"",
            );
        }
        _ => Shape::File {
            name: filename.or(names.into_iter().next()).unwrap_or_default(),
            executable,
        },
    };
    Ok(UrlSource {
        mirrors: mirrors.iter().map(|mirror| mirror.text.trim().to_owned()).collect(),
        sha256: reader.parsed(
            table.get("sha256"),
            "a sha256",
            "the 64 hex digits that sha256sum prints",
            Sha256::parse,
        )?,
        shape,
    })
}

fn image(value: &Value, reader: &mut Reader) -> Result<ImageSource> {
    // While the recipe is only being checked, a placeholder stands for a name with an expression.
    let name = reader.text(Some(value))?.map_or("unknown".into(), |name| name.text);
    ImageSource::parse(name.trim()).map_err(|why| Diagnostic::new(why, IMAGE_FORMS).at(&value.span))
}

fn git(value: &Value, table: &Table, reader: &mut Reader) -> Result<GitSource> {
    let is_address =
        |text: &str| (!text.is_empty() && !text.starts_with('-')).then(|| text.to_owned());
    let is_ref = |text: &str| mlb_fetchers::is_ref_name(text).then(|| text.to_owned());
    Ok(GitSource {
        url: reader
            .parsed(
                Some(value),
                "a repository's address",
                "\"https://example.org/app.git\"",
                is_address,
            )?
            .unwrap_or_default(),
        reference: reader.parsed(
            table.get("ref"),
            "a branch, tag or commit",
            "\"main\" or \"refs/pull/7/merge\"",
            is_ref,
        )?,
        submodules: reader.flag(table.get("submodules"))?.unwrap_or(false),
        lfs: reader.flag(table.get("lfs"))?.unwrap_or(true),
        keep_git: reader.flag(table.get("keep_git"))?.unwrap_or(false),
        depth: reader.parsed(table.get("depth"), "a number of commits", "1", number)?,
    })
}

fn hub(value: &Value, table: &Table, reader: &mut Reader) -> Result<HubSource> {
    let is_repository = |text: &str| HubSource::is_repository(text).then(|| text.to_owned());
    let is_ref = |text: &str| mlb_fetchers::is_ref_name(text).then(|| text.to_owned());
    Ok(HubSource {
        repository: reader
            .parsed(Some(value), "the name of a repository", "\"org/name\"", is_repository)?
            .unwrap_or_default(),
        kind: reader
            .parsed(
                table.get("kind"),
                "a kind of repository",
                "\"model\" or \"dataset\"",
                HubKind::parse,
            )?
            .unwrap_or_default(),
        reference: reader.parsed(
            table.get("ref"),
            "a branch, tag or commit",
            "\"main\" or \"refs/pr/7\"",
            is_ref,
        )?,
        include: reader.globs(table.get("include"))?,
        exclude: reader.globs(table.get("exclude"))?,
        answer: Default::default(),
    })
}

fn packages(kind: &str, value: &Value, table: &Table, reader: &mut Reader) -> Result<PackagesSpec> {
    let texts = |list: Vec<Text>| list.iter().map(|item| item.text.trim().to_owned()).collect();
    let list = match value.kind {
        _ if kind == "system" => List::Inline(texts(reader.texts(Some(value))?)),
        Kind::List(_) => List::Inline(texts(reader.texts(Some(value))?)),
        _ => reader.text(Some(value))?.map_or(List::Inline(Vec::new()), List::File),
    };
    let ecosystem = if kind == "pypi" {
        let is_url = |text: &str| {
            (text.contains("://") && !text.contains(char::is_whitespace)).then(|| text.to_owned())
        };
        Ecosystem::Pypi(PypiSpec {
            python: reader.parsed(
                table.get("python"),
                "a version of Python 3",
                "\"3.11\"",
                PythonVersion::parse,
            )?,
            index: reader.parsed(
                table.get("index"),
                "the URL of an index",
                "\"https://example.org/simple\"",
                is_url,
            )?,
            deps: reader.flag(table.get("deps"))?.unwrap_or(true),
            extras: names(table.get("extras"), reader)?,
            groups: table.get("groups").map(|groups| names(Some(groups), reader)).transpose()?,
            workspace: reader.flag(table.get("workspace"))?.unwrap_or(false),
        })
    } else {
        let is_version = |text: &str| {
            text.split('.').all(|part| part.parse::<u16>().is_ok()).then(|| text.to_owned())
        };
        Ecosystem::Conda {
            channels: texts(reader.texts(table.get("channels"))?),
            cuda: reader.parsed(table.get("cuda"), "a version of CUDA", "\"12.4\"", is_version)?,
        }
    };
    let minor =
        |text: &str| text.strip_prefix("2.")?.parse().ok().filter(|minor| (5..100).contains(minor));
    let glibc = reader
        .parsed(table.get("glibc"), "a version of glibc", "\"2.28\"", minor)?
        .unwrap_or(DEFAULT_GLIBC);
    let environment = reader.string(table.get("environment"))?;
    Ok(PackagesSpec { ecosystem, list, glibc, environment, is_system: kind == "system" })
}

/// The names of extras or groups. An empty one is left out, so that an expression can choose none.
fn names(value: Option<&Value>, reader: &mut Reader) -> Result<Vec<String>> {
    let names = reader.texts(value)?.into_iter().filter(|name| !name.text.is_empty());
    let checked = names.map(|name| {
        match name.text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
            true => Ok(name.text),
            false => Err(name.diagnostic(
                format!("{:?} is not the name of an extra or a group", name.text),
                "give each its own item, as in [\"test\", \"docs\"]",
            )),
        }
    });
    checked.collect()
}
