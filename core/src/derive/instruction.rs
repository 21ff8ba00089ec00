//! The facts of a Dockerfile's instruction. As in BuildKit, they are only what shapes its files:
//! a `RUN` does not depend on a label, nor a `COPY` on a file that it does not take.

use std::collections::BTreeMap;
use std::path::Path;

use mlb_fetchers::PathPattern;
use mlb_store::{Derivation, FileId, Node as Entry, Output, PlacedTree, Store, TreeId};

use crate::Failure;
use crate::dockerfile::action::{Action, Item, RunMount};
use crate::dockerfile::select::select;
use crate::plan::instruction::{DOCKERIGNORE, Part, Reading};
use crate::plan::{Node, NodeId, Work};
use crate::sandbox::Access;

/// An instruction's output has no config until the stage ends. This member stands in its place, and
/// holds the instruction's `history`.
const HISTORY: &str = "mlb history";

/// A digest of the instructions up to and including this one. BuildKit runs everything below a changed
/// instruction again, even where that left the same files, and people rely on it to renew downloads.
pub(crate) fn history(
    facts: &Derivation,
    action: &Action,
    base: Option<&PlacedTree>,
) -> BTreeMap<String, String> {
    let digest = match action {
        // What it sets is in the key of each `RUN` that sees it.
        Action::Configure(_) => base.and_then(history_of).cloned(),
        Action::Run(_) => Some(format!("\"{}\"", facts.key())),
        // What it copies is in its output, and the stage that it came from does not count.
        _ => Some(format!("\"{}\"", facts.without(&["files ", DOCKERIGNORE]).key())),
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
    format!("files {pattern}: {position}")
}

pub(super) fn add<'o>(
    facts: &mut Derivation,
    (part, action): (&Part, &Action),
    nodes: &[Node],
    output_of: impl Fn(NodeId) -> &'o Output,
    store: &Store,
) -> Result<(), Failure> {
    for (position, (origin, pattern)) in action.reads().into_iter().enumerate() {
        let reading = &part.origins[origin];
        let tree = output_of(reading.node).own.tree;
        // Any other tree may be on a remote, and is not downloaded for a key.
        let digest = match nodes[reading.node].work {
            Work::Path(_) => selection(store, tree, reading, &pattern)?.to_string(),
            _ => format!("{tree} {}", reading.context_at.as_deref().unwrap_or("-")),
        };
        if let Some(ignore) = &reading.own_ignore {
            facts.set(DOCKERIGNORE, FileId::of(ignore.as_bytes()));
        }
        facts.set(files_fact(&pattern, position), format!("{} {digest}", origin.kind()));
    }
    match action {
        Action::Configure(config) => {
            for (member, json) in config.members() {
                facts.set(format!("config {member}"), json);
            }
            facts.set("gives config", part.is_last);
        }
        Action::MakeFolder { path, user } => {
            facts.set("workdir", path);
            facts.set("user", user);
        }
        Action::Copy(copy) => {
            facts.set("destination", &copy.destination);
            facts.set("owner", copy.owner.as_deref().unwrap_or_default());
            facts.set("mode", copy.mode.map(|mode| format!("{mode:o}")).unwrap_or_default());
            for (position, item) in copy.items.iter().enumerate() {
                match item {
                    Item::Files { unpacks, .. } => {
                        facts.set(format!("unpack: {position}"), unpacks)
                    }
                    Item::Text { name, content } => {
                        facts.set(format!("heredoc {name}: {position}"), content)
                    }
                }
            }
        }
        Action::Run(run) => {
            facts.set("run", serde_json::json!([run.command, run.program]));
            facts.set("user", &run.user);
            facts.set("workdir", &run.workdir);
            for (name, value) in &run.env {
                facts.set(format!("env {name}"), value);
            }
            for (position, mount) in run.mounts.iter().enumerate() {
                facts.set(format!("mounts: {position}"), describe(mount));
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
    store: &Store,
    tree: TreeId,
    reading: &Reading,
    pattern: &str,
) -> Result<FileId, Failure> {
    let lost = || {
        Failure::new("the store lost the listing of its context; run `mlb cache verify --repair`")
    };
    let tree = store.listing(tree)?.ok_or_else(lost)?;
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
