//! What the crate's callers start. Each command puts together the parts that it needs.

pub(crate) mod develop;
pub(crate) mod doctor;
pub(crate) mod interactive;
pub(crate) mod realise;
pub(crate) mod serve;
