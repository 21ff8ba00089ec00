//! Runs a request in Linux namespaces. The helper's child is the first process of the step's PID
//! namespace, so the kernel ends all others when it exits.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;

use fs_err as fs;
use rustix::process::{getegid, geteuid};
use rustix::thread::{CapabilitySet, UnshareFlags};

use super::ids::Ids;
use super::protocol::{self, AWAITING_IDS, LISTENING, STOPPED};
use super::watch::Journal;
use super::{
    Image, InteractiveMode, Request, command, layout, mirror, mount_points, mounts, overlay,
    owners, supervisor, sys,
};

/// What root may do in an image. As in a container it cannot mount, and so cannot undo a mount.
const CAPABILITIES: [CapabilitySet; 13] = [
    CapabilitySet::AUDIT_WRITE,
    CapabilitySet::CHOWN,
    CapabilitySet::DAC_OVERRIDE,
    CapabilitySet::FOWNER,
    CapabilitySet::FSETID,
    CapabilitySet::KILL,
    CapabilitySet::NET_BIND_SERVICE,
    CapabilitySet::NET_RAW,
    CapabilitySet::SETFCAP,
    CapabilitySet::SETGID,
    CapabilitySet::SETPCAP,
    CapabilitySet::SETUID,
    CapabilitySet::SYS_CHROOT,
];

pub(super) fn run(request: &Request) -> io::Result<i32> {
    let mut namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    namespaces.set(UnshareFlags::NEWNET, !request.network);
    match &request.image {
        Some(image) => in_image(request, image, namespaces),
        None if request.interactive == Some(InteractiveMode::OnHost) => beside_host(request),
        None => on_host(request, namespaces | UnshareFlags::NEWPID),
    }
}

fn on_host(request: &Request, namespaces: UnshareFlags) -> io::Result<i32> {
    overlay::prepare_trees(request)?;
    // Root first tries without a user namespace, in which it could not enter other users' folders.
    if sys::unshare(namespaces).is_err() {
        become_only_user(0, 0, namespaces)?;
    }
    command::run(request, || {
        let journal = Journal::of(request)?;
        enter(request)?;
        // This namespace does not own the mounts, so nothing in it can undo them.
        become_only_user(layout::USER_ID, layout::USER_ID, UnshareFlags::empty())?;
        rustix::thread::set_no_new_privs(true)?;
        supervisor::start(request, journal)
    })
}

/// Runs the command of `mlb run` as the calling user, in a new mount namespace and no other.
fn beside_host(request: &Request) -> io::Result<i32> {
    overlay::prepare_trees(request)?;
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let is_mapped = sys::unshare(UnshareFlags::NEWNS).is_err();
    if is_mapped {
        become_only_user(0, 0, UnshareFlags::NEWNS)?;
    }
    command::run_to_the_last_process(request, || {
        mirror::enter_root(request)?;
        if is_mapped { become_only_user(uid, gid, UnshareFlags::empty()) } else { Ok(()) }
    })
}

/// Runs a step in an image. The helper stays outside the step's mounts, as root of the user
/// namespace, so that it can clean up files of any owner afterwards.
fn in_image(request: &Request, image: &Image, namespaces: UnshareFlags) -> io::Result<i32> {
    if image.ids == Ids::One {
        become_only_user(0, 0, UnshareFlags::empty())?;
    } else {
        sys::unshare(UnshareFlags::NEWUSER).map_err(denied)?;
        // Only a process outside the namespace can map more than one id, so mlb does that.
        protocol::tell(AWAITING_IDS)?;
        if io::stdin().read_line(&mut String::new())? == 0 {
            return Ok(STOPPED);
        }
    }
    owners::with_owners(request, image, || {
        overlay::prepare_trees(request)?;
        mount_points::around(request, image, || {
            sys::unshare(UnshareFlags::NEWPID).map_err(denied)?;
            command::run(request, || enter_image(request, image, namespaces))
        })
    })
}

fn enter_image(request: &Request, image: &Image, namespaces: UnshareFlags) -> io::Result<()> {
    let journal = Journal::of(request)?;
    sys::unshare(namespaces).map_err(denied)?;
    enter(request)?;
    owners::make_workdir(&request.workdir, image)?;
    let kept: CapabilitySet = CAPABILITIES.into_iter().collect();
    for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        // The query fails for a capability that this kernel does not have.
        if !kept.contains(capability)
            && rustix::thread::capability_is_in_bounding_set(capability).is_ok()
        {
            rustix::thread::remove_capability_from_bounding_set(capability)?;
        }
    }
    // The supervisor's threads must keep root's rights, but a new user namespace takes one thread.
    match (&image.ids, image.user.uid) {
        _ if image.emulates_users => supervisor::start(request, journal),
        (Ids::One, 0) => supervisor::start(request, journal),
        (Ids::One, uid) => become_only_user(uid, image.user.gid, UnshareFlags::empty())
            .and_then(|()| supervisor::start(request, journal)),
        _ => supervisor::start(request, journal).and_then(|()| owners::become_user(&image.user)),
    }
}

fn enter(request: &Request) -> io::Result<()> {
    mounts::enter_root(request)?;
    rustix::system::sethostname(layout::HOST_NAME.as_bytes())?;
    if !request.network {
        sys::raise_loopback()?;
        super::network_use::open_counters();
    }
    if let Some(port) = request.served_port {
        // A listener stays in the network namespace where it was made, so mlb can serve the step on it.
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        protocol::send_files(io::stdin(), &[listener.as_fd()])?;
        protocol::tell(LISTENING)?;
    }
    Ok(())
}

/// Enters a new user namespace in which the current user has the given ids, and there are no others.
fn become_only_user(uid: u32, gid: u32, with: UnshareFlags) -> io::Result<()> {
    let (outer_uid, outer_gid) = (geteuid().as_raw(), getegid().as_raw());
    let entered = sys::unshare(UnshareFlags::NEWUSER | with).and_then(|()| {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {outer_uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {outer_gid} 1"))
    });
    entered.map_err(denied)
}

fn denied(error: io::Error) -> io::Error {
    // The kernel words a limit of `user.max_*_namespaces` as a full disk.
    if error.kind() == io::ErrorKind::StorageFull {
        return io::Error::other("this system allows no more namespaces");
    }
    io::Error::other(format!("this system denies user namespaces ({error})"))
}
