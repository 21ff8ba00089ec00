//! Passing events from a run's threads to its caller.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::Event;

pub(crate) struct Reporter<'a> {
    on_event: &'a (dyn Fn(Event) + Sync),
    warnings: Mutex<BTreeSet<String>>,
}

impl<'a> Reporter<'a> {
    pub(crate) fn new(on_event: &'a (dyn Fn(Event) + Sync)) -> Self {
        Self { on_event, warnings: Mutex::default() }
    }

    pub(crate) fn send(&self, event: Event) {
        (self.on_event)(event);
    }

    /// A warning that has been given before is dropped.
    pub(crate) fn warn(&self, warning: String) {
        if self.warnings.lock().insert(warning.clone()) {
            self.send(Event::Warning(&warning));
        }
    }
}
