//! A step's log file, which is also watched for signs of common mistakes.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use fs_err as fs;
use mlb_store::LogWriter;

const TAIL_LINES: usize = 25;
const TAIL_BYTES: u64 = 16 << 10;

const OF_CHOWN: [&str; 4] =
    ["setting ownership", "changing ownership", "change ownership", "set ownership"];
/// What glibc, musl, curl, apt, Go, Java, Node, Rust and the Hugging Face client say without a network.
const OF_NO_NETWORK: [&str; 16] = [
    "Temporary failure in name resolution",
    "Name or service not known",
    "Name does not resolve",
    "etwork is unreachable",
    "Network unreachable",
    "not resolve host",
    "n't resolve host",
    "unable to resolve host",
    "bad address '",
    "Temporary failure resolving",
    "dial tcp: lookup",
    "UnknownHostException",
    "EAI_AGAIN",
    "dns error",
    "Failed to resolve '",
    "couldn't connect to 'http",
];

/// What a log has shown anywhere. A program may go on after such a fault, so the log's end may not say.
#[derive(Clone, Copy, Default)]
pub(super) struct Signs {
    /// Some program could not change a file's owner.
    pub(super) failed_to_chown: bool,
    pub(super) found_no_network: bool,
}

pub(super) struct Log<'a> {
    file: LogWriter<'a>,
    show: &'a dyn Fn(&[u8]),
    pub(super) signs: Signs,
}

impl<'a> Log<'a> {
    pub(super) fn new(file: LogWriter<'a>, show: &'a dyn Fn(&[u8])) -> Self {
        Self { file, show, signs: Signs::default() }
    }
}

impl Signs {
    pub(super) fn look_in(&mut self, bytes: &[u8]) {
        let has_any = |texts: &[&str]| {
            texts.iter().any(|it| memchr::memmem::find(bytes, it.as_bytes()).is_some())
        };
        self.failed_to_chown |= has_any(&OF_CHOWN);
        self.found_no_network |= has_any(&OF_NO_NETWORK);
    }
}

impl Write for Log<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.signs.look_in(bytes);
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
