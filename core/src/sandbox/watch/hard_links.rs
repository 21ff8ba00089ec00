//! `gzip`, `xz` and `bzip2` refuse a file that has other hard links, as every file of the store has.
//! So just before one of them starts, the files that it names are replaced by copies.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const COMPRESSORS: [&str; 12] = [
    "gzip",
    "gunzip",
    "pigz",
    "unpigz",
    "bzip2",
    "bunzip2",
    "xz",
    "unxz",
    "lzma",
    "unlzma",
    "compress",
    "uncompress",
];

/// `folder` is where the program starts. Its `arguments` begin with its name.
pub(super) fn prepare_for(program: &str, arguments: &[OsString], folder: &Path) {
    let has_option = |short: u8, long: &str| {
        arguments.iter().any(|argument| match argument.as_bytes() {
            [b'-', b'-', name @ ..] => name == long.as_bytes(),
            [b'-', letters @ ..] => {
                letters.iter().all(u8::is_ascii_alphanumeric) && letters.contains(&short)
            }
            _ => false,
        })
    };
    let only_reads =
        || has_option(b'c', "stdout") || has_option(b't', "test") || has_option(b'l', "list");
    if !COMPRESSORS.contains(&program) || only_reads() {
        return;
    }
    for argument in arguments.iter().skip(1).filter(|argument| !argument.is_empty()) {
        // `gunzip data` also finds `data.gz`.
        for name in [argument.clone(), [argument.as_os_str(), "gz".as_ref()].join(".".as_ref())] {
            copy_up(&folder.join(name), has_option(b'r', "recursive"));
        }
    }
}

/// Opening a file for writing makes overlayfs copy it, with its times. Where that fails, as in a
/// read-only folder, the program would fail too.
fn copy_up(path: &Path, is_recursive: bool) {
    let Ok(found) = path.symlink_metadata() else { return };
    if found.is_file() && found.nlink() > 1 {
        let _ = File::options().write(true).open(path);
    } else if found.is_dir() && is_recursive {
        path.read_dir().into_iter().flatten().flatten().for_each(|it| copy_up(&it.path(), true));
    }
}
