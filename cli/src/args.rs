use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
use mlb_core::{Confinement, DockerfileCall, Request};

const FOR_DOCKERFILES: &str = "With a Dockerfile as -f";

/// A builder and content-addressed cache for ML builds.
///
/// Each step of mlb.toml is hashed with its inputs and runs in a sandbox. Its output is kept in a
/// local store, and a remote carries it to other machines.
#[derive(Debug, Parser)]
#[command(name = "mlb", version)]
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
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Get the targets from the store or a remote, or else build them
    #[command(visible_aliases = ["realize", "build"])]
    Realise(Realise),
    /// Pin every source in mlb.lock, for each combination of the params' choices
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
    Export(Export),
    /// Move, count, check and remove cached results
    #[command(subcommand)]
    Cache(Cache),
    /// Make keys for signing results
    #[command(subcommand)]
    Key(KeyCommand),
    /// Print what a step wrote to stdout and stderr
    Log {
        /// The step
        target: String,
        #[command(flatten)]
        recipe: RecipeArgs,
    },
    /// Write an mlb.toml from pyproject.toml, setup.py, requirements.txt, environment.yml or a Dockerfile
    Init {
        /// The project's folder
        #[arg(value_name = "DIR", default_value = ".")]
        folder: PathBuf,
    },
    /// Print the JSON Schema of mlb.toml, for editors and linters
    Schema,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Cache {
    /// Upload the targets and all that they depend on, as far as the store has it
    Push(Targets),
    /// Download the targets and all that they depend on, as far as a remote has it
    Pull(Targets),
    /// Serve the caches of ccache and Bazel on loopback, to builds outside mlb
    Serve(Serve),
    /// Count what the store holds, or with --remote what that holds
    Stats,
    /// Check every byte in the store, or with --remote on that
    Verify {
        /// Mend or remove what is damaged
        #[arg(long)]
        repair: bool,
    },
    /// Remove the least recently used results from the store, or with --remote from that
    Gc(Gc),
    /// Keep the targets and all that they depend on from gc, in the store or with --remote on that
    Pin(Pin),
    /// Undo `pin`
    Unpin(Pin),
    /// Remove the targets' results from the store, or with --remote from that
    Evict(Targets),
}

#[derive(Debug, Subcommand)]
pub(crate) enum KeyCommand {
    /// Write a secret key to a new file, and print its public key
    Generate { file: PathBuf },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Serve {
    /// The port on 127.0.0.1 [default: a free one]
    #[arg(long, value_name = "N", default_value = "0", hide_default_value = true)]
    pub(crate) port: u16,

    /// Builds share entries under one name, so give each toolchain its own
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub(crate) scope: String,

    /// Keep each of the two caches under this size [default: 20G in the store, and no limit on a remote]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) max_size: Option<u64>,

    /// Upload new entries
    #[arg(long)]
    pub(crate) push: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Gc {
    /// Keep no more than this, such as 50G [default, for the store: $MLB_MAX_SIZE]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) max_size: Option<u64>,

    /// Remove what has not been used for this long, such as 30d
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) max_age: Option<Duration>,

    /// On a remote, how long an object stays condemned before it is deleted
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "24h")]
    pub(crate) grace: Duration,

    /// Treat pinned sources like other results, though upstream may no longer have them
    #[arg(long)]
    pub(crate) sources: bool,

    /// Say what would be removed, and remove nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Pin {
    #[command(flatten)]
    pub(crate) targets: Targets,

    /// The pin's name, such as a release's [default: each target's own, which the next pin replaces]
    #[arg(long)]
    pub(crate) name: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct RecipeArgs {
    /// A recipe or a Dockerfile [default: the nearest mlb.toml upwards]
    #[arg(short, long, value_name = "FILE")]
    pub(crate) file: Option<PathBuf>,

    /// Set a param, or a Dockerfile's ARG
    #[arg(short, long = "param", value_name = "NAME=VALUE", value_parser = assignment)]
    pub(crate) params: Vec<(String, String)>,

    /// The folder that COPY reads from [default: the Dockerfile's]
    #[arg(long, value_name = "DIR", help_heading = FOR_DOCKERFILES)]
    context: Option<PathBuf>,

    /// The stage to build [default: the last]
    #[arg(long, visible_alias = "target", value_name = "NAME", help_heading = FOR_DOCKERFILES)]
    stage: Option<String>,

    /// Take another image wherever the Dockerfile names this one
    #[arg(long = "base", value_name = "NAME=IMAGE", value_parser = stand_in, help_heading = FOR_DOCKERFILES)]
    bases: Vec<(String, String)>,

    /// A secret for RUN --mount=type=secret: id=ID,src=FILE or id=ID,env=VARIABLE
    #[arg(long = "secret", value_name = "SPEC", value_parser = secret, help_heading = FOR_DOCKERFILES)]
    secrets: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Sandbox {
    /// Namespaces where they are allowed, and otherwise none
    Auto,
    Namespaces,
    /// Steps see the host's files and network
    None,
}

/// How steps run.
#[derive(Debug, clap::Args)]
pub(crate) struct Building {
    /// Run this many steps at once [default: one for each core]
    #[arg(short, long, value_name = "N")]
    pub(crate) jobs: Option<NonZero<u32>>,

    /// How steps are kept apart from the host
    #[arg(long, value_name = "MODE", env = "MLB_SANDBOX", default_value = "auto")]
    pub(crate) sandbox: Sandbox,

    /// Upload each result as soon as it exists
    #[arg(long)]
    pub(crate) push: bool,

    /// Fail if a step would have to be built
    #[arg(long)]
    pub(crate) no_build: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Export {
    /// A step or source [default: the recipe's, if it has only one]
    pub(crate) target: Option<String>,

    /// FILE.tar.zst, oci:DIR[:TAG], docker-archive:FILE[:NAME] or docker://NAME
    #[arg(long, value_name = "WHERE")]
    pub(crate) to: String,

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

    /// Run the targets again, and report whether their outputs differ
    #[arg(long, conflicts_with = "no_build")]
    pub(crate) rebuild: bool,

    /// Resolve this source again, or have this network step run afresh everywhere
    #[arg(long, value_name = "NAME")]
    pub(crate) update: Vec<String>,

    #[command(flatten)]
    pub(crate) policy: LockPolicy,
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
    /// `None` if the call has no flag for a Dockerfile.
    pub(crate) fn dockerfile_call(&self) -> Option<DockerfileCall> {
        let Self { context, stage, bases, secrets, .. } = self;
        let is_given =
            context.is_some() || stage.is_some() || !bases.is_empty() || !secrets.is_empty();
        is_given.then(|| DockerfileCall {
            context: context.clone(),
            stage: stage.clone(),
            bases: bases.clone(),
            secrets: secrets.clone(),
        })
    }

    pub(crate) fn request(&self) -> Request {
        Request { params: self.params.clone(), ..Request::default() }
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

pub(crate) fn size(text: &str) -> Result<u64, &'static str> {
    mlb_core::parse_size(text.trim()).ok_or("write a size like 500M or 50G")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    mlb_core::parse_duration(text.trim()).ok_or("write a time like 90m, 24h or 30d")
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.trim().into(), value.into()))
}

/// A path in a call starts at the caller's folder.
fn absolute(path: &str) -> String {
    let is_whole = path.starts_with("~/");
    let absolute = std::path::absolute(path).ok().filter(|_| !is_whole);
    absolute.map_or(path.into(), |path| path.to_string_lossy().into_owned())
}

fn stand_in(text: &str) -> Result<(String, String), &'static str> {
    let (name, image) = assignment(text).map_err(|_| "write it as NAME=IMAGE")?;
    Ok(match image.split_once(':') {
        Some((form @ ("oci" | "docker-archive"), path)) => {
            (name, format!("{form}:{}", absolute(path)))
        }
        _ => (name, image),
    })
}

/// As `docker build` takes it. Gives the id, and a variable's name or a file's path.
fn secret(text: &str) -> Result<(String, String), &'static str> {
    const FORM: &str = "write it as id=ID,src=FILE or id=ID,env=VARIABLE";
    let (mut id, mut source, mut is_variable) = (None, None, false);
    for option in text.split(',') {
        match option.split_once('=').ok_or(FORM)? {
            ("id", value) => id = Some(value),
            ("type", kind @ ("env" | "file")) => is_variable = kind == "env",
            ("env", name) => (source, is_variable) = (Some(name), true),
            ("src" | "source", path) => source = Some(path),
            _ => return Err(FORM),
        }
    }
    let id = id.ok_or(FORM)?;
    is_variable |= source.is_none() && std::env::var_os(id).is_some();
    let source = source.unwrap_or(id);
    Ok((id.into(), if is_variable { source.into() } else { absolute(source) }))
}

fn axis(text: &str) -> Result<(String, Vec<String>), &'static str> {
    const FORM: &str = "write it as NAME=A,B, with no empty value";
    let (name, values) = assignment(text).map_err(|_| FORM)?;
    let values: Vec<String> = values.split(',').map(|value| value.trim().into()).collect();
    if values.iter().any(String::is_empty) { Err(FORM) } else { Ok((name, values)) }
}
