//! Resolving wheels with the user's uv, which says where they are and leaves the download to mlb.

use fs_err as fs;

use super::package_cache::Located;
use super::requirements::Wheels;
use super::solver::{Complaint, Unsolved};
use super::target::{self, ARCH, Target};
use super::{pip, pylock};
use crate::Fetcher;
use crate::error::Result;
use crate::pin::Package;

const INDEX_VARIABLES: [&str; 4] =
    ["UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"];

/// Whether to use uv and not pip. Neither reads the other's settings, so uv is used if it has an index
/// configured, or if pip is missing.
pub(super) fn is_preferred(fetcher: &Fetcher) -> Result<bool> {
    let variables = fetcher.variables;
    let configs = [
        Some(fetcher.project.join("uv.toml")),
        variables.file("XDG_CONFIG_HOME", ".config").map(|folder| folder.join("uv/uv.toml")),
    ];
    let names_index = |file| fs::read_to_string(file).is_ok_and(|text| text.contains("index"));
    let has_settings = INDEX_VARIABLES.iter().any(|name| variables.get(name).is_some())
        || configs.iter().flatten().any(names_index);
    Ok(fetcher.has_tool("uv") && (has_settings || pip::python(fetcher)?.is_none()))
}

/// The index URLs, whose passwords uv leaves out of its answer.
pub(super) fn logins(fetcher: &Fetcher, wheels: &Wheels) -> Vec<String> {
    let of_variables = INDEX_VARIABLES.iter().filter_map(|name| fetcher.variables.get(name));
    let of_lines = wheels.requirements.options.iter().map(|(_, value)| value.as_str());
    let without_name = |index: &str| {
        index.split_once("=http").map_or_else(|| index.to_owned(), |(_, url)| format!("http{url}"))
    };
    of_lines.chain(of_variables.flat_map(str::split_whitespace)).map(without_name).collect()
}

/// Runs `uv pip compile`, and gives its answer as the text of a `pylock.toml`.
fn compile(
    fetcher: &Fetcher,
    requirements: &str,
    constraints: &str,
    target: &Target,
    deps: bool,
) -> Result<Result<String, Complaint>> {
    fetcher.go_online("uv")?;
    let lists = tempfile::tempdir()?;
    fs::write(lists.path().join("requirements.in"), requirements)?;
    fs::write(lists.path().join("constraints.in"), constraints)?;
    let mut uv = fetcher.variables.command("uv");
    uv.current_dir(fetcher.project).args(["pip", "compile", "--format=pylock.toml"]);
    uv.args(["--only-binary=:all:", "--no-python-downloads", "--color=never"]);
    // uv knows only some versions of glibc. mlb chooses among the wheels that it lists.
    let glibc = match target.glibc {
        ..=17 => 17,
        18..=28 => 28,
        newer => newer.clamp(31, 40),
    };
    uv.args(["--python-version", &target.python.full()]);
    uv.args(["--python-platform", &format!("{ARCH}-manylinux_2_{glibc}")]);
    uv.args((!deps).then_some("--no-deps")).arg(lists.path().join("requirements.in"));
    uv.arg("-c").arg(lists.path().join("constraints.in"));
    // uv would let these variables override the index that the file names.
    if requirements.lines().any(|line| line.starts_with("--index-url ")) {
        uv.env_remove("UV_DEFAULT_INDEX").env_remove("UV_INDEX_URL");
    }
    let answer = fetcher.run("pip compile", &mut uv)?;
    let errors = answer.stderr.lines().filter(|line| !line.starts_with("warning:"));
    let complaint = || Complaint(Vec::from_iter(errors).join("\n"));
    Ok(answer.succeeded.then(|| answer.text()).ok_or_else(complaint))
}

pub(super) fn solve(
    fetcher: &Fetcher,
    wheels: &Wheels,
    kept: &[&Package],
) -> Result<Vec<Located>, Unsolved> {
    let Wheels { requirements, target, deps } = wheels;
    let held = kept.iter().map(|package| target::requirement_of(&package.file));
    let constraints: Vec<_> = requirements.constraints.iter().cloned().chain(held).collect();
    let wanted = requirements.file_with(&requirements.wanted);
    let lock = compile(fetcher, &wanted, &constraints.join("\n"), target, *deps)?
        .map_err(|said| said.into_conflict("uv cannot resolve it", &target.no_wheel_remedy()))?;
    Ok(pylock::wheels(&lock, fetcher.project, target)?)
}

pub(super) fn locate(
    fetcher: &Fetcher,
    wheels: &Wheels,
    packages: &[&Package],
) -> Result<Vec<Located>> {
    let Wheels { requirements, target, .. } = wheels;
    let lines: Vec<_> = packages.iter().map(|package| requirements.line_for(package)).collect();
    let remedy = "check your index, use a remote that has this source, or update its pin";
    let lock = compile(fetcher, &requirements.file_with(&lines), "", target, false)?
        .map_err(|said| said.to_error("uv cannot find the pinned wheels", remedy))?;
    let packages = pylock::all_wheels(&lock, fetcher.project, target)?;
    Ok(packages.into_iter().flat_map(|(_, wheels)| wheels).collect())
}
