//! Noticing that a command without network has tried to use one. The kernel counts such attempts for each
//! network namespace, whatever the program prints.

use std::fs::File;
use std::io::{self, Write};
use std::sync::OnceLock;

/// The line that is added to the output of such a command, if it fails.
pub(crate) const NO_NETWORK_NOTE: &str = "mlb: this has tried to use the network, and has none\n";

static COUNTERS: OnceLock<[File; 2]> = OnceLock::new();

/// Call this in the new namespace before the watcher starts, which would take it for the step's own doing.
pub(super) fn open_counters() {
    let open = |name| File::open(format!("/proc/net/{name}")).or_else(|_| File::open("/dev/null"));
    if let [Ok(v4), Ok(v6)] = ["snmp", "snmp6"].map(open) {
        COUNTERS.get_or_init(|| [v4, v6]);
    }
}

/// A packet has found no route, or a query no name server on loopback.
fn shows_an_attempt(v4: &str, v6: &str) -> bool {
    // For IPv4, a line of names is followed by a line of values. For IPv6, each line has one of each.
    let lines = Vec::from_iter(v4.lines());
    let of_v4 = lines.chunks_exact(2).flat_map(|it| it[0].split(' ').zip(it[1].split(' ')));
    let of_v6 = v6.lines().filter_map(|line| line.split_once(char::is_whitespace));
    of_v4.chain(of_v6).any(|(name, count)| {
        (name.ends_with("OutNoRoutes") || name.ends_with("NoPorts")) && count.trim() != "0"
    })
}

pub(super) fn note_any_attempt() {
    let Some(files) = COUNTERS.get() else { return };
    let [v4, v6] = files.each_ref().map(|file| io::read_to_string(file).unwrap_or_default());
    if shows_an_attempt(&v4, &v6) {
        let _ = io::stdout().write_all(NO_NETWORK_NOTE.as_bytes());
    }
}
