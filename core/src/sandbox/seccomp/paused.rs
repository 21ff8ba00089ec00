//! A system call that the filter has paused, and the means to read its arguments.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::{ARCH, X32};
use crate::sandbox::sys;

const PAGE: u64 = 4096;
/// Most paths and arguments are shorter, and so take one read.
const FIRST_READ: u64 = 256;
/// The kernel's limit on one argument of a program.
const MAX_TEXT: usize = 128 << 10;

/// Where a path is among a call's arguments.
#[derive(Clone, Copy)]
pub(in crate::sandbox) enum Argument {
    Plain(usize),
    /// A folder's descriptor is at this position, and a path relative to it at the next.
    At(usize),
}

pub(in crate::sandbox) struct PausedCall(pub(in crate::sandbox) libc::seccomp_notif);

impl PausedCall {
    /// The call's number. An error means that it is one of another architecture.
    pub(in crate::sandbox) fn number(&self) -> io::Result<libc::c_long> {
        let is_native = self.0.data.arch == ARCH && (self.0.data.nr as u32) < X32;
        is_native
            .then_some(self.0.data.nr.into())
            .ok_or_else(|| io::Error::other("it is a 32-bit program"))
    }

    pub(in crate::sandbox) fn argument(&self, position: usize) -> u64 {
        self.0.data.args[position]
    }

    /// The calling thread's folder in `/proc`.
    pub(in crate::sandbox) fn process(&self) -> PathBuf {
        format!("/proc/{}", self.0.pid).into()
    }

    /// Reads the thread's memory. It returns fewer bytes where the mapping ends.
    pub(in crate::sandbox) fn read(&self, address: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let len = match sys::read_memory(self.0.pid, address, &mut bytes) {
            Ok(len) => len,
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => 0,
            // Older container profiles deny that call, but not this file.
            Err(_) => {
                File::open(self.process().join("mem"))?.read_at(&mut bytes, address).unwrap_or(0)
            }
        };
        bytes.truncate(len);
        Ok(bytes)
    }

    pub(in crate::sandbox) fn word(&self, address: u64) -> io::Result<Option<u64>> {
        Ok(self.read(address, 8)?.first_chunk().copied().map(u64::from_ne_bytes))
    }

    /// Reads up to a NUL. A bad address gives an empty text.
    pub(in crate::sandbox) fn text(&self, address: u64) -> io::Result<OsString> {
        let mut text = Vec::new();
        while address != 0 && text.len() < MAX_TEXT {
            let from = address.wrapping_add(text.len() as u64);
            let most = if text.is_empty() { FIRST_READ } else { PAGE };
            let mut piece = self.read(from, most.min(PAGE - from % PAGE) as usize)?;
            let end = memchr::memchr(0, &piece).or(piece.is_empty().then_some(0));
            piece.truncate(end.unwrap_or(usize::MAX));
            text = if text.is_empty() { piece } else { [text, piece].concat() };
            if end.is_some() {
                break;
            }
        }
        Ok(OsString::from_vec(text))
    }

    /// The descriptor that a path is relative to, and the path's address.
    pub(in crate::sandbox) fn locate(&self, argument: Argument) -> (i32, u64) {
        match argument {
            Argument::Plain(at) => (libc::AT_FDCWD, self.argument(at)),
            Argument::At(at) => (self.argument(at) as i32, self.argument(at + 1)),
        }
    }

    /// The path of one of the thread's descriptors, or of its working folder. `None` stands for a bad
    /// descriptor, on which the call itself will fail.
    pub(in crate::sandbox) fn path_of(&self, descriptor: i32) -> io::Result<Option<PathBuf>> {
        let link = match descriptor {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.0.pid),
            _ => format!("/proc/{}/fd/{descriptor}", self.0.pid),
        };
        match std::fs::read_link(link) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            path => path.map(Some),
        }
    }
}
