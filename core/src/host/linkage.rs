//! Reads what an ELF file asks of the dynamic loader.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::file::Class;
use elf::{ElfStream, abi};

const MAX_TEXT: usize = 64 << 10;

pub(super) struct Linkage {
    /// The loader passes over a library that was built for another machine.
    pub(super) machine: (u16, Class),
    pub(super) interpreter: Option<PathBuf>,
    pub(super) needed: Vec<String>,
    /// Searched before `LD_LIBRARY_PATH`, also for the libraries' own needs.
    pub(super) rpath: String,
    /// Searched after `LD_LIBRARY_PATH`. A file that has one uses no rpath.
    pub(super) runpath: Option<String>,
}

impl Linkage {
    /// Gives `None` for anything but a readable ELF file.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let file = path.is_file().then(|| File::open(path).ok())??;
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
        let dynamic: Vec<_> = elf.dynamic().ok()?.into_iter().flatten().collect();
        let values =
            |tag| dynamic.iter().filter(move |entry| entry.d_tag == tag).map(|entry| entry.d_val());
        let segments = |kind| elf.segments().iter().filter(move |segment| segment.p_type == kind);
        // A large library's string table has megabytes, so only the wanted strings are read.
        let table = values(abi::DT_STRTAB).next().and_then(|address| {
            segments(abi::PT_LOAD).find_map(|segment| {
                let inside = address.checked_sub(segment.p_vaddr)?;
                segment.p_offset.checked_add(inside).filter(|_| inside < segment.p_filesz)
            })
        });
        let texts = |tag| values(tag).filter_map(|at| text_at(&file, table?.checked_add(at)?));
        let interpreter = segments(abi::PT_INTERP).next();
        let runpath = texts(abi::DT_RUNPATH).next();
        Some(Self {
            machine: (elf.ehdr.e_machine, elf.ehdr.class),
            interpreter: interpreter.and_then(|it| Some(text_at(&file, it.p_offset)?.into())),
            needed: texts(abi::DT_NEEDED).collect(),
            rpath: texts(abi::DT_RPATH).next().filter(|_| runpath.is_none()).unwrap_or_default(),
            runpath,
        })
    }

    /// Whether the file, which lies in `origin`, finds a library by a path relative to itself.
    pub(super) fn depends_on(&self, origin: &Path) -> bool {
        let list = self.runpath.as_ref().unwrap_or(&self.rpath);
        let relative = list.split(':').filter(|entry| entry.contains("ORIGIN"));
        let mut folders = relative.flat_map(|entry| search_folders(entry, origin));
        folders.any(|folder| self.needed.iter().any(|name| folder.join(name).exists()))
    }
}

/// The absolute folders in a search path, for a file that lies in `origin`.
pub(super) fn search_folders(list: &str, origin: &Path) -> Vec<PathBuf> {
    let expand = |entry: &str| match ["$ORIGIN", "${ORIGIN}"]
        .iter()
        .find_map(|token| entry.strip_prefix(token))
    {
        Some(rest) => {
            OsStr::from_bytes(&[origin.as_os_str().as_bytes(), rest.as_bytes()].concat()).into()
        }
        None => PathBuf::from(entry),
    };
    list.split(':').map(expand).filter(|folder| folder.is_absolute()).collect()
}

fn text_at(file: &File, offset: u64) -> Option<String> {
    [256, MAX_TEXT].into_iter().find_map(|size| {
        let mut bytes = vec![0; size];
        let length = file.read_at(&mut bytes, offset).ok()?;
        Some(CStr::from_bytes_until_nul(&bytes[..length]).ok()?.to_str().ok()?.to_owned())
    })
}
