//! Shares out job slots, cores, memory and GPUs among running steps.

use std::num::NonZero;

use crate::build::Share;
use crate::host::machine;
use crate::recipe::step::StepSpec;

pub(super) struct Slots {
    machine: Share,
    free: Share,
    free_jobs: u32,
    /// Running steps without `cpus`.
    undeclared: u32,
}

impl Slots {
    pub(super) fn new(jobs: Option<NonZero<u32>>, gpus: u32) -> Self {
        let gpus = u64::MAX.checked_shr(u64::BITS - gpus).unwrap_or(0);
        let machine = Share { cpus: machine::cores(), memory: machine::memory(), gpus };
        Self {
            machine,
            free: machine,
            free_jobs: jobs.map_or(machine.cpus, NonZero::get),
            undeclared: 0,
        }
    }

    /// A step reserves only what it declares, and never more than there is: it then runs alone.
    fn reservation(&self, spec: &StepSpec) -> Share {
        Share {
            cpus: spec.cpus.map_or(0, NonZero::get).min(self.machine.cpus),
            memory: spec.memory.unwrap_or(0).min(self.machine.memory),
            gpus: (0..u64::BITS)
                .map(|bit| self.free.gpus & (1 << bit))
                .filter(|gpu| *gpu != 0)
                .take(spec.gpus as usize)
                .sum(),
        }
    }

    pub(super) fn have_room_for(&self, spec: &StepSpec) -> bool {
        let wanted = self.reservation(spec);
        // Steps without `cpus` count as one core against reservations, and only `-j` bounds them alone.
        let nothing_reserved = spec.cpus.is_none() && self.free.cpus == self.machine.cpus;
        let has_cores = nothing_reserved || wanted.cpus.max(1) + self.undeclared <= self.free.cpus;
        let has_gpus = wanted.gpus.count_ones() == spec.gpus;
        self.free_jobs > 0 && has_cores && has_gpus && wanted.memory <= self.free.memory
    }

    /// Gives what the step is told that it may use: the whole machine, where it declares nothing.
    pub(super) fn take(&mut self, spec: &StepSpec) -> Share {
        let taken = self.reservation(spec);
        self.free_jobs -= 1;
        self.undeclared += u32::from(spec.cpus.is_none());
        self.free.cpus -= taken.cpus;
        self.free.memory -= taken.memory;
        self.free.gpus -= taken.gpus;
        Share {
            cpus: spec.cpus.map_or(self.machine.cpus, |_| taken.cpus),
            memory: spec.memory.map_or(self.machine.memory, |_| taken.memory),
            gpus: taken.gpus,
        }
    }

    pub(super) fn give_back(&mut self, spec: &StepSpec, share: Share) {
        let taken = self.reservation(spec);
        self.free_jobs += 1;
        self.undeclared -= u32::from(spec.cpus.is_none());
        self.free.cpus += taken.cpus;
        self.free.memory += taken.memory;
        self.free.gpus |= share.gpus;
    }
}
