//! A step's log file, which is also watched for signs of a common mistake.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use fs_err as fs;
use mlb_store::LogWriter;

const TAIL_LINES: usize = 25;
const TAIL_BYTES: u64 = 16 << 10;

pub(super) struct Log<'a> {
    file: LogWriter<'a>,
    show: &'a dyn Fn(&[u8]),
    /// Some program could not change a file's owner. dpkg goes on after that, so the log's end may not say.
    pub(super) failed_to_chown: bool,
}

impl<'a> Log<'a> {
    pub(super) fn new(file: LogWriter<'a>, show: &'a dyn Fn(&[u8])) -> Self {
        Self { file, show, failed_to_chown: false }
    }
}

impl Write for Log<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let complaints =
            ["setting ownership", "changing ownership", "change ownership", "set ownership"];
        self.failed_to_chown |=
            complaints.iter().any(|text| memchr::memmem::find(bytes, text.as_bytes()).is_some());
        self.file.write(bytes).inspect(|len| (self.show)(&bytes[..*len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// The last lines of a log.
pub(super) fn tail(path: &Path) -> io::Result<String> {
    let mut file = fs::File::open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    // A progress bar overwrites its line.
    let lines: Vec<_> = text
        .lines()
        .map(|line| line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or(line))
        .collect();
    Ok(lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n"))
}
