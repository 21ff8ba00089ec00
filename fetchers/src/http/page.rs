//! Reading an API's answer whole, with retries.

use reqwest::header::HeaderMap;

use super::client::FetchError;
use super::retries::Retries;
use super::transport::DownloadRequest;
use crate::error::Result;
use crate::{Error, Fetcher};

const MAX_SIZE: usize = 64 << 20;

impl Fetcher<'_> {
    /// The body and headers that the request's first mirror gives.
    pub(crate) fn read_page(&self, request: &DownloadRequest) -> Result<(Vec<u8>, HeaderMap)> {
        let (address, mut retries) = (&request.mirrors[0], Retries::default());
        let attempt = || {
            let (mut response, mut page) = (self.open(address, None, request)?, Vec::new());
            while let Some(bytes) = response.body.next(self)? {
                page.extend_from_slice(&bytes);
                if page.len() > MAX_SIZE {
                    let cause = format!("{address} is larger than {} MiB", MAX_SIZE >> 20);
                    return Err(Error::new(cause, "check the address").into());
                }
            }
            Ok((page, response.headers))
        };
        loop {
            let (cause, asked) = match attempt() {
                Ok(page) => return Ok(page),
                Err(FetchError::Permanent(error)) => return Err(error),
                Err(FetchError::Transient(cause)) => (cause, None),
                Err(FetchError::Throttled(cause, wait)) => (cause, Some(wait)),
            };
            if !retries.wait(asked, self.cancel)? {
                let remedy = "check the network and any proxy, or try again later";
                return Err(Error::wrap(format!("cannot read {address}"), cause, remedy));
            }
        }
    }
}
