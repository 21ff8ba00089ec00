//! Resolving and downloading wheels with the user's pip.

use fs_err as fs;

use super::package_cache::PackageCache;
use super::requirements::{self, Requirements};
use super::target::{self, Target};
use super::{Unsolved, is_file_name};
use crate::error::Result;
use crate::pin::Package;
use crate::tool::{self, Answer};
use crate::{Error, Fetcher, Sha256};

/// pip's `--python-version` chooses wheels, but it still evaluates markers for the Python that runs
/// it. This starts pip with the target's markers.
const LAUNCHER: &str = "
import json, runpy, sys
from pip._vendor.packaging import markers
environment = {**markers.default_environment(), **json.loads(sys.argv.pop(1))}
markers.default_environment = environment.copy
runpy.run_module('pip', run_name='__main__', alter_sys=True)
";

/// The first Python on `PATH` that has pip.
pub(super) fn python(fetcher: &Fetcher) -> Result<Option<&'static str>> {
    for python in ["python3", "python"].into_iter().filter(|python| fetcher.has_tool(python)) {
        if fetcher
            .run(
                fetcher
                    .variables
                    .command(python)
                    .args(["-c", "import pip"])
                    .current_dir(fetcher.project),
            )?
            .succeeded
        {
            return Ok(Some(python));
        }
    }
    Ok(None)
}

struct Order<'a> {
    requirements: String,
    constraints: String,
    deps: bool,
    target: &'a Target,
}

/// Has pip download wheels, and puts them on the shelf. If it fails, gives what it said.
fn download(
    package_cache: &mut PackageCache,
    order: &Order,
) -> Result<Result<Vec<Package>, Answer>> {
    let fetcher = package_cache.fetcher;
    fetcher.go_online("pip")?;
    let python = python(fetcher)?
        .ok_or_else(|| Error::new("neither pip nor uv was found", "install one of them"))?;
    // It holds any password of the index, so it is private, outside the store, and short-lived.
    let lists = tempfile::tempdir()?;
    fs::write(lists.path().join("requirements.txt"), &order.requirements)?;
    fs::write(lists.path().join("constraints.txt"), &order.constraints)?;
    let scratch = fetcher.store.scratch()?;
    let markers: std::collections::BTreeMap<_, _> = order.target.markers().into();

    let mut pip = fetcher.variables.command(python);
    // The project's folder selects the Python, under pyenv, and must not lend it modules.
    pip.current_dir(fetcher.project).env("PYTHONSAFEPATH", "1").env("PIP_REQUIRE_VIRTUALENV", "0");
    pip.args([
        "-c",
        LAUNCHER,
        &serde_json::json!(markers).to_string(),
        "download",
        "--no-input",
        "--disable-pip-version-check",
    ]);
    pip.args([
        "--progress-bar=off",
        "--only-binary=:all:",
        "--implementation=cp",
        "--python-version",
        &order.target.python.full(),
    ]);
    pip.args(order.target.platforms().iter().map(|platform| format!("--platform={platform}")));
    pip.args((!order.deps).then_some("--no-deps")).arg("--dest").arg(scratch.path());
    pip.arg("-r")
        .arg(lists.path().join("requirements.txt"))
        .arg("-c")
        .arg(lists.path().join("constraints.txt"));
    let answer = fetcher.run(&mut pip)?;
    if !answer.succeeded {
        return Ok(Err(answer));
    }
    let mut packages = Vec::new();
    for entry in fs::read_dir(scratch.path())? {
        let entry = entry?;
        let file = entry.file_name().to_string_lossy().into_owned();
        if !file.ends_with(".whl") || !is_file_name(&file) {
            return Err(Error::new(
                format!("pip chose {file}, which is not a wheel"),
                order.target.no_wheel_remedy(),
            ));
        }
        let sha256 = Sha256::of_file(&entry.path())?;
        package_cache.add(&entry.path(), sha256.clone())?;
        packages.push(Package { file, sha256 });
    }
    Ok(Ok(packages))
}

/// pip explains a conflict on stdout, and all else on stderr.
fn complaint(answer: &Answer) -> String {
    let text = answer.text();
    let conflict = text
        .split_once("The conflict is caused by:")
        .map(|(_, rest)| rest.split("To fix this").next().unwrap_or(rest));
    let errors = answer
        .stderr
        .lines()
        .filter(|line| !line.contains("Ignored the following") && !line.contains("for help visit"));
    errors.chain(conflict.into_iter().flat_map(str::lines)).collect::<Vec<_>>().join("\n")
}

pub(super) fn resolve(
    package_cache: &mut PackageCache,
    requirements: &Requirements,
    target: &Target,
    deps: bool,
    kept: &[&Package],
) -> Result<Vec<Package>, Unsolved> {
    let mut constraints = requirements.constraints.clone();
    for package in kept {
        // Given the file itself, pip does not download it again to read its metadata. It cannot
        // join that with extras.
        constraints.push(
            match package_cache.find(&package.sha256)?.filter(|path| {
                path.ends_with(&package.file) && !requirements.has_extras(&package.file)
            }) {
                Some(path) => format!(
                    "{} @ {}",
                    target::project_of(&package.file),
                    requirements::file_url(path)
                ),
                None => target::requirement_of(&package.file),
            },
        );
    }
    let order = Order {
        requirements: requirements.file_with(&requirements.wanted),
        constraints: constraints.join("\n"),
        deps,
        target,
    };
    download(package_cache, &order)?.map_err(|answer| {
        let said = complaint(&answer);
        Unsolved::Conflict {
            error: Error::new(
                format!("pip cannot resolve it: {}", tool::quoted(&said)),
                target.no_wheel_remedy(),
            ),
            said,
        }
    })
}

pub(super) fn fetch(
    package_cache: &mut PackageCache,
    requirements: &Requirements,
    target: &Target,
    packages: &[&Package],
) -> Result<()> {
    let lines: Vec<_> = packages
        .iter()
        .map(|package| {
            format!("{} --hash=sha256:{}", requirements.line_for(package), package.sha256)
        })
        .collect();
    let order = Order {
        requirements: requirements.file_with(&lines),
        constraints: String::new(),
        deps: false,
        target,
    };
    download(package_cache, &order)?.map(drop).map_err(|answer| {
        let cause =
            format!("pip cannot download the pinned wheels: {}", tool::quoted(&complaint(&answer)));
        Error::new(cause, "check your index, use a remote that has this source, or update its pin")
    })
}
