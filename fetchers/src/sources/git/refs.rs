//! Finding the tags and branches to pin for `keep_git`: those that `git describe` could name in a clone.

use std::collections::BTreeSet;

use super::mirror::Mirror;
use super::origin::run;
use crate::error::Result;
use crate::pin::git::{
    HEADS, MIN_ABBREV, Ref, Refs, TAGS, is_commit_id, is_full_name, is_ref_name,
};
use crate::tool;

impl Mirror<'_> {
    /// Asks upstream for the refs to pin with `commit`, which the mirror has and which `reference` led to.
    pub(super) fn resolve_refs(&self, commit: &str, reference: &str) -> Result<Refs> {
        let arguments = ["--symref", "mlb", "HEAD", "refs/tags/*", "refs/heads/*"];
        let listing = self.origin.ls_remote(self.fetcher, &arguments)?;
        let advertised: Vec<_> = listing.lines().filter_map(|line| line.split_once('\t')).collect();
        let default = advertised.iter().find_map(|(target, name)| {
            target.strip_prefix("ref: ").filter(|_| *name == "HEAD").map(str::to_owned)
        });
        let head = match reference {
            "HEAD" => default.clone(),
            _ => (["", "refs/", TAGS, HEADS].iter())
                .map(|prefix| format!("{prefix}{reference}"))
                .find(|full| advertised.iter().any(|(_, name)| name == full)),
        };
        let head = head.filter(|head| is_full_name(head));

        let (ancestors, _) = self.commits_within_depth(commit)?;
        let (mut refs, abbrev);
        if self.depth.is_some() {
            // Like a shallow clone, it takes the tags in its history and no other branch.
            let tags: BTreeSet<_> = (advertised.iter())
                .filter(|(id, name)| name.starts_with(TAGS) && ancestors.contains(*id))
                .map(|(_, name)| name.trim_end_matches("^{}"))
                .collect();
            self.fetch_named(&tags)?;
            (refs, abbrev) = (self.own_refs()?, None);
            refs.retain(|it| tags.contains(&*it.name) && ancestors.contains(&it.commit));
        } else {
            self.fetch_all_refs()?;
            (refs, abbrev) = (self.own_refs()?, self.abbrev()?);
            let later = self.later_refs(commit, default.as_deref())?;
            refs.retain(|it| ancestors.contains(&it.commit) || later.contains(&it.name));
        }
        // A branch may have moved on since its commit was pinned.
        if let Some(name) = head.clone().filter(|head| head.starts_with(HEADS)) {
            refs.retain(|it| it.name != name);
            refs.push(Ref::plain(name, commit));
        }
        refs.sort_by(|a, b| a.name.cmp(&b.name));
        let is_kept = |name: &String| refs.iter().any(|it| it.name == *name);
        let (head, default) = (head.filter(is_kept), default.filter(is_kept));
        Ok(Refs { submodule: None, head, default, abbrev, refs })
    }

    /// The mirror's tags and branches that lead to a commit.
    fn own_refs(&self) -> Result<Vec<Ref>> {
        let format =
            "--format=%(refname)%09%(objecttype)%09%(taggerdate:unix)%09%(tag)%09%(object)";
        let listing = self.query(&["for-each-ref", format, TAGS, HEADS])?;
        let rows: Vec<Vec<_>> =
            listing.lines().map(|line| line.split('\t').chain([""; 4]).collect()).collect();
        let names: String = rows.iter().map(|row| format!("{}^{{commit}}\n", row[0])).collect();
        let mut git = self.git();
        git.args(["cat-file", "--batch-check=%(objectname)"]).stdin(tool::input(names.as_bytes())?);
        let commits = self.ask(&mut git)?.text();
        let mut refs = Vec::new();
        for (row, commit) in rows.iter().zip(commits.lines()) {
            let mut found = Ref::plain(row[0].into(), commit);
            if let (Some(name), "tag", true) =
                (row[0].strip_prefix(TAGS), row[1], is_commit_id(commit))
            {
                found.tagged = Some(row[2].parse::<i64>().map_or(0, i64::unsigned_abs));
                found.tagged_as = (name != row[3] && is_ref_name(row[3])).then(|| row[3].into());
                found.inner = self.tags_between(row[4], commit)?;
            }
            refs.extend(Some(found).filter(Ref::is_valid));
        }
        Ok(refs)
    }

    /// The text of the tag objects that lead from `object` to `commit`; none if one is not UTF-8.
    fn tags_between(&self, object: &str, commit: &str) -> Result<Vec<String>> {
        let (mut object, mut texts) = (object.to_owned(), Vec::new());
        while object != commit {
            let bytes = self.ask(self.git().args(["cat-file", "tag", &object]))?.stdout;
            let Ok(text) = String::from_utf8(bytes) else { return Ok(Vec::new()) };
            object = text.split_whitespace().nth(1).unwrap_or(commit).into();
            texts.push(text);
        }
        Ok(texts)
    }

    /// The refs that contain `commit`, for `git describe --contains`. Branches move and vanish, so they
    /// count only if no tag contains it, and then only the nearest one and the default one.
    fn later_refs(&self, commit: &str, default: Option<&str>) -> Result<BTreeSet<String>> {
        let arguments = ["for-each-ref", "--format=%(refname)", "--contains", commit, TAGS, HEADS];
        let listing = self.query(&arguments)?;
        let mut later: BTreeSet<_> = listing.lines().map(str::to_owned).collect();
        let mut branches = Vec::new();
        if !later.iter().any(|name| name.starts_with(TAGS)) {
            let name = self.query(&["name-rev", "--name-only", "--refs=refs/heads/*", commit])?;
            if let Some((nearest, _)) = name.split_once(['~', '^']) {
                branches.push(format!("{HEADS}{nearest}"));
                branches.extend(default.map(str::to_owned));
            }
        }
        later.retain(|name| name.starts_with(TAGS) || branches.contains(name));
        Ok(later)
    }

    /// How many digits git would shorten an id to in a full clone, if that is more than the minimum.
    fn abbrev(&self) -> Result<Option<u32>> {
        let objects = self.query(&["rev-list", "--count", "--objects", "--branches", "--tags"])?;
        let objects: u64 = objects.parse().unwrap_or(0);
        let bits = u64::BITS - objects.leading_zeros();
        Ok(Some(bits.div_ceil(2)).filter(|digits| *digits > MIN_ABBREV))
    }

    /// Brings the commits of pinned refs into the mirror. A later commit that upstream has since
    /// discarded cannot be had, and its refs are left out.
    pub(super) fn fetch_pinned_refs(&self, pinned: &Refs) -> Result<Refs> {
        let mut refs = pinned.clone();
        let has_all = || self.has_histories(pinned.refs.iter().map(|it| &*it.commit));
        if self.depth.is_some() || has_all()? {
            return Ok(refs);
        }
        self.fetch_all_refs()?;
        if !has_all()? {
            for commit in BTreeSet::from_iter(pinned.refs.iter().map(|it| &*it.commit)) {
                if !self.has_histories([commit])? && !self.try_fetch_commit(commit)? {
                    refs.refs.retain(|it| it.commit != commit);
                }
            }
        }
        Ok(refs)
    }

    fn has_histories<'c>(&self, commits: impl IntoIterator<Item = &'c str>) -> Result<bool> {
        let lines: String = commits.into_iter().map(|commit| format!("{commit}\n")).collect();
        let mut git = self.git();
        git.args(["rev-list", "--quiet", "--objects", "--stdin", "--not", "--all"]);
        Ok(run(self.fetcher, git.stdin(tool::input(lines.as_bytes())?))?.succeeded)
    }
}
