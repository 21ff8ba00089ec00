//! Looking into compressed files, such as wheels, conda packages and tarballs.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use crate::archive::{decompressed, is_compressed};

/// Gives the first thing that `find` finds in a file, in what that decompresses to, or in an entry of it
/// if it is a zip. What only begins like an archive is searched as far as it can be read.
pub fn find_in_file<T>(
    path: &Path,
    find: impl Fn(&mut dyn Read) -> io::Result<Option<T>>,
) -> io::Result<Option<T>> {
    let open = || fs_err::File::open(path).map(BufReader::new);
    let mut file = open()?;
    let (is_zip, is_compressed) =
        (file.fill_buf()?.starts_with(b"PK\x03\x04"), is_compressed(&mut file)?);
    let inside =
        |stream: &mut dyn Read| find(&mut decompressed(BufReader::new(stream)).ok()?).ok()?;
    Ok(match find(&mut file)? {
        None if is_zip => zip::ZipArchive::new(open()?).ok().and_then(|mut archive| {
            (0..archive.len()).find_map(|position| inside(&mut archive.by_index(position).ok()?))
        }),
        None if is_compressed => inside(&mut open()?),
        found => found,
    })
}
