//! Solving with micromamba, mamba or conda, which also says where each package is.

use serde::Deserialize;
use serde_json::Value;

use super::choice::Located;
use super::conda_locks::in_installation_order;
use super::environment::{Environment, name_in};
use super::micromamba;
use super::settings::{CondaSettings, expand};
use super::solver::{Complaint, Held, Unsolved, keeping_versions};
use crate::error::Result;
use crate::pin::Package;
use crate::prefix::conda_parts;
use crate::python::target::ARCH;
use crate::{Fetcher, Sha256};

/// A driver for pins that were made for a GPU, and do not say for which version of CUDA.
const ANY_CUDA: &str = "99";

#[derive(Deserialize)]
struct Record {
    url: String,
    sha256: Option<String>,
    md5: Option<String>,
    #[serde(default)]
    depends: Vec<String>,
}

fn exact_spec(package: &Package) -> String {
    conda_parts(&package.file).join("=")
}

/// micromamba hides a channel's password in its answers. The download then finds it in the settings.
fn without_masked_login(url: &str) -> String {
    let masked =
        url.split_once("*@").and_then(|(start, rest)| Some((start.split_once("://")?.0, rest)));
    masked.map_or(url.into(), |(scheme, rest)| format!("{scheme}://{rest}"))
}

pub(super) struct Solver<'a> {
    fetcher: &'a Fetcher<'a>,
    environment: &'a Environment,
    glibc: u32,
    pub(super) settings: CondaSettings,
}

impl<'a> Solver<'a> {
    pub(super) fn new(fetcher: &'a Fetcher, environment: &'a Environment, glibc: u32) -> Self {
        Self {
            fetcher,
            environment,
            glibc,
            settings: CondaSettings::read(fetcher, &environment.channels),
        }
    }

    /// Has the solver plan a new environment, with the `held` versions pinned, and gives its packages.
    /// `cuda` is the version of the GPU's driver, and empty for a machine without one.
    fn dry_run(
        &self,
        specs: &[String],
        held: &[&str],
        cuda: &str,
    ) -> Result<Result<Vec<Located>, Complaint>> {
        let Self { fetcher, environment, glibc, settings } = self;
        fetcher.go_online("conda")?;
        let (variables, folder) = (fetcher.variables, fetcher.run_folder()?);
        let mut conda = variables.command(micromamba::solver(fetcher, settings)?);
        conda.args(["create", "--yes", "--dry-run", "--json"]);
        conda.arg("--prefix").arg(folder.join("conda-env"));
        conda.args(environment.has_only_own_channels.then_some("--override-channels"));
        conda.args(
            environment.channels.iter().flat_map(|it| ["--channel".into(), expand(it, variables)]),
        );
        // A cache without packages makes the solver list every package as one to fetch.
        conda.env("CONDA_PKGS_DIRS", folder.join("conda-indexes"));
        // The solution must suit any machine with this glibc and architecture, and not only this one.
        conda.env("CONDA_OVERRIDE_GLIBC", format!("2.{glibc}")).env("CONDA_OVERRIDE_CUDA", cuda);
        conda.env(
            "CONDA_OVERRIDE_ARCHSPEC",
            variables.get("CONDA_OVERRIDE_ARCHSPEC").unwrap_or(ARCH),
        );
        if !held.is_empty() {
            // A CONDARC file would do too, but would make micromamba ignore the user's own settings.
            conda.env("CONDA_PINNED_PACKAGES", held.join("&"));
            conda.env("MAMBA_PINNED_PACKAGES", held.join(","));
        }
        // Solvers take turns, so that an index is downloaded once.
        let _turn = fetcher.solver_turn.lock();
        let answer = fetcher.run("create", conda.args(specs).current_dir(fetcher.project))?;

        let reply: Value = serde_json::from_slice(&answer.stdout).unwrap_or_default();
        if let (true, Ok(records)) =
            (answer.succeeded, Vec::<Record>::deserialize(&reply["actions"]["FETCH"]))
        {
            let located = |Record { url, sha256, md5, depends }| {
                let (sha256, md5) =
                    (sha256.as_deref().and_then(Sha256::parse), md5.filter(|it| !it.is_empty()));
                let url = settings.access.with_token(&without_masked_login(&url));
                Ok((Located { sha256, md5, ..Located::at(&url)? }, depends))
            };
            return Ok(Ok(in_installation_order(
                records.into_iter().map(located).collect::<Result<_>>()?,
            )));
        }
        let logged = reply["log_history"].as_array().into_iter().flatten();
        let messages = logged
            .filter(|line| line["level"] == "error" || line["level"] == "critical")
            .map(|line| &line["message"])
            .chain([&reply["message"]])
            .chain(reply["solver_problems"].as_array().into_iter().flatten());
        let longest = messages.filter_map(Value::as_str).max_by_key(|message| message.len());
        Ok(Err(Complaint(longest.unwrap_or(&answer.stderr).into())))
    }

    fn declared_cuda(&self) -> Option<&str> {
        self.environment.cuda.as_deref().or(self.fetcher.variables.get("CONDA_OVERRIDE_CUDA"))
    }

    /// Asks for exactly these packages. Gives also the driver that they need, which is empty if they need none.
    fn ask_for<'p>(
        &'p self,
        packages: &'p [Package],
    ) -> Result<(Result<Vec<Located>, Complaint>, &'p str)> {
        // A spec such as `pytorch::torchvision` brings a channel of its own.
        let spec = |package: &Package| {
            let mut with_channel =
                self.environment.specs.iter().filter_map(|spec| spec.split_once("::"));
            let own = with_channel.find(|(_, spec)| name_in(spec) == conda_parts(&package.file)[0]);
            own.map(|(channel, _)| format!("{channel}::")).unwrap_or_default()
                + &exact_spec(package)
        };
        let (specs, cuda) =
            (Vec::from_iter(packages.iter().map(spec)), self.declared_cuda().unwrap_or_default());
        if let found @ Ok(_) = self.dry_run(&specs, &[], cuda)? {
            return Ok((found, cuda));
        }
        let mut parts = packages.iter().map(|package| conda_parts(&package.file));
        let toolkit = parts.find(|[name, ..]| ["cuda-version", "cudatoolkit"].contains(name));
        let cuda = toolkit.map_or(ANY_CUDA, |[_, version, _]| version);
        Ok((self.dry_run(&specs, &[], cuda)?, cuda))
    }

    /// Keeps the `earlier` packages where it can, also those that were pinned for a GPU.
    pub(super) fn solve(&self, earlier: &[Package]) -> Result<Vec<Located>> {
        let cuda = match self.declared_cuda() {
            None if !earlier.is_empty() => match self.ask_for(earlier)? {
                (Ok(_), cuda) => cuda,
                (Err(_), _) => "",
            },
            declared => declared.unwrap_or_default(),
        };
        let held = |package: &Package| Held {
            name: conda_parts(&package.file)[0].into(),
            spec: exact_spec(package),
        };
        let remedy = format!("correct the specs, `channels`, `glibc` (2.{}) or `cuda`", self.glibc);
        let specs = &self.environment.specs;
        keeping_versions(
            &Vec::from_iter(earlier.iter().map(held)),
            specs,
            |held| -> Result<_, Unsolved> {
                self.dry_run(specs, held, cuda)?
                    .map_err(|said| said.into_conflict("conda cannot solve it", &remedy))
            },
        )
    }

    /// Where the packages of a whole pin are.
    pub(super) fn locate(&self, packages: &[Package]) -> Result<Vec<Located>> {
        let remedy = "check your channels, use a remote that has this source, or update its pin";
        let found = self
            .ask_for(packages)?
            .0
            .map_err(|said| said.to_error("conda cannot find the pinned packages", remedy))?;
        // The solver may choose the same build in conda's other format. The pinned file is then beside it.
        let beside = |package: &Package| {
            let other = found
                .iter()
                .find(|it| conda_parts(&it.file)[0] == conda_parts(&package.file)[0])?;
            let url = format!("{}/{}", other.url.rsplit_once('/')?.0, package.file);
            Some(Located { file: package.file.clone(), url, sha256: None, md5: None })
        };
        Ok(packages.iter().filter_map(beside).collect())
    }
}
