//! What a folder cache holds, which decides when it may be kept.

use std::path::{Path, PathBuf};

/// The tools in these two lists find their entries by content or by URL, and notice one that is not whole.
const FOR_DOWNLOADS: [&str; 6] = ["apt", "lists", "dnf", "yum", "apk", "npm"];
const FOR_OBJECTS: [&str; 2] = ["go-build", "bazel"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Pip,
    Uv,
    Conda,
    /// The cache of another package manager.
    Downloads,
    /// The cache of a compiler.
    Objects,
    /// Any other cache is taken for a build folder, whose tool compares file times.
    Build,
}

impl Kind {
    /// Judges a cache by the last part of its name, or else of the path where it is mounted.
    pub(crate) fn of(name: &str, target: &str) -> Self {
        let by_name = |path: &str| {
            let name = path.trim_end_matches('/').rsplit('/').next()?.trim_start_matches('.');
            match name {
                "pip" => Some(Self::Pip),
                "uv" => Some(Self::Uv),
                "conda" | "pkgs" => Some(Self::Conda),
                _ if name.ends_with("ccache") || FOR_OBJECTS.contains(&name) => Some(Self::Objects),
                _ if FOR_DOWNLOADS.contains(&name) => Some(Self::Downloads),
                _ => path.starts_with("/var/cache/apt/").then_some(Self::Downloads),
            }
        };
        by_name(name).or_else(|| by_name(target)).unwrap_or(Self::Build)
    }

    /// Whether it holds what the host's programs have made, and so serves only where those are the same.
    pub(crate) fn depends_on_host(self) -> bool {
        matches!(self, Self::Objects | Self::Build)
    }

    /// Whether an entry at the top of the folder may outlive a failed step, which may have stopped halfway
    /// through any write.
    pub(crate) fn survives_failure(self, name: &str) -> bool {
        let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        match self {
            Self::Pip => starts(&["http"]),
            Self::Uv => {
                starts(&["wheels-v", "simple-v", "archive-v", "CACHEDIR.TAG", ".gitignore"])
            }
            Self::Conda => name.ends_with(".conda") || name.ends_with(".tar.bz2"),
            Self::Downloads | Self::Objects => true,
            Self::Build => false,
        }
    }
}

/// The relative paths of the packages that pip, uv or conda has built in a cache, or has taken from a
/// local file. They would reuse these by name and version alone, whatever they were built with.
pub(crate) fn built_packages(cache: &Path) -> Vec<PathBuf> {
    const DEPTH: usize = 3;
    let (mut built, mut folders) = (Vec::new(), vec![(cache.to_owned(), 0)]);
    while let Some((folder, depth)) = folders.pop() {
        for path in entries(&folder).filter(|path| is_folder(path)) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
            if name == "wheels" && is_pips_wheel_cache(&path) {
                built.push(path);
            } else if starts(&[
                "sdists-v",
                "built-wheels-v",
                "builds-v",
                "environments-v",
                "interpreter-v",
            ]) {
                let links = below(&path, UV_DEPTH).into_iter().filter(|entry| entry.is_symlink());
                built.extend(links.filter_map(|link| uv_archive(&link, &folder)).chain([path]));
            } else if starts(&["wheels-v"]) {
                // A local wheel has a `.rev` file, and a downloaded one a `.http` file.
                let local = below(&path, UV_DEPTH)
                    .into_iter()
                    .filter(|entry| entry.extension() == Some("rev".as_ref()));
                for record in local {
                    let link = record.with_extension("");
                    built.extend(uv_archive(&link, &folder).into_iter().chain([link, record]));
                }
            } else if is_local_conda_package(&path) {
                let files =
                    [".conda", ".tar.bz2"].map(|ending| folder.join(format!("{name}{ending}")));
                built.extend(files.into_iter().chain([path]));
            } else if depth < DEPTH && !starts(&["archive-v", "http"]) {
                folders.push((path, depth + 1));
            }
        }
    }
    built.iter().filter_map(|path| Some(path.strip_prefix(cache).ok()?.to_owned())).collect()
}

/// Deeper than this, uv has only the unpacked sources of an sdist.
const UV_DEPTH: usize = 7;

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

fn below(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let with_inner = |path: PathBuf| {
        let inner =
            if depth > 1 && is_folder(&path) { below(&path, depth - 1) } else { Vec::new() };
        inner.into_iter().chain([path])
    };
    entries(folder).flat_map(with_inner).collect()
}

/// pip files each wheel under the first digits of a hash.
fn is_pips_wheel_cache(folder: &Path) -> bool {
    let is_digits = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        name.len() == 2 && name.iter().all(u8::is_ascii_hexdigit)
    };
    entries(folder).filter(is_digits).any(|outer| entries(&outer).any(|inner| is_digits(&inner)))
}

/// uv unpacks a wheel into `archive-vN/ID`, and links to that by the path that the step saw.
fn uv_archive(link: &Path, cache: &Path) -> Option<PathBuf> {
    let target = link.read_link().ok()?;
    let area = target
        .parent()?
        .file_name()
        .filter(|area| area.as_encoded_bytes().starts_with(b"archive-v"))?;
    Some(cache.join(area).join(target.file_name()?))
}

fn is_local_conda_package(folder: &Path) -> bool {
    let record = Some(folder.join("info/repodata_record.json")).filter(|file| file.is_file());
    let record =
        record.and_then(|file| std::fs::File::open(file).ok()).map(std::io::BufReader::new);
    let json = record.and_then(|file| serde_json::from_reader::<_, serde_json::Value>(file).ok());
    json.is_some_and(|json| json["url"].as_str().is_none_or(|url| !url.starts_with("http")))
}
