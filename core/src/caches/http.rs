//! The HTTP cache protocols of ccache and Bazel: GET, HEAD, PUT and DELETE on names that the tool chooses.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use mlb_store::{CacheUse, Cancel, EntryCache};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Tool;

const MAX_HEAD: u64 = 16 << 10;
const MAX_ENTRY: u64 = 16 << 30;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// A runner that is lost, loses no more than this much work.
const PUSH_INTERVAL: Duration = Duration::from_secs(60);

type Veto<'a> = dyn Fn(&Path) -> io::Result<Option<String>> + Sync + 'a;

pub(crate) struct Server<'a> {
    /// Paths begin with this. Where others share the loopback, it is a secret.
    prefix: String,
    caches: Vec<(Tool, EntryCache<'a>)>,
    veto: &'a Veto<'a>,
    /// What is written to it is thrown away.
    pub(crate) is_read_only: bool,
    /// Whether to answer a connection at all.
    pub(super) admits: fn(&TcpStream) -> bool,
    warn: &'a (dyn Fn(String) + Sync),
    connections: Mutex<Vec<Weak<TcpStream>>>,
    stopped: Cancel,
}

struct Head {
    method: String,
    path: String,
    len: Option<u64>,
    /// Its length is not stated.
    is_chunked: bool,
    awaits_consent: bool,
}

impl<'a> Server<'a> {
    pub(crate) fn new(
        prefix: String,
        caches: Vec<(Tool, EntryCache<'a>)>,
        veto: &'a Veto,
        warn: &'a (dyn Fn(String) + Sync),
    ) -> Self {
        Self {
            prefix,
            caches,
            veto,
            is_read_only: false,
            admits: |_| true,
            warn,
            connections: Mutex::default(),
            stopped: Cancel::default(),
        }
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
            let answer =
                work(&|listener| _ = threads.spawn(move || self.accept(&listener, threads)));
            let connections = self.connections.lock().unwrap_or_else(PoisonError::into_inner);
            self.stopped.cancel();
            connections
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|open| _ = open.shutdown(Shutdown::Read));
            answer
        });
        (answer, self.caches.iter().map(|(tool, cache)| (*tool, cache.close())).collect())
    }

    fn push_from_time_to_time(&self) {
        let mut last = Instant::now();
        while self.stopped.sleep(Duration::from_millis(20)).is_ok() {
            if last.elapsed() > PUSH_INTERVAL
                || self.caches.iter().any(|(_, cache)| cache.has_full_batch())
            {
                for (_, cache) in &self.caches {
                    cache.push();
                    cache.trim();
                }
                last = Instant::now();
            }
        }
    }

    fn accept<'s>(&'s self, listener: &TcpListener, threads: &'s Scope<'s, '_>) {
        while !self.stopped.is_cancelled() {
            if poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&TICK)) != Ok(1) {
                continue;
            }
            let Ok((stream, _)) = listener.accept() else { continue };
            let (stream, mut connections) =
                (Arc::new(stream), self.connections.lock().unwrap_or_else(PoisonError::into_inner));
            if !self.stopped.is_cancelled() {
                connections.retain(|open| open.strong_count() > 0);
                connections.push(Arc::downgrade(&stream));
                // A client that goes away is no trouble of ours.
                let _ =
                    thread::Builder::new().spawn_scoped(threads, move || self.converse(&stream));
            }
        }
    }

    fn converse(&self, mut stream: &TcpStream) -> io::Result<()> {
        if !(self.admits)(stream) {
            (self.warn)(
                "another user of this machine was refused; each needs a server of their own".into(),
            );
            return stream.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n");
        }
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(PUSH_INTERVAL))?;
        let mut requests = BufReader::new(stream);
        while let Some(head) = read_head(&mut requests)? {
            let answer = |status: &str, len: u64| {
                format!("HTTP/1.1 {status}\r\nContent-Length: {len}\r\n\r\n")
            };
            let status = match (self.route(&head.path), head.method.as_str(), head.len) {
                (None, ..) => Err("403 Forbidden"),
                _ if head.is_chunked => Err("411 Length Required"),
                (Some((cache, name)), "GET", None | Some(0)) => match cache.get(name) {
                    Some(mut content) => {
                        stream.write_all(answer("200 OK", content.limit()).as_bytes())?;
                        io::copy(
                            &mut BufReader::with_capacity(256 << 10, &mut content),
                            &mut stream,
                        )?;
                        continue;
                    }
                    None => Ok("404 Not Found"),
                },
                // ccache asks before it writes, so what only a remote has must look absent: it may be damaged.
                (Some((cache, name)), "HEAD", None | Some(0)) => {
                    Ok(if cache.has(name) { "200 OK" } else { "404 Not Found" })
                }
                (Some((cache, name)), "DELETE", None | Some(0)) => {
                    if !self.is_read_only {
                        cache.remove(name);
                    }
                    Ok("200 OK")
                }
                (Some(_), "PUT", Some(len)) if len > MAX_ENTRY => Err("413 Content Too Large"),
                (Some((cache, name)), "PUT", len) => {
                    if head.awaits_consent {
                        stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
                    }
                    let mut body = (&mut requests).take(len.unwrap_or(0));
                    let kept = if self.is_read_only {
                        Ok(())
                    } else {
                        cache.put(name, body.limit(), &mut body, self.veto)
                    };
                    io::copy(&mut body, &mut io::sink())?;
                    // A cache may forget, and the build goes on.
                    kept.err()
                        .filter(|_| body.limit() == 0)
                        .into_iter()
                        .for_each(|error| (self.warn)(error.to_string()));
                    Ok("200 OK")
                }
                _ => Err("405 Method Not Allowed"),
            };
            stream.write_all(answer(status.unwrap_or_else(|refusal| refusal), 0).as_bytes())?;
            if status.is_err() {
                break;
            }
        }
        Ok(())
    }

    fn route<'p>(&self, path: &'p str) -> Option<(&EntryCache<'a>, &'p str)> {
        let (tool, name) = path.strip_prefix(&self.prefix)?.strip_prefix('/')?.split_once('/')?;
        self.caches.iter().find(|(known, _)| known.name() == tool).map(|(_, cache)| (cache, name))
    }
}

/// Gives `None` at the connection's end, and for what is not HTTP.
fn read_head(requests: &mut impl BufRead) -> io::Result<Option<Head>> {
    let (mut bytes, mut limited) = (Vec::new(), requests.take(MAX_HEAD));
    while !bytes.ends_with(b"\r\n\r\n") {
        if limited.read_until(b'\n', &mut bytes)? == 0 {
            return Ok(None);
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    let (Ok(_), Some(method), Some(path)) = (request.parse(&bytes), request.method, request.path)
    else {
        return Ok(None);
    };
    let header =
        |name: &str| request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    let len = header("content-length")
        .map(|len| String::from_utf8_lossy(len.value).parse().unwrap_or(u64::MAX));
    let (is_chunked, awaits_consent) =
        (header("transfer-encoding").is_some(), header("expect").is_some());
    Ok(Some(Head { method: method.into(), path: path.into(), len, is_chunked, awaits_consent }))
}
