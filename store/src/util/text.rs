//! Reading a text file that a person has saved.

use std::io::{self, ErrorKind, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads UTF-8, or whatever a byte-order mark names, without that mark and with CRLF turned into LF.
///
/// A text of over `max_len` bytes is the error `FileTooLarge`, and invalid UTF-8 is `InvalidData`.
pub fn read_text(path: &Path, max_len: u64) -> io::Result<String> {
    decode_text(std::fs::File::open(path)?, max_len)
}

/// Like [`read_text`], but what is not valid UTF-8 becomes U+FFFD.
pub fn read_text_lossily(path: &Path, max_len: u64) -> io::Result<String> {
    let bytes = decoded(std::fs::File::open(path)?, max_len)?;
    Ok(String::from_utf8_lossy(&bytes).replace("\r\n", "\n"))
}

/// Like [`read_text`], for any stream.
pub fn decode_text(bytes: impl Read, max_len: u64) -> io::Result<String> {
    let text = String::from_utf8(decoded(bytes, max_len)?)
        .map_err(|error| io::Error::new(ErrorKind::InvalidData, error.utf8_error()))?;
    Ok(text.replace("\r\n", "\n"))
}

fn decoded(bytes: impl Read, max_len: u64) -> io::Result<Vec<u8>> {
    let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let mut text = Vec::new();
    if decoder.take(max_len.saturating_add(1)).read_to_end(&mut text)? as u64 > max_len {
        return Err(ErrorKind::FileTooLarge.into());
    }
    Ok(text)
}
