//! Reading an image from its registry's mirrors, or else from the registry.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use reqwest::Method;

use super::mirrors::{self, Mirror};
use super::session::{Request, Session};
use crate::error::Result;
use crate::http::download::{Download, DownloadRequest};
use crate::{Error, Fetcher, Reference, Sha256};

/// How often a token may expire during one download.
const MAX_RENEWALS: usize = 5;

pub(crate) struct Puller<'a> {
    mirrors: Vec<Session<'a>>,
    registry: Session<'a>,
    /// The mirrors before this one have failed, and are not asked again.
    first_usable: AtomicUsize,
    mirror_failures: Mutex<Vec<String>>,
}

impl<'a> Puller<'a> {
    pub(crate) fn new(fetcher: &'a Fetcher, image: &Reference) -> Result<Self> {
        let list = fetcher.variables.get(mirrors::VARIABLE).unwrap_or_default();
        let open = |Mirror { image, is_plain_http }| {
            let session = Session::new(fetcher, image, "pull")?;
            Ok(if is_plain_http { session.without_tls() } else { session })
        };
        let registry = Session::new(fetcher, image.clone(), "pull")?;
        let mirrors =
            mirrors::mirrors_of(image, list)?.into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self { mirrors, registry, first_usable: 0.into(), mirror_failures: Mutex::default() })
    }

    /// Gets a manifest or an index by its tag, or by `sha256:DIGEST`.
    pub(crate) fn manifest(&self, name: &str) -> Result<Vec<u8>> {
        self.document(&format!("manifests/{name}"))
    }

    pub(crate) fn small_blob(&self, digest: &Sha256) -> Result<Vec<u8>> {
        self.document(&format!("blobs/sha256:{digest}"))
    }

    pub(crate) fn blob(&self, digest: &Sha256) -> Result<Download> {
        self.ask_in_turn(|session| download(session, digest))
    }

    fn document(&self, path: &str) -> Result<Vec<u8>> {
        self.ask_in_turn(|session| Ok(session.request_ok(&Request::new(Method::GET, path))?.body))
    }

    fn ask_in_turn<T>(&self, ask: impl Fn(&Session) -> Result<T>) -> Result<T> {
        let usable =
            self.mirrors.iter().enumerate().skip(self.first_usable.load(Ordering::Relaxed));
        for (number, mirror) in usable {
            let error = match ask(mirror) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            mirror.fetcher.cancel.check()?;
            tracing::debug!(%error, "a mirror has failed");
            if self.first_usable.fetch_max(number + 1, Ordering::Relaxed) <= number {
                self.mirror_failures.lock().push(error.into_parts().0);
            }
        }
        ask(&self.registry).map_err(|mut error| {
            if let Error::Upstream { cause, .. } = &mut error {
                cause.extend(
                    self.mirror_failures
                        .lock()
                        .iter()
                        .map(|it| format!("\n       of a mirror: {it}")),
                );
            }
            error
        })
    }
}

fn download(session: &Session, digest: &Sha256) -> Result<Download> {
    let path = format!("blobs/sha256:{digest}");
    // Any request finds out the scheme and logs in, which a download does not.
    let greet = || session.request(&Request::new(Method::HEAD, &path));
    if !session.has_answered() {
        greet()?;
    }
    let (mut used, mut renewals) = (session.authorization(None), 0..MAX_RENEWALS);
    loop {
        let request = DownloadRequest {
            refusal: None,
            mirrors: &[session.url(&path)?.into()],
            sha256: Some(digest),
            access: Some(&session.access),
            authorization: used.as_deref(),
        };
        let error = match session.fetcher.download(&request) {
            Ok(download) => return Ok(download),
            Err(error) => error,
        };
        // If the token has expired, the download resumes with a new one.
        let is_there = greet().is_ok_and(|answer| answer.status.is_success());
        let renewed = session.authorization(None);
        if !is_there || renewed == used || renewals.next().is_none() {
            return Err(error);
        }
        used = renewed;
    }
}
