//! Shares out job slots, cores and memory among running steps.

use std::num::NonZero;

use crate::build::Share;
use crate::host::machine;
use crate::recipe::step::StepSpec;

pub(super) struct Slots {
    machine: Share,
    free: Share,
    free_jobs: u32,
}

impl Slots {
    pub(super) fn new(jobs: Option<NonZero<u32>>) -> Self {
        let machine = Share { cpus: machine::cores(), memory: machine::memory() };
        Self { machine, free: machine, free_jobs: jobs.map_or(machine.cpus, NonZero::get) }
    }

    /// A step reserves only what it declares, and never more than there is: it then runs alone.
    fn reservation(&self, spec: &StepSpec) -> Share {
        Share {
            cpus: spec.cpus.map_or(0, NonZero::get).min(self.machine.cpus),
            memory: spec.memory.unwrap_or(0).min(self.machine.memory),
        }
    }

    pub(super) fn have_room_for(&self, spec: &StepSpec) -> bool {
        let wanted = self.reservation(spec);
        self.free_jobs > 0 && wanted.cpus <= self.free.cpus && wanted.memory <= self.free.memory
    }

    /// Gives what the step is told that it may use: the whole machine, where it declares nothing.
    pub(super) fn take(&mut self, spec: &StepSpec) -> Share {
        let taken = self.reservation(spec);
        self.free_jobs -= 1;
        self.free.cpus -= taken.cpus;
        self.free.memory -= taken.memory;
        Share {
            cpus: spec.cpus.map_or(self.machine.cpus, |_| taken.cpus),
            memory: spec.memory.map_or(self.machine.memory, |_| taken.memory),
        }
    }

    pub(super) fn give_back(&mut self, spec: &StepSpec) {
        let taken = self.reservation(spec);
        self.free_jobs += 1;
        self.free.cpus += taken.cpus;
        self.free.memory += taken.memory;
    }
}
