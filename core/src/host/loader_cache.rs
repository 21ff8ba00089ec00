//! Reads `/etc/ld.so.cache`, in which glibc's dynamic loader looks up a shared library by name.

use std::collections::HashMap;
use std::path::PathBuf;

pub(crate) use crate::sandbox::layout::LOADER_CACHE as PATH;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER: usize = 48;
const ENTRY: usize = 24;

/// One file that the loader may take for a library's name.
#[derive(Debug, PartialEq)]
pub(crate) struct Library {
    pub(crate) path: PathBuf,
    /// The architecture and the processor features that the file is for.
    pub(crate) conditions: (u32, u64),
}

/// The files for each name, in the order in which the loader tries them.
#[derive(Default)]
pub(crate) struct LoaderCache(HashMap<String, Vec<Library>>);

impl LoaderCache {
    /// Gives `None` for a format that only glibc before 2.2 wrote, or for a damaged file.
    pub(crate) fn parse(file: &[u8]) -> Option<Self> {
        // Up to glibc 2.31, a table in the older format comes first.
        let bytes = &file[memchr::memmem::find(file, MAGIC)?..];
        let number = |at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let text = |at: usize| {
            let text = std::ffi::CStr::from_bytes_until_nul(bytes.get(number(at)? as usize..)?);
            Some(text.ok()?.to_string_lossy().into_owned())
        };
        let mut cache = Self::default();
        for at in (0..number(MAGIC.len())? as usize).map(|position| HEADER + position * ENTRY) {
            let features = u64::from_ne_bytes(*bytes.get(at + 16..)?.first_chunk()?);
            let library =
                Library { path: text(at + 8)?.into(), conditions: (number(at)?, features) };
            cache.0.entry(text(at + 4)?).or_default().push(library);
        }
        Some(cache)
    }

    pub(crate) fn get(&self, name: &str) -> &[Library] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }
}
