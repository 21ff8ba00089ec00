//! Mounts a tree so that a step can write to it: as an overlay of its layers, or as a copy.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::{KeptMetadata, MetadataLayer, reworded};
use rustix::fs::StatVfsMountFlags;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use rustix::process::{getegid, geteuid};

use super::protocol::{self, SERVE_TREE};
use super::{Layers, Lower, Request, copy, metadata_table_of};

/// The extension of the layer that lies right below the upper folder.
const TOP_LAYER: &str = "top";

/// Writes the copies of trees, and the layers that give an image's files their owners, which the
/// store's files lack. It runs before the step has mounts of its own.
pub(super) fn prepare_trees(request: &Request) -> io::Result<()> {
    let ownership = request.ownership();
    for layers @ Layers { is_copy, lower, metadata_layer, upper, spare } in request.trees() {
        if *is_copy {
            copy::fill(layers, ownership)?;
            continue;
        }
        for lower in lower {
            if let Lower::Metadata { folder, to_write: Some((file, source)) } = lower {
                let draft = &file.with_added_extension("draft");
                KeptMetadata::write(
                    &MetadataLayer::load(file)?,
                    source,
                    (draft, folder),
                    ownership,
                )?;
            }
        }
        if let Some(file) = metadata_layer {
            let (entries, layer) = (MetadataLayer::load(file)?, spare.with_extension(TOP_LAYER));
            fs::create_dir(&layer)?;
            entries.fill(&layer, &[], ownership)?;
            if !request.has_failed_build() || !metadata_table_of(upper).exists() {
                entries.apply_to_top(upper, ownership)?;
            }
        }
    }
    Ok(())
}

/// `locate` says where a path of the host is now.
pub(super) fn mount(
    layers: &Layers,
    locate: fn(&Path) -> PathBuf,
    target: &Path,
    flags: MountFlags,
) -> io::Result<()> {
    if layers.is_copy {
        return Ok(mount::mount_bind(locate(&layers.upper), target)?);
    }
    let [work, served, top] =
        ["work", "served", TOP_LAYER].map(|it| layers.spare.with_extension(it));
    fs::create_dir(locate(&work))?;
    // Folders are named by descriptor, so that a comma or colon in a path is not read as syntax.
    let mut open = Vec::new();
    let mut name = |path: &Path| -> io::Result<String> {
        let folder = fs::File::open(locate(path))?;
        let name = format!("/proc/self/fd/{}", folder.as_raw_fd());
        open.push(folder);
        Ok(name)
    };
    let mut lower = Vec::from_iter(layers.metadata_layer.as_ref().map(|_| name(&top)).transpose()?);
    for layer in layers.lower.iter().rev() {
        lower.push(match layer {
            Lower::Folder(folder) => name(folder)?,
            Lower::Metadata { folder, .. } => name(&KeptMetadata::files_in(folder))?,
            Lower::Served(number) => {
                mount_served(*number, &locate("/dev/fuse".as_ref()), &locate(&served))?;
                name(&served)?
            }
        });
    }
    let (lower, upper, work) = (lower.join(":"), name(&layers.upper)?, name(&work)?);
    // Over two filesystems, files would else have another device than their folders, and `du -x` pass them over.
    let is_served = layers.lower.iter().any(|layer| matches!(layer, Lower::Served(_)));
    let xino = if is_served { ",xino=on" } else { "" };
    // `volatile` spares a sync of the whole filesystem: the store syncs what it keeps.
    let options = CString::new(format!(
        "lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile{xino}"
    ))?;
    let mounted = mount::mount("overlay", target, "overlay", flags, options.as_c_str());
    let usable = mounted.and_then(|()| rustix::fs::statvfs(target)).and_then(|found| {
        if !found.f_flag.contains(StatVfsMountFlags::RDONLY) {
            return Ok(());
        }
        // If overlayfs cannot use its work folder, it succeeds with a read-only mount and gives
        // no reason. A write of our own finds a full disk.
        rustix::fs::mkdir(format!("{work}/trial"), 0o700.into()).and(Err(Errno::ROFS))
    });
    usable.map_err(|errno| reworded(errno, |error| format!("overlayfs refused ({error})")))
}

/// Mounts a FUSE filesystem, and leaves its only descriptor to mlb. So if mlb dies, no read waits for ever.
fn mount_served(number: u32, device: &Path, target: &Path) -> io::Result<()> {
    let device = std::fs::File::options().read(true).write(true).open(device);
    let device = device
        .map_err(|error| io::Error::other(format!("cannot open /dev/fuse ({})", error.kind())))?;
    let (fd, uid, gid) = (device.as_raw_fd(), geteuid().as_raw(), getegid().as_raw());
    let options =
        CString::new(format!("fd={fd},rootmode=40000,user_id={uid},group_id={gid},allow_other"))?;
    let flags = MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOATIME;
    fs::create_dir(target)?;
    mount::mount("mlb", target, "fuse", flags, options.as_c_str())
        .map_err(|errno| io::Error::other(format!("FUSE refused ({errno})")))?;
    protocol::send_files(io::stdin(), &[device.as_fd()])?;
    [SERVE_TREE].into_iter().chain(number.to_le_bytes()).try_for_each(protocol::tell)
}
