//! Operations that read a whole remote: statistics, verification and garbage collection.

mod gc;
mod inspect;
mod inventory;
mod repack;
mod survey;
