//! Gathering a repository's files: from the store, else the user's hub cache, else the hub.
//!
//! The store has a note under each file's digest. It is a symlink into a tree that has the file, or
//! the downloaded file itself until its tree is whole, so that an interrupted run loses none.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;

use fs_err as fs;
use mlb_store::{Checkout, Import, Store, TreeId};

use super::api::Hub;
use crate::error::Result;
use crate::pin::hub::HubFile;
use crate::sources::pointers::remember_tree;

/// As many as the hub's own client.
const DOWNLOADS: usize = 8;

fn note_of(file: &HubFile) -> String {
    format!("hub-{}", file.digest)
}

/// Notes that `checkout` has these files.
pub(crate) fn remember(store: &Store, files: &[HubFile], checkout: &Checkout) -> Result<()> {
    files.iter().try_for_each(|it| remember_tree(store, &note_of(it), checkout, it.path.as_ref()))
}

enum Found {
    /// In a tree of the store.
    Stored(PathBuf),
    /// In this run's scratch space.
    Own(PathBuf),
}

fn obtain(hub: &Hub, commit: &str, file: &HubFile, own: PathBuf) -> Result<Found> {
    let store = hub.fetcher.store;
    let note = store.upstream_path(&note_of(file))?;
    // Another source may be about to download the same file.
    let _turn = store.lock_upstream(&note_of(file), hub.fetcher.cancel)?;
    if let Ok(target) = note.read_link() {
        let tree: Option<TreeId> = target.iter().find_map(|part| part.to_str()?.parse().ok());
        if let Some(path) =
            note.canonicalize().ok().filter(|_| tree.is_some_and(|it| store.lease(it).is_ok()))
            && file.is_at(&path).unwrap_or(false)
        {
            return Ok(Found::Stored(path));
        }
    } else if mlb_store::copy_file(&note, &own).is_ok() && file.is_at(&own)? {
        return Ok(Found::Own(own));
    }
    mlb_store::remove_all(&own)?;
    // The copy is checked and not the original, which the user may change at any time.
    let cached = hub.cached(&file.digest).filter(|path| path.is_file());
    if cached.is_some_and(|it| mlb_store::copy_file(&it, &own).is_ok()) && file.is_at(&own)? {
        return Ok(Found::Own(own));
    }
    hub.fetcher.cancel.check()?;
    fs::rename(&hub.download(commit, file)?.path, &own)?;
    // If this fails, an interruption only costs the download.
    let _ = (fs::remove_file(&note), fs::hard_link(&own, &note));
    Ok(Found::Own(own))
}

pub(super) fn gather(
    hub: &Hub,
    commit: &str,
    files: &[HubFile],
    similar: &[TreeId],
) -> Result<Checkout> {
    let (store, scratch) = (hub.fetcher.store, hub.fetcher.store.scratch()?);
    let firsts = BTreeMap::from_iter(files.iter().rev().map(|file| (&file.digest, file)));
    let mut distinct = Vec::from_iter(firsts.values().copied());
    // The largest go first, so that all downloads end together.
    distinct.sort_by_key(|file| Reverse(file.size));
    let found = mlb_store::in_parallel(DOWNLOADS, &distinct, |(): &mut (), file| {
        obtain(hub, commit, file, scratch.path().join(file.digest.to_string()))
    })?;

    let mut import = Import::new(store, hub.fetcher.cancel)?;
    for (file, found) in distinct.iter().zip(&found) {
        match found {
            Found::Stored(path) => import.copy_file(file.path.as_ref(), 0o644, path)?,
            Found::Own(path) => import.take_file(file.path.as_ref(), 0o644, path)?,
        }
    }
    for file in files.iter().filter(|file| firsts[&file.digest].path != file.path) {
        import.link_as_copy(file.path.as_ref(), firsts[&file.digest].path.as_ref())?;
    }
    // To drop a file's other name later would move its change time, and the store would hash it again.
    for (file, _) in distinct.iter().zip(&found).filter(|(_, it)| matches!(it, Found::Own(_))) {
        mlb_store::remove_all(&store.upstream_path(&note_of(file))?)?;
    }
    let checkout = import.finish(similar)?;
    remember(store, files, &checkout).map(|()| checkout)
}
