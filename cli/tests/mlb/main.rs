//! Tests of the `mlb` binary as users run it. They share one executable, which compiles once.

mod keys;
mod processes;
mod quickstart;
mod recipes;
mod remotes;
mod sandbox;
mod sources;
mod store;
mod support;
mod tools;
mod trees;
