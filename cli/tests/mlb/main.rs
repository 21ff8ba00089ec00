//! Tests of the `mlb` binary as users run it. They share one executable, which compiles once.

mod backends;
mod credentials;
mod faults;
mod fixtures;
mod gc;
mod git;
mod keys;
mod lock;
mod packages;
mod processes;
mod recipes;
mod remotes;
mod sandbox;
mod servers;
mod sources;
mod store;
mod support;
mod tools;
mod trees;
mod trust;
mod urls;
