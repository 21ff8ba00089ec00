//! The debug log on stderr, which `MLB_LOG` turns on.

use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::fmt::{self, time};
use tracing_subscriber::prelude::*;

use super::terminal;
use crate::error::{CliError, Result};
use crate::secrets::redact;

/// Targets are matched by prefix, so this one covers `mlb_core` and mlb's other crates too.
const OWN_CRATES: &str = "mlb";

/// Without `MLB_LOG` there is no subscriber, and each span or event costs one comparison.
pub(crate) fn init() -> Result {
    let value = std::env::var_os("MLB_LOG").unwrap_or_default();
    if !value.is_empty() {
        let lines = fmt::layer().with_timer(time::uptime()).with_span_events(FmtSpan::CLOSE);
        let filter = filter(&value.to_string_lossy())?;
        tracing_subscriber::registry().with(lines.with_writer(|| Stderr)).with(filter).init();
    }
    Ok(())
}

/// `Targets` has a parser of its own, but that takes a misspelt level for the name of a crate.
fn filter(directives: &str) -> Result<Targets> {
    let parse = |directive: &str| {
        let (target, level) = directive.split_once('=').unwrap_or((OWN_CRATES, directive));
        // `LevelFilter` would also read "" and "1" as `error`.
        let is_named = !target.is_empty() && level.starts_with(char::is_alphabetic);
        let level = level.parse::<LevelFilter>().ok().filter(|_| is_named).ok_or_else(|| {
            CliError::usage(format!("MLB_LOG: `{directive}` is neither LEVEL nor TARGET=LEVEL"))
                .hint("a level is off, error, warn, info, debug or trace, as in MLB_LOG=debug")
        })?;
        Ok((target.to_owned(), level))
    };
    directives.split(',').map(str::trim).filter(|part| !part.is_empty()).map(parse).collect()
}

/// Masks secrets, and writes above the live view. The subscriber passes each record in one write.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        terminal::say(redact(String::from_utf8_lossy(record).trim_end()));
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
