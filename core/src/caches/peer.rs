//! Who is at the other end of a connection on loopback.

use std::net::{SocketAddr, TcpStream};

/// Whether the peer is this user or root. Anyone else could plant an object in every later build.
pub(crate) fn is_trusted(stream: &TcpStream) -> bool {
    let own = rustix::process::geteuid().as_raw();
    user_of(stream).is_some_and(|user| user == own || user == 0)
}

/// The kernel lists each socket with both its addresses and its owner.
fn user_of(stream: &TcpStream) -> Option<u32> {
    let listed = |address| match address {
        SocketAddr::V4(address) => Some(format!(
            "{:08X}:{:04X}",
            u32::from_ne_bytes(address.ip().octets()),
            address.port()
        )),
        SocketAddr::V6(_) => None,
    };
    let (theirs, ours) = (listed(stream.peer_addr().ok()?)?, listed(stream.local_addr().ok()?)?);
    // Java connects to an IPv4 address from an IPv6 socket, whose addresses end the same.
    ["/proc/net/tcp", "/proc/net/tcp6"].iter().find_map(|table| {
        std::fs::read_to_string(table).ok()?.lines().find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            // A socket that has been closed is listed as root's, without an inode.
            let is_open = *fields.get(9)? != "0";
            (is_open && fields[1].ends_with(&theirs) && fields[2].ends_with(&ours))
                .then(|| fields[7].parse().ok())?
        })
    })
}
