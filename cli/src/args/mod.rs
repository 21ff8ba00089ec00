//! The command line. Doc comments on commands and flags are the text of `--help`.

mod cache;
mod docker;
mod examples;
mod values;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use mlb_core::{Confinement, DockerfileCall, Request};

pub(crate) use self::cache::{Cache, Gc, Pin, Serve};
pub(crate) use self::values::size;
use self::values::{assignment, axis, base_image, secret};

const FOR_DOCKERFILES: &str = "With a Dockerfile as -f";

/// A builder and content-addressed cache for ML builds.
///
/// Each step of mlb.toml is hashed with its inputs and runs in a sandbox. Its output is kept in a
/// local store, and a remote carries it to other machines.
#[derive(Debug, Parser)]
#[command(name = "mlb", version, after_help = examples::MLB)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,

    /// The local store [default: $MLB_STORE, or else $XDG_CACHE_HOME/mlb]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Common options")]
    pub(crate) store: Option<PathBuf>,

    /// s3://, gs://, a folder, or read-only http(s)://; repeat it in look-up order [default: $MLB_REMOTES]
    #[arg(long = "remote", global = true, value_name = "URL", help_heading = "Common options")]
    pub(crate) remotes: Vec<String>,

    /// Print one JSON object on stdout, on failure too
    #[arg(long, global = true, help_heading = "Common options")]
    pub(crate) json: bool,

    /// Show only warnings and failures
    #[arg(short, long, global = true, conflicts_with = "verbose", help_heading = "Common options")]
    quiet: bool,

    /// Show all that steps print as they run, and every file that differs
    #[arg(short, long, global = true, help_heading = "Common options")]
    verbose: bool,

    /// The `ONBUILD` triggers of base images, as far as this call has found them by running.
    #[arg(skip)]
    pub(crate) found_triggers: BTreeMap<String, Vec<String>>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Write an mlb.toml from pyproject.toml, setup.py, requirements.txt, environment.yml or a Dockerfile
    #[command(after_help = examples::INIT)]
    Init {
        /// The project's folder
        #[arg(value_name = "DIR", default_value = ".")]
        folder: PathBuf,
        /// Build with this machine's Python, compilers and CUDA, and not with pinned ones
        #[arg(long)]
        host_tools: bool,
    },
    /// Get the targets from the store or a remote, or else build them
    #[command(visible_aliases = ["realize", "build"], after_help = examples::REALISE)]
    Realise(Realise),
    /// Make a .venv for your editor and your shell, with your projects installed as editable
    #[command(after_help = examples::DEVELOP)]
    Develop(Develop),
    /// Say why each step would run, or why it did
    #[command(after_help = examples::EXPLAIN)]
    Explain(Explain),
    /// Show the steps, their inputs, and which are cached
    #[command(after_help = examples::GRAPH)]
    Graph(Graph),
    /// Print the entries of a matrix that still need building, as a GitHub Actions matrix
    #[command(after_help = examples::MATRIX)]
    Matrix(Targets),
    /// What a cluster runs on a node
    #[command(hide = true)]
    Job(Job),
    /// Run a command with a target at its place, and with your folder, home, variables, network and GPUs
    #[command(after_help = examples::RUN)]
    Run(Run),
    /// Open a shell in a step's sandbox, or in what its last failure left
    #[command(after_help = examples::SHELL)]
    Shell(Shell),
    /// Pin every source in mlb.lock, for each combination of the params' choices
    #[command(after_help = examples::LOCK)]
    Lock {
        /// Resolve these sources again, and have these network steps run afresh everywhere [default: all]
        #[arg(long, value_name = "NAME", num_args = 0..)]
        update: Option<Vec<String>>,
        #[command(flatten)]
        policy: LockPolicy,
        #[command(flatten)]
        recipe: RecipeArgs,
    },
    /// Write a target, with its root and what it needs at run time, as a tarball or an image
    #[command(after_help = examples::EXPORT)]
    Export(Export),
    /// Move, count, check and remove cached results
    #[command(subcommand, after_help = examples::CACHE)]
    Cache(Cache),
    /// Make keys for signing results
    #[command(subcommand, after_help = examples::KEY)]
    Key(KeyCommand),
    /// Print what a step wrote to stdout and stderr
    #[command(after_help = examples::LOG)]
    Log {
        /// The step
        target: String,
        #[command(flatten)]
        recipe: RecipeArgs,
    },
    /// Try out the sandbox, the store and each remote, and say how to mend what fails
    #[command(after_help = examples::DOCTOR)]
    Doctor(RecipeArgs),
    /// Print the script that completes mlb's commands and flags in a shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
    /// Print the JSON Schema of mlb.toml, for editors and linters
    #[command(after_help = examples::SCHEMA)]
    Schema,
    /// Write the man pages to a folder
    #[command(after_help = examples::MAN)]
    Man {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

/// What the cluster has given this job. A number that is not known is 0.
#[derive(Debug, clap::Args)]
pub(crate) struct Job {
    #[arg(long)]
    pub(crate) node: String,
    #[arg(long)]
    pub(crate) cpus: u32,
    #[arg(long)]
    pub(crate) mebibytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Executor {
    /// This machine
    Local,
    /// Jobs on a Slurm cluster, which share only a remote with this machine
    Slurm,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum GraphFormat {
    Tree,
    Dot,
    Mermaid,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Develop {
    /// An environment [default: the recipe's last step with `install`]
    pub(crate) target: Option<String>,

    /// The folder to make it in [default: .venv beside the recipe]
    #[arg(long, value_name = "DIR")]
    pub(crate) to: Option<PathBuf>,

    /// Do not add the package in the recipe's folder to an environment that lacks it
    #[arg(long)]
    pub(crate) no_project: bool,

    /// Check every file even if the recipe gives nothing new, and restore those that are missing
    #[arg(long)]
    pub(crate) repair: bool,

    #[command(flatten)]
    pub(crate) building: Building,

    #[command(flatten)]
    pub(crate) recipe: RecipeArgs,

    /// Resolve this source again, or have this network step run afresh everywhere
    #[arg(long, value_name = "NAME")]
    pub(crate) update: Vec<String>,

    #[command(flatten)]
    pub(crate) policy: LockPolicy,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Explain {
    #[command(flatten)]
    pub(crate) targets: Targets,

    /// Also list what each cached step used of the host, with the packages and their versions
    #[arg(long)]
    pub(crate) host: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Graph {
    #[command(flatten)]
    pub(crate) targets: Targets,

    /// A tree as text, or the language of Graphviz or Mermaid
    #[arg(long, default_value = "tree")]
    pub(crate) format: GraphFormat,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Run {
    /// A step or source [default: the recipe's, if it has only one]
    pub(crate) target: Option<String>,

    /// A program and its arguments
    #[arg(last = true, required = true)]
    pub(crate) command: Vec<String>,

    #[command(flatten)]
    pub(crate) building: Building,

    #[command(flatten)]
    pub(crate) recipe: RecipeArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Shell {
    /// A step, or NAME:LINE for a RUN of a Dockerfile [default, with --failed: the one that failed last]
    #[arg(required_unless_present = "failed")]
    pub(crate) step: Option<String>,

    /// Enter what its last failure left, with the inputs that it had then
    #[arg(long)]
    pub(crate) failed: bool,

    /// Run this in place of a shell
    #[arg(last = true)]
    pub(crate) command: Vec<String>,

    #[command(flatten)]
    pub(crate) building: Building,

    #[command(flatten)]
    pub(crate) recipe: RecipeArgs,
}

#[derive(Debug, Subcommand)]
pub(crate) enum KeyCommand {
    /// Write a secret key to a new file, and print its public key
    Generate { file: PathBuf },
}

#[derive(Debug, clap::Args)]
pub(crate) struct RecipeArgs {
    /// A recipe or a Dockerfile [default: the nearest mlb.toml upwards]
    #[arg(short, long, value_name = "FILE")]
    pub(crate) file: Option<PathBuf>,

    /// Set a param, or a Dockerfile's ARG
    #[arg(short, long = "param", value_name = "NAME=VALUE", value_parser = assignment)]
    pub(crate) params: Vec<(String, String)>,

    /// Where steps run, and so whose tools and probes are in their keys
    #[arg(long, value_name = "KIND", default_value = "local")]
    pub(crate) executor: Executor,

    /// The folder that COPY reads from [default: the Dockerfile's]
    #[arg(long, value_name = "DIR", help_heading = FOR_DOCKERFILES)]
    context: Option<PathBuf>,

    /// The stage to build [default: the last]
    #[arg(long, visible_alias = "target", value_name = "NAME", help_heading = FOR_DOCKERFILES)]
    stage: Option<String>,

    /// Take another image wherever the Dockerfile names this one
    #[arg(long = "base", value_name = "NAME=IMAGE", value_parser = base_image, help_heading = FOR_DOCKERFILES)]
    bases: Vec<(String, String)>,

    /// A secret for RUN --mount=type=secret: id=ID,src=FILE or id=ID,env=VARIABLE
    #[arg(long = "secret", value_name = "SPEC", value_parser = secret, help_heading = FOR_DOCKERFILES)]
    secrets: Vec<(String, String)>,

    #[command(flatten)]
    docker: docker::DockerFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Sandbox {
    /// Namespaces where they are allowed, and otherwise none
    Auto,
    Namespaces,
    /// Steps see the host's files and network
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Push {
    Optional,
    Required,
}

/// The flags of every command that may run steps.
#[derive(Debug, clap::Args)]
pub(crate) struct Building {
    /// Run this many steps at once [default: one for each core, or 100 jobs on a cluster]
    #[arg(short, long, value_name = "N")]
    pub(crate) jobs: Option<NonZero<u32>>,

    /// How steps are kept apart from the host
    #[arg(long, value_name = "MODE", env = "MLB_SANDBOX", default_value = "auto")]
    pub(crate) sandbox: Sandbox,

    /// Upload each result as soon as it exists; with =required, fail if one stays unpushed
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "optional", hide_possible_values = true)]
    pub(crate) push: Option<Push>,

    /// Build a step even if another runner has claimed it on a remote
    #[arg(long)]
    pub(crate) no_wait: bool,

    /// Start before the inputs are downloaded, and fetch only what is read
    #[arg(long)]
    pub(crate) lazy: bool,

    /// Fail if a step would have to be built
    #[arg(long)]
    pub(crate) no_build: bool,

    /// Run every instruction again, with empty cache mounts, as --rebuild does
    #[arg(long, conflicts_with = "no_build", help_heading = FOR_DOCKERFILES)]
    pub(crate) no_cache: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Compression {
    Gzip,
    Zstd,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Export {
    /// A step or source [default: the recipe's, if it has only one]
    pub(crate) target: Option<String>,

    /// FILE.tar.zst, oci:DIR[:TAG], docker-archive:FILE[:NAME] or docker://NAME
    #[arg(long, value_name = "WHERE")]
    pub(crate) to: String,

    /// How an image's new layers are compressed; zstd is faster, and takes Docker 23 or later
    #[arg(long, value_name = "KIND", default_value = "gzip")]
    pub(crate) compression: Compression,

    /// Cut an image's new layers so that none holds more than this, unless one file does
    #[arg(long, value_name = "SIZE", value_parser = values::size, default_value = "4G")]
    pub(crate) max_layer_size: u64,

    #[command(flatten)]
    pub(crate) recipe: RecipeArgs,

    #[command(flatten)]
    pub(crate) building: Building,

    /// Fail where a source has no pin in mlb.lock, and leave that file as it is
    #[arg(long)]
    pub(crate) locked: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct LockPolicy {
    /// Fail where a source has no pin in mlb.lock, and leave that file as it is
    #[arg(long, conflicts_with = "update")]
    pub(crate) locked: bool,

    /// Use no network: only the store, folder remotes and local sources
    #[arg(long, conflicts_with = "update")]
    pub(crate) offline: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Targets {
    /// Steps or sources [default: the recipe's `default`, or the cached steps that nothing uses]
    #[arg(value_name = "TARGET")]
    pub(crate) names: Vec<String>,

    #[command(flatten)]
    pub(crate) recipe: RecipeArgs,

    /// Take each of these values of a param; several give every combination
    #[arg(long, value_name = "NAME=A,B", value_parser = axis)]
    pub(crate) matrix: Vec<(String, Vec<String>)>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Realise {
    #[command(flatten)]
    pub(crate) targets: Targets,

    #[command(flatten)]
    pub(crate) building: Building,

    /// After a failure, go on with the steps that do not depend on it
    #[arg(short, long)]
    pub(crate) keep_going: bool,

    /// Copy the output to a folder that is new, empty, or was written by mlb
    #[arg(short, long, value_name = "DIR", conflicts_with = "no_download")]
    pub(crate) output: Option<PathBuf>,

    /// Take the steps that an earlier --json lists as given, without their tools, probes or sources
    #[arg(long, value_name = "FILE")]
    pub(crate) from: Vec<PathBuf>,

    /// Say what would be built, and build, download and upload nothing
    #[arg(long)]
    pub(crate) dry_run: bool,

    /// Leave the targets' content on the remote
    #[arg(long)]
    pub(crate) no_download: bool,

    /// Write a page with the graph, a timeline, the hits of each tier and the reasons for misses
    #[arg(long, value_name = "FILE.html")]
    pub(crate) report: Option<PathBuf>,

    /// Run the targets again without folder caches, and list the files in which their outputs differ
    #[arg(long, conflicts_with = "no_build")]
    pub(crate) rebuild: bool,

    /// Resolve this source again, or have this network step run afresh everywhere
    #[arg(long, value_name = "NAME")]
    pub(crate) update: Vec<String>,

    #[command(flatten)]
    pub(crate) policy: LockPolicy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Verbosity {
    Quiet,
    #[default]
    Normal,
    Verbose,
}

impl Args {
    pub(crate) fn verbosity(&self) -> Verbosity {
        match (self.quiet, self.verbose) {
            (true, _) => Verbosity::Quiet,
            (_, true) => Verbosity::Verbose,
            _ => Verbosity::Normal,
        }
    }
}

impl Sandbox {
    pub(crate) fn confinement(self) -> Option<Confinement> {
        match self {
            Self::Auto => None,
            Self::Namespaces => Some(Confinement::Namespaces),
            Self::None => Some(Confinement::None),
        }
    }
}

impl RecipeArgs {
    /// The flags that go with a Dockerfile, or `None` if none of them is given.
    pub(crate) fn dockerfile_call(&self) -> Option<DockerfileCall> {
        let Self { context, stage, bases, secrets, docker, .. } = self;
        let is_given =
            context.is_some() || stage.is_some() || !bases.is_empty() || !secrets.is_empty();
        (is_given || docker.sets_a_field()).then(|| DockerfileCall {
            context: context.clone(),
            stage: stage.clone(),
            bases: bases.clone(),
            secrets: secrets.clone(),
            contexts: docker.contexts.clone(),
            labels: docker.labels.clone(),
            ssh: docker.ssh.clone(),
            is_offline: docker.is_offline(),
        })
    }

    pub(crate) fn request(&self) -> Request {
        Request {
            params: self.params.iter().cloned().chain(self.docker.build_args()).collect(),
            optional_args: self.docker.build_args().map(|(name, _)| name).collect(),
            pull: self.docker.pull,
            ..Request::default()
        }
    }
}

impl Targets {
    pub(crate) fn request(&self) -> Request {
        Request {
            targets: self.names.clone(),
            matrix: self.matrix.clone(),
            ..self.recipe.request()
        }
    }
}
