//! The live view at the bottom of a terminal: running steps with their last lines, and transfers.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mlb_store::{Direction, Meter, Meters, Reading};
use parking_lot::{Mutex, MutexGuard};

use super::format::{bytes, duration};
use super::sanitize::strip_controls;
use super::style::{STDERR, Tone};
use super::terminal;

const FRAME: Duration = Duration::from_millis(100);
const LAST_LINES: usize = 4;
/// A step's line that is longer than this many bytes is split.
const MAX_LINE: usize = 16 << 10;

struct Running {
    verb: &'static str,
    title: String,
    since: Instant,
    last_lines: VecDeque<String>,
    unfinished: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct LiveView(Mutex<Vec<Running>>);

/// What a terminal would show of a line: progress bars overwrite theirs after a carriage return.
fn as_shown(line: &[u8]) -> String {
    let line = String::from_utf8_lossy(line);
    strip_controls(line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or_default())
}

impl LiveView {
    fn running(&self) -> MutexGuard<'_, Vec<Running>> {
        self.0.lock()
    }

    pub(crate) fn start(&self, verb: &'static str, title: &str) {
        let (last_lines, unfinished) = Default::default();
        let mut running = self.running();
        running.retain(|other| other.title != title);
        let (title, since) = (title.into(), Instant::now());
        running.push(Running { verb, title, since, last_lines, unfinished });
    }

    /// Records what a step has printed, and gives the lines that these bytes complete.
    pub(crate) fn printed(&self, title: &str, bytes: &[u8]) -> Vec<String> {
        let mut running = self.running();
        let Some(step) = running.iter_mut().find(|step| step.title == title) else {
            return Vec::new();
        };
        let mut lines = Vec::new();
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            step.unfinished.extend(part.strip_suffix(b"\n").unwrap_or(part));
            if part.ends_with(b"\n") || step.unfinished.len() > MAX_LINE {
                lines.push(as_shown(&std::mem::take(&mut step.unfinished)));
            }
        }
        step.last_lines.extend(lines[lines.len().saturating_sub(LAST_LINES)..].iter().cloned());
        step.last_lines.drain(..step.last_lines.len().saturating_sub(LAST_LINES));
        lines
    }

    /// Takes a step off the view, and gives its last line if that lacked a newline.
    pub(crate) fn end(&self, title: &str) -> Option<String> {
        let mut running = self.running();
        let position = running.iter().position(|step| step.title == title)?;
        let rest = running.remove(position).unfinished;
        (!rest.is_empty()).then(|| as_shown(&rest))
    }

    /// Redraws the view until `work` is done. `with_lines` shows each step's last lines.
    pub(crate) fn shown_during<T>(
        &self,
        meters: &Meters,
        with_lines: bool,
        work: impl FnOnce() -> T,
    ) -> T {
        let (is_working, done) = mpsc::channel::<()>();
        let was_stopped = Arc::new(AtomicBool::new(false));
        let _ = signal_hook::flag::register(signal_hook::consts::SIGCONT, was_stopped.clone());
        std::thread::scope(|threads| {
            threads.spawn(move || {
                while done.recv_timeout(FRAME) == Err(mpsc::RecvTimeoutError::Timeout) {
                    let is_in_foreground = terminal::is_in_foreground(std::io::stderr());
                    if was_stopped.swap(false, Ordering::Relaxed) || !is_in_foreground {
                        terminal::abandon_live();
                    }
                    if is_in_foreground {
                        terminal::draw(self.frame(meters, with_lines));
                    }
                }
                terminal::draw(Vec::new());
            });
            let _is_working = is_working;
            work()
        })
    }

    fn frame(&self, meters: &Meters, with_lines: bool) -> Vec<String> {
        let size =
            rustix::termios::tcgetwinsize(std::io::stderr()).ok().filter(|size| size.ws_row > 0);
        let (rows, columns) =
            size.map_or((24, 80), |size| (size.ws_row.into(), size.ws_col.into()));
        let room = usize::saturating_sub(rows, 2).max(1);
        let meters = meters.under_way();
        let mut frame: Vec<_> =
            meters.iter().filter_map(|meter| Some(bar(meter, meter.read()?, columns))).collect();
        let running = self.running();
        let each = room.saturating_sub(frame.len() + running.len()).checked_div(running.len());
        let each = each.filter(|_| with_lines).unwrap_or(0).min(LAST_LINES);
        for Running { verb, title, since, last_lines, unfinished } in running.iter() {
            let verb = STDERR.paint(Tone::Busy, format_args!("{verb:>10}"));
            frame.push(format!("{verb} {} {title}", duration(since.elapsed())));
            let mut lines = Vec::from(last_lines.clone());
            lines.extend((!unfinished.is_empty()).then(|| as_shown(unfinished)));
            for line in &lines[lines.len().saturating_sub(each)..] {
                let line: String =
                    line.replace('\t', " ").chars().take(columns.saturating_sub(12)).collect();
                frame.push(STDERR.paint(Tone::Faint, format_args!("{:>10} {line}", "|")));
            }
        }
        if frame.len() > room {
            let hidden = frame.split_off(room - 1).len();
            frame.push(format!("{:>10} and {hidden} more", ""));
        }
        frame
    }
}

fn bar(meter: &Meter, Reading { began, done, total }: Reading, columns: usize) -> String {
    let verb = if meter.direction == Direction::Up { "sending" } else { "receiving" };
    let verb = STDERR.paint(Tone::Busy, format_args!("{verb:>10}"));
    let rate = done as f64 / began.elapsed().as_secs_f64().max(0.001);
    let (name, speed) = (mlb_core::printable(&meter.name), bytes(rate as u64));
    let Some(total) = total else { return format!("{verb} {}, {speed}/s, {name}", bytes(done)) };
    let width = (columns / 8).clamp(5, 30);
    let filled = (done as f64 / total as f64 * width as f64) as usize;
    let left =
        Duration::try_from_secs_f64((total - done) as f64 / rate).map_or("?".into(), duration);
    let (full, empty) = ("=".repeat(filled), " ".repeat(width - filled));
    format!(
        "{verb} [{full}{empty}] {} of {}, {speed}/s, {left} left, {name}",
        bytes(done),
        bytes(total)
    )
}
