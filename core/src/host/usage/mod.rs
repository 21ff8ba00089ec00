//! What a step used of its host, and whether a machine still has the same.

pub(crate) mod dependency;
