use mlb_core::{Check, Health, Request, Sharing};
use mlb_store::{Remote, Store, redact};
use serde_json::{Value, json};

use crate::args::{Args, RecipeArgs};
use crate::error::CliError;
use crate::json::Reply;
use crate::project;
use crate::settings::{Settings, Writes};
use crate::style::{Ink, STDOUT};
use crate::terminal::{bytes, print};

/// One env with a GPU framework takes about this much.
const LOW_SPACE: u64 = 5_000_000_000;

pub(super) fn doctor(args: &Args, recipe: &RecipeArgs, reply: &mut Reply) -> Result<(), CliError> {
    let settings = Settings::load(args)?;
    let mut checks = Vec::new();
    let mut add = |check: Check| {
        if !args.json {
            show(&check);
        }
        checks.push(check);
    };
    let (mut sharing, mut folder) = (Sharing::default(), ".".into());
    if recipe.file.is_some() || project::find_recipe(None).is_ok() {
        let request = Request { all_sources: true, ..recipe.request() };
        match project::plan(recipe, &request, &settings.host()) {
            Ok((plan, own)) => {
                add(Check::good("recipe", "it has no mistake"));
                (sharing, folder) = (plan.sharing, own);
            }
            Err(error) => add(broken("recipe", &error.message)),
        }
    }
    match settings.store(&sharing) {
        Ok(store) => {
            let check = check_store(&store);
            let is_usable = check.health != Health::Broken;
            add(check);
            if is_usable {
                let requires_sandbox = settings.requires_sandbox(&sharing)?;
                mlb_core::check_sandbox(&store, &settings.host(), requires_sandbox)
                    .into_iter()
                    .for_each(&mut add);
            }
        }
        Err(error) => add(broken("store", &error.message)),
    }
    match settings.remotes(&sharing, &folder, Writes::Configured) {
        Ok(remotes) if remotes.is_empty() => {
            add(Check::good("remote", "none is set, so results stay on this machine"))
        }
        Ok(remotes) => remotes.iter().map(check_remote).for_each(&mut add),
        Err(error) => add(broken("remote", &error.message)),
    }

    let as_json = |check: &Check| json!({"name": check.name, "status": word(check.health).0, "finding": check.finding, "remedy": check.remedy});
    reply.set("checks", checks.iter().map(as_json).collect::<Value>());
    let failed: Vec<_> = checks
        .iter()
        .filter(|check| check.health == Health::Broken)
        .map(|check| &*check.name)
        .collect();
    if failed.is_empty() {
        Ok(())
    } else {
        Err(CliError::failed(format!("these need mending: {}", failed.join(", "))))
    }
}

/// mlb's errors end in their remedy.
fn from_error(name: &str, health: Health, message: &str, otherwise: &str) -> Check {
    let message = redact(message);
    let (finding, remedy) = message.rsplit_once("; ").unwrap_or((&message, otherwise));
    Check::bad(name, health, finding, remedy)
}

fn broken(name: &str, message: &str) -> Check {
    from_error(name, Health::Broken, message, "correct that")
}

fn check_store(store: &Store) -> Check {
    let place = store.root().display();
    let elsewhere = "name a folder on a local disk with --store or MLB_STORE";
    match store.try_out() {
        Ok(free) if free < LOW_SPACE => Check::bad(
            "store",
            Health::Limited,
            format!("{place} has only {} free", bytes(free)),
            format!("run `mlb cache gc --max-size SIZE`, or {elsewhere}"),
        ),
        Ok(free) => Check::good("store", format!("{place} works, and has {} free", bytes(free))),
        Err(error) => Check::bad(
            "store",
            Health::Broken,
            format!("{place} cannot be used: {error}"),
            elsewhere,
        ),
    }
}

fn check_remote(remote: &Remote) -> Check {
    let (name, started) = (remote.name(), std::time::Instant::now());
    if remote.folder().is_some_and(|folder| !folder.exists()) {
        return Check::bad(
            "remote",
            Health::Limited,
            format!("{name} does not exist"),
            "mount it, or create it with a first push",
        );
    }
    let has_results = match remote.try_reading() {
        Ok(has_results) => has_results,
        Err(error) => {
            return from_error(
                "remote",
                Health::Broken,
                &error.to_string(),
                "check its address, the network and the credentials",
            );
        }
    };
    let empty = if has_results { "" } else { ", though nothing was pushed to it yet" };
    let read = format!("{name} answers in {} ms{empty}", started.elapsed().as_millis());
    match remote.try_writing() {
        None => Check::good("remote", format!("{read}; it is only for reading")),
        Some(Ok(())) => Check::good("remote", format!("{read}; it can be written to")),
        Some(Err(error)) => {
            let health =
                if remote.is_writable() || !has_results { Health::Broken } else { Health::Limited };
            from_error(
                "remote",
                health,
                &error.to_string(),
                "allow writing, or give it push = false",
            )
        }
    }
}

fn word(health: Health) -> (&'static str, Ink) {
    match health {
        Health::Good => ("ok", Ink::Good),
        Health::Limited => ("limited", Ink::Warning),
        Health::Broken => ("broken", Ink::Bad),
    }
}

fn show(check: &Check) {
    let (word, ink) = word(check.health);
    print(format_args!(
        "{} {:10}  {}",
        STDOUT.paint(ink, format_args!("{word:>7}")),
        check.name,
        check.finding
    ));
    for (number, line) in check.remedy.iter().flat_map(|remedy| remedy.lines()).enumerate() {
        print(format_args!("{:>18}  {line}", if number == 0 { "remedy:" } else { "" }));
    }
}
