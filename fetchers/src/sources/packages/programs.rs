//! Finds the uv and the Python that resolving takes. Where the user has none, they are fetched.

use std::path::{Path, PathBuf};

use mlb_store::Checkout;

use super::conda::Solver;
use super::environment::Environment;
use super::package_cache;
use crate::error::Result;
use crate::prefix::{Prefix, Unpacked};
use crate::python::target::PythonVersion;
use crate::sources::pointers::{recall, remember_tree};
use crate::{Error, Fetcher};

/// The release that mlb fetches, and the oldest of the user's that it takes.
const UV: &str = "0.12.21";
const OLDEST_UV: [u32; 2] = [0, 8];
/// The N of a Python 3.N. uv needs some Python even to resolve for another.
const ANY_PYTHON: u32 = 12;
/// conda-forge builds these programs for any system with this glibc.
const GLIBC: u32 = 17;

/// A program's output, if it is there and succeeds.
fn output_of(fetcher: &Fetcher, program: &str, arguments: &[&str]) -> Result<Option<String>> {
    if !fetcher.has_tool(program) {
        return Ok(None);
    }
    // It runs in the project, where a version manager picks the program.
    let mut command = fetcher.variables.command(program);
    let answer = fetcher.run(arguments[0], command.args(arguments).current_dir(fetcher.project))?;
    Ok(answer.succeeded.then(|| answer.text()))
}

/// A conda prefix with one package. Its programs find their libraries wherever it lies.
fn from_conda(fetcher: &Fetcher, spec: &str) -> Result<Checkout> {
    let (specs, channels) = (vec![spec.into()], vec!["conda-forge".into()]);
    let environment =
        Environment { specs, channels, has_only_own_channels: true, ..Environment::default() };
    let solver = Solver::new(fetcher, &environment, GLIBC);
    let packages = mlb_store::in_parallel(
        package_cache::DOWNLOADS,
        &solver.solve(&[])?,
        |(): &mut (), located| {
            let files = package_cache::unpacked(fetcher, located, &solver.settings.access)?;
            Ok::<_, Error>(Unpacked::new(&located.file, None, files))
        },
    )?;
    let mut prefix = Prefix::new(fetcher, "/opt/conda", None)?;
    prefix.add_conda(&Vec::from_iter(&packages))?;
    prefix.finish(&[])
}

/// uv's wheel, from the index that the user's pip has.
fn from_pip(fetcher: &Fetcher) -> Result<Option<Checkout>> {
    let scratch = fetcher.store.scratch()?;
    let (folder, wanted) = (scratch.path().to_string_lossy(), format!("uv=={UV}"));
    let download = [
        "-I",
        "-m",
        "pip",
        "download",
        "--no-input",
        "--no-deps",
        "--only-binary=:all:",
        "--dest",
        &folder,
        &wanted,
    ];
    output_of(fetcher, "python3", &download)?;
    let wheel = fs_err::read_dir(scratch.path())?.next().transpose()?;
    wheel.map(|wheel| fetcher.unpack_package("uv.whl", &wheel.path())).transpose()
}

/// The files of a program that mlb fetches once for each store.
fn fetched(
    fetcher: &Fetcher,
    name: &str,
    fetch: impl FnOnce() -> Result<Checkout>,
) -> Result<Checkout> {
    let _lock = fetcher.store.lock_upstream(name, fetcher.cancel)?;
    if let Some(checkout) = recall(fetcher.store, name)? {
        return Ok(checkout);
    }
    fetcher.go_online(&format!("fetching {name}"))?;
    let checkout = fetch().map_err(|error| match error {
        Error::Upstream { cause, remedy, .. } => Error::new(
            format!(
                "resolving takes {name}, which is not installed and cannot be fetched: {cause}"
            ),
            format!("put it on PATH, or {remedy}"),
        ),
        other => other,
    })?;
    remember_tree(fetcher.store, name, &checkout, Path::new(""))?;
    Ok(checkout)
}

pub(super) fn uv<'f>(fetcher: &'f Fetcher) -> Result<&'f Path> {
    if fetcher.uv.get().is_none() {
        let _ = fetcher.uv.set(find_uv(fetcher)?);
    }
    Ok(fetcher.uv.wait())
}

fn find_uv(fetcher: &Fetcher) -> Result<PathBuf> {
    let version = output_of(fetcher, "uv", &["--version"])?.unwrap_or_default();
    let numbers = version.split([' ', '.']).skip(1).map_while(|number| number.parse::<u32>().ok());
    if numbers.ge(OLDEST_UV) {
        return Ok("uv".into());
    }
    let fetch = || from_pip(fetcher)?.map_or_else(|| from_conda(fetcher, &format!("uv={UV}")), Ok);
    let checkout = fetched(fetcher, &format!("uv-{UV}"), fetch)?;
    let (tree, path) = (&checkout.tree, fetcher.store.folder_of(&checkout)?);
    let in_wheel = format!("uv-{UV}.data/scripts/uv");
    Ok(path.join(if tree.at(in_wheel.as_ref()).is_some() { &in_wheel } else { "bin/uv" }))
}

pub(super) struct Python {
    pub(super) program: PathBuf,
    /// The folder that it is installed in.
    pub(super) prefix: PathBuf,
    pub(super) minor: u32,
}

/// A Python of the same minor version as `wanted`, or else any that uv can use.
pub(super) fn python(fetcher: &Fetcher, wanted: Option<PythonVersion>) -> Result<Python> {
    const ASK: &str = "import os, sys; print(sys.version_info[1], os.path.realpath(sys.executable), os.path.realpath(sys.base_prefix), sep='\\n')";
    let minor = wanted.map(|version| version.minor);
    for name in minor.map(|minor| format!("python3.{minor}")).into_iter().chain(["python3".into()])
    {
        let answer = output_of(fetcher, &name, &["-I", "-S", "-c", ASK])?.unwrap_or_default();
        if let [found, program, prefix] = Vec::from_iter(answer.lines())[..]
            && let Ok(found) = found.parse()
            && minor.map_or(found >= 8, |it| it == found)
        {
            return Ok(Python { program: program.into(), prefix: prefix.into(), minor: found });
        }
    }
    let minor = minor.unwrap_or(ANY_PYTHON);
    let version = format!("3.{minor}");
    let fetch = || from_conda(fetcher, &format!("python={version}"));
    let prefix =
        fetcher.store.folder_of(&fetched(fetcher, &format!("python-{version}"), fetch)?)?;
    Ok(Python { program: prefix.join(format!("bin/python{version}")), prefix, minor })
}
