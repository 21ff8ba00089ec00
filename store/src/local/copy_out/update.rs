//! This module brings an `-o` folder up to date. Each entry is written beside its place and then renamed, so
//! that whatever a crash leaves is either listed in the marker or has a temporary name.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fs_err as fs;
use rayon::prelude::*;
use rustix::fs::{CWD, Mode};

use super::changes::{Changes, Wanted, is_bytecode, is_executable, source_of_bytecode};
use super::marker::{Content, Marker, Stamp, TEMPORARY, Written};
use crate::format::tree::{EPOCH, FAR_FUTURE, Node};
use crate::local::pyc;
use crate::{FileId, Result, crash_point, fsutil, sparse};

const SECOND: i64 = 1_000_000_000;

pub(super) struct Update<'a> {
    root: &'a Path,
    changes: &'a Changes<'a>,
    /// The times in the trees, oldest first. Copies get the present, a microsecond apart in this order.
    tree_times: Vec<i64>,
    /// The present time, in nanoseconds.
    now: i64,
}

impl<'a> Update<'a> {
    pub(super) fn new(root: &'a Path, changes: &'a Changes<'a>) -> Self {
        let times: BTreeSet<_> =
            changes.wanted.iter().map(|(_, wanted)| wanted.meta.mtime).collect();
        // rsync compares whole seconds, so a file must not be replaced within the second that it shows.
        let now = fsutil::now_nanos();
        let is_too_new = |(path, present): (&Path, &super::changes::Present)| {
            present.metadata.mtime() == now / SECOND
                && changes.wanted.contains_key(path)
                && !changes.is_in_place(path)
        };
        if changes.present.iter().any(is_too_new) {
            std::thread::sleep(Duration::from_nanos((SECOND - now % SECOND) as u64));
        }
        Self { root, changes, tree_times: times.into_iter().collect(), now: fsutil::now_nanos() }
    }

    pub(super) fn run(&self) -> Result<()> {
        let Changes { wanted, present } = self.changes;
        let unstamped = |content| Written { content, stamp: None, is_executable: None };
        let old = present.iter().filter(|(_, present)| present.is_mlbs);
        let old = old.filter_map(|(path, present)| Some((path, unstamped(present.content?))));
        let new = wanted.iter().filter(|(path, _)| !self.changes.has_users_mode(path));
        let new = new.map(|(path, wanted)| (path, unstamped(wanted.content)));
        Marker::write(self.root, old.chain(new))?;

        self.remove_old()?;
        for (path, wanted) in wanted.iter().filter(|(path, _)| !self.changes.is_in_place(path)) {
            if wanted.content == Content::Folder {
                fs::create_dir(self.root.join(path))?;
                fsutil::set_mode(&self.root.join(path), wanted.meta.folder_mode())?;
            }
        }
        crash_point("copy begun");
        // Bytecode needs the time of its source, and a hard link needs the file's first name.
        let mut firsts = HashMap::new();
        let (mut early, mut late) = (Vec::new(), Vec::new());
        for (path, wanted) in wanted.iter().filter(|(_, wanted)| wanted.content != Content::Folder)
        {
            let first = match wanted.node {
                Some(Node::File(file)) if file.link_label.is_some() => {
                    Some(*firsts.entry(file).or_insert(path)).filter(|first| *first != path)
                }
                _ => None,
            };
            let group = if first.is_some() || is_bytecode(path) { &mut late } else { &mut early };
            group.push((path, wanted, first));
        }
        for group in [early, late] {
            group
                .par_iter()
                .try_for_each(|(path, wanted, first)| self.put(path, wanted, *first))?;
        }
        self.write_final_marker()
    }

    /// Removes mlb's entries that are no longer wanted. A folder stays if the user has something in it.
    fn remove_old(&self) -> Result<()> {
        for (path, present) in self.changes.present.iter().rev() {
            let wanted = self.changes.wanted.get(path).map(|wanted| wanted.content);
            let is_renamed_over =
                !present.metadata.is_dir() && wanted.is_some_and(|new| new != Content::Folder);
            if !present.is_mlbs || is_renamed_over || self.changes.is_in_place(path) {
                continue;
            }
            let path = self.root.join(path);
            match if present.metadata.is_dir() {
                fs::remove_dir(path)
            } else {
                fs::remove_file(path)
            } {
                Err(error) if error.kind() == std::io::ErrorKind::DirectoryNotEmpty => {}
                removed => _ = fsutil::if_found(removed)?,
            }
        }
        Ok(())
    }

    /// The source of a `.pyc`, with its entry.
    fn source_of(&self, path: &Path) -> Option<(PathBuf, &Wanted<'_>)> {
        let source = source_of_bytecode(path)?;
        self.changes.wanted.get(&source).map(|wanted| (source, wanted))
    }

    fn put(&self, relative: &Path, wanted: &Wanted, first_name: Option<&Path>) -> Result<()> {
        let (path, source) = (self.root.join(relative), self.source_of(relative));
        let mut related =
            source.iter().map(|(path, _)| &**path).chain(first_name).chain([relative]);
        if related.all(|path| self.changes.is_in_place(path)) {
            let has_other_mode = !self.changes.has_users_mode(relative)
                && is_executable(wanted.meta.mode)
                    != is_executable(path.symlink_metadata()?.mode());
            if has_other_mode && matches!(wanted.content, Content::File(_)) {
                fsutil::set_mode(&path, wanted.meta.file_mode())?;
            }
            return Ok(());
        }
        let name = FileId::of(relative.as_os_str().as_bytes());
        let new = path.with_file_name(format!("{TEMPORARY}{name:.16}"));
        match (wanted.node, first_name) {
            // A link fails at the filesystem's limit, and the file is then copied.
            (_, Some(first)) if std::fs::hard_link(self.root.join(first), &new).is_ok() => {}
            (Some(Node::Symlink(link)), _) => fs::os::unix::fs::symlink(link.target(), &new)?,
            (Some(Node::Fifo(meta)), _) => {
                let mode = Mode::from_raw_mode(meta.file_mode());
                rustix::fs::mkfifoat(CWD, &new, mode).map_err(fsutil::at(&new))?
            }
            _ => {
                let (subfolder, checkout) = wanted.origin;
                let inside = relative.strip_prefix(subfolder).unwrap_or(relative);
                sparse::copy_new(&checkout.locate(inside)?, &new)?
            }
        }
        if let Some((path, Wanted { node: Some(Node::File(file)), .. })) = &source {
            let (size, mtime_before) = (file.blob.size, file.meta.mtime);
            let mtime_after = fs::metadata(self.root.join(path))?.mtime();
            pyc::correct(&new, &pyc::Source { size, mtime_before, mtime_after })?;
            fsutil::set_mode(&new, wanted.meta.file_mode())?;
        }
        fsutil::set_mtime_nanos(&new, self.time_for(wanted.meta.mtime))?;
        Ok(fs::rename(new, path)?)
    }

    fn time_for(&self, tree_time: i64) -> i64 {
        if tree_time >= FAR_FUTURE {
            // A file dated far ahead must stay so, and its time must still differ from the last copy's.
            return self.now + (FAR_FUTURE - EPOCH) * SECOND;
        }
        self.now + 1000 * self.tree_times.partition_point(|time| *time < tree_time) as i64
    }

    fn write_final_marker(&self) -> Result<()> {
        let own = Vec::from_iter(self.changes.wanted.iter());
        let own = own.into_par_iter().filter(|(path, _)| !self.changes.has_users_mode(path));
        let entries = own.map(|(path, wanted)| {
            let found = fs::symlink_metadata(self.root.join(path))?;
            // An edit that came during the copy must not get the stamp of mlb's own file.
            let before = self.changes.present.get(path).map(|old| Stamp::of(&old.metadata));
            let is_as_written = before == Some(Stamp::of(&found))
                || fsutil::nanos(found.mtime(), found.mtime_nsec())
                    == self.time_for(wanted.meta.mtime);
            let stamp = (found.is_file() && is_as_written).then(|| Stamp::of(&found));
            let is_executable = found.is_file().then(|| is_executable(found.mode()));
            Ok((path, Written { content: wanted.content, stamp, is_executable }))
        });
        Ok(Marker::write(self.root, entries.collect::<Result<Vec<_>>>()?.into_iter())?)
    }
}
