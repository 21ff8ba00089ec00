//! The versions of the host's development packages. A compiler reads their headers and libraries,
//! and runs their assembler and linker.

use std::fs;
use std::path::Path;

use mlb_store::FileId;

use super::{Host, ask, paths_in};

const TOOLCHAIN: [&str; 12] = [
    "gcc",
    "g++",
    "cpp",
    "gfortran",
    "binutils",
    "clang",
    "llvm",
    "lld",
    "libgcc",
    "libstdc++",
    "cuda-",
    "rocm-",
];

fn is_for_development(name: &str) -> bool {
    let is_toolchain = |prefix: &&str| {
        name.strip_prefix(prefix)
            .is_some_and(|rest| prefix.ends_with('-') || !rest.starts_with(char::is_alphabetic))
    };
    name.split('-').skip(1).any(|word| matches!(word, "dev" | "devel" | "static"))
        || matches!(name, "kernel-headers" | "glibc-headers")
        || TOOLCHAIN.iter().any(is_toolchain)
}

/// Reads a database of paragraphs, as dpkg and apk keep.
fn paragraphs(database: &str, name: &str, details: &[&str]) -> Vec<String> {
    let package = |paragraph: &str| {
        let field = |key: &str| paragraph.lines().find_map(|line| line.strip_prefix(key));
        let name = field(name).filter(|name| is_for_development(name))?;
        let installed = field("Status: ").is_none_or(|status| status.ends_with(" installed"));
        let details: Vec<_> = details.iter().filter_map(|key| field(key)).collect();
        installed.then(|| format!("{name} {}", details.join(" ")))
    };
    database.split("\n\n").filter_map(package).collect()
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> {
    paths_in(folder).filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned()))
}

fn digest(mut packages: Vec<String>) -> FileId {
    packages.sort_unstable();
    FileId::of(packages.join("\n").as_bytes())
}

pub(crate) fn of_system(host: &Host) -> FileId {
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let mut packages =
        paragraphs(&read("/var/lib/dpkg/status"), "Package: ", &["Architecture: ", "Version: "]);
    packages.extend(paragraphs(&read("/lib/apk/db/installed"), "P:", &["V:"]));
    // Arch has no separate development packages, so all count.
    packages.extend(names_in(Path::new("/var/lib/pacman/local")));
    if packages.is_empty()
        && let Ok((true, listing)) =
            ask(host.command("rpm").args(["-qa", "--qf", "%{NAME} %{ARCH} %{EVR}\\n"]), false)
    {
        let wanted =
            listing.lines().filter(|line| line.split(' ').next().is_some_and(is_for_development));
        packages.extend(wanted.map(str::to_owned));
    }
    digest(packages)
}

/// The packages of a conda prefix, whose compilers use the headers of them all.
pub(crate) fn of_conda_prefix(prefix: &Path) -> Option<FileId> {
    let packages: Vec<_> =
        names_in(&prefix.join("conda-meta")).filter(|name| name.ends_with(".json")).collect();
    (!packages.is_empty()).then(|| digest(packages))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_installed_development_packages_count() {
        let package = |name, status| format!("Package: {name}\nStatus: {status}\nVersion: 1.0\n\n");
        let names =
            ["zlib1g-dev", "vim", "gcc-12", "cppcheck", "devscripts", "libcudnn9-dev-cuda-12"];
        let database = names.map(|name| package(name, "install ok installed")).concat()
            + &package("libssl-dev", "deinstall ok config-files");
        let found = paragraphs(&database, "Package: ", &["Version: "]);
        assert_eq!(found, ["zlib1g-dev 1.0", "gcc-12 1.0", "libcudnn9-dev-cuda-12 1.0"]);
    }
}
