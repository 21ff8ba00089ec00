//! Finds the recipe, the store and the remotes: flags beat variables, which beat files.

use std::env;
use std::path::{Path, PathBuf};

use mlb_core::{Event, Host, Options, Plan, Recipe, RecipeFile, RemoteEntry, Report, Request};
use mlb_store::cloud::Variables;
use mlb_store::{Cancel, Remote, Store};

use crate::args::{Args, RecipeArgs};
use crate::problem::Problem;

const RECIPE: &str = "mlb.toml";

/// Which remotes a command may write to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Writes {
    None,
    /// Those with `push = true`.
    Configured,
    /// All but those with `push = false`.
    Asked,
}

pub(crate) struct Project {
    pub(crate) plan: Plan,
    pub(crate) store: Store,
    pub(crate) remotes: Vec<Remote>,
    host: Host,
}

impl Project {
    pub(crate) fn open(
        args: &Args,
        recipe: &RecipeArgs,
        request: &Request,
        writes: Writes,
    ) -> Result<Self, Problem> {
        let file = RecipeFile::read(&find_recipe(recipe.file.as_deref())?)?;
        let variables = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        // This name still leads to the running binary after an upgrade has replaced its file.
        let host =
            Host { env: Variables(variables.collect()), executable: "/proc/self/exe".into() };

        let planned = Recipe::parse(&file).and_then(|recipe| {
            Ok((Plan::new(&recipe, request, &host)?, recipe.folder().to_owned()))
        });
        let (mut plan, folder) = planned.map_err(|mistake| Problem::in_recipe(mistake, &file))?;

        let remotes = remotes(args, &plan.remotes, &folder, writes)?;
        if writes == Writes::Asked && !remotes.iter().any(Remote::is_writable) {
            return Err(Problem::in_call(
                "there is no remote to push to; name one with --remote or MLB_REMOTES",
            ));
        }
        let store = open_store(args)?;
        for written in remotes.iter().map(Remote::folder).chain([store.root()]) {
            plan.leave_out(&mlb_store::resolve(written)?);
        }
        Ok(Self { plan, store, remotes, host })
    }

    pub(crate) fn realise(
        &self,
        options: &Options,
        cancel: &Cancel,
        on_event: fn(Event),
    ) -> Report {
        mlb_core::realise(
            &self.plan,
            &self.store,
            &self.remotes,
            &self.host,
            options,
            cancel,
            &on_event,
        )
    }
}

fn find_recipe(named: Option<&Path>) -> Result<PathBuf, Problem> {
    match named {
        Some(folder) if folder.is_dir() => Ok(folder.join(RECIPE)),
        Some(file) => Ok(file.to_owned()),
        None if Path::new(RECIPE).exists() => Ok(RECIPE.into()),
        None => {
            let here = env::current_dir()?;
            let found =
                here.ancestors().map(|folder| folder.join(RECIPE)).find(|file| file.exists());
            found.ok_or_else(|| {
                Problem::in_call(format!(
                    "there is no {RECIPE} in {} or above it; write one, or name one with -f",
                    here.display()
                ))
            })
        }
    }
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub(crate) fn open_store(args: &Args) -> Result<Store, Problem> {
    let cache = || {
        path_variable("XDG_CACHE_HOME")
            .filter(|path| path.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".cache")))
    };
    let root = args
        .store
        .clone()
        .or_else(|| path_variable("MLB_STORE"))
        .or_else(|| Some(cache()?.join("mlb")));
    let root = root.ok_or_else(|| {
        Problem::in_call(
            "there is no home folder for the store; name a folder with --store or MLB_STORE",
        )
    })?;
    Store::open(&root).map_err(|error| match error {
        mlb_store::Error::Io(error) => Problem::failed(format!(
            "cannot open the store: {error}; name another with --store or MLB_STORE"
        )),
        other => other.into(),
    })
}

/// Commas and line breaks separate addresses. So do spaces, except inside the name of a folder.
fn split_addresses(list: &str) -> Vec<String> {
    let mut addresses = Vec::new();
    for part in list.split([',', '\n']).map(str::trim) {
        if part.split_whitespace().all(|word| word.starts_with('/') || word.contains("://")) {
            addresses.extend(part.split_whitespace().map(String::from));
        } else {
            addresses.push(part.into());
        }
    }
    addresses
}

fn remotes(
    args: &Args,
    of_recipe: &[RemoteEntry],
    project: &Path,
    writes: Writes,
) -> Result<Vec<Remote>, Problem> {
    let named = match args.remotes.as_slice() {
        [] => split_addresses(&env::var("MLB_REMOTES").unwrap_or_default()),
        flags => flags.to_vec(),
    };
    let named: Vec<_> = named.into_iter().map(|url| RemoteEntry { url, push: None }).collect();
    let (entries, base) =
        if named.is_empty() { (of_recipe, project) } else { (named.as_slice(), Path::new(".")) };
    let open = |entry: &RemoteEntry| {
        let writable = writes != Writes::None && entry.push.unwrap_or(writes == Writes::Asked);
        Ok(Remote::new(&entry.url, base, writable)?)
    };
    entries.iter().map(open).collect()
}
