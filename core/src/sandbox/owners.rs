//! Owners in an image: the helper sets them before the step, and takes them off afterwards, so that
//! all that it leaves is the user's to read and remove.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::{Wardrobe, remove_all};
use rustix::process::{Gid, Uid};

use super::{Access, Image, OUTPUT, Request, Source, User, WARDROBE};
use crate::host::ids::Ids;

pub(super) fn files_of_cache(cache: &Path) -> PathBuf {
    cache.join("files")
}

pub(super) fn give(path: &Path, Access { mode, uid, gid }: Access) -> io::Result<()> {
    if (uid, gid) != (0, 0) {
        fs::os::unix::fs::chown(path, Some(uid), Some(gid))?;
    }
    fs::set_permissions(path, PermissionsExt::from_mode(mode))
}

pub(super) fn around(
    request: &Request,
    image: &Image,
    run: impl FnOnce() -> io::Result<i32>,
) -> io::Result<i32> {
    image.litter.iter().for_each(|folder| _ = remove_all(folder));
    let mut caches = Vec::new();
    let prepared = request.mounts.iter().try_for_each(|mount| match &mount.source {
        Source::Writable(path) if image.ids != Ids::One => {
            fs::os::unix::fs::chown(path, Some(image.user.uid), Some(image.user.gid))
        }
        Source::Cache(cache, access) if !caches.contains(&cache) => {
            caches.push(cache);
            open_cache(cache, *access)
        }
        _ => Ok(()),
    });
    let status = prepared.and_then(|()| run());

    let undress = |folder: PathBuf, wardrobe: PathBuf| Wardrobe::undress(&folder)?.save(&wardrobe);
    for cache in caches {
        if undress(files_of_cache(cache), cache.join(WARDROBE)).is_err() {
            remove_all(cache)?;
        }
    }
    let status = status.and_then(|status| match status {
        0 => undress(request.scratch.join(OUTPUT), request.scratch.join(WARDROBE)).map(|()| 0),
        failed => Ok(failed),
    });
    for entry in fs::read_dir(&request.scratch)? {
        let entry = entry?;
        let is_result = [OUTPUT, WARDROBE].iter().any(|name| entry.file_name() == *name);
        if !(is_result && matches!(status, Ok(0))) {
            remove_all(&entry.path())?;
        }
    }
    status
}

fn open_cache(cache: &Path, access: Access) -> io::Result<()> {
    let files = files_of_cache(cache);
    fs::create_dir_all(&files)?;
    give(cache, Access::roots(0o700))?;
    give(&files, access)?;
    Wardrobe::load(&cache.join(WARDROBE)).unwrap_or_default().dress_cache(&files)
}

pub(super) fn become_user(user: &User) -> io::Result<()> {
    // Any user may then open /dev/stdout.
    rustix::fs::fchmod(io::stdout(), 0o666.into())?;
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups =
        user.groups.as_ref().map(|groups| groups.iter().map(|gid| Gid::from_raw(*gid)).collect());
    let changed = (groups
        .map_or(Ok(()), |groups: Vec<_>| rustix::thread::set_thread_groups(&groups)))
    .and_then(|()| rustix::thread::set_thread_res_gid(gid, gid, gid))
    .and_then(|()| rustix::thread::set_thread_res_uid(uid, uid, uid));
    changed.map_err(|errno| {
        io::Error::other(format!(
            "cannot become the user {}:{} ({errno}); an ordinary user needs that many ids in \
             /etc/subuid and /etc/subgid",
            user.uid, user.gid
        ))
    })
}
