//! The HTTP cache protocols of ccache and Bazel: GET, HEAD, PUT and DELETE on names that the tool chooses.
//!
//! hyper speaks HTTP on one thread. The caches block on disks and remotes, so each connection has a
//! further thread that answers its requests.

use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use mlb_store::{CacheUse, Cancel, EntryReader};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::Tool;
use super::entries::Entries;

const MAX_ENTRY: u64 = 16 << 30;
/// A smaller entry is read at once, and a larger one streamed in pieces of this size.
const PIECE: u64 = 256 << 10;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// If the machine is lost, no more than this much work is lost with it.
const PUSH_INTERVAL: Duration = Duration::from_secs(60);

/// Gets the file of a new entry, and may give a reason not to keep it.
type Veto<'a> = dyn Fn(&Path) -> io::Result<Option<String>> + Sync + 'a;
type Stream = http_body_util::combinators::UnsyncBoxBody<Bytes, io::Error>;
type Answer = Response<Either<Full<Bytes>, Stream>>;

pub(crate) struct Server<'a> {
    /// Every path begins with this. Where other users share the loopback, it is a secret.
    prefix: String,
    caches: Vec<(Tool, Entries<'a>)>,
    veto: &'a Veto<'a>,
    /// Writes are accepted and thrown away.
    pub(crate) is_read_only: bool,
    /// Says whether a connection may use the caches.
    pub(crate) admits: fn(&TcpStream) -> bool,
    warn: &'a (dyn Fn(String) + Sync),
    stopped: Cancel,
}

impl<'a> Server<'a> {
    pub(crate) fn new(
        prefix: String,
        caches: Vec<(Tool, Entries<'a>)>,
        veto: &'a Veto,
        warn: &'a (dyn Fn(String) + Sync),
    ) -> Self {
        let stopped = Cancel::default();
        Self { prefix, caches, veto, is_read_only: false, admits: |_| true, warn, stopped }
    }

    /// Serves each listener that `work` hands over, until it returns. Then it pushes what is left.
    pub(crate) fn during<T>(
        &self,
        work: impl FnOnce(&dyn Fn(TcpListener)) -> T,
    ) -> (T, Vec<(Tool, CacheUse)>) {
        let answer = thread::scope(|threads| {
            if !self.caches.is_empty() {
                threads.spawn(|| self.push_from_time_to_time());
            }
            let answer = work(&|listener| {
                threads.spawn(move || {
                    let stopped = self.accept(&listener, threads);
                    stopped.unwrap_or_else(|error| {
                        (self.warn)(format!("no cache is served: {error}"))
                    });
                });
            });
            self.stopped.cancel();
            answer
        });
        let close = |(tool, cache): &(Tool, Entries)| {
            let (noted, used) = cache.close();
            self.or_warn(noted);
            (*tool, used)
        };
        (answer, self.caches.iter().map(close).collect())
    }

    fn or_warn(&self, outcome: mlb_store::Result<()>) {
        outcome.unwrap_or_else(|error| (self.warn)(error.to_string()));
    }

    fn push_from_time_to_time(&self) {
        let mut last = Instant::now();
        while self.stopped.sleep(Duration::from_millis(20)).is_ok() {
            if last.elapsed() > PUSH_INTERVAL
                || self.caches.iter().any(|(_, cache)| cache.has_full_batch())
            {
                self.caches.iter().for_each(|(_, cache)| self.or_warn(cache.push()));
                last = Instant::now();
            }
        }
    }

    /// When this returns, dropping the runtime closes all connections, which ends their threads.
    fn accept<'s>(&'s self, listener: &TcpListener, threads: &'s Scope<'s, '_>) -> io::Result<()> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_io().build()?;
        while !self.stopped.is_cancelled() {
            if poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&TICK)) == Ok(1)
                && let Ok((stream, _)) = listener.accept()
            {
                let runtime = runtime.handle().clone();
                // The tool treats a connection that fails as a miss.
                let _ = thread::Builder::new()
                    .spawn_scoped(threads, move || self.converse(stream, &runtime));
            }
        }
        Ok(())
    }

    fn converse(&self, stream: TcpStream, runtime: &Handle) -> io::Result<()> {
        let is_admitted = (self.admits)(&stream);
        if !is_admitted {
            (self.warn)(
                "another user of this machine was refused; each needs a server of their own".into(),
            );
        }
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let _context = runtime.enter();
        let stream = hyper_util::rt::TokioIo::new(tokio::net::TcpStream::from_std(stream)?);
        let (forward, requests) = mpsc::channel();
        let service = hyper::service::service_fn(move |request| {
            let (reply, answer) = oneshot::channel();
            let _ = forward.send((request, reply));
            answer
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        runtime.spawn(http.half_close(true).serve_connection(stream, service));
        for (request, reply) in requests {
            let answer =
                if is_admitted { self.answer(request)? } else { bare(StatusCode::FORBIDDEN) };
            let _ = reply.send(answer);
        }
        Ok(())
    }

    fn answer(&self, request: Request<Incoming>) -> io::Result<Answer> {
        let (head, body) = request.into_parts();
        let Some((cache, name)) = self.route(head.uri.path()) else {
            return Ok(bare(StatusCode::FORBIDDEN));
        };
        let Some(len) = body.size_hint().exact() else {
            return Ok(bare(StatusCode::LENGTH_REQUIRED));
        };
        Ok(bare(match head.method {
            Method::GET => match cache.get(name) {
                Some(content) => return with_content(content),
                None => StatusCode::NOT_FOUND,
            },
            // ccache asks this before it writes. An entry that only a remote has may be damaged, so it
            // must look absent.
            Method::HEAD if cache.has(name) => StatusCode::OK,
            Method::HEAD => StatusCode::NOT_FOUND,
            Method::DELETE => {
                if !self.is_read_only {
                    cache.remove(name);
                }
                StatusCode::OK
            }
            Method::PUT if len > MAX_ENTRY => StatusCode::PAYLOAD_TOO_LARGE,
            Method::PUT => {
                let pieces = body.into_data_stream().map_err(io::Error::other);
                let mut body = SyncIoBridge::new(StreamReader::new(pieces)).take(len);
                let kept = (!self.is_read_only).then(|| cache.put(name, len, &mut body, self.veto));
                io::copy(&mut body, &mut io::sink())?;
                // An entry that cannot be stored must not fail the build.
                if let (Some(Err(error)), 0) = (kept, body.limit()) {
                    (self.warn)(error.to_string());
                }
                StatusCode::OK
            }
            _ => StatusCode::METHOD_NOT_ALLOWED,
        }))
    }

    fn route<'p>(&self, path: &'p str) -> Option<(&Entries<'a>, &'p str)> {
        let (tool, name) = path.strip_prefix(&self.prefix)?.strip_prefix('/')?.split_once('/')?;
        self.caches.iter().find(|(known, _)| known.name() == tool).map(|(_, cache)| (cache, name))
    }
}

fn bare(status: StatusCode) -> Answer {
    let mut answer = Response::new(Either::Left(Full::default()));
    *answer.status_mut() = status;
    answer.headers_mut().insert(CONTENT_LENGTH, 0.into());
    if ![StatusCode::OK, StatusCode::NOT_FOUND].contains(&status) {
        answer.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    answer
}

fn with_content(mut content: EntryReader) -> io::Result<Answer> {
    let len = content.limit();
    let mut answer = Response::new(if len <= PIECE {
        let mut bytes = Vec::with_capacity(len as usize);
        content.read_to_end(&mut bytes)?;
        Either::Left(Full::new(bytes.into()))
    } else {
        let file = tokio::fs::File::from_std(content.into_inner().into());
        let pieces =
            ReaderStream::with_capacity(tokio::io::AsyncReadExt::take(file, len), PIECE as usize);
        Either::Right(StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync())
    });
    answer.headers_mut().insert(CONTENT_LENGTH, len.into());
    Ok(answer)
}
