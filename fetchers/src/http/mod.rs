//! Getting bytes from `http`, `https`, `s3`, `gs` and `file` URLs.

mod access;
mod address;
pub(crate) mod client;
pub(crate) mod download;
pub(crate) mod netrc;
mod page;
pub(crate) mod retries;
mod transport;

pub(crate) use self::access::Access;
pub use self::address::BadUrl;
pub(crate) use self::address::{file_name, file_url, local_path};
