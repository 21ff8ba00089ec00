//! Named points between writes, at which tests kill a debug build. A release build has none.

/// With `MLB_CRASH_LOG=FILE`, each point adds its name to that file. With `MLB_CRASH_AT=NAME:N`, the
/// process gets SIGKILL when it reaches that point for the Nth time.
#[cfg(debug_assertions)]
pub fn crash_point(name: &str) {
    use std::io::Write;
    use std::sync::atomic::{AtomicU32, Ordering};

    static REACHED: AtomicU32 = AtomicU32::new(0);
    if let Some(log) = std::env::var_os("MLB_CRASH_LOG") {
        let log = std::fs::OpenOptions::new().append(true).create(true).open(log);
        let _ = log.and_then(|mut log| log.write_all(format!("{name}\n").as_bytes()));
    }
    let wanted = std::env::var("MLB_CRASH_AT").unwrap_or_default();
    if let Some((_, nth)) = wanted.split_once(':').filter(|(point, _)| *point == name)
        && nth.parse() == Ok(REACHED.fetch_add(1, Ordering::SeqCst) + 1)
    {
        let _ =
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    }
}

#[cfg(not(debug_assertions))]
#[inline(always)]
pub fn crash_point(_: &str) {}
