//! The progress of a run's downloads and uploads, for the terminal to show.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Direction {
    #[default]
    Down,
    Up,
}

/// The progress of one transfer, in bytes.
#[derive(Debug, Default)]
pub struct Meter {
    pub name: String,
    pub direction: Direction,
    began: Mutex<Option<Instant>>,
    done: AtomicU64,
    total: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub began: Instant,
    pub done: u64,
    /// The size, if it is known.
    pub total: Option<u64>,
}

impl Meter {
    /// Starts counting from zero, also after a failed attempt.
    pub fn begin(&self, total: Option<u64>) {
        self.done.store(0, Relaxed);
        self.total.store(total.unwrap_or(0), Relaxed);
        *self.began.lock() = Some(Instant::now());
    }

    pub fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }

    /// Gives `None` until the transfer has begun.
    pub fn read(&self) -> Option<Reading> {
        let began = (*self.began.lock())?;
        let total = Some(self.total.load(Relaxed)).filter(|total| *total > 0);
        // Bytes that are sent again count twice, so the count is capped at the total.
        Some(Reading { began, done: self.done.load(Relaxed).min(total.unwrap_or(u64::MAX)), total })
    }
}

/// The transfers under way. A transfer ends when its meter is dropped.
#[derive(Clone, Debug, Default)]
pub struct Meters(Arc<Mutex<Vec<Weak<Meter>>>>);

impl Meters {
    pub fn add(&self, direction: Direction, name: &str) -> Arc<Meter> {
        let meter = Arc::new(Meter { name: name.into(), direction, ..Meter::default() });
        let mut all = self.0.lock();
        all.retain(|meter| meter.strong_count() > 0);
        all.push(Arc::downgrade(&meter));
        meter
    }

    pub fn under_way(&self) -> Vec<Arc<Meter>> {
        let all = self.0.lock();
        all.iter().filter_map(Weak::upgrade).collect()
    }
}
