//! Asking the Hugging Face Hub about one repository, with the settings that its own client reads.

use std::cell::Cell;
use std::path::PathBuf;

use reqwest::StatusCode;
use reqwest::header::{HeaderMap, LINK};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::{HubKind, HubSource};
use crate::error::Result;
use crate::http::download::{Download, DownloadRequest};
use crate::pin::hub::{HubDigest, HubFile};
use crate::{Error, Fetcher};

const ENDPOINT: &str = "https://huggingface.co";
/// A page lists 1,000 entries.
const MAX_PAGES: usize = 2000;
const MAX_TOKEN: u64 = 64 << 10;

pub(super) struct Hub<'a> {
    source: &'a HubSource,
    pub(super) fetcher: &'a Fetcher<'a>,
    endpoint: Url,
    authorization: Option<String>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_set(fetcher: &Fetcher, variable: &str) -> bool {
    let value = fetcher.variables.get(variable).unwrap_or_default().to_uppercase();
    matches!(&*value, "1" | "ON" | "YES" | "TRUE")
}

fn token(fetcher: &Fetcher) -> Result<Option<String>> {
    let variables = fetcher.variables;
    if is_set(fetcher, "HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let token = match variables.get("HF_TOKEN").or(variables.get("HUGGING_FACE_HUB_TOKEN")) {
        Some(token) => Some(token.to_owned()),
        None => (variables.hub_token_file().filter(|file| file.is_file()))
            .map(|file| mlb_store::read_text(&file, MAX_TOKEN))
            .transpose()?,
    };
    match token.as_deref().map(str::trim).filter(|token| !token.is_empty()) {
        Some(token) if !token.bytes().all(|byte| byte.is_ascii_graphic()) => Err(Error::new(
            "your Hugging Face token holds a space or a special character",
            "correct HF_TOKEN, or run `hf auth login`",
        )),
        token => Ok(token.map(Into::into)),
    }
}

/// The query of the page that a `Link` header names as the next.
fn next_query(headers: &HeaderMap) -> Option<String> {
    let links = headers.get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    let next = links.flat_map(|it| it.split('<')).find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('>')?.0.split_once('?')?.1.into())
}

impl<'a> Hub<'a> {
    pub(super) fn new(source: &'a HubSource, fetcher: &'a Fetcher) -> Result<Self> {
        let endpoint = Url::parse(fetcher.variables.get("HF_ENDPOINT").unwrap_or(ENDPOINT).trim());
        let endpoint = endpoint.ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let endpoint = endpoint.ok_or_else(|| {
            Error::new("HF_ENDPOINT is no http:// or https:// URL", "correct it, or unset it")
        })?;
        let authorization = token(fetcher)?.map(|token| format!("Bearer {token}"));
        Ok(Self { source, fetcher, endpoint, authorization })
    }

    /// Where the user's hub cache would have a file.
    pub(super) fn cached(&self, digest: &HubDigest) -> Option<PathBuf> {
        let HubSource { repository, kind, .. } = self.source;
        let folder = format!("{}s--{}", kind.name(), repository.replace('/', "--"));
        Some(
            self.fetcher.variables.hub_cache()?.join(folder).join("blobs").join(digest.to_string()),
        )
    }

    /// The repository's name stands between the two lists of segments.
    fn url<'s>(&self, before: &[&str], after: impl IntoIterator<Item = &'s str>) -> Result<Url> {
        if is_set(self.fetcher, "HF_HUB_OFFLINE") {
            let cause = format!("{} needs the hub", self.source.repository);
            return Err(Error::new(cause, "unset HF_HUB_OFFLINE"));
        }
        let mut url = self.endpoint.clone();
        let mut segments = url.path_segments_mut().expect("a web address has a path");
        segments.pop_if_empty().extend(before).extend(self.source.repository.split('/'));
        segments.extend(after);
        drop(segments);
        Ok(url)
    }

    fn api_url(&self, question: &str, revision: &str) -> Result<Url> {
        self.url(&["api", &format!("{}s", self.source.kind.name())], [question, revision])
    }

    fn request<T>(
        &self,
        url: &Url,
        sha256: Option<&crate::Sha256>,
        send: impl FnOnce(&DownloadRequest) -> Result<T>,
    ) -> Result<T> {
        self.fetcher.go_online(&self.source.repository)?;
        let is_explained = Cell::new(false);
        let sent = send(&DownloadRequest {
            mirrors: &[url.to_string()],
            sha256,
            authorization: self.authorization.as_deref(),
            refusal: Some(&|status, headers| {
                self.refusal(status, headers).inspect(|_| is_explained.set(true))
            }),
            ..Default::default()
        });
        // The usual remedies speak of a `url` source's mirrors and logins.
        sent.map_err(|error| match error {
            Error::Upstream { cause, source, .. } if !is_explained.get() => {
                let remedy = "try again later, and check HF_ENDPOINT and any proxy".into();
                Error::Upstream { cause, source, remedy }
            }
            other => other,
        })
    }

    fn ask<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, HeaderMap)> {
        let (body, headers) = self.request(url, None, |request| self.fetcher.read_page(request))?;
        let answer = serde_json::from_slice(&body).map_err(|why| self.not_the_hub(why))?;
        Ok((answer, headers))
    }

    fn not_the_hub(&self, why: impl std::fmt::Display) -> Error {
        let cause = format!("{} does not answer as the hub does: {why}", self.endpoint);
        Error::new(cause, "check HF_ENDPOINT and any proxy")
    }

    fn how_to_log_in(&self) -> &'static str {
        match self.authorization {
            Some(_) => "use a token that may read it",
            None => "set HF_TOKEN or run `hf auth login`",
        }
    }

    fn gated(&self) -> Error {
        Error::new(
            format!("{} is gated, and you have no access to its files", self.source.repository),
            format!("accept its terms on its page at the hub, and {}", self.how_to_log_in()),
        )
    }

    /// The hub gives its reason in headers. It does not tell a private repository from an absent one.
    fn refusal(&self, status: StatusCode, headers: &HeaderMap) -> Option<Error> {
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let HubSource { repository, kind, reference, .. } = self.source;
        let is_bad_token =
            header("x-error-message").is_some_and(|it| it.starts_with("Invalid cred"));
        Some(match (header("x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => self.gated(),
            (Some("RevisionNotFound"), _) => Error::new(
                format!(
                    "{repository} has no revision `{}`, or no longer its pinned commit",
                    reference.as_deref().unwrap_or("main")
                ),
                "set `ref` to a branch, a tag or a whole commit id",
            ),
            (Some("EntryNotFound"), _) => return None,
            _ if is_bad_token => {
                Error::new("the hub refuses your token", "correct HF_TOKEN, or run `hf auth login`")
            }
            (_, 401 | 403 | 404) => Error::new(
                format!("the hub shows you no {} {repository} ({status})", kind.name()),
                format!("correct the name or `kind`; if it is private, {}", self.how_to_log_in()),
            ),
            _ => return None,
        })
    }

    pub(super) fn commit_of(&self, reference: &str) -> Result<String> {
        if is_commit(reference) {
            return Ok(reference.into());
        }
        let (Revision { sha }, _) = self.ask(&self.api_url("revision", reference)?)?;
        if is_commit(&sha) { Ok(sha) } else { Err(self.not_the_hub("it gives no commit")) }
    }

    /// The files of a commit that are wanted, of which there may be at most `limit`.
    pub(super) fn files(
        &self,
        commit: &str,
        is_wanted: &dyn Fn(&str) -> bool,
        limit: usize,
    ) -> Result<Vec<HubFile>> {
        let (mut url, mut files) = (self.api_url("tree", commit)?, Vec::new());
        url.set_query(Some("recursive=true&expand=false"));
        for _ in 0..MAX_PAGES {
            let (page, headers): (Vec<TreeEntry>, _) = self.ask(&url)?;
            for entry in page.into_iter().filter(|it| it.r#type == "file" && is_wanted(&it.path)) {
                files.push(self.file_of(entry)?);
            }
            if files.len() > limit {
                let cause = format!("a source may take at most {limit} files of a repository");
                return Err(Error::new(cause, "narrow it with `include`"));
            }
            // A mirror may link to the hub itself, so only the query is followed.
            match next_query(&headers) {
                Some(query) => url.set_query(Some(&query)),
                None => return Ok(files),
            }
        }
        let cause =
            format!("{} lists more than {MAX_PAGES} pages of files", self.source.repository);
        Err(Error::new(cause, "take single files as `url` sources"))
    }

    fn file_of(&self, TreeEntry { path, size, oid, lfs, .. }: TreeEntry) -> Result<HubFile> {
        let (digest, size) = lfs.map_or((oid, size), |lfs| (lfs.oid, lfs.size));
        // Whoever has not passed a repository's gate gets asterisks for a digest.
        if digest.starts_with('*') {
            return Err(self.gated());
        }
        let digest = digest.try_into().map_err(|why| self.not_the_hub(why))?;
        let file = Some(HubFile { path, size, digest }).filter(HubFile::is_valid);
        file.ok_or_else(|| self.not_the_hub("it lists an impossible path"))
    }

    pub(super) fn download(&self, commit: &str, file: &HubFile) -> Result<Download> {
        let before = if self.source.kind == HubKind::Dataset { &["datasets"][..] } else { &[] };
        let url = self.url(before, ["resolve", commit].into_iter().chain(file.path.split('/')))?;
        let download =
            self.request(&url, file.sha256(), |request| self.fetcher.download(request))?;
        if file.sha256().is_none() && !file.is_at(&download.path)? {
            let cause = format!("{url} is not the file with the git id {}", file.digest);
            return Err(Error::new(cause, "check HF_ENDPOINT and any proxy"));
        }
        Ok(download)
    }
}
