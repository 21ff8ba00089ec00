//! Mounts the host's system folders, such as `/usr` and `/etc`, for steps that run without an image.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::sandbox::layout::{self, HOST_NAME, SYSTEM_FOLDERS};
use crate::sandbox::{Mount, Source};

/// The system's mounts. The system is examined at most once a run.
pub(crate) struct System {
    mounts: Vec<Mount>,
}

impl System {
    pub(crate) fn examine() -> Self {
        let mut mounts = Vec::new();
        for folder in SYSTEM_FOLDERS.map(Path::new) {
            match fs::read_link(folder) {
                Ok(target) => mounts.push(Mount::new(folder, Source::Symlink(target))),
                Err(_) if folder.is_dir() => mounts.push(Mount::host(folder)),
                Err(_) => {}
            }
        }
        hide_private(Path::new("/etc"), 2, &mut mounts);

        let (id, name, home) = (layout::USER_ID, layout::USER, layout::HOME);
        let passwd = format!(
            "root:x:0:0::/root:/bin/bash\n{name}:x:{id}:{id}::{home}:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n"
        );
        mounts.extend(replace("/etc/passwd", passwd));
        let group = format!("root:x:0:\n{name}:x:{id}:\nnogroup:x:65534:\n");
        mounts.extend(replace("/etc/group", group));
        mounts.extend(replace("/etc/hostname", format!("{HOST_NAME}\n")));
        mounts.extend(replace("/etc/machine-id", String::new()));
        Self { mounts }
    }

    pub(crate) fn mounts(&self, network: bool) -> Vec<Mount> {
        let names =
            name_files(network).into_iter().filter_map(|(file, content)| replace(file, content));
        self.mounts.iter().cloned().chain(names).collect()
    }
}

/// The paths and contents of the files that resolve host names in a step.
pub(crate) fn name_files(network: bool) -> [(&'static str, String); 2] {
    let of_host = |file| {
        if network { fs::read_to_string(file).unwrap_or_default() } else { String::new() }
    };
    let hosts =
        format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n{}", of_host("/etc/hosts"));
    [("/etc/hosts", hosts), ("/etc/resolv.conf", of_host("/etc/resolv.conf"))]
}

/// Mounts `content` over a file, if the host has it. For a symlink, the target is replaced.
fn replace(file: &str, content: String) -> Option<Mount> {
    Some(Mount::file(fs::canonicalize(file).ok()?, content))
}

/// Hides what only its owner may read, so that a step sees the same whether or not root runs it.
fn hide_private(folder: &Path, depth: u32, mounts: &mut Vec<Mount>) {
    if !rustix::process::geteuid().is_root() {
        return;
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        match (metadata.is_dir(), metadata.mode() & 0o004 != 0) {
            (true, true) if depth > 1 => hide_private(&entry.path(), depth - 1, mounts),
            (true, false) => mounts.push(Mount::empty(entry.path())),
            (false, false) if metadata.len() > 0 => mounts.push(Mount::file(entry.path(), "")),
            _ => {}
        }
    }
}
