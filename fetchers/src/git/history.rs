//! The `.git` folder of `keep_git`. It holds nothing of the mirror's past or the user's settings,
//! so that one commit gives the same bytes wherever git packs alike.

use std::collections::BTreeSet;
use std::path::Path;

use fs_err as fs;
use mlb_store::{EPOCH, Import};

use super::mirror::Mirror;
use crate::error::Result;
use crate::pin::Tag;
use crate::tool;

const CONFIG: &str = "[core]\n\trepositoryformatversion = 0\n\tfilemode = true\n";

impl Mirror<'_> {
    pub(super) fn import_history(
        &self,
        commit: &str,
        tag: Option<&Tag>,
        folder: &Path,
        import: &mut Import,
    ) -> Result<()> {
        let scratch = self.fetcher.store.scratch()?;
        // The mirror's objects in a repository without its refs, which would sway the pack's order.
        fs::create_dir(scratch.path().join("refs"))?;
        fs::write(scratch.path().join("HEAD"), commit)?;
        let git = || {
            let mut git = self.git();
            git.env("GIT_DIR", scratch.path())
                .env("GIT_OBJECT_DIRECTORY", self.folder.join("objects"));
            git.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
            git
        };
        let mut texts =
            vec![("HEAD".to_owned(), format!("{commit}\n")), ("config".into(), CONFIG.into())];
        let (kept, boundary) = self.commits_within_depth(commit)?;
        let mut revisions: String =
            boundary.iter().map(|commit| format!("--shallow {commit}\n")).collect();
        revisions += &format!("{commit}\n");
        if !boundary.is_empty() {
            texts.push((
                "shallow".into(),
                boundary.iter().map(|commit| format!("{commit}\n")).collect(),
            ));
        }
        if let Some(Tag { name, commit }) = tag.filter(|tag| kept.contains(&tag.commit)) {
            // Annotated, whatever it was upstream, so that a plain `git describe` finds it.
            let object = format!(
                "object {commit}\ntype commit\ntag {name}\ntagger mlb <> {EPOCH} +0000\n\n"
            );
            let id = self
                .ask(
                    git()
                        .args(["hash-object", "-t", "tag", "-w", "--stdin"])
                        .stdin(tool::input(object.as_bytes())?),
                )?
                .text();
            revisions += &format!("{id}\n");
            texts.push(("packed-refs".into(), format!("{id} refs/tags/{name}\n")));
        }
        // The store compresses and deduplicates it, and versions of zlib would differ.
        let options = [
            "--revs",
            "--quiet",
            "--threads=1",
            "--compression=0",
            "--no-reuse-object",
            "--no-use-bitmap-index",
            "--delta-base-offset",
        ];
        let mut pack = git();
        pack.arg("pack-objects")
            .args(options)
            .arg(scratch.path().join("pack"))
            .stdin(tool::input(revisions.as_bytes())?);
        let pack = format!("pack-{}", self.ask(&mut pack)?.text());
        self.ask(git().args(["read-tree", commit]))?;

        for (name, inside) in [
            ("index".to_owned(), ""),
            (format!("{pack}.pack"), "objects/pack"),
            (format!("{pack}.idx"), "objects/pack"),
        ] {
            let mut file = fs::File::open(scratch.path().join(&name))?;
            import.file(
                &folder.join(inside).join(name),
                0o644,
                file.metadata()?.len(),
                &mut file,
            )?;
        }
        for (name, text) in texts {
            import.file(&folder.join(name), 0o644, text.len() as u64, &mut text.as_bytes())?;
        }
        Ok(import.folder(&folder.join("refs")).map(drop)?)
    }

    /// The commits to keep, and those of them whose parents are left out. The mirror may hold more.
    fn commits_within_depth(&self, tip: &str) -> Result<(BTreeSet<String>, BTreeSet<String>)> {
        let listing = self.ask(self.git().args(["rev-list", "--parents", tip]))?.text();
        let parents: std::collections::HashMap<_, _> =
            listing.lines().map(|line| line.split_once(' ').unwrap_or((line, ""))).collect();
        let (mut kept, mut level) = (BTreeSet::from([tip]), vec![tip]);
        for _ in 1..self.depth().map_or(u32::MAX, |depth| depth.get()) {
            let next = level
                .iter()
                .filter_map(|commit| parents.get(commit))
                .flat_map(|parents| parents.split_whitespace());
            level = next.filter(|parent| kept.insert(parent)).collect();
            if level.is_empty() {
                break;
            }
        }
        let owned = |commits: Vec<&str>| commits.into_iter().map(str::to_owned).collect();
        Ok((owned(kept.into_iter().collect()), owned(level)))
    }
}
