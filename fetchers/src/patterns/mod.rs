//! Patterns that select paths: git's syntax for recipes, and Docker's for Dockerfiles.

mod dockerignore;
mod globs;
mod wildcard;

pub use self::dockerignore::Dockerignore;
pub use self::globs::{BadGlob, Globs};
pub use self::wildcard::{BadPattern, PathPattern, Wildcard, clean_parts};
