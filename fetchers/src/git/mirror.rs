//! A bare repository in the store for each origin, so that the next commit costs only its change.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::process::Command;

use fs_err as fs;
use mlb_store::{FileId, Lock, redact};

use super::is_commit_id;
use crate::error::Result;
use crate::tool::{self, Answer};
use crate::{Error, Fetcher};

/// Each commit that was asked for has a ref here, which keeps it and tells servers that we have it.
const KEPT: &str = "refs/mlb/";
const ATTEMPTS: u32 = 3;
const PASSING_TROUBLE: [&str; 8] = [
    "timed out",
    "Connection reset",
    "RPC failed",
    "early EOF",
    "too slow",
    "returned error: 5",
    "returned error: 429",
    "Empty reply",
];
/// They would point git at the repository that mlb was started in, as from a hook.
const OF_CALLERS_REPOSITORY: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
    "GIT_NAMESPACE",
];

#[derive(Clone)]
pub(super) struct Origin {
    url: String,
    /// A repository on a server may not name one on this machine as its submodule.
    may_be_local: bool,
}

fn is_path(url: &str) -> bool {
    url.find(':').is_none_or(|colon| url[..colon].contains('/'))
}

impl Origin {
    pub(super) fn of_source(url: &str, project: &Path, home: Option<&str>) -> Self {
        let url = &url
            .strip_prefix("~/")
            .zip(home)
            .map_or_else(|| url.to_owned(), |(inside, home)| format!("{home}/{inside}"));
        let url = if is_path(url) {
            project.join(url).to_string_lossy().into_owned()
        } else {
            url.to_owned()
        };
        Self { url, may_be_local: true }
    }

    /// A relative URL starts at this one, as if it were a folder.
    pub(super) fn of_submodule(&self, mut url: &str) -> Self {
        let may_be_local = self.is_local();
        if !url.starts_with("./") && !url.starts_with("../") {
            return Self { url: url.into(), may_be_local };
        }
        let mut base = format!("{}/", self.url.trim_end_matches('/'));
        while let Some((step @ ("." | ".."), rest)) = url.split_once('/') {
            if step == ".." {
                base.truncate(
                    base[..base.len().saturating_sub(1)].rfind(['/', ':']).map_or(0, |end| end + 1),
                );
            }
            url = rest;
        }
        Self { url: base + url, may_be_local }
    }

    fn is_local(&self) -> bool {
        is_path(&self.url) || self.url.starts_with("file://")
    }

    /// The URL travels in a variable, as it may hold a password.
    fn git(&self, fetcher: &Fetcher) -> Command {
        let mut git = fetcher.variables.command("git");
        OF_CALLERS_REPOSITORY.iter().for_each(|name| _ = git.env_remove(name));
        git.env("MLB_GIT_URL", &self.url).env("GIT_TERMINAL_PROMPT", "0").env("LC_ALL", "C");
        if !self.may_be_local {
            git.env("GIT_PROTOCOL_FROM_USER", "0");
        }
        // A server may be quiet for long while it packs.
        let stall_budget = format!(
            "http.lowSpeedTime={}",
            fetcher.stall_timeout().as_secs().saturating_mul(4).max(1)
        );
        git.args([
            "--config-env=remote.mlb.url=MLB_GIT_URL",
            "-c",
            "http.lowSpeedLimit=1",
            "-c",
            &stall_budget,
        ]);
        git.args([
            "-c",
            "core.hooksPath=/dev/null",
            "-c",
            "gc.autoDetach=false",
            "-c",
            "maintenance.autoDetach=false",
        ]);
        git
    }

    fn contact(&self, fetcher: &Fetcher, git: &mut Command) -> Result<Answer> {
        if !self.is_local() {
            fetcher.go_online(&self.url)?;
        }
        let mut failures = 0;
        loop {
            let answer = fetcher.run(git)?;
            failures += 1;
            if answer.succeeded
                || failures == ATTEMPTS
                || !PASSING_TROUBLE.iter().any(|words| answer.stderr.contains(words))
            {
                return Ok(answer);
            }
            fetcher.back_off(failures)?;
        }
    }

    fn unreachable(&self, answer: &Answer) -> Error {
        Error::new(
            format!("git cannot fetch {}: {}", self.url, tool::quoted(&answer.stderr)),
            "check the address, and that `git ls-remote` can read it",
        )
    }

    fn lacks(&self, reference: &str) -> Error {
        Error::new(
            format!("{} has no branch, tag or commit `{reference}`", self.url),
            "correct `ref`; `git ls-remote` lists what there is",
        )
    }

    /// Its tags and branches and what `HEAD` points to, as `git ls-remote --symref` prints them.
    pub(super) fn list_refs(&self, fetcher: &Fetcher) -> Result<String> {
        let mut git = self.git(fetcher);
        git.current_dir("/").args([
            "ls-remote",
            "--symref",
            "mlb",
            "HEAD",
            "refs/tags/*",
            "refs/heads/*",
        ]);
        let answer = self.contact(fetcher, &mut git)?;
        if answer.succeeded { Ok(answer.text()) } else { Err(self.unreachable(&answer)) }
    }

    /// The commit that a ref points to now, by git's own order of precedence. Gives `None` for what
    /// may be a shortened commit id.
    pub(super) fn look_up(&self, fetcher: &Fetcher, reference: &str) -> Result<Option<String>> {
        if is_commit_id(reference) {
            return Ok(Some(reference.to_ascii_lowercase()));
        }
        let mut git = self.git(fetcher);
        git.current_dir("/").args(["ls-remote", "mlb", reference, &format!("{reference}^{{}}")]);
        let answer = self.contact(fetcher, &mut git)?;
        if !answer.succeeded {
            return Err(self.unreachable(&answer));
        }
        let listing = answer.text();
        let find = |name: String| {
            listing.lines().find_map(|line| line.strip_suffix(&name)?.strip_suffix('\t'))
        };
        let peeled = |prefix| {
            find(format!("{prefix}{reference}^{{}}"))
                .or_else(|| find(format!("{prefix}{reference}")))
        };
        match ["", "refs/", "refs/tags/", "refs/heads/"].into_iter().find_map(peeled) {
            Some(commit) if is_commit_id(commit) => Ok(Some(commit.into())),
            Some(_) => Err(Error::new(
                format!("{} uses SHA-256 ids, which mlb cannot read", self.url),
                "use an archive of it as a `url`",
            )),
            None if could_be_commit(reference) => Ok(None),
            None => Err(self.lacks(reference)),
        }
    }
}

fn could_be_commit(reference: &str) -> bool {
    reference.len() >= 4 && reference.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(super) struct Mirror<'a> {
    pub(super) fetcher: &'a Fetcher<'a>,
    pub(super) origin: &'a Origin,
    pub(super) folder: PathBuf,
    depth: Option<NonZeroU32>,
    _lock: Lock,
}

impl<'a> Mirror<'a> {
    /// Each depth has its own mirror, as a shallow fetch cuts the history that another one needs.
    pub(super) fn open(
        fetcher: &'a Fetcher,
        origin: &'a Origin,
        depth: Option<NonZeroU32>,
    ) -> Result<Self> {
        let name = format!(
            "git-{:.32}-{}",
            FileId::of(redact(&origin.url).as_bytes()),
            depth.map_or(0, NonZeroU32::get)
        );
        let lock = fetcher.store.lock_upstream(&name, fetcher.cancel)?;
        let mirror = Self {
            fetcher,
            origin,
            folder: fetcher.store.upstream_path(&name)?,
            depth,
            _lock: lock,
        };
        if !mirror.has_content() {
            let _ = fs::remove_dir_all(&mirror.folder);
            mirror.ask(mirror.git().args([
                "init",
                "--quiet",
                "--bare",
                "--template=",
                "--object-format=sha1",
            ]))?;
        }
        remove_leftovers(&mirror.folder);
        Ok(mirror)
    }

    /// Whether a fetch into it has ever succeeded. If not, it is not kept.
    fn has_content(&self) -> bool {
        self.folder.join("fetched").exists()
    }

    pub(super) fn git(&self) -> Command {
        let mut git = self.origin.git(self.fetcher);
        git.env("GIT_DIR", &self.folder).current_dir(self.fetcher.store.root());
        git
    }

    /// Runs a command that needs no network and should not fail.
    pub(super) fn ask(&self, git: &mut Command) -> Result<Answer> {
        self.succeeded(self.fetcher.run(git)?)
    }

    pub(super) fn succeeded(&self, answer: Answer) -> Result<Answer> {
        if answer.succeeded {
            return Ok(answer);
        }
        let remedy = format!(
            "mlb needs git 2.31 or later; if you have that, delete {} and try again",
            self.folder.display()
        );
        Err(Error::new(format!("git failed: {}", tool::quoted(&answer.stderr)), remedy))
    }

    fn commit_of(&self, name: &str) -> Result<Option<String>> {
        let answer = self.fetcher.run(self.git().args([
            "rev-parse",
            "--quiet",
            "--verify",
            &format!("{name}^{{commit}}"),
        ]))?;
        Ok(answer.succeeded.then(|| answer.text()))
    }

    /// Brings a ref or commit into the mirror, and gives its commit.
    pub(super) fn fetch(&self, reference: &str) -> Result<String> {
        // Between one commit and all, a later fetch may have cut this one's history shorter.
        let keeps_its_depth = self.depth.is_none_or(|depth| depth.get() == 1);
        if keeps_its_depth
            && is_commit_id(reference)
            && let Some(commit) = self.commit_of(&format!("{KEPT}{reference}"))?
        {
            return Ok(commit);
        }
        let wanted = [format!("+{reference}:refs/mlb-fetched")];
        let depth = self.depth.map(|depth| format!("--depth={depth}"));
        let mut answer = self.fetch_refs(depth.as_deref().as_slice(), &wanted)?;
        if answer.stderr.contains("does not support shallow") {
            answer = self.fetch_refs(&[], &wanted)?;
        }
        let commit = if answer.succeeded {
            self.commit_of("refs/mlb-fetched")?
        } else if could_be_commit(reference) {
            self.search_all_history(reference)?
        } else if answer.stderr.contains("couldn't find remote ref") {
            None
        } else {
            return Err(self.origin.unreachable(&answer));
        };
        let commit = commit.ok_or_else(|| self.origin.lacks(reference))?;
        self.ask(self.git().args(["update-ref", &format!("{KEPT}{commit}"), &commit]))?;
        fs::write(self.folder.join("fetched"), "")?;
        Ok(commit)
    }

    /// For a shortened id, and for servers that give out only what a ref points to.
    fn search_all_history(&self, commit: &str) -> Result<Option<String>> {
        self.fetch_all_refs()?;
        self.commit_of(commit)
    }

    /// Makes the mirror's tags and branches those that upstream has now.
    pub(super) fn fetch_all_refs(&self) -> Result<()> {
        let unshallow = self.folder.join("shallow").exists().then_some("--unshallow");
        let options: Vec<_> = unshallow.into_iter().chain(["--prune"]).collect();
        self.fetch_as_named(&options, ["refs/heads/*", "refs/tags/*"])
    }

    /// Fetches tags of commits that the mirror has, in place of the tags that it had.
    pub(super) fn fetch_named(&self, tags: &BTreeSet<&str>) -> Result<()> {
        // An old tag `a` would stand in the way of a new `a/b`.
        let orders =
            self.ask(self.git().args(["for-each-ref", "--format=delete %(refname)", "refs/tags"]))?;
        self.ask(self.git().args(["update-ref", "--stdin"]).stdin(tool::input(&orders.stdout)?))?;
        // A command line holds only so many.
        let tags = Vec::from_iter(tags.iter().copied());
        tags.chunks(1000).try_for_each(|tags| self.fetch_as_named(&[], tags.iter().copied()))
    }

    fn fetch_as_named<'n>(
        &self,
        options: &[&str],
        names: impl IntoIterator<Item = &'n str>,
    ) -> Result<()> {
        let refspecs: Vec<_> = names.into_iter().map(|name| format!("+{name}:{name}")).collect();
        let answer = self.fetch_refs(options, &refspecs)?;
        if answer.succeeded { Ok(()) } else { Err(self.origin.unreachable(&answer)) }
    }

    /// Says whether upstream gave a commit that none of its refs leads to any more.
    pub(super) fn try_fetch_commit(&self, commit: &str) -> Result<bool> {
        Ok(self.fetch_refs(&[], &[format!("+{commit}:{KEPT}{commit}")])?.succeeded)
    }

    fn fetch_refs(&self, options: &[&str], refspecs: &[String]) -> Result<Answer> {
        let mut git = self.git();
        git.args([
            "fetch",
            "--quiet",
            "--force",
            "--no-prune",
            "--no-tags",
            "--no-recurse-submodules",
            "--no-write-fetch-head",
        ])
        .args(options);
        self.origin.contact(self.fetcher, git.arg("mlb").args(refspecs))
    }

    pub(super) fn depth(&self) -> Option<NonZeroU32> {
        self.depth
    }
}

impl Drop for Mirror<'_> {
    fn drop(&mut self) {
        if !self.has_content() {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}

/// Nobody else is in a mirror, so its locks and half-written files are those of a git that was killed.
fn remove_leftovers(folder: &std::path::Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        // No ref may end in `.lock`, but one may begin like a temporary file.
        if name.ends_with(".lock")
            || (name.starts_with("tmp_")
                && (folder.ends_with("objects") || folder.ends_with("objects/pack")))
        {
            let _ = mlb_store::remove_all(&entry.path());
        } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_leftovers(&entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_submodules_start_at_their_parents_url() {
        for (parent, relative, expected) in [
            ("https://example.org/team/app.git", "../dep.git", "https://example.org/team/dep.git"),
            ("https://example.org/team/app/", "../../other/dep", "https://example.org/other/dep"),
            ("git@example.org:app.git", "../dep.git", "git@example.org:dep.git"),
            ("/srv/app", "./dep", "/srv/app/dep"),
            ("/srv/app", "https://example.org/dep", "https://example.org/dep"),
        ] {
            assert_eq!(
                Origin::of_source(parent, Path::new("/"), None).of_submodule(relative).url,
                expected
            );
        }
    }
}
