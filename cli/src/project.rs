//! A recipe that has been found and planned, with its store and remotes.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_core::{Event, Host, Mode, Options, Plan, Recipe, RecipeFile, Report, Request, Slurm};
use mlb_store::{Cancel, Remote, Store, Traffic};

use crate::args::{Args, Building, Executor, RecipeArgs, Sandbox};
use crate::error::CliError;
use crate::settings::{Settings, Writes};
use crate::signals::Interruption;

const RECIPE: &str = "mlb.toml";

/// With what stops its jobs, which begin while the plan is made.
type Cluster = (Arc<Slurm>, Interruption);

pub(crate) struct Project {
    pub(crate) plan: Plan,
    pub(crate) store: Store,
    pub(crate) remotes: Vec<Remote>,
    pub(crate) max_size: Option<u64>,
    pub(crate) host: Host,
    requires_sandbox: bool,
    cluster: Option<Cluster>,
}

impl Project {
    pub(crate) fn open(
        args: &Args,
        recipe: &RecipeArgs,
        request: &Request,
        writes: Writes,
    ) -> Result<Self, CliError> {
        let settings = Settings::load(args)?;
        let host = settings.host();
        let (mut plan, folder, cluster) = match recipe.executor {
            Executor::Local => {
                plan(recipe, request, &host).map(|(plan, folder)| (plan, folder, None))
            }
            Executor::Slurm => plan_on_slurm(recipe, request, &settings)
                .map(|(plan, folder, cluster)| (plan, folder, Some(cluster))),
        }?;
        let writes =
            if cluster.is_some() && writes == Writes::Configured { Writes::Asked } else { writes };
        let remotes = settings.remotes(&plan.sharing, &folder, writes)?;
        if writes == Writes::Asked && !remotes.iter().any(Remote::is_writable) {
            return Err(CliError::nowhere_to_push());
        }
        let store = settings.store(&plan.sharing)?;
        for private in remotes
            .iter()
            .filter_map(Remote::folder)
            .chain([store.root()])
            .chain(host.secret_files.iter().map(PathBuf::as_path))
        {
            plan.leave_out(private);
        }
        let requires_sandbox = settings.requires_sandbox(&plan.sharing)?;
        Ok(Self {
            plan,
            store,
            remotes,
            max_size: settings.max_size()?,
            host,
            requires_sandbox,
            cluster,
        })
    }

    pub(crate) fn options(&self, building: &Building) -> Result<Options, CliError> {
        let sandbox = match (building.sandbox, self.requires_sandbox) {
            (Sandbox::None, true) => {
                return Err(CliError::in_call(
                    "require_sandbox is set, and refuses what --sandbox none would build; drop one of the two",
                ));
            }
            (Sandbox::Auto, true) => Sandbox::Namespaces,
            (chosen, _) => chosen,
        };
        let mode = if building.no_build { Mode::NoBuild } else { Mode::Build };
        Ok(Options {
            jobs: building.jobs,
            keep_going: false,
            confinement: sandbox.confinement(),
            // Nobody will look, and a runner that lives on would fill up.
            keep_failed_build: !*crate::ci::IS_ACTIVE,
            ..Options::new(mode)
        })
    }

    pub(crate) fn interruption(&self) -> std::io::Result<Interruption> {
        self.cluster
            .as_ref()
            .map_or_else(Interruption::watch, |(_, interruption)| Ok(interruption.clone()))
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let letters = self.cluster.iter().map(|(slurm, _)| slurm.traffic());
        self.remotes.iter().map(Remote::traffic).chain(letters).sum()
    }

    pub(crate) fn go_offline(&mut self) {
        self.remotes.retain(|remote| remote.folder().is_some());
    }

    pub(crate) fn realise(
        &self,
        options: &Options,
        cancel: &Cancel,
        on_event: &(dyn Fn(Event) + Sync),
    ) -> Report {
        mlb_core::realise(
            &self.plan,
            &self.store,
            &self.remotes,
            &self.host,
            options,
            cancel,
            on_event,
        )
    }
}

/// `image:12` is a part of the step `image`.
pub(crate) fn definition_of(name: &str) -> String {
    name.split(':').next().unwrap_or(name).into()
}

/// With the recipe's folder.
pub(crate) fn plan(
    recipe: &RecipeArgs,
    request: &Request,
    host: &Host,
) -> Result<(Plan, PathBuf), CliError> {
    let (parsed, file) = parse(recipe)?;
    let plan = Plan::new(&parsed, request, host)
        .map_err(|diagnostic| CliError::in_recipe(diagnostic, &file))?;
    Ok((plan, parsed.folder().to_owned()))
}

fn plan_on_slurm(
    recipe: &RecipeArgs,
    request: &Request,
    settings: &Settings,
) -> Result<(Plan, PathBuf, Cluster), CliError> {
    let ((parsed, file), host) = (parse(recipe)?, settings.host());
    let in_recipe = |diagnostic| CliError::in_recipe(diagnostic, &file);
    let sharing = Plan::sharing_of(&parsed, request, &host).map_err(in_recipe)?;
    let remotes = settings.remotes(&sharing, parsed.folder(), Writes::Asked)?;
    let (variables, interruption) = (settings.for_jobs(&sharing)?, Interruption::watch()?);
    let slurm = Slurm::new(
        settings.slurm(&parsed.slurm),
        &remotes,
        &host,
        variables,
        interruption.cancel.clone(),
        crate::progress::show_warnings,
    );
    let slurm = Arc::new(slurm.map_err(|failure| CliError::in_call(failure.message))?);
    let plan = Plan::on_slurm(&parsed, request, &host, slurm.clone()).map_err(|diagnostic| {
        interruption.signal().map_or_else(|| in_recipe(diagnostic), CliError::interrupted)
    })?;
    Ok((plan, parsed.folder().to_owned(), (slurm, interruption)))
}

fn parse(recipe: &RecipeArgs) -> Result<(Recipe, RecipeFile), CliError> {
    let file = RecipeFile::read(&find_recipe(recipe.file.as_deref())?)?;
    let parsed = match (file.is_dockerfile(), recipe.dockerfile_call()) {
        (true, call) => Recipe::of_dockerfile(&file, &call.unwrap_or_default()),
        (false, None) => Recipe::parse(&file),
        (false, Some(_)) => {
            return Err(CliError::in_call(
                "--context, --stage, --base and --secret go with a Dockerfile as -f; in a recipe they are keys of the step",
            ));
        }
    };
    Ok((parsed.map_err(|diagnostic| CliError::in_recipe(diagnostic, &file))?, file))
}

pub(crate) fn find_recipe(named: Option<&Path>) -> Result<PathBuf, CliError> {
    match named {
        Some(folder) if folder.is_dir() => Ok(folder.join(RECIPE)),
        Some(file) => Ok(file.to_owned()),
        None if Path::new(RECIPE).exists() => Ok(RECIPE.into()),
        None => {
            let here = env::current_dir()?;
            let found =
                here.ancestors().map(|folder| folder.join(RECIPE)).find(|file| file.exists());
            found.ok_or_else(|| {
                CliError::in_call(format!(
                    "there is no {RECIPE} in {} or above it; run `mlb init`, or name a recipe or a Dockerfile with -f",
                    here.display()
                ))
            })
        }
    }
}
