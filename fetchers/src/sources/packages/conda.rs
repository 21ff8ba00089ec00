//! Solving with the user's micromamba, mamba or conda, which also says where each package is.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::environment::Environment;
use super::package_cache::Located;
use super::solver::{Complaint, Unsolved};
use super::target::ARCH;
use crate::error::Result;
use crate::pin::Package;
use crate::{Error, Fetcher, Sha256};

#[derive(Deserialize)]
struct Record {
    name: String,
    url: String,
    sha256: Option<String>,
    md5: Option<String>,
    #[serde(default)]
    depends: Vec<String>,
}

/// The name, version and build in a package's file name.
fn parts(file: &str) -> [&str; 3] {
    let stem = file.strip_suffix(".conda").or(file.strip_suffix(".tar.bz2")).unwrap_or(file);
    let mut parts = stem.rsplitn(3, '-');
    let [build, version, name] = [(); 3].map(|()| parts.next().unwrap_or_default());
    [name, version, build]
}

pub(super) fn name_of(file: &str) -> &str {
    parts(file)[0]
}

fn name_in(spec: &str) -> &str {
    spec.split([' ', '=', '<', '>', '[', '!', '~']).next().unwrap_or_default()
}

fn exact_spec(package: &Package) -> String {
    parts(&package.file).join("=")
}

/// Has the solver plan a new environment, with the `held` versions pinned, and gives its packages.
fn dry_run(
    fetcher: &Fetcher,
    channels: &[String],
    glibc: u32,
    specs: &[String],
    held: &[String],
) -> Result<Result<Vec<Record>, Complaint>> {
    fetcher.go_online("conda")?;
    let variables = fetcher.variables;
    // `micromamba` and `conda` are often shell functions, which leave their programs' paths in these.
    let on_path = ["micromamba", "mamba", "conda"].into_iter().find(|name| fetcher.has_tool(name));
    let program = on_path.or(variables.get("MAMBA_EXE")).or(variables.get("CONDA_EXE"));
    let program = program.ok_or_else(|| {
        Error::new("none of micromamba, mamba and conda was found", "install one of them")
    })?;
    let scratch = fetcher.store.scratch()?;

    let mut conda = variables.command(program);
    conda.args(["create", "--yes", "--dry-run", "--json"]);
    conda.arg("--prefix").arg(scratch.path().join("env"));
    conda.args((!channels.is_empty()).then_some("--override-channels"));
    conda.args(channels.iter().flat_map(|channel| ["--channel", channel]));
    // An empty cache makes the solver read a current index, and list every package as one to fetch.
    conda.env("CONDA_PKGS_DIRS", scratch.path().join("cache"));
    // The solution must suit any machine with this glibc and architecture, and not only this one.
    conda.env("CONDA_OVERRIDE_GLIBC", format!("2.{glibc}"));
    conda.env("CONDA_OVERRIDE_ARCHSPEC", variables.get("CONDA_OVERRIDE_ARCHSPEC").unwrap_or(ARCH));
    if !held.is_empty() {
        // A CONDARC file would do too, but would make micromamba ignore the user's own settings.
        conda.env("CONDA_PINNED_PACKAGES", held.join("&"));
        conda.env("MAMBA_PINNED_PACKAGES", held.join(","));
    }
    let answer = fetcher.run("create", conda.args(specs).current_dir(fetcher.project))?;

    let reply: Value = serde_json::from_slice(&answer.stdout).unwrap_or_default();
    if let (true, Ok(records)) =
        (answer.succeeded, Vec::<Record>::deserialize(&reply["actions"]["FETCH"]))
    {
        return Ok(Ok(records));
    }
    let logged = reply["log_history"].as_array().into_iter().flatten();
    let messages = logged
        .filter(|line| line["level"] == "error" || line["level"] == "critical")
        .map(|line| &line["message"])
        .chain([&reply["message"]])
        .chain(reply["solver_problems"].as_array().into_iter().flatten());
    let longest = messages.filter_map(Value::as_str).max_by_key(|message| message.len());
    let said = longest.unwrap_or(&answer.stderr);
    Ok(Err(Complaint(said.into())))
}

pub(super) fn solve(
    fetcher: &Fetcher,
    environment: &Environment,
    glibc: u32,
    kept: &[&Package],
) -> Result<Vec<Located>, Unsolved> {
    let held: Vec<_> = kept.iter().map(|package| exact_spec(package)).collect();
    let remedy = format!("correct the specs, `channels` or `glibc` (2.{glibc})");
    let records = dry_run(fetcher, &environment.channels, glibc, &environment.specs, &held)?
        .map_err(|said| said.into_conflict("conda cannot solve it", &remedy))?;
    let located = |record: &Record| {
        let sha256 = record.sha256.as_deref().and_then(Sha256::parse);
        let md5 = record.md5.clone().filter(|md5| !md5.is_empty());
        Ok(Located { sha256, md5, ..Located::at(&record.url)? })
    };
    Ok(in_installation_order(&records).into_iter().map(located).collect::<Result<_>>()?)
}

pub(super) fn locate(
    fetcher: &Fetcher,
    environment: &Environment,
    glibc: u32,
    packages: &[Package],
) -> Result<Vec<Located>> {
    // A spec such as `pytorch::torchvision` brings a channel of its own.
    let channel_of = |name: &str| {
        let mut with_channel = environment.specs.iter().filter_map(|spec| spec.split_once("::"));
        with_channel
            .find(|(_, spec)| name_in(spec) == name)
            .map(|(channel, _)| format!("{channel}::"))
    };
    let spec = |package: &Package| {
        channel_of(name_of(&package.file)).unwrap_or_default() + &exact_spec(package)
    };
    let specs: Vec<_> = packages.iter().map(spec).collect();
    let remedy = "check your channels, use a remote that has this source, or update its pin";
    let records = dry_run(fetcher, &environment.channels, glibc, &specs, &[])?
        .map_err(|said| said.to_error("conda cannot find the pinned packages", remedy))?;
    // The solver may choose the same build in conda's other format. The pinned file is then beside it.
    let beside = |package: &Package| {
        let record = records.iter().find(|record| record.name == name_of(&package.file))?;
        let url = format!("{}/{}", record.url.rsplit_once('/')?.0, package.file);
        Some(Located { file: package.file.clone(), url, sha256: None, md5: None })
    };
    Ok(packages.iter().filter_map(beside).collect())
}

/// Sorts dependencies first, and otherwise by name, so that one solution always has one order.
fn in_installation_order(records: &[Record]) -> Vec<&Record> {
    fn visit<'a>(name: &str, left: &mut BTreeMap<&str, &'a Record>, order: &mut Vec<&'a Record>) {
        let Some(record) = left.remove(name) else { return };
        let needed: BTreeSet<_> = record.depends.iter().map(|spec| name_in(spec)).collect();
        // conda makes Python depend on pip, which cannot be installed before it.
        for needed in needed.into_iter().filter(|needed| (name, *needed) != ("python", "pip")) {
            visit(needed, left, order);
        }
        order.push(record);
    }
    let mut left: BTreeMap<_, _> =
        records.iter().map(|record| (record.name.as_str(), record)).collect();
    let mut order = Vec::new();
    for name in left.keys().copied().collect::<Vec<_>>() {
        visit(name, &mut left, &mut order);
    }
    order
}
