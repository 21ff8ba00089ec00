//! Unpacking tar and zip archives straight into a tree, without trusting their contents.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use fs_err::File;
use mlb_store::{Import, Result};
use tar::EntryType;
use zip::read::ZipFile;

/// The limit on one entry's headers. The tar crate holds long names and PAX records in memory.
const MAX_HEADERS: u64 = 1 << 20;
/// The limit on what follows a tar's last entry, which is normally a few blocks of zeros.
const MAX_PADDING: u64 = 1 << 30;
const MAX_XZ_MEMORY: u64 = 1 << 31;

pub(crate) fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

/// Unpacks an archive. Its format is told by its first bytes, since a URL need not end in a file name.
pub(crate) fn unpack(path: &Path, strip: usize, import: &mut Import) -> Result<()> {
    let mut file = BufReader::with_capacity(256 << 10, File::open(path)?);
    match file.fill_buf()? {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => unpack_zip(file, strip, import),
        _ => unpack_tar(decompressed(file)?, strip, import),
    }
}

enum Compression {
    Gzip,
    Bzip2,
    Xz,
    Zstd,
}

fn compression(stream: &mut impl BufRead) -> io::Result<Option<Compression>> {
    Ok(match stream.fill_buf()? {
        [0x1f, 0x8b, ..] => Some(Compression::Gzip),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Compression::Bzip2),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Compression::Xz),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Some(Compression::Zstd)
        }
        _ => None,
    })
}

pub(crate) fn is_compressed(stream: &mut impl BufRead) -> io::Result<bool> {
    Ok(compression(stream)?.is_some())
}

pub(crate) fn decompressed<'a>(mut stream: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match compression(&mut stream)? {
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
        Some(Compression::Bzip2) => Box::new(bzip2::bufread::MultiBzDecoder::new(stream)),
        Some(Compression::Xz) => {
            let flags = liblzma::stream::CONCATENATED;
            let decoder = liblzma::stream::Stream::new_stream_decoder(MAX_XZ_MEMORY, flags)?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(stream, decoder))
        }
        Some(Compression::Zstd) => {
            let mut decoder = zstd::Decoder::with_buffer(stream)?;
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
        None => Box::new(stream),
    })
}

/// An entry's path without `strip` leading folders, if any is left. As in tar, `./` counts as a folder.
pub(crate) fn stripped(path: &[u8], strip: usize) -> io::Result<Option<PathBuf>> {
    let parts =
        Path::new(OsStr::from_bytes(path)).components().filter(|part| *part != Component::RootDir);
    if parts.clone().any(|part| part == Component::ParentDir) {
        let name: String = String::from_utf8_lossy(path).chars().take(200).collect();
        return Err(invalid(&format!("the entry {name:?} leads out of the tree")));
    }
    let rest: PathBuf = parts.skip(strip).collect();
    Ok(rest.file_name().is_some().then_some(rest))
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// The tar must end in a block of zeros. One that was cut between two entries would otherwise look
    /// whole.
    Marked,
    /// The stream may also stop right after an entry.
    Any,
}

/// A tar stream that fails once more than `allowance` bytes are read, or if it ends too early.
pub(crate) struct Limited<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
    /// How many zeros to supply if the stream ends here, in place of the missing closing blocks.
    padding: &'a Cell<usize>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut len = self.inner.read(buffer)?;
        if len == 0 && !buffer.is_empty() {
            len = buffer.len().min(self.padding.get());
            if len == 0 {
                return Err(invalid("it is cut short, or is no archive"));
            }
            buffer[..len].fill(0);
            self.padding.set(self.padding.get() - len);
        }
        let left = self.allowance.get().checked_sub(len as u64);
        self.allowance.set(left.ok_or_else(|| invalid("an entry has over 1 MiB of headers"))?);
        Ok(len)
    }
}

pub(crate) fn each_entry<R: Read>(
    stream: R,
    ending: Ending,
    mut visit: impl FnMut(&mut tar::Entry<Limited<R>>) -> Result<()>,
) -> Result<()> {
    let between_entries = if ending == Ending::Any { 1024 } else { 0 };
    let (allowance, padding) = (Cell::new(MAX_HEADERS), Cell::new(between_entries));
    let mut archive =
        tar::Archive::new(Limited { inner: stream, allowance: &allowance, padding: &padding });
    for entry in archive.entries()? {
        // The tar crate's message would quote raw bytes of the file.
        let mut entry = entry.map_err(|error| match error.kind() {
            io::ErrorKind::Other => invalid("it is damaged, or is no archive"),
            _ => error,
        })?;
        allowance.set(entry.size().saturating_add(MAX_HEADERS));
        padding.set(0);
        let is_file = entry.header().entry_type().is_file();
        let extensions = is_file.then(|| entry.pax_extensions()).transpose()?.flatten();
        let mut extensions = extensions.into_iter().flatten().flatten();
        if extensions.any(|extension| extension.key_bytes().starts_with(b"GNU.sparse.")) {
            let why = "it holds a sparse file in the PAX format, which mlb cannot read";
            return Err(invalid(why).into());
        }
        visit(&mut entry)?;
        padding.set(between_entries);
    }
    // Read on, so that the decompressor reaches its checksum and checks it.
    io::copy(&mut archive.into_inner().inner.take(MAX_PADDING), &mut io::sink())?;
    Ok(())
}

/// Whether an entry is a folder. Old archives mark one only by a trailing slash.
pub(crate) fn is_folder(entry: &tar::Entry<impl Read>) -> bool {
    entry.header().entry_type().is_dir() || entry.path_bytes().ends_with(b"/")
}

fn unpack_tar(stream: impl Read, strip: usize, import: &mut Import) -> Result<()> {
    each_entry(stream, Ending::Marked, |entry| {
        let Some(path) = stripped(&entry.path_bytes(), strip)? else { return Ok(()) };
        let link = entry.link_name_bytes().unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            _ if is_folder(entry) => import.folder(&path).map(drop),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                import.file(&path, entry.header().mode()?, entry.size(), entry)
            }
            EntryType::Symlink => import.symlink(&path, Path::new(OsStr::from_bytes(&link))),
            EntryType::Link => {
                import.link_as_copy(&path, &stripped(&link, strip)?.unwrap_or_default())
            }
            // Devices, FIFOs and archive-wide headers are skipped.
            _ => Ok(()),
        }
    })
}

fn unpack_zip(file: BufReader<File>, strip: usize, import: &mut Import) -> Result<()> {
    let mut archive = zip::ZipArchive::new(file).map_err(io::Error::from)?;
    for position in 0..archive.len() {
        let mut entry = archive.by_index(position).map_err(io::Error::from)?;
        let name = name_in_zip(&entry)?;
        let Some(path) = stripped(name.as_bytes(), strip)? else { continue };
        if name.ends_with('/') {
            import.folder(&path)?;
        } else if entry.is_symlink() {
            let mut target = Vec::new();
            (&mut entry).take(MAX_HEADERS).read_to_end(&mut target)?;
            import.symlink(&path, Path::new(OsStr::from_bytes(&target)))?;
        } else {
            import.file(&path, entry.unix_mode().unwrap_or(0o644), entry.size(), &mut entry)?;
        }
        finish_zip_entry(&mut entry)?;
    }
    Ok(())
}

pub(crate) fn name_in_zip(entry: &ZipFile<impl Read>) -> io::Result<String> {
    Ok(match str::from_utf8(entry.name_raw()) {
        // Many tools write UTF-8 without saying so.
        Ok(name) => name.replace('\\', "/"),
        Err(_) => entry.name()?.replace('\\', "/"),
    })
}

/// Reading to the end checks the entry's CRC.
pub(crate) fn finish_zip_entry(entry: &mut impl Read) -> io::Result<()> {
    match entry.read(&mut [0])? {
        0 => Ok(()),
        _ => Err(invalid("an entry is longer than it says")),
    }
}
