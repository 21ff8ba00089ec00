//! Servers on loopback: a small web server that can misbehave, and the real MinIO.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::support::{World, callers_tool, eventually};

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) path: String,
    headers: Vec<String>,
    /// How many requests came before it.
    pub(crate) number: usize,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.headers.iter().filter_map(|line| line.split_once(": "));
        headers.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }
}

/// `headers` are whole lines.
pub(crate) fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

/// A file, or for a folder a page of links, which is what a Python package index is.
pub(crate) fn serve(folder: &std::path::Path, request: &Request) -> Vec<u8> {
    let path = folder.join(request.path.split('?').next().unwrap().trim_start_matches('/'));
    if let Ok(entries) = std::fs::read_dir(&path) {
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let links: String = names.map(|name| format!("<a href=\"{name}\">{name}</a>")).collect();
        return reply(
            200,
            "Content-Type: text/html\r\n",
            format!("<!DOCTYPE html><html><body>{links}</body></html>").as_bytes(),
        );
    }
    std::fs::read(path).map_or_else(|_| reply(404, "", b""), |bytes| reply(200, "", &bytes))
}

pub(crate) struct Web {
    pub(crate) url: String,
    requests: Arc<Mutex<Vec<Request>>>,
    is_stopped: Arc<AtomicBool>,
}

impl Web {
    pub(crate) fn of_folder(folder: PathBuf) -> Self {
        Self::new(move |request| serve(&folder, request))
    }

    /// An empty answer leaves the client waiting.
    pub(crate) fn new(answer: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let web = Self { url, requests: Arc::default(), is_stopped: Arc::default() };
        let (requests, is_stopped, answer) =
            (web.requests.clone(), web.is_stopped.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for mut stream in
                listener.incoming().flatten().take_while(|_| !is_stopped.load(Ordering::SeqCst))
            {
                let (requests, answer) = (requests.clone(), answer.clone());
                std::thread::spawn(move || {
                    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                    let headers: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                    let Some(path) = headers.first().and_then(|line| line.split(' ').nth(1)) else {
                        return;
                    };
                    let mut seen = requests.lock().unwrap();
                    let request = Request { path: path.into(), number: seen.len(), headers };
                    seen.push(request.clone());
                    drop(seen);
                    let _ = match answer(&request).as_slice() {
                        [] => std::io::copy(&mut stream, &mut std::io::sink()).map(drop),
                        bytes => stream.write_all(bytes),
                    };
                });
            }
        });
        web
    }

    /// The requests that have come since the last call.
    pub(crate) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    /// The names of the files with this ending that were asked for since the last call, sorted.
    pub(crate) fn take_downloads(&self, ending: &str) -> String {
        let requests = self.take_requests();
        let mut names: Vec<_> = requests
            .iter()
            .filter_map(|request| request.path.rsplit('/').next()?.strip_suffix(ending))
            .collect();
        names.sort_unstable();
        names.dedup();
        names.join(" ")
    }
}

impl Drop for Web {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(&self.url["http://".len()..]);
    }
}

pub(crate) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A server that is stopped when this is dropped.
pub(crate) struct Daemon(pub(crate) Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub(crate) const KEY: &str = "testkey";
pub(crate) const SECRET: &str = "testsecret";

/// It also stands in for Google Cloud Storage, whose XML API it speaks well enough on a public bucket.
pub(crate) struct Minio {
    pub(crate) url: String,
    _server: Daemon,
}

impl Minio {
    pub(crate) fn start(world: &World) -> Option<Self> {
        let address = format!("127.0.0.1:{}", free_port());
        let mut minio = world.command(callers_tool("minio")?);
        minio.envs([
            ("MINIO_ROOT_USER", KEY),
            ("MINIO_ROOT_PASSWORD", SECRET),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
        ]);
        minio
            .args(["server", "--address", &address])
            .arg(world.path("../minio"))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let minio =
            Self { url: format!("http://{address}"), _server: Daemon(minio.spawn().unwrap()) };
        let ready = format!("{}/minio/health/cluster", minio.url);
        eventually(|| {
            world.command("curl").args(["-sf", &ready]).status().unwrap().success().then_some(())
        });
        Some(minio)
    }

    /// Runs curl with the root credentials, on a path of the server.
    pub(crate) fn curl(&self, world: &World, options: &str, path: &str) -> String {
        let signed = format!(
            "--aws-sigv4 aws:amz:us-east-1:s3 -u {KEY}:{SECRET} -H x-amz-content-sha256:UNSIGNED-PAYLOAD"
        );
        world.sh(&format!(
            "curl -sS --noproxy '*' --fail-with-body {signed} {options} '{}/{path}'",
            self.url
        ))
    }

    /// Makes a bucket in which anyone may do these things.
    pub(crate) fn make_bucket(&self, world: &World, bucket: &str, public_actions: &[&str]) {
        self.curl(world, "-X PUT", bucket);
        if !public_actions.is_empty() {
            let resources = [format!("arn:aws:s3:::{bucket}"), format!("arn:aws:s3:::{bucket}/*")];
            let statement = serde_json::json!({"Effect": "Allow", "Principal": "*", "Action": public_actions, "Resource": resources});
            let policy = serde_json::json!({"Version": "2012-10-17", "Statement": [statement]});
            self.curl(world, &format!("-X PUT -d '{policy}'"), &format!("{bucket}?policy="));
        }
    }

    /// Puts a file into a new bucket that anyone may read.
    pub(crate) fn publish(&self, world: &World, bucket: &str, file: &str) {
        self.make_bucket(world, bucket, &["s3:GetObject"]);
        self.curl(world, &format!("-T {file}"), &format!("{bucket}/"));
    }
}
