//! Resolving and downloading wheels with the user's pip.

use std::path::Path;

use fs_err as fs;

use super::package_cache::PackageCache;
use super::requirements::Wheels;
use super::solver::{Complaint, Unsolved};
use super::target::{self, Target};
use crate::error::Result;
use crate::http::file_url;
use crate::pin::{Package, is_file_name};
use crate::tool::Answer;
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
        let mut probe = fetcher.variables.command(python);
        probe.args(["-c", "import pip"]).current_dir(fetcher.project);
        if fetcher.run("import pip", &mut probe)?.succeeded {
            return Ok(Some(python));
        }
    }
    Ok(None)
}

/// Has pip download wheels, given the text of two files, and adds them to the `package_cache`.
fn download(
    package_cache: &mut PackageCache,
    requirements: &str,
    constraints: &str,
    target: &Target,
    deps: bool,
) -> Result<Result<Vec<Package>, Complaint>> {
    let fetcher = package_cache.fetcher;
    fetcher.go_online("pip")?;
    let python = python(fetcher)?
        .ok_or_else(|| Error::new("neither pip nor uv was found", "install one of them"))?;
    // The lists may hold an index's password, so their folder is private, short-lived and outside the
    // store.
    let lists = tempfile::tempdir()?;
    fs::write(lists.path().join("requirements.txt"), requirements)?;
    fs::write(lists.path().join("constraints.txt"), constraints)?;
    let scratch = fetcher.store.scratch()?;
    let markers: std::collections::BTreeMap<_, _> = target.markers().into();

    let mut pip = fetcher.variables.command(python);
    // It runs in the project, where pyenv picks the Python, but must not import modules from there.
    pip.current_dir(fetcher.project).env("PYTHONSAFEPATH", "1").env("PIP_REQUIRE_VIRTUALENV", "0");
    pip.args(["-c", LAUNCHER, &serde_json::json!(markers).to_string()]);
    pip.args(["download", "--no-input", "--disable-pip-version-check", "--progress-bar=off"]);
    pip.args(["--only-binary=:all:", "--implementation=cp"]);
    pip.args(["--python-version", &target.python.full()]);
    pip.args(target.platforms().iter().map(|platform| format!("--platform={platform}")));
    pip.args((!deps).then_some("--no-deps")).arg("--dest").arg(scratch.path());
    pip.arg("-r").arg(lists.path().join("requirements.txt"));
    pip.arg("-c").arg(lists.path().join("constraints.txt"));
    let answer = fetcher.run("pip download", &mut pip)?;
    if !answer.succeeded {
        return Ok(Err(complaint(&answer)));
    }
    let mut packages = Vec::new();
    for entry in fs::read_dir(scratch.path())? {
        let entry = entry?;
        let file = entry.file_name().to_string_lossy().into_owned();
        if !file.ends_with(".whl") || !is_file_name(&file) {
            let cause = format!("pip chose {file}, which is not a wheel");
            return Err(Error::new(cause, target.no_wheel_remedy()));
        }
        let sha256 = Sha256::of_file(&entry.path())?;
        package_cache.add(&entry.path(), sha256.clone())?;
        packages.push(Package { file, sha256 });
    }
    Ok(Ok(packages))
}

/// Gathers pip's explanation, which is on stdout for a conflict and on stderr for all else.
fn complaint(answer: &Answer) -> Complaint {
    let text = answer.text();
    let conflict = text.split_once("The conflict is caused by:");
    let conflict = conflict.and_then(|(_, rest)| rest.split("To fix this").next());
    let noise = ["Ignored the following", "for help visit"];
    let errors = answer.stderr.lines().filter(|line| !noise.iter().any(|it| line.contains(it)));
    Complaint(Vec::from_iter(errors.chain(conflict.into_iter().flat_map(str::lines))).join("\n"))
}

pub(super) fn resolve(
    package_cache: &mut PackageCache,
    wheels: &Wheels,
    kept: &[&Package],
) -> Result<Vec<Package>, Unsolved> {
    let Wheels { requirements, target, deps } = wheels;
    let mut constraints = requirements.constraints.clone();
    for Package { file, sha256 } in kept {
        // Pointing pip at the stored file saves a download. pip cannot combine that with extras.
        let is_usable = |path: &&Path| path.ends_with(file) && !requirements.has_extras(file);
        constraints.push(match package_cache.find(sha256)?.filter(is_usable) {
            Some(path) => format!("{} @ {}", target::project_of(file), file_url(path)),
            None => target::requirement_of(file),
        });
    }
    let wanted = requirements.file_with(&requirements.wanted);
    download(package_cache, &wanted, &constraints.join("\n"), target, *deps)?
        .map_err(|said| said.into_conflict("pip cannot resolve it", &target.no_wheel_remedy()))
}

pub(super) fn fetch(
    package_cache: &mut PackageCache,
    wheels: &Wheels,
    packages: &[&Package],
) -> Result<()> {
    let Wheels { requirements, target, .. } = wheels;
    let line = |it: &&Package| format!("{} --hash=sha256:{}", requirements.line_for(it), it.sha256);
    let wanted = requirements.file_with(&Vec::from_iter(packages.iter().map(line)));
    download(package_cache, &wanted, "", target, false)?.map(drop).map_err(|said| {
        let remedy = "check your index, use a remote that has this source, or update its pin";
        said.to_error("pip cannot download the pinned wheels", remedy)
    })
}
