//! Identifying a step's toolchain. Neither Bazel nor `make` notices another compiler or system header,
//! so steps with different toolchains must not share a cache.

use std::path::Path;
use std::sync::Arc;

use mlb_store::{Derivation, Key, Node, Tree};

use crate::host::file_name;
use crate::key::Fact;

/// The declared facts that describe the host. Each entry is also checked against what its writer used.
const OF_HOST: [Fact; 5] =
    [Fact::Rules, Fact::Architecture, Fact::OsRelease, Fact::Tool, Fact::HostPackages];
/// The folders of an image that count. The whole image changes with every `COPY` of a source.
const OF_IMAGE: [&str; 10] = [
    "bin",
    "lib",
    "usr/bin",
    "usr/include",
    "usr/lib",
    "usr/lib64",
    "usr/libexec",
    "usr/local/bin",
    "usr/local/include",
    "usr/local/lib",
];

/// `image` comes with its `PATH`. An input, or a prefix such as `/opt/cuda`, counts if `is_tool` says
/// yes to a program in its `bin`.
pub(crate) fn identify<'a>(
    step: &Derivation,
    image: Option<(&Arc<Tree>, &str)>,
    inputs: impl Iterator<Item = &'a Arc<Tree>>,
    is_tool: fn(&str) -> bool,
) -> Key {
    let has_compiler = |prefix: &Tree| {
        let programs = prefix.child(Path::new("bin")).and_then(Node::as_folder);
        programs.is_some_and(|bin| bin.children().any(|(name, _)| is_tool(file_name(name))))
    };
    let (mut facts, _) = Fact::partition(step, &OF_HOST);
    for (position, input) in inputs.filter(|input| has_compiler(input)).enumerate() {
        facts.set(format!("input {position}"), input.id());
    }
    let Some((image, path)) = image else { return facts.key() };
    let folder = |path: &Path| {
        image.follow(path).and_then(|(real, node)| Some((real, node.as_folder()?.clone())))
    };
    for (real, tree) in OF_IMAGE.iter().filter_map(|path| folder(Path::new(path))) {
        facts.set(format!("image {}", real.display()), tree.id());
    }
    let kits = ["opt", "usr/local"].iter().filter_map(|path| folder(Path::new(path)));
    let kits: Vec<_> = kits
        .flat_map(|(real, tree)| {
            tree.children().map(|(name, _)| real.join(name)).collect::<Vec<_>>()
        })
        .collect();
    let prefixes = path
        .split(':')
        .filter_map(|bin| Path::new(bin).parent())
        .chain(kits.iter().map(|kit| kit.as_path()));
    for (real, tree) in prefixes.filter_map(folder).filter(|(_, tree)| has_compiler(tree)) {
        // Sources are often copied into these prefixes too, so only their `bin` counts.
        let is_shared = ["", "usr", "usr/local"].iter().any(|shared| real == Path::new(shared));
        let own = tree.child(Path::new("bin")).filter(|_| is_shared).map(Node::digest);
        facts.set(
            format!("compiler {}", real.display()),
            own.map_or(tree.id().to_string(), |bin| bin.to_string()),
        );
    }
    facts.key()
}
