//! One request for a file, by each scheme.

use std::io::Read;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use mlb_store::cloud::{self, Bucket};
use mlb_store::redact;
use object_store::{GetOptions, GetRange};
use percent_encoding::percent_decode_str;
use reqwest::{StatusCode, header};
use url::Url;

use super::{DownloadRequest, netrc};
use crate::{Error, Fetcher};

pub(crate) const MAX_REDIRECTS: usize = 10;

pub(crate) enum FetchError {
    /// Another attempt may succeed.
    Passing(String),
    Lasting(Error),
}

impl<E: Into<Error>> From<E> for FetchError {
    fn from(error: E) -> Self {
        Self::Lasting(error.into())
    }
}

pub(super) struct Resume {
    pub(super) offset: u64,
    /// Go on only if the file is still this version.
    pub(super) version: Option<String>,
}

pub(super) struct Response {
    /// The body starts at the offset that was asked for, and not at the file's start.
    pub(super) resumed: bool,
    pub(super) version: Option<String>,
    pub(super) len: Option<u64>,
    pub(super) body: BoxStream<'static, Result<Bytes, FetchError>>,
}

fn is_bucket(address: &str) -> bool {
    address.starts_with("s3://") || address.starts_with("gs://")
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn parse(address: &str) -> Result<Url, String> {
    match Url::parse(address) {
        Ok(url)
            if matches!(url.scheme(), "http" | "https")
                || (url.scheme() == "file" && url.to_file_path().is_ok()) =>
        {
            Ok(url)
        }
        Ok(url) if url.scheme() == "file" => Err("a file:// URL needs an absolute path".into()),
        Ok(url) => Err(format!("mlb cannot download {}:// URLs", url.scheme())),
        // What is not a URL cannot be redacted, so it is not quoted.
        Err(error) => Err(format!("this is not a URL: {error}")),
    }
}

/// Checks an address, and gives the name of its file if it ends in one.
pub(crate) fn file_name(address: &str) -> Result<Option<String>, String> {
    let name = if is_bucket(address) {
        Bucket::parse(address).map_err(|error| error.to_string())?.2.filename().map(str::to_owned)
    } else {
        parse(address)?.path_segments().and_then(Iterator::last).map(decoded)
    };
    Ok(name.filter(|name| !name.is_empty() && !name.contains(['/', '\0'])))
}

/// The path in a `file:` URL.
pub(crate) fn local_path(address: &str) -> Option<std::path::PathBuf> {
    Url::parse(address).ok().filter(|url| url.scheme() == "file")?.to_file_path().ok()
}

fn lasting(address: &str, cause: impl std::fmt::Display, remedy: &str) -> FetchError {
    Error::new(format!("cannot download {address}: {cause}"), remedy).into()
}

impl Fetcher<'_> {
    /// Waits for a server, until it has been silent for too long or the run is cancelled.
    pub(crate) fn wait<T>(&self, future: impl Future<Output = T>) -> Result<T, FetchError> {
        self.wait_with_progress(future, &AtomicU64::new(0))
    }

    /// The same, but a server that takes what is `sent` is not silent.
    pub(crate) fn wait_with_progress<T>(
        &self,
        future: impl Future<Output = T>,
        sent: &AtomicU64,
    ) -> Result<T, FetchError> {
        let (mut started, stall_budget) = (Instant::now(), self.stall_timeout());
        cloud::block_on(async {
            let mut future = pin!(future);
            while started.elapsed() <= stall_budget {
                self.cancel.check()?;
                if sent.swap(0, Ordering::Relaxed) > 0 {
                    started = Instant::now();
                }
                if let Ok(value) =
                    tokio::time::timeout(Duration::from_millis(50), &mut future).await
                {
                    return Ok(value);
                }
            }
            Err(FetchError::Passing(format!("it stalled for {stall_budget:?}")))
        })
    }

    pub(super) fn open(
        &self,
        address: &str,
        resume: Option<Resume>,
        wish: &DownloadRequest,
    ) -> Result<Response, FetchError> {
        if is_bucket(address) {
            self.go_online(&redact(address))?;
            return self.open_object(address, resume);
        }
        let url = parse(address).map_err(|why| Error::new(why, "correct the address"))?;
        if let Some(path) = local_path(address) {
            return open_file(&path).map_err(|error| lasting(address, error, "correct the path"));
        }
        self.go_online(&redact(address))?;
        self.open_http(address, url, resume, wish)
    }

    fn open_object(&self, address: &str, resume: Option<Resume>) -> Result<Response, FetchError> {
        use object_store::Error as Refusal;
        let bucket = Bucket::open(address, self.variables)
            .map_err(|error| lasting(address, error, "correct your cloud settings"))?;
        let range = resume.as_ref().map(|resume| GetRange::Offset(resume.offset));
        let options = GetOptions::new()
            .with_range(range)
            .with_if_match(resume.as_ref().and_then(|resume| resume.version.clone()));
        self.requests.fetch_add(1, Ordering::Relaxed);
        match self.wait(bucket.objects.get_opts(&bucket.path, options))? {
            Ok(object) => Ok(Response {
                resumed: resume.is_some(),
                version: object.meta.e_tag.clone(),
                len: Some(object.meta.size),
                body: object
                    .into_stream()
                    .map_err(|error| FetchError::Passing(cloud::describe(&error)))
                    .boxed(),
            }),
            Err(Refusal::NotFound { .. }) => Err(lasting(
                address,
                "there is no such object or bucket (404)",
                "correct the address",
            )),
            Err(error @ (Refusal::PermissionDenied { .. } | Refusal::Unauthenticated { .. })) => {
                Err(lasting(address, cloud::summary(&error), &bucket.if_denied))
            }
            // The object was replaced, or is shorter than what is here.
            Err(error)
                if resume.is_some()
                    && (matches!(error, Refusal::Precondition { .. })
                        || error.to_string().contains("416")) =>
            {
                self.open_object(address, None)
            }
            Err(error) => Err(FetchError::Passing(cloud::summary(&error))),
        }
    }

    /// Follows redirects itself, so that each host gets its own login and no other.
    fn open_http(
        &self,
        address: &str,
        first: Url,
        resume: Option<Resume>,
        wish: &DownloadRequest,
    ) -> Result<Response, FetchError> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&url, &first, resume.as_ref(), wish)?;
            let text = |name| {
                response
                    .headers()
                    .get(name)
                    .and_then(|value| value.to_str().ok())
                    .map(str::to_owned)
            };
            let status = response.status();
            if let (true, Some(location)) = (status.is_redirection(), text(header::LOCATION)) {
                let next = url
                    .join(&location)
                    .ok()
                    .filter(|next| matches!(next.scheme(), "http" | "https"));
                let next = next.ok_or_else(|| {
                    lasting(address, "it redirects to what is no web address", "use another mirror")
                })?;
                if (url.scheme(), next.scheme()) == ("https", "http") && wish.sha256.is_none() {
                    return Err(lasting(
                        address,
                        "it redirects to plain HTTP",
                        "give its `sha256`",
                    ));
                }
                url = next;
                continue;
            }
            let strong_tag = text(header::ETAG).filter(|tag| !tag.starts_with("W/"));
            let version = strong_tag.or(text(header::LAST_MODIFIED));
            // A server may ignore `If-Range`, or give less than was asked for.
            let is_the_rest = |resume: &Resume| {
                let len = response.content_length().map(|rest| resume.offset.saturating_add(rest));
                let expected = len
                    .map(|len| format!("bytes {}-{}/{len}", resume.offset, len.saturating_sub(1)));
                expected.is_some()
                    && text(header::CONTENT_RANGE) == expected
                    && (resume.version.is_none() || resume.version == version)
            };
            let resumed = match (status, &resume) {
                (StatusCode::OK, _) => false,
                (StatusCode::PARTIAL_CONTENT, Some(resume)) if is_the_rest(resume) => true,
                (StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE, Some(_)) => {
                    return self.open_http(address, first, None, wish);
                }
                _ => return Err(refusal(address, status)),
            };
            let len = response.content_length();
            let body = response
                .bytes_stream()
                .map_err(|error| FetchError::Passing(cloud::describe(&error.without_url())))
                .boxed();
            return Ok(Response { resumed, version, len, body });
        }
        Err(lasting(
            address,
            format!("it redirects more than {MAX_REDIRECTS} times"),
            "use another mirror",
        ))
    }

    fn send(
        &self,
        url: &Url,
        first: &Url,
        resume: Option<&Resume>,
        wish: &DownloadRequest,
    ) -> Result<reqwest::Response, FetchError> {
        let known = [url.clone(), first.clone()]
            .into_iter()
            .chain(wish.logins.iter().filter_map(|login| Url::parse(login).ok()));
        let mut with_login =
            known.filter(|known| known.origin() == url.origin() && known.authority().contains('@'));
        let login = with_login.next().map(|known| {
            (decoded(known.username()), decoded(known.password().unwrap_or_default()))
        });
        let login = login.or_else(|| {
            netrc::login(
                &std::fs::read_to_string(self.variables.file("NETRC", ".netrc")?).ok()?,
                url.host_str()?,
            )
        });

        let mut bare = url.clone();
        let _ = (bare.set_username(""), bare.set_password(None));
        let mut request = self.client()?.get(bare).header(header::ACCEPT_ENCODING, "identity");
        if let Some(value) = wish.authorization.filter(|_| url.origin() == first.origin()) {
            request = request.header(header::AUTHORIZATION, value);
        } else if let Some((user, password)) = login {
            request = request.basic_auth(user, Some(password));
        }
        if let Some(Resume { offset, version }) = resume {
            request = request.header(header::RANGE, format!("bytes={offset}-"));
            request = version
                .iter()
                .fold(request, |request, version| request.header(header::IF_RANGE, version));
        }
        self.requests.fetch_add(1, Ordering::Relaxed);
        self.wait(async { request.send().await })?.map_err(|error| {
            match cloud::describe(&error.without_url()) {
                cause if cause.contains("certificate") => {
                    lasting(first.as_str(), cause, "name the right CA bundle in SSL_CERT_FILE")
                }
                cause => FetchError::Passing(cause),
            }
        })
    }
}

fn refusal(address: &str, status: StatusCode) -> FetchError {
    let cause = format!("the server answered {status}");
    match status.as_u16() {
        408 | 425 | 429 | 500.. => FetchError::Passing(cause),
        401 | 403 => lasting(address, cause, "put a login for this host into ~/.netrc"),
        407 => lasting(address, cause, "put the proxy's login into its variable"),
        _ => lasting(address, cause, "correct the address, or add a mirror"),
    }
}

fn open_file(path: &std::path::Path) -> std::io::Result<Response> {
    let metadata = fs_err::metadata(path)?;
    if !metadata.is_file() {
        return Err(std::io::Error::other("it is not a file"));
    }
    let mut file = fs_err::File::open(path)?;
    let blocks = std::iter::from_fn(move || {
        let mut block = Vec::with_capacity(1 << 20);
        match (&mut file).take(1 << 20).read_to_end(&mut block) {
            Ok(0) => None,
            read => Some(read.map(|_| block.into()).map_err(FetchError::from)),
        }
    });
    Ok(Response {
        resumed: false,
        version: None,
        len: Some(metadata.len()),
        body: stream::iter(blocks).boxed(),
    })
}
