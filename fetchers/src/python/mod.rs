//! What Python's packaging standards say: project names, wheel tags and environment markers.

pub(crate) mod marker;
pub(crate) mod names;
pub(crate) mod target;
