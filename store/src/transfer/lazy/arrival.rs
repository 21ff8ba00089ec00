//! A compressed frame that is still being downloaded. A program that waits for its start need not wait
//! for its end.

use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::Cancel;
use crate::format::pack::FRAME_SIZE;

/// How often a reader that waits looks whether it is cancelled.
pub(super) const POLL: Duration = Duration::from_millis(50);

pub(super) struct Arrival {
    /// Where the frame lies in its pack.
    range: Range<u64>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    bytes: Vec<u8>,
    has_ended: bool,
}

impl Arrival {
    pub(super) fn new(range: Range<u64>) -> Self {
        Self { range, state: Mutex::default(), changed: Condvar::new() }
    }

    /// Takes what is new of a part of the pack that begins at `offset`.
    pub(super) fn add(&self, offset: u64, part: &[u8]) {
        let bytes = &mut self.state.lock().bytes;
        let next = self.range.start + bytes.len() as u64;
        if let Some(new) = next.checked_sub(offset).and_then(|known| part.get(known as usize..)) {
            bytes.extend_from_slice(&new[..new.len().min((self.range.end - next) as usize)]);
            self.changed.notify_all();
        }
    }

    pub(super) fn end(&self) {
        self.state.lock().has_ended = true;
        self.changed.notify_all();
    }

    /// Waits for the frame's first `len` bytes, unchecked. It gives none if the download ends without them.
    pub(super) fn start(&self, len: usize, cancel: &Cancel) -> Option<Vec<u8>> {
        let mut decoder = zstd::Decoder::new(Reader { arrival: self, taken: 0, cancel }).ok()?;
        decoder.window_log_max(FRAME_SIZE.ilog2()).ok()?;
        let mut raw = vec![0; len];
        decoder.read_exact(&mut raw).ok().map(|()| raw)
    }
}

struct Reader<'a> {
    arrival: &'a Arrival,
    taken: usize,
    cancel: &'a Cancel,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = self.arrival.state.lock();
        while state.bytes.len() == self.taken && !state.has_ended && self.cancel.check().is_ok() {
            self.arrival.changed.wait_for(&mut state, POLL);
        }
        (&state.bytes[self.taken..]).read(buffer).inspect(|len| self.taken += len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_of_a_frame_is_given_before_its_end_arrives() {
        let raw = Vec::from_iter(mlb_testkit::Dice::new(0).bytes(1 << 20).iter().map(|it| it % 16));
        let stored = zstd::bulk::compress(&raw, 1).unwrap();
        let pack = [&[0; 100][..], &stored, &[0; 100]].concat();
        let (arrival, cancel) = (Arrival::new(100..100 + stored.len() as u64), Cancel::default());
        // A part after a gap, a server that ignores ranges, and a retry.
        for part in [5000..6000, 0..1000, 100..pack.len() / 2] {
            arrival.add(part.start as u64, &pack[part]);
        }
        assert!(arrival.start(200_000, &cancel).unwrap() == raw[..200_000]);
        arrival.end();
        assert!(arrival.start(raw.len(), &cancel).is_none());
        arrival.add(0, &pack);
        assert!(arrival.start(raw.len(), &cancel).unwrap() == raw);
    }
}
