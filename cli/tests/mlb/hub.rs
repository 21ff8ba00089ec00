//! `huggingface` sources, from a stand-in for the hub. The tutorial's test fetches a real model.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::servers::{Request, Web, reply};
use crate::support::{World, has};

const TOKEN: &str = "hf_s3cr3tt0k3nvalue";
const PAGE: usize = 2;

/// As at the hub, large files come by a redirect to another host, and a listing comes in pages.
struct Hub {
    api: Web,
    storage: Web,
    /// The next large file breaks off half way.
    cuts: Arc<AtomicBool>,
}

fn answer(folder: &Path, storage: &str, request: &Request) -> Vec<u8> {
    let refuse = |status, code: &str| reply(status, &format!("X-Error-Code: {code}\r\n"), b"{}");
    let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
    let (path, is_api) = path.strip_prefix("/api").map_or((path, false), |rest| (rest, true));
    let path = if path.starts_with("/datasets/") || is_api {
        path.into()
    } else {
        format!("/models{path}")
    };
    let [_, kind, owner, name, question, revision, file @ ..] =
        &Vec::from_iter(path.split('/'))[..]
    else {
        return reply(404, "", b"");
    };
    let (folder, is_known) = (
        folder.join(kind).join(name),
        request.header("authorization") == Some(&format!("Bearer {TOKEN}")),
    );
    let commit = std::fs::read_to_string(folder.join(revision)).unwrap_or(revision.to_string());
    let listing = std::fs::read(folder.join(format!("{commit}.json")));
    let listing: Vec<serde_json::Value> = match (*owner, listing) {
        (owner, _) if !folder.exists() || (owner == "private" && !is_known) => {
            return refuse(401, "RepoNotFound");
        }
        ("gated", _) if !is_known && !is_api => return refuse(401, "GatedRepo"),
        (_, Err(_)) => return refuse(404, "RevisionNotFound"),
        (_, Ok(text)) => serde_json::from_slice(&text).unwrap(),
    };
    let file = file.join("/").replace("%20", " ");
    match (*question, listing.iter().find(|entry| entry["path"] == file)) {
        ("revision", _) => reply(200, "", json!({"sha": commit}).to_string().as_bytes()),
        ("tree", _) => {
            let page = query.split_once("cursor=").map_or(0, |(_, page)| page.parse().unwrap());
            let next = format!(
                "Link: <https://hub.invalid/tree?recursive=true&cursor={}>; rel=\"next\"\r\n",
                page + 1
            );
            let link = if (page + 1) * PAGE < listing.len() { &next } else { "" };
            reply(200, link, json!(listing.chunks(PAGE).nth(page)).to_string().as_bytes())
        }
        (_, Some(entry)) => match entry["lfs"]["oid"].as_str() {
            Some(oid) => reply(302, &format!("Location: {storage}/{oid}\r\n"), b""),
            None => reply(
                200,
                "",
                &std::fs::read(folder.join("../../blobs").join(entry["oid"].as_str().unwrap()))
                    .unwrap(),
            ),
        },
        (_, None) => refuse(404, "EntryNotFound"),
    }
}

impl Hub {
    fn start(world: &mut World) -> Option<Self> {
        has(&["git"]).then_some(())?;
        let (folder, cuts) = (world.path("../hub"), Arc::new(AtomicBool::new(false)));
        let (blobs, may_cut) = (folder.join("blobs"), cuts.clone());
        let storage = Web::new(move |request| {
            let bytes = std::fs::read(blobs.join(&request.path[1..])).unwrap();
            let from = request
                .header("range")
                .map(|it| it["bytes=".len()..].trim_end_matches('-').parse().unwrap());
            let headers = "Accept-Ranges: bytes\r\nETag: \"1\"\r\n";
            let mut whole = match from {
                Some(from) => {
                    let range = format!(
                        "{headers}Content-Range: bytes {from}-{}/{}\r\n",
                        bytes.len() - 1,
                        bytes.len()
                    );
                    reply(206, &range, &bytes[from..])
                }
                None => reply(200, headers, &bytes),
            };
            whole.truncate(
                whole.len()
                    - if may_cut.swap(false, Ordering::SeqCst) { bytes.len() / 2 } else { 0 },
            );
            whole
        });
        let address = storage.url.clone();
        let api = Web::new(move |request| answer(&folder, &address, request));
        world.set("HF_ENDPOINT", &api.url);
        Some(Self { api, storage, cuts })
    }

    /// The files that were downloaded since the last call.
    fn take_downloads(&self) -> String {
        let requests =
            self.api.take_requests().into_iter().filter(|it| it.path.contains("/resolve/"));
        let mut names =
            Vec::from_iter(requests.map(|it| it.path.rsplit('/').next().unwrap().to_owned()));
        names.sort();
        names.dedup();
        names.join(" ")
    }
}

/// Makes a commit of `KIND/NAME` its `main`, and gives each file's digest. A `.bin` file is in Git LFS.
fn publish(world: &World, repository: &str, commit: char, files: &[(&str, &str)]) -> Vec<String> {
    let (mut listing, mut digests) =
        (vec![json!({"type": "directory", "path": "extra", "oid": "0"})], Vec::new());
    for (path, text) in files {
        world.write("../blob", text);
        let [blob, sha256] = ["git hash-object ../blob", "sha256sum ../blob | cut -c-64"]
            .map(|it| world.sh(it).trim().to_owned());
        let lfs = path.ends_with(".bin").then(|| json!({"oid": sha256, "size": text.len()}));
        digests.push(if lfs.is_some() { sha256 } else { blob.clone() });
        world.write(&format!("../hub/blobs/{}", digests.last().unwrap()), text);
        listing.push(
            json!({"type": "file", "path": path, "size": text.len(), "oid": blob, "lfs": lfs}),
        );
    }
    let commit = commit.to_string().repeat(40);
    world.write(&format!("../hub/{repository}/{commit}.json"), json!(listing).to_string());
    world.write(&format!("../hub/{repository}/main"), commit);
    digests
}

fn recipe(fields: &str) -> String {
    format!("[source.model]\n{fields}\n[step.use]\nextends = 'model'\nrun = ''\n")
}

#[test]
fn a_revision_is_pinned_and_a_new_one_costs_only_the_files_that_changed() {
    let mut world = World::new(&recipe("huggingface = 'org/net'\nexclude = ['*.h5']"));
    let Some(hub) = Hub::start(&mut world) else { return };
    let files = |config| {
        [("config.json", config), ("extra/my notes.md", "n"), ("model.bin", "w"), ("tf.h5", "t")]
    };
    publish(&world, "models/net", 'a', &files("1"));
    assert_eq!(world.realise("").names("use"), "config.json extra/ extra/my notes.md model.bin");
    assert_eq!(hub.take_downloads(), "config.json model.bin my%20notes.md");
    assert!(!world.read("mlb.lock").contains("127.0.0.1"));

    publish(&world, "models/net", 'b', &files("2"));
    world.realise("").has("use=local");
    assert!(hub.api.take_requests().is_empty());
    assert_eq!(world.use_store("second").realise("--locked").file("use", "config.json"), "1");
    hub.take_downloads();
    assert_eq!(world.realise("--update model").file("use", "config.json"), "2");
    assert_eq!(hub.take_downloads(), "config.json");

    world.write(
        "mlb.toml",
        recipe(&format!(
            "huggingface = 'org/net'\nref = '{}'\ninclude = ['*.json']",
            "a".repeat(40)
        )),
    );
    let run = world.realise("");
    assert_eq!(
        [run.names("use"), run.file("use", "config.json"), hub.take_downloads()],
        ["config.json", "1", ""]
    );
    publish(&world, "datasets/rows", 'c', &[("train.bin", "rows")]);
    world.write("mlb.toml", recipe("huggingface = 'org/rows'\nkind = 'dataset'"));
    assert_eq!(world.realise("").file("use", "train.bin"), "rows");
}

#[test]
fn the_users_token_opens_a_repository_and_goes_nowhere_else() {
    let mut world = World::new(&recipe("huggingface = 'private/net'"));
    let Some(hub) = Hub::start(&mut world) else { return };
    publish(&world, "models/net", 'a', &[("model.bin", "w")]);
    world.mlb("realise").exits(1).says("if it is private, set HF_TOKEN");
    world.write("mlb.toml", recipe("huggingface = 'gated/net'"));
    world.mlb("realise").exits(1).says("accept its terms");

    world.write("../home/.cache/huggingface/token", format!("{TOKEN}\n"));
    world.set("MLB_LOG", "debug").realise("--remote ../remote --push").never_says(TOKEN);
    assert!(hub.storage.take_requests().iter().all(|it| it.header("authorization").is_none()));
    assert!([".", "../store", "../remote"].iter().all(|folder| !world.holds_text(folder, TOKEN)));
    world.write("mlb.toml", recipe("huggingface = 'private/net'\nref = 'v9'"));
    world.sh("rm -r ../home/.cache");
    world.set("HF_TOKEN", TOKEN).mlb("realise").exits(1).says("has no revision `v9`");
}

#[test]
fn a_file_comes_from_the_hub_cache_if_it_is_right_and_a_download_resumes() {
    let mut world = World::new(&recipe("huggingface = 'org/net'"));
    let Some(hub) = Hub::start(&mut world) else { return };
    let large = "weights ".repeat(100_000);
    let digests = publish(
        &world,
        "models/net",
        'a',
        &[("a.bin", "a"), ("b.json", "b"), ("c.json", "c"), ("d.bin", &large)],
    );
    for (digest, text) in digests.iter().zip(["a", "b", "x"]) {
        world.write(
            &format!("../home/.cache/huggingface/hub/models--org--net/blobs/{digest}"),
            text,
        );
    }
    hub.cuts.store(true, Ordering::SeqCst);
    let run = world.realise("");
    assert_eq!([run.file("use", "c.json"), hub.take_downloads()], ["c", "c.json d.bin"]);
    assert_eq!(run.file("use", "d.bin"), large.trim());
    assert_eq!(hub.storage.take_requests()[1].header("range"), Some("bytes=400000-"));

    for digest in &digests[2..] {
        world.write(&format!("../hub/blobs/{digest}"), "forged");
        world.use_store(digest).mlb("realise").exits(1).never_says("built use");
        publish(
            &world,
            "models/net",
            'a',
            &[("a.bin", "a"), ("b.json", "b"), ("c.json", "c"), ("d.bin", &large)],
        );
    }
}
