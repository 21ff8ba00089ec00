//! Sharing out job slots, cores, memory and GPUs among the steps that run at once.

use std::num::NonZero;

use crate::host::machine;
use crate::recipe::step::StepSpec;

/// What a step may use, or what a machine has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Share {
    pub(crate) cpus: u32,
    /// The number of bytes.
    pub(crate) memory: u64,
    /// One bit for each of the machine's GPUs.
    pub(crate) gpus: u64,
}

impl Share {
    pub(crate) fn of_this_machine(gpus: u32) -> Self {
        let gpus = u64::MAX.checked_shr(u64::BITS - gpus).unwrap_or(0);
        Self { cpus: machine::cores(), memory: machine::memory(), gpus }
    }
}

/// What a step declares that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Demand {
    cpus: Option<NonZero<u32>>,
    memory: Option<u64>,
    gpus: u32,
}

impl From<&StepSpec> for Demand {
    fn from(spec: &StepSpec) -> Self {
        Self { cpus: spec.cpus, memory: spec.memory, gpus: spec.gpus }
    }
}

pub(crate) struct Slots {
    machine: Share,
    free: Share,
    free_jobs: u32,
    /// How many running steps declare no `cpus`.
    undeclared: u32,
}

impl Slots {
    pub(crate) fn new(machine: Share, jobs: Option<NonZero<u32>>) -> Self {
        Self {
            machine,
            free: machine,
            free_jobs: jobs.map_or(machine.cpus, NonZero::get),
            undeclared: 0,
        }
    }

    /// A step reserves only what it declares, and never more than there is: it then runs alone.
    fn reservation(&self, demand: Demand) -> Share {
        Share {
            cpus: demand.cpus.map_or(0, NonZero::get).min(self.machine.cpus),
            memory: demand.memory.unwrap_or(0).min(self.machine.memory),
            gpus: (0..u64::BITS)
                .map(|bit| self.free.gpus & (1 << bit))
                .filter(|gpu| *gpu != 0)
                .take(demand.gpus as usize)
                .sum(),
        }
    }

    pub(crate) fn have_room_for(&self, demand: Demand) -> bool {
        let wanted = self.reservation(demand);
        // Beside a step with `cpus`, each without counts as one core. Otherwise only `-j` limits them.
        let nothing_reserved = demand.cpus.is_none() && self.free.cpus == self.machine.cpus;
        let has_cores = nothing_reserved || wanted.cpus.max(1) + self.undeclared <= self.free.cpus;
        let has_gpus = wanted.gpus.count_ones() == demand.gpus;
        self.free_jobs > 0 && has_cores && has_gpus && wanted.memory <= self.free.memory
    }

    /// Gives what the step is told that it may use: the whole machine, where it declares nothing.
    pub(crate) fn take(&mut self, demand: Demand) -> Share {
        let taken = self.reservation(demand);
        self.free_jobs -= 1;
        self.undeclared += u32::from(demand.cpus.is_none());
        self.free.cpus -= taken.cpus;
        self.free.memory -= taken.memory;
        self.free.gpus -= taken.gpus;
        Share {
            cpus: demand.cpus.map_or(self.machine.cpus, |_| taken.cpus),
            memory: demand.memory.map_or(self.machine.memory, |_| taken.memory),
            gpus: taken.gpus,
        }
    }

    pub(crate) fn give_back(&mut self, demand: Demand, share: Share) {
        let taken = self.reservation(demand);
        self.free_jobs += 1;
        self.undeclared -= u32::from(demand.cpus.is_none());
        self.free.cpus += taken.cpus;
        self.free.memory += taken.memory;
        self.free.gpus |= share.gpus;
    }
}
