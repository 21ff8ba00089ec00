//! Clients for buckets and web servers, used for remotes and for sources.
//!
//! `object_store` only builds requests and reads answers. Logins and signatures are mlb's own, so a
//! cloud's metadata address is asked only with `MLB_INSTANCE_CREDENTIALS=1`.

mod aws;
mod bucket;
mod client;
mod credential_files;
mod exchange;
mod fuzz;
mod google;
mod hub;
mod ini;
mod login;
mod messages;
mod runtime;
mod service;
mod token_server;
mod variables;
mod web;

pub(crate) use self::bucket::no_retries;
pub use self::bucket::{Bucket, Object, ObjectError};
pub(crate) use self::client::Client;
pub(crate) use self::exchange::Exchange;
pub(crate) use self::fuzz::fuzz_settings;
pub(crate) use self::messages::failed;
pub use self::messages::{describe, summary};
pub use self::runtime::block_on;
pub use self::variables::Variables;
pub use self::web::{Http, Tls, retry_after};
