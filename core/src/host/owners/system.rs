//! Reads the databases of the system's package managers: dpkg, apk, pacman and rpm.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::index::{Index, Package};
use super::text_of;
use crate::host::{Host, field, file_name, paths_in};
use crate::sandbox::programs::ask_for_up_to;

/// The folders that a merged `/usr` turns into symlinks. Packages may still list their files there.
const MERGED: [&str; 7] = ["bin", "sbin", "lib", "lib32", "lib64", "libx32", "usr/sbin"];

pub(super) struct SystemPackages {
    index: Index,
    /// A real folder, and another name for it.
    aliases: Vec<(PathBuf, PathBuf)>,
}

impl SystemPackages {
    pub(super) fn read(root: &Path, host: &Host) -> Self {
        let _span = tracing::debug_span!("read the system's packages").entered();
        let mut index = Index::default();
        dpkg(&root.join("var/lib/dpkg"), &mut index);
        apk(&text_of(root.join("lib/apk/db/installed")), &mut index);
        pacman(&root.join("var/lib/pacman/local"), &mut index);
        let has_rpm =
            || ["var/lib/rpm", "usr/lib/sysimage/rpm"].iter().any(|it| root.join(it).is_dir());
        if index.is_empty() && has_rpm() {
            rpm(host, &mut index);
        }
        let alias = |name: &str| {
            let real = root.join(name).canonicalize().ok()?;
            let [real, name] =
                [real.strip_prefix(root).ok()?, Path::new(name)].map(|it| Path::new("/").join(it));
            (real != name).then_some((real, name))
        };
        Self { index, aliases: MERGED.into_iter().filter_map(alias).collect() }
    }

    pub(super) fn packages(&self) -> &[Arc<Package>] {
        self.index.packages()
    }

    pub(super) fn owner(&self, path: &Path) -> Option<Arc<Package>> {
        let by_alias = |(real, alias): &(PathBuf, PathBuf)| {
            self.index.owner(&alias.join(path.strip_prefix(real).ok()?))
        };
        self.index.owner(path).or_else(|| self.aliases.iter().find_map(by_alias))
    }
}

fn dpkg(database: &Path, index: &mut Index) {
    let status = text_of(database.join("status"));
    let is_removed =
        |status: &str| status.ends_with("config-files") || status.ends_with("not-installed");
    let mut ids = HashMap::new();
    for paragraph in status.split("\n\n") {
        let [Some(name), Some(architecture), Some(version)] =
            ["Package", "Architecture", "Version"].map(|name| field(paragraph, name, ':'))
        else {
            continue;
        };
        if field(paragraph, "Status", ':').is_some_and(is_removed) {
            continue;
        }
        let id = *ids.entry(name).insert_entry(index.package(name, version)).get();
        // The list of a package that may be installed for several architectures has one in its name.
        let mut names = [format!("info/{name}.list"), format!("info/{name}:{architecture}.list")];
        if paragraph.contains("\nMulti-Arch: same") {
            names.reverse();
        }
        let mut lists = names.iter().map(|name| text_of(database.join(name)));
        let list = lists.find(|list| !list.is_empty()).unwrap_or_default();
        list.split_terminator('\n').for_each(|path| index.add(path, id));
    }
    // A diversion is three lines: a path, where other packages' files for it go, and who keeps it.
    let diversions = text_of(database.join("diversions"));
    for diversion in Vec::from_iter(diversions.lines()).chunks_exact(3) {
        index.assign(diversion[0], ids.get(diversion[2]).copied());
    }
}

fn apk(database: &str, index: &mut Index) {
    let (mut name, mut id, mut path, mut folder_len) = ("", None, String::new(), 0);
    for (kind, value) in database.lines().filter_map(|line| line.split_at_checked(2)) {
        match (kind, id) {
            ("P:", _) => (name, id) = (value, None),
            ("V:", _) => id = Some(index.package(name, value)),
            ("F:", _) => {
                path.clear();
                path.extend(["/", value, if value.is_empty() { "" } else { "/" }]);
                folder_len = path.len();
            }
            ("R:", Some(id)) => {
                path.replace_range(folder_len.., value);
                index.add(&path, id);
            }
            _ => {}
        }
    }
}

/// Each package has a folder `NAME-VERSION-RELEASE`.
fn pacman(database: &Path, index: &mut Index) {
    let mut path = String::from("/");
    for folder in paths_in(database) {
        let whole = file_name(&folder);
        let Some((dash, _)) = whole.rmatch_indices('-').nth(1) else { continue };
        let id = index.package(&whole[..dash], &whole[dash + 1..]);
        let list = text_of(folder.join("files"));
        let files = list.lines().skip_while(|line| *line != "%FILES%").skip(1);
        for file in files.take_while(|line| !line.is_empty()) {
            path.replace_range(1.., file);
            index.add(&path, id);
        }
    }
}

/// Its database has had three formats, so only rpm itself reads that.
fn rpm(host: &Host, index: &mut Index) {
    const FORMAT: &str = "%{NAME} %{EVR}\\n[%{FILENAMES}\\n]";
    let mut command = host.command("rpm");
    command.args(["-qa", "--nodigest", "--nosignature", "--qf", FORMAT]);
    let Ok((true, listing)) = ask_for_up_to(256 << 20, &mut command, false) else { return };
    let mut id = None;
    for line in listing.lines() {
        if line.starts_with('/') {
            id.into_iter().for_each(|id| index.add(line, id));
        } else {
            id = line.split_once(' ').map(|(name, version)| index.package(name, version));
        }
    }
}
