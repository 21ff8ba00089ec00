//! The one HTTP client. It chooses proxies and trusts certificates as curl does.

mod certificate;
mod proxy;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Method, RequestBuilder};
use rustls::ClientConfig;
use url::Url;

pub(super) use self::proxy::Proxies;
pub use self::tls::Tls;
use super::messages::describe;
use super::variables::Variables;
use crate::{Error, Result, now_seconds, redact};

/// It follows no redirect, since only its caller knows which host may get a login. It never
/// decompresses a response.
#[derive(Clone)]
pub struct Http {
    client: reqwest::Client,
    tls: Arc<ClientConfig>,
    proxies: Arc<Proxies>,
}

impl Http {
    pub fn new(variables: &Variables, tls: &Tls) -> Result<Self> {
        Self::with_proxies(variables, tls, Proxies::of(variables))
    }

    pub(super) fn with_proxies(variables: &Variables, tls: &Tls, proxies: Proxies) -> Result<Self> {
        Self::build(tls.config(variables)?.into(), proxies.into())
    }

    /// The same client, with none of this one's open connections.
    pub(super) fn without_connections(&self) -> Result<Self> {
        Self::build(self.tls.clone(), self.proxies.clone())
    }

    fn build(tls: Arc<ClientConfig>, proxies: Arc<Proxies>) -> Result<Self> {
        let choice = proxies.clone();
        let client = reqwest::Client::builder()
            .user_agent(concat!("mlb/", env!("CARGO_PKG_VERSION")))
            .tls_backend_preconfigured(ClientConfig::clone(&tls))
            .proxy(reqwest::Proxy::custom(move |url| choice.for_url(url).ok().flatten()))
            .redirect(reqwest::redirect::Policy::none());
        let client = client.http1_only().no_gzip().no_brotli().no_zstd().no_deflate().build();
        Ok(Self { client: client.map_err(|error| Error::Cloud(describe(&error)))?, tls, proxies })
    }

    /// Fails if the proxy for `url` is not valid, so that the request does not go around it.
    pub fn request(&self, method: Method, url: Url) -> Result<RequestBuilder> {
        self.proxies.for_url(&url)?;
        Ok(self.client.request(method, url))
    }
}

/// How long a server asks to be left alone. `Retry-After` holds seconds or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let date = |text: &str| Some(chrono::DateTime::parse_from_rfc2822(text).ok()?.timestamp());
    let text = |name: &str| headers.get(name)?.to_str().ok();
    // The Hugging Face Hub sends only `RateLimit: "api";r=0;t=55`, where `r` is what is left of a quota.
    let until_reset = || {
        let mut parts = text("ratelimit")?.split(';').map(str::trim);
        parts
            .clone()
            .any(|part| part == "r=0")
            .then(|| parts.find_map(|it| it.strip_prefix("t=")))?
    };
    let value = text(RETRY_AFTER.as_str()).or_else(until_reset)?.trim();
    let seconds = value.parse().ok().or_else(|| {
        // The server's clock may differ from ours.
        let now = headers.get(reqwest::header::DATE).and_then(|now| date(now.to_str().ok()?));
        Some((date(value)? - now.unwrap_or_else(now_seconds)).max(0) as f64)
    });
    Duration::try_from_secs_f64(seconds?).ok()
}

/// Checks an endpoint early, since `object_store` panics on a request that it cannot build.
pub(super) fn checked_endpoint(endpoint: &str) -> Result<String> {
    match Url::parse(endpoint.trim()) {
        Ok(url)
            if matches!(url.scheme(), "http" | "https")
                && url.as_str().parse::<http::Uri>().is_ok() =>
        {
            Ok(url.as_str().trim_end_matches('/').to_owned())
        }
        _ => Err(Error::Cloud(format!(
            "the endpoint {:?} is not an http:// or https:// URL",
            redact(endpoint)
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_by_the_servers_clock() {
        let seconds = |value: &str| {
            let headers = [("retry-after", value), ("date", "Sun, 06 Nov 1994 08:49:37 GMT")];
            let headers = headers.map(|(name, it)| (name.parse().unwrap(), it.parse().unwrap()));
            retry_after(&HeaderMap::from_iter(headers)).map(|wait| wait.as_secs())
        };
        let (later, earlier) = ("Sun, 06 Nov 1994 08:50:00 GMT", "Sat, 05 Nov 1994 08:50:00 GMT");
        assert_eq!(
            ["6", later, earlier, "-1", "soon", "inf"].map(seconds),
            [Some(6), Some(23), Some(0), None, None, None]
        );
    }
}
