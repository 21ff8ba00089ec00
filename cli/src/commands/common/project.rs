//! A recipe that has been found and planned, with its store and remotes.

use std::env;
use std::path::{Path, PathBuf};

use mlb_core::{Event, Host, Mode, Options, Plan, Recipe, Report, Request, Slurm, TextFile};
use mlb_store::{Cancel, Remote, Store, Traffic};
use tracing::debug_span;

use super::settings::{Settings, Writes};
use crate::args::{Args, Building, Executor, RecipeArgs, Sandbox};
use crate::error::{CliError, ErrorKind, Result};
use crate::ui::progress::{Progress, show_warnings};
use crate::ui::signals::Interruption;
use crate::ui::style::IN_CI;

const RECIPE: &str = "mlb.toml";

/// A cluster, and the Ctrl-C handler that cancels its jobs. Planning already starts some jobs.
type Cluster = (Slurm, Interruption);

pub(crate) struct Project {
    pub(crate) plan: Plan,
    pub(crate) store: Store,
    pub(crate) remotes: Vec<Remote>,
    pub(crate) max_size: Option<u64>,
    pub(crate) host: Host,
    requires_sandbox: bool,
    /// What `MLB_SANDBOX` says, for the commands that have no `--sandbox`.
    sandbox: Sandbox,
    cluster: Option<Cluster>,
}

impl Project {
    pub(crate) fn open(
        args: &Args,
        recipe: &RecipeArgs,
        request: &Request,
        writes: Writes,
    ) -> Result<Self> {
        Self::of_recipe(args, (parse(recipe)?, recipe.executor), request, writes)
    }

    pub(crate) fn of_recipe(
        args: &Args,
        ((mut parsed, file), executor): ((Recipe, TextFile), Executor),
        request: &Request,
        writes: Writes,
    ) -> Result<Self> {
        let settings = Settings::load(args)?;
        let host = settings.host();
        let planning = debug_span!("plan").entered();
        parsed.found_triggers.clone_from(&args.found_triggers);
        let (mut plan, cluster) = match executor {
            Executor::Local => (plan_here(&parsed, &file, request, &host)?, None),
            Executor::Slurm => plan_on_slurm(&parsed, &file, request, &settings)?,
        };
        drop(planning);
        let writes =
            if cluster.is_some() && writes == Writes::Configured { Writes::Asked } else { writes };
        let remotes = settings.remotes(&plan.sharing, parsed.folder(), writes)?;
        writes.check(&remotes)?;
        let store = settings.store(&plan.sharing)?;
        let folders = remotes.iter().filter_map(Remote::folder).chain([store.root()]);
        for private in folders.chain(host.secret_files.iter().map(PathBuf::as_path)) {
            plan.leave_out(private);
        }
        let requires_sandbox = settings.requires_sandbox(&plan.sharing)?;
        let max_size = settings.max_size()?;
        let sandbox = settings.sandbox()?;
        Ok(Self { plan, store, remotes, max_size, host, requires_sandbox, sandbox, cluster })
    }

    /// For a mode that builds nothing. It must find the same results as a build would.
    pub(crate) fn options_for(&self, mode: Mode) -> Options {
        let sandbox = if self.requires_sandbox { Sandbox::Namespaces } else { self.sandbox };
        Options { confinement: sandbox.confinement(), ..Options::new(mode) }
    }

    pub(crate) fn options(&self, building: &Building) -> Result<Options> {
        let sandbox = match (building.sandbox, self.requires_sandbox) {
            (Sandbox::None, true) => {
                return Err(CliError::usage(
                    "require_sandbox is set, and refuses what --sandbox none would build",
                )
                .hint("drop one of the two"));
            }
            (Sandbox::Auto, true) => Sandbox::Namespaces,
            (chosen, _) => chosen,
        };
        let mode = if building.no_build { Mode::NoBuild } else { Mode::Build };
        Ok(Options {
            jobs: building.jobs,
            keep_going: false,
            rebuild: building.no_cache,
            lazy: building.lazy,
            waits: !building.no_wait,
            confinement: sandbox.confinement(),
            // In CI nobody opens a shell in a failed build, and a reused runner would fill up.
            keep_failed_build: !*IN_CI,
            ..Options::new(mode)
        })
    }

    pub(crate) fn interruption(&self) -> std::io::Result<Interruption> {
        self.cluster.as_ref().map_or_else(Interruption::watch, |(_, watched)| Ok(watched.clone()))
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let messages = self.cluster.iter().map(|(slurm, _)| slurm.traffic());
        self.remotes.iter().map(Remote::traffic).chain(messages).sum()
    }

    pub(crate) fn go_offline(&mut self) {
        self.remotes.retain(|remote| remote.folder().is_some());
    }

    pub(crate) fn realise(
        &self,
        options: &Options,
        cancel: &Cancel,
        progress: &Progress,
    ) -> Report {
        progress
            .during(&options.meters, || self.realise_with(options, cancel, &|it| progress.show(it)))
    }

    /// Like `realise`, for modes that build nothing. It shows only warnings.
    pub(crate) fn realise_quietly(&self, options: &Options) -> Report {
        self.realise_with(options, &Cancel::default(), &show_warnings)
    }

    pub(crate) fn realise_with(
        &self,
        options: &Options,
        cancel: &Cancel,
        on_event: &(dyn Fn(Event) + Sync),
    ) -> Report {
        let Self { plan, store, remotes, host, .. } = self;
        let slurm = self.cluster.as_ref().map(|(slurm, _)| slurm);
        mlb_core::realise(plan, (store, remotes), (host, slurm), options, cancel, on_event)
    }
}

/// The recipe's name for a step: `image:12`, line 12 of a Dockerfile, belongs to the step `image`.
pub(crate) fn definition_of(name: &str) -> String {
    name.split(':').next().unwrap_or(name).into()
}

pub(crate) fn plan_here(
    recipe: &Recipe,
    file: &TextFile,
    request: &Request,
    host: &Host,
) -> Result<Plan> {
    Plan::new(recipe, request, host, None)
        .map_err(|diagnostic| CliError::in_recipe(diagnostic, file))
}

fn plan_on_slurm(
    recipe: &Recipe,
    file: &TextFile,
    request: &Request,
    settings: &Settings,
) -> Result<(Plan, Option<Cluster>)> {
    let host = settings.host();
    let in_recipe = |diagnostic| CliError::in_recipe(diagnostic, file);
    let sharing = Plan::sharing_of(recipe, request, &host).map_err(in_recipe)?;
    let remotes = settings.remotes(&sharing, recipe.folder(), Writes::Asked)?;
    let (variables, interruption) = (settings.for_jobs(&sharing)?, Interruption::watch()?);
    let (config, cancel) = (settings.slurm(&recipe.slurm), interruption.cancel.clone());
    let slurm = Slurm::new(config, &remotes, &host, variables, cancel, show_warnings)
        .map_err(|failure| CliError { kind: ErrorKind::Usage, ..failure.into() })?;
    let plan = Plan::new(recipe, request, &host, Some(&slurm)).map_err(|diagnostic| {
        interruption.signal().map_or_else(|| in_recipe(diagnostic), CliError::interrupted)
    })?;
    Ok((plan, Some((slurm, interruption))))
}

pub(crate) fn parse(recipe: &RecipeArgs) -> Result<(Recipe, TextFile)> {
    let file = TextFile::read(&find_recipe(recipe.file.as_deref())?)?;
    let parsed = match (file.is_dockerfile(), recipe.dockerfile_call()) {
        (true, call) => Recipe::of_dockerfile(&file, &call.unwrap_or_default()),
        (false, None) => Recipe::parse(&file),
        (false, Some(_)) => {
            return Err(CliError::usage(
                "--context, --stage, --base, --secret, --build-context, --label, --ssh and --network go with a Dockerfile as -f",
            )
            .hint("in a recipe they are fields of the step"));
        }
    };
    Ok((parsed.map_err(|diagnostic| CliError::in_recipe(diagnostic, &file))?, file))
}

pub(crate) fn find_recipe(named: Option<&Path>) -> Result<PathBuf> {
    match named {
        Some(folder) if folder.is_dir() => Ok(folder.join(RECIPE)),
        Some(file) => Ok(file.to_owned()),
        None if Path::new(RECIPE).exists() => Ok(RECIPE.into()),
        None => {
            let here = env::current_dir()?;
            let found =
                here.ancestors().map(|folder| folder.join(RECIPE)).find(|file| file.exists());
            found.ok_or_else(|| {
                CliError::usage(format!("there is no {RECIPE} in {} or above it", here.display()))
                    .hint("run `mlb init`, or name a recipe or a Dockerfile with -f")
            })
        }
    }
}
