//! The facts of a Dockerfile's instruction. As in BuildKit, they are only what shapes its files:
//! a `RUN` does not depend on a label, nor a `COPY` on a file that it does not take.

use std::collections::BTreeMap;
use std::path::Path;

use mlb_fetchers::PathPattern;
use mlb_store::{Derivation, FileId, Node as Entry, Output, PlacedTree, TreeId};

use super::Listings;
use super::fact::{Fact, with_detail};
use crate::dockerfile::action::{Action, Item, RunMount};
use crate::dockerfile::select::select;
use crate::error::Failure;
use crate::plan::instruction::{DOCKERIGNORE, Part, Reading};
use crate::plan::{Node, NodeId, Work};
use crate::sandbox::Access;

/// An instruction's output has no image config until the stage ends. Till then the config has only
/// this member, which holds the digest from [`history`].
const HISTORY: &str = "mlb history";

/// A digest of the instructions up to and including this one. BuildKit runs everything below a changed
/// instruction again, even where that left the same files, and people rely on it to renew downloads.
pub(crate) fn history(
    facts: &Derivation,
    action: &Action,
    base: Option<&PlacedTree>,
) -> BTreeMap<String, String> {
    let digest = match action {
        // What ENV or USER sets is already in the key of each `RUN` that sees it.
        Action::Configure(_) => base.and_then(history_of).cloned(),
        Action::Run(_) => Some(format!("\"{}\"", facts.key())),
        // What COPY takes is in its output, so the stage that it came from does not count.
        _ => Some(format!(
            "\"{}\"",
            Fact::partition(facts, &[Fact::Files, Fact::Dockerignore]).1.key()
        )),
    };
    digest.map(|json| (HISTORY.into(), json)).into_iter().collect()
}

fn history_of(tree: &PlacedTree) -> Option<&String> {
    tree.image_config.as_ref()?.get(HISTORY)
}

pub(super) fn describe_base(base: &PlacedTree) -> String {
    history_of(base)
        .map_or(base.tree.to_string(), |history| format!("{} after {history}", base.tree))
}

pub(super) fn files_fact(pattern: &str, position: usize) -> String {
    with_detail(Fact::Files.of(pattern), position)
}

pub(super) fn add<'o>(
    facts: &mut Derivation,
    (part, action): (&Part, &Action),
    nodes: &[Node],
    output_of: impl Fn(NodeId) -> &'o Output,
    listings: &Listings,
) -> Result<(), Failure> {
    for (position, (origin, pattern)) in action.reads().into_iter().enumerate() {
        let reading = &part.origins[origin];
        let tree = output_of(reading.node).own.tree;
        // Only the user's own files are sure to be here. Any other tree counts as a whole.
        let digest = match nodes[reading.node].work {
            Work::Path(_) => selection(listings, tree, reading, &pattern)?.to_string(),
            _ => format!("{tree} {}", reading.context_at.as_deref().unwrap_or("-")),
        };
        if let Some(ignore) = &reading.own_ignore {
            facts.set(Fact::Dockerignore, FileId::of(ignore.as_bytes()));
        }
        facts.set(files_fact(&pattern, position), format!("{} {digest}", origin.kind()));
    }
    match action {
        Action::Configure(config) => {
            for (member, json) in config.members() {
                facts.set(Fact::Config.of(member), json);
            }
            facts.set(Fact::GivesConfig, part.is_last);
        }
        Action::MakeFolder { path, user } => {
            facts.set(Fact::Workdir, path);
            facts.set(Fact::User, user);
        }
        Action::Copy(copy) => {
            facts.set(Fact::Destination, &copy.destination);
            facts.set(Fact::Owner, copy.owner.as_deref().unwrap_or_default());
            facts.set(Fact::Mode, copy.mode.map(|mode| format!("{mode:o}")).unwrap_or_default());
            for (position, item) in copy.items.iter().enumerate() {
                match item {
                    Item::Files { unpacks, .. } => {
                        facts.set(with_detail(Fact::Unpack, position), unpacks)
                    }
                    Item::Text { name, content } => {
                        facts.set(with_detail(Fact::Heredoc.of(name), position), content)
                    }
                }
            }
        }
        Action::Run(run) => {
            facts.set(Fact::Run, serde_json::json!([run.command, run.program]));
            facts.set(Fact::User, &run.user);
            facts.set(Fact::Workdir, &run.workdir);
            for (name, value) in &run.env {
                facts.set(Fact::Env.of(name), value);
            }
            for (position, mount) in run.mounts.iter().enumerate() {
                facts.set(with_detail(Fact::Mounts, position), describe(mount));
            }
        }
    }
    Ok(())
}

fn describe(mount: &RunMount) -> serde_json::Value {
    let access = |Access { mode, uid, gid }: &Access| format!("{uid}:{gid} {mode:o}");
    match mount {
        RunMount::Bind { target, is_read_only, .. } => {
            serde_json::json!(["bind", target, is_read_only])
        }
        RunMount::Cache { target, access: own, is_read_only, .. } => {
            serde_json::json!(["cache", target, access(own), is_read_only])
        }
        RunMount::Secret { target, variable, id, access: own, .. } => {
            serde_json::json!(["secret", id, target, variable, access(own)])
        }
        RunMount::Tmpfs { target } => serde_json::json!(["tmpfs", target]),
    }
}

/// A digest of all that a pattern takes from the user's own files.
fn selection(
    listings: &Listings,
    tree: TreeId,
    reading: &Reading,
    pattern: &str,
) -> Result<FileId, Failure> {
    let lost = || {
        Failure::new("the store lost the listing of its context; run `mlb cache verify --repair`")
    };
    let tree = listings(tree)?.ok_or_else(lost)?;
    let inside = tree.follow(Path::new(reading.context_at.as_deref().unwrap_or_default()));
    let Some((_, Entry::Folder(context))) = inside else { return Ok(FileId::of(b"")) };
    let mut bytes = Vec::new();
    for pattern in [pattern].into_iter().chain(reading.context_at.as_ref().map(|_| DOCKERIGNORE)) {
        for found in select(&context, &PathPattern::new(pattern).map_err(Failure::new)?) {
            let [path, real] =
                [&found.path, &found.real].map(|path| path.as_os_str().as_encoded_bytes());
            bytes.extend([path, real, found.node.digest().to_string().as_bytes(), b""].join(&0));
        }
        bytes.push(0);
    }
    Ok(FileId::of(&bytes))
}
