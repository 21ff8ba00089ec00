//! Opening one mirror of a file, from the start or from an offset, whatever its URL's scheme.

use std::fmt::Display;
use std::io;
use std::path::Path;

use futures_util::{TryStreamExt, stream};
use mlb_store::cloud::{self, Object, ObjectError};
use mlb_store::{read_text, redact};
use reqwest::header::{self, HeaderMap};
use reqwest::{Method, RequestBuilder, StatusCode};
use url::Url;

use super::access::Access;
use super::address::{decoded, is_bucket, local_path, parse};
use super::client::{Body, FetchError, MAX_REDIRECTS, Reply, blocks};
use super::netrc;
use crate::{Error, Fetcher, Sha256};

/// Gives the error for a server's refusal, if it knows better than the status.
type Refusal<'a> = &'a dyn Fn(StatusCode, &HeaderMap) -> Option<Error>;

#[derive(Default)]
pub(crate) struct DownloadRequest<'a> {
    pub(crate) mirrors: &'a [String],
    pub(crate) sha256: Option<&'a Sha256>,
    pub(crate) access: Option<&'a Access>,
    /// An `Authorization` header for the mirror's own host. Hosts that it redirects to do not get it.
    pub(crate) authorization: Option<&'a str>,
    /// It is asked about the mirror's own host alone.
    pub(crate) refusal: Option<Refusal<'a>>,
}

pub(super) struct Resume {
    pub(super) offset: u64,
    /// Resume only if the file still has this ETag or modification time.
    pub(super) version: Option<String>,
}

pub(super) struct Response {
    /// Whether the body starts at the offset that was asked for, and not at the file's start.
    pub(super) resumed: bool,
    /// The file's ETag or modification time.
    pub(super) version: Option<String>,
    pub(super) headers: HeaderMap,
    pub(super) body: Body,
}

fn permanent(address: &str, cause: impl Display, remedy: &str) -> FetchError {
    Error::new(format!("cannot download {address}: {cause}"), remedy).into()
}

impl Fetcher<'_> {
    pub(super) fn open(
        &self,
        address: &str,
        resume: Option<Resume>,
        request: &DownloadRequest,
    ) -> Result<Response, FetchError> {
        if is_bucket(address) {
            self.go_online(&redact(address))?;
            return self.open_object(address, resume);
        }
        let url = parse(address).map_err(|why| Error::new(why, "correct the address"))?;
        if let Some(path) = local_path(address) {
            let context = format!("cannot download {address}");
            return Ok(
                open_file(&path).map_err(|why| Error::wrap(context, why, "correct the path"))?
            );
        }
        self.go_online(&redact(address))?;
        self.open_http(address, url, resume, request)
    }

    fn open_object(&self, address: &str, resume: Option<Resume>) -> Result<Response, FetchError> {
        let context = format!("cannot download {address}");
        let object = Object::open(address, self.variables)
            .map_err(|error| Error::wrap(&context, error, "correct your cloud settings"))?;
        let span = self.begin_request("GET", address);
        let answer = self.wait(object.get(range_headers(resume.as_ref())), None)?;
        let (head, body) =
            answer.map(|answer| answer.into_parts()).map_err(|error| match error {
                ObjectError::Denied { cause, remedy } => permanent(address, cause, &remedy),
                ObjectError::Connection(error) => FetchError::of_connection(&error, &context),
            })?;
        span.record("status", head.status.as_u16());
        if head.status == StatusCode::NOT_FOUND {
            let cause = "there is no such object or bucket (404)";
            return Err(permanent(address, cause, "correct the address"));
        }
        let len =
            head.headers.get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
        let chunks =
            body.bytes_stream().map_err(|error| FetchError::transient(cloud::describe(&error)));
        let (url, body) = (object.url().clone(), Body::new(chunks, len, span));
        let reply = Reply { url, status: head.status, headers: head.headers, body };
        accept(address, reply, resume.as_ref())?.map_or_else(|| self.open_object(address, None), Ok)
    }

    /// Follows redirects itself, so that each host gets its own login and no other.
    fn open_http(
        &self,
        address: &str,
        first: Url,
        resume: Option<Resume>,
        request: &DownloadRequest,
    ) -> Result<Response, FetchError> {
        let refuse = |cause: &str, remedy| Err(permanent(address, cause, remedy));
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let get = self.get(&url, &first, resume.as_ref(), request)?;
            let reply = self.send(get, None, format!("cannot download {first}"))?;
            if reply.status.is_redirection() && reply.headers.contains_key(header::LOCATION) {
                let is_web = |next: &Url| matches!(next.scheme(), "http" | "https");
                let Some(next) = reply.location().filter(is_web) else {
                    return refuse("it redirects to what is no web address", "use another mirror");
                };
                if (url.scheme(), next.scheme()) == ("https", "http") && request.sha256.is_none() {
                    return refuse("it redirects to plain HTTP", "give its `sha256`");
                }
                url = next;
                continue;
            }
            let is_refused = reply.status.is_client_error() && url.origin() == first.origin();
            let explain = request.refusal.filter(|_| is_refused);
            if let Some(error) = explain.and_then(|it| it(reply.status, &reply.headers)) {
                return Err(error.into());
            }
            let response = accept(address, reply, resume.as_ref())?;
            return response.map_or_else(|| self.open_http(address, first, None, request), Ok);
        }
        refuse(&format!("it redirects more than {MAX_REDIRECTS} times"), "use another mirror")
    }

    /// The request for `url`, to which the mirror `first` has led, with the login for its host.
    fn get(
        &self,
        url: &Url,
        first: &Url,
        resume: Option<&Resume>,
        request: &DownloadRequest,
    ) -> Result<RequestBuilder, Error> {
        let others = request
            .access
            .iter()
            .flat_map(|it| &it.logins)
            .filter_map(|login| Url::parse(login).ok());
        let login = ([url.clone(), first.clone()].into_iter().chain(others))
            .find(|known| known.origin() == url.origin() && known.authority().contains('@'))
            .map(|known| (decoded(known.username()), decoded(known.password().unwrap_or_default())))
            .or_else(|| {
                let netrc = read_text(&self.variables.file("NETRC", ".netrc")?, u64::MAX).ok()?;
                netrc::login(&netrc, url.host_str()?)
            });

        let mut bare = url.clone();
        let _ = (bare.set_username(""), bare.set_password(None));
        let tls = request.access.map(|access| access.tls_for(url)).unwrap_or_default();
        let mut get = self.client(&tls)?.request(Method::GET, bare).map_err(|error| {
            Error::wrap(format!("cannot download {first}"), error, "correct it")
        })?;
        get = get.header(header::ACCEPT_ENCODING, "identity").headers(range_headers(resume));
        if let Some(value) = request.authorization.filter(|_| url.origin() == first.origin()) {
            get = get.header(header::AUTHORIZATION, value);
        } else if let Some((user, password)) = login {
            get = get.basic_auth(user, Some(password));
        }
        Ok(get)
    }
}

fn range_headers(resume: Option<&Resume>) -> HeaderMap {
    let Some(Resume { offset, version }) = resume else { return HeaderMap::new() };
    let headers =
        [(header::RANGE, Some(format!("bytes={offset}-"))), (header::IF_RANGE, version.clone())];
    headers.into_iter().filter_map(|(name, value)| Some((name, value?.parse().ok()?))).collect()
}

/// Takes a server's final answer. Gives `None` if the file must be asked for again from its start.
fn accept(
    address: &str,
    reply: Reply<Body>,
    resume: Option<&Resume>,
) -> Result<Option<Response>, FetchError> {
    let strong_tag = reply.header(header::ETAG).filter(|tag| !tag.starts_with("W/"));
    let version = strong_tag.or(reply.header(header::LAST_MODIFIED)).map(str::to_owned);
    // A server may ignore `If-Range`, or give less than was asked for.
    let is_the_rest = |resume: &Resume| {
        let len = reply.body.len.map(|rest| resume.offset.saturating_add(rest));
        let range = |len: u64| format!("bytes {}-{}/{len}", resume.offset, len.saturating_sub(1));
        len.is_some_and(|len| reply.header(header::CONTENT_RANGE) == Some(&range(len)))
            && (resume.version.is_none() || resume.version == version)
    };
    let resumed = match (reply.status, resume) {
        (StatusCode::OK, _) => false,
        (StatusCode::PARTIAL_CONTENT, Some(resume)) if is_the_rest(resume) => true,
        (StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE, Some(_)) => {
            tracing::debug!("retry from the start, as the server did not resume");
            return Ok(None);
        }
        (status, _) => {
            return Err(reply
                .passing_failure("the server")
                .unwrap_or_else(|| refusal(address, status)));
        }
    };
    Ok(Some(Response { resumed, version, headers: reply.headers, body: reply.body }))
}

fn refusal(address: &str, status: StatusCode) -> FetchError {
    let cause = format!("the server answered {status}");
    match status.as_u16() {
        401 | 403 => permanent(address, cause, "put a login for this host into ~/.netrc"),
        407 => permanent(address, cause, "put the proxy's login into its variable"),
        _ => permanent(address, cause, "correct the address, or add a mirror"),
    }
}

fn open_file(path: &Path) -> io::Result<Response> {
    let metadata = fs_err::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let chunks = stream::iter(blocks(fs_err::File::open(path)?, 1 << 20)).map_err(FetchError::from);
    let body = Body::new(chunks, Some(metadata.len()), tracing::Span::none().entered());
    Ok(Response { resumed: false, version: None, headers: HeaderMap::new(), body })
}
