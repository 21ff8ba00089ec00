//! The sources of a Python project that is no sdist: a local folder, or a commit of a repository.

use std::path::{Path, PathBuf};

use mlb_store::Checkout;

use super::pyproject::Pyproject;
use crate::error::Result;
use crate::sources::git::GitSource;
use crate::sources::interface::Source;
use crate::{Error, Fetcher, Globs, PathRules, PathSource, Rules};

/// Takes a folder as a `path` source would.
pub(super) fn snapshot(fetcher: &Fetcher, folder: &Path, follows_git: bool) -> Result<Checkout> {
    let context = format!("cannot read the project in {}", folder.display());
    let source = PathSource {
        name: "package".into(),
        path: folder.canonicalize().map_err(|why| Error::wrap(context, why, "correct its path"))?,
        project: fetcher.project.into(),
        rules: Rules::Path(Box::new(PathRules {
            include: Globs::default(),
            exclude: Globs::default(),
            gitignore: follows_git,
        })),
        leave_out: fetcher.leave_out.clone(),
    };
    Ok(source.snapshot_checked(fetcher.store, fetcher.cancel)?)
}

/// As with pip, the repository comes with its submodules, and with its history for builds that ask git.
pub(super) fn check_out(fetcher: &Fetcher, url: &str, commit: &str) -> Result<Checkout> {
    let reference = Some(commit.into());
    let source = GitSource {
        url: url.into(),
        reference,
        submodules: true,
        lfs: true,
        keep_git: true,
        depth: None,
    };
    Ok(source.resolve(fetcher, None, &[])?.1)
}

/// The version that setuptools-scm would give the project in a checkout, if its build asks git.
pub(super) fn version_from_git(
    fetcher: &Fetcher,
    folder: &Path,
    project: &Pyproject,
) -> Result<Option<String>> {
    if !project.asks_git_for_version(folder) || !fetcher.has_tool("git") {
        return Ok(None);
    }
    let mut git = fetcher.variables.command("git");
    git.current_dir(folder).args(["describe", "--tags", "--long", "--match", "*[0-9]*"]);
    let answer = fetcher.run("describe", &mut git)?;
    Ok(Some(version_of(&answer.text()).filter(|_| answer.succeeded).unwrap_or("0.1.dev0".into())))
}

/// From `v1.2-3-gabc` to `1.3.dev3+gabc`.
fn version_of(description: &str) -> Option<String> {
    let [commit, distance, tag] = Vec::from_iter(description.rsplitn(3, '-'))[..] else {
        return None;
    };
    let start = tag.rfind('-').map_or(0, |dash| dash + 1);
    let tag = &tag[start + tag[start..].find(|c: char| c.is_ascii_digit())?..];
    if distance == "0" {
        return Some(tag.into());
    }
    let (head, last) = tag.split_at(tag.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    Some(format!("{head}{}.dev{distance}+{commit}", last.parse::<u64>().ok()?.saturating_add(1)))
}

/// The way from one absolute path to another, so that a pin holds no path of this machine.
pub(super) fn relative(path: &Path, to: &Path) -> String {
    let [path, to] = [path, to].map(|it| it.canonicalize().unwrap_or(it.into()));
    let shared = path.iter().zip(&to).take_while(|(a, b)| a == b).count();
    let up = to.iter().skip(shared).map(|_| "..".as_ref());
    Path::new(".")
        .iter()
        .chain(up)
        .chain(path.iter().skip(shared))
        .collect::<PathBuf>()
        .display()
        .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_becomes_the_version_that_setuptools_scm_gives() {
        for (description, version) in [
            ("v1.2-0-gab", "1.2"),
            ("lib-v1.9-3-gab", "1.10.dev3+gab"),
            ("2.0rc1-1-gab", "2.0rc2.dev1+gab"),
        ] {
            assert_eq!(version_of(description).as_deref(), Some(version));
        }
    }
}
