//! What commands share: the user's settings, the planned project, and running its plan.

pub(super) mod project;
pub(super) mod run;
pub(super) mod settings;
